"""What keyed tables do with their vocabularies: find, admit and evict keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, UInt32

from sparse_nnx._types import Count, Key, Stored
from sparse_nnx.inputs.bags import Bags, Ids, RaggedBags
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.specs.initializers import name_words, table_key
from sparse_nnx.storage.hashes import mix
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.new_rows import ResetScalars, TableReset
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import KeySpace


def keyed_inputs(layout: Layout, inputs: Mapping[str, Ids]) -> dict[str, int]:
    """Maps each feature in `inputs` whose table is keyed to the index of its vocabulary."""
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"Ids go in a dict by feature, as in tables({{'name': ids}}); got a "
            f"{type(inputs).__name__}."
        )
    tables = {key: layout.feature(key).table_spec.name for key in inputs}
    return {
        key: layout.vocabulary_index(name) for key, name in tables.items() if layout.is_keyed(name)
    }


def by_vocabulary(layout: Layout, inputs: Mapping[str, Ids]) -> list[tuple[int, Ids]]:
    """The keys among some features' inputs, each with the index of its vocabulary."""
    return [(index, inputs[name]) for name, index in keyed_inputs(layout, inputs).items()]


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


def with_rows(layout: Layout, keys: KeyMap | None, inputs: Mapping[str, Ids]) -> Mapping[str, Ids]:
    """The inputs, with rows in place of keys."""
    indices = keyed_inputs(layout, inputs)
    if keys is None or not indices:
        return inputs
    rows = keys.find(list(indices.values()), [inputs[key] for key in indices])
    return {**inputs, **dict(zip(indices, rows, strict=True))}


def seeds_for(space: KeySpace, key: Key) -> UInt32[Array, "vocabularies 2"]:
    """Two random words for each vocabulary, which depend on its name and not on its neighbours."""
    return _seeds(key, np.stack([name_words(entry.name) for entry in space.entries]))


@jax.jit
def _seeds(key: Key, words: Array) -> Array:
    own = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.vmap(lambda x: jax.random.key_data(table_key(own, x)))(words)


def admit(
    layout: Layout,
    keys: KeyMap,
    arrays: Sequence[Mapping[str, Stored]],
    step: Count,
    inputs: Sequence[tuple[int, Ids]],
    key: Key | None,
) -> tuple[KeyMap, dict[Stack, dict[str, Stored]]]:
    """Admits keys, each to the vocabulary with its index, and resets the rows that they get.

    Args:
      arrays: each stack's weights and slots, by name.
      key: draws the new rows. Without one, the vocabularies' own seeds do.

    Returns:
      The new map, and the arrays of the stacks that changed.
    """
    counters, indices = keys.counters, [index for index, _ in inputs]
    reset = TableReset(layout, frozenset(keys.space.entries[i].name for i in indices))
    stored = [dict(arrays[layout.stacks.index(stack)]) for stack in reset.stacks]
    seeds = counters.seed.view(np.uint32)
    seeds = jnp.stack([seeds, mix(seeds)], axis=1) if key is None else seeds_for(keys.space, key)
    # Tables that the optimizer did not last update, as a target network's, don't own its slots.
    is_own = (counters.trained_step == step) | (counters.trained_step < 0) | (step == 0)
    keys, stored, _ = keys.admit(
        indices, [x for _, x in inputs], reset, stored, ResetScalars(seeds, step, is_own)
    )
    return keys, dict(zip(reset.stacks, stored, strict=True))


def check_admitted(layout: Layout, keys: KeyMap | None, terms: Terms) -> None:
    """Raises if a gradient is for a keyed table that is known never to have been given a key."""
    if keys is None or not terms.sparse:
        return
    empty = {keys.space.entries[index].name for index in keys.never_admitted()}
    for term in terms.sparse:
        if term.table.name in empty and layout.stacks[layout.locate(term.table.name)[0]].optimizer:
            raise ValueError(
                f"Table {term.table.name!r} has never admitted a key, so it would learn nothing. "
                f"Call optimizer.admit(module, inputs), or state.admit(tables, inputs, key), "
                f"before the lookup."
            )


def after_update(keys: KeyMap | None, taken: Bool[Array, ""], step: Count) -> KeyMap | None:
    """Once a step is `taken`, the keys that were admitted for it may be evicted again."""
    if keys is None:
        return None
    counters = keys.counters
    return keys.with_counters(
        last_update=jnp.where(taken, counters.now, counters.last_update),
        trained_step=jnp.where(taken, step, counters.trained_step),
    )
