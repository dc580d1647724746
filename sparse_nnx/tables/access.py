"""Reads and replaces the private arrays of tables and optimizer states, for the layers above."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from jax import Array

from sparse_nnx._types import ArrayInput
from sparse_nnx.storage.stack import WEIGHTS, WRITTEN, StoredArray
from sparse_nnx.tables.clocks import Clocks
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables, find_table
from sparse_nnx.tables.writes import MARKS, Writes
from sparse_nnx.vocabulary.key_map import KeyMap

TablesOrState: TypeAlias = EmbeddingTables | OptimizerState
"""Either of the pytrees that hold stored arrays."""


def arrays_of_stack(tree: TablesOrState, index: int) -> list[StoredArray]:
    """What `tree` stores for the stack with that index in its layout."""
    stack = tree._layout.stacks[index]
    if isinstance(tree, EmbeddingTables):
        return [StoredArray(stack, WEIGHTS, stack.storage, tree._stored[index])]
    slots = tree._slots[index]
    return [StoredArray(stack, name, stack.slot_storages[name], slots[name]) for name in slots]


def stored_arrays(tree: TablesOrState) -> Iterator[StoredArray]:
    for index in range(len(tree._layout.stacks)):
        yield from arrays_of_stack(tree, index)


def written_rows(tables: EmbeddingTables, index: int) -> list[StoredArray]:
    """The marks of a stack's written rows, under the name `WRITTEN`, if it keeps them."""
    stack = tables._layout.stacks[index]
    marks = tables._writes.marks
    return [StoredArray(stack, WRITTEN, MARKS, marks[stack.key])] if stack.key in marks else []


def updated_at(tables: EmbeddingTables, index: int) -> Array | None:
    """The step of the last update of the stack with that index, if it keeps a record."""
    return tables._writes.updated_at.get(tables._layout.stacks[index].key)


def keys_in(tables: EmbeddingTables) -> KeyMap | None:
    """The vocabularies of the keyed tables, if there are any."""
    return tables._keys


def with_keys(tables: EmbeddingTables, keys: KeyMap) -> EmbeddingTables:
    return tables._with(keys=keys)


def with_all_rows_written(tables: EmbeddingTables, name: str) -> EmbeddingTables:
    """The tables, in which every row of one counts as changed."""
    return tables._with(writes=tables._writes.after_table(*find_table(tables, name)[:2]))


def clocks_of(state: OptimizerState) -> Sequence[Clocks]:
    return state._clocks


def tables_with(
    like: EmbeddingTables,
    arrays: Sequence[Mapping[str, Array]],
    scalar: Callable[[ArrayInput], Array],
    invalid: int,
    updated_at: Sequence[ArrayInput],
) -> EmbeddingTables:
    """Tables like `like`, with other values, and still without their vocabularies.

    Args:
      arrays: for each stack, its `WEIGHTS` and any `WRITTEN`.
      scalar: makes a float32 leaf that has only the batch axes.
      invalid: the count of invalid writes.
      updated_at: for each stack, the step of its last update.
    """
    pairs = zip(like._layout.stacks, arrays, strict=True)
    marks = {stack.key: own[WRITTEN] for stack, own in pairs if WRITTEN in own}
    steps = dict(zip((stack.key for stack in like._layout.stacks), updated_at, strict=True))
    writes = Writes(
        scalar(invalid),
        marks,
        {key: scalar(1) for key in marks},
        {key: scalar(steps[key]) for key in marks},
    )
    return EmbeddingTables(like._layout, tuple(own[WEIGHTS] for own in arrays), writes, None)


def state_with(
    like: OptimizerState, slots: Sequence[Mapping[str, Array]], **others: object
) -> OptimizerState:
    """A state like `like`, with other slots, `step`, `invalid_ids` and `clocks`."""
    return like._with(slots=[*map(dict, slots)], **others)
