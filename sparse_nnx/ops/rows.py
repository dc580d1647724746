"""Reads and writes all of a table's rows, each shard its own, as linear primitives.

The rows come as `[shards * table.shard_rows, table.width]`: shard by shard, padding included.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from sparse_nnx.exchange.context import Context
from sparse_nnx.kernels.entries import pack, unpack
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Packing, Stack, Table


def _span(packing: Packing, table: Table) -> tuple[int, int, int]:
    """The lines that hold the table, and how many rows of the first belong to other tables."""
    first, skipped = divmod(table.offset, packing.rows_per_line)
    return first, first + packing.shape(skipped + table.shard_rows)[0], skipped


def read_shard(lines: jax.Array, packing: Packing, table: Table) -> jax.Array:
    """A table's rows in one shard."""
    first, last, skipped = _span(packing, table)
    return unpack(lines[first:last], packing)[skipped : skipped + table.shard_rows, : table.width]


def write_shard(
    lines: jax.Array, rows: jax.Array, packing: Packing, table: Table, add: bool = False
) -> jax.Array:
    """One shard with a table's rows replaced or, with `add`, increased."""
    first, last, skipped = _span(packing, table)
    new = pack(jnp.pad(rows, ((skipped, 0), (0, 0))), packing)
    if add:
        new += lines[first:last]
    elif skipped or table.shard_rows % packing.rows_per_line:
        line, lane = (jax.lax.broadcasted_iota(jnp.int32, new.shape, axis) for axis in (0, 1))
        row = line * packing.rows_per_line + lane // packing.stride - skipped
        new = jnp.where((row >= 0) & (row < table.shard_rows), new, lines[first:last])
    return jax.lax.dynamic_update_slice_in_dim(lines, new, first, 0)


def _read_types(stack: Stack, lines: Any, table: Table) -> Any:
    shards = 1 if meshes.manual_axes() else stack.shards
    shape = (*lines.shape[:-2], shards * table.shard_rows, table.width)
    return [array_type(shape, lines.sharding.mesh, meshes.spec_of(lines), meshes.varying(lines))]


def _lower_read(context: Context, lines: jax.Array, table: Table) -> jax.Array:
    spec, packing = context.stack.spec, context.stack.packing
    return context.per_device(lambda lines: read_shard(lines, packing, table), spec, spec)(lines)


def _lower_write(
    context: Context, lines: jax.Array, rows: jax.Array, table: Table, add: bool
) -> Any:
    def write(lines: jax.Array, rows: jax.Array) -> jax.Array:
        return write_shard(lines, rows, context.stack.packing, table, add)

    return context.per_device(write, context.stack.spec, context.stack.spec)(lines, rows)


read_rows = Operation("read_rows", _read_types, _lower_read)
"""`read_rows(stack, lines, table=...)`: a list of one, the table's rows."""

write_rows = Operation("write_rows", lambda _, lines, rows, **static: [lines], _lower_write)
"""`write_rows(stack, lines, rows, table=..., add=...)`: a list of one, the new lines."""


def _define_linear(operation: Operation, transpose: Any) -> None:
    def jvp(stack: Stack, primals: Any, tangents: Any, **static: Any) -> Any:
        changes = map(ad.instantiate_zeros, tangents)
        return operation(stack, *primals, **static), operation(stack, *changes, **static)

    operation.define_jvp(jvp)
    operation.define_transpose(transpose)


def _read_transpose(stack: Stack, cotangents: Any, lines: Any, table: Table) -> Any:
    if isinstance(cotangents[0], ad.Zero):
        return [None]
    return write_rows(stack, ad.zeros_like_aval(lines.aval), cotangents[0], table=table, add=True)


def _write_transpose(
    stack: Stack, cotangents: Any, lines: Any, rows: Any, table: Table, add: bool
) -> Any:
    d_lines = ad.instantiate_zeros(cotangents[0])
    (d_rows,) = read_rows(stack, d_lines, table=table)
    if not add:
        (d_lines,) = write_rows(stack, d_lines, jnp.zeros_like(d_rows), table=table, add=False)
    return [d for d, x in ((d_lines, lines), (d_rows, rows)) if ad.is_undefined_primal(x)]


_define_linear(read_rows, _read_transpose)
_define_linear(write_rows, _write_transpose)
