"""What a vocabulary does to its buckets, as primitives. `gaps` describes `counters`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import first_true, pad_to, round_up
from sparse_nnx._types import PADDING, Aval, PyTree, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.buckets import PLACES
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.storage.stack import Stack
from sparse_nnx.vocabulary import gaps, placing
from sparse_nnx.vocabulary.placing import CHUNK, Admission, Arrivals, Counters

_EVERYWHERE = PartitionSpec()


def _on_devices(
    context: Context,
    function: Callable[..., PyTree],
    stored: Stored,
    *rest: PyTree,
    results: int = 0,
) -> PyTree:
    """Calls a function of one shard, which returns that and `results` more, or else one array."""
    spec = context.stored_spec
    out_specs = (spec, *[_EVERYWHERE] * results) if results else _EVERYWHERE
    in_specs = (spec, *[_EVERYWHERE] * len(rest))
    return context.per_device(function, in_specs, out_specs)(stored, *rest)


def _by_field(stored: Stored) -> Int32[Array, "buckets 4 16"]:
    return stored.reshape(-1, 4, PLACES)


def _ids_type(stored: Aval, keys: Keys) -> Aval:
    varying, mesh = _meshes.varying(keys), _meshes.mesh_of((stored, keys))
    return array_type(keys.shape, mesh, _meshes.spec_of(keys.low), varying, jnp.int32)


def _lower_find(context: Context, stored: Stored, keys: Keys) -> Array:
    def on_device(stored: Stored, keys: Keys) -> Array:
        _, ids = placing.find(context, stored, direct.from_everyone(context, keys))
        return direct.own_part(context, ids, len(keys))

    return _on_devices(context, on_device, stored, keys.reshape(-1)).reshape(keys.shape)


def _in_chunks(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: pad_to(x, (round_up(count, CHUNK),)), tree)


def _masked(keys: Keys, keep: Array) -> Keys:
    return jax.tree.map(lambda x: jnp.where(keep, x, PADDING), keys)


def _sorted(keys: Keys, *payloads: Array) -> tuple[Keys, list[Array]]:
    """In order of key, with padding last. Equal keys keep their order."""
    halves = [keys.high.view(np.uint32), keys.low.view(np.uint32)]
    high, low, *moved = jax.lax.sort([*halves, *payloads], num_keys=2, is_stable=bool(payloads))
    return Keys(low.view(np.int32), high.view(np.int32)), moved


def _is_last(*sorted_by: Array) -> Bool[Array, " n"]:
    return jnp.roll(run_starts(*sorted_by), -1)


def _counted(keys: Keys, totals: Int32[Array, " n"], size: int) -> tuple[Keys, Array]:
    """The new keys, of which there are at most `size`, sorted. The last of each has its count.

    `totals` is the running count of new keys.
    """
    if size < len(totals):
        positions = first_true(totals, 0, size)
        keys = _masked(keys[jnp.minimum(positions, len(totals) - 1)], positions < len(totals))
    else:
        keys = _masked(keys, jnp.diff(totals, prepend=0) > 0)
    keys, position = _sorted(keys)[0], jnp.arange(size, dtype=jnp.int32)
    starts = jax.lax.cummax(jnp.where(run_starts(keys.low, keys.high), position, 0))
    counts = jnp.where(_is_last(keys.low, keys.high) & ~keys.is_padding, position + 1 - starts, 0)
    return _in_chunks((keys, counts), len(totals))


def _lower_admit(
    context: Context, stored: Stored, counters: Array, keys: Keys, capacity: int, min_count: int
) -> tuple[Array, ...]:
    def on_device(stored: Stored, numbers: Array, own: Keys) -> tuple[Array, ...]:
        keys, counters = direct.from_everyone(context, own), gaps.counters_in(numbers)
        counters = counters._replace(now=counters.now + 1)
        stored, known = placing.find(context, stored, keys, counters.now)
        totals = jnp.cumsum((known < 0) & ~keys.is_padding, dtype=jnp.int32)
        # Few keys are new as a rule, so only those are sorted. Any of these sizes gives one order.
        sizes = [len(keys) // share for share in (64, 8) if len(keys) >= share * CHUNK]
        branches = [functools.partial(_counted, size=size) for size in (*sizes, len(keys))]
        branch = (totals[-1] > np.array(sizes, np.int32)).sum()
        new, counts = jax.lax.switch(branch, branches, keys, totals)
        arrivals = Arrivals(new, -counts, jnp.full_like(counts, counters.now))
        admission = Admission(
            capacity, min_count, gaps.free_rows(numbers, len(keys)), counters.size
        )
        stored, counters = placing.place(context, stored, counters, arrivals, totals[-1], admission)
        _, ids = placing.find(context, stored, keys)
        results = direct.own_part(context, (ids, jnp.where(known < 0, ids, PADDING)), len(own))
        return stored, gaps.with_counters(numbers, counters), *results

    stored, counters, *ids = _on_devices(
        context, on_device, stored, counters, keys.reshape(-1), results=3
    )
    return stored, counters, *(x.reshape(keys.shape) for x in ids)


def _lower_assign(
    context: Context, stored: Stored, counters: Array, keys: Keys, ids: Array, capacity: int
) -> tuple[Stored, Array]:
    def on_device(stored: Stored, numbers: Array, keys: Keys, ids: Array) -> tuple[Stored, Array]:
        (keys, ids), counters = (
            direct.from_everyone(context, (keys, ids)),
            gaps.counters_in(numbers),
        )
        ids = jnp.where((ids >= 0) & (ids < capacity), ids, capacity)
        # No bucket knows of a row but that of its owner, so all are searched.
        is_given = jnp.zeros(capacity, bool).at[ids].set(True, mode="drop")
        states = _by_field(stored)[:, 2]
        loses = (states > 0) & is_given[jnp.maximum(states, 1) - 1]
        stored = _by_field(stored).at[:, 2].set(jnp.where(loses, 0, states)).reshape(stored.shape)
        lost = context.over(jax.lax.psum, loses.sum(dtype=jnp.int32), context.stack.axes)
        # Of pairs that share a row or a key, the last wins.
        order = jnp.argsort(ids, stable=True)
        wins = jnp.zeros(len(ids), bool).at[order].set(_is_last(ids[order])) & (ids < capacity)
        keys, (ids,) = _sorted(_masked(keys, wins), ids)
        state = jnp.where(_is_last(keys.low, keys.high) & ~keys.is_padding, ids + 1, 0)
        arrivals = _in_chunks(Arrivals(keys, state, jnp.full_like(ids, counters.now)), len(ids))
        counters = counters._replace(size=counters.size - lost)
        stored, counters = placing.place(context, stored, counters, arrivals, len(ids))
        return stored, gaps.with_counters(numbers, counters)

    return _on_devices(
        context, on_device, stored, counters, keys.reshape(-1), ids.ravel(), results=1
    )


def _lower_owned(context: Context, stored: Stored, counters: Array, capacity: int) -> Array:
    def on_device(stored: Stored, numbers: Array) -> Array:
        def search() -> Array:
            states = _by_field(stored)[:, 2]
            found = jnp.zeros(capacity, jnp.int8).at[jnp.where(states > 0, states - 1, capacity)]
            return context.over(jax.lax.psum, found.set(1, mode="drop"), context.stack.axes) > 0

        counters = gaps.counters_in(numbers)  # Only `assign` can leave gaps.
        return jax.lax.cond(
            counters.size == counters.next_row, lambda: jnp.arange(capacity) < counters.size, search
        )

    return _on_devices(context, on_device, stored, counters)


def _lower_rehash(
    context: Context, stored: Stored, old: Stored, counters: Array, source: Stack
) -> tuple[Stored, Array]:
    def on_device(stored: Stored, old: Stored, numbers: Array) -> tuple[Stored, Array]:
        table, step = source.tables[0], CHUNK // PLACES

        def move(i: Array, state: tuple[Stored, Counters]) -> tuple[Stored, Counters]:
            ids = i * step + jnp.arange(step, dtype=jnp.int32)
            buckets = _by_field(direct.read(context, table, source.storage, old, ids))
            low, high, states, times = (buckets[:, field].ravel() for field in range(4))
            return placing.place(context, *state, Arrivals(Keys(low, high), states, times), CHUNK)

        start = stored, gaps.counters_in(numbers)._replace(size=jnp.int32(0))
        stored, after = jax.lax.fori_loop(
            jnp.int32(0), jnp.int32(-(-table.rows // step)), move, start
        )
        return stored, gaps.with_counters(numbers, after)

    spec = context.stored_spec
    move_all = context.per_device(on_device, (spec, spec, _EVERYWHERE), (spec, _EVERYWHERE))
    return move_all(stored, old, counters)


def _admit_types(_: Stack, stored: Aval, counters: Aval, keys: Keys, **__: object) -> list[Aval]:
    return [stored, counters, _ids_type(stored, keys), _ids_type(stored, keys)]


def _owned_types(stack: Stack, stored: Aval, counters: Aval, capacity: int) -> list[Aval]:
    shape = (*stack.storage.batch_shape(stored), capacity)
    return [array_type(shape, _meshes.mesh_of(stored), (), (), bool)]


find = Operation("find", lambda _, stored, keys: [_ids_type(stored, keys)], _lower_find)
"""`find(stack, stored, keys)`: a list of one, the keys' rows."""

admit = Operation("admit", _admit_types, _lower_admit)
"""`admit(stack, stored, counters, keys, capacity=..., min_count=...)`: the new buckets and
counters, the rows, and the fresh rows."""

assign = Operation(
    "assign", lambda _, stored, counters, *__, **___: [stored, counters], _lower_assign
)
"""`assign(stack, stored, counters, keys, ids, capacity=...)`: the new buckets and counters."""

owned = Operation("owned", _owned_types, _lower_owned)
"""`owned(stack, stored, counters, capacity=...)`: a list of one, whether each row has a key."""

rehash = Operation(
    "rehash", lambda _, stored, old, counters, source: [stored, counters], _lower_rehash
)
"""`rehash(stack, empty, old, counters, source=...)`: the keys of another stack in these buckets."""
