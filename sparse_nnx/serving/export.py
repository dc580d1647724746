"""Reads a table's rows onto the host in parts, for other systems to take."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from sparse_nnx._types import PADDING, ArrayInput
from sparse_nnx.ops import parts
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.stack import StoredArray, Table


def _compact_parts(
    array: StoredArray, table: Table
) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
    """Ranges of ids, each with those of its ids that this host holds, and their compacted rows."""
    stack, storage = array.stack, array.storage
    placement, size = stack.placement(table), parts.rows_a_part(table.width)
    shards = list(parts.own_shards(parts.as_laid_out(array), is_first_host=True))
    for start in range(0, table.rows, size):
        wanted = range(start, min(start + size, table.rows))
        rows = np.empty(storage.compact_shape(len(wanted), table.width), storage.dtype)
        is_held = np.zeros(len(wanted), bool)
        for shard in shards:
            held = placement.ids_in(stack.shard_of(shard.index, storage))
            own = slice((held.start - start) % held.step, None, held.step)
            if wanted[own]:
                local = placement.rows_of(wanted[own])
                with jax.set_mesh(None):  # Each device works by itself.
                    rows[own] = parts.read_part(storage, shard.data, 0, local, table.width)
                is_held[own] = True
        yield wanted, is_held, rows


def _codes(bits: int, width: int, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The codes, scales and offsets of compacted integer rows."""
    codes = np.ascontiguousarray(rows[:, :-2]).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), 2 * codes.shape[1])
    scales, offsets = rows[:, -2:].T.copy().view(FLOAT32)
    return np.ascontiguousarray(codes[:, :width]), scales, offsets


def iter_rows(
    array: StoredArray, table: Table, keys_of: Callable[[np.ndarray], ArrayInput] | None, raw: bool
) -> Iterator[tuple[np.ndarray, ...]]:
    """See `EmbeddingTables.iter_rows`. For a keyed table, `keys_of` gives the keys of rows."""
    storage = array.storage
    if storage.batch_shape(array.value):
        raise ValueError(
            f"Table {table.name!r} has batch axes. Take one member first, as in "
            "jax.tree.map(lambda x: x[0], tables)."
        )
    if raw and not storage.bits:
        raise ValueError(
            f"Table {table.name!r} holds floats, so it has no codes. Leave out raw=True, or "
            "convert it with astype(jnp.int8)."
        )
    stored = Storage.of_width(table.width, np.dtype(storage.kind), tight=True)
    floats = Storage.of_width(table.width, tight=True)

    def generate() -> Iterator[tuple[np.ndarray, ...]]:
        for wanted, is_kept, rows in _compact_parts(array, table):
            ids = np.arange(wanted.start, wanted.stop)
            if storage.bits and not raw:
                with jax.set_mesh(None):
                    decoded = parts.converted(
                        stored, floats, None, parts.padded_to_power_of_two(rows)
                    )
                rows = floats.compact(np.asarray(decoded)[: len(ids)], table.width)
            if keys_of is not None:
                ids = np.asarray(keys_of(parts.padded_to_power_of_two(ids, PADDING)))[: len(ids)]
                is_kept &= ids != PADDING
            if is_kept.any():
                ids, rows = ids[is_kept], rows[is_kept]
                yield (ids, *_codes(storage.bits, table.width, rows)) if raw else (ids, rows)

    return generate()
