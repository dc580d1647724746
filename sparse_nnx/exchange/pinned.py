"""The exchange for the `tpu` and `sparsecore` backends, whose buffer shapes must not change.

"Pinned" refers to those shapes, which a TPU's compiler accepted, and not to pinned memory. Every
feature is fetched, in rounds whose size follows from the number of ids before deduplication.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE, Count, Rows, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.distinct import END, RowHash, find_distinct, with_indices
from sparse_nnx.exchange.plan import window_for
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.kernels.entries import Entries, SortedEntries, join
from sparse_nnx.kernels.update import Gradient
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.stack import Stack

Carry = TypeVar("Carry")


def round_size(stack: Stack, ids: int) -> int:
    """How many rows a device with that many ids asks of each shard in a round."""
    return window_for(stack, ids, min(ids, stack.shard_rows))


def fetch(
    context: Context,
    stored: Stored,
    batches: Sequence[Batch],
    quantization: QuantizationConfig | None,
) -> list[Rows]:
    """Pools flat batches, first fetching each distinct row from its shard."""
    stack, kernels, storage = context.stack, context.kernels, context.stack.storage
    distinct, row_hash = find_distinct(stack, kernels, batches), RowHash.of(stack)
    count = len(distinct.order)
    size = round_size(stack, count)
    check_size(count + stack.shards * size)
    longest = context.over(jax.lax.pmax, jnp.diff(distinct.starts).max(), context.axes)

    def one_round(number: Count, rows: Rows) -> Rows:
        cursors = distinct.starts[:-1] + number * size
        hashes = distinct.hashes_from(cursors, size)
        sent = hashes != jnp.uint32(END)
        wanted = context.swap(jnp.where(sent, row_hash.decode(hashes), -1))
        batch = Batch.of_rows(wanted, stack.shard_rows, storage.width)
        (found,) = kernels.gather(stored, storage, [batch], quantization)
        found = found.astype(stack.exchange_dtype).reshape(stack.shards, size, storage.width)
        index = jnp.arange(sent.size, dtype=jnp.int32).reshape(sent.shape)
        targets = jnp.where(sent, cursors[:, None] + index[:1], count + index)
        found = context.swap(found).astype(COMPUTE_DTYPE)
        return rows.at[targets].set(found, mode="drop", unique_indices=True)

    rows = jnp.zeros((count, storage.width), COMPUTE_DTYPE)
    rows = jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, rows)
    batches = with_indices(batches, kernels.move(distinct.numbers, distinct.order), count)
    fetched = Storage.of_width(storage.width)
    return kernels.gather(fetched.encode(rows), fetched, batches)


def deliver(
    context: Context,
    batches: Sequence[Batch],
    values: Sequence[Rows],
    take: Callable[[Carry, Array, Array, Array, Array], Carry],
    carry: Carry,
) -> Carry:
    """Sends the summed gradient of each distinct row to its owner.

    Args:
      take: `take(carry, rows, sums, low, high)` gets what arrives in a round. `low` and `high` are
        each shard's range of hashes in that round.
    """
    stack, kernels, row_hash = context.stack, context.kernels, RowHash.of(context.stack)
    entries = join([*map(Entries.of, batches)])
    distinct = find_distinct(stack, kernels, batches, (entries.bag_of_entry(), entries.weights))
    numbered = SortedEntries(jnp.maximum(distinct.numbers, -1), *distinct.payload)
    sums = kernels.sum_runs(Gradient(numbered, values, stack.storage.width))
    size = round_size(stack, len(distinct.order))

    def arrive(x: Array) -> Array:
        return context.from_copies(context.swap(x))

    def one_round(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        cursors, low, carry = state
        hashes = distinct.hashes_from(cursors, size + 1)
        high = context.over(jax.lax.pmin, hashes[:, -1], context.axes)
        sent = hashes[:, :-1] < high[:, None]
        rows = arrive(jnp.where(sent, row_hash.decode(hashes[:, :-1]), -1))
        indices = cursors[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        arrived = arrive(sums.at[indices].get(mode="clip").astype(stack.exchange_dtype))
        return (
            cursors + sent.sum(axis=1, dtype=jnp.int32),
            high,
            take(carry, rows, arrived, low, high),
        )

    start = (distinct.starts[:-1], jnp.zeros(stack.shards, jnp.uint32), carry)
    return jax.lax.while_loop(lambda s: (s[1] != jnp.uint32(END)).any(), one_round, start)[2]
