"""A traced function as a graph, in which each value is either a table's rows or anything else.

A *row value* has a row for each of a table's, and each row follows from the same row of its inputs.
So it can be computed for the touched rows alone. A *total* reduces a row value over all rows. That
is still sparse if the value follows from the gradient alone, since all untouched rows then have the
same. Any other use of a row value is a *problem*, which matters only if a result depends on it.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sparse_nnx import _compat
from sparse_nnx.ops.processor import FOR_DENSE_WEIGHTS

ELEMENTWISE = frozenset(
    """
    abs acos add add_any and asin atan atan2 cbrt ceil clamp convert_element_type cos cosh div eq
    erf exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg
    not or pow rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    """.split()
)
REDUCTIONS = frozenset("reduce_sum reduce_max reduce_min reduce_and reduce_or".split())
_UNCHANGED = frozenset("copy copy_p pcast pvary reshard sharding_constraint stop_gradient".split())
_CALLS = frozenset("jit closed_call custom_jvp_call custom_vjp_call checkpoint remat2".split())


class Source(enum.Flag):
    """The kinds of input that a value depends on."""

    NONE = 0
    GRADIENT = enum.auto()  # A table's.
    WEIGHTS = enum.auto()  # A table's.
    STATE = enum.auto()  # A table's part of the optax state.
    RATE = enum.auto()  # A state whose purpose is to change the rate from outside.
    EXTRA = enum.auto()  # A keyword argument of `update`.
    RANDOM = enum.auto()


@dataclasses.dataclass(eq=False)
class Node:
    """One value. Each comes after its arguments, in the order of `index`.

    Attributes:
      op: the name of a primitive, or else "input", "literal", "total", "results" or "choose". The
        last two are all the results of a primitive, and the result of a `cond`.
      compute: gives the value from those of the arguments, unless it is a row value or a total.
      table: for a row value, its table.
      uniform: a scalar, if all its elements are known to equal that.
      value: a literal's.
      row_sources: the `sources` of a row value, without those of the scalars that it uses.
      problem: why it needs a whole table.
    """

    index: int
    op: str
    args: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: Any
    eqn: Any = None
    compute: Callable[..., Any] | None = None
    table: Hashable = None
    uniform: "Node | None" = None
    value: Any = None
    sources: Source = Source.NONE
    row_sources: Source = Source.NONE
    problem: str | None = None

    @property
    def is_rows(self) -> bool:
        return self.table is not None

    @property
    def is_zero(self) -> bool:
        """Whether it is zero in every step."""
        scalar = self.uniform
        if scalar is not None and scalar.op in ("convert_element_type", "neg", "mul"):
            return any(arg.is_zero for arg in scalar.args)
        return scalar is not None and scalar.op == "literal" and scalar.value == 0


def ancestors(
    roots: Iterable[Node], follows: Callable[[Node], bool] = lambda _: True
) -> list[Node]:
    """The roots and what they depend on, in order. It stops where `follows` is false."""
    found, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.args if follows(node) else ()
    return sorted(found, key=lambda node: node.index)


def _bind(eqn: core.JaxprEqn, *args: Any) -> Any:
    with eqn.ctx.manager:
        return eqn.primitive.bind(*args, **eqn.params)


def on_any_shape(eqn: core.JaxprEqn) -> tuple[tuple[str, Any], ...]:
    """The parameters of an elementwise equation, without those that describe its shape."""
    return tuple((k, None if "sharding" in k else x) for k, x in sorted(eqn.params.items()))


class Graph:
    """Builds the nodes of a function.

    Attributes:
      effects: the nodes that must run even if no result needs them, such as a `debug.print`.
    """

    def __init__(self) -> None:
        self.effects: list[Node] = []
        self._count = 0
        self._scalars: dict[Hashable, Node] = {}

    def _add(self, op: str, args: Sequence[Node], aval: Any, **fields: Any) -> Node:
        self._count += 1
        node = Node(self._count, op, tuple(args), aval.shape, aval.dtype, **fields)
        for arg in args:
            node.sources |= arg.sources
            node.row_sources |= arg.row_sources if node.is_rows else Source.NONE
            node.problem = arg.problem or node.problem
        if jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
            node.sources |= Source.RANDOM
        if not node.shape and not node.is_rows:
            node.uniform = node
        return node

    def input(self, aval: Any, source: Source = Source.NONE, table: Hashable = None) -> Node:
        row_sources = Source.NONE if table is None else source
        return self._add("input", (), aval, table=table, sources=source, row_sources=row_sources)

    def _constant(self, value: Any, aval: Any) -> Node:
        is_extended = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        if aval.shape or is_extended or isinstance(value, jax.core.Tracer):
            return self._add("constant", (), aval, compute=lambda: value)
        number = np.asarray(value, aval.dtype)[()]
        key = aval.dtype, aval.weak_type, number.tobytes()
        if key not in self._scalars:
            self._scalars[key] = self._add("literal", (), aval, value=number, compute=lambda: value)
        return self._scalars[key]

    def run(self, closed: Any, args: Sequence[Node]) -> list[Node]:
        """The results of a jaxpr."""
        jaxpr, constvars, consts = _compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        env |= {var: self._constant(x, var.aval) for var, x in zip(constvars, consts, strict=True)}

        def read(atom: Any) -> Node:
            return (
                self._constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]
            )

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._equation(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, eqn: core.JaxprEqn, args: list[Node]) -> list[Node]:
        name, has_rows = eqn.primitive.name, any(arg.is_rows for arg in args)
        if has_rows and name == "jit" and eqn.params["name"] == FOR_DENSE_WEIGHTS:
            return args[-1:]
        if name in _CALLS:
            return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        if (
            name == "cond"
            and any(arg.sources & Source.GRADIENT for arg in args[1:])
            and not eqn.effects
        ):
            return self._branches(eqn, args)
        if has_rows and not eqn.primitive.multiple_results:
            return [self._on_rows(eqn, args)]
        compute, avals = functools.partial(_bind, eqn), [var.aval for var in eqn.outvars]
        if not eqn.primitive.multiple_results:
            return [self._plain(eqn, args, avals[0])]
        problem = f"applies {name} to all of it" if has_rows else None
        results = self._add("results", args, np.zeros(0), compute=compute, problem=problem)
        self.effects += [results] if eqn.effects else []
        return [
            self._add("result", [results], aval, compute=lambda xs, i=i: xs[i])
            for i, aval in enumerate(avals)
        ]

    def _plain(self, eqn: core.JaxprEqn, args: list[Node], aval: Any) -> Node:
        name, scalars = eqn.primitive.name, [arg.uniform for arg in args]
        is_scalar = not aval.shape and all(not arg.shape for arg in args)
        if is_scalar and (name in ELEMENTWISE or name in _UNCHANGED):
            return self._scalar(eqn, args, aval, functools.partial(_bind, eqn))
        node = self._add(name, args, aval, compute=functools.partial(_bind, eqn))
        if not aval.shape or not args or None in scalars:
            return node
        if name in _UNCHANGED or name in ("broadcast_in_dim", "reshape", "name"):
            node.uniform = scalars[0]
        elif name in ELEMENTWISE:
            compute = functools.partial(eqn.primitive.bind, **dict(on_any_shape(eqn)))
            node.uniform = self._scalar(eqn, scalars, np.zeros((), aval.dtype), compute)
        return node

    def _scalar(self, eqn: core.JaxprEqn, args: Any, aval: Any, compute: Callable) -> Node:
        """Equal scalars are one node, since tables that share their scalars can share a launch."""
        key = eqn.primitive, on_any_shape(eqn), *args
        if key not in self._scalars:
            self._scalars[key] = self._add(eqn.primitive.name, args, aval, compute=compute)
        return self._scalars[key]

    def _branches(self, eqn: core.JaxprEqn, args: list[Node]) -> list[Node]:
        """All the branches of a `cond` run, and then each result is chosen."""
        results, *others = (self.run(branch, args[1:]) for branch in eqn.params["branches"])
        for number, own in enumerate(others, 1):
            is_taken = self._add("ge", args[:1], np.False_, compute=lambda i, n=number: i >= n)
            results = [self._choose(is_taken, *pair) for pair in zip(results, own, strict=True)]
        return results

    def _choose(self, flag: Node, no: Node, yes: Node) -> Node:
        if no is yes:
            return no
        if no.is_rows or yes.is_rows:
            return self._elementwise("choose", None, [flag, no, yes], no)
        node = self._add("choose", (flag, no, yes), no, compute=jax.lax.select_n)
        if no.shape and no.uniform and yes.uniform:
            node.uniform = self._choose(flag, no.uniform, yes.uniform)
        return node

    def _elementwise(self, name: str, eqn: Any, args: list[Node], aval: Any) -> Node:
        first = next(arg for arg in args if arg.is_rows)
        args = [arg.uniform or arg for arg in args]
        problem = None
        if any(arg.is_rows and arg.table != first.table for arg in args):
            problem = "combines it with another table"
        elif any(arg.shape and not arg.is_rows and arg.shape[0] != 1 for arg in args):
            is_noise = any(arg.sources & Source.RANDOM for arg in args)
            problem = "adds noise to every row" if is_noise else "combines it with a whole array"
        return self._add(name, args, aval, eqn=eqn, table=first.table, problem=problem)

    def _on_rows(self, eqn: core.JaxprEqn, args: list[Node]) -> Node:
        name, first = eqn.primitive.name, args[0]
        aval: Any = eqn.outvars[0].aval
        if name in _UNCHANGED:
            return first
        if name in ELEMENTWISE:
            return self._elementwise(name, eqn, args, aval)
        # The row axis must stay the first, with at most one other that is longer than 1.
        keeps_rows = aval.shape[:1] == first.shape[:1] and sum(n > 1 for n in aval.shape[1:]) <= 1
        if name == "broadcast_in_dim":
            keeps_rows &= eqn.params["broadcast_dimensions"][0] == 0
            keeps_rows &= math.prod(first.shape[1:]) in (1, math.prod(aval.shape[1:]))
        elif name in REDUCTIONS or name == "squeeze":
            keeps_rows = 0 not in eqn.params["dimensions" if name == "squeeze" else "axes"]
        elif name not in ("reshape", "name") or eqn.params.get("dimensions"):
            keeps_rows = False
        if keeps_rows:
            return self._add(name, args, aval, eqn=eqn, table=first.table)
        if name not in REDUCTIONS:
            return self._add(name, args, aval, problem=f"applies {name} to all of it")
        problem = None
        if first.row_sources != Source.GRADIENT:
            problem = "takes a norm or a sum over all its weights, or over all their state"
        elif math.prod(aval.shape) > 1:
            problem = "sums each of its columns over all rows"
        return self._add("total", args, aval, eqn=eqn, problem=problem)
