"""Sends rows and gradients between devices. Everything here runs on one device's share.

Buffers have a fixed size, so ids that crowd onto one shard take more rounds. None is dropped.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, Count, RowIndices, Rows, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.plan import END, RowHash, find_routes, local_entries, round_size
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.inputs.terms import DenseTerm, Terms
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

Carry = TypeVar("Carry")


def _entries(context: Context, batches: Sequence[Batch]) -> list[Entries]:
    """Flat batches of a stack that has one shard, for its kernels."""
    if context.kernels.takes_ids:
        return [Entries(x.ids, x.weights, x.bags, x.pooled_shape[0], x.table) for x in batches]
    return [local_entries(context.stack, batch) for batch in batches]


def fetch(
    context: Context,
    stored: Stored,
    batches: Sequence[Batch],
    quantization: QuantizationConfig | None,
) -> list[Rows]:
    """Pools flat batches, first fetching each distinct row from its shard."""
    stack, kernels, storage = context.stack, context.kernels, context.stack.storage
    if stack.shards == 1:
        return kernels.gather(stored, storage, _entries(context, batches), quantization)
    groups = [local_entries(stack, batch) for batch in batches]
    routes, row_hash = find_routes(stack, batches, kernels.is_tpu), RowHash.of(stack)
    count = len(routes.order)
    size = round_size(stack, count)
    check_size(count + stack.shards * size)
    longest = context.over(jax.lax.pmax, jnp.diff(routes.starts).max(), context.axes)

    def one_round(number: Count, rows: Rows) -> Rows:
        cursors = routes.starts[:-1] + number * size
        hashes = routes.hashes_from(cursors, size)
        sent = hashes != jnp.uint32(END)
        wanted = context.swap(jnp.where(sent, row_hash.decode(hashes), -1))
        (found,) = kernels.gather(stored, storage, [Entries.single(wanted)], quantization)
        found = context.swap(found.reshape(stack.shards, size, storage.width))
        index = jnp.arange(sent.size, dtype=jnp.int32).reshape(sent.shape)
        places = jnp.where(sent, cursors[:, None] + index[:1], count + index)
        return rows.at[places].set(found, mode="drop", unique_indices=True)

    rows = jnp.zeros((count, storage.width), COMPUTE_DTYPE)
    rows = jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, rows)
    # The fetched rows now serve as a small table, in which each id has its row's place.
    places = routes.unsorted_places(kernels.is_tpu)
    shares = jax.lax.split(places, [group.rows.size for group in groups])
    groups = [group.with_rows(share) for group, share in zip(groups, shares, strict=True)]
    fetched = Storage.of_width(storage.width)
    return kernels.gather(fetched.encode(rows), fetched, groups)


def _dense_rows(context: Context, term: DenseTerm) -> RowIndices:
    """The row of this shard that each of a dense term's values is for."""
    stack, local = context.stack, jnp.arange(term.table.shard_rows, dtype=jnp.int32)
    real = stack.ids_at(term.table, context.index(stack.axes), local) >= 0
    return jnp.where(real & term.touched, term.table.offset + local, -1)


def deliver(
    context: Context,
    terms: Terms,
    carry: Carry,
    consume: Callable[[Carry, list[Entries], list[Rows]], Carry],
) -> Carry:
    """Folds `consume(carry, groups, values)` over the gradient of this device's rows.

    All of a row's gradient, from every device, arrives in one call.
    """
    stack, width = context.stack, context.stack.storage.width
    values = [pad_to(term.values, (len(term.values), width)) for term in terms.sparse]
    dense_rows = [_dense_rows(context, term) for term in terms.dense]
    dense_values = [pad_to(term.values, (len(term.values), width)) for term in terms.dense]
    if not terms.sparse or context.devices == 1:
        groups = _entries(context, [x.batch for x in terms.sparse]) + [
            *map(Entries.single, dense_rows)
        ]
        return consume(carry, groups, values + dense_values) if groups else carry

    kernels, row_hash = context.kernels, RowHash.of(stack)
    routes = find_routes(stack, [term.batch for term in terms.sparse], kernels.is_tpu)
    sums = kernels.sum_runs(routes.places, routes.bags, routes.weights, jnp.concatenate(values))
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
        carry = consume(carry, [*map(Entries.single, [rows, *due])], [grads, *dense_values])
        return cursors + sent.sum(axis=1, dtype=jnp.int32), high, carry

    start = (routes.starts[:-1], jnp.zeros(stack.shards, jnp.uint32), carry)
    return jax.lax.while_loop(lambda s: (s[1] != jnp.uint32(END)).any(), one_round, start)[2]
