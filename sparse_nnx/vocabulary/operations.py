"""The JAX primitives that find, admit, evict, assign and insert keys.

The `stack` argument of each is the stack of hash buckets, `KeySpace.buckets`.
"""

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
from sparse_nnx._types import PADDING, Aval, PyTree, Stored, Token
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.messages import send_together
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.backend import token_from_elements
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.ops.ordering import always_true
from sparse_nnx.storage.stack import Stack
from sparse_nnx.vocabulary import admission, assigning, eviction
from sparse_nnx.vocabulary.admission import GivenRows
from sparse_nnx.vocabulary.assigning import NewCells
from sparse_nnx.vocabulary.finding import find_states
from sparse_nnx.vocabulary.space import Counters, KeyArrays, KeySpace

_EVERYWHERE = PartitionSpec()


class RowReset(Protocol):
    """Resets the rows that `admit` gives out, in the same primitive. It must be hashable."""

    def __call__(
        self,
        context: Context,
        space: KeySpace,
        scalars: PyTree,
        now: Array,
        stored: PyTree,
        given: GivenRows,
    ) -> PyTree:
        """The new shards of the `stored` arrays.

        `scalars`, and each vocabulary's time `now`, are the same on every device.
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
        arrays = arrays._replace(buckets=buckets, counters=counters.packed())
        is_new = (states <= 0) & ~Keys.concatenate(keys).is_padding

        def on_given(stored: PyTree, given: GivenRows) -> PyTree:
            if reset is None:
                return stored
            return reset(context, space, scalars, counters.now, stored, given)

        def make_room(arrays: KeyArrays, counts: Array) -> KeyArrays:
            return eviction.evict(context, space, (arrays, ()), counts)[0]

        arrays, stored = admission.admit(
            context,
            space,
            (arrays, stored),
            indices,
            keys,
            is_new,
            on_given,
            make_room if reset is None else None,
        )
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


def _lower_evict(
    context: Context,
    arrays: KeyArrays,
    last_changes: Sequence[Stored],
    step: Array,
    may_evict: Bool[Array, " vocabularies"],
    token: Token,
    earlier: Sequence[Stored],
    space: KeySpace,
    tracked: Sequence[Stack],
) -> tuple[KeyArrays, Sequence[Stored]]:
    names = [entry.name for entry in space.entries]

    def on_device(
        arrays: KeyArrays, last_changes: PyTree, earlier: PyTree, step: Array, counts: Array
    ) -> PyTree:
        def on_freed(last_changes: Sequence[Stored], index: Array, ids: Array) -> list[Stored]:
            noted = []
            for stack, x in zip(tracked, last_changes, strict=True):
                positions = {table.name: i for i, table in enumerate(stack.tables)}
                position = jnp.array([positions.get(name, -1) for name in names], np.int32)[index]
                rows = stack.placements(position).rows_in(context.index(stack.axes), ids)
                rows = jnp.where((rows < 0) | (position < 0), len(x), rows)
                noted.append(x.at[rows].set(step, mode="drop"))
            return noted

        counts = jnp.where(always_true(token_from_elements(earlier)), counts, 0)
        return eviction.evict(context, space, (arrays, list(last_changes)), counts, on_freed)

    counts = eviction.rows_to_free(space, Counters.of(arrays.counters))
    counts = jnp.where(may_evict & always_true(token), counts, 0)
    specs = KeyArrays.specs(space), context.stored_spec
    evict = context.per_device(on_device, (*specs, specs[1], _EVERYWHERE, _EVERYWHERE), specs)
    return evict(arrays, last_changes, earlier, step, counts)


def _lower_assign(
    context: Context,
    arrays: KeyArrays,
    keys: Keys,
    ids: Array,
    index: Array,
    space: KeySpace,
    window: int,
) -> tuple[KeyArrays, Array]:
    def on_device(
        arrays: KeyArrays, own_keys: Keys, own_ids: Array, index: Array
    ) -> tuple[KeyArrays, Array]:
        keys, ids = direct.from_everyone(context, (own_keys, own_ids))
        arrays, freed = assigning.assign(context, space, arrays, index, window, keys, ids)
        return arrays, direct.own_part(context, freed, len(own_ids))

    specs = KeyArrays.specs(space)
    assign = context.per_device(on_device, (specs, *[_EVERYWHERE] * 3), (specs, _EVERYWHERE))
    arrays, freed = assign(arrays, keys.reshape(-1), ids.ravel(), index)
    return arrays, freed.reshape(*ids.shape, 2)


def _lower_insert(
    context: Context, arrays: KeyArrays, index: Array, new: NewCells, space: KeySpace
) -> KeyArrays:
    def on_device(arrays: KeyArrays, index: Array, new: NewCells) -> KeyArrays:
        return assigning.insert(context, space, arrays, index, new)[0]

    specs = KeyArrays.specs(space)
    return context.per_device(on_device, (specs, _EVERYWHERE, _EVERYWHERE), specs)(
        arrays, index, new
    )


def _admit_types(
    _: Stack, arrays: KeyArrays, stored: PyTree, scalars: PyTree, keys: Sequence[Keys], **__: object
) -> list[Aval]:
    return [*jax.tree.leaves((arrays, stored)), *(_ids_type(arrays.buckets, x, bool) for x in keys)]


def _assign_types(
    _: Stack, arrays: KeyArrays, keys: Keys, ids: Aval, *__: object, **___: object
) -> list[Aval]:
    mesh = _meshes.mesh_of((arrays, keys))
    return [*arrays, array_type((*ids.shape, 2), mesh, (), _meshes.varying(keys), jnp.int32)]


find = Operation(
    "find", lambda _, buckets, keys, indices: [_ids_type(buckets, x) for x in keys], _lower_find
)
"""`find(stack, buckets, keys, indices=...)`: the rows of each array of keys, which must not be
empty, in the vocabulary with its index."""

admit = Operation("admit", _admit_types, _lower_admit)
"""`admit(stack, arrays, stored, scalars, keys, space=..., indices=..., reset=...)`: the new
`KeyArrays`, the leaves of `stored` as the `RowReset` left them, and whether each key had a row.

With a `reset`, it takes only free rows, and `evict` makes room later. Without, it evicts itself."""

evict = Operation("evict", lambda _, arrays, changes, *__, **___: [*arrays, *changes], _lower_evict)
"""`evict(stack, arrays, last_changes, step, may_evict, token, earlier, space=..., tracked=...)`:
the `KeyArrays` with room for the next step's keys. Then the slot `LAST_CHANGE` of each of the
`tracked` stacks, with `step` in the rows that were freed. It waits for the `earlier` slots."""

assign = Operation("assign", _assign_types, _lower_assign)
"""`assign(stack, arrays, keys, ids, index, space=..., window=...)`: the new `KeyArrays`, and then
the rows that were left without a key, padded with -1."""

insert = Operation("insert", lambda _, arrays, *__, **___: list(arrays), _lower_insert)
"""`insert(stack, arrays, index, new, space=...)`: the `KeyArrays` with cells for keys that they do
not have yet. It leaves `free` to the caller."""
