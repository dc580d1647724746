"""How single equations act on stand-ins. A rule that returns `None` has the arrays built."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from sparse_nnx.autodiff.values import Broadcast, Sum, as_sum, build
from sparse_nnx.inputs.terms import DenseTerm
from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows

Results = list[Any] | None


def bind(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """Evaluates an equation as it stands."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    arrays = [*map(build, args)]
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _type(eqn: core.JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _broadcast(eqn: core.JaxprEqn, x: Any) -> Results:
    aval, dims = _type(eqn), tuple(map(int, eqn.params["broadcast_dimensions"]))
    if isinstance(x, Sum):
        return [Sum(aval)] if x.is_zero else None
    if isinstance(x, Broadcast):
        return [
            Broadcast(x.operand, tuple(dims[d] for d in x.dims), aval, lambda: bind(eqn, [x])[0])
        ]
    if not isinstance(x, jax.Array) and np.ndim(x) == 0 and x == 0:
        return [Sum(aval)]
    return [Broadcast(x, dims, aval, lambda: bind(eqn, [x])[0])]


def _identity(eqn: core.JaxprEqn, x: Any) -> Results:
    """For equations that change at most the type's sharding or the names around a value."""
    if not isinstance(x, Broadcast | Sum) or x.aval.dtype != _type(eqn).dtype:
        return None
    if isinstance(x, Broadcast):
        return [Broadcast(x.operand, x.dims, _type(eqn), lambda: bind(eqn, [x])[0])]
    # Parts are summed over whichever devices they differ on, which is all that a psum would do.
    across_devices = eqn.primitive.name in ("pvary", "psum_invariant")
    if across_devices and (x.rest or x.dense or (x.sparse and eqn.primitive.name == "pvary")):
        return None
    return [x.replace(aval=_type(eqn))]


def _transpose(eqn: core.JaxprEqn, x: Any) -> Results:
    order = tuple(map(int, eqn.params["permutation"]))
    if isinstance(x, Broadcast):
        dims = tuple(order.index(dim) for dim in x.dims)
        if dims == tuple(sorted(dims)):
            return [Broadcast(x.operand, dims, _type(eqn), lambda: bind(eqn, [x])[0])]
    if not isinstance(x, Sum) or x.rest or order[-2:] != (len(order) - 2, len(order) - 1):
        return None
    batch = order[:-2]
    sparse, dense = jax.tree.map(
        lambda y: jnp.moveaxis(y, batch, range(len(batch))), (x.sparse, x.dense)
    )
    return [Sum(_type(eqn), x.stack, sparse, dense)]


def _add(eqn: core.JaxprEqn, x: Any, y: Any) -> Results:
    if not (isinstance(x, Sum) or isinstance(y, Sum)):
        return None
    return [as_sum(x, _type(eqn)) + as_sum(y, _type(eqn))]


def _select(eqn: core.JaxprEqn, which: Any, *cases: Any) -> Results:
    first = cases[0]
    if all(
        isinstance(x, Broadcast) and x.operand is first.operand and x.dims == first.dims
        for x in cases
    ):
        return [
            Broadcast(first.operand, first.dims, _type(eqn), lambda: bind(eqn, [which, *cases])[0])
        ]
    choice = which.per_table() if isinstance(which, Broadcast) else None
    if choice is None or not all(isinstance(x, Sum) and not x.rest for x in cases):
        return None
    index = choice.astype(jnp.int32)
    return [sum((x.masked(index == i) for i, x in enumerate(cases)), Sum(_type(eqn)))]


def _reduce_sum(eqn: core.JaxprEqn, x: Any) -> Results:
    axes = tuple(map(int, eqn.params["axes"]))
    if not isinstance(x, Sum) or x.rest or any(axis >= x.aval.ndim - 2 for axis in axes):
        return None
    # A summed axis becomes one more axis of each term's batch, after those that remain.
    kept = _type(eqn).ndim - 2
    sparse = jax.tree.map(lambda y: jnp.moveaxis(y, axes, range(kept, kept + len(axes))), x.sparse)
    dense = tuple(DenseTerm(b.values.sum(axes), b.touched.any(axes), b.table) for b in x.dense)
    return [Sum(_type(eqn), x.stack, sparse, dense)]


def _lookup(eqn: core.JaxprEqn, lines: Any, *others: Any) -> Results:
    if isinstance(lines, Broadcast) and lines.repeats_table:
        return bind(eqn, [lines.operand, *others])
    return None


def _scatter(eqn: core.JaxprEqn, lines: Any, *others: Any) -> Results:
    _, sparse = eqn.params["tree"].unflatten([None, *map(build, others)])
    return [as_sum(lines, _type(eqn)) + Sum(_type(eqn), eqn.params["stack"], tuple(sparse))]


def _write_rows(eqn: core.JaxprEqn, lines: Any, rows: Any) -> Results:
    if not eqn.params["add"]:
        return None
    term = DenseTerm(build(rows), jnp.ones(_type(eqn).shape[:-2], bool), eqn.params["table"])
    return [as_sum(lines, _type(eqn)) + Sum(_type(eqn), eqn.params["stack"], dense=(term,))]


_IDENTITIES = """
    convert_element_type copy name psum_invariant pvary reshard sharding_constraint stop_gradient
""".split()

RULES: dict[str, Callable[..., Results]] = {
    **dict.fromkeys(_IDENTITIES, _identity),
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "add_any": _add,
    "select_n": _select,
    "reduce_sum": _reduce_sum,
    lookup.primitive.name: _lookup,
    scatter.primitive.name: _scatter,
    write_rows.primitive.name: _write_rows,
}
