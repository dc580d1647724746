"""The buckets of a vocabulary, and the search in them. cpu/src/probe.h repeats it.

A bucket is a row of 64 int32: for each of 16 cells the low half of its key, then the high halves,
the states, and the times at which the keys were last seen. A cell's state is 0 if it is empty,
`row + 1` if its key has a row, and otherwise minus the number of times that the key was seen.
"""

from typing import NamedTuple

import einops
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import Packed, Stored
from sparse_nnx.inputs.keys import Keys

CELLS = 16
WIDTH = 4 * CELLS


class Cells(NamedTuple):
    """For each of some keys, the cells of its two buckets."""

    low: Int32[Array, "n 32"]
    high: Int32[Array, "n 32"]
    state: Int32[Array, "n 32"]
    time: Int32[Array, "n 32"]

    @classmethod
    def of(cls, buckets: Packed) -> "Cells":
        """From `[2n, 64]`: each key's first bucket, and then its second."""
        return cls(*einops.rearrange(buckets, "(n two) (f p) -> f n (two p)", two=2, p=CELLS))

    def holding(self, keys: Keys) -> Bool[Array, "n 32"]:
        is_equal = (self.low == keys.low[:, None]) & (self.high == keys.high[:, None])
        return is_equal & (self.state != 0)

    def cell_of(self, keys: Keys) -> Int32[Array, " n"]:
        """Which of its 32 cells holds each key, or -1."""
        return jnp.where(self.holding(keys), jnp.arange(2 * CELLS, dtype=jnp.int32)[None], -1).max(
            axis=1
        )


def search(found: Packed, rows: Int32[Array, "n 2"], keys: Keys) -> tuple[Array, Array]:
    """Each key's state, and the index of its cell among the 32, or 0 and -1.

    `found` are the buckets at `rows`, where -1 is one that another shard holds.
    """
    cells = Cells.of(found)
    is_own = cells.holding(keys) & jnp.repeat(rows >= 0, CELLS, axis=1)
    index = jnp.where(is_own, jnp.arange(2 * CELLS, dtype=jnp.int32)[None], -1).max(axis=1)
    return jnp.where(is_own, cells.state, 0).sum(axis=1, dtype=jnp.int32), index


def stamp(
    stored: Stored, rows: Int32[Array, "n 2"], index: Array, now: Int32[Array, " n"]
) -> Stored:
    """Sets the time of the cells that `search` found."""
    row, per_line = jnp.where(index < CELLS, rows[:, 0], rows[:, 1]), stored.shape[1] // WIDTH
    line = jnp.where(index < 0, len(stored), row // per_line)
    lane = row % per_line * WIDTH + 3 * CELLS + index % CELLS
    return stored.at[line, lane].set(now, mode="drop")
