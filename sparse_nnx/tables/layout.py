"""The static part of a set of tables: its features, and the stacks that they read."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence

import cloudpickle
import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from sparse_nnx._functions import fingerprint
from sparse_nnx._types import AnyMesh, AxisNames, BackendName, PyTree
from sparse_nnx.kernels.registry import check_backend, check_storage, platform_for
from sparse_nnx.optim.adam import AdamWOptimizerSpec
from sparse_nnx.specs.feature import FeatureSpec, list_features, list_tables
from sparse_nnx.specs.initializers import Pretrained, ScaledNormal, Unpicklable
from sparse_nnx.specs.stacking import stack_for_mesh, with_fields
from sparse_nnx.specs.table import CAPACITIES, TableSpec
from sparse_nnx.storage.array import BFLOAT16, INTEGER_BITS
from sparse_nnx.storage.rounding import bfloat16_bounds
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.storage.stack import MAX_ROWS, MAX_SHARD_ROWS, Stack, Table, count_shards

_MOST_INITIALIZER_BYTES = 2**16


def table_axes(mesh: AnyMesh | None, axis_name: AxisNames) -> tuple[str, ...]:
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


def _stack(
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
        tracks_changes=bool(tables[0].track_changes),
        counts_own_steps=spec.optimizer is not None and spec.optimizer.corrects_bias(),
        skips_zero_gradients=spec.optimizer is not None and spec.optimizer.replaces_rows(),
        catches_up=isinstance(spec.optimizer, AdamWOptimizerSpec) and spec.optimizer.catch_up,
    )
    check_storage(backend, stack.storage)
    for table in placed:
        low, high = bfloat16_bounds(table.bounds or (None, None))
        if stack.dtype == BFLOAT16 and low is not None and high is not None and low > high:
            raise ValueError(
                f"Table {table.name!r}: no bfloat16 number lies within its weight_bounds, "
                f"{table.bounds}. Widen them, or store the table in float32."
            )
    if stack.shard_rows > MAX_ROWS:
        raise ValueError(
            f"Stack {stack.name!r} would put {stack.shard_rows:,} rows on one device, more than "
            f"int32 can address: the limit is {MAX_SHARD_ROWS:,}. Shard it over more devices, "
            "or make smaller stacks."
        )
    return stack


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


def _interned(description: Hashable) -> _Identity:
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
            _stack(members[name], mesh, axes, backend, self.tight) for name in sorted(members)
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
            (key, f.table_spec.name, f.combiner or f.table_spec.combiner, f.output_shape)
            for key, f in self._features.items()
        )
        self._specs = list_tables(self.features)
        drawers = tuple(_fingerprint_of(self.initializer(name)) for name in self._places)
        self._readers = readers
        self._identity = _interned(
            (self.stacks, readers, jax.tree.structure(self.features), drawers)
        )

    @property
    def table_names(self) -> Collection[str]:
        return self._places.keys()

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

    def __reduce__(self) -> tuple[object, ...]:
        """Schedules and rules are often lambdas, which only cloudpickle takes."""
        features = cloudpickle.dumps(jax.tree.map(_picklable, self.features))
        mesh = mesh_for_pickle(self.mesh)
        return _unpickle, (features, mesh, self.axes or None, self.backend, self.tight)

    def __repr__(self) -> str:
        """All that two layouts can differ in, since JAX shows it when two pytrees don't match."""
        stacks = "; ".join(map(_describe, self.stacks))
        readers = ", ".join(
            f"{key}: {combiner} of {table}" + (f" as {shape}" if shape else "")
            for key, table, combiner, shape in self._readers
        )
        mesh = "" if self.mesh is None else f"; split over {self.axes} of {self.mesh}"
        own = {
            name: getattr(x := self.initializer(name), "__qualname__", x) for name in self._places
        }
        drawers = {name: x for name, x in own.items() if x != ScaledNormal()}
        readers += f"; initializers {drawers}" * bool(drawers)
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
        "track_changes": stack.tracks_changes or None,
    }
    given = "".join(f", {name} {value}" for name, value in options.items() if value is not None)
    return f"{stack.key}: {tables}, {stack.optimizer or 'frozen'}{given}"


def _fingerprint_of(initializer: Initializer) -> Hashable:
    return (
        initializer.fingerprint
        if isinstance(initializer, Unpicklable)
        else fingerprint(initializer)
    )


def _picklable(feature: FeatureSpec) -> FeatureSpec:
    """A user's initializer may hold anything, such as an open file or a whole table."""
    table = feature.table_spec
    with contextlib.suppress(Exception):  # Pickling runs the objects' own code.
        if len(cloudpickle.dumps(table.initializer)) <= _MOST_INITIALIZER_BYTES:
            return feature
    stand_in = Unpicklable(_fingerprint_of(table.initializer))
    return with_fields(feature, table_spec=with_fields(table, initializer=stand_in))


def mesh_for_pickle(mesh: AnyMesh | None) -> tuple:
    """The arguments of `unpickled_mesh`. Devices can't be pickled."""
    axes = None if mesh is None else (mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    return axes, mesh.device_ids if isinstance(mesh, Mesh) else None


def unpickled_mesh(
    axes: tuple[tuple[int, ...], tuple[str, ...], tuple[AxisType, ...]] | None,
    device_ids: np.ndarray | None,
) -> AnyMesh | None:
    """On a machine without the mesh's devices, the mesh comes back abstract."""
    if axes is not None and device_ids is not None:
        devices = {device.id: device for device in jax.devices()}
        if devices.keys() >= set(device_ids.flat):
            return Mesh(np.vectorize(devices.get)(device_ids), *axes[1:])
    return None if axes is None else AbstractMesh(*axes)


def _unpickle(
    features: bytes, mesh: tuple, axis_name: AxisNames, backend: BackendName, tight: bool
) -> Layout:
    return Layout(cloudpickle.loads(features), unpickled_mesh(*mesh), axis_name, backend, tight)


class HasLayout:
    """The base of tables, their optimizer states and their gradients.

    Those classes are public, so their inner attributes are private. Other packages of the library
    read them through the functions here and in `tables.access`.
    """

    __slots__ = ("_layout", "__weakref__")
    _layout: Layout

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError


def layout_of(x: HasLayout) -> Layout:
    return x._layout


def batch_shape_of(x: HasLayout) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` gave its leaves."""
    return x._batch_shape


def rebuilt(kind: PyTree, static: object, children: tuple[PyTree, ...]) -> PyTree:
    """Tables or a state of arrays that come from a file, and so are not yet on their mesh."""
    holder = kind.tree_unflatten(static, children)
    if not isinstance(mesh := layout_of(holder).mesh, Mesh):
        return holder

    def placed(x: object, spec: jax.P) -> object:
        concrete = isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
        return jax.device_put(x, jax.NamedSharding(mesh, spec)) if concrete else x

    return jax.tree.map(placed, holder, holder.partition_specs())
