"""Groups tables into stacks. Every function returns new features."""

import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from sparse_nnx import _checks
from sparse_nnx._arrays import round_up
from sparse_nnx._types import PyTree
from sparse_nnx.specs.feature import (
    FeatureIdTransformation,
    FeatureSpec,
    list_features,
    list_tables,
    sample_count,
)
from sparse_nnx.specs.table import (
    CAPACITIES,
    StackedTableSpec,
    TableSettingInStack,
    TableSpec,
)
from sparse_nnx.storage.stack import MAX_ROWS

Features = TypeVar("Features")
Spec = TypeVar("Spec", FeatureSpec, TableSpec)
Limit = Callable[[str, int], int | None] | None
_ACTIVATION_BYTES = 2 * 1024 * 1024
_LONGEST_NAME = 50
# What the tables of a stack have in common.
_SHARED = (
    "optimizer",
    "quantization_config",
    "dtype",
    "slot_dtype",
    "exchange_dtype",
    "memory",
    "track_changes",
)


def _shards(global_device_count: int, num_sc_per_device: int) -> int:
    devices = _checks.integer("Stacking", "global_device_count", global_device_count)
    return devices * _checks.integer("Stacking", "num_sc_per_device", num_sc_per_device)


def _short_name(table_names: Sequence[str]) -> str:
    name = "_".join(table_names)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}...{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def with_fields(spec: Spec, **fields: Any) -> Spec:
    """A changed copy of a spec that, unlike `dataclasses.replace`, keeps its stacking."""
    stacking = spec._stacking if isinstance(spec, TableSpec) else spec._id_transformation
    return dataclasses.replace(spec, **{"_stacked_as": stacking, **fields})


def _kind(table: TableSpec) -> Hashable:
    """What tables have in common if they are stacked automatically."""
    width = round_up(table.embedding_dim, 8)
    return width, table.weight_bounds, *(getattr(table, field) for field in _SHARED)


def _describe(name: str, members: Sequence[TableSpec], **fields: Any) -> StackedTableSpec:
    """A stack of `members`, not yet laid out."""
    return StackedTableSpec(
        stack_name=name,
        stack_vocab_size=0,
        total_sample_count=0,
        stack_embedding_dim=max(round_up(t.embedding_dim, 8) for t in members),
        optimizer=members[0].optimizer,
        combiner=members[0].combiner,
        quantization_config=members[0].quantization_config,
        table_names=tuple(t.name for t in members),
        **fields,
    )


def _place(
    features: Features, stack: StackedTableSpec, shards: int, per_device: int, by_name: bool = False
) -> Features:
    """Lays `stack` out on `shards` shards, and records the result in its tables and features."""
    tables = list_tables(features)
    members = [tables[name] for name in stack.table_names if name in tables]
    readers = [f for f in list_features(features) if f.table_spec.name in stack.table_names]
    padded = [round_up(table.vocabulary_size, 8 * shards) for table in members]
    stack = dataclasses.replace(
        stack,
        stack_vocab_size=sum(padded),
        total_sample_count=sum(map(sample_count, readers)),
        table_names=tuple(table.name for table in members),
    )
    rotation = per_device if stack.rotation is None else stack.rotation
    for j, table in enumerate(members):
        setting = TableSettingInStack(
            stack_name=stack.stack_name,
            padded_vocab_size=padded[j],
            padded_embedding_dim=stack.stack_embedding_dim,
            row_offset_in_shard=sum(padded[:j]) // shards,
            shard_rotation=j * rotation % shards,
        )
        tables[table.name] = with_fields(table, _stacked_as=(setting, stack))
    placed: dict[str, FeatureSpec] = {}
    samples = 0
    for feature in sorted(readers, key=lambda f: f.name) if by_name else readers:
        table = tables[feature.table_spec.name]
        transformation = FeatureIdTransformation(
            row_offset=samples,
            col_offset=table.setting_in_stack.row_offset_in_shard * shards,
            col_shift=table.setting_in_stack.shard_rotation,
        )
        placed[feature.name] = with_fields(feature, table_spec=table, _stacked_as=transformation)
        samples += sample_count(feature)
    return jax.tree.map(lambda feature: placed.get(feature.name, feature), features)


def _check_alike(members: Sequence[TableSpec], fields: Sequence[str]) -> None:
    for field, table in itertools.product(fields, members[1:]):
        if getattr(table, field) != getattr(members[0], field):
            raise ValueError(
                f"Tables {members[0].name!r} and {table.name!r} differ in {field}, so they can't "
                "share a stack. Stack them apart."
            )


def _check_members(name: str, members: Sequence[TableSpec], tables: dict[str, TableSpec]) -> None:
    names = [table.name for table in members]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"A stack lists at least one table, and each only once; got {names}.")
    _check_alike(members, _SHARED)
    for table in filter(TableSpec.is_stacked, tables.values()):
        current = table.setting_in_stack.stack_name
        if table.name in names and current != name:
            raise ValueError(f"Table {table.name!r} is already in stack {current!r}.")
        if table.name not in names and current == name:
            raise ValueError(f"A stack named {name!r} exists already. Pass another stack_name.")


def stack_tables(
    features: Features,
    table_names: Sequence[str],
    global_device_count: int,
    num_sc_per_device: int = 1,
    rotation: int | None = None,
    stack_to_max_ids_per_partition: Limit = None,
    stack_to_max_unique_ids_per_partition: Limit = None,
    stack_name: str | None = None,
    fail_on_excess_padding: bool = False,
    *,
    activation_mem_bytes_limit: int | None = _ACTIVATION_BYTES,
) -> Features:
    """Returns `features` with the named tables, in that order, in one stack.

    Args:
      features: any pytree of `FeatureSpec`.
      table_names: tables with one optimizer, combiner, quantization and type.
      global_device_count: the devices to lay out for; `init` does so again for the real mesh.
      num_sc_per_device: shards on each of them.
      rotation: how many shards further each table starts; by default `num_sc_per_device`.
      stack_to_max_ids_per_partition: `(stack_name, sample_count) -> capacity`, for a stack of
        several tables. Capacities that the tables set apply as well: the least one holds.
      stack_to_max_unique_ids_per_partition: likewise.
      stack_name: by default the tables' names, joined by `_`.
      fail_on_excess_padding: raise, instead of warning, if widths differ.
      activation_mem_bytes_limit: recorded in the stack's spec.

    Raises:
      KeyError: if no feature reads one of the tables.
      ValueError: if the tables can't share a stack, or one is in another already.

    >>> table = snx.TableSpec(name="t", vocabulary_size=100, embedding_dim=8, optimizer=None)
    >>> (feature,) = snx.stack_tables([snx.FeatureSpec(name="f", table_spec=table)], ["t"], 2)
    >>> feature.table_spec.setting_in_stack.padded_vocab_size
    112
    """
    shards = _shards(global_device_count, num_sc_per_device)
    tables = list_tables(features)
    for table_name in table_names:
        if table_name not in tables:
            raise KeyError(f"No feature reads table {table_name!r}. Tables: {list(tables)}.")
    members = [tables[table_name] for table_name in table_names]
    name = stack_name or _short_name(table_names)
    _check_members(name, members, tables)
    _check_alike(members, ["combiner"])  # As in jax-tpu-embedding. The kernels don't need it.
    widths = sorted({round_up(table.embedding_dim, 8) for table in members})
    if len(widths) > 1:
        message = f"Stack {name!r} pads widths {widths} to the largest. Stack like widths together."
        if fail_on_excess_padding:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    samples = sum(
        sample_count(f) for f in list_features(features) if f.table_spec.name in table_names
    )
    callbacks = (stack_to_max_ids_per_partition, stack_to_max_unique_ids_per_partition)
    limits = {
        capacity: callback and callback(name, samples)
        if members[1:]
        else getattr(members[0], capacity)
        for capacity, callback in zip(CAPACITIES, callbacks, strict=False)
    }
    stack = _describe(
        name,
        members,
        rotation=rotation,
        activation_mem_bytes_limit=activation_mem_bytes_limit,
        **limits,
    )
    return _place(features, stack, shards, num_sc_per_device)


def _first_fit(
    features: PyTree,
    kind: Callable[[TableSpec], Hashable],
    cost: Callable[[TableSpec], int],
    limit: int,
) -> list[list[str]]:
    """Packs the unstacked tables of each kind into groups that cost at most `limit`."""
    kinds: dict[Hashable, list[tuple[list[str], list[int]]]] = {}
    for table in list_tables(features).values():
        if not table.is_stacked():
            groups = kinds.setdefault(kind(table), [])
            fits = (group for group in groups if sum(group[1]) + cost(table) <= limit)
            if (group := next(fits, None)) is None:
                groups.append(group := ([], []))
            group[0].append(table.name)
            group[1].append(cost(table))
    return [names for groups in kinds.values() for names, _ in groups]


def _free_name(features: PyTree, name: str) -> str:
    """`name`, changed if need be: tables `a` and `b` and a table `a_b` ask for the same one."""
    tables = list_tables(features).values()
    taken = {table.setting_in_stack.stack_name for table in tables if table.is_stacked()}
    while name in taken:
        name += "_"
    return name


def auto_stack_tables(
    features: Features,
    global_device_count: int,
    num_sc_per_device: int = 1,
    rotation: int | None = None,
    stack_to_max_ids_per_partition: Limit = None,
    stack_to_max_unique_ids_per_partition: Limit = None,
    *,
    use_short_stack_names: bool = True,
    activation_mem_bytes_limit: int | None = _ACTIVATION_BYTES,
) -> Features:
    """Returns `features` with the unstacked tables stacked by kind.

    Tables of one padded width, optimizer, combiner, quantization and weight bounds go, in order
    of first appearance, to the first stack that has room.

    Args:
      features: any pytree of `FeatureSpec`.
      global_device_count, num_sc_per_device, rotation, stack_to_max_ids_per_partition,
        stack_to_max_unique_ids_per_partition: as for `stack_tables`.
      use_short_stack_names: whether to cut a long name, and end it with a hash.
      activation_mem_bytes_limit: the most bytes that a stack's outputs may take on one shard.
    """
    shards = _shards(global_device_count, num_sc_per_device)
    limit = _ACTIVATION_BYTES if activation_mem_bytes_limit is None else activation_mem_bytes_limit
    samples = dict.fromkeys(list_tables(features), 0)
    for feature in list_features(features):
        samples[feature.table_spec.name] += sample_count(feature) // shards

    def cost(table: TableSpec) -> int:
        return 4 * round_up(table.embedding_dim, 8) * samples[table.name]

    for names in _first_fit(features, lambda table: (_kind(table), table.combiner), cost, limit):
        features = stack_tables(
            features,
            names,
            global_device_count,
            num_sc_per_device,
            rotation,
            stack_to_max_ids_per_partition,
            stack_to_max_unique_ids_per_partition,
            _free_name(features, _short_name(names) if use_short_stack_names else "_".join(names)),
            activation_mem_bytes_limit=limit,
        )
    return features


def prepare_feature_specs_for_training(
    feature_specs: Features, global_device_count: int, num_sc_per_device: int = 1
) -> Features:
    """Returns the features with each table that is still unstacked in a stack of its own.

    Args:
      feature_specs: any pytree of `FeatureSpec`.
      global_device_count: the devices to lay out for; `init` does so again for the real mesh.
      num_sc_per_device: shards on each of them.
    """
    shards = _shards(global_device_count, num_sc_per_device)
    for table in list_tables(feature_specs).values():
        if not table.is_stacked():
            limits = {capacity: getattr(table, capacity) for capacity in CAPACITIES}
            stack = _describe(_free_name(feature_specs, table.name), [table], **limits)
            feature_specs = _place(feature_specs, stack, shards, num_sc_per_device, by_name=True)
    return feature_specs


def stack_for_mesh(features: Features, shards: int) -> Features:
    """Lays the given stacks out on `shards` shards, and stacks the other tables by kind."""
    given = {
        table.setting_in_stack.stack_name: table.stacked_table_spec
        for table in list_tables(features).values()
        if table.is_stacked()
    }
    for stack in given.values():
        tables = list_tables(features)
        members = [
            tables[name]
            for name in stack.table_names
            if name in tables and tables[name]._stacking is not None
            if tables[name].setting_in_stack.stack_name == stack.stack_name
        ]
        _check_members(stack.stack_name, members, tables)
        kept = dataclasses.replace(stack, table_names=tuple(table.name for table in members))
        features = _place(features, kept, shards, 1)

    def local_rows(table: TableSpec) -> int:
        return round_up(table.vocabulary_size, 8 * shards) // shards

    tables = list_tables(features)
    for names in _first_fit(features, _kind, local_rows, MAX_ROWS):
        name, members = _free_name(features, _short_name(names)), [tables[x] for x in names]
        limits = {x: getattr(members[0], x) for x in CAPACITIES[:2] if not members[1:]}
        stack = _describe(name, members, activation_mem_bytes_limit=_ACTIVATION_BYTES, **limits)
        features = _place(features, stack, shards, 1)
    return features
