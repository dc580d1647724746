"""Turns stacked table specs, and a mesh, into the `Stack`s that the lower layers work on."""

from collections.abc import Sequence

import numpy as np

from sparse_nnx._types import AnyMesh, BackendName
from sparse_nnx.kernels.registry import check_storage, has_host_memory
from sparse_nnx.optim.adam import AdamWOptimizerSpec
from sparse_nnx.specs.table import CAPACITIES, TableSpec
from sparse_nnx.storage.array import BFLOAT16, FLOAT32
from sparse_nnx.storage.rounding import bfloat16_bounds
from sparse_nnx.storage.stack import MAX_ROWS, MAX_SHARD_ROWS, Stack, Table, count_shards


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
        skips_zero_gradients=spec.optimizer is not None and spec.optimizer.replaces_rows(),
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
    if stack.shard_rows > MAX_ROWS:
        raise ValueError(
            f"Stack {stack.name!r} would put {stack.shard_rows:,} rows on one device, more than "
            f"int32 can address: the limit is {MAX_SHARD_ROWS:,}. Shard it over more devices, "
            "or make smaller stacks."
        )
    return stack
