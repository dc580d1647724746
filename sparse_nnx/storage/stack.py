"""Where each table's rows are. This is private, and may change between releases."""

import dataclasses
import functools
import hashlib
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int32

from sparse_nnx._arrays import round_up
from sparse_nnx._types import AnyMesh, BackendName, Bounds, InvalidIds, Stored
from sparse_nnx.storage.array import BFLOAT16, FLOAT32, Storage
from sparse_nnx.storage.placement import Placement
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.row_optimizer import OWNER, Bookkeeping, RowOptimizer, slot_specs, slots_of
from sparse_nnx.storage.slots import Initializer, SlotSpec

MAX_ROWS = 2**31 - 1
MAX_SHARD_ROWS = 2**31 - 256
"""The most rows of a stack that one device can hold, whatever padding their storage needs."""
MAX_WIDTH = 2**20


@dataclasses.dataclass(frozen=True)
class Table:
    """One table's place in a stack.

    Attributes:
      rows, width: the shape that the user asked for.
      offset, rotation: as for `Placement`.
      shard_rows: how many rows of each shard are set aside for it, padding included.
      bounds: what its weights are clipped to after an update.
      invalid_ids: whether an id that is neither a row nor padding reads as NaN or as padding.
    """

    name: str
    rows: int
    width: int
    offset: int
    shard_rows: int
    rotation: int
    bounds: Bounds | None
    invalid_ids: InvalidIds = "pad"

    @classmethod
    def of_array(cls, rows: int, width: int, invalid_ids: InvalidIds = "pad") -> "Table":
        """All the rows of one array, such as a shard, so that ids are its row numbers."""
        return cls("rows", rows, width, 0, rows, 0, None, invalid_ids)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Tables that share one array of weights, and one for each slot.

    Each array is `shards` equal parts in a row, one for each device along `axes`.

    Attributes:
      tables: in order of offset.
      optimizer: `None` if the tables are frozen.
      capacity: the most rows that one device may send another in a round of the exchange.
      dtype, tight: how the weights are stored, as for `Storage.of_width`.
      on_host: whether the weights, and the slots that are as wide, lie in pinned host memory.
      slot_dtype: the type of the slots that are as wide as a row.
      exchange_dtype: the type in which sums and gradients travel between devices.
      tracks_changes, counts_own_steps: which hidden slots it has, as for `Bookkeeping`.
      catches_up: whether the rule decays a row for the steps since its slot `last_step`.
      replaces_rows: whether the rule computes a row from its slots alone, as FTRL does.
      has_keys: whether any of its tables is keyed.
    """

    name: str
    tables: tuple[Table, ...]
    optimizer: RowOptimizer | None
    backend: BackendName
    quantization: QuantizationConfig | None = None
    capacity: int | None = None
    mesh: AnyMesh | None = None
    axes: tuple[str, ...] = ()
    dtype: np.dtype = FLOAT32
    tight: bool = False
    on_host: bool = False
    slot_dtype: np.dtype = FLOAT32
    exchange_dtype: np.dtype = FLOAT32
    tracks_changes: bool = False
    counts_own_steps: bool = False
    catches_up: bool = False
    replaces_rows: bool = False
    has_keys: bool = False

    @property
    def rule(self) -> RowOptimizer | None:
        """What an update runs on each row: the optimizer, and any bookkeeping."""
        return Bookkeeping.around(self.optimizer, self.tracks_changes, self.counts_own_steps)

    @functools.cached_property
    def shards(self) -> int:
        return count_shards(self.mesh, self.axes)

    @functools.cached_property
    def storage(self) -> Storage:
        """How the weights are stored."""
        own = Storage.of_width(max(table.width for table in self.tables), self.dtype, self.tight)
        return dataclasses.replace(own, on_host=self.on_host)

    @functools.cached_property
    def slot_storages(self) -> dict[str, Storage]:
        """How each slot is stored, in the order in which the rule takes them."""
        return {
            name: self.storage.for_slot(x, self.slot_dtype)
            for name, x in slot_specs(self.rule).items()
        }

    @property
    def is_traced(self) -> bool:
        """Whether optax trains it. Only its optimizer state then knows its slots."""
        return hasattr(self.optimizer, "by_table")

    def slots_for(self, table: Table) -> dict[str, Initializer]:
        """The rule's slots that a table uses. Under optax, a stack's tables may differ in them."""
        by_table = getattr(self.optimizer, "by_table", {})
        return dict(by_table.get(table.name, slots_of(self.optimizer)))

    def uses(self, table: Table, array: str) -> bool:
        """Whether a table has any use for the stack's array of that name."""
        return array in self.slots_for(table) or array not in slots_of(self.optimizer)

    @property
    def state_storages(self) -> dict[str, Storage]:
        """The same for all the arrays of an optimizer state, also those that no update touches."""
        owners = {OWNER: Storage(1, 1, np.dtype(np.int32), per_row=True)}
        return self.slot_storages | owners if self.keeps_owners else self.slot_storages

    @property
    def keeps_owners(self) -> bool:
        """Whether it has slots that must start again when their row goes to another key."""
        return self.has_keys and bool(slot_specs(self.optimizer))

    @property
    def keeps_marks(self) -> bool:
        """Whether its optimizer state must learn which rows were written between two updates."""
        return self.tracks_changes or self.catches_up or self.replaces_rows

    @property
    def keeps_sources(self) -> bool:
        """Whether it may serve rounded rows, and so keeps a hash of what each was rounded from."""
        may_serve = self.optimizer is None or self.tracks_changes
        return self.storage.bits > 0 or (self.dtype == BFLOAT16 and may_serve)

    @property
    def word_storage(self) -> Storage:
        """How its ledger stores a word for each row. `storage.hashes` says why some are floats."""
        is_integer = self.tracks_changes or self.has_keys or self.storage.bits > 0
        return Storage(1, 1, np.dtype(np.int32) if is_integer else FLOAT32, per_row=True)

    @functools.cached_property
    def shard_rows(self) -> int:
        """The rows of one shard, padding included."""
        slots = [*self.slot_storages.values()]
        slots += [self.storage.for_slot(SlotSpec(), self.slot_dtype)] if self.is_traced else []
        multiple = max(x.row_multiple for x in (self.storage, *slots))
        return round_up(sum(t.shard_rows for t in self.tables), multiple)

    @property
    def spec(self) -> PartitionSpec:
        """How every array of the stack is split over the mesh."""
        return PartitionSpec(self.axes) if self.axes else PartitionSpec()

    def batched_spec(self, batch_axes: int) -> PartitionSpec:
        """The same for arrays to which `vmap` added leading axes."""
        return PartitionSpec(*[None] * batch_axes, *self.spec) if self.axes else self.spec

    @property
    def sharding(self) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, self.spec)

    def sharding_of(self, storage: Storage, batch_axes: int = 0) -> NamedSharding:
        """That of one of the arrays of a stack that has a mesh, memory kind included."""
        assert self.mesh is not None
        kind = "pinned_host" if storage.on_host else None
        return NamedSharding(self.mesh, self.batched_spec(batch_axes), memory_kind=kind)

    @functools.cached_property
    def key(self) -> str:
        """The stack's name in pytrees. It changes whenever a row would move.

        Version 1 checkpoints file tables with batch axes under it.
        """
        places = [(t.name, t.rows, t.width, t.offset, t.rotation) for t in self.tables]
        digest = hashlib.sha256(repr(places).encode()).hexdigest()[:8]
        kind = "" if self.dtype == FLOAT32 else f"-{self.dtype}"
        return f"{self.name}@{self.shards}x{self.shard_rows}x{self.storage.stride}{kind}-{digest}"

    @property
    def without_rule(self) -> tuple[str, bool]:
        """The same for the stack of the tables, of their state and of a launch."""
        return self.key, self.optimizer is None

    @property
    def label(self) -> str:
        """Its name in a profile. The shape tells apart tables that have no name."""
        return f"{self.name}:{sum(table.rows for table in self.tables)}x{self.storage.width}"

    @property
    def in_float32(self) -> "Stack":
        """The same tables, as their gradient is stored if it has to be."""
        return dataclasses.replace(self, dtype=FLOAT32, on_host=False)

    def placement(self, table: Table) -> Placement:
        """Where the ids of one of its tables lie."""
        return Placement(self.shards, table.rows, table.offset, table.rotation)

    def placements(self, indices: Int32[Array, "*n"]) -> Placement:
        """The same for an array of indices into `tables`."""
        if len(self.tables) == 1:
            return self.placement(self.tables[0])
        numbers = jnp.array([(t.rows, t.offset, t.rotation) for t in self.tables], jnp.int32)
        return Placement(self.shards, *jnp.moveaxis(numbers[indices], -1, 0))

    def as_one_table(self, table: Table, ids: np.ndarray) -> tuple[Table, np.ndarray]:
        """A table that spans the stack, and its ids for the same rows. -1 stays -1.

        A program for that table serves all those of one width. A stack of more rows than an id can
        number gives the table and the ids as they are.
        """
        rows, placement = self.shards * self.shard_rows, self.placement(table)
        if rows > MAX_ROWS:
            return table, ids
        whole = Table("rows", rows, table.width, 0, self.shard_rows, 0, table.bounds)
        return whole, np.where(
            ids < 0, ids, placement.row_of(ids) * self.shards + placement.shard_of(ids)
        )

    def rows_in(self, other: "Stack", indices: Array, rows: Array) -> Array:
        """For some rows of a shard, the same ids' rows in a stack that also has their tables.

        Args:
          other: such as the stack of the rows' keys. A table there has the same rotation.
          indices: each row's table, as an index into `tables`.

        Returns:
          The rows, with -1 for padding and where `other` lacks the table.
        """
        offsets = {table.name: table.offset for table in other.tables}
        pairs = [(table.offset, offsets.get(table.name, -1)) for table in self.tables]
        own, others = (x[indices] for x in jnp.array(pairs, jnp.int32).T)
        return jnp.where((rows < 0) | (others < 0), -1, rows - own + others)

    def shard_of(self, index: tuple[slice, ...], storage: Storage) -> int:
        """The number of the shard that has that index in a whole stored array."""
        return (index[-storage.rank].start or 0) // storage.shape(self.shard_rows)[0]


def count_shards(mesh: AnyMesh | None, axes: tuple[str, ...]) -> int:
    """The number of devices along `axes`."""
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in axes)


class StoredArray(NamedTuple):
    """A stack's weights, under the name `WEIGHTS`, or one of its slots."""

    stack: Stack
    name: str
    storage: Storage
    value: Stored


WEIGHTS = "weights"
