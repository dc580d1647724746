"""The JAX primitives that find, admit, assign and insert keys.

The `stack` argument of each is the stack of hash buckets, `KeySpace.buckets`.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Bool

from sparse_nnx import _meshes
from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import PADDING, Aval, PyTree, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.messages import send_together
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.storage.stack import Stack
from sparse_nnx.vocabulary import free_rows, placing
from sparse_nnx.vocabulary.finding import find_states
from sparse_nnx.vocabulary.placing import Arrivals, GivenRows
from sparse_nnx.vocabulary.space import Counters, KeyArrays, KeySpace

_EVERYWHERE = PartitionSpec()


class RowReset(Protocol):
    """Resets the rows that `admit` gives out, in the same primitive. It must be hashable."""

    def __call__(
        self,
        context: Context,
        space: KeySpace,
        stored: PyTree,
        scalars: PyTree,
        keys: KeyArrays,
        given: GivenRows,
    ) -> PyTree:
        """The new shards of the `stored` arrays, once `keys` has the new keys.

        `scalars` are the same on every device.
        """


def _split_evenly(context: Context, keys: Keys) -> Keys:
    flat = keys.reshape(-1)
    if not context.splits_batch:
        return flat
    return jax.tree.map(lambda x: pad_to(x, (round_up(len(x), context.devices),), PADDING), flat)


def _shaped_as(keys: Keys, results: Array) -> Array:
    """Undoes `_split_evenly`."""
    return results[: keys.low.size].reshape(keys.shape)


def _ids_type(stored: Aval, keys: Keys, dtype: DTypeLike = jnp.int32) -> Aval:
    varying, mesh = _meshes.varying(keys), _meshes.mesh_of((stored, keys))
    return array_type(keys.shape, mesh, _meshes.spec_of(keys.low), varying, dtype)


def _lower_find(
    context: Context, buckets: Stored, keys: Sequence[Keys], indices: Sequence[int]
) -> list[Array]:
    def on_device(buckets: Stored, keys: Sequence[Keys]) -> Sequence[Array]:
        rows = jnp.maximum(find_states(context, buckets, indices, keys)[1], 0) - 1
        return jax.lax.split(rows, [x.low.size for x in keys])

    find = context.per_device(
        on_device, (context.stored_spec, context.batch_spec), context.batch_spec
    )
    found = find(buckets, [_split_evenly(context, x) for x in keys])
    return [*map(_shaped_as, keys, found)]


def _masked(keys: Keys, keep: Array) -> Keys:
    return jax.tree.map(lambda x: jnp.where(keep, x, PADDING), keys)


def _is_last(*sorted_by: Array) -> Bool[Array, " n"]:
    return jnp.roll(run_starts(*sorted_by), -1)


def _sorted(
    context: Context, keys: Keys, first: Array, first_bits: int, payload: PyTree = ()
) -> tuple[Array, Keys, PyTree]:
    """Sorts `first`, `keys` and `payload` together, by `first` and then by key."""
    columns = [x.view(np.uint32) for x in (first, keys.high, keys.low)]
    (first, high, low), _, payload = context.kernels.sort_pairs(
        columns, [first_bits, 32, 32], payload
    )
    return first.view(np.int32), Keys(low.view(np.int32), high.view(np.int32)), payload


def _new_keys(
    context: Context,
    vocabularies: int,
    size: int,
    index: Array,
    keys: Keys,
    is_new: Array,
    totals: Array,
    now: Array,
) -> Arrivals:
    """The distinct new keys of all devices, each with minus the number of times that it came.

    Args:
      size: no device has more new keys.
      is_new, totals: which of this device's `keys` are new, and the running count of those.
    """
    full, kernels = len(totals), context.kernels
    targets = jnp.where(is_new, totals - 1, full)
    order = kernels.move(jnp.arange(full, dtype=jnp.int32), targets)[:size]
    own = (
        jnp.where(jnp.arange(size) < totals[-1], index[order], vocabularies),
        keys.low[order],
        keys.high[order],
    )
    index, low, high = context.from_shards(jnp.stack(own, axis=1)).T
    index, keys, _ = _sorted(context, Keys(low, high), index, vocabularies.bit_length())
    position = jnp.arange(len(index), dtype=jnp.int32)
    is_last = _is_last(index, keys.low, keys.high) & (index < vocabularies)
    count, (index, keys, ends) = placing.at_front(kernels, is_last, (index, keys, position))
    arrays = (
        index,
        keys,
        jnp.where(position > 0, ends[position - 1], -1) - ends,
        now.at[index].get(mode="clip"),
    )
    return Arrivals(
        count, *jax.tree.map(lambda x: pad_to(x, (full * context.stack.shards,)), arrays)
    )


def _lower_admit(
    context: Context,
    arrays: KeyArrays,
    stored: PyTree,
    scalars: PyTree,
    keys: Sequence[Keys],
    space: KeySpace,
    indices: Sequence[int],
    reset: RowReset | None,
) -> tuple[KeyArrays, PyTree, list[Array]]:
    def on_device(
        arrays: KeyArrays, stored: PyTree, scalars: PyTree, keys: Sequence[Keys]
    ) -> tuple[KeyArrays, PyTree, list[Array]]:
        # The copies of a shard must see the same keys, to stay equal.
        keys = [x.reshape(-1) for x in send_together(context.from_copies, [x[None] for x in keys])]
        counters = Counters.of(arrays.counters)
        counters = counters._replace(now=counters.now + np.isin(range(len(space.entries)), indices))
        buckets, states = find_states(context, arrays.buckets, indices, keys, counters.now)
        index = jnp.concatenate(
            [jnp.full(x.shape, i, jnp.int32) for i, x in zip(indices, keys, strict=True)]
        )
        joined = Keys.concatenate(keys)
        is_new = (states <= 0) & ~joined.is_padding
        totals = jnp.cumsum(is_new, dtype=jnp.int32)
        sizes = placing.tiers(len(totals))[::-1]
        most = context.over(jax.lax.pmax, totals[-1], space.axes)
        branches = [
            functools.partial(_new_keys, context, len(space.entries), size) for size in sizes
        ]
        branch = (most > np.array(sizes[:-1], np.int32)).sum(dtype=jnp.int32)
        arrivals = jax.lax.switch(branch, branches, index, joined, is_new, totals, counters.now)
        arrays = arrays._replace(buckets=buckets, counters=counters.packed())
        arrays, given = placing.place(context, space, arrays, arrivals, admits=True)
        if reset is not None:
            stored = reset(context, space, stored, scalars, arrays, given)
        known = jax.lax.split(states > 0, [x.low.size for x in keys])
        return (
            arrays,
            stored,
            [x.reshape(context.copies, -1)[context.index(context.replicas)] for x in known],
        )

    specs = KeyArrays.specs(space), context.stored_spec
    admit = context.per_device(
        on_device, (*specs, _EVERYWHERE, context.batch_spec), (*specs, context.batch_spec)
    )
    arrays, stored, known = admit(
        arrays, stored, scalars, [_split_evenly(context, x) for x in keys]
    )
    return arrays, stored, [*map(_shaped_as, keys, known)]


def _lower_assign(
    context: Context, arrays: KeyArrays, keys: Keys, ids: Array, space: KeySpace, index: int
) -> tuple[KeyArrays, Array]:
    table, storage = space.row_keys.tables[index], space.row_keys.storage

    def on_device(arrays: KeyArrays, own_keys: Keys, own_ids: Array) -> tuple[KeyArrays, Array]:
        keys, ids = direct.from_everyone(context, (own_keys, own_ids))
        # Of pairs that share a row or a key, the last wins.
        ids = jnp.where((ids >= 0) & (ids < table.rows), ids, table.rows).astype(jnp.uint32)
        (in_order,), order, _ = context.kernels.sort_pairs([ids], [table.rows.bit_length()], ())
        wins = (context.kernels.move(_is_last(in_order).astype(jnp.int32), order) > 0) & (
            ids < table.rows
        )
        ids, indices = (
            jnp.where(wins, ids.astype(jnp.int32), -1),
            jnp.full(len(ids), index, jnp.int32),
        )
        _, keys, targets = _sorted(context, _masked(keys, wins), indices * 0, 1, ids)
        keys = _masked(keys, _is_last(keys.low, keys.high))

        counters, reader = Counters.of(arrays.counters), context.for_stack(space.row_keys)
        words = free_rows.current_words(space, arrays.free, counters.size, index)
        owners = context.kernels.finished(
            ids, lambda: ~direct.read(reader, table, storage, arrays.row_keys, ids)
        )
        arrays, emptied = placing.remove(context, space, arrays, index, Keys(*owners.T))
        arrays, left = placing.remove(context, space, arrays, index, keys)
        count, (keys, states) = placing.at_front(
            context.kernels, ~keys.is_padding, (keys, targets + 1)
        )
        arrivals = Arrivals(count, indices, keys, states, jnp.full_like(ids, counters.now[index]))
        arrays, given = placing.place(context, space, arrays, arrivals, admits=False)
        words = functools.reduce(free_rows.flipped, (emptied, left, given.rows), words)
        rows = jnp.stack([ids, left], axis=1)
        is_free = words[rows // 32] >> (rows % 32).astype(jnp.uint32) & 1 > 0
        freed = direct.own_part(context, jnp.where(is_free, rows, -1), len(own_ids))
        return arrays._replace(free=free_rows.with_words(space, arrays.free, index, words)), freed

    specs = KeyArrays.specs(space)
    assign = context.per_device(on_device, (specs, _EVERYWHERE, _EVERYWHERE), (specs, _EVERYWHERE))
    arrays, freed = assign(arrays, keys.reshape(-1), ids.ravel())
    return arrays, freed.reshape(*ids.shape, 2)


def _lower_insert(
    context: Context, arrays: KeyArrays, arrivals: Arrivals, space: KeySpace
) -> KeyArrays:
    def on_device(arrays: KeyArrays, arrivals: Arrivals) -> KeyArrays:
        return placing.place(context, space, arrays, arrivals, admits=False)[0]

    specs = KeyArrays.specs(space)
    return context.per_device(on_device, (specs, _EVERYWHERE), specs)(arrays, arrivals)


def _admit_types(
    _: Stack, arrays: KeyArrays, stored: PyTree, scalars: PyTree, keys: Sequence[Keys], **__: object
) -> list[Aval]:
    return [*jax.tree.leaves((arrays, stored)), *(_ids_type(arrays.buckets, x, bool) for x in keys)]


def _assign_types(_: Stack, arrays: KeyArrays, keys: Keys, ids: Aval, **__: object) -> list[Aval]:
    mesh = _meshes.mesh_of((arrays, keys))
    return [*arrays, array_type((*ids.shape, 2), mesh, (), _meshes.varying(keys), jnp.int32)]


find = Operation(
    "find", lambda _, buckets, keys, indices: [_ids_type(buckets, x) for x in keys], _lower_find
)
"""`find(stack, buckets, keys, indices=...)`: the rows of each array of keys, which must not be
empty, in the vocabulary with its index."""

admit = Operation("admit", _admit_types, _lower_admit)
"""`admit(stack, arrays, stored, scalars, keys, space=..., indices=..., reset=...)`: the new
`KeyArrays`, the leaves of `stored` as the `RowReset` left them, and whether each key had a row."""

assign = Operation("assign", _assign_types, _lower_assign)
"""`assign(stack, arrays, keys, ids, space=..., index=...)`: the new `KeyArrays`, and then the rows
that were left without a key, padded with -1."""

insert = Operation("insert", lambda _, arrays, *__, **___: list(arrays), _lower_insert)
"""`insert(stack, arrays, arrivals, space=...)`: the `KeyArrays` with cells for keys that they do
not have yet. It leaves `free` to the caller."""
