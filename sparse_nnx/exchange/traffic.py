"""Counts, on the host, the bytes that a device sends in a step under `jit`, for `summary`."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sparse_nnx._arrays import round_up
from sparse_nnx.exchange.distinct import RowHash
from sparse_nnx.exchange.pinned import round_size
from sparse_nnx.exchange.plan import (
    Load,
    Plan,
    Route,
    dense_bytes,
    message_sizes,
    plan_for,
    pool_bytes,
    row_bytes,
    row_storage,
)
from sparse_nnx.exchange.splitting import splits_by_part
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.storage.stack import Stack


class StackBatches(NamedTuple):
    """A stack, and what a step looks up in it.

    Attributes:
      batches: global, with NumPy arrays or only their shapes. They are flat, unless they split by
        part.
      skips_padding, has_fixed_shapes: as for the `Backend` that serves the stack.
    """

    stack: Stack
    batches: Sequence[Batch]
    skips_padding: bool
    has_fixed_shapes: bool


class _Fetch(NamedTuple):
    """A stack's fetched rows.

    Attributes:
      hashes: for each shard, the sorted hashes that each device needs. `None` for shapes.
    """

    stack: Stack
    window: int
    hashes: Sequence[Sequence[np.ndarray]] | None

    @property
    def longest(self) -> int:
        return (
            self.window if self.hashes is None else max(len(x) for own in self.hashes for x in own)
        )

    @property
    def gradient_bytes(self) -> int:
        return self.stack.storage.width * self.stack.exchange_dtype.itemsize

    def update_rounds(self) -> int:
        """As in `exchange.gradients`: a round ends at the first hash that some device can't fit."""
        most = 1
        for left in self.hashes or ():
            rounds = 1
            while beyond := [x[self.window] for x in left if len(x) > self.window]:
                left, rounds = [x[x >= min(beyond)] for x in left], rounds + 1
            most = max(most, rounds)
        return most


def _has_one_buffer(batch: Batch) -> bool:
    return batch.offsets is not None and len(batch.ids.shape) == 1


def _load(batch: Batch, devices: int, skips_padding: bool) -> Load:
    """One device's `Load` when `splitting.even_batch` splits the batch over `devices`."""
    bags, ids = -(-batch.count // devices), -(-batch.ids.size // devices)
    if splits_by_part(batch, devices):
        bags = batch.count * batch.ids.shape[0] // devices
        return Load(batch.table, ids, bags, ids * (1 + (batch.weights is not None)) + bags + 1)
    if batch.offsets is not None and skips_padding:
        return Load(batch.table, ids, bags, 0)
    if batch.offsets is not None:  # Each id is a bag of its own.
        has_factors = batch.weights is not None or batch.combiner != "sum"
        return Load(batch.table, ids, ids, ids * (1 + has_factors))
    ids = bags * batch.ids.shape[1]
    return Load(batch.table, ids, bags, ids * (1 + (batch.weights is not None)))


def _own_ids(batch: Batch, load: Load, device: int, skips_padding: bool) -> np.ndarray:
    ids = np.asarray(batch.effective_ids()).ravel()
    span = np.array([device, device + 1]) * load.ids
    if _has_one_buffer(batch) and skips_padding:
        span = np.asarray(batch.offsets).take(
            np.array([device, device + 1]) * load.bags, mode="clip"
        )
    ids = ids[span[0] : span[1]]
    return ids[(ids >= 0) & (ids < batch.table.rows)]


def _needed_hashes(
    own: StackBatches, fetched: Sequence[tuple[Batch, Load]], devices: int
) -> list[list[np.ndarray]]:
    stack, by_shard = own.stack, collections.defaultdict(list)
    for device in range(devices):
        ids = [
            (stack.placement(x.table), _own_ids(x, load, device, own.skips_padding))
            for x, load in fetched
        ]
        owners = np.concatenate([placement.shard_of(x) for placement, x in ids])
        hashes = RowHash.of(stack).encode(
            np.concatenate([placement.row_of(x) for placement, x in ids])
        )
        for shard in range(stack.shards):
            by_shard[shard].append(np.unique(hashes[owners == shard]))
    return list(by_shard.values())


def _used_bytes(fetches: Sequence[_Fetch], rows: Sequence[int], word: int) -> int:
    """What `send_used_rows` sends to one peer. `rows` has the bytes of a row of each stack."""
    pairs = list(zip(fetches, rows, strict=True))
    needed = sum(min(x.longest, x.window) * row for x, row in pairs) // word
    sizes = message_sizes(
        sum(x.window * row for x, row in pairs) // word, max(x.window for x in fetches)
    )
    return word * next(size for size in sizes if size >= needed)


def _fetch_bytes(fetches: Sequence[_Fetch], replicas: int, trains: bool) -> int:
    shards, stacks = fetches[0].stack.shards, [x.stack for x in fetches]
    ids, rows = sum(4 * x.window for x in fetches), [*map(row_bytes, stacks)]
    total = _used_bytes(fetches, rows, min(row_storage(x).dtype.itemsize for x in stacks)) + ids
    later = max(-(-x.longest // x.window) for x in fetches) - 1
    total += max(later, 0) * (
        ids + sum(x.window * row for x, row in zip(fetches, rows, strict=True))
    )
    total *= shards - 1
    if not trains:
        return total
    sums = [x.gradient_bytes for x in fetches]
    sent = _used_bytes(fetches, sums, min(x.exchange_dtype.itemsize for x in stacks))
    later = max(x.update_rounds() for x in fetches) - 1
    sent += later * (ids + sum(x.window * row for x, row in zip(fetches, sums, strict=True)))
    return total + (shards - 1) * sent + (replicas - 1) * shards * (sent + ids)


def _pinned_bytes(fetch: _Fetch, replicas: int, trains: bool) -> int:
    shards, a_round = fetch.stack.shards, fetch.window * (4 + fetch.gradient_bytes)
    lookup = (shards - 1) * -(-fetch.longest // fetch.window)
    return a_round * (lookup + trains * (shards * replicas - 1) * fetch.update_rounds())


def count_traffic(
    stacks: Sequence[StackBatches], devices: int
) -> tuple[list[tuple[Route, ...]], int]:
    """The route of each batch of each stack, and the bytes that a device sends for all of them.

    Where the batches are only shapes, every buffer of the first round is taken to be full.
    """
    routes, total = [], 0.0
    fetches: dict[bool, list[_Fetch]] = collections.defaultdict(list)
    for own in stacks:
        stack = own.stack
        replicas = devices // own.stack.shards
        trains = own.stack.optimizer is not None
        loads = [_load(x, devices, own.skips_padding) for x in own.batches]
        plan = plan_for(stack, replicas, loads)
        if own.has_fixed_shapes:
            plan = Plan(
                (Route.FETCH,) * len(loads), round_size(stack, sum(x.ids for x in loads)), True
            )
        routes.append(plan.routes)
        by_route = collections.defaultdict(list)
        for batch, load, route in zip(own.batches, loads, plan.routes, strict=True):
            by_route[route].append((batch, load))
            if _has_one_buffer(batch):  # Its ids are gathered, or its results go round a ring.
                words = sum(x.size for x in jax.tree.leaves((batch.ids, batch.weights)))
                ring = (1 + trains) * round_up(batch.count, devices) * batch.table.width
                total += 4 * (words * (1 - 1 / devices) if own.skips_padding else ring)
        total += sum(pool_bytes(stack, replicas, x, trains) for _, x in by_route[Route.POOL])
        dense = {load.table for _, load in by_route[Route.DENSE]}
        total += trains * sum(dense_bytes(stack, replicas, table) for table in dense)
        if fetched := by_route[Route.FETCH]:
            are_shapes = any(isinstance(x.ids, jax.ShapeDtypeStruct) for x, _ in fetched)
            fetch = _Fetch(
                stack, plan.window, None if are_shapes else _needed_hashes(own, fetched, devices)
            )
            if own.has_fixed_shapes:
                total += _pinned_bytes(fetch, replicas, trains)
            else:
                fetches[trains].append(fetch)
    for trains, own_fetches in fetches.items():
        total += _fetch_bytes(own_fetches, devices // own_fetches[0].stack.shards, trains)
    return routes, round(total)
