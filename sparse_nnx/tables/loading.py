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
from jax.typing import ArrayLike

from sparse_nnx._arrays import over_members
from sparse_nnx._types import COMPUTE_DTYPE, PyTree, Stored
from sparse_nnx.ops.checks import refuse_whole_table
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.storage.hashes import from_stored, to_stored
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import Facade, StateData, TablesData, data_of, in_place
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.ledger import History, Ledger
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables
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


def _adopt_ledger(own: Stack, source: Stack, ledger: Ledger, batch_axes: int) -> Ledger:
    """Under another rule or record-keeping, the weights count as loaded from elsewhere."""

    def needs(stack: Stack) -> tuple[object, ...]:
        return stack.word_storage, stack.keeps_marks, stack.keeps_sources, stack.replaces_rows

    def adopted(old: Ledger) -> Ledger:
        dtype = own.word_storage.dtype
        new = Ledger.blank(own)._replace(history=ledgers.as_replaced(old.history, dtype))
        if old.sources is None or new.sources is None:
            return new
        has_sources = History.of(old.history).has_sources
        history = ledgers.set_fields(new.history, True, has_sources=has_sources)
        return Ledger(history, new.marks, to_stored(from_stored(old.sources), dtype))

    if needs(own) == needs(source):
        return ledger
    if getattr(ledger.history, "dtype", None) != source.word_storage.dtype or not isinstance(
        ledger.history, Array | np.ndarray
    ):  # Its leaves are not values, but such things as shapes or partition specs.
        return jax.eval_shape(lambda: Ledger.blank(own))
    return over_members(adopted, batch_axes)(ledger)


def adopt_tables(own: Layout, tables: EmbeddingTables) -> EmbeddingTables:
    """Loads the values of `tables` into the layout `own`. It raises if their rows lie elsewhere."""
    source = data_of(tables)
    if source.layout == own:
        return tables
    weights, records, batch_axes = [], [], len(source.batch_shape)
    for stack, i in zip(own.stacks, _counterparts(own, source.layout), strict=True):
        weights.append(
            _moved(source.weights[i], stack.batched_spec(batch_axes), own, source.layout)
        )
        old = source.ledgers[i]
        specs = old.specs(stack, batch_axes)
        old = jax.tree.map(lambda x, spec: _moved(x, spec, own, source.layout), old, specs)
        records.append(_adopt_ledger(stack, source.layout.stacks[i], old, batch_axes))
    keys = adopt_keys(own, source.keys, source.layout)
    return EmbeddingTables(TablesData(own, tuple(weights), tuple(records), keys))


def adopt_keys(own: Layout, keys: KeyMap | None, source: object) -> KeyMap | None:
    """The keys of `source` for tables with the layout `own`, if they are laid out alike."""

    def arrangement(space: KeySpace | None) -> object:
        return space and (
            space.buckets.shards,
            [x.eviction for x in space.entries],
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
    has_own_tx = getattr(stack.optimizer, "tx", None) is not None
    return (stack.rule.short_name(), has_own_tx, stack.state_storages) if stack.rule else ()


def adopt_state(
    own: Layout, processor: GradientProcessor | None, state: OptimizerState
) -> OptimizerState:
    """Loads the slots of `state` into the layout `own`. They must be those of the same rules."""
    source = data_of(state)
    if source.layout == own and source.processor == processor:
        return state
    slots, indices = [], _counterparts(own, source.layout)
    for stack, i in zip(own.stacks, indices, strict=True):
        if _slot_meanings(stack) != _slot_meanings(source.layout.stacks[i]):
            raise ValueError(
                f"This optimizer state is for {own}, and can't take the slots of "
                f"{source.layout}. Load or snx.restore the model alone, and make a new optimizer."
            )
        spec = stack.batched_spec(len(source.batch_shape))
        slots.append({k: _moved(x, spec, own, source.layout) for k, x in source.slots[i].items()})
    optax_states = source.optax_states
    if len(own.table_names) == 1:  # A table that is alone may have another name.
        optax_states = dict(zip(own.table_names, optax_states.values(), strict=False))
    small = (
        source.step,
        source.invalid_ids,
        source.last_invalid,
        tuple(source.bookmarks[i] for i in indices),
        optax_states,
    )
    small = jax.tree.map(lambda x: _moved(x, jax.P(), own, source.layout), small)
    return OptimizerState(StateData(own, processor, tuple(slots), *small))


def load_values(own: PyTree, given: PyTree) -> PyTree:
    """Loads `given` over `own`. Tables and states keep their layout; all else is replaced."""
    if isinstance(own, EmbeddingTables) and isinstance(given, EmbeddingTables):
        return adopt_tables(data_of(own).layout, given)
    if isinstance(own, OptimizerState) and isinstance(given, OptimizerState):
        return adopt_state(data_of(own).layout, data_of(own).processor, given)
    if isinstance(own, Facade) and isinstance(given, Mapping):
        return _from_state_dict(own, given)
    if isinstance(own, Facade) and isinstance(given, Array | np.ndarray):
        layout = data_of(own).layout
        shapes = [(table.rows, table.width) for stack in layout.stacks for table in stack.tables]
        if not isinstance(own, EmbeddingTables) or shapes != [given.shape] or layout.key_space:
            refuse(layout, f"a plain array of shape {given.shape}")
        return own.set_table(
            next(iter(layout.table_names)), given
        )  # The weights of an `nnx.Embed`.
    return given


def blend(
    old: EmbeddingTables, old_share: ArrayLike, new: EmbeddingTables, new_share: ArrayLike
) -> EmbeddingTables:
    """A weighted sum of the weights, as `nnx.EMA` takes it, with the layout of `old`.

    The keys are those of `new`, and a row that has gone to another key starts again from `new`.
    """
    before = data_of(old)
    layout, now = before.layout, data_of(adopt_tables(before.layout, new))
    result = before
    for i, stack in enumerate(layout.stacks):
        if stack.on_host:
            refuse_whole_table(
                stack, "an average", "Leave the tables out with the filter of nnx.EMA"
            )
        terms = (before.weights[i], old_share), (now.weights[i], new_share)
        weights = jnp.add(*((x * share).astype(x.dtype) for x, share in terms))
        ledger, source = before.ledgers[i], History.of(now.ledgers[i].history)
        history = ledgers.as_replaced(
            ledger.history, ledger.history.dtype, source.base, source.edits
        )
        history = ledgers.set_fields(history, True, version=source.version)
        result = result.with_stack(i, weights, ledger._replace(history=history))
    if before.keys is None or now.keys is None:
        return EmbeddingTables(result)
    key_stack = now.keys.space.row_keys.in_float32
    differs = (before.keys.arrays.row_keys != now.keys.arrays.row_keys).astype(COMPUTE_DTYPE)
    for key_table in key_stack.tables:
        i, table = layout.locate(key_table.name)
        stack, place = layout.stacks[i], {"table": table, "storage": layout.stacks[i].storage}
        (has_moved,) = read_rows(key_stack, differs, table=key_table, storage=key_stack.storage)
        current, average = (read_rows(stack, x.weights[i], **place)[0] for x in (now, result))
        rows = jnp.where(has_moved.any(axis=-1, keepdims=True), current, average)
        (weights,) = write_rows(stack, result.weights[i], rows, add=False, **place)
        result = result.with_stack(i, weights, result.ledgers[i])
    return EmbeddingTables(result.replace(keys=jax.tree.map(jnp.copy, now.keys)))


def to_state_dict(tree: PyTree) -> dict[str, Array]:
    """The leaves by path. A path holds its stack's key, and so tells where each row is."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}


def _from_state_dict(own: Facade, given: Mapping[str, Array]) -> Facade:
    def shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[object, ...]]:
        return {key: (np.shape(x), getattr(x, "dtype", None)) for key, x in arrays.items()}

    if isinstance(given, Array | np.ndarray):
        return load_values(own, given)
    wanted = to_state_dict(own)
    if not isinstance(given, Mapping) or shapes(given) != shapes(wanted):
        refuse(data_of(own).layout, list(given) if isinstance(given, Mapping) else "a plain array")
    loaded = jax.tree.unflatten(jax.tree.structure(own), [given[key] for key in wanted])
    return type(own)(in_place(data_of(loaded)))


for _kind in (EmbeddingTables, OptimizerState):
    serialization.register_serialization_state(_kind, to_state_dict, _from_state_dict)
