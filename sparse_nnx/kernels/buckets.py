"""The buckets of a vocabulary, and the search in them. cpu/src/probe.h repeats it.

A bucket is 64 int32: for each of 16 cells the low half of its key, then the high halves, the
states, and the times at which the keys were last seen. A cell's state is 0 if it is empty,
`row + 1` if its key has a row, and otherwise minus the number of times that the key was seen.

A line of the stored array holds any whole number of buckets, which are numbered through all lines.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import Stored
from sparse_nnx.inputs.keys import Keys

CELLS = 16
LOW, HIGH, STATE, TIME = range(4)
WIDTH = 4 * CELLS

Pairs: TypeAlias = Int32[Array, "n 2"]
"""The two buckets in which each key may lie, or -1s for a key that is not to be sought."""


class Cells(NamedTuple):
    """For each of some keys, the cells of its two buckets."""

    low: Int32[Array, "n 32"]
    high: Int32[Array, "n 32"]
    state: Int32[Array, "n 32"]
    time: Int32[Array, "n 32"]

    @classmethod
    def read(cls, stored: Stored, pairs: Pairs) -> "Cells":
        def one(bucket: Array) -> Array:
            line, place = jnp.divmod(jnp.maximum(bucket, 0), stored.shape[1] // WIDTH)
            return jax.lax.dynamic_slice(stored, (line, place * WIDTH), (1, WIDTH))[0]

        buckets = jax.vmap(one)(pairs.ravel())
        return cls(*einops.rearrange(buckets, "(n two) (f p) -> f n (two p)", two=2, p=CELLS))

    def holding(self, keys: Keys) -> Bool[Array, "n 32"]:
        is_equal = (self.low == keys.low[:, None]) & (self.high == keys.high[:, None])
        return is_equal & (self.state != 0)


class Found(NamedTuple):
    """Each key's state, or 0, and its cell among the 32 of its pair, or -1."""

    state: Int32[Array, " n"]
    cell: Int32[Array, " n"]


def search(stored: Stored, pairs: Pairs, keys: Keys) -> Found:
    cells = Cells.read(stored, pairs)
    is_own = cells.holding(keys) & jnp.repeat(pairs >= 0, CELLS, axis=1)
    cell = jnp.where(is_own, jnp.arange(2 * CELLS, dtype=jnp.int32)[None], -1).max(axis=1)
    return Found(jnp.where(is_own, cells.state, 0).sum(axis=1, dtype=jnp.int32), cell)


def locate(stored: Stored, pairs: Pairs, cell: Array) -> tuple[Array, Array]:
    """The line of each cell, and its bucket's place there. For -1, the line is past the end."""
    bucket = jnp.where(cell < CELLS, pairs[:, 0], pairs[:, 1])
    line, place = jnp.divmod(bucket, stored.shape[1] // WIDTH)
    return jnp.where(cell < 0, len(stored), line), place


def write(stored: Stored, pairs: Pairs, cell: Array, fields: Mapping[int, Array]) -> Stored:
    """Sets some fields, such as `STATE`, in one cell of each pair. A cell of -1 is skipped."""
    line, place = locate(stored, pairs, cell)
    lanes = (place * WIDTH + cell % CELLS)[:, None] + CELLS * np.array([*fields], np.int32)[None]
    return stored.at[line[:, None], lanes].set(jnp.stack([*fields.values()], axis=1), mode="drop")
