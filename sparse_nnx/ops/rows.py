"""Reads and writes all of a table's rows, each shard its own, as linear primitives.

The rows are in *shard order*: `[shards * table.shard_rows, table.width]`, one shard after
another, padding included. Those of a per-row slot have no second axis.
"""

from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.kernels.slices import put_lines, take_lines
from sparse_nnx.ops import checks
from sparse_nnx.ops.operation import Linear, Operation, Tangent, array_type
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.stack import Stack, Table


def _span(storage: Storage, table: Table) -> tuple[int, int, int]:
    """The lines that hold the table, and how many rows of the first belong to other tables."""
    first, skipped = divmod(table.offset, storage.rows_per_line)
    return first, first + storage.shape(skipped + table.shard_rows)[0], skipped


def _wide(storage: Storage) -> np.dtype:
    """The type of rows here. Their cotangents have it too, so it is never 16 bits."""
    return storage.dtype if storage.per_row else FLOAT32


def _read_types(stack: Stack, stored: Aval, table: Table, storage: Storage) -> list[Aval]:
    rows = table.shard_rows * (1 if _meshes.manual_axes() else stack.shards)
    shape = storage.batch_shape(stored) + storage.decoded_shape(rows, table.width)
    spec, varying = _meshes.spec_of(stored), _meshes.varying(stored)
    return [array_type(shape, stored.sharding.mesh, spec, varying, _wide(storage))]


def _lower_read(context: Context, stored: Stored, table: Table, storage: Storage) -> Array:
    first, last, skipped = _span(storage, table)

    def read(stored: Stored) -> Array:
        lines = (
            take_lines(stored, storage, first, last - first)
            if storage.on_host
            else stored[first:last]
        )
        rows = storage.decode(lines, table.width)[skipped:][: table.shard_rows]
        return rows.astype(_wide(storage))

    return context.per_device(read, context.stack.spec, context.stack.spec)(stored)


def _lower_write(
    context: Context, stored: Stored, rows: Array, table: Table, storage: Storage, add: bool
) -> Stored:
    first, last, skipped = _span(storage, table)
    if add:
        checks.check_accumulates(context.stack)

    def write(stored: Stored, rows: Array) -> Stored:
        new = storage.encode(jnp.pad(rows, [(skipped, 0), (0, 0)][: storage.rank]))
        if add:
            new += stored[first:last]
        elif skipped or table.shard_rows % storage.rows_per_line:
            row = storage.row_of_element(new) - skipped
            new = jnp.where(
                (row >= 0) & (row < table.shard_rows),
                new,
                take_lines(stored, storage, first, len(new)),
            )
        return put_lines(stored, storage, first, new)

    return context.per_device(write, context.stack.spec, context.stack.spec)(stored, rows)


read_rows = Operation("read_rows", _read_types, _lower_read)
"""`read_rows(stack, stored, table=..., storage=...)`: a list of one, the table's rows."""

write_rows = Operation("write_rows", lambda _, stored, rows, **static: [stored], _lower_write)
"""`write_rows(stack, stored, rows, table=..., storage=..., add=...)`: a list of one, the stored
array with the table's rows replaced or, with `add`, increased."""


def _define_linear(operation: Operation, transpose: Callable[..., Sequence[Tangent]]) -> None:
    def jvp(
        stack: Stack, primals: Sequence[Array], tangents: Sequence[Tangent], **static: Hashable
    ) -> tuple[list[Array], list[Tangent]]:
        changes = map(ad.instantiate_zeros, tangents)
        return operation(stack, *primals, **static), operation(stack, *changes, **static)

    operation.define_jvp(jvp)
    operation.define_transpose(transpose)


def _read_transpose(
    stack: Stack, cotangents: Sequence[Tangent], stored: Linear, **static: Hashable
) -> Sequence[Tangent]:
    if isinstance(cotangents[0], ad.Zero):
        return [None]
    return write_rows(stack, ad.zeros_like_aval(stored.aval), cotangents[0], add=True, **static)


def _write_transpose(
    stack: Stack,
    cotangents: Sequence[Tangent],
    stored: Linear,
    rows: Linear,
    add: bool,
    **static: Hashable,
) -> list[Tangent]:
    d_stored = ad.instantiate_zeros(cotangents[0])
    (d_rows,) = read_rows(stack, d_stored, **static)
    if not add:
        (d_stored,) = write_rows(stack, d_stored, jnp.zeros_like(d_rows), add=False, **static)
    return [d for d, x in ((d_stored, stored), (d_rows, rows)) if ad.is_undefined_primal(x)]


_define_linear(read_rows, _read_transpose)
_define_linear(write_rows, _write_transpose)
