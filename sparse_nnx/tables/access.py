"""How the layers above read and replace the arrays inside tables and optimizer states."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jax import Array

from sparse_nnx._types import Count, Stored
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables

WEIGHTS = "weights"
Holder: TypeAlias = EmbeddingTables | OptimizerState
"""Either of the pytrees that hold stored arrays."""


class StoredArray(NamedTuple):
    """A stack's weights, under the name `WEIGHTS`, or one of its slots."""

    stack: Stack
    name: str
    storage: Storage
    value: Stored


def arrays_of_stack(holder: Holder, index: int) -> list[StoredArray]:
    """What `holder` stores for the stack with that index in its layout."""
    stack = holder._layout.stacks[index]
    if isinstance(holder, EmbeddingTables):
        return [StoredArray(stack, WEIGHTS, stack.storage, holder._stored[index])]
    slots = holder._slots[index]
    return [StoredArray(stack, name, stack.slot_storages[name], slots[name]) for name in slots]


def stored_arrays(holder: Holder) -> Iterator[StoredArray]:
    for index in range(len(holder._layout.stacks)):
        yield from arrays_of_stack(holder, index)


def with_arrays(
    holder: Holder, arrays: Sequence[Mapping[str, Array]], counters: Sequence[Count] = ()
) -> Holder:
    """One like `holder`, with other values.

    Args:
      arrays: for each stack, its arrays by name.
      counters: for an optimizer state, `step` and `invalid_ids`.
    """
    if isinstance(holder, EmbeddingTables):
        return EmbeddingTables(holder._layout, tuple(each[WEIGHTS] for each in arrays))
    return OptimizerState(holder._layout, holder._processor, [*map(dict, arrays)], *counters)
