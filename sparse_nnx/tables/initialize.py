"""Makes a stack's arrays. Values depend on the key, the table's name and the logical row only."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from sparse_nnx.exchange.plan import logical_rows
from sparse_nnx.kernels.entries import pack
from sparse_nnx.ops import logical
from sparse_nnx.optim.base import SlotSpec, accepts
from sparse_nnx.specs.initializers import Pretrained, RowInitializer, name_words, table_key
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack, Table

_CHUNK_BYTES = 2**20


@functools.partial(jax.jit, static_argnums=(0, 1))
def constant_array(stack: Stack, form: SlotSpec) -> jax.Array:
    """Lines, or a per-row slot, filled with one value."""
    shape = (stack.shard_rows,) if form.per_row else stack.packing.shape(stack.shard_rows)
    array = logical.on_shards(stack, lambda: form(None, shape), ())()
    if meshes.manual_axes() and stack.axes:
        return jax.lax.pcast(array, stack.axes, to="varying")
    return array


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _fill_by_row(
    stack: Stack,
    tables: tuple[Table, ...],
    initializer: RowInitializer,
    lines: jax.Array,
    key: jax.Array,
) -> jax.Array:
    """Fills tables of one width, a chunk of lines at a time, in one loop for them all."""
    packing, k = stack.packing, stack.packing.rows_per_line
    first = tables[0].offset // k
    count = packing.shape(tables[-1].offset + tables[-1].shard_rows)[0] - first
    step = min(count, max(1, _CHUNK_BYTES // (4 * packing.line_width)))

    def fill(lines: jax.Array, key: jax.Array) -> jax.Array:
        keys = jax.vmap(table_key, (None, 0))(
            key, jnp.asarray([name_words(t.name) for t in tables])
        )
        shard = logical.shard_index(stack)

        def fill_chunk(i: jax.Array, lines: jax.Array) -> jax.Array:
            start = first + jnp.minimum(i * step, count - step)
            local = start * k + jnp.arange(step * k, dtype=jnp.int32)
            ids = jnp.stack([logical_rows(stack, t, shard, local - t.offset) for t in tables])
            make = jax.vmap(lambda key, index: initializer.row(key, index, tables[0].width))
            new = pack(make(keys[ids.argmax(axis=0)], ids.max(axis=0)), packing)
            mine = jnp.repeat(ids.max(axis=0) >= 0, packing.stride).reshape(new.shape)
            new = jnp.where(mine, new, jax.lax.dynamic_slice_in_dim(lines, start, step))
            return jax.lax.dynamic_update_slice_in_dim(lines, new, start, 0)

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-count // step)), fill_chunk, lines)

    return logical.on_shards(stack, fill, (stack.spec, PartitionSpec()))(lines, key)


write_in_place = jax.jit(logical.write_array, static_argnums=(0, 1), donate_argnums=2)


def _fill_whole(stack: Stack, table: Table, initializer: Any, lines: jax.Array, key: Any) -> Any:
    """Calls an initializer once, with the full shape: fan-based ones take their scale from it."""
    shape = (table.rows, table.width)

    def make(key: jax.Array) -> jax.Array:
        dtype = (jnp.float32,) if accepts(initializer, 3) else ()
        values = initializer(table_key(key, name_words(table.name)), shape, *dtype)
        if (found := getattr(values, "shape", type(values).__name__)) != shape:
            raise ValueError(
                f"The initializer of table {table.name!r} must return an array of shape {shape}, "
                f"but gave {found}. To shard a table, pass mesh= instead of wrapping it."
            )
        return jnp.asarray(values, jnp.float32)

    def fill(lines: jax.Array, key: jax.Array) -> jax.Array:
        return logical.write_array(stack, table, lines, logical.make_rows(stack, table, make, key))

    return jax.jit(fill, donate_argnums=0)(lines, key)


def initial_array(stack: Stack, initializers: Mapping[str, Any], key: jax.Array) -> jax.Array:
    """The stack's lines, from an initializer for each of its tables."""
    lines = constant_array(stack, SlotSpec())
    by_row: dict[Any, list[Table]] = {}
    for table in stack.tables:
        initializer = initializers[table.name]
        if isinstance(initializer, RowInitializer):
            by_row.setdefault((initializer, table.width), []).append(table)
        elif isinstance(initializer, Pretrained):
            rows = logical.rows_from_array(stack, table, initializer.array())
            lines = write_in_place(stack, table, lines, rows)
        else:
            lines = _fill_whole(stack, table, initializer, lines, key)
    for (initializer, _), tables in by_row.items():
        lines = _fill_by_row(stack, tuple(tables), initializer, lines, key)
    return lines


def initial_slot(stack: Stack, initializer: Any) -> jax.Array:
    """One slot of the stack."""
    if isinstance(initializer, SlotSpec):
        return constant_array(stack, initializer)
    initializers = {table.name: initializer for table in stack.tables}
    return initial_array(stack, initializers, jax.random.key(0))
