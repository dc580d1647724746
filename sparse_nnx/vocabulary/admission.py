"""Gives new keys cells, and free rows. Everything here runs on one device.

Each device sorts its new keys by their *turn*, and then by their bits. They are admitted in that
order, in rounds of a fixed size: a key goes to the owner of its group, which gives it a cell and
the next free row, and passes that on to the row's owner. Every round takes all keys up to some
point in the order, from all devices. So the result does not depend on the mesh, and no buffer grows
with it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import Count, PyTree
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.delivery import ByOwner, deliver
from sparse_nnx.inputs.counting import MOST, saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.cells import CellRequest
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.storage.hashes import mix
from sparse_nnx.vocabulary import free_rows, groups
from sparse_nnx.vocabulary.finding import for_each_key, runs_of_one_length
from sparse_nnx.vocabulary.space import Counters, KeyArrays, KeySpace

_SMALLEST_ROUND = 256
_ROUNDS_A_BATCH = 48
"""A round has room for this share of a device's keys. Usually fewer than that are new."""

_KEYS_A_TURN = 64
"""How many keys a turn has on average, at most, where there may be too few rows for all."""


class GivenRows(NamedTuple):
    """Rows of this shard that have gone to keys, each with its vocabulary. Padding has row -1."""

    vocabulary: Int32[Array, " n"]
    rows: Int32[Array, " n"]
    keys: Keys


OnGiven: TypeAlias = Callable[[PyTree, GivenRows], PyTree]
"""Resets those rows in some other arrays."""


class _Turns(NamedTuple):
    """The order in which new keys get rows. The keys of a turn share a vocabulary and a group.

    Usually each group has one turn. If rows may run out, the first groups would then take them all,
    and fill up. So a hash spreads each group's keys over several laps, and the group that starts a
    lap changes from call to call.

    Attributes:
      laps, salts: for each vocabulary.
      firsts: each vocabulary's first turn, and then the number of all turns.
      end: a number above every turn, which marks padding.
    """

    space: KeySpace
    laps: UInt32[Array, " vocabularies"]
    salts: UInt32[Array, " vocabularies"]
    firsts: Int32[Array, " vocabularies+1"]
    end: int

    @classmethod
    def of(cls, space: KeySpace, counters: Counters, new: Array, most: int) -> "_Turns":
        """`new` counts each vocabulary's new keys, repeats included. There are `most` in all."""
        counts = np.array([entry.groups for entry in space.entries], np.uint32)
        may_run_out = new > (space.capacities - counters.size).astype(np.uint32)
        laps = jnp.where(may_run_out, (new - 1) // (_KEYS_A_TURN * counts) + 1, 1)
        firsts = jnp.pad(jnp.cumsum(laps * counts, dtype=np.uint32), (1, 0)).astype(np.int32)
        end = min(most, 2**32) // _KEYS_A_TURN + int(counts.sum())
        return cls(space, laps, mix(counters.now.view(np.uint32)), firsts, end)

    def of_keys(self, index: Array, keys: Keys) -> Int32[Array, " n"]:
        count, salt = jnp.uint32(self.space.buckets.placements(index).rows), self.salts[index]
        lap = mix(groups.second_hash(keys) + salt) % self.laps[index]
        place = (groups.group_of(count, keys).view(np.uint32) + (salt >> 1)) % count
        return self.firsts[index] + (lap * count + place).astype(np.int32)

    def vocabulary(self, context: Context, turns: Array) -> Int32[Array, " n"]:
        """The index of each turn's vocabulary. Padding gets the last."""
        if len(self.space.entries) == 1:
            return jnp.zeros_like(turns)
        return context.backend.count_up_to(self.firsts[1:-1], turns)


class _Arrivals(NamedTuple):
    """New keys, each with its turn and the number of times that it came."""

    turn: Int32[Array, " n"]
    high: Int32[Array, " n"]
    low: Int32[Array, " n"]
    count: Int32[Array, " n"]  # type: ignore[assignment]

    @property
    def keys(self) -> Keys:
        return Keys(self.low, self.high)

    def part(self, start: Count, size: int) -> "_Arrivals":
        return _Arrivals(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in self))

    def merged(self, context: Context, end: int) -> "_Arrivals":
        """The distinct keys in order, with their counts summed, and then padding."""
        words = [x.view(np.uint32) for x in self[:3]]
        columns, _, counts = context.kernels.sort_pairs(
            words, [end.bit_length(), 32, 32], self.count
        )
        turn, high, low = (x.view(np.int32) for x in columns)
        is_last = jnp.roll(run_starts(turn, high, low), -1) & (turn < end)
        length, lasts = context.backend.positions_of(is_last)
        totals = context.backend.running_sums(counts)[lasts]
        counts = jnp.diff(totals, prepend=np.zeros(1, np.int32))
        turn = jnp.where(jnp.arange(len(turn)) < length, turn[lasts], end)
        return _Arrivals(turn, high[lasts], low[lasts], jnp.where(counts < 0, MOST, counts))


def _arrivals(
    context: Context, turns: _Turns, index: Array, keys: Keys, is_new: Array, padding: int
) -> _Arrivals:
    """This device's distinct new keys, in order. It sorts only as many as it has to."""
    full, (length, positions) = len(index), context.backend.positions_of(is_new)

    def of_first(size: int) -> _Arrivals:
        own = keys[positions[:size]]
        turn = turns.of_keys(index[positions[:size]], own)
        turn = jnp.where(jnp.arange(size) < length, turn, turns.end)
        found = _Arrivals(turn, own.high, own.low, jnp.ones_like(turn)).merged(context, turns.end)
        return _Arrivals(*(pad_to(x, (full + padding,), turns.end) for x in found))

    sizes = [full // x for x in (_ROUNDS_A_BATCH, 4) if full // x >= _SMALLEST_ROUND]
    branch = (length > np.array(sizes, np.int32)).sum(dtype=np.int32)
    return jax.lax.switch(branch, [functools.partial(of_first, x) for x in (*sizes, full)])


def _is_before(a: Iterable[Array], b: Iterable[Array]) -> Array:
    """Compares tuples of a turn and a key's halves, in the order in which `merged` sorts them."""
    (x, y), *rest = ((x.view(np.uint32), y.view(np.uint32)) for x, y in zip(a, b, strict=True))
    return (x < y) | ((x == y) & _is_before(*zip(*rest, strict=True))) if rest else x < y


class _Round(NamedTuple):
    """The keys that this shard admits in one round.

    Attributes:
      first_turn: the lowest turn on any shard.
      used: how many of this device's own arrivals the round took.
      is_last: whether no device has any left.
    """

    arrivals: _Arrivals
    first_turn: Count
    used: Count
    is_last: Bool[Array, ""]


def round_size(keys: int) -> int:
    """How many new keys a device with that many keys may send in a round."""
    return min(keys, max(_SMALLEST_ROUND, keys // _ROUNDS_A_BATCH))


def round_window(size: int, shards: int) -> int:
    """How many of those it may send to one shard."""
    return min(size, 2 * size // shards + _KEYS_A_TURN)


def turns_a_round(space: KeySpace, size: int) -> int:
    """How many turns a round of that size may span."""
    return sum(entry.groups for entry in space.entries) + max(size, 4096)


def _next_round(context: Context, turns: _Turns, ahead: _Arrivals) -> _Round:
    """Sends the first of a device's arrivals to their owners. The last of `ahead` always stays."""
    stack, size = context.stack, len(ahead.turn) - 1
    own = _Arrivals(*(x[:size] for x in ahead))
    if stack.shards == 1:
        return _Round(own, ahead.turn[0], jnp.int32(size), ahead.turn[size] == turns.end)
    placement = stack.placements(turns.vocabulary(context, own.turn))
    owners = placement.shard_of(groups.group_of(placement.rows, own.keys))
    by_owner = ByOwner.of(context, jnp.where(own.turn < turns.end, owners, -1))
    window = round_window(size, stack.shards)
    positions, is_real = by_owner.window(0, window + 1)

    # The round ends at the first key that any device has no room for.
    unfit = jnp.where(is_real[:, window], positions[:, window], size).min()
    told = context.from_shards(jnp.stack([ahead.turn[0], *(x[unfit] for x in ahead[:3])])[None])
    first_turn, zero = told[:, 0].min(), jnp.int32(0)
    furthest = jnp.minimum(first_turn + turns_a_round(turns.space, size), turns.end)
    limits = jnp.concatenate([told[:, 1:], jnp.stack([furthest, zero, zero])[None]])
    is_beaten = _is_before(limits.T[:, None, :], limits.T[:, :, None]).any(axis=1)
    limit = limits[is_beaten.argmin()]
    used = _is_before(own[:3], limit).sum(dtype=np.int32)

    positions, is_sent = positions[:, :window], (is_real & (positions < used))[:, :window]
    sent = jnp.stack([jnp.where(is_sent, x[positions], turns.end) for x in own], axis=1)
    received = _Arrivals(*jnp.moveaxis(context.swap(sent), 1, 0).reshape(len(own), -1))
    is_last = limit[0] >= turns.firsts[-1]
    return _Round(received.merged(context, turns.end), first_turn, used, is_last)


def _by_vocabulary(space: KeySpace, index: Array, flags: Sequence[Array]) -> Array:
    """`[len(flags), vocabularies]`: how many of each kind of flag are set."""
    numbers = jnp.stack(flags, axis=1).astype(np.int32)
    if len(space.entries) == 1:
        return numbers.sum(axis=0, dtype=np.int32)[:, None]
    return jax.ops.segment_sum(numbers, index, len(space.entries), True).T


def _place(
    context: Context,
    turns: _Turns,
    size: int,
    arrays: KeyArrays,
    new: _Round,
    is_retry: Array | None,
) -> tuple[KeyArrays, GivenRows]:
    """Gives a round's keys their cells, and as many as need one and can have one their rows."""
    space, kernels, counters = turns.space, context.kernels, Counters.of(arrays.counters)
    turn, keys, count = new.arrivals.turn, new.arrivals.keys, new.arrivals.count
    index, stored = turns.vocabulary(context, turn), arrays.buckets
    pairs = groups.own_pairs(context, space.buckets.placements(index), stored, keys)
    pairs = jnp.where(turn[:, None] < turns.end, pairs, -1)
    if is_retry is not None:  # A key that got a cell the first time has its count there.
        count = jnp.where(is_retry & (kernels.probe(stored, pairs, keys)[1].state != 0), 0, count)
    min_count = jnp.array([entry.min_count for entry in space.entries], np.int32)[index]
    request = CellRequest(-count, min_count, counters.now[index])
    stored, placed = kernels.place(stored, pairs, keys, request)
    wants_row = -placed.state >= min_count
    is_queued = wants_row & (placed.cell >= 0)

    totals = _by_vocabulary(space, index, [is_queued, wants_row, placed.forgets])
    queued_before = kernels.running_sums(is_queued) - is_queued
    if context.stack.shards > 1:  # Each turn lies on one shard. Count those of the others too.
        offsets = jnp.where(is_queued, turn - new.first_turn, 0)
        own = jax.ops.segment_sum(is_queued.astype(np.int32), offsets, turns_a_round(space, size))
        every, totals = context.over(jax.lax.psum, (own, totals), space.axes)
        queued_before += kernels.running_sums(every - own)[offsets]
    queued, wanted, forgotten = totals
    rank = queued_before - (jnp.cumsum(queued, dtype=np.int32) - queued)[index]
    room = space.capacities - counters.size
    is_given = is_queued & (rank < room[index])
    rows = free_rows.nth_free_row(
        space, arrays.free, counters.size, index, rank, kernels.count_up_to
    )
    cell = jnp.where(is_given, placed.cell, -1)
    stored = buckets.write(stored, pairs, cell, {buckets.STATE: rows + 1})
    if space.counts_uses:
        stored = groups.Uses.of(stored, pairs, cell).start(stored, groups.as_uses(-placed.state))

    if is_retry is not None:
        wanted, forgotten = (jnp.where(is_retry, 0, x) for x in (wanted, forgotten))
    arrays = arrays._replace(buckets=stored).with_counters(
        size=counters.size + jnp.minimum(queued, room),
        wanted=saturating_add(counters.wanted, wanted),
        forgotten=saturating_add(counters.forgotten, forgotten),
    )
    return arrays, GivenRows(index, jnp.where(is_given, rows, -1), keys)


def admit(
    context: Context,
    space: KeySpace,
    state: tuple[KeyArrays, PyTree],
    indices: Sequence[int],
    keys: Sequence[Keys],
    is_new: Bool[Array, " n"],
    on_given: OnGiven,
    make_room: Callable[[KeyArrays, Array], KeyArrays] | None,
) -> tuple[KeyArrays, PyTree]:
    """Counts the new keys, and gives free rows to those that have been seen often enough.

    Args:
      state: the vocabularies, and the arrays for `on_given`.
      keys: flat arrays, each for the vocabulary with its index in `indices`.
      is_new: for all of those, whether the key lacks a row.
      make_room: if given, it frees as many rows of each vocabulary as were lacking. The keys that
        were refused then try again.
    """
    before, runs = Counters.of(state[0].counters), runs_of_one_length(keys)
    by_run = jax.lax.split(is_new, [len(run) * keys[run[0]].low.size for run in runs])
    sums = [x.reshape(len(run), -1).sum(1, np.uint32) for x, run in zip(by_run, runs, strict=True)]
    new = jax.ops.segment_sum(jnp.concatenate(sums), np.array(indices), len(space.entries))
    new = context.over(jax.lax.psum, new, space.axes)
    turns = _Turns.of(space, before, new, len(is_new) * context.stack.shards)
    index = for_each_key(jnp.array(indices, np.int32), keys)
    size = round_size(len(index))
    arrivals = _arrivals(context, turns, index, Keys.concatenate(keys), is_new, size + 1)

    def receive(state: tuple[KeyArrays, PyTree], records: Array) -> tuple[KeyArrays, PyTree]:
        index, rows, low, high = records.T
        given = GivenRows(jnp.maximum(index, 0), rows, Keys(low, high))
        row_keys = groups.write_row_keys(context, space, state[0].row_keys, *given)
        return state[0]._replace(row_keys=row_keys), on_given(state[1], given)

    def all_rounds(state: PyTree, is_due: Array, is_retry: Array | None) -> PyTree:
        def one_round(progress: tuple[Array, Count, PyTree]) -> tuple[Array, Count, PyTree]:
            _, cursor, (arrays, others) = progress
            own = _next_round(context, turns, arrivals.part(cursor, size + 1))
            arrays, (index, rows, keys) = _place(context, turns, size, arrays, own, is_retry)
            owners = jnp.where(rows < 0, -1, space.row_keys.placements(index).shard_of(rows))
            records = jnp.stack([index, rows, keys.low, keys.high], axis=1)
            state = deliver(context, owners, records, size, receive, (arrays, others))
            return ~own.is_last, cursor + own.used, state

        return jax.lax.while_loop(lambda x: x[0], one_round, (is_due, jnp.int32(0), state))[2]

    def lacking(arrays: KeyArrays) -> Array:
        """How many keys of this call want a row, and have none."""
        now = Counters.of(arrays.counters)
        return now.wanted - (now.size - before.size) - now.evicted

    # While it runs, these two count only this call's keys.
    zeros = jnp.zeros_like(before.size)
    state = state[0].with_counters(wanted=zeros, evicted=zeros), state[1]
    if make_room is None:
        state = all_rounds(state, (new > 0).any(), None)
    else:

        def one_try(i: Count, state: PyTree) -> PyTree:
            is_due = jnp.where(
                i == 0, (new > 0).any(), (Counters.of(state[0].counters).evicted > 0).any()
            )
            arrays, others = all_rounds(state, is_due, i > 0)
            room = space.capacities - Counters.of(arrays.counters).size
            return make_room(arrays, jnp.where(i == 0, lacking(arrays) - room, 0)), others

        state = jax.lax.fori_loop(jnp.int32(0), jnp.int32(2), one_try, state)
    after = Counters.of(state[0].counters)
    arrays = state[0].with_counters(
        wanted=saturating_add(before.wanted, after.wanted),
        evicted=saturating_add(before.evicted, after.evicted),
        refused=saturating_add(before.refused, jnp.maximum(lacking(state[0]), 0)),
    )
    return arrays, state[1]
