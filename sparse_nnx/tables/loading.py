"""Takes values that come from other tables, without their set-up.

A pytree of tables carries its rules, combiners and mesh as static data, so putting one in the place
of another would bring all that along. The functions here keep the receiver's.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import Array
from jax.sharding import Mesh, NamedSharding

from sparse_nnx._types import PyTree, Stored
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.access import TablesOrState
from sparse_nnx.tables.clocks import Clocks
from sparse_nnx.tables.has_layout import rebuilt
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.writes import Writes, keeps_marks
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import KeyArrays, KeySpace

_FIX = (
    "Copy a table with set_table(source.get_table()), or go through snx.save and snx.restore, "
    "which take any stacking and mesh."
)


def refuse(own: Layout, given: object) -> NoReturn:
    """Raises, because `given` can't be loaded into tables with the layout `own`."""
    raise ValueError(f"These tables are {own}, and can't take the values of {given}. {_FIX}")


def _places(layout: Layout, stack: Stack) -> tuple[object, ...]:
    """What decides where each row is. A table that is alone may have another name."""
    alone = len(layout.stacks) == len(stack.tables) == 1
    tables = [(alone or t.name, t.rows, t.width, t.offset, t.rotation) for t in stack.tables]
    return *tables, stack.shards, stack.shard_rows, stack.storage


def _counterparts(own: Layout, source: Layout) -> list[int]:
    """For each of the receiver's stacks, the index of the source's that has the same rows."""
    indices = {_places(source, stack): i for i, stack in enumerate(source.stacks)}
    wanted = [_places(own, stack) for stack in own.stacks]
    if set(wanted) != set(indices):
        refuse(own, source)
    return [indices[places] for places in wanted]


def _moved(x: Stored, spec: Any, own: Layout, source: Layout | KeySpace) -> Stored:
    """`x`, on the receiver's devices."""
    if own.mesh == source.mesh or not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
        return x
    if isinstance(own.mesh, Mesh):
        return jax.device_put(x, NamedSharding(own.mesh, spec, memory_kind=x.sharding.memory_kind))
    return jax.numpy.asarray(np.asarray(x)) if own.mesh is None else x


def adopt_tables(own: Layout, source: EmbeddingTables) -> EmbeddingTables:
    """Loads the values of `source` into the layout `own`. It raises if their rows lie elsewhere."""
    if source._layout == own:
        return source
    batch_axes = len(source._batch_shape)
    stored = (
        _moved(source._stored[i], stack.batched_spec(batch_axes), own, source._layout)
        for stack, i in zip(own.stacks, _counterparts(own, source._layout), strict=True)
    )
    sources = (source._layout.stacks[i] for i in _counterparts(own, source._layout))
    keys = {
        new.key: old.key for new, old in zip(own.stacks, sources, strict=True) if keeps_marks(new)
    }
    if set(keys.values()) <= set(source._writes.marks):
        writes = source._writes.renamed(keys)
    elif isinstance(source._stored[0], Array | np.ndarray):
        batch = source._batch_shape
        writes = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape), Writes.none(own))
    else:  # Its leaves are not values, but such things as shapes or partition specs.
        writes = jax.eval_shape(lambda: Writes.none(own))
    specs = Writes.specs(own, batch_axes)
    writes = jax.tree.map(lambda spec, x: _moved(x, spec, own, source._layout), specs, writes)
    return EmbeddingTables(
        own, tuple(stored), writes, adopt_keys(own, source._keys, source._layout)
    )


def adopt_keys(own: Layout, keys: KeyMap | None, source: object) -> KeyMap | None:
    """The keys of `source` for tables with the layout `own`, if they have the same capacities."""

    def arrangement(space: KeySpace | None) -> object:
        return space and (
            space.buckets.shards,
            [(len(space.entries) == 1 or x.name, x.capacity, x.rotation) for x in space.entries],
        )

    if arrangement(own.key_space) != arrangement(keys.space if keys else None):
        refuse(own, source)
    if keys is None or own.key_space is None:
        return None
    specs = KeyArrays.specs(own.key_space, len(keys.batch_shape))
    arrays = (_moved(x, spec, own, keys.space) for x, spec in zip(keys.arrays, specs, strict=True))
    return KeyMap(own.key_space, KeyArrays(*arrays))


def _slot_meanings(stack: Stack) -> tuple[object, ...]:
    return (stack.rule.short_name(), stack.slot_storages) if stack.rule else ()


def adopt_state(
    own: Layout, processor: GradientProcessor | None, source: OptimizerState
) -> OptimizerState:
    """Loads the slots of `source` into the layout `own`. They must be those of the same rules."""
    if source._layout == own and source._processor == processor:
        return source
    slots, batch_axes = [], len(source._batch_shape)
    for stack, i in zip(own.stacks, _counterparts(own, source._layout), strict=True):
        if _slot_meanings(stack) != _slot_meanings(source._layout.stacks[i]):
            raise ValueError(
                f"This optimizer state is for {own}, and can't take the slots of "
                f"{source._layout}. Load or snx.restore the model alone, and make a new optimizer."
            )
        spec = stack.batched_spec(batch_axes)
        slots.append({k: _moved(x, spec, own, source._layout) for k, x in source._slots[i].items()})
    clocks = []
    for stack, i in zip(own.stacks, _counterparts(own, source._layout), strict=True):
        paused, has_new_rows = source._clocks[i]
        if stack.catches_up and paused is None:  # The same slots, without `catch_up`.
            paused = jnp.zeros((*source._batch_shape, len(stack.tables)), jnp.int32)
        clocks.append(Clocks(paused if stack.catches_up else None, has_new_rows))
    small = source.step, source.invalid_ids, clocks
    small = jax.tree.map(lambda x: _moved(x, jax.P(), own, source._layout), small)
    return OptimizerState(own, processor, slots, *small)


def load_values(own: PyTree, given: PyTree) -> PyTree:
    """Loads `given` over `own`. Tables and states keep their layout; all else is replaced."""
    if isinstance(own, EmbeddingTables) and isinstance(given, EmbeddingTables):
        return adopt_tables(own._layout, given)
    if isinstance(own, OptimizerState) and isinstance(given, OptimizerState):
        return adopt_state(own._layout, own._processor, given)
    if isinstance(own, EmbeddingTables | OptimizerState):
        if isinstance(given, Mapping):
            return _from_state_dict(own, given)
        if isinstance(given, Array | np.ndarray):
            refuse(own._layout, f"a plain array of shape {given.shape}")
    return given


def to_state_dict(tree: PyTree) -> dict[str, Array]:
    """The leaves by path. A path holds its stack's key, and so tells where each row is."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}


def _from_state_dict(own: TablesOrState, given: Mapping[str, Array]) -> TablesOrState:
    def shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[object, ...]]:
        return {key: (np.shape(x), getattr(x, "dtype", None)) for key, x in arrays.items()}

    wanted = to_state_dict(own)
    if not isinstance(given, Mapping) or shapes(given) != shapes(wanted):
        refuse(own._layout, list(given) if isinstance(given, Mapping) else "a plain array")
    loaded = jax.tree.unflatten(jax.tree.structure(own), [given[key] for key in wanted])
    children, static = loaded.tree_flatten()
    return rebuilt(type(own), static, children)


for _kind in (EmbeddingTables, OptimizerState):
    serialization.register_serialization_state(_kind, to_state_dict, _from_state_dict)
