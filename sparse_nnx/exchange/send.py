"""Moves rows and gradients between devices. Everything here runs on one device's share.

Buffers have a fixed size, so ids that crowd onto one shard take more rounds. None is dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.plan import (
    END,
    RowHash,
    find_routes,
    local_entries,
    logical_rows,
    round_size,
)
from sparse_nnx.inputs.batch import Batch, DenseTerm, SparseTerm
from sparse_nnx.kernels.entries import Entries, join, pack, pad_to
from sparse_nnx.specs.table import QuantizationConfig

Carry = TypeVar("Carry")
Consumer = Callable[[Carry, list[Entries], list[jax.Array]], Carry]


def fetch(
    context: Context,
    lines: jax.Array,
    batches: Sequence[Batch],
    quantization: QuantizationConfig | None,
) -> list[jax.Array]:
    """Pools flat batches, first fetching each distinct row from its shard."""
    stack, kernels, packing = context.stack, context.kernels, context.stack.packing
    groups = [local_entries(stack, batch) for batch in batches]
    if stack.shards == 1:
        return kernels.gather(lines, packing, groups, quantization)
    routes, code = find_routes(stack, batches), RowHash.of(stack)
    count = len(routes.order)
    size = round_size(stack, count)
    longest = context.over(jax.lax.pmax, jnp.diff(routes.starts).max(), context.axes)

    def one_round(number: jax.Array, rows: jax.Array) -> jax.Array:
        places = routes.starts[:-1, None] + number * size + jnp.arange(size, dtype=jnp.int32)[None]
        codes = routes.codes_at(places)
        sent = codes != jnp.uint32(END)
        wanted = context.swap(jnp.where(sent, code.decode(codes), -1))
        (found,) = kernels.gather(lines, packing, [Entries.single(wanted)], quantization)
        found = context.swap(found.reshape(stack.shards, size, packing.width))
        return rows.at[jnp.where(sent, places, count)].set(found, mode="drop")

    rows = jnp.zeros((count, packing.width), jnp.float32)
    rows = jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, rows)
    places = jnp.zeros_like(routes.places).at[routes.order].set(routes.places, unique_indices=True)
    shares = jax.lax.split(places, [group.rows.size for group in groups])
    groups = [group.with_rows(share) for group, share in zip(groups, shares, strict=True)]
    return kernels.gather(pack(rows, packing), packing, groups)


def _block_rows(context: Context, term: DenseTerm) -> jax.Array:
    local = jnp.arange(term.table.shard_rows, dtype=jnp.int32)
    real = logical_rows(context.stack, term.table, context.index(context.stack.axes), local) >= 0
    return jnp.where(real & term.touched, term.table.offset + local, -1)


def deliver(
    context: Context,
    sparse: Sequence[SparseTerm],
    dense: Sequence[DenseTerm],
    carry: Carry,
    consume: Consumer[Carry],
) -> Carry:
    """Folds `consume(carry, groups, values)` over the gradient of this device's rows.

    All of a row's gradient, from every device, arrives in one call.
    """
    stack, width = context.stack, context.stack.packing.width
    groups = [local_entries(stack, term.batch) for term in sparse]
    values = [pad_to(term.values, (len(term.values), width)) for term in sparse]
    dense_rows = [_block_rows(context, term) for term in dense]
    dense_values = [pad_to(term.values, (len(term.values), width)) for term in dense]
    if not sparse or context.devices == 1:
        groups += map(Entries.single, dense_rows)
        return consume(carry, groups, values + dense_values) if groups else carry

    routes, code, joined = (
        find_routes(stack, [p.batch for p in sparse]),
        RowHash.of(stack),
        join(groups),
    )
    weights = None if joined.weights is None else joined.weights[routes.order]
    bags = joined.bag_of_entry()[routes.order]
    sums = context.kernels.sum_runs(routes.places, bags, weights, jnp.concatenate(values))
    size, shard = round_size(stack, len(routes.order)), context.index(stack.axes)

    def arrive(x: jax.Array) -> jax.Array:
        return context.over(jax.lax.all_gather, context.swap(x), context.replicas, tiled=True)

    def one_round(state: Any) -> Any:
        # A shard's round covers the codes from `low` up to the first that any sender can't fit.
        cursors, low, carry = state
        places = cursors[:, None] + jnp.arange(size + 1, dtype=jnp.int32)[None]
        codes = routes.codes_at(places)
        high = context.over(jax.lax.pmin, codes[:, -1], context.axes)
        sent = codes[:, :-1] < high[:, None]
        rows = arrive(jnp.where(sent, code.decode(codes[:, :-1]), -1))
        grads = arrive(sums.at[places[:, :-1]].get(mode="clip")).reshape(rows.size, width)
        due = [
            jnp.where((code.encode(x) >= low[shard]) & (code.encode(x) < high[shard]), x, -1)
            for x in dense_rows
        ]
        carry = consume(carry, [*map(Entries.single, [rows, *due])], [grads, *dense_values])
        return cursors + sent.sum(axis=1, dtype=jnp.int32), high, carry

    start = (routes.starts[:-1], jnp.zeros(stack.shards, jnp.uint32), carry)
    return jax.lax.while_loop(lambda s: (s[1] != jnp.uint32(END)).any(), one_round, start)[2]
