"""Sends rows and gradients between devices. Everything here runs on one device's share.

Buffers have a fixed size, so ids that crowd onto one shard take more rounds. None is dropped.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE, Count, RowIndices, Rows, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.plan import END, RowHash, find_routes, round_size
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.inputs.terms import DenseTerm, Terms
from sparse_nnx.kernels.update import Gradient
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

Carry = TypeVar("Carry")


def rows_batch(context: Context, rows: Array) -> Batch:
    """A bag for each of some rows of this shard."""
    return Batch.of_rows(rows, context.stack.shard_rows, context.stack.storage.width)


def fetch(
    context: Context,
    stored: Stored,
    batches: Sequence[Batch],
    quantization: QuantizationConfig | None,
) -> list[Rows]:
    """Pools flat batches, first fetching each distinct row from its shard."""
    stack, kernels, storage = context.stack, context.kernels, context.stack.storage
    if stack.shards == 1:
        return kernels.gather(stored, storage, batches, quantization)
    routes, row_hash = find_routes(stack, kernels, batches), RowHash.of(stack)
    count = len(routes.order)
    size = round_size(stack, count)
    check_size(count + stack.shards * size)
    longest = context.over(jax.lax.pmax, jnp.diff(routes.starts).max(), context.axes)

    def one_round(number: Count, rows: Rows) -> Rows:
        cursors = routes.starts[:-1] + number * size
        hashes = routes.hashes_from(cursors, size)
        sent = hashes != jnp.uint32(END)
        wanted = context.swap(jnp.where(sent, row_hash.decode(hashes), -1))
        (found,) = kernels.gather(stored, storage, [rows_batch(context, wanted)], quantization)
        found = context.swap(found.reshape(stack.shards, size, storage.width))
        index = jnp.arange(sent.size, dtype=jnp.int32).reshape(sent.shape)
        places = jnp.where(sent, cursors[:, None] + index[:1], count + index)
        return rows.at[places].set(found, mode="drop", unique_indices=True)

    rows = jnp.zeros((count, storage.width), COMPUTE_DTYPE)
    rows = jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, rows)
    # The fetched rows now serve as a small table, in which each id has its row's place.
    shares = jax.lax.split(kernels.move(routes.places, routes.order), [x.ids.size for x in batches])
    pairs, fetched = zip(batches, shares, strict=True), Storage.of_width(storage.width)
    batches = [batch.with_rows(share.reshape(batch.ids.shape), count) for batch, share in pairs]
    return kernels.gather(fetched.encode(rows), fetched, batches)


def _dense_rows(context: Context, term: DenseTerm) -> RowIndices:
    """The row of this shard that each of a dense term's values is for."""
    stack, rows = (
        context.stack,
        term.table.offset + jnp.arange(term.table.shard_rows, dtype=jnp.int32),
    )
    real = stack.placement(term.table).ids_at(context.index(stack.axes), rows) >= 0
    if stack.skips_zero_gradients:
        real &= (term.values != 0).any(axis=1)
    return jnp.where(real & term.touched, rows, -1)


def deliver(
    context: Context,
    terms: Terms,
    carry: Carry,
    consume: Callable[[Carry, list[Batch], list[Rows]], Carry],
) -> Carry:
    """Folds `consume(carry, batches, values)` over the gradient of this device's rows.

    All of a row's gradient, from every device, arrives in one call.
    """
    stack, width = context.stack, context.stack.storage.width
    values, dense_values = ([term.values for term in own] for own in terms)
    batches, dense_rows = (
        [x.batch for x in terms.sparse],
        [_dense_rows(context, x) for x in terms.dense],
    )
    if not terms.sparse or context.devices == 1:
        batches += [rows_batch(context, rows) for rows in dense_rows]
        return consume(carry, batches, values + dense_values) if batches else carry

    kernels, row_hash = context.kernels, RowHash.of(stack)
    routes = find_routes(stack, kernels, batches)
    sums = kernels.sum_runs(Gradient(routes.sorted_entries(), values, width))
    size, shard = round_size(stack, len(routes.order)), context.index(stack.axes)

    def arrive(x: Array) -> Array:
        return context.over(jax.lax.all_gather, context.swap(x), context.replicas, tiled=True)

    def one_round(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        # A shard's round covers the hashes from `low` up to the first that any sender can't fit.
        cursors, low, carry = state
        hashes = routes.hashes_from(cursors, size + 1)
        high = context.over(jax.lax.pmin, hashes[:, -1], context.axes)
        sent = hashes[:, :-1] < high[:, None]
        rows = arrive(jnp.where(sent, row_hash.decode(hashes[:, :-1]), -1))
        places = cursors[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        grads = arrive(sums.at[places].get(mode="clip")).reshape(rows.size, width)
        due = [
            jnp.where((hashed >= low[shard]) & (hashed < high[shard]), x, -1)
            for x, hashed in zip(dense_rows, map(row_hash.encode, dense_rows), strict=True)
        ]
        carry = consume(
            carry, [rows_batch(context, x) for x in (rows, *due)], [grads, *dense_values]
        )
        return cursors + sent.sum(axis=1, dtype=jnp.int32), high, carry

    start = (routes.starts[:-1], jnp.zeros(stack.shards, jnp.uint32), carry)
    return jax.lax.while_loop(lambda s: (s[1] != jnp.uint32(END)).any(), one_round, start)[2]
