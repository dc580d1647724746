"""The exchange of a lookup: rows, or sums of them, travel from their owners to the batch.

Everything here runs on one device's share of the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import COMPUTE_DTYPE, Count, Rows, Stored
from sparse_nnx.exchange import pinned, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.messages import send_large_apart, send_together, send_used_rows
from sparse_nnx.exchange.plan import Route, row_storage
from sparse_nnx.exchange.routes import Feature, Routes, find_routes, owned_part
from sparse_nnx.exchange.splitting import Share
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.storage.quantization import QuantizationConfig


class Source(NamedTuple):
    """One stack's inputs to a lookup: its context, weight shard and simulated quantization."""

    context: Context
    stored: Stored
    quantization: QuantizationConfig | None


def _requested_rows(source: Source, requests: Int32[Array, "shards window"]) -> Array:
    """`[shards, window, elements]`: the rows as they travel, without padding columns."""
    stack = source.context.stack
    packed = source.context.kernels.read_packed(source.stored, stack.storage, requests.ravel())
    rows = stack.storage.compact(packed, stack.storage.width).astype(row_storage(stack).dtype)
    return rows.reshape(*requests.shape, rows.shape[1])


def _pool_fetched(source: Source, routes: Routes, cursors: Array, rows: Array) -> list[Rows]:
    """Pools the `FETCH` features, using the rows received in a round as a small table."""
    storage, rows = row_storage(source.context.stack), rows.reshape(-1, rows.shape[-1])
    table = storage.in_lines(
        pad_to(storage.expand(rows), (round_up(len(rows), storage.row_multiple),))
    )
    return source.context.kernels.gather(
        table, storage, routes.in_buffer(cursors), source.quantization
    )


def _fetch(sources: Sequence[Source], stacks: Sequence[Routes]) -> list[list[Rows]]:
    """For each stack, the sums of the bags whose rows are fetched."""
    swap = sources[0].context.swap
    rows = [
        _requested_rows(x, cast(Array, routes.requests))
        for x, routes in zip(sources, stacks, strict=True)
    ]
    rows = send_used_rows(swap, rows, [routes.used_rows for routes in stacks])
    sums = [*map(_pool_fetched, sources, stacks, [x.first_cursors for x in stacks], rows)]
    if not any(routes.plan.can_overflow for routes in stacks):
        return sums

    def add_round(number: Count, sums: list[list[Rows]]) -> list[list[Rows]]:
        cursors = [
            x.first_cursors + jnp.minimum(number, last) * x.plan.window
            for x, last in zip(stacks, rounds, strict=True)
        ]
        requests = send_together(swap, [*map(Routes.wanted, stacks, cursors)])
        rows = send_together(swap, [*map(_requested_rows, sources, requests)])
        return jax.tree.map(jnp.add, sums, [*map(_pool_fetched, sources, stacks, cursors, rows)])

    # Only ids that crowd onto a shard make this loop run at all.
    rounds = [-(-cast(Array, routes.longest) // routes.plan.window) for routes in stacks]
    return jax.lax.fori_loop(jnp.int32(1), jnp.stack(rounds).max(), add_round, sums)


def _partial_sums(source: Source, features: Sequence[Feature]) -> list[Array]:
    """For each pooled feature, `[shards, bags, width]`: this shard's part of each device's bags."""
    context, stack = source.context, source.context.stack

    def pool(batches: Sequence[Batch]) -> list[Rows]:
        owned = [owned_part(context, batch) for batch in batches]
        return context.kernels.gather(source.stored, stack.storage, owned, source.quantization)

    gathered_batch = [cast(Batch, feature.gathered_batch) for feature in features]
    # Where padding takes memory, one device's bags are pooled at a time.
    found = (
        pool(gathered_batch) if context.backend.skips_padding else jax.lax.map(pool, gathered_batch)
    )

    def by_device(feature: Feature, sums: Rows) -> Array:
        sums = sums.astype(stack.exchange_dtype).reshape(-1, feature.batch.count, sums.shape[-1])
        positions = context.batch_positions()
        if not feature.is_shared or np.array_equal(positions, [range(stack.shards)]):
            return sums
        return sums[jnp.asarray(positions)[context.index(context.replicas)]]

    return [*map(by_device, features, found)]


def look_up(sources: Sequence[Source], shares: Sequence[Sequence[Share]]) -> list[list[Rows]]:
    """For each of some stacks on one mesh, the pooled bags of each of its batches."""
    context, found = sources[0].context, []
    if context.stack.shards == 1 or context.backend.has_fixed_shapes:
        for (own, stored, quantization), batches in zip(sources, shares, strict=True):
            local = [splitting.local_batch(own, share) for share in batches]
            found.append(
                own.kernels.gather(stored, own.stack.storage, local, quantization)
                if own.stack.shards == 1
                else pinned.fetch(own, stored, local, quantization)
            )
        return found

    stacks = find_routes([source.context for source in sources], shares)
    results: list[dict[int, Rows]] = [{} for _ in stacks]
    pooled = {i: features for i, x in enumerate(stacks) if (features := x.taking(Route.POOL))}
    parts = send_large_apart(
        context, context.swap, {i: _partial_sums(sources[i], x) for i, x in pooled.items()}
    )
    for i, features in pooled.items():
        for feature, part in zip(features, parts[i], strict=True):
            total = feature.batch.mark_invalid(part.sum(axis=0, dtype=COMPUTE_DTYPE))
            results[i][feature.position] = feature.scaled(total)
    if fetching := [i for i, routes in enumerate(stacks) if routes.distinct is not None]:
        fetched = _fetch([sources[i] for i in fetching], [stacks[i] for i in fetching])
        for i, sums in zip(fetching, fetched, strict=True):
            for feature, total in zip(stacks[i].taking(Route.FETCH), sums, strict=True):
                results[i][feature.position] = feature.scaled(total)
    return [[own[position] for position in sorted(own)] for own in results]
