"""The buckets of a vocabulary, and the search in them. cpu/src/probe.h repeats it.

A bucket is a row of 64 int32: for each of 16 places the low half of its key, then the high halves,
the states, and the times at which the keys were last seen. A place's state is 0 if it is empty,
`row + 1` if its key has a row, and otherwise minus the number of times that the key was seen.
"""

from typing import NamedTuple

import einops
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import Count, Packed, Stored
from sparse_nnx.inputs.keys import Keys

PLACES = 16
WIDTH = 4 * PLACES


class Places(NamedTuple):
    """For each of some keys, the places of its two buckets."""

    low: Int32[Array, "n 32"]
    high: Int32[Array, "n 32"]
    state: Int32[Array, "n 32"]
    time: Int32[Array, "n 32"]

    @classmethod
    def of(cls, buckets: Packed) -> "Places":
        """From `[2n, 64]`: each key's first bucket, and then its second."""
        return cls(*einops.rearrange(buckets, "(n two) (f p) -> f n (two p)", two=2, p=PLACES))

    def buckets(self) -> Packed:
        return einops.rearrange(jnp.stack(self), "f n (two p) -> (n two) (f p)", p=PLACES)

    def holding(self, keys: Keys) -> Bool[Array, "n 32"]:
        is_equal = (self.low == keys.low[:, None]) & (self.high == keys.high[:, None])
        return is_equal & (self.state != 0)


def search(found: Packed, rows: Int32[Array, "n 2"], keys: Keys) -> tuple[Array, Array]:
    """Each key's state, and the index of its place among the 32, or 0 and -1.

    `found` are the buckets at `rows`, where -1 is one that another shard holds.
    """
    places = Places.of(found)
    is_own = places.holding(keys) & jnp.repeat(rows >= 0, PLACES, axis=1)
    index = jnp.where(is_own, jnp.arange(2 * PLACES, dtype=jnp.int32)[None], -1).max(axis=1)
    return jnp.where(is_own, places.state, 0).sum(axis=1, dtype=jnp.int32), index


def stamp(stored: Stored, rows: Int32[Array, "n 2"], index: Array, now: Count) -> Stored:
    """Sets the time of the places that `search` found."""
    row, per_line = jnp.where(index < PLACES, rows[:, 0], rows[:, 1]), stored.shape[1] // WIDTH
    line = jnp.where(index < 0, len(stored), row // per_line)
    lane = row % per_line * WIDTH + 3 * PLACES + index % PLACES
    return stored.at[line, lane].set(now, mode="drop")
