"""Evaluates a gradient's jaxpr, keeping what the lookups' transposes scatter as ids and values.

JAX does the differentiating. An equation without a rule here gets its operands as dense arrays,
so the result is right whatever the model does.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

from jax import Array
from jax.extend import core, source_info_util

from sparse_nnx.autodiff import control_flow, loops, rules
from sparse_nnx.autodiff.tracking import CALLS, Tracked, equations
from sparse_nnx.autodiff.values import ZERO, BroadcastTable, StandIn, Value, build
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.ops.dots import dots
from sparse_nnx.ops.lookup import joint_lookup, lookup, scatter
from sparse_nnx.storage.stack import Stack, Table

_NESTED: dict[str, Callable[..., list[Value]]] = {
    "scan": loops.scan,
    "cond": control_flow.cond,
    "shard_map": control_flow.shard_map,
}


def _reads_table(eqn: core.JaxprEqn) -> bool:
    nested = (e for inner in core.jaxprs_in_params(eqn.params) for e in equations(inner))
    every = itertools.chain([eqn], nested)
    return any(each.primitive is dots.primitive or joint_lookup.calls_in(each) for each in every)


def _bind(eqn: core.JaxprEqn, args: Sequence[Value]) -> list[Value]:
    """Evaluates an equation as it stands."""
    arrays = [build(x, var.aval) for x, var in zip(args, eqn.invars, strict=True)]
    result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _is_an_array(x: Value, var: core.Var | core.Literal) -> bool:
    return not isinstance(x, StandIn) or (isinstance(x, BroadcastTable) and x.is_plain(var.aval))


def _describe(eqn: core.JaxprEqn) -> str:
    name = eqn.params.get("name") if eqn.primitive.name == "jit" else eqn.primitive.name
    return f"{name}, at {source_info_util.summarize(eqn.source_info)}"


def _ids_in(eqn: core.JaxprEqn, operands: Sequence[object]) -> list[tuple[Value, Batch]]:
    """The batches whose invalid ids this equation reads as NaN, each with its stack's weights."""
    if not eqn.params.get("primal"):
        return []
    if eqn.primitive is dots.primitive:
        stored, batch, _ = eqn.params["tree"].unflatten(operands)
        calls = [(stored, [batch])]
    else:
        calls = eqn.params["tree"].unflatten(operands)
        calls = calls if eqn.primitive is joint_lookup.primitive else [calls]
    return [(x, batch) for x, own in calls for batch in own if batch.table.invalid_ids == "nan"]


def _is_recomputation(eqn: core.JaxprEqn) -> bool:
    return bool(eqn.params.get("differentiated"))


def _lookups_less_terms(eqn: core.JaxprEqn) -> collections.Counter[Table]:
    """For each table, how often the jaxprs in an equation look it up, less their terms for it."""
    counts = collections.Counter[Table]()
    for inner in (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in jaxpr.eqns):
        counts.update(batch.table for _, batch in _ids_in(inner, inner.invars))
        counts.update(_lookups_less_terms(inner))
        if inner.primitive is scatter.primitive:
            counts.subtract(x.table for x in inner.params["tree"].unflatten(inner.invars)[1])
    if _is_recomputation(eqn):  # Its lookups were counted the first time.
        for inner in (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in equations(jaxpr)):
            counts.subtract(batch.table for _, batch in _ids_in(inner, inner.invars))
    return counts


class Interpreter:
    """Evaluates jaxprs on arrays and symbolic arrays.

    Attributes:
      reads: results that exist only once the lookups evaluated so far are done.
      lookups: the batches whose invalid ids read as NaN, each with the weights that it read.
      hidden: how many more such batches of each table are in loops and branches, where their ids
        are out of reach, than there are terms that bring ids out.
    """

    def __init__(self) -> None:
        self.reads: list[Array] = []
        self.lookups: list[tuple[Value, Batch]] = []
        self.hidden = collections.Counter[Table]()

    def evaluate(self, tracked: Tracked, args: Sequence[Value]) -> list[Value]:
        env: dict[core.Var, Value] = {}

        def read(atom: core.Var | core.Literal) -> Value:
            return (
                atom.val if isinstance(atom, core.Literal) else env.get(atom, ZERO)
            )  # If not needed.

        def write(var: core.Var, x: Value, eqn: core.JaxprEqn | None = None) -> None:
            if var in tracked.stacks and not isinstance(x, StandIn):
                x = BroadcastTable.of(
                    x, "a loop, a branch or a constant" if eqn is None else _describe(eqn)
                )
            env[var] = x

        for var, x in [*tracked.consts.items(), *zip(tracked.jaxpr.invars, args, strict=True)]:
            write(var, x)
        for eqn, inner in tracked.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            context = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with context, eqn.ctx.manager:
                stacks = tracked.stacks_of(eqn.outvars)
                results = self._equation(eqn, inner, stacks, [*map(read, eqn.invars)])
            for var, x in zip(eqn.outvars, results, strict=True):
                write(var, x, eqn)
        return [
            read(x) if used else ZERO
            for x, used in zip(tracked.jaxpr.outvars, tracked.used, strict=True)
        ]

    def _equation(
        self,
        eqn: core.JaxprEqn,
        inner: list[Tracked],
        stacks: Sequence[Stack | None],
        args: list[Value],
    ) -> list[Value]:
        name, only_arrays = eqn.primitive.name, all(map(_is_an_array, args, eqn.invars))
        if name in CALLS and (
            any(stacks) or not only_arrays or inner[0].makes_arrays or _reads_table(eqn)
        ):
            earlier = len(self.lookups)
            results = control_flow.call(self.evaluate, eqn, args, *inner)
            if _is_recomputation(eqn):
                del self.lookups[earlier:]
            return results
        self.hidden.update(_lookups_less_terms(eqn))
        self.lookups += [(getattr(x, "array", x), batch) for x, batch in _ids_in(eqn, args)]
        if (
            name in _NESTED
            and inner
            and (any(stacks) or not only_arrays or any(x.makes_arrays for x in inner))
        ):
            results = _NESTED[name](_evaluate_nested, eqn, args, *inner)
        elif eqn.primitive is lookup.primitive and isinstance(args[0], BroadcastTable):
            results = [*rules.look_up(eqn, args[0], *map(_built, args[1:], eqn.invars[1:]))]
        else:
            rule = rules.RULES.get(name) if len(stacks) == 1 and stacks[0] else None
            result = None if rule is None else rule(eqn, stacks[0], *args)
            results = _bind(eqn, args) if result is None else [result]
        if _reads_table(eqn):
            used = zip(results, eqn.outvars, strict=True)
            self.reads += [
                x
                for x, var in used
                if not isinstance(x, StandIn) and not isinstance(var, core.DropVar)
            ]
        return results


def _built(x: Value, var: core.Var | core.Literal) -> Array:
    return build(x, var.aval)


def _evaluate_nested(tracked: Tracked, args: Sequence[Value]) -> list[Value]:
    """Evaluates the body of a loop or a branch. The update waits for that equation as a whole."""
    return Interpreter().evaluate(tracked, args)
