"""Where a key may lie, and what is kept there. Everything here runs on one device.

Checkpoints depend on the hashes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32, UInt32

from sparse_nnx._types import Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.buckets import CELLS, WIDTH, Pairs
from sparse_nnx.storage.hashes import mix
from sparse_nnx.storage.placement import Placement
from sparse_nnx.vocabulary.space import BUCKETS_A_GROUP, GROUP_WIDTH, KeySpace

USE_BITS = 10
"""A count of uses has this many bits after the point, so that it can fade smoothly."""

MOST_USES = 2**24


def group_of(groups: int | Int32[Array, " n"], keys: Keys) -> Int32[Array, " n"]:
    """Each key's group among that many, and -1 for padding."""
    low, high = keys.low.view(np.uint32), keys.high.view(np.uint32)
    group = mix(low ^ mix(high + np.uint32(0x9E3779B9))) % jnp.uint32(groups)
    return jnp.where(keys.is_padding, -1, group.astype(jnp.int32))


def second_hash(keys: Keys) -> UInt32[Array, " n"]:
    """A hash that is independent of the key's group."""
    return mix(keys.high.view(np.uint32) ^ mix(keys.low.view(np.uint32) + np.uint32(0x7F4A7C15)))


def places_of(keys: Keys) -> Int32[Array, "n 2"]:
    """Two different buckets of a group for each key."""
    bits = second_hash(keys)
    distance = 1 + ((bits >> 16) * (BUCKETS_A_GROUP - 1) >> 16)
    return (jnp.stack([bits, bits + distance], axis=1) % BUCKETS_A_GROUP).astype(jnp.int32)


def pairs_in(stored: Stored, lines: Int32[Array, " n"], keys: Keys) -> Pairs:
    """The buckets of keys whose groups are those lines of this shard. A line of -1 gives -1s."""
    lines = lines[:, None]
    return jnp.where(lines < 0, -1, lines * (stored.shape[1] // WIDTH) + places_of(keys))


def own_pairs(context: Context, placement: Placement, stored: Stored, keys: Keys) -> Pairs:
    """The buckets of keys in this shard, with -1s for padding and for keys that lie elsewhere."""
    lines = placement.rows_in(context.index(context.stack.axes), group_of(placement.rows, keys))
    return pairs_in(stored, lines, keys)


class Uses(NamedTuple):
    """Where the counts of uses of some cells are. Those of a cell of -1 are out of bounds."""

    lines: Int32[Array, " n"]
    lanes: Int32[Array, " n"]

    @classmethod
    def of(cls, stored: Stored, pairs: Pairs, cell: Array) -> "Uses":
        lines, places = buckets.locate(stored, pairs, cell)
        return cls(lines, GROUP_WIDTH + places * CELLS + cell % CELLS)

    def start(self, stored: Stored, uses: Array) -> Stored:
        return stored.at[self.lines, self.lanes].set(uses, mode="drop")

    def add(self, context: Context, stored: Stored, sightings: Array | int) -> Stored:
        """Cells may repeat, so a count may end above `MOST_USES`. `capped` reads it as that."""
        old = context.kernels.finished(
            self.lines, lambda: stored.at[self.lines, self.lanes].get(mode="clip")
        )
        more = jnp.where(capped(old) < MOST_USES, as_uses(sightings), 0)
        return stored.at[self.lines, self.lanes].add(more, mode="drop")


def as_uses(sightings: Array | int) -> Array:
    return jnp.minimum(jnp.int32(sightings), MOST_USES >> USE_BITS) << USE_BITS


def capped(uses: Array) -> Array:
    return jnp.minimum(uses.view(np.uint32), MOST_USES).view(np.int32)


def write_row_keys(
    context: Context, space: KeySpace, row_keys: Stored, index: Array, rows: Array, keys: Keys
) -> Stored:
    """Records the keys of those rows that this shard holds. Padding frees a row."""
    storage = space.row_keys.storage
    own = space.row_keys.placements(index).rows_in(context.index(space.axes), rows)
    lines = jnp.where(own < 0, len(row_keys), own // storage.rows_per_line)[:, None]
    lanes = (own % storage.rows_per_line * storage.stride)[:, None] + np.arange(2, dtype=np.int32)[
        None
    ]
    return row_keys.at[lines, lanes].set(~jnp.stack([keys.low, keys.high], axis=1), mode="drop")
