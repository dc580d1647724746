"""Moves rows and gradients between devices. Everything here runs on one device's share.

Buffers have a fixed size, so ids that crowd onto one shard take more rounds. None is dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sparse_nnx.exchange.context import Site
from sparse_nnx.exchange.plan import END, Code, find_routes, local_entries, logical_rows, round_size
from sparse_nnx.inputs.batch import Batch, Block, Part
from sparse_nnx.kernels.entries import Entries, join, pack, pad_to
from sparse_nnx.specs.table import QuantizationConfig

Carry = TypeVar("Carry")
Consumer = Callable[[Carry, list[Entries], list[jax.Array]], Carry]


def fetch(
    site: Site, lines: jax.Array, batches: Sequence[Batch], quantization: QuantizationConfig | None
) -> list[jax.Array]:
    """Pools flat batches, first fetching each distinct row from its shard."""
    stack, kernels, packing = site.stack, site.kernels, site.stack.packing
    groups = [local_entries(stack, batch) for batch in batches]
    if stack.shards == 1:
        return kernels.gather(lines, packing, groups, quantization)
    routes, code = find_routes(stack, batches), Code.of(stack)
    count = len(routes.order)
    size = round_size(stack, count)
    longest = site.over(jax.lax.pmax, jnp.diff(routes.starts).max(), site.axes)

    def one_round(number: jax.Array, rows: jax.Array) -> jax.Array:
        places = routes.starts[:-1, None] + number * size + jnp.arange(size, dtype=jnp.int32)[None]
        codes = routes.codes_at(places)
        sent = codes != jnp.uint32(END)
        wanted = site.swap(jnp.where(sent, code.decode(codes), -1))
        (found,) = kernels.gather(lines, packing, [Entries.single(wanted)], quantization)
        found = site.swap(found.reshape(stack.shards, size, packing.width))
        return rows.at[jnp.where(sent, places, count)].set(found, mode="drop")

    rows = jnp.zeros((count, packing.width), jnp.float32)
    rows = jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, rows)
    places = jnp.zeros_like(routes.places).at[routes.order].set(routes.places, unique_indices=True)
    shares = jax.lax.split(places, [group.rows.size for group in groups])
    groups = [group.with_rows(share) for group, share in zip(groups, shares, strict=True)]
    return kernels.gather(pack(rows, packing), packing, groups)


def _block_rows(site: Site, block: Block) -> jax.Array:
    local = jnp.arange(block.table.shard_rows, dtype=jnp.int32)
    real = logical_rows(site.stack, block.table, site.index(site.stack.axes), local) >= 0
    return jnp.where(real & block.touched, block.table.offset + local, -1)


def deliver(
    site: Site,
    parts: Sequence[Part],
    blocks: Sequence[Block],
    carry: Carry,
    consume: Consumer[Carry],
) -> Carry:
    """Folds `consume(carry, groups, values)` over the gradient of this device's rows.

    All of a row's gradient, from every device, arrives in one call.
    """
    stack, width = site.stack, site.stack.packing.width
    groups = [local_entries(stack, part.batch) for part in parts]
    values = [pad_to(part.values, (len(part.values), width)) for part in parts]
    dense_rows = [_block_rows(site, block) for block in blocks]
    dense_values = [pad_to(block.values, (len(block.values), width)) for block in blocks]
    if not parts or site.devices == 1:
        groups += map(Entries.single, dense_rows)
        return consume(carry, groups, values + dense_values) if groups else carry

    routes, code, joined = (
        find_routes(stack, [p.batch for p in parts]),
        Code.of(stack),
        join(groups),
    )
    gains = None if joined.gains is None else joined.gains[routes.order]
    bags = joined.bag_of_entry()[routes.order]
    sums = site.kernels.sum_runs(routes.places, bags, gains, jnp.concatenate(values))
    size, shard = round_size(stack, len(routes.order)), site.index(stack.axes)

    def arrive(x: jax.Array) -> jax.Array:
        return site.over(jax.lax.all_gather, site.swap(x), site.replicas, tiled=True)

    def one_round(state: Any) -> Any:
        # A shard's round covers the codes from `low` up to the first that any sender can't fit.
        cursors, low, carry = state
        places = cursors[:, None] + jnp.arange(size + 1, dtype=jnp.int32)[None]
        codes = routes.codes_at(places)
        high = site.over(jax.lax.pmin, codes[:, -1], site.axes)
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
