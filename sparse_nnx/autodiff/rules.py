"""How single equations act on symbolic arrays.

A rule takes an equation, the stack that its result belongs to, and its operands. It returns the
result, or `None` to have the operands built and the equation run as it stands.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from sparse_nnx import _meshes
from sparse_nnx._types import Aval
from sparse_nnx.autodiff import values
from sparse_nnx.autodiff.values import (
    ZERO,
    BroadcastTable,
    Sum,
    UniformArray,
    Value,
    as_sum,
    is_zero,
)
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import DenseTerm, Terms
from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.storage.stack import Stack

Result = Value | None


def _types(eqn: core.JaxprEqn) -> tuple[Aval, Aval]:
    """The types of the first operand and of the result."""
    return eqn.invars[0].aval, eqn.outvars[0].aval


def _map_batched(function: Callable[[Array], Array], x: Value) -> Value:
    """Maps over the leaves that begin with all the batch axes."""
    if isinstance(x, BroadcastTable):
        present, live = jax.tree.map(function, (x.present, x.live))
        return dataclasses.replace(x, present=present, live=live)
    return jax.tree.map(function, x.known() if isinstance(x, Sum) else x)


def _broadcast(eqn: core.JaxprEqn, _: Stack, x: Value) -> Result:
    (old, new), dims = _types(eqn), tuple(map(int, eqn.params["broadcast_dimensions"]))
    batch, spec = new.shape[:-2], _meshes.spec_of(new)[:-2]
    if is_zero(x) or (isinstance(eqn.invars[0], core.Literal) and not np.any(eqn.invars[0].val)):
        return ZERO
    if all(dim < len(batch) for dim in dims):
        return UniformArray(values.over_batch(values.build(x, old), new, dims))
    if dims[-2:] != (new.ndim - 2, new.ndim - 1) or old.shape[-2:] != new.shape[-2:]:
        return None

    def spread(y: Array) -> Array:
        own = range(old.ndim - 2, y.ndim)
        places = [*dims[:-2], *range(len(batch), len(batch) + len(own))]
        rest = _meshes.spec_of(y)[own.start :]
        return values.spread(y, places, batch + y.shape[own.start :], (*spec, *rest))

    if isinstance(x, BroadcastTable):
        grown = [i for i, dim in enumerate(x.dims) if old.shape[dim] != new.shape[dims[dim]]]
        kept = tuple(dims[dim] for i, dim in enumerate(x.dims) if i not in grown)
        array = jnp.squeeze(x.source, grown) if grown else x.array
        x = dataclasses.replace(x, array=array, dims=kept)
    return _map_batched(spread, x)


def _transpose(eqn: core.JaxprEqn, _: Stack, x: Value) -> Result:
    *order, lines, lanes = map(int, eqn.params["permutation"])
    if (lines, lanes) != (len(order), len(order) + 1):
        return None
    if isinstance(x, BroadcastTable):
        dims = [order.index(dim) for dim in x.dims]
        array = x.array
        if dims != sorted(dims):
            array = jnp.moveaxis(x.source, np.argsort(dims).tolist(), range(len(dims)))
        x = dataclasses.replace(x, array=array, dims=tuple(sorted(dims)))
    return _map_batched(lambda y: jnp.moveaxis(y, order, range(len(order))), x)


def _reshape(eqn: core.JaxprEqn, _: Stack, x: Value) -> Result:
    old, new = _types(eqn)
    permutes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if old.shape[-2:] != new.shape[-2:] or permutes or (isinstance(x, BroadcastTable) and x.dims):
        return None
    return _map_batched(lambda y: y.reshape(new.shape[:-2] + y.shape[old.ndim - 2 :]), x)


def _reduce_sum(eqn: core.JaxprEqn, _: Stack, x: Value) -> Result:
    axes, batch_axes = tuple(map(int, eqn.params["axes"])), _types(eqn)[0].ndim - 2
    if not isinstance(x, Sum) or any(axis >= batch_axes for axis in axes):
        return None
    return x.known().with_terms(x.terms.sum_over(axes, batch_axes))


def _same(eqn: core.JaxprEqn, _: Stack, x: Value) -> Result:
    """The rule for equations that only name or shard a value: a symbolic array passes through."""
    return None if isinstance(x, BroadcastTable) and x.is_plain(_types(eqn)[0]) else x


def _convert(eqn: core.JaxprEqn, stack: Stack, x: Value) -> Result:
    old, new = _types(eqn)
    if isinstance(x, UniformArray):
        return UniformArray(x.values.astype(new.dtype))
    return _same(eqn, stack, x) if old.dtype == new.dtype or is_zero(x) else None


def _stop_gradient(_: core.JaxprEqn, __: Stack, x: Value) -> Result:
    if isinstance(x, BroadcastTable):
        return dataclasses.replace(x, live=None, stopped=True)
    return _map_batched(jax.lax.stop_gradient, x)


def _to_varying(_: core.JaxprEqn, __: Stack, x: Value) -> Result:
    """The rule for `pvary`. It declines sparse terms, which would lose their sum over devices."""
    return None if isinstance(x, Sum) and (x.sparse or x.carried) else x


def _psum(eqn: core.JaxprEqn, stack: Stack, x: Value) -> Result:
    """The rule for `psum`. Sparse terms pass through, since the update sums them over devices."""
    axes = tuple(eqn.params["axes"])
    if not isinstance(x, Sum) or set(axes) & set(stack.axes):
        return None
    if not all(_meshes.varying(term) >= set(axes) for term in x.sparse):
        return None
    dense = (
        DenseTerm(jax.lax.psum(term.values, axes), _meshes.on_any(term.touched, axes), term.table)
        for term in x.dense
    )
    return x.known().with_terms(Terms(x.sparse, tuple(dense)))


def _add(eqn: core.JaxprEqn, stack: Stack, x: Value, y: Value) -> Result:
    if is_zero(x) or is_zero(y):
        return y if is_zero(x) else x
    if not (isinstance(x, Sum) or isinstance(y, Sum)):
        return None
    return as_sum(x, _types(eqn)[1], stack) + as_sum(y, _types(eqn)[1], stack)


def _elementwise_on_uniform(eqn: core.JaxprEqn, _: Stack, *operands: Value) -> Result:
    """The rule for `eq`, `ne`, `not`, `and` and `or` on `UniformArray`, zero or scalar operands.

    It applies the primitive to the fill values, so no array as large as a table is built.
    """
    filled, batched = [], _types(eqn)[1]
    for x, var in zip(operands, eqn.invars, strict=True):
        aval: Aval = var.aval
        if not (isinstance(x, UniformArray) or is_zero(x) or aval.ndim == 0):
            return None
        filled.append(values.as_filled(x, batched.update(dtype=aval.dtype)).values)
    return UniformArray(eqn.primitive.bind(*(_meshes.varying_like(x, filled) for x in filled)))


def _select(eqn: core.JaxprEqn, stack: Stack, which: Value, *cases: Value) -> Result:
    (predicate, aval), kind = _types(eqn), values.common_kind(cases)
    if kind is None or not (
        isinstance(which, UniformArray) or is_zero(which) or predicate.ndim == 0
    ):
        return None
    index = values.as_filled(which, aval.update(dtype=predicate.dtype)).values.astype(jnp.int32)
    if kind == "sum":
        return sum((as_sum(x, aval, stack).masked(index == i) for i, x in enumerate(cases)), ZERO)

    def pick(*options: Array) -> Array:
        return jax.lax.select_n(index, *options)

    if kind == "filled":
        return UniformArray(pick(*(values.as_filled(x, aval).values for x in cases)))
    wholes = [values.as_whole(x, aval, cases) for x in cases]
    present, live = jax.tree.map(pick, *((x.present, x.live) for x in wholes))
    return dataclasses.replace(wholes[0], present=present, live=live)


def _scatter(eqn: core.JaxprEqn, stack: Stack, x: Value, *others: Array) -> Result:
    sparse = eqn.params["tree"].unflatten([None, *others])[1]
    return _add(eqn, stack, x, Sum(tuple(sparse), (), eqn.params["stack"]))


def _write_rows(eqn: core.JaxprEqn, stack: Stack, x: Value, rows: Array) -> Result:
    if not eqn.params["add"]:
        return None
    term = DenseTerm(
        rows, values.over_batch(jnp.asarray(True), _types(eqn)[1]), eqn.params["table"]
    )
    return _add(eqn, stack, x, Sum((), (term,), eqn.params["stack"]))


def look_up(eqn: core.JaxprEqn, table: BroadcastTable, *others: Array) -> list[Array]:
    """Evaluates a lookup in a broadcast table as one in the real table, with more axes of ids."""
    batches: Sequence[Batch] = eqn.params["tree"].unflatten([None, *others])[1]
    front = range(len(table.dims))

    def read(array: Array, keep: Array | None) -> list[Array]:
        kept = batches if keep is None else [batch.masked(keep) for batch in batches]
        kept = jax.tree.map(lambda x: jnp.moveaxis(x, table.dims, front), kept)
        found = lookup(eqn.params["stack"], array, kept, primal=eqn.params["primal"])
        return [jnp.moveaxis(x, front, table.dims) for x in found]

    if table.live is None:
        results = read(table.source, table.present)
    else:
        present = True if table.present is None else table.present
        live = read(table.source, table.live & present)
        stopped = read(jax.lax.stop_gradient(table.source), ~table.live & present)
        results = [*map(jnp.add, live, stopped)]
    return [_meshes.varying_like(x, var.aval) for x, var in zip(results, eqn.outvars, strict=True)]


RULES: dict[str, Callable[..., Result]] = {
    **dict.fromkeys(["copy", "name", "reshard", "sharding_constraint"], _same),
    **dict.fromkeys(["eq", "ne", "not", "and", "or"], _elementwise_on_uniform),
    **dict.fromkeys(["empty", "empty2"], lambda *_: ZERO),
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    "device_put": lambda _, __, x, *others: ZERO if is_zero(x) and not others else None,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reduce_sum": _reduce_sum,
    "convert_element_type": _convert,
    "stop_gradient": _stop_gradient,
    "pvary": _to_varying,
    "psum_invariant": _psum,
    "add_any": _add,
    "select_n": _select,
    scatter.primitive.name: _scatter,
    write_rows.primitive.name: _write_rows,
}
