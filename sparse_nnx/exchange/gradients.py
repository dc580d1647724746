"""The exchange of an update: gradients travel from the batch to the owners of their rows.

A rule must see a row's whole gradient at once, from every device and by every route. So each round
covers a range of row hashes, which ends at the first row that some sender can't fit. Unless ids
crowd onto a shard, the first round covers all.

Everything here runs on one device's share of the batch.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE, Rows
from sparse_nnx.exchange import pinned, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.distinct import END, Distinct, RowHash
from sparse_nnx.exchange.messages import send_large_apart, send_together, send_used_rows
from sparse_nnx.exchange.plan import Route
from sparse_nnx.exchange.routes import Feature, Routes, find_routes, gather_pooled_ids, owned_part
from sparse_nnx.exchange.windows import fold_in_windows
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import DenseTerm, Terms

Carry = TypeVar("Carry")
Consume: TypeAlias = Callable[[Context, Carry, list[Batch], list[Rows]], Carry]
"""`consume(context, carry, batches, values)` takes the whole gradient of some of a shard's rows."""
_Part: TypeAlias = tuple[Batch, Rows]
"""Bags of this shard's rows, and the gradient of each bag."""


def rows_batch(context: Context, rows: Array) -> Batch:
    """A batch with one single-id bag for each of `rows`, which index this shard."""
    return Batch.of_rows(rows, context.stack.shard_rows, context.stack.storage.width)


def _dense_part(context: Context, term: DenseTerm) -> _Part:
    stack = context.stack
    rows = term.table.offset + jnp.arange(term.table.shard_rows, dtype=jnp.int32)
    is_real = stack.placement(term.table).ids_at(context.index(stack.axes), rows) >= 0
    if stack.replaces_rows:
        is_real &= (term.values != 0).any(axis=1)
    return rows_batch(context, jnp.where(is_real & term.touched, rows, -1)), term.values


def _sum_by_row(
    context: Context, batches: Sequence[Batch], values: Sequence[Rows], rows: int
) -> Rows:
    """`[rows, width]`: the gradient of a buffer that the batches' ids index."""
    storage, kernels = context.stack.in_float32.storage, context.backend
    return kernels.sum_by_row(kernels.gradient(batches, values, storage.width), storage, rows)


def _all_reduced(stacks: Sequence[Routes], values: Sequence[Sequence[Rows]]) -> list[list[_Part]]:
    """For each stack, the gradient of the tables whose route is `DENSE`, from all devices."""
    sums, rows = {}, {}
    for i, routes in enumerate(stacks):
        if not (features := routes.taking(Route.DENSE)):
            continue
        tables = list(dict.fromkeys(feature.batch.table for feature in features))
        *starts, count = itertools.accumulate((table.rows for table in tables), initial=0)
        packed = {
            t: dataclasses.replace(t, offset=start) for t, start in zip(tables, starts, strict=True)
        }
        batches = [x.batch.replace(table=packed[x.batch.table]) for x in features]
        named = [jnp.where(x.valid(), x.ids + x.table.offset, count).ravel() for x in batches]
        touched = jnp.zeros(count, COMPUTE_DTYPE).at[jnp.concatenate(named)].set(1, mode="drop")
        own = [x.scaled(values[i][x.position]) for x in features]
        sums[i] = _sum_by_row(routes.context, batches, own, count)[None], touched[None]
        rows[i] = jnp.concatenate([t.offset + jnp.arange(t.rows, dtype=jnp.int32) for t in tables])
    context = stacks[0].context
    sums = send_together(lambda x: context.over(jax.lax.psum, x, context.replicas), sums)
    return [
        [(rows_batch(routes.context, jnp.where(sums[i][1][0] > 0, rows[i], -1)), sums[i][0][0])]
        if i in sums
        else []
        for i, routes in enumerate(stacks)
    ]


def _all_gathered(stacks: Sequence[Routes], values: Sequence[Sequence[Rows]]) -> list[list[_Part]]:
    """For each stack, the gradient of the features that are pooled, from all devices."""
    context = stacks[0].context
    stacks = gather_pooled_ids(context.from_copies, stacks)
    own = [
        [
            x.scaled(by_bag[x.position]).astype(routes.context.stack.exchange_dtype)[None]
            for x in routes.taking(Route.POOL)
        ]
        for routes, by_bag in zip(stacks, values, strict=True)
    ]
    gathered = send_large_apart(context, lambda x: context.from_copies(context.from_shards(x)), own)
    in_batch_order = np.argsort(context.batch_positions().ravel())

    def part(routes: Routes, feature: Feature, by_device: Array) -> _Part:
        if feature.is_shared and (np.diff(in_batch_order) < 0).any():
            by_device = by_device[in_batch_order]
        batch = owned_part(routes.context, cast(Batch, feature.gathered_batch))
        return batch, by_device.reshape(batch.count, -1).astype(COMPUTE_DTYPE)

    return [
        [part(routes, *pair) for pair in zip(routes.taking(Route.POOL), arrays, strict=True)]
        for routes, arrays in zip(stacks, gathered, strict=True)
    ]


def _buffer(routes: Routes, values: Sequence[Rows], cursors: Array) -> Array:
    """`[shards, window, width]`: the summed gradient of each row that a round covers."""
    stack = routes.context.stack
    own = [x.scaled(values[x.position]) for x in routes.taking(Route.FETCH)]
    sums = _sum_by_row(
        routes.context, routes.in_buffer(cursors), own, stack.shards * routes.plan.window
    )
    return sums.astype(stack.exchange_dtype).reshape(stack.shards, routes.plan.window, -1)


def _fetched_part(context: Context, requests: Array, sums: Array) -> _Part:
    return rows_batch(context, requests), sums.reshape(requests.size, -1).astype(COMPUTE_DTYPE)


def _between(context: Context, parts: Sequence[_Part], low: Array, high: Array) -> list[_Part]:
    """Replaces with padding each row whose hash is outside `[low[shard], high[shard])`."""
    shard, row_hash = context.index(context.stack.axes), RowHash.of(context.stack)

    def keep(batch: Batch) -> Batch:
        hashes = row_hash.encode(batch.ids)
        return batch.replace(
            ids=jnp.where((hashes >= low[shard]) & (hashes < high[shard]), batch.ids, -1)
        )

    return [(keep(batch), values) for batch, values in parts]


class Delivery:
    """Sends the gradients of stacks on one mesh to the shards that own their rows.

    The constructor sends the first round, except on one device or with a backend that
    `has_fixed_shapes`. `fold` sends any remaining rounds, and hands what arrives to a callback.
    """

    def __init__(self, contexts: Sequence[Context], gradients: Sequence[Terms]) -> None:
        self._contexts = contexts
        terms = [*map(splitting.local_terms, contexts, gradients)]
        self._sparse = [own.sparse for own in terms]
        self._values = [[term.values for term in own.sparse] for own in terms]
        # What is at the owner whole, and what came in the first round.
        self._resident = [
            [_dense_part(c, x) for x in own.dense] for c, own in zip(contexts, terms, strict=True)
        ]
        self._first: dict[int, _Part] = {}
        self._stacks: list[Routes] = []
        if contexts[0].devices > 1 and not contexts[0].backend.has_fixed_shapes:
            self._send_first_round()

    def _arrive(self, x: Array) -> Array:
        return self._contexts[0].from_copies(self._contexts[0].swap(x))

    def _send_first_round(self) -> None:
        shares = [[term.batch for term in own] for own in self._sparse]
        self._stacks = stacks = find_routes(self._contexts, shares)
        for by_route in (_all_gathered(stacks, self._values), _all_reduced(stacks, self._values)):
            self._resident = [*map(operator.add, by_route, self._resident)]
        fetching = {i: routes for i, routes in enumerate(stacks) if routes.distinct is not None}
        requests = send_together(
            self._contexts[0].from_copies, [x.requests for x in fetching.values()]
        )
        buffers = [_buffer(x, self._values[i], x.first_cursors) for i, x in fetching.items()]
        buffers = send_used_rows(self._arrive, buffers, [x.used_rows for x in fetching.values()])
        for i, *arrived in zip(fetching, requests, buffers, strict=True):
            self._first[i] = _fetched_part(self._contexts[i], *arrived)

    def _consume(
        self, i: int, consume: Consume[Carry], carry: Carry, parts: Sequence[_Part]
    ) -> Carry:
        context, batches, values = self._contexts[i], [x for x, _ in parts], [x for _, x in parts]
        is_mostly_padding = (
            self._stacks and context.stack.shards > 2 and self._stacks[i].taking(Route.POOL)
        )
        if is_mostly_padding and not context.backend.skips_padding:
            return fold_in_windows(context, consume, carry, batches, values)
        return consume(context, carry, batches, values) if parts else carry

    def fold(self, consume: Consume[Carry], carries: Sequence[Carry]) -> list[Carry]:
        """Folds `consume` over the gradient of each stack's shard, from a carry for each stack."""
        if not self._stacks:
            return [self._fold_unplanned(i, consume, x) for i, x in enumerate(carries)]
        carries = list(carries)
        crowded = [i for i, x in enumerate(self._stacks) if x.plan.can_overflow]
        for i, routes in enumerate(self._stacks):
            parts = [*([self._first[i]] if i in self._first else []), *self._resident[i]]
            if i in crowded:
                high = cast(Array, routes.first_left_out)
                parts = _between(routes.context, parts, jnp.zeros_like(high), high)
            carries[i] = self._consume(i, consume, carries[i], parts)
        if crowded:
            later = self._fold_later_rounds(crowded, consume, [carries[i] for i in crowded])
            for i, carry in zip(crowded, later, strict=True):
                carries[i] = carry
        return carries

    def _fold_unplanned(self, i: int, consume: Consume[Carry], carry: Carry) -> Carry:
        """`fold` for one stack with no planned routes: on one device, or if `has_fixed_shapes`."""
        context, resident = self._contexts[i], self._resident[i]
        own = [
            (splitting.local_batch(context, term.batch), term.values) for term in self._sparse[i]
        ]
        if context.devices == 1 or not own:
            return self._consume(i, consume, carry, [*own, *resident])

        def one_round(carry: Carry, requests: Array, sums: Array, low: Array, high: Array) -> Carry:
            parts = [
                _fetched_part(context, requests, sums),
                *_between(context, resident, low, high),
            ]
            return self._consume(i, consume, carry, parts)

        return pinned.deliver(context, [x for x, _ in own], [x for _, x in own], one_round, carry)

    def _fold_later_rounds(
        self, indices: Sequence[int], consume: Consume[Carry], carries: list[Carry]
    ) -> list[Carry]:
        """Sends and consumes the gradients that did not fit in the first round.

        The loop runs only if a device has more distinct rows for one shard than a round holds.
        """
        context, stacks = self._contexts[0], [self._stacks[i] for i in indices]

        def advanced(routes: Routes, cursors: Array, high: Array) -> Array:
            hashes = cast(Distinct, routes.distinct).hashes_from(cursors, routes.plan.window)
            return cursors + (hashes < high[:, None]).sum(axis=1, dtype=jnp.int32)

        def one_round(
            state: tuple[list[Array], Array, list[Carry]],
        ) -> tuple[list[Array], Array, list[Carry]]:
            cursors, lows, carries = [*map(advanced, stacks, state[0], state[1])], state[1], []
            highs = jnp.stack([*map(Routes.next_hashes, stacks, cursors)])
            highs = context.over(jax.lax.pmin, highs, context.axes)
            sent = [
                (x.wanted(own), _buffer(x, self._values[i], own))
                for i, x, own in zip(indices, stacks, cursors, strict=True)
            ]
            for k, (i, arrived) in enumerate(
                zip(indices, send_together(self._arrive, sent), strict=True)
            ):
                parts = [_fetched_part(self._contexts[i], *arrived), *self._resident[i]]
                parts = _between(self._contexts[i], parts, lows[k], highs[k])
                carries.append(self._consume(i, consume, state[2][k], parts))
            return cursors, highs, carries

        highs = jnp.stack([cast(Array, routes.first_left_out) for routes in stacks])
        start = [routes.first_cursors for routes in stacks], highs, carries
        return jax.lax.while_loop(lambda s: (s[1] != jnp.uint32(END)).any(), one_round, start)[2]
