"""Prepares work for the SparseCore bodies, on the storage that every backend uses."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import COMPUTE_DTYPE, Arrays, Rows, Stored
from sparse_nnx.kernels.entries import (
    Entries,
    distinct_rows,
    in_units,
    within_units,
)
from sparse_nnx.kernels.long_sums import SequentialBackend, Sorted
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.sparsecore.bodies import RECORD, Scratch, Work, gather_body, update_body
from sparse_nnx.kernels.sparsecore.launch import Launcher, OnChip
from sparse_nnx.kernels.xla import pool
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

# Narrower rows move in units of this width, and XLA picks them out.
_UNIT = Storage.of_width(RECORD)
_LOWERED = set(
    "spread add sub mul div max min neg abs sign sqrt rsqrt exp log tanh lt le gt ge eq ne and or "
    "select_n".split()
)


def _cost(entries: int, stride: int, arrays: int) -> pl.CostEstimate:
    moved = 4 * entries * (stride * (1 + 2 * arrays) + 3)
    return pl.CostEstimate(flops=2 * entries * stride, transcendentals=0, bytes_accessed=moved)


@dataclasses.dataclass(frozen=True)
class SparseCoreBackend(SequentialBackend):
    """Rules that are elementwise and lower on the subcores are fused; others run in XLA."""

    launcher: Launcher

    @classmethod
    def for_current_chip(cls) -> "SparseCoreBackend":
        chip = pltpu.get_tpu_info().sparse_core if pltpu.is_tpu_device() else None
        if chip is None:
            raise ValueError(
                "backend='sparsecore' needs a TPU v5p, v6e or TPU7x; use backend='tpu' on others. "
                "To compile ahead of time, name the chip with jax.sharding.use_abstract_mesh."
            )
        return cls(
            OnChip(chip.num_cores * chip.num_subcores, chip.num_lanes, chip.vmem_capacity_bytes)
        )

    def _chunk(self, stride: int, buffers: int) -> int:
        """The most rows, a power of two up to one indirect DMA's 128, that fill half the memory."""
        fitting = self.launcher.memory // 2 // (4 * stride * buffers)
        if fitting < RECORD // 2:
            raise ValueError(
                f"Rows of {stride} columns are too wide for a SparseCore. Use backend='tpu'."
            )
        return min(128, max(RECORD, 1 << (fitting.bit_length() - 1)))

    def pool(
        self,
        stored: Stored,
        storage: Storage,
        entries: Entries,
        quantization: QuantizationConfig | None,
    ) -> Rows:
        stride = storage.stride
        if stride < RECORD:
            units = Entries.single(entries.rows // (RECORD // stride))
            (found,) = self.pool_groups(stored, _UNIT, [units], quantization)
            return pool(storage.unpack(within_units(found, storage, entries.rows)), entries)
        size, table = self._chunk(stride, 2), storage.by_row(stored)
        work = Work.of(
            size, entries.count, entries.rows, entries.bag_of_entry(), entries.weights, table
        )
        (pooled,) = self.launcher(
            functools.partial(gather_body, quantization),
            work,
            [jnp.zeros((round_up(entries.count, size), stride), COMPUTE_DTYPE)],
            Scratch.shapes(size, stride),
            name="sparse_nnx_sparsecore_gather",
            cost_estimate=_cost(len(entries.rows), stride, 0),
        )
        return pooled[:, : storage.width]

    def put(self, stored: Stored, storage: Storage, rows: Array, new: Array) -> Array:
        if storage.stride < RECORD:
            rows, new = in_units(
                storage, RECORD, rows, new, lambda units: self.take(stored, _UNIT, units)
            )
            storage = _UNIT
        return super().put(stored, storage, rows, new)

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        per_row = any(spec.per_row for spec in rule.array_specs)
        return storage.stride >= RECORD and not per_row and program.vector_ops <= _LOWERED

    def run_sorted(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        entries: Sorted,
        values: Rows,
        rule: Rule,
        program: Program,
        words: Array,
    ) -> Arrays:
        rows, bags, weights = entries
        distinct, number = distinct_rows(rows)
        stride, count = storage.stride, len(rows)
        size, grads = self._chunk(stride, 2 + len(arrays)), values
        grads = pad_to(grads, (len(grads), stride))
        work = Work.of(
            size,
            count,
            jnp.where(rows < 0, -1, bags),
            jnp.where(rows < 0, round_up(count, size), number),
            weights,
            grads,
        )
        updated = self.launcher(
            functools.partial(update_body, program, rule.width),
            [pad_to(distinct, (round_up(count, size),), -1), jnp.repeat(words, RECORD), *work],
            [*map(storage.by_row, arrays)],
            Scratch.shapes(size, stride, len(arrays), len(words) * RECORD),
            name=f"sparse_nnx_sparsecore_update_{rule.name}",
            cost_estimate=_cost(count, stride, len(arrays)),
        )
        return tuple(new.reshape(old.shape) for new, old in zip(updated, arrays, strict=True))
