"""All that changes rows, keys or slots besides an update. Each function tells the ledger.

Where one takes `consumes`, that is as for `Operation`: modules that change in place pass it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from sparse_nnx import _checks
from sparse_nnx._arrays import in_equal_parts
from sparse_nnx._tensors import as_sliceable
from sparse_nnx._types import COMPUTE_DTYPE, PADDING, ArrayInput, Key
from sparse_nnx.inputs.bags import Bags, Ids, RaggedBags
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.counting import saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch, total_invalid
from sparse_nnx.kernels.host_memory import is_on_host
from sparse_nnx.ops import by_id, row_order
from sparse_nnx.specs.initializers import name_words, table_key
from sparse_nnx.storage.hashes import mix
from sparse_nnx.storage.row_optimizer import OWN_STEP, OWNER
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables import initialize
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import StateData, TablesData
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.lookups import keyed_features
from sparse_nnx.tables.new_rows import ResetScalars, TableReset, draw_rows, slots_of_new_rows
from sparse_nnx.tables.stepping import check_belongs
from sparse_nnx.vocabulary.forms import keys_in_use
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import KeySpace

_EVICTED_TOGETHER = 2**16


def set_table(tables: TablesData, name: str, array: ArrayInput, consumes: bool) -> TablesData:
    index, table = tables.layout.locate(name)
    stack, array = tables.layout.stacks[index], as_sliceable(array)
    array = array if hasattr(array, "shape") else np.asarray(array)
    weights = row_order.write_logical(
        stack, table, stack.storage, tables.weights[index], array, consumes
    )
    ledger = ledgers.after_table(stack, tables.ledgers[index], table, weights)
    return tables.with_stack(index, weights, ledgers.with_sources(stack, ledger, table, array))


def set_rows(
    tables: TablesData, name: str, ids: ArrayInput, rows: ArrayInput, consumes: bool
) -> TablesData:
    index, table = tables.layout.locate(name)
    stack, batch = tables.layout.stacks[index], make_batch(name, table, "none", ids)
    rows = jnp.asarray(as_sliceable(rows))
    weights = by_id.set_rows(stack, stack.storage, tables.weights[index], batch, rows, consumes)
    ledger = ledgers.after_rows(stack, tables.ledgers[index], batch, rows)
    return tables.with_stack(index, weights, ledger)


def assign(
    tables: TablesData, name: str, ids: ArrayInput, keys: ArrayInput, consumes: bool
) -> TablesData:
    key_map, own = tables.vocabulary(name)
    key_map, freed = key_map.assign(own, ids, keys)
    index, table = tables.layout.locate(name)
    stack, batch = tables.layout.stacks[index], make_batch(name, table, "none", ids)
    ledger = ledgers.after_rows(stack, tables.ledgers[index], batch, None, keys_in_use(keys))
    tables = tables.with_stack(index, tables.weights[index], ledger).replace(keys=key_map)
    zeros = jnp.zeros((*freed.shape, table.width), COMPUTE_DTYPE)
    return set_rows(tables, name, freed, zeros, consumes)


def set_keys(tables: TablesData, name: str, keys: KeyMap | None) -> TablesData:
    """Gives the tables other keys, after which every row of one counts as written."""
    index, table = tables.layout.locate(name)
    stack, weights = tables.layout.stacks[index], tables.weights[index]
    ledger = ledgers.after_table(stack, tables.ledgers[index], table, weights)
    history = ledgers.set_fields(ledger.history, ledgers.only(stack, table), has_new_keys=1)
    return tables.with_stack(index, weights, ledger._replace(history=history)).replace(keys=keys)


def _write_slots(
    state: StateData,
    name: str,
    values: Mapping[str, ArrayInput],
    batch: Batch | None,
    consumes: bool,
) -> StateData:
    index, table = state.layout.locate(name)
    stack, slots = state.layout.stacks[index], {}
    for slot, x in values.items():
        storage, old = stack.state_storages[slot], state.slots[index][slot]
        if batch is None:
            slots[slot] = row_order.write_logical(stack, table, storage, old, x, consumes)
        else:
            slots[slot] = by_id.set_rows(stack, storage, old, batch, x, consumes)
    invalid = saturating_add(state.invalid_ids, total_invalid([] if batch is None else [batch]))
    return state.with_stack(index, slots, state.bookmarks[index]).replace(invalid_ids=invalid)


def set_slots(
    state: StateData, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput, consumes: bool
) -> StateData:
    index, table = state.layout.locate(name)
    stack = state.layout.stacks[index]
    known = list(stack.slots_for(table))
    if not isinstance(slots, Mapping) or not set(slots) <= set(known):
        given = list(slots) if isinstance(slots, Mapping) else type(slots).__name__
        raise ValueError(
            f"Table {name!r}: slots go in a dict with some of the names {known}; got {given}."
        )
    batch = None if ids is None else make_batch(name, table, "none", ids)
    shape = (table.rows,) if batch is None else batch.ids.shape[:-1]
    values, notes = {slot: as_sliceable(x) for slot, x in slots.items()}, {}
    if slots and stack.counts_own_steps:  # Moments from elsewhere are as old as the table.
        values[OWN_STEP] = jnp.zeros(shape, jnp.int32)
    if slots and state.layout.is_keyed(name):
        values[OWNER], notes["checks_keys"] = jnp.full(shape, ledgers.ANY_OWNER, jnp.int32), 1
    if stack.replaces_rows and batch is None and len(slots) == len(known):
        notes["refit"] = ledgers.REFIT_NONE  # A whole state was imported with its weights.
    if notes:
        bookmark = ledgers.set_in_bookmark(
            state.bookmarks[index], ledgers.only(stack, table), **notes
        )
        state = state.with_stack(index, {}, bookmark)
    return _write_slots(state, name, values, batch, consumes)


def reset_rows(
    state: StateData,
    tables: TablesData,
    name: str,
    ids: ArrayInput,
    key: Key,
    initializer: Initializer | None,
    consumes: bool,
) -> tuple[TablesData, StateData]:
    check_belongs(state, tables)
    index, table = state.layout.locate(name)
    stack, batch = state.layout.stacks[index], make_batch(name, table, "none", ids)
    if initializer is None:
        rows = draw_rows(state.layout.initializer(name), table, batch.ids.ravel(), key)
    else:
        rows = initialize.draw(initializer, key, (batch.ids.size, table.width))
    rows = jnp.reshape(rows, batch.pooled_shape)
    weights = by_id.set_rows(stack, stack.storage, tables.weights[index], batch, rows, consumes)
    ledger, contents = tables.ledgers[index], _checksum((batch.ids, rows))
    history, (bookmark,) = ledgers.after_reset(
        ledger.history, [state.bookmarks[index]], ledgers.only(stack, table), state.step, contents
    )
    slots = slots_of_new_rows(stack, batch, rows, key, state.step)
    state = _write_slots(state.with_stack(index, {}, bookmark), name, slots, batch, consumes)
    return tables.with_stack(index, weights, ledger._replace(history=history)), state


_checksum = jax.jit(ledgers.checksum)


def by_vocabulary(layout: Layout, inputs: Mapping[str, Ids]) -> list[tuple[int, Ids]]:
    """The keys among some features' inputs, each with the index of its vocabulary."""
    return [(index, inputs[name]) for name, index in keyed_features(layout, inputs).items()]


def for_one_table(inputs: Any) -> list[tuple[int, Ids]]:
    """Pairs each input of a single keyed table with the vocabulary index 0.

    `inputs` is keys or bags of keys, or a list or dict of those.
    """
    parts = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    is_several = isinstance(inputs, Mapping) or (
        isinstance(parts, list | tuple)
        and any(isinstance(x, Keys | Bags | RaggedBags) for x in parts)
    )
    return [(0, x) for x in (parts if is_several else [inputs])]


def seeds_for(space: KeySpace, key: Key) -> UInt32[Array, "vocabularies 2"]:
    """Two random words for each vocabulary, which depend on its name and not on its neighbours."""
    return _seeds(key, np.stack([name_words(entry.name) for entry in space.entries]))


@jax.jit
def _seeds(key: Key, words: Array) -> Array:
    own = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.vmap(lambda x: jax.random.key_data(table_key(own, x)))(words)


def admit(
    states: Sequence[StateData],
    tables: TablesData,
    inputs: Sequence[tuple[int, Ids]],
    key: Key | None,
    consumes: bool,
) -> tuple[TablesData, list[StateData]]:
    """Admits keys, each to the vocabulary with its index, and resets the rows that they get.

    Args:
      states: all that may be the tables' own. Only the one that last updated them has its slots
        reset, so admitting to a copy, such as a target network, harms no state.
      key: draws the new rows. Without one, the vocabularies' own seeds do.
    """
    states, layout, old = list(states), tables.layout, tables.keys
    for state in states:
        check_belongs(state, tables)
    if old is None or not inputs:
        return tables, states
    names = [entry.name for entry in old.space.entries]
    vocabularies, given = [index for index, _ in inputs], [keys for _, keys in inputs]
    reset = TableReset(
        layout, tuple(x.layout for x in states), frozenset(names[i] for i in vocabularies)
    )
    indices = [layout.stacks.index(stack) for stack in reset.stacks]

    is_own = [
        ledgers.trains_these(ledger.history, [state.bookmarks[i] for state in states])
        for i, ledger in enumerate(tables.ledgers)
    ]
    order = np.array([list(layout.table_names).index(name) for name in names])
    resets_slots = [jnp.concatenate(flags)[order] for flags in zip(*is_own, strict=True)]
    seeds = old.counters.seed.view(np.uint32)
    seeds = jnp.stack([seeds, mix(seeds)], axis=1) if key is None else seeds_for(old.space, key)
    stored = [(tables.weights[i], [state.slots[i] for state in states]) for i in indices]
    scalars = ResetScalars(seeds, states[0].step, resets_slots)
    new, stored, _ = old.admit(vocabularies, given, reset, stored, scalars, consumes)

    has_admitted = new.counters.size != old.counters.size
    contents = _checksum(([*map(keys_in_use, given)], seeds))
    for i, (weights, slots) in zip(indices, stored, strict=True):
        flags = for_stack(layout, i, has_admitted)
        history, bookmarks = ledgers.after_reset(
            tables.ledgers[i].history,
            [x.bookmarks[i] for x in states],
            flags,
            scalars.step,
            contents,
        )
        tables = tables.with_stack(i, weights, tables.ledgers[i]._replace(history=history))
        states = [x.with_stack(i, *own) for x, *own in zip(states, slots, bookmarks, strict=True)]
    return tables.replace(keys=new), states


def for_stack(layout: Layout, index: int, by_vocabulary: Array) -> Array:
    """A value for each vocabulary as one for each table of a stack, with zero for a plain table."""
    names = [table.name for table in layout.stacks[index].tables]
    indices = [layout.vocabulary_index(x) if layout.is_keyed(x) else -1 for x in names]
    return jnp.pad(by_vocabulary, (0, 1))[np.array(indices)]


def _free_and_reset(
    tables: TablesData, state: StateData, ids: Array, name: str
) -> tuple[TablesData, StateData]:
    keys, index = tables.vocabulary(name)
    none, counters = jnp.full_like(ids, PADDING), keys.counters
    key = jax.random.fold_in(jax.random.key(counters.seed[index]), counters.now[index])
    tables = tables.replace(keys=keys.assign(index, ids, Keys(none, none))[0])
    stack_index, table = state.layout.locate(name)
    if state.layout.stacks[stack_index].keeps_owners:
        batch = make_batch(name, table, "none", ids)
        state = _write_slots(state, name, {OWNER: jnp.zeros_like(ids)}, batch, False)
    return reset_rows(state, tables, name, ids, jax.random.fold_in(key, ids[0]), None, False)


_evict = jax.jit(_free_and_reset, static_argnums=3)
_evict_in_place = jax.jit(_free_and_reset, static_argnums=3, donate_argnums=(0, 1))


def evict(
    state: StateData, tables: TablesData, name: str, older_than: int, consumes: bool
) -> tuple[TablesData, StateData, np.ndarray]:
    check_belongs(state, tables)
    keys, index = tables.vocabulary(name)
    if isinstance(keys.arrays.buckets, jax.core.Tracer) or keys.batch_shape:
        raise TypeError("evict runs on the host, on one model: call it outside jit and vmap.")
    stale = keys.stale_rows(index, _checks.integer("evict", "older_than", older_than, at_least=0))
    may_donate = bool(len(stale)) and consumes and any(map(is_on_host, tables.weights))
    if may_donate:  # Only the arrays in host memory are too large to copy.
        copy = functools.partial(jax.tree.map, lambda x: x if is_on_host(x) else jnp.copy(x))
        tables, state = copy((tables, state))
    evicted = [np.zeros(0, np.int64)]
    for ids in in_equal_parts(stale, keys.space.entries[index].capacity, _EVICTED_TOGETHER):
        evicted.append(np.asarray(tables.vocabulary(name)[0].keys_of(index, ids))[ids >= 0])
        tables, state = (_evict_in_place if may_donate else _evict)(tables, state, ids, name)
        may_donate = True  # The arrays are now our own.
    return tables, state, np.concatenate(evicted)
