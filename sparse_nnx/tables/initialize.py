"""Makes a stack's arrays. Values depend on the key, the table's name and the logical row only."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sparse_nnx import _checks
from sparse_nnx._types import COMPUTE_DTYPE, Count, Key, Stored
from sparse_nnx.kernels.slices import put_lines, take_lines
from sparse_nnx.ops import row_order
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.specs.initializers import Pretrained, RowInitializer, name_words, table_key
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.slots import Initializer, SlotSpec
from sparse_nnx.storage.stack import Stack, Table

_CHUNK_BYTES = 2**20


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=4)
def _fill_by_row(
    stack: Stack,
    storage: Storage,
    tables: tuple[Table, ...],
    initializer: RowInitializer,
    stored: Stored,
    key: Key,
) -> Stored:
    """Fills tables of one width, a chunk of lines at a time, in one loop for them all."""
    k = storage.rows_per_line
    first = tables[0].offset // k
    count = storage.shape(tables[-1].offset + tables[-1].shard_rows)[0] - first
    step = min(count, max(1, _CHUNK_BYTES // storage.nbytes(k)))

    def fill(stored: Stored, key: Key) -> Stored:
        names = jnp.asarray([name_words(table.name) for table in tables])
        keys, shard = jax.vmap(table_key, (None, 0))(key, names), row_order.shard_index(stack)

        def fill_chunk(i: Count, stored: Stored) -> Stored:
            start = first + jnp.minimum(i * step, count - step)
            local = start * k + jnp.arange(step * k, dtype=jnp.int32)
            ids = jnp.stack([stack.ids_at(t, shard, local - t.offset) for t in tables])
            make = jax.vmap(lambda key, index: initializer.row(key, index, tables[0].width))
            new = storage.encode(make(keys[ids.argmax(axis=0)], ids.max(axis=0)))
            mine = jnp.repeat(ids.max(axis=0) >= 0, storage.stride).reshape(new.shape)
            new = jnp.where(mine, new, take_lines(stored, start, step))
            return put_lines(stored, start, new)

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-count // step)), fill_chunk, stored)

    return row_order.on_shards(stack, fill, (stack.spec, PartitionSpec()))(stored, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _write(stack: Stack, storage: Storage, table: Table, stored: Stored, rows: Array) -> Stored:
    return write_rows(stack, stored, rows, table=table, storage=storage, add=False)[0]


def draw(initializer: Initializer, key: Key, shape: tuple[int, ...]) -> Array:
    """Calls an initializer, which need not take a type."""
    return initializer(key, shape, *[COMPUTE_DTYPE] * _checks.accepts(initializer, 3))


def _fill_whole(
    stack: Stack, storage: Storage, table: Table, initializer: Initializer, stored: Stored, key: Key
) -> Stored:
    """Calls an initializer once, with the full shape: fan-based ones take their scale from it."""
    shape = (table.rows, table.width)

    def make(key: Key) -> Array:
        values = draw(initializer, table_key(key, name_words(table.name)), shape)
        if (found := getattr(values, "shape", type(values).__name__)) != shape:
            raise ValueError(
                f"The initializer of table {table.name!r} must return an array of shape {shape}, "
                f"but gave {found}. To shard a table, pass mesh= instead of wrapping it."
            )
        return jnp.asarray(values, COMPUTE_DTYPE)

    def fill(stored: Stored, key: Key) -> Stored:
        return _write(stack, storage, table, stored, row_order.make_rows(stack, table, make, key))

    return jax.jit(fill, donate_argnums=0)(stored, key)


def initial_array(
    stack: Stack, storage: Storage, initializers: Mapping[str, Initializer], key: Key
) -> Stored:
    """One of the stack's arrays, from an initializer for each of its tables."""
    stored = constant_array(stack, storage, 0)
    by_row: dict[tuple[RowInitializer, int], list[Table]] = {}
    for table in stack.tables:
        initializer = initializers[table.name]
        if isinstance(initializer, RowInitializer):
            by_row.setdefault((initializer, table.width), []).append(table)
        elif isinstance(initializer, Pretrained):
            rows = row_order.rows_from_array(stack, table, storage, initializer.array())
            stored = _write(stack, storage, table, stored, rows)
        else:
            stored = _fill_whole(stack, storage, table, initializer, stored, key)
    for (row_initializer, _), tables in by_row.items():
        stored = _fill_by_row(stack, storage, tuple(tables), row_initializer, stored, key)
    return stored


def initial_slot(stack: Stack, name: str, initializer: Initializer) -> Stored:
    """The stack's slot of that name."""
    if isinstance(initializer, SlotSpec):
        return constant_array(stack, stack.slot_storages[name], initializer.initial_value)
    initializers = {table.name: initializer for table in stack.tables}
    return initial_array(stack, stack.slot_storages[name], initializers, jax.random.key(0))
