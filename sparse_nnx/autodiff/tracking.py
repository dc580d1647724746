"""Finds the variables of a jaxpr that hold a stack's weights or their gradient.

They are found by following the data, backwards from the lookups and from the gradients that the
jaxpr returns. A shape proves nothing: an activation may have the same one.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jax import Array
from jax.extend import core

from sparse_nnx import _compat
from sparse_nnx._types import Aval
from sparse_nnx.autodiff.rules import RULES
from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.storage.stack import Stack

Stacks = Sequence[Stack | None]
"""For each of some variables, the stack whose array it holds, if it holds one."""

CALLS = ("jit", "closed_call", "remat2", "checkpoint")


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


@dataclasses.dataclass
class Tracked:
    """A jaxpr, with which of its variables hold tables and which are needed at all.

    Attributes:
      used: for each result, whether anything reads it.
      eqns: the equations whose results or effects matter, each with its tracked inner jaxprs.
      stacks: the variables that hold a stack's array.
      needed: the variables whose values matter. The others are never computed.
      makes_arrays: whether any equation, nested ones included, has such a result.
    """

    jaxpr: core.Jaxpr
    consts: dict[core.Var, Array]
    used: Sequence[bool]
    eqns: list[tuple[core.JaxprEqn, list["Tracked"]]] = dataclasses.field(default_factory=list)
    stacks: dict[core.Var, Stack] = dataclasses.field(default_factory=dict)
    needed: set[core.Var] = dataclasses.field(default_factory=set)
    makes_arrays: bool = False

    def stacks_of(self, atoms: Sequence[object]) -> list[Stack | None]:
        return [self.stacks.get(x) if isinstance(x, core.Var) else None for x in atoms]

    def mark(self, atoms: Sequence[object], stacks: Stacks) -> None:
        for atom, stack in zip(atoms, stacks, strict=True):
            if stack is not None and isinstance(atom, core.Var):
                self.stacks.setdefault(atom, stack)


def _inner(eqn: core.JaxprEqn, results: Stacks, used: list[bool]) -> list[Tracked]:
    """The jaxprs of an equation that symbolic arrays can enter."""
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS or name == "shard_map":
        return [
            track(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], results, used)
        ]
    if name == "cond" and "branches_platforms" not in params:
        return [track(branch, results, used) for branch in params["branches"]]
    if name != "scan":
        return []
    consts, carries = _compat.scan_arity(params)
    while True:  # What is carried into one turn came out of the one before.
        body = track(params["jaxpr"], results, [True] * carries + used[carries:])
        carried = body.stacks_of(body.jaxpr.invars[consts : consts + carries])
        both = [*(a or b for a, b in zip(results, carried, strict=False)), *results[carries:]]
        if both == list(results):
            body.mark(body.jaxpr.invars[consts : consts + carries], results[:carries])
            body.needed.update(body.jaxpr.invars[consts : consts + carries])  # It may run no turn.
            return [body]
        results = both


def _needed_operands(eqn: core.JaxprEqn, inner: list[Tracked]) -> list[core.Var | core.Literal]:
    """The operands that an equation really reads. JAX gives some loops unused table-sized zeros."""
    if not any(each.makes_arrays for each in inner):
        return list(eqn.invars)
    index = len(eqn.invars) - len(inner[0].jaxpr.invars)
    pairs = (
        (x, y, each)
        for each in inner
        for x, y in zip(eqn.invars[index:], each.jaxpr.invars, strict=True)
    )
    return [*eqn.invars[:index], *(x for x, y, each in pairs if y in each.needed)]


def _is_passed_on(operand: Aval, result: Aval) -> bool:
    return getattr(operand, "shape", ())[-2:] == result.shape[-2:]


def _mark_operands(tracked: Tracked, eqn: core.JaxprEqn, inner: list[Tracked]) -> None:
    for each in inner:  # A `cond` has its index before the operands of its branches.
        operands = eqn.invars[len(eqn.invars) - len(each.jaxpr.invars) :]
        tracked.mark(operands, each.stacks_of(each.jaxpr.invars))
    if eqn.primitive is lookup.primitive:
        tracked.mark(eqn.invars[:1], [eqn.params["stack"]])
    elif eqn.primitive in (scatter.primitive, write_rows.primitive):
        if eqn.params.get("add", True):
            tracked.mark([eqn.invars[0], eqn.outvars[0]], [eqn.params["stack"]] * 2)
    elif eqn.primitive.name in RULES and (stack := tracked.stacks.get(eqn.outvars[0])):
        passed = [x for x in eqn.invars if _is_passed_on(x.aval, eqn.outvars[0].aval)]
        tracked.mark(passed, [stack] * len(passed))


def track(closed: core.Jaxpr | core.ClosedJaxpr, results: Stacks, used: Sequence[bool]) -> Tracked:
    """Analyses a jaxpr, given which of its results are stacks' arrays, and which are used."""
    jaxpr, constvars, consts = _compat.open_jaxpr(closed)
    tracked = Tracked(jaxpr, dict(zip(constvars, consts, strict=True)), used)
    tracked.mark(jaxpr.outvars, results)
    needed = tracked.needed = {
        x for x in itertools.compress(jaxpr.outvars, used) if isinstance(x, core.Var)
    }
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            inner = _inner(eqn, tracked.stacks_of(eqn.outvars), [x in needed for x in eqn.outvars])
            needed.update(x for x in _needed_operands(eqn, inner) if isinstance(x, core.Var))
            _mark_operands(tracked, eqn, inner)
            tracked.eqns.append((eqn, inner))
            tracked.makes_arrays |= any(tracked.stacks_of(eqn.outvars))
            tracked.makes_arrays |= any(each.makes_arrays for each in inner)
    tracked.eqns.reverse()
    return tracked
