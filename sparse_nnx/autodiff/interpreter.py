"""Evaluates a gradient's jaxpr, keeping what the lookups' transposes scatter as ids and values.

JAX does the differentiating. An equation without a rule here gets its operands as dense arrays,
so the result is right whatever the model does.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

from sparse_nnx import _compat
from sparse_nnx.autodiff import control_flow
from sparse_nnx.autodiff.rules import RULES, bind
from sparse_nnx.autodiff.values import Broadcast, Sum
from sparse_nnx.ops.lookup import lookup


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def _reads_table(eqn: core.JaxprEqn) -> bool:
    nested = (e for inner in core.jaxprs_in_params(eqn.params) for e in equations(inner))
    return any(e.primitive is lookup.primitive for e in (eqn, *nested))


class Interpreter:
    """Evaluates jaxprs on arrays and stand-ins.

    Attributes:
      shapes: the shapes of the stacks' lines, whole and on one device. Only equations that
        touch one need a rule.
      reads: results that exist only once the lookups evaluated so far are done.
    """

    def __init__(self, shapes: set[tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.reads: list[Any] = []

    def is_table(self, aval: Any) -> bool:
        return getattr(aval, "shape", ())[-2:] in self.shapes

    def evaluate(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, constvars, consts = _compat.open_jaxpr(closed)
        env = dict(zip([*constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._equation(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        name, results = eqn.primitive.name, None
        if any(self.is_table(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            with eqn.ctx.manager:
                if name in ("jit", "closed_call"):
                    return self.evaluate(
                        eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")), args
                    )
                if name in ("remat2", "checkpoint"):
                    return control_flow.remat(self.evaluate, eqn, args, self.is_table)
                inner = Interpreter(self.shapes).evaluate
                if name == "scan":
                    results = control_flow.scan(inner, eqn, args)
                elif name == "cond" and "branches_platforms" not in eqn.params:
                    results = control_flow.cond(inner, eqn, args)
                elif name == "shard_map":
                    results = control_flow.shard_map(inner, eqn, args)
                elif name in RULES:
                    results = RULES[name](eqn, *args)
        results = bind(eqn, args) if results is None else results
        if _reads_table(eqn):
            self.reads += [
                x
                for x, var in zip(results, eqn.outvars, strict=True)
                if not isinstance(var, core.DropVar) and not isinstance(x, Sum | Broadcast)
            ]
        return results
