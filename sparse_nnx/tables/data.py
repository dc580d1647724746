"""The plain records behind the public pytrees. The library's own code works on these."""

from collections.abc import Iterator
from typing import Generic, TypeVar, cast

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh, PartitionSpec

from sparse_nnx._types import Count, PyTree, Stored
from sparse_nnx.kernels.host_memory import HOST
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.stack import WEIGHTS, Stack, StoredArray, Table
from sparse_nnx.tables.faults import Record
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.ledger import Ledger, PackedFields
from sparse_nnx.vocabulary.key_map import KeyMap

Item = TypeVar("Item")


def _with_item(items: tuple[Item, ...], index: int, new: Item) -> tuple[Item, ...]:
    return *items[:index], new, *items[index + 1 :]


class TablesData(struct.PyTreeNode):
    """`EmbeddingTables`: the weights and the ledger of each stack, and the keys of all."""

    layout: Layout = struct.field(pytree_node=False)
    weights: tuple[Stored, ...]
    ledgers: tuple[Ledger, ...]
    keys: KeyMap | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.layout.stacks[0].storage.batch_shape(self.weights[0])

    def arrays(self, index: int) -> list[StoredArray]:
        """What it stores for each row of a stack. The weights come first."""
        stack = self.layout.stacks[index]
        weights = StoredArray(stack, WEIGHTS, stack.storage, self.weights[index])
        return [weights, *self.ledgers[index].arrays(stack)]

    def find(self, name: str) -> tuple[Stack, Table, Stored]:
        """A table's stack, its place there, and the stack's weights, with no gradient if frozen."""
        index, table = self.layout.locate(name)
        stack, weights = self.layout.stacks[index], self.weights[index]
        return stack, table, weights if stack.optimizer else jax.lax.stop_gradient(weights)

    def vocabulary(self, name: str) -> tuple[KeyMap, int]:
        """The keys, and the index of a table's among them. It raises unless the table is keyed."""
        index = self.layout.vocabulary_index(name)
        return cast(KeyMap, self.keys), index

    def with_stack(self, index: int, weights: Stored, ledger: Ledger) -> "TablesData":
        return self.replace(
            weights=_with_item(self.weights, index, weights),
            ledgers=_with_item(self.ledgers, index, ledger),
        )

    def specs(self) -> "TablesData":
        """A `PartitionSpec` for each array."""
        stacks, axes = self.layout.stacks, len(self.batch_shape)
        return self.replace(
            weights=tuple(stack.batched_spec(axes) for stack in stacks),
            ledgers=tuple(
                x.specs(stack, axes) for stack, x in zip(stacks, self.ledgers, strict=True)
            ),
            keys=self.keys and self.keys.partition_specs(),
        )


class StateData(struct.PyTreeNode):
    """`OptimizerState`: the slots and the packed `Bookmark` of each stack, and some counters.

    `optax_states` has the stored state of each table whose own rule is an optax transform.
    """

    layout: Layout = struct.field(pytree_node=False)
    processor: GradientProcessor | None = struct.field(pytree_node=False)
    slots: tuple[dict[str, Stored], ...]
    step: Count
    invalid_ids: Count
    last_invalid: Record
    bookmarks: tuple[PackedFields, ...]
    optax_states: dict[str, list[jax.Array]]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return getattr(self.step, "shape", ())

    def arrays(self, index: int) -> list[StoredArray]:
        """The slots of a stack."""
        stack = self.layout.stacks[index]
        storages = stack.state_storages.items()
        return [StoredArray(stack, name, x, self.slots[index][name]) for name, x in storages]

    def with_stack(
        self, index: int, slots: dict[str, Stored], bookmark: PackedFields
    ) -> "StateData":
        return self.replace(
            slots=_with_item(self.slots, index, self.slots[index] | slots),
            bookmarks=_with_item(self.bookmarks, index, bookmark),
        )

    def specs(self) -> "StateData":
        """A `PartitionSpec` for each array."""
        pairs, axes = zip(self.layout.stacks, self.slots, strict=True), len(self.batch_shape)
        slots = tuple(dict.fromkeys(names, stack.batched_spec(axes)) for stack, names in pairs)
        return jax.tree.map(lambda _: PartitionSpec(), self).replace(slots=slots)


Data = TypeVar("Data", TablesData, StateData)


class Facade(Generic[Data]):
    """The base of the public pytrees, which keep their record private."""

    __slots__ = ("_data", "__weakref__")
    _data: Data

    def __init__(self, data: Data) -> None:
        self._data = data

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (type(self), self._data)


def data_of(x: Facade[Data]) -> Data:
    return x._data


def stored_arrays(x: Facade) -> Iterator[StoredArray]:
    """The weights of some tables, or the slots of a state."""
    data = data_of(x)
    for index in range(len(data.layout.stacks)):
        yield from data.arrays(index)[: 1 if isinstance(data, TablesData) else None]


def in_place(data: Data) -> Data:
    """Puts arrays that come from a file onto their mesh, or into host memory."""
    mesh, stacks = data.layout.mesh, data.layout.stacks
    if not isinstance(mesh, Mesh) and not any(stack.on_host for stack in stacks):
        return data
    arrays = [x for index in range(len(stacks)) for x in data.arrays(index)]

    def placed(x: PyTree, spec: PartitionSpec) -> PyTree:
        if not isinstance(x, np.ndarray | jax.Array) or isinstance(x, jax.core.Tracer):
            return x
        on_host = any(array.value is x and array.storage.on_host for array in arrays)
        if isinstance(mesh, Mesh):
            kind = "pinned_host" if on_host else None
            return jax.device_put(x, jax.NamedSharding(mesh, spec, memory_kind=kind))
        return jax.device_put(x, HOST) if on_host else x

    return jax.tree.map(placed, data, data.specs())


def _unpickled(kind: type[Facade], data: Data) -> Facade:
    return kind(in_place(data))
