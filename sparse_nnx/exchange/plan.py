"""Chooses each feature's route, and the size of the buffers, from shapes alone."""

import collections
import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from sparse_nnx.inputs.batch import Batch
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.stack import Stack, Table

_POOLING_MARGIN = 1.25
"""How many times cheaper pooling must be. Fetching is priced for uniform ids, and real ids repeat
more than those, which only fetching gains from."""

# The shares of a full buffer that may be sent. Each is at most 15% above the one before, but for
# the first few, which are small anyway.
_SHARES = (*(2 ** (-k / 3) for k in (9, 8, 7)), *(2 ** (-k / 5) for k in range(10, -1, -1)))
_SMALLEST_SPLIT_WINDOW = 32  # In rows. A smaller buffer is sent whole.


class Route(enum.Enum):
    """How a feature's rows and gradients travel. The value is what `summary` calls it."""

    FETCH = "fetch"
    """A device gets each distinct row from its owner, and sends back one summed gradient for it."""
    POOL = "pool at the owners"
    """Every owner gets all the ids, and sends one partial sum for each bag."""
    DENSE = "dense gradient"
    """For a small table that every device holds whole: they add up a gradient for all its rows."""


class Load(NamedTuple):
    """One device's part of a feature's batch.

    Attributes:
      ids, bags: how many of each it has.
      words: how many int32 describe them, in ids, weights and offsets.
    """

    table: Table
    ids: int
    bags: int
    words: int

    @classmethod
    def of(cls, batch: Batch, sharers: int = 1) -> "Load":
        """The load of a flat batch. `sharers` is how many devices share its buffer of ids."""
        words = 0 if sharers > 1 else sum(x.size for x in jax.tree.leaves(batch))
        return cls(batch.table, -(-batch.ids.size // sharers), batch.count, words)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The exchange of one stack.

    Attributes:
      routes: that of each feature.
      window: how many distinct rows a device can ask of one shard in a round.
      can_overflow: whether some ids would need more than one round.
    """

    routes: tuple[Route, ...]
    window: int
    can_overflow: bool


def row_storage(stack: Stack) -> Storage:
    """The format of rows sent between devices: as stored, but float32 becomes `exchange_dtype`."""
    if stack.dtype != FLOAT32:
        return stack.storage.on_device
    return dataclasses.replace(stack.storage.on_device, dtype=stack.exchange_dtype)


def row_bytes(stack: Stack) -> int:
    """The size in bytes of one row as it is sent between devices."""
    storage = row_storage(stack)
    return storage.compact_shape(1, storage.width)[1] * storage.dtype.itemsize


def _expected_distinct(table: Table, ids: int) -> float:
    return -table.rows * math.expm1(-ids / table.rows)


def _fetch_bytes(stack: Stack, replicas: int, table: Table, ids: int) -> float:
    gradient = 4 + stack.storage.width * stack.exchange_dtype.itemsize  # With the row's number.
    a_row = (1 - 1 / stack.shards) * (row_bytes(stack) + gradient) + (replicas - 1) * gradient
    return _expected_distinct(table, ids) * a_row


def pool_bytes(stack: Stack, replicas: int, load: Load, trains: bool = True) -> int:
    """What a device sends in a step for a feature whose route is `POOL`."""
    sums = load.bags * load.table.width * stack.exchange_dtype.itemsize
    if not trains:
        return (stack.shards - 1) * (4 * load.words + sums)
    return (stack.shards * replicas - 1) * (4 * load.words + sums) + (stack.shards - 1) * sums


def dense_bytes(stack: Stack, replicas: int, table: Table) -> float:
    """The bytes that a device sends per step for a table whose route is `DENSE`.

    They are an all-reduce of the whole gradient, with a flag per row that says if it was touched.
    """
    return 2 * (1 - 1 / replicas) * table.rows * 4 * (stack.storage.width + 1)


def _routes(stack: Stack, replicas: int, loads: Sequence[Load]) -> tuple[Route, ...]:
    routes = []
    pooled_bytes = collections.Counter[Table]()
    fetched_ids = collections.Counter[Table]()
    for load in loads:
        pooling = pool_bytes(stack, replicas, load)
        fetching = _fetch_bytes(stack, replicas, load.table, load.ids)
        # A row that both routes read would cross the host's bus twice.
        if not stack.on_host and _POOLING_MARGIN * pooling < fetching:
            routes.append(Route.POOL)
            pooled_bytes[load.table] += pooling
        else:
            routes.append(Route.FETCH)
            fetched_ids[load.table] += load.ids

    def is_dense(table: Table) -> bool:
        sparse = pooled_bytes[table] + _fetch_bytes(stack, replicas, table, fetched_ids[table])
        return stack.shards == 1 and dense_bytes(stack, replicas, table) < sparse

    return tuple(
        Route.DENSE if is_dense(x.table) else r for x, r in zip(loads, routes, strict=True)
    )


def window_for(stack: Stack, ids: float, most: int) -> int:
    """How many rows a device may request from one shard in a round, given `ids` distinct ids.

    It is six standard deviations above the mean per shard, so that uniform ids fit in one round. It
    is capped at `most`, at the stack's capacity, and at twice the mean, so that buffers do not grow
    with the number of devices.
    """
    mean = ids / stack.shards
    size = min(most, math.ceil(min(mean + 6 * math.sqrt(mean), 2 * mean)))
    return max(1, min(size, stack.capacity or size))


def plan_for(stack: Stack, replicas: int, loads: Sequence[Load]) -> Plan:
    """The plan for a stack that is repeated `replicas` times over the mesh."""
    routes, ids = _routes(stack, replicas, loads), collections.Counter[Table]()
    for load, route in zip(loads, routes, strict=True):
        ids[load.table] += load.ids * (route is Route.FETCH)
    most = sum(min(count, -(-table.rows // stack.shards)) for table, count in ids.items())
    window = window_for(stack, sum(min(count, table.rows) for table, count in ids.items()), most)
    return Plan(routes, window, window < most)


def message_sizes(full: int, window: int) -> list[int]:
    """The rising sizes, up to `full`, in which buffers of at most `window` rows may be sent."""
    shares = _SHARES if window >= _SMALLEST_SPLIT_WINDOW else [1]
    return sorted({math.ceil(full * share) for share in shares})
