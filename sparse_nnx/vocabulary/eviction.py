"""Frees the rows of the keys that are least worth keeping. Everything here runs on one device.

A *hand* goes round a vocabulary's groups, and evicts a small share of each. So the work follows the
number of rows to free, and not the capacity. Several groups are visited at once, with the result of
visiting them in turn, which does not depend on the mesh.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._arrays import once_if
from sparse_nnx._types import PADDING, PyTree, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.delivery import deliver
from sparse_nnx.inputs.counting import saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.buckets import CELLS, WIDTH
from sparse_nnx.vocabulary import free_rows, groups
from sparse_nnx.vocabulary.space import BUCKETS_A_GROUP, GROUP_WIDTH, Counters, KeyArrays, KeySpace

_GROUPS_TOGETHER = 128
_KEYS_A_VICTIM = 22
"""A visit evicts one in this many of a group's keys, which is one for every other bucket."""

_TURNOVERS_TO_FADE = 3
"""Counts of uses fall to 1/e while a vocabulary evicts this many times as many keys as it holds."""

OnFreed: TypeAlias = Callable[[PyTree, Array, Array], PyTree]
"""Notes in some other arrays that rows of this shard are free. It takes those arrays, a
vocabulary's index and the rows, with -1 for padding."""


def rows_to_free(space: KeySpace, counters: Counters) -> Int32[Array, " vocabularies"]:
    """How many rows an update frees, so that the next step's new keys find some.

    A vocabulary fills up first. From its first refusal on, it keeps a reserve for as many keys as
    this step wanted, and a margin. It frees a little extra, so that most steps need free nothing.
    """
    capacities = space.capacities
    most, free = capacities - capacities // 2, capacities - counters.size
    need = jnp.where(
        counters.evicted > 0, counters.wanted, jnp.minimum(counters.wanted, counters.refused)
    )
    need = jnp.minimum(need, most)
    root = jnp.int32(1) << (32 - jax.lax.clz(need)) // 2  # About a standard deviation.
    reserve = jnp.minimum(need + need // 16 + 4 * root, most)
    return jnp.where((need > 0) & (free < reserve), reserve - free + capacities // 256, 0)


class _Candidates(NamedTuple):
    """For each bucket of some groups, the key that it would give up first.

    Attributes:
      cell, row: that key's.
      rank: how many buckets of the group have a better candidate.
      quota: for each group, how many of its candidates a visit evicts.
      keys: for each group, how many keys with rows it has.
    """

    cell: Int32[Array, "groups buckets"]
    row: Int32[Array, "groups buckets"]
    rank: Int32[Array, "groups buckets"]
    quota: Int32[Array, " groups"]
    keys: Int32[Array, " groups"]

    @classmethod
    def of(cls, content: Array, now: Array, least_age: Array, is_lfu: Array) -> "_Candidates":
        """`content` is the groups as stored. Keys that are younger than `least_age` stay."""
        cells = content[:, :GROUP_WIDTH].reshape(len(content), BUCKETS_A_GROUP, -1, CELLS)
        state, age = cells[:, :, buckets.STATE], (now - cells[:, :, buckets.TIME]).view(np.uint32)
        score: UInt32[Array, "groups buckets cells"] = jnp.minimum(age, 2**28 - 2)
        if content.shape[1] > GROUP_WIDTH:
            unused = groups.MOST_USES - groups.capped(content[:, GROUP_WIDTH:]).reshape(age.shape)
            score = jnp.where(is_lfu, unused.view(np.uint32) << 3 | jnp.minimum(age, 7), score)
        # The cell's number rides in the low bits, since a maximum is much quicker than an argmax.
        score = (score + 1) * CELLS + np.arange(CELLS, dtype=np.uint32)[None, None]
        may_go = (state > 0) & (age >= least_age.view(np.uint32))
        best = jnp.where(may_go, score, 0).max(axis=2)
        cell = (best % CELLS).astype(np.int32)
        row = jnp.take_along_axis(state, cell[..., None], axis=2)[..., 0] - 1

        own, other = best[:, :, None], best[:, None, :]
        is_earlier = np.tri(BUCKETS_A_GROUP, k=-1, dtype=bool)[None]
        rank = ((other > own) | ((other == own) & is_earlier)).sum(axis=2, dtype=np.int32)
        keys = einops.reduce((state > 0).astype(np.int32), "g b c -> g", "sum").astype(np.int32)
        quota = jnp.minimum(-(-keys // _KEYS_A_VICTIM), (best > 0).sum(axis=1, dtype=np.int32))
        return cls(cell, row, rank, quota, keys)


def _faded(uses: Array, evicted: Array, keys: Array) -> Array:
    """The counts of groups that had that many `keys`. Integers give all backends the same bits."""
    share = ((evicted << 16) // (_TURNOVERS_TO_FADE * jnp.maximum(keys, 1)))[:, None]
    uses = groups.capped(uses)
    loss = ((uses >> 6) * share + 1023) >> 10
    return jnp.where(share > 0, uses - loss, uses)


class _Sweep(NamedTuple):
    """The state of a sweep.

    Attributes:
      left: how many rows of each vocabulary are still to be freed.
      is_idle: whether its hand has evicted nothing since it last passed the first group.
      freed: a bitmap of the rows that this shard has freed.
    """

    buckets: Stored
    row_keys: Stored
    others: PyTree
    counters: Counters
    left: Int32[Array, " vocabularies"]
    is_idle: Bool[Array, " vocabularies"]
    freed: UInt32[Array, " words"]


def _visit(context: Context, space: KeySpace, on_freed: OnFreed, sweep: _Sweep) -> _Sweep:
    """Visits the next groups of the first vocabulary that has rows left to free."""
    stack, counters, stored = context.stack, sweep.counters, sweep.buckets
    size = min(_GROUPS_TOGETHER, max(table.shard_rows for table in stack.tables))
    index = (sweep.left > 0).argmax().astype(np.int32)
    placement, shard, hand = (
        stack.placements(index),
        context.index(stack.axes),
        counters.hand[index],
    )
    offsets = (placement.first_id(shard) - hand) % stack.shards
    offsets += stack.shards * jnp.arange(size, dtype=np.int32)
    lines = placement.rows_in(shard, hand + offsets)
    content = context.kernels.finished(lines, lambda: stored[jnp.maximum(lines, 0)])
    is_lfu = jnp.array([entry.eviction == "lfu" for entry in space.entries])[index]
    now = counters.now[index]
    candidates = _Candidates.of(content, now, now - counters.last_update[index], is_lfu)

    quotas = jnp.zeros(size * stack.shards, np.int32)
    quotas = quotas.at[offsets].set(jnp.where(lines < 0, 0, candidates.quota))
    quotas = context.over(jax.lax.psum, quotas, stack.axes)
    left = sweep.left[index] - (jnp.cumsum(quotas, dtype=np.int32) - quotas)
    evicted = jnp.clip(left, 0, quotas)
    goes = candidates.rank < evicted[offsets][:, None]

    places = np.arange(BUCKETS_A_GROUP, dtype=np.int32)[None]
    bucket = (lines[:, None] * (stored.shape[1] // WIDTH) + places).reshape(-1, 1)
    cell = jnp.where(goes, candidates.cell, -1).ravel()
    cleared = dict.fromkeys(range(WIDTH // CELLS), jnp.zeros_like(cell))
    stored = buckets.write(stored, jnp.tile(bucket, (1, 2)), cell, cleared)
    if space.counts_uses:
        uses = _faded(content[:, GROUP_WIDTH:], evicted[offsets], candidates.keys)
        stored = stored.at[jnp.where(lines < 0, len(stored), lines), GROUP_WIDTH:].set(
            uses, mode="drop"
        )

    def receive(state: tuple[Stored, PyTree], records: Array) -> tuple[Stored, PyTree]:
        rows, none = records[:, 0], jnp.full(len(records), PADDING, np.int32)
        row_keys = groups.write_row_keys(context, space, state[0], index, rows, Keys(none, none))
        return row_keys, on_freed(state[1], index, rows)

    rows = jnp.where(goes, candidates.row, -1).ravel()
    owners = jnp.where(rows < 0, -1, space.row_keys.placements(index).shard_of(rows))
    row_keys, others = deliver(
        context, owners, rows[:, None], len(rows) // 2, receive, (sweep.row_keys, sweep.others)
    )
    bits = jnp.where(rows < 0, -1, 32 * jnp.asarray(space.first_words)[index] + rows)

    total, hand = evicted.sum(dtype=np.int32), hand + (left > 0).sum(dtype=np.int32)
    has_lapped, is_idle = hand >= placement.rows, sweep.is_idle[index] & (total == 0)
    counters = counters._replace(
        size=counters.size.at[index].add(-total),
        hand=counters.hand.at[index].set(jnp.where(has_lapped, 0, hand)),
    )
    return _Sweep(
        stored,
        row_keys,
        others,
        counters,
        sweep.left.at[index].set(jnp.where(has_lapped & is_idle, 0, sweep.left[index] - total)),
        sweep.is_idle.at[index].set(has_lapped | is_idle),
        free_rows.with_bits(sweep.freed, bits),
    )


def evict(
    context: Context,
    space: KeySpace,
    state: tuple[KeyArrays, PyTree],
    counts: Int32[Array, " vocabularies"],
    on_freed: OnFreed = lambda others, *_: others,
) -> tuple[KeyArrays, PyTree]:
    """Frees that many rows of each vocabulary, but none whose key was seen since the last update.

    Args:
      state: the vocabularies, and the arrays for `on_freed`.
    """

    def run(state: tuple[KeyArrays, PyTree]) -> tuple[KeyArrays, PyTree]:
        arrays, others = state
        before, freed = Counters.of(arrays.counters), jnp.zeros(arrays.free.shape[1], np.uint32)
        start = _Sweep(*arrays[:2], others, before, counts, jnp.zeros(len(counts), bool), freed)
        sweep = jax.lax.while_loop(
            lambda sweep: (sweep.left > 0).any(),
            lambda sweep: _visit(context, space, on_freed, sweep),
            start,
        )
        evicted = before.size - sweep.counters.size
        free = free_rows.with_freed(context, space, arrays.free, before.size, evicted, sweep.freed)
        counters = sweep.counters._replace(evicted=saturating_add(before.evicted, evicted))
        return KeyArrays(sweep.buckets, sweep.row_keys, counters.packed(), free), sweep.others

    return once_if((counts > 0).any(), run, state)
