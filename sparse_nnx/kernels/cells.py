"""Puts new keys into the cells of a vocabulary's buckets. cpu/src/cells.h repeats it.

The result is that of placing the keys one after another. So it does not matter how a mesh splits
them into rounds, as long as the keys that share a bucket keep their order.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._types import Stored
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.buckets import CELLS, Cells, Pairs
from sparse_nnx.storage.hashes import GOLDEN

_BEST = np.uint32(2**32 - 1)


class CellRequest(NamedTuple):
    """What to store for each key.

    Attributes:
      state: minus how often it came, to be added to its count. Or the state that it is to have.
      min_count: the count at which it needs a row, or 0 if `state` is final.
      time: when it was seen, which for a key that is being counted is now.
    """

    state: Int32[Array, " n"]
    min_count: Int32[Array, " n"]
    time: Int32[Array, " n"]


class Placed(NamedTuple):
    """What became of each key.

    Attributes:
      cell: its cell among the 32 of its pair, or -1 if it got none.
      state: that cell's. A key that needs a row still has its count there.
      forgets: 1 if a count below `min_count` was lost: another key's, or this one's.
    """

    cell: Int32[Array, " n"]
    state: Int32[Array, " n"]
    forgets: Int32[Array, " n"]


def _staleness(cells: Cells, time: Int32[Array, "n 1"]) -> UInt32[Array, "n 32"]:
    """The order in which counts give way, the greatest first. Those of this batch have 0.

    If the oldest always went, a flood of one-off keys would push out every count before its key
    came again. So one sighting in eight, chosen by a hash, lasts 32 times as long as the others.
    So does every count above 1.
    """
    low, high, seen = (x.view(np.uint32) for x in (cells.low, cells.high, cells.time))
    lasts = (((low * GOLDEN ^ high) + seen * seen) * GOLDEN >> 29 == 0) | (cells.state < -1)
    age = jnp.minimum(time.view(np.uint32) - seen, 2**26)
    return jnp.where(lasts, age, age << 5)


def choose(cells: Cells, keys: Keys, request: CellRequest) -> tuple[Array, Placed]:
    """The cell that each key has now, or -1, and where it goes if no other key comes between."""
    numbers = jnp.arange(2 * CELLS, dtype=jnp.int32)[None]
    is_own = cells.holding(keys)
    own = jnp.where(is_own, numbers, -1).max(axis=1)
    so_far = jnp.where(is_own, cells.state, 0).sum(axis=1, dtype=jnp.int32)
    is_counted = request.min_count > 0
    total = jnp.maximum(request.state, -MOST - jnp.minimum(so_far, 0)) + so_far
    state = jnp.where(is_counted, total, request.state)
    needs_row = jnp.where(is_counted, -state >= request.min_count, state > 0)

    # A key of this batch that needs a row holds its cell as firmly as one that has a row.
    min_count, time = request.min_count[:, None], request.time[:, None]
    is_waiting = (min_count > 0) & (cells.state <= -min_count) & (cells.time == time)
    is_held = ((cells.state > 0) | is_waiting) & ~is_own
    is_second = numbers >= CELLS
    surplus = jnp.where(is_held, jnp.where(is_second, 1, -1), 0).sum(axis=1)
    prefers_second = (surplus < 0) | ((surplus == 0) & (own >= CELLS))
    in_emptier = prefers_second[:, None] == is_second

    # Best is the key's own cell, then an empty one, and then the stalest count.
    scores = _staleness(cells, time) + needs_row[:, None]
    scores = jnp.where(cells.state == 0, _BEST - 2 + in_emptier, scores)
    scores = jnp.where(is_own, _BEST, scores)
    scores = jnp.where(~is_held & (in_emptier | ~needs_row[:, None]), scores, 0)
    best = scores.max(axis=1)
    cell = jnp.where(scores == best[:, None], numbers, 2 * CELLS).min(axis=1)
    cell = jnp.where((best > 0) & (state != 0), cell, -1)

    is_count = (cells.state < 0) & (cells.state > -min_count) & ~is_own
    displaces = (is_count & (numbers == cell[:, None])).any(axis=1)
    forgets = displaces | ((cell < 0) & (state < 0) & ~needs_row)
    return own, Placed(cell, state, forgets.astype(jnp.int32))


def write(
    stored: Stored,
    pairs: Pairs,
    keys: Keys,
    time: Array,
    own: Array,
    placed: Placed,
    goes: Bool[Array, " n"],
) -> Stored:
    """Carries out what `choose` found, for some keys that share no bucket."""
    left = jnp.where(goes & (own != placed.cell), own, -1)
    stored = buckets.write(stored, pairs, left, {buckets.STATE: jnp.zeros_like(left)})
    fields = dict(enumerate([keys.low, keys.high, placed.state, time]))
    return buckets.write(stored, pairs, jnp.where(goes, placed.cell, -1), fields)
