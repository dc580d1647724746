"""Puts given keys in given rows, and takes keys out. Everything here runs on one device.

Every device has all the keys, and deals with those whose groups it holds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import PADDING
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.counting import saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.cells import CellRequest
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.vocabulary import free_rows, groups
from sparse_nnx.vocabulary.space import Counters, KeyArrays, KeySpace


class NewCells(NamedTuple):
    """What the cells of some distinct keys are to hold. A state of 0 is padding."""

    keys: Keys
    state: Int32[Array, " n"]
    time: Int32[Array, " n"]
    uses: Int32[Array, " n"]


def insert(
    context: Context, space: KeySpace, arrays: KeyArrays, index: Array, new: NewCells
) -> tuple[KeyArrays, Array]:
    """Stores keys that a vocabulary lacks, but for `free`. It also gives their rows, or -1s."""
    pairs = groups.own_pairs(context, space.buckets.placements(index), arrays.buckets, new.keys)
    pairs = jnp.where(new.state[:, None] == 0, -1, pairs)
    request = CellRequest(new.state, jnp.zeros_like(new.state), new.time)
    stored, placed = context.kernels.place(arrays.buckets, pairs, new.keys, request)
    cell = jnp.where(new.state > 0, placed.cell, -1)
    if space.counts_uses:
        stored = groups.Uses.of(stored, pairs, cell).start(stored, new.uses)
    rows = context.over(jax.lax.psum, jnp.where(cell < 0, 0, new.state), space.axes) - 1
    row_keys = groups.write_row_keys(context, space, arrays.row_keys, index, rows, new.keys)
    counters, is_own = Counters.of(arrays.counters), jnp.arange(len(space.entries)) == index
    wanted, added = ((x > 0).sum(dtype=np.int32) for x in (new.state, rows + 1))
    arrays = arrays._replace(buckets=stored, row_keys=row_keys).with_counters(
        size=counters.size + jnp.where(is_own, added, 0),
        refused=saturating_add(counters.refused, jnp.where(is_own, wanted - added, 0)),
    )
    return arrays, rows


def _remove(
    context: Context, space: KeySpace, arrays: KeyArrays, index: Array, keys: Keys
) -> tuple[KeyArrays, Array]:
    """Forgets distinct keys, but for `free`. It also gives the rows that they had, or -1s."""
    pairs = groups.own_pairs(context, space.buckets.placements(index), arrays.buckets, keys)
    _, found = context.kernels.probe(arrays.buckets, pairs, keys)
    cleared = dict.fromkeys(range(buckets.WIDTH // buckets.CELLS), jnp.zeros_like(found.cell))
    stored = buckets.write(arrays.buckets, pairs, found.cell, cleared)
    if space.counts_uses:
        stored = groups.Uses.of(stored, pairs, found.cell).start(stored, cleared[0])
    rows = context.over(jax.lax.psum, jnp.maximum(found.state, 0), space.axes) - 1
    none = jnp.full_like(rows, PADDING)
    row_keys = groups.write_row_keys(context, space, arrays.row_keys, index, rows, Keys(none, none))
    size = Counters.of(arrays.counters).size.at[index].add(-(rows >= 0).sum(dtype=np.int32))
    return arrays._replace(buckets=stored, row_keys=row_keys).with_counters(size=size), rows


def _is_last_of_its_value(context: Context, *columns: Array) -> Bool[Array, " n"]:
    words = [x.view(np.uint32) for x in columns]
    in_order, order, _ = context.kernels.sort_pairs(words, [32] * len(words), ())
    return context.kernels.move(jnp.roll(run_starts(*in_order), -1).astype(np.int32), order) > 0


def _masked(keys: Keys, keep: Array) -> Keys:
    return jax.tree.map(lambda x: jnp.where(keep, x, PADDING), keys)


def assign(
    context: Context,
    space: KeySpace,
    arrays: KeyArrays,
    index: Array,
    window: int,
    keys: Keys,
    ids: Array,
) -> tuple[KeyArrays, Int32[Array, "n 2"]]:
    """Gives each row its key. Of pairs that share a row or a key, the last wins.

    Args:
      window: the vocabulary's `free_rows.window_size`.

    Returns:
      The arrays, and for each pair two rows that are now without a key, or -1s.
    """
    placement, storage = space.row_keys.placements(index), space.row_keys.storage
    wins = _is_last_of_its_value(context, ids) & (ids >= 0) & (ids < placement.rows)
    ids, keys = jnp.where(wins, ids, -1), _masked(keys, wins)
    keys = _masked(keys, _is_last_of_its_value(context, keys.high, keys.low))

    counters, reader = Counters.of(arrays.counters), context.for_stack(space.row_keys)
    own_rows = placement.rows_in(context.index(space.axes), ids)
    owners = context.kernels.finished(
        ids, lambda: ~direct.read_own(reader, storage, arrays.row_keys, own_rows)
    )
    arrays, emptied = _remove(context, space, arrays, index, Keys(*owners.T))
    arrays, left = _remove(context, space, arrays, index, keys)
    times, uses = jnp.full_like(ids, counters.now[index]), jnp.full_like(ids, groups.as_uses(1))
    new = NewCells(keys, jnp.where(keys.is_padding, 0, ids + 1), times, uses)
    arrays, given = insert(context, space, arrays, index, new)
    flips, rows = (emptied, left, given), jnp.stack([ids, left], axis=1)
    free, is_free = free_rows.with_flipped(space, arrays.free, counters.size, index, window, flips)
    return arrays._replace(free=free), jnp.where(is_free(rows), rows, -1)
