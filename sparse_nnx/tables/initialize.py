"""Makes a stack's arrays. Values depend on the key, the table's name and the logical row only."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx import _checks
from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, ArrayInput, Count, Key, Stored
from sparse_nnx.kernels import host_memory
from sparse_nnx.kernels.slices import put_lines, take_lines
from sparse_nnx.ops import row_order
from sparse_nnx.ops.pretrained import loads_in_parts, write_in_parts
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.specs import elementwise
from sparse_nnx.specs.initializers import Pretrained, RowInitializer, name_words, table_key
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.placement import Placement
from sparse_nnx.storage.row_optimizer import slots_of
from sparse_nnx.storage.slots import Initializer, SlotSpec
from sparse_nnx.storage.stack import Stack, Table

_SMALL_CHUNK, _LARGE_CHUNK = 2**12, 2**19  # In elements.


class _Places(NamedTuple):
    """Some tables of one stack, in order. As data, their number adds nothing to compile."""

    offsets: Int32[Array, " tables"]
    rows: Int32[Array, " tables"]
    rotations: Int32[Array, " tables"]
    keys: Key


class _Recipe(NamedTuple):
    """All that decides the program which makes a chunk. Tables of any size share it."""

    storage: Storage
    shards: int
    initializer: RowInitializer
    width: int
    lines: int


@functools.partial(jax.jit, static_argnums=0)
def _make_chunk(
    recipe: _Recipe, places: _Places, shard: Count, start: Count
) -> tuple[Stored, Array]:
    """The lines from `start` on, and whether each of their rows belongs to one of the tables."""
    storage, shards, k = recipe.storage, recipe.shards, recipe.storage.rows_per_line
    local = start * k + jnp.arange(recipe.lines * k, dtype=jnp.int32)
    own = jnp.maximum(jnp.searchsorted(places.offsets, local, side="right") - 1, 0)
    placement = Placement(shards, places.rows[own], places.offsets[own], places.rotations[own])
    ids = placement.ids_at(shard, local)
    make = jax.vmap(lambda key, index: recipe.initializer.row(key, index, recipe.width))
    return storage.encode(make(places.keys[jnp.where(ids >= 0, own, 0)], ids)), ids >= 0


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put_chunk(
    storage: Storage, stored: Stored, start: Count, new: Stored, is_real: Array
) -> Stored:
    mine = jnp.repeat(is_real, new.size // len(is_real)).reshape(new.shape)[: len(stored)]
    return put_lines(
        stored,
        storage,
        start,
        jnp.where(mine, new[: len(mine)], take_lines(stored, storage, start, len(mine))),
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _put_chunks(
    stack: Stack, recipe: _Recipe, stored: Stored, places: _Places, starts: Array
) -> Stored:
    def fill(stored: Stored, places: _Places, starts: Array) -> Stored:
        def put(stored: Stored, start: Count) -> tuple[Stored, None]:
            chunk = _make_chunk(recipe, places, row_order.shard_index(stack), start)
            return _put_chunk(recipe.storage, stored, start, *chunk), None

        return jax.lax.scan(put, stored, starts)[0]

    in_specs = stack.spec, PartitionSpec(), PartitionSpec()
    return row_order.on_shards(stack, fill, in_specs)(stored, places, starts)


_table_keys = jax.jit(jax.vmap(table_key, (None, 0)))


def _chunk_lines(storage: Storage, count: int, keys: Key) -> int:
    """How many of `count` lines to make at once."""
    if "rbg" in str(jax.random.key_impl(keys)):
        # Under vmap these keys draw from a chunk's first key alone, so its size must never change.
        padded = Storage.of_width(storage.width)
        rows = max(1, 2**20 // padded.nbytes(padded.rows_per_line)) * padded.rows_per_line
        return min(count, rows // storage.rows_per_line)
    is_large = count * storage.line_width >= _LARGE_CHUNK
    return max(1, (_LARGE_CHUNK if is_large else _SMALL_CHUNK) // storage.line_width)


def _fill_by_row(
    stack: Stack,
    storage: Storage,
    tables: Sequence[Table],
    initializer: RowInitializer,
    stored: Stored,
    key: Key,
) -> Stored:
    """Fills tables of one width, a chunk of lines at a time."""
    first = tables[0].offset // storage.rows_per_line
    last = storage.shape(tables[-1].offset + tables[-1].shard_rows)[0]
    keys = _table_keys(key, np.stack([name_words(table.name) for table in tables]))
    lines = _chunk_lines(storage, last - first, keys)
    recipe = _Recipe(storage, stack.shards, initializer, tables[0].width, lines)
    numbers: ArrayInput = np.array([(t.offset, t.rows, t.rotation) for t in tables], np.int32)
    places = _Places(numbers[:, 0], numbers[:, 1], numbers[:, 2], keys)
    # The last chunk is shifted back to fit, and overlaps the one before.
    starts = np.clip(np.arange(first, last, lines), 0, max(0, last - lines)).astype(np.int32)
    if (
        stack.mesh is not None
        or isinstance(stored, jax.core.Tracer)
        or isinstance(key, jax.core.Tracer)
    ):
        return _put_chunks(stack, recipe, stored, places, starts)
    for start in starts:  # A loop in Python compiles only the copy for this table's size.
        chunk = _make_chunk(recipe, places, np.int32(0), start)
        stored = _put_chunk(storage, stored.block_until_ready(), start, *chunk)
    return stored


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _write(stack: Stack, storage: Storage, table: Table, stored: Stored, rows: Array) -> Stored:
    return write_rows(stack, stored, rows, table=table, storage=storage, add=False)[0]


def draw(initializer: Initializer, key: Key, shape: tuple[int, ...]) -> Array:
    """Calls an initializer, which need not take a type."""
    return initializer(key, shape, *[COMPUTE_DTYPE] * _checks.accepts(initializer, 3))


def _fill_by_slices(
    stack: Stack,
    storage: Storage,
    table: Table,
    make: Callable[[Key], Array],
    stored: Stored,
    key: Key,
) -> Stored:
    """Fills a shard in host memory. Each turn computes only its own slice of `make(key)`."""
    placement, shard = stack.placement(table), row_order.shard_index(stack)
    count = min(table.shard_rows, max(1, _LARGE_CHUNK // table.width))

    def put(stored: Stored, part: Count) -> tuple[Stored, None]:
        # Without the barrier, XLA would make the whole table once, before the loop.
        own_key, start = jax.lax.optimization_barrier(
            (key, jnp.minimum(part * count, table.shard_rows - count))
        )
        by_shard = pad_to(make(own_key), (table.shard_rows * stack.shards,)).reshape(
            table.shard_rows, stack.shards, -1
        )
        corner = start, placement.first_id(shard), np.int32(0)
        values = jax.lax.dynamic_slice(by_shard, corner, (count, 1, table.width))[:, 0]
        rows = table.offset + start + jnp.arange(count, dtype=jnp.int32)
        return host_memory.write_rows(stored, storage, rows, storage.pack(values)), None

    return jax.lax.scan(put, stored, jnp.arange(-(-table.shard_rows // count), dtype=jnp.int32))[0]


class _CanDrawByRow(Exception):  # noqa: N818
    """Ends the trace of `_fill_whole`, with the `RowInitializer` that gives the same values."""


def _fill_whole(
    stack: Stack, storage: Storage, table: Table, initializer: Initializer, stored: Stored, key: Key
) -> Stored:
    """Calls an initializer once, with the full shape: fan-based ones take their scale from it.

    Only that call, under the table's mesh, shows whether it is elementwise. If so, this raises
    `_CanDrawByRow` before anything is compiled.
    """
    shape = (table.rows, table.width)

    def checked(key: Key) -> Array:
        values = draw(initializer, key, shape)
        if (found := getattr(values, "shape", type(values).__name__)) != shape:
            raise ValueError(
                f"The initializer of table {table.name!r} must return an array of shape {shape}, "
                f"but gave {found}. To shard a table, pass mesh= instead of wrapping it."
            )
        return jnp.asarray(values, COMPUTE_DTYPE)

    def make(key: Key) -> Array:
        whole = jax.make_jaxpr(checked)(key)
        if (each_row := elementwise.by_row(whole, key)) is not None:
            raise _CanDrawByRow(each_row)
        return core.jaxpr_as_fun(whole)(table_key(key, name_words(table.name)))[0]

    def fill(stored: Stored, key: Key) -> Stored:
        if storage.on_host:
            fill_shard = functools.partial(_fill_by_slices, stack, storage, table, make)
            return row_order.on_shards(stack, fill_shard, (stack.spec, PartitionSpec()))(
                stored, key
            )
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
        elif isinstance(initializer, Pretrained) and loads_in_parts(
            stack, storage, stored, initializer.array()
        ):
            stored = write_in_parts(
                stack, table, storage, stored, initializer.array(), consumes=True
            )
        elif isinstance(initializer, Pretrained):
            rows = row_order.rows_from_array(stack, table, storage, initializer.array())
            stored = _write(stack, storage, table, stored, rows)
        else:
            try:
                stored = _fill_whole(stack, storage, table, initializer, stored, key)
            except _CanDrawByRow as found:
                by_row.setdefault((found.args[0], table.width), []).append(table)
    for (row_initializer, _), tables in by_row.items():
        stored = _fill_by_row(stack, storage, tables, row_initializer, stored, key)
    return stored


def initial_slot(stack: Stack, name: str, weights: Stored) -> Stored:
    """The stack's slot of that name, for those weights."""
    storage, common = stack.slot_storages[name], slots_of(stack.rule)[name]
    if not isinstance(common, SlotSpec):
        initializers = {table.name: common for table in stack.tables}
        return initial_array(stack, storage, initializers, jax.random.key(0))
    stored = constant_array(stack, storage, common.initial_value)
    for table in stack.tables:  # Under optax, each may start in its own way.
        own: Any = stack.slots_for(table).get(name, common)
        if getattr(own, "copies_weights", False):
            (rows,) = read_rows(stack, weights, table=table, storage=stack.storage)
            stored = _write(stack, storage, table, stored, rows)
        elif own.initial_value != common.initial_value:
            (rows,) = read_rows(stack, stored, table=table, storage=storage)
            stored = _write(stack, storage, table, stored, jnp.full_like(rows, own.initial_value))
    return stored
