"""Finds keys in their buckets, and gives them places there. Everything here runs on one device.

Every device has all the keys and makes the same decisions, and each writes the buckets that it
holds. So no row depends on the mesh. Checkpoints depend on the hash and on `ROWS_A_BUCKET`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import Count, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.counting import saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.buckets import PLACES, Places

ROWS_A_BUCKET = 11
"""Of 16 places. The others keep keys from being turned away, and count those not yet admitted."""

CHUNK = 256
"""How many keys are placed together."""

_MOST = np.uint32(2**32 - 1)


class Counters(NamedTuple):
    """A vocabulary's scalars.

    Attributes:
      next_row: no row from this one on has had an owner.
      now: the number of calls of `admit`. It may wrap, since only differences count.
    """

    size: Count
    evicted: Count
    refused: Count
    next_row: Count
    now: Count


class Arrivals(NamedTuple):
    """Distinct keys that want places, each with the state and the time that it is to have."""

    keys: Keys
    state: Int32[Array, " n"]
    time: Int32[Array, " n"]


class Admission(NamedTuple):
    """The terms on which keys that are counted get rows.

    Attributes:
      free_rows: those to give out, the first when the vocabulary has `first_size` keys.
    """

    capacity: int
    min_count: int
    free_rows: Int32[Array, " n"]
    first_size: Count


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _buckets_of(context: Context, keys: Keys) -> Int32[Array, "n 2"]:
    """Two different buckets for each key, and -1 for padding."""
    low, high = keys.low.view(np.uint32), keys.high.view(np.uint32)
    count = context.stack.tables[0].rows
    first = _mix(low ^ _mix(high + np.uint32(0x9E3779B9))) % count
    second = first + 1 + _mix(high ^ _mix(low + np.uint32(0x7F4A7C15))) % (count - 1)
    both = jnp.stack([first, jnp.where(second < count, second, second - count)], axis=1)
    return jnp.where(keys.is_padding[:, None], -1, both.astype(jnp.int32))


def find(
    context: Context, stored: Stored, keys: Keys, now: Count | None = None
) -> tuple[Stored, Array]:
    """The buckets, in which the keys were seen `now` if that is given, and each key's row or -1."""
    stack = context.stack
    rows = direct.own_rows(context, stack.tables[0], _buckets_of(context, keys))
    stored, states = context.kernels.probe(stored, stack.storage, rows, keys, now)
    return stored, jnp.maximum(context.over(jax.lax.psum, states, stack.axes), 0) - 1


def _count(mask: Array) -> Count:
    return mask.sum(dtype=jnp.int32)


def _state_at(places: Places, chosen: Bool[Array, "n 32"]) -> Int32[Array, " n"]:
    return jnp.where(chosen, places.state, 0).sum(axis=1, dtype=jnp.int32)


def _best(scores: Array) -> tuple[Bool[Array, "n 32"], Bool[Array, " n"]]:
    """Marks the first place with the greatest score, and tells whether that is above zero."""
    return jnp.arange(2 * PLACES)[None] == scores.argmax(axis=1)[:, None], scores.max(axis=1) > 0


def _free_place(
    places: Places, is_own: Array, age: Array, needs_row: Bool[Array, " n"]
) -> tuple[Bool[Array, "n 32"], Bool[Array, " n"]]:
    """The best place that takes nobody's row: the key's own, an empty one, or the oldest count.

    It is in the emptier bucket. A key that is only counted never displaces one of this batch.
    """
    held, used = (
        x.reshape(-1, 2, PLACES).sum(axis=2) for x in (places.state > 0, places.state != 0)
    )
    load = jnp.where(needs_row[:, None], held, used * (PLACES + 1) + held)
    in_emptier = (load[:, 1:] < load[:, :1]) == (jnp.arange(2 * PLACES)[None] >= PLACES)
    scores = jnp.where(places.state < 0, jnp.minimum(age, _MOST - 3) + needs_row[:, None], 0)
    scores = jnp.where(in_emptier, jnp.where(places.state == 0, _MOST - 1, scores), 0)
    stays = is_own & (in_emptier | (places.state > 0) | ~needs_row[:, None])
    return _best(jnp.where(stays, _MOST, scores))


def _goes_first(buckets: Int32[Array, "n 2"], wants: Bool[Array, " n"]) -> Bool[Array, " n"]:
    """Whether a key wants to write its buckets, and no earlier key wants either of them."""
    one, two = buckets[:, :1], buckets[:, 1:]
    shares = (one == one.T) | (one == two.T) | (two == one.T) | (two == two.T)
    return wants & ~(shares & jnp.tri(len(wants), k=-1, dtype=bool) & wants[None]).any(axis=1)


def _round(
    context: Context,
    stored: Stored,
    counters: Counters,
    arrivals: Arrivals,
    waiting: Bool[Array, " n"],
    admission: Admission | None,
) -> tuple[Stored, Counters, Bool[Array, " n"]]:
    """Places those of the waiting keys that share no bucket, and tells which still wait."""
    keys, state, time = arrivals
    where = context, context.stack.tables[0], context.stack.storage, stored
    buckets = _buckets_of(context, keys)
    places = Places.of(
        context.kernels.finished(buckets, lambda: direct.read(*where, buckets.ravel()))
    )
    is_own, age = places.holding(keys), (counters.now - places.time).view(np.uint32)
    before = _state_at(places, is_own)
    needs_row, evicts = state > 0, jnp.zeros_like(waiting)
    if admission is not None:
        state = -saturating_add(-state, -before)
        needs_row = -state >= admission.min_count
    target, is_able = _free_place(places, is_own, age, needs_row)
    if admission is not None:
        victim, has_victim = _best(jnp.where(places.state > 0, age, 0))
        evicts = needs_row & (~is_able | (counters.size >= admission.capacity))
        target = jnp.where(evicts[:, None], victim, target)
        is_able = jnp.where(evicts, has_victim, is_able)
    goes = _goes_first(buckets, waiting & is_able)
    is_added = goes & needs_row & ~evicts & (before <= 0)
    if admission is not None:
        number = jnp.cumsum(is_added, dtype=jnp.int32)
        goes &= ~is_added | (number <= admission.capacity - counters.size)  # The rest must evict.
        is_added &= goes
        row = admission.free_rows[counters.size - admission.first_size + number - 1]
        state = jnp.where(needs_row, row + 1, state)
        state = jnp.where(evicts, _state_at(places, target), state)
    places = places._replace(state=jnp.where(is_own, 0, places.state))
    pairs = zip((keys.low, keys.high, state, time), places, strict=True)
    places = Places(*(jnp.where(target, new[:, None], old) for new, old in pairs))
    stored = direct.write(*where, jnp.where(goes[:, None], buckets, -1).ravel(), places.buckets())
    counters = counters._replace(
        size=counters.size + _count(is_added),
        evicted=saturating_add(counters.evicted, _count(goes & evicts)),
        refused=saturating_add(counters.refused, _count(waiting & needs_row & ~is_able)),
        next_row=jnp.maximum(counters.next_row, jnp.where(goes, state, 0).max()),
    )
    return stored, counters, waiting & is_able & ~goes


def place(
    context: Context,
    stored: Stored,
    counters: Counters,
    arrivals: Arrivals,
    count: Count | int,
    admission: Admission | None = None,
) -> tuple[Stored, Counters]:
    """Places the first `count` arrivals, but for those whose state is 0.

    Their number is a multiple of `CHUNK`. With an `admission` their states are counts, which add to
    those so far, and a key that reaches the least count gets a row.
    """

    def place_chunk(i: Count, state: tuple[Stored, Counters]) -> tuple[Stored, Counters]:
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, i * CHUNK, CHUNK), arrivals)
        return jax.lax.while_loop(
            lambda x: x[2].any(),
            lambda x: _round(context, x[0], x[1], chunk, x[2], admission),
            (*state, chunk.state != 0),
        )[:2]

    chunks = jnp.int32(-(-count // CHUNK))
    return jax.lax.fori_loop(jnp.int32(0), chunks, place_chunk, (stored, counters))
