"""Deduplicates a device's ids, and groups the distinct rows by the shard that owns them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32, UInt32

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import INVALID, PADDING, PyTree
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.storage.array import AnyArray
from sparse_nnx.storage.stack import Stack, Table

_FEW_SHARDS = 16  # Comparing with so many is faster, on a TPU, than a gather of single elements.
END = 2**31  # Above every hash.


@dataclasses.dataclass(frozen=True)
class RowHash:
    """A bijection of local rows that spreads neighbours apart: times an odd number, modulo 2^bits.

    An update's round covers a range of hashes. In ranges of plain rows, devices whose ids cluster
    in different places would take turns instead of sending together.
    """

    bits: int

    @classmethod
    def of(cls, stack: Stack) -> "RowHash":
        return cls(max(1, (stack.shard_rows - 1).bit_length()))

    @property
    def _factor(self) -> int:
        return int(2**self.bits * 0.6180339887) | 1

    def _times(self, x: AnyArray, factor: int) -> AnyArray:
        return (x.astype(np.uint32) * np.uint32(factor)) & np.uint32(2**self.bits - 1)

    def encode(self, rows: AnyArray) -> AnyArray:
        return self._times(rows, self._factor)

    def decode(self, hashes: jax.Array) -> jax.Array:
        return self._times(hashes, pow(self._factor, -1, 2**self.bits)).astype(jnp.int32)


def windows(x: Array, starts: Int32[Array, " shards"], size: int) -> Array:
    """`x[start : start + size]` for each start, as slices. Past the end of `x` are any values."""
    padded = pad_to(x, (len(x) + size,))  # A start past that is moved back, to fit.
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(padded, start, size))(starts)


@dataclasses.dataclass(frozen=True)
class Distinct:
    """The distinct rows of a device's ids, in order of owner and then of hash.

    Attributes:
      order: the permutation that sorts the ids, counted through all their batches.
      owners: the shard of each sorted id. An id that is no row has the number of shards.
      numbers: for each sorted id, the index of its row in `hashes`, or `PADDING` or `INVALID`.
      hashes: the hash of each distinct row.
      starts: where each shard's rows begin in `hashes`, and then where the last ones end.
      payload: the arrays that were given to be sorted along with the ids.
    """

    order: Int32[Array, " n"]
    owners: Int32[Array, " n"]
    numbers: Int32[Array, " n"]
    hashes: UInt32[Array, " n"]
    starts: Int32[Array, " shards+1"]
    payload: PyTree

    def hashes_from(self, cursors: Int32[Array, " shards"], size: int) -> Array:
        """`[shards, size]`: the hashes from each cursor on, and `END` past the shard's last row."""
        left = (self.starts[1:] - cursors)[:, None] > jnp.arange(size, dtype=jnp.int32)[None]
        return jnp.where(left, windows(self.hashes, cursors, size), jnp.uint32(END))

    def indices_in_buffer(self, cursors: Int32[Array, " shards"], window: int) -> Array:
        """For each sorted id, its row in a buffer that has `window` rows from each cursor on.

        An id whose row is not in the buffer is padding.
        """
        if len(cursors) <= _FEW_SHARDS:
            is_owner = self.owners[:, None] == jnp.arange(len(cursors), dtype=jnp.int32)[None]
            rank = self.numbers - jnp.where(is_owner, cursors[None], 0).sum(axis=1, dtype=jnp.int32)
        else:
            rank = self.numbers - cursors.at[self.owners].get(mode="clip")
        index = jnp.where((rank >= 0) & (rank < window), self.owners * window + rank, PADDING)
        return jnp.where(self.numbers < 0, self.numbers, index)


def with_indices(batches: Sequence[Batch], indices: Int32[Array, " n"], limit: int) -> list[Batch]:
    """The same bags, whose ids are now `indices` into a buffer of `limit` rows."""
    parts = jax.lax.split(indices, [batch.ids.size for batch in batches])
    return [
        x.replace(
            ids=ids.reshape(x.ids.shape),
            table=Table.of_array(limit, x.table.width, x.table.invalid_ids),
        )
        for x, ids in zip(batches, parts, strict=True)
    ]


def find_distinct(
    stack: Stack, kernels: Backend, batches: Sequence[Batch], payload: PyTree = ()
) -> Distinct:
    """Sorts and deduplicates the ids of flat batches."""
    shards, row_hash = stack.shards, RowHash.of(stack)
    bits = shards.bit_length() + row_hash.bits
    is_one_key = bits <= 32  # A sort by one key compiles in a third of the time on a TPU.

    def keys_of(batch: Batch) -> list[Array]:
        """The sort key of each id: its owner and its hash. Padding and invalid ids sort last."""
        ids, placement = batch.effective_ids().ravel(), stack.placement(batch.table)
        is_row = (ids >= 0) & (ids < batch.table.rows)
        owner = jnp.where(is_row, placement.shard_of(ids), shards).astype(jnp.uint32)
        hashed = jnp.where(is_row, row_hash.encode(placement.row_of(ids)), ids != PADDING)
        return [(owner << row_hash.bits) | hashed] if is_one_key else [owner, hashed]

    keys: Sequence[Array] = [*map(jnp.concatenate, zip(*map(keys_of, batches), strict=True))]
    check_size(count := len(keys[0]))
    widths = [bits] if is_one_key else [shards.bit_length(), row_hash.bits]
    keys, order, payload = kernels.sort_pairs(keys, widths, payload)
    is_first = run_starts(*keys)
    number = kernels.running_sums(is_first) - 1
    owners, hashes = (
        (keys[0] >> row_hash.bits, keys[0] & (2**row_hash.bits - 1)) if is_one_key else keys
    )
    owners, shard_numbers = owners.astype(jnp.int32), jnp.arange(shards + 1, dtype=jnp.int32)
    firsts = kernels.count_up_to(owners, shard_numbers - 1)
    return Distinct(
        order,
        owners,
        jnp.where(
            owners < shards, number, jnp.where(hashes == 0, np.int32(PADDING), np.int32(INVALID))
        ),
        kernels.move(hashes, jnp.where(is_first, number, count)),
        jnp.append(number, number[-1] + 1)[firsts],
        payload,
    )
