"""How stacks are stored. Private: it may change between releases, and checkpoints ignore it."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.specs.feature import FeatureSpec, list_features, list_tables
from sparse_nnx.specs.initializers import Pretrained
from sparse_nnx.specs.stacking import round_up, stack_for_mesh, with_fields
from sparse_nnx.specs.table import CAPACITIES, MAX_ROWS, Bounds, QuantizationConfig, TableSpec

LANES = 128


@dataclasses.dataclass(frozen=True)
class Packing:
    """Rows of `width` columns in an array `[lines, line_width]`, several narrow rows to a line.

    A TPU copies any array that is narrower than 128 lanes before it can address its rows.
    """

    width: int

    @property
    def stride(self) -> int:
        """The columns that a row takes up: a power of two, or a multiple of 128."""
        if self.width > LANES:
            return round_up(self.width, LANES)
        return 1 << (self.width - 1).bit_length()

    @property
    def line_width(self) -> int:
        return max(self.stride, LANES)

    @property
    def rows_per_line(self) -> int:
        return self.line_width // self.stride

    def shape(self, rows: int) -> tuple[int, int]:
        """The shape of the array that holds `rows` rows."""
        return -(-rows // self.rows_per_line), self.line_width


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's logical shape, and the rows `offset` to `offset + shard_rows` of every shard."""

    name: str
    rows: int
    width: int
    offset: int
    shard_rows: int
    rotation: int
    bounds: Bounds | None


@dataclasses.dataclass(frozen=True)
class Stack:
    """One stored array: `shards` consecutive blocks of lines, one on each device along `axes`."""

    name: str
    tables: tuple[Table, ...]
    optimizer: OptimizerSpec | None
    quantization: QuantizationConfig | None
    capacity: int | None  # The most rows that one device may send another in a round.
    mesh: Mesh | AbstractMesh | None
    axes: tuple[str, ...]
    backend: str

    @functools.cached_property
    def shards(self) -> int:
        return _count_shards(self.mesh, self.axes)

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing(max(table.width for table in self.tables))

    @functools.cached_property
    def shard_rows(self) -> int:
        """The rows of one shard, padding included."""
        return round_up(sum(t.shard_rows for t in self.tables), self.packing.rows_per_line)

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

    @functools.cached_property
    def key(self) -> str:
        """The stack's name in pytrees. It changes whenever a row would move."""
        places = [(t.name, t.rows, t.width, t.offset, t.rotation) for t in self.tables]
        digest = hashlib.sha256(repr(places).encode()).hexdigest()[:8]
        return f"{self.name}@{self.shards}x{self.shard_rows}x{self.packing.stride}-{digest}"


def _count_shards(mesh: Mesh | AbstractMesh | None, axes: tuple[str, ...]) -> int:
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in axes)


def _table_axes(mesh: Any, axis_name: str | Sequence[str] | None) -> tuple[str, ...]:
    if mesh is None:
        if axis_name is not None:
            raise ValueError(f"axis_name={axis_name!r} needs a mesh. Pass mesh= as well.")
        return ()
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}.")
    if axis_name is None:
        return tuple(mesh.axis_names)
    axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis_name={axis_name!r} is not among the mesh's {mesh.axis_names}.")
    return axes


def _stack(tables: Sequence[TableSpec], mesh: Any, axes: tuple[str, ...], backend: str) -> Stack:
    shards = _count_shards(mesh, axes)
    spec = tables[0].stacked_table_spec
    limits: list[int | None] = []
    for each in (spec, *tables):
        *per_shard, in_all = (getattr(each, capacity) for capacity in CAPACITIES)
        limits += [*per_shard, None if in_all is None else in_all // shards]
    placed = [
        Table(
            name=table.name,
            rows=table.vocabulary_size,
            width=table.embedding_dim,
            offset=table.setting_in_stack.row_offset_in_shard,
            shard_rows=table.setting_in_stack.padded_vocab_size // shards,
            rotation=table.setting_in_stack.shard_rotation,
            bounds=table.weight_bounds,
        )
        for table in tables
    ]
    stack = Stack(
        name=spec.stack_name,
        tables=tuple(sorted(placed, key=lambda table: table.offset)),
        optimizer=spec.optimizer,
        quantization=spec.quantization_config,
        capacity=min((max(n, 1) for n in limits if n is not None), default=None),
        mesh=mesh,
        axes=axes,
        backend=backend,
    )
    if stack.shard_rows > MAX_ROWS:
        raise ValueError(
            f"Stack {stack.name!r} would put {stack.shard_rows:,} rows on one device, more than "
            "int32 can address. Shard it over more devices, or make smaller stacks."
        )
    return stack


def _released(feature: FeatureSpec) -> FeatureSpec:
    table = feature.table_spec
    if not isinstance(table.initializer, Pretrained):
        return feature
    return with_fields(
        feature, table_spec=with_fields(table, initializer=table.initializer.released())
    )


class Layout:
    """The static part of `EmbeddingTables`: features, and the stacks that they read.

    `jit` hashes and compares it on every call, so both are cheap. Initializers are left out of
    the comparison: they have no effect once the tables exist.
    """

    def __init__(self, features: Any, mesh: Any, axis_name: Any, backend: str) -> None:
        axes = _table_axes(mesh, axis_name)
        self.mesh, self.backend = mesh, backend
        self.features = stack_for_mesh(jax.tree.map(_released, features), _count_shards(mesh, axes))
        members: dict[str, list[TableSpec]] = {}
        for table in list_tables(self.features).values():
            members.setdefault(table.setting_in_stack.stack_name, []).append(table)
        self.stacks = tuple(_stack(members[name], mesh, axes, backend) for name in sorted(members))
        self._places = {
            table.name: (index, table)
            for index, stack in enumerate(self.stacks)
            for table in stack.tables
        }
        self._features = {feature.name: feature for feature in list_features(self.features)}
        if isinstance(self.features, Mapping):
            self._features |= {k: f for k, f in self.features.items() if isinstance(f, FeatureSpec)}
        readers = tuple(
            (key, f.table_spec.name, f.combiner or f.table_spec.combiner, f.output_shape)
            for key, f in self._features.items()
        )
        self._identity = (self.stacks, readers, jax.tree.structure(self.features))
        self._hash = hash(self._identity)

    def feature(self, key: str) -> FeatureSpec:
        """A feature by its name, or by its key if the features came in a dict."""
        if key not in self._features:
            raise ValueError(f"Unknown feature {key!r}. Use one of {list(self._features)}.")
        return self._features[key]

    def locate(self, name: str) -> tuple[int, Table]:
        """The index of the stack that holds table `name`, and its place there."""
        if name not in self._places:
            raise ValueError(f"Unknown table {name!r}. Use one of {list(self._places)}.")
        return self._places[name]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        if self._identity is not other._identity and self._identity == other._identity:
            other._identity = self._identity  # The next comparison of these two is immediate.
        return self._identity is other._identity

    def __deepcopy__(self, memo: Any) -> "Layout":
        return self

    def __repr__(self) -> str:
        return f"Layout({', '.join(stack.key for stack in self.stacks)})"
