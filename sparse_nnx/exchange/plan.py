"""Which shard holds a row, and a device's list of the distinct rows that it needs."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import pad_to
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.entries import Entries, SortedEntries, join, run_numbers, run_starts
from sparse_nnx.storage.stack import Stack

END = 2**31  # Above every hash.


def round_size(stack: Stack, ids: int) -> int:
    """How many rows a device with `ids` ids sends each shard in a round.

    Six deviations above the mean take uniform ids in one round. Twice the mean is the limit, so
    that buffers do not grow with the number of devices.
    """
    mean = ids / stack.shards
    size = min(ids, stack.shard_rows, math.ceil(min(mean + 6 * math.sqrt(mean), 2 * mean)))
    return max(1, min(size, stack.capacity or size))


@dataclasses.dataclass(frozen=True)
class RowHash:
    """A bijection of local rows that spreads neighbours apart: times an odd number, modulo 2^bits.

    An update's round covers a range of hashes. In ranges of plain rows, devices whose ids cluster
    in different places would take turns instead of sending together.
    """

    bits: int

    @classmethod
    def of(cls, stack: Stack) -> "RowHash":
        return cls((stack.shard_rows - 1).bit_length())

    @property
    def _factor(self) -> int:
        return int(2**self.bits * 0.6180339887) | 1

    def _times(self, x: jax.Array, factor: int) -> jax.Array:
        return (x.astype(jnp.uint32) * jnp.uint32(factor)) & jnp.uint32(2**self.bits - 1)

    def encode(self, rows: jax.Array) -> jax.Array:
        return self._times(rows, self._factor)

    def decode(self, hashes: jax.Array) -> jax.Array:
        return self._times(hashes, pow(self._factor, -1, 2**self.bits)).astype(jnp.int32)


def windows(x: Array, starts: Int32[Array, " shards"], size: int) -> Array:
    """`x[start : start + size]` for each start, as slices. Past the end of `x` are any values."""
    padded = pad_to(x, (len(x) + size,))
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(padded, start, size))(starts)


@dataclasses.dataclass(frozen=True)
class Routes:
    """The distinct rows of a device's ids, in order of shard and then of hash.

    Attributes:
      order: the permutation that sorts the ids.
      bags, weights: those of the sorted ids, with all the batches' bags in a row.
      places: for each sorted id, the place of its row in `hashes`; -1 for padding.
      hashes: the hash of each distinct row.
      starts: `[shards + 1]`, where each shard's rows begin in `hashes`.
    """

    order: Array
    bags: Array
    weights: Array | None
    places: Array
    hashes: Array
    starts: Array

    def hashes_from(self, cursors: Int32[Array, " shards"], size: int) -> Array:
        """`[shards, size]`: the hashes from each cursor on, and `END` past the shard's last row."""
        left = (self.starts[1:] - cursors)[:, None] > jnp.arange(size, dtype=jnp.int32)[None]
        return jnp.where(left, windows(self.hashes, cursors, size), jnp.uint32(END))

    def sorted_entries(self) -> SortedEntries:
        """The ids, with the places of their rows for rows."""
        return SortedEntries(self.places, self.bags, self.weights)


def find_routes(stack: Stack, kernels: Backend, batches: Sequence[Batch]) -> Routes:
    """Deduplicates the ids of flat batches. A lookup and its update share this work."""
    shards, row_hash = stack.shards, RowHash.of(stack)
    local = [x.with_rows(stack.placement(x.table).row_of(x.ids), stack.shard_rows) for x in batches]
    joined = join([*map(Entries.of, local)])
    rows, count = joined.rows, len(joined.rows)
    owners = [stack.placement(batch.table).shard_of(batch.ids.ravel()) for batch in batches]
    owner = jnp.where(rows < 0, shards, jnp.concatenate(owners)).astype(jnp.uint32)
    keys, bits = [owner, row_hash.encode(jnp.maximum(rows, 0))], shards.bit_length() + row_hash.bits
    # A sort by one key compiles in a third of the time on TPU.
    if one_key := bits <= 32:
        keys = [(keys[0] << row_hash.bits) | keys[1]]
    carried = jnp.arange(count, dtype=jnp.int32), joined.bag_of_entry(), joined.weights
    keys, (order, bags, weights) = kernels.sort_pairs(keys, bits, carried)
    is_first = run_starts(*keys)
    number = run_numbers(is_first)
    owner, hashes = (
        (keys[0] >> row_hash.bits, keys[0] & (2**row_hash.bits - 1)) if one_key else keys
    )
    hashes = kernels.move(hashes, jnp.where(is_first, number, count))
    firsts = jnp.searchsorted(owner, jnp.arange(shards + 1, dtype=jnp.uint32))
    starts = jnp.append(number, number[-1] + 1)[firsts]
    return Routes(order, bags, weights, jnp.where(owner < shards, number, -1), hashes, starts)
