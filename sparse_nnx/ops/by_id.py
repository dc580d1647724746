"""Reads and writes some rows of a stack's weights or slots, as primitives."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sparse_nnx import _meshes
from sparse_nnx._types import ArrayInput, Aval, Packed, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import lookup
from sparse_nnx.ops.operation import Operation, Tangent, array_type
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.stack import Stack, Table


def _get_types(stack: Stack, stored: Aval, batch: Batch, storage: Storage) -> list[Aval]:
    shape = batch.pooled_shape[: -1 if storage.per_row else None]
    mesh = _meshes.mesh_of((stored, batch))
    spec = batch.pooled_spec(mesh)[: len(shape)]
    return [array_type(shape, mesh, spec, _meshes.varying((stored, batch)), storage.value_dtype)]


def _lower_get(context: Context, stored: Stored, batch: Batch, storage: Storage) -> Array:
    def on_device(stored: Stored, ids: Array) -> Array:
        packed = direct.read(
            context, batch.table, storage, stored, direct.from_everyone(context, ids)
        )
        return storage.unpack(direct.own_part(context, packed, ids.size), batch.table.width)

    shape = batch.pooled_shape[: -1 if storage.per_row else None]
    if batch.is_empty:
        return jnp.zeros(shape, storage.value_dtype)
    get = context.per_device(on_device, (context.stored_spec, PartitionSpec()), PartitionSpec())
    return get(stored, batch.ids.ravel()).reshape(shape)


def _lower_set(
    context: Context, stored: Stored, batch: Batch, rows: Array, storage: Storage
) -> Stored:
    def on_device(stored: Stored, ids: Array, rows: Array) -> Stored:
        rows = keep_in_bounds(rows, batch.table.bounds, storage.dtype)
        ids, packed = direct.from_everyone(context, (ids, storage.pack(rows)))
        return direct.write(context, batch.table, storage, stored, ids, packed)

    if batch.is_empty:
        return stored
    spec, shape = context.stored_spec, storage.decoded_shape(batch.ids.size, batch.table.width)
    write = context.per_device(on_device, (spec, PartitionSpec(), PartitionSpec()), spec)
    return write(stored, batch.ids.ravel(), rows.reshape(shape))


_get = Operation("get_rows", _get_types, _lower_get, access="reads")
set_by_id = Operation(
    "set_rows", lambda _, stored, *__, **___: [stored], _lower_set, access="writes"
)


def _get_jvp(
    stack: Stack, primals: tuple[Stored, Batch], tangents: Sequence[Tangent], storage: Storage
) -> tuple[list[Array], list[Tangent]]:
    if storage != stack.storage:
        _refuse_derivative()
    (change,) = lookup(stack, tangents[0], [primals[1]], primal=False)
    return _get(stack, *primals, storage=storage), [change.astype(storage.value_dtype)]


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "Writing rows, or reading slots, has no derivative. Do it outside the function that is "
        "differentiated."
    )


_get.define_jvp(_get_jvp)
set_by_id.define_jvp(_refuse_derivative)


def get_rows(stack: Stack, storage: Storage, stored: Stored, batch: Batch) -> Array:
    """The rows of a batch that has a bag for each id. Padding is zeros, and an invalid id NaN."""
    checks.check_stored(stack, storage, stored)
    (rows,) = _get(stack, stored, batch, storage=storage)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return rows
    return (
        batch.mark_invalid(rows[..., None])[..., 0] if storage.per_row else batch.mark_invalid(rows)
    )


def set_rows(
    stack: Stack,
    storage: Storage,
    stored: Stored,
    batch: Batch,
    rows: ArrayInput,
    consumes: bool = False,
) -> Stored:
    """The array with those rows replaced. See `Operation` for `consumes`."""
    checks.check_stored(stack, storage, stored)
    checks.check_vma()
    rows, shape = jnp.asarray(rows), batch.pooled_shape[: -1 if storage.per_row else None]
    if rows.shape != shape:
        raise ValueError(
            f"Table {batch.table.name!r}: these ids need values of shape {shape}, got {rows.shape}."
        )
    if storage.bits:
        checks.check_finite(storage, batch.table, jnp.where(batch.valid(), rows, 0))
    # Copies of the table stay equal, since the rows of all the devices that differ are gathered.
    batch = batch.replace(ids=_meshes.varying_like(batch.ids, rows))
    return set_by_id(stack, stored, batch, rows, storage=storage, consumes=consumes)[0]


def _as_words(storage: Storage, table: Table, ids: Array) -> tuple[Storage, Batch]:
    """Describes integer rows as the plain words that hold them, so that nothing decodes them."""
    if storage.bits:
        storage = dataclasses.replace(storage, width=storage.stride, bits=0)
        table = dataclasses.replace(table, width=storage.stride)
    return storage, make_batch(table.name, table, "none", ids)


def get_packed(stack: Stack, storage: Storage, stored: Stored, table: Table, ids: Array) -> Packed:
    """Some rows with the bits that they are stored in. Only float rows are cut to their width."""
    storage, batch = _as_words(storage, table, ids)
    return get_rows(stack, storage, stored, batch)


def set_packed(
    stack: Stack, storage: Storage, stored: Stored, table: Table, ids: Array, rows: Packed
) -> Stored:
    """The inverse of `get_packed`."""
    storage, batch = _as_words(storage, table, ids)
    return set_rows(stack, storage, stored, batch, rows)
