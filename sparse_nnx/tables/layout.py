"""The static part of a set of tables: its features, and the stacks that they read."""

import contextlib
import copy
import dataclasses
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, cast

import cloudpickle
import jax
import numpy as np

from sparse_nnx._functions import fingerprint
from sparse_nnx._meshes import mesh_for_pickle, table_axes, unpickled_mesh
from sparse_nnx._types import AnyMesh, AxisNames, BackendName, PyTree
from sparse_nnx.kernels.registry import check_backend, check_storage, has_host_memory, platform_for
from sparse_nnx.optim.adam import AdamWOptimizerSpec
from sparse_nnx.optim.traced import TracedSpec
from sparse_nnx.specs.feature import FeatureSpec, list_features, list_tables
from sparse_nnx.specs.initializers import Pretrained, ScaledNormal, Unpicklable
from sparse_nnx.specs.stacking import stack_for_mesh, with_fields
from sparse_nnx.specs.table import CAPACITIES, TableSpec
from sparse_nnx.storage.array import BFLOAT16, FLOAT32, INTEGER_BITS
from sparse_nnx.storage.rounding import bfloat16_bounds
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.storage.stack import MAX_SHARD_ROWS, Stack, Table, count_shards
from sparse_nnx.vocabulary.space import Entry, KeySpace

UNNAMED = "embedding"
"""The name of the table of an `Embed` that was given none."""


def name_in_model(path: str) -> str:
    """What a model calls such a table, whose variable is at `path`: by its module's path."""
    return path.rpartition("/")[0] or UNNAMED


def make_stack(
    tables: Sequence[TableSpec],
    mesh: AnyMesh | None,
    axes: tuple[str, ...],
    backend: BackendName,
    tight: bool,
) -> Stack:
    shards = count_shards(mesh, axes)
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
            invalid_ids=table.invalid_ids,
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
        dtype=np.dtype(tables[0].dtype),
        tight=tight,
        on_host=tables[0].memory == "host" and has_host_memory(backend, mesh),
        slot_dtype=np.dtype(tables[0].slot_dtype or FLOAT32),
        exchange_dtype=np.dtype(tables[0].exchange_dtype or FLOAT32),
        tracks_changes=bool(tables[0].track_changes),
        counts_own_steps=spec.optimizer is not None and spec.optimizer.corrects_bias(),
        has_keys=any(table.keyed for table in tables),
        replaces_rows=spec.optimizer is not None and spec.optimizer.replaces_rows(),
        catches_up=isinstance(spec.optimizer, AdamWOptimizerSpec) and spec.optimizer.catch_up,
    )
    check_storage(backend, stack)
    for table in placed:
        low, high = bfloat16_bounds(table.bounds or (None, None))
        if stack.dtype == BFLOAT16 and low is not None and high is not None and low > high:
            raise ValueError(
                f"Table {table.name!r}: no bfloat16 number lies within its weight_bounds, "
                f"{table.bounds}. Widen them, or store the table in float32."
            )
    if stack.shard_rows > MAX_SHARD_ROWS:
        raise ValueError(
            f"Stack {stack.name!r} would put {stack.shard_rows:,} rows on one device, more than "
            f"int32 can address: the limit is {MAX_SHARD_ROWS:,}. Shard it over more devices, "
            "or make smaller stacks."
        )
    return stack


_MOST_INITIALIZER_BYTES = 2**16


def picklable(feature: FeatureSpec) -> FeatureSpec:
    """A user's initializer may hold anything, such as an open file or a whole table."""
    table = feature.table_spec
    with contextlib.suppress(Exception):  # Pickling runs the objects' own code.
        if len(cloudpickle.dumps(table.initializer)) <= _MOST_INITIALIZER_BYTES:
            return feature
    return with_fields(feature, table_spec=with_fields(table, initializer=Unpicklable()))


def _released(feature: FeatureSpec) -> FeatureSpec:
    table = feature.table_spec
    if not isinstance(table.initializer, Pretrained):
        return feature
    return with_fields(
        feature, table_spec=with_fields(table, initializer=table.initializer.released())
    )


class _Identity:
    """One object for all equal layouts, so that comparing two of them takes no time."""


_identities: weakref.WeakValueDictionary[Hashable, _Identity] = weakref.WeakValueDictionary()
_identities_lock = threading.Lock()


def _interned(description: tuple[object, ...]) -> _Identity:
    with _identities_lock:
        return _identities.setdefault(description, _Identity())


class Layout:
    """A set of tables without its values: names, sizes, rules, combiners, mesh and backend.

    `jit` hashes and compares it on every call, so both are cheap. Initializers are compared by
    their fingerprints, since they draw the rows that are reset.
    """

    def __init__(
        self,
        features: PyTree,
        mesh: AnyMesh | None,
        axis_name: AxisNames,
        backend: BackendName,
        tight: bool | None = None,
    ) -> None:
        axes = table_axes(mesh, axis_name)
        self.mesh, self.axes, self.backend = mesh, axes, backend
        self.tight = platform_for(backend, mesh) != "tpu" if tight is None else tight
        self.features = stack_for_mesh(jax.tree.map(_released, features), count_shards(mesh, axes))
        members: dict[str, list[TableSpec]] = {}
        for table in list_tables(self.features).values():
            members.setdefault(table.setting_in_stack.stack_name, []).append(table)
        self.stacks = tuple(
            make_stack(members[name], mesh, axes, backend, self.tight) for name in sorted(members)
        )
        if len({stack.storage.bits > 0 for stack in self.stacks}) > 1:
            raise ValueError(
                "Integer tables can't be differentiated, so they can't share a set with float "
                "ones. Put them in an EmbeddingTables or a module of their own."
            )
        self._places = {
            table.name: (index, table)
            for index, stack in enumerate(self.stacks)
            for table in stack.tables
        }
        self._features = {feature.name: feature for feature in list_features(self.features)}
        if isinstance(self.features, Mapping):
            self._features |= {k: f for k, f in self.features.items() if isinstance(f, FeatureSpec)}
        readers = tuple(
            (key, f.table_spec.name, f.combiner or f.table_spec.combiner, f.output_shape, f.dtype)
            for key, f in self._features.items()
        )
        self._specs = list_tables(self.features)
        drawers = tuple(fingerprint(self.initializer(name)) for name in self._places)
        self._readers = readers
        entries = [
            Entry(name, table.rows, spec.min_count, spec.eviction, table.rotation)
            for name, (_, table) in sorted(self._places.items())
            if (spec := self._specs[name]).keyed
        ]
        self.key_space = KeySpace.of(entries, mesh, axes, backend) if entries else None
        self._identity = _interned(
            (self.stacks, readers, jax.tree.structure(self.features), drawers, self.key_space)
        )

    _of_tables: "Layout | None" = None

    @property
    def of_tables(self) -> "Layout":
        """For the layout of an optimizer state, that of its tables."""
        return self._of_tables or self

    def with_slots(self, by_table: Mapping[str, Mapping[str, Any]]) -> "Layout":
        """The layout of an optimizer state, given the slots of each table that optax trains."""
        if not any(stack.is_traced for stack in self.stacks):
            return self
        new, stacks = copy.copy(self), []
        for stack in self.stacks:
            if isinstance(stack.optimizer, TracedSpec):
                own = {table.name: by_table[table.name] for table in stack.tables}
                stack = dataclasses.replace(stack, optimizer=TracedSpec(stack.optimizer.tx, own))
            stacks.append(stack)
        new.stacks, new._of_tables = tuple(stacks), self
        new._identity = _interned((self._identity, new.stacks))
        return new

    @property
    def table_names(self) -> Collection[str]:
        return self._places.keys()

    @property
    def feature_names(self) -> Collection[str]:
        return self._features.keys()

    @property
    def is_integer(self) -> bool:
        return self.stacks[0].storage.bits > 0

    def converted(self, dtype: np.dtype, backend: BackendName | None) -> "Layout":
        """The same stacks in another type and, unless it is `None`, for another backend."""

        def convert(feature: FeatureSpec) -> FeatureSpec:
            table = feature.table_spec
            rule = None if dtype in INTEGER_BITS else table.optimizer
            stacking = (
                table.setting_in_stack,
                dataclasses.replace(table.stacked_table_spec, optimizer=rule),
            )
            table = with_fields(table, dtype=dtype, optimizer=rule, _stacked_as=stacking)
            return with_fields(feature, table_spec=table)

        check_backend(backend or self.backend)
        features, tight = jax.tree.map(convert, self.features), None if backend else self.tight
        return Layout(features, self.mesh, self.axes or None, backend or self.backend, tight)

    def feature(self, key: str) -> FeatureSpec:
        """A feature by its name, or by its key if the features came in a dict."""
        if key not in self._features:
            raise ValueError(f"Unknown feature {key!r}. Use one of {list(self._features)}.")
        return self._features[key]

    def initializer(self, name: str) -> Initializer:
        """What draws a new row of table `name`: its own initializer, unless that was an array."""
        own = self._specs[name].initializer
        return ScaledNormal() if isinstance(own, Pretrained) else own

    def is_keyed(self, name: str) -> bool:
        return self._specs[name].keyed

    def vocabulary_index(self, name: str) -> int:
        """That of table `name` in `key_space`. It raises unless the table is keyed."""
        if not self.is_keyed(self.locate(name)[1].name):
            raise ValueError(
                f"Table {name!r} has no keys. Make it with keyed=True, or as a KeyedEmbed."
            )
        return [entry.name for entry in cast(KeySpace, self.key_space).entries].index(name)

    def locate(self, name: str) -> tuple[int, Table]:
        """The index of the stack that holds table `name`, and its place there."""
        if name not in self._places:
            raise ValueError(f"Unknown table {name!r}. Use one of {list(self._places)}.")
        return self._places[name]

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity is other._identity

    def __deepcopy__(self, memo: object) -> "Layout":
        return self

    def __copy__(self) -> "Layout":
        new = object.__new__(Layout)
        vars(new).update(vars(self))
        return new

    def __reduce__(self) -> tuple[object, ...]:
        """Schedules and rules are often lambdas, which only cloudpickle takes."""
        if self._of_tables is not None:
            slots = {
                t.name: stack.slots_for(t)
                for stack in self.stacks
                if stack.is_traced
                for t in stack.tables
            }
            return Layout.with_slots, (self._of_tables, slots)
        features = cloudpickle.dumps(jax.tree.map(picklable, self.features))
        mesh = mesh_for_pickle(self.mesh)
        return _unpickle, (features, mesh, self.axes or None, self.backend, self.tight)

    def __repr__(self) -> str:
        """All that two layouts can differ in, since JAX shows it when two pytrees don't match."""
        stacks = "; ".join(map(_describe, self.stacks))
        readers = ", ".join(
            f"{key}: {combiner} of {table}"
            + (f" as {shape}" if shape else "")
            + ("" if dtype is None else f" in {dtype}")
            for key, table, combiner, shape, dtype in self._readers
        )
        mesh = "" if self.mesh is None else f"; split over {self.axes} of {self.mesh}"
        own = {
            name: getattr(x := self.initializer(name), "__qualname__", x) for name in self._places
        }
        drawers = {name: x for name, x in own.items() if x != ScaledNormal()}
        if drawers:
            readers += f"; initializers {drawers}"
        if self.key_space is not None:
            counts = {x.name: (x.min_count, x.eviction) for x in self.key_space.entries}
            readers += f"; keyed, with min_count and eviction {counts}"
        return f"Layout({stacks}; features {readers}; backend {self.backend}{mesh})"


def _describe(stack: Stack) -> str:
    tables = " + ".join(
        f"{t.name} {t.rows} x {t.width}"
        + (f" within {t.bounds}" if t.bounds else "")
        + " padding invalid ids" * (t.invalid_ids == "pad")
        for t in stack.tables
    )
    options = {
        "quantization": stack.quantization,
        "capacity": stack.capacity,
        "memory": "host" if stack.on_host else None,
        "slot_dtype": None if stack.slot_dtype == FLOAT32 else stack.slot_dtype,
        "exchange_dtype": None if stack.exchange_dtype == FLOAT32 else stack.exchange_dtype,
        "track_changes": stack.tracks_changes or None,
    }
    given = "".join(f", {name} {value}" for name, value in options.items() if value is not None)
    return f"{stack.key}: {tables}, {stack.optimizer or 'frozen'}{given}"


def _unpickle(
    features: bytes, mesh: tuple, axis_name: AxisNames, backend: BackendName, tight: bool
) -> Layout:
    return Layout(cloudpickle.loads(features), unpickled_mesh(*mesh), axis_name, backend, tight)
