"""Prepares entries for the TensorCore kernels, sizes their blocks and launches them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._types import COMPUTE_DTYPE, Arrays, Rows, Stored
from sparse_nnx.kernels.backend import put_scalars, take_scalars
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.long_sums import SequentialBackend, Sorted
from sparse_nnx.kernels.pallas.launch import UNLOWERED, Launcher, result_type, too_wide
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.tpu.gather import gather_kernel
from sparse_nnx.kernels.tpu.stream import Buffers, Plan, in_blocks
from sparse_nnx.kernels.tpu.update import UpdateBuffers, scalar_places, update_kernel
from sparse_nnx.storage.array import LANES, Storage
from sparse_nnx.storage.quantization import QuantizationConfig

_BLOCKS_TO_OVERLAP = 8


@dataclasses.dataclass(frozen=True)
class TpuBackend(Launcher, SequentialBackend):
    """Kernels that add one row at a time, on one core.

    Attributes:
      block: fixes the entries in a block, instead of sizing it by memory.
      least_block: the smallest block to use otherwise.
    """

    block: int | None = None
    least_block: int = LANES

    @classmethod
    def for_current_chip(cls) -> "TpuBackend":
        return cls(**cls.memory_of_current_chip())

    @classmethod
    def on_host(cls) -> "TpuBackend":
        return cls(unroll=1, interpret=True, least_block=2)  # Small blocks compile sooner there.

    def _plan(self, entries: int, buffers: int, **fields: Any) -> Plan:
        """The largest block that fits half the memory, and still leaves blocks to overlap."""
        plan = Plan(block=0, unroll=self.unroll, **fields)
        lines = 2 * (2 + plan.row_values + plan.flags_rows + buffers)
        by_vmem = self.vmem_bytes // 2 // (4 * lines * plan.storage.line_width)
        by_smem = self.smem_bytes // 2 // (4 * (3 * plan.fields + 2))
        if by_vmem < LANES // 2:
            raise too_wide(plan.storage.width)
        block = max(self.least_block, min(by_vmem, by_smem, entries // _BLOCKS_TO_OVERLAP))
        return dataclasses.replace(plan, block=self.block or 1 << (block.bit_length() - 1))

    def pool(
        self,
        stored: Stored,
        storage: Storage,
        entries: Entries,
        quantization: QuantizationConfig | None,
    ) -> Rows:
        size, weights = len(entries.rows), [] if entries.weights is None else [entries.weights]
        plan = self._plan(
            size, 0, storage=storage, weighted=bool(weights), gaps=True, quantization=quantization
        )
        counts, blocks = in_blocks(plan, entries.rows, entries.bag_of_entry(), *weights)
        zeros = jnp.zeros(storage.shape(entries.count), COMPUTE_DTYPE)
        (pooled,) = self.launch(
            functools.partial(gather_kernel, plan),
            "sparse_nnx_gather",
            [counts],
            [blocks, stored],
            [zeros],
            [],
            [Buffers.shapes(plan), pltpu.SemaphoreType.DMA((2,))],
            pl.CostEstimate(
                flops=2 * size * storage.line_width,
                transcendentals=0,
                bytes_accessed=4 * (size * storage.line_width + blocks.size + zeros.size),
            ),
        )
        return storage.decode(pooled)

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return not program.vector_ops & UNLOWERED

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
        per_row = [spec.per_row for spec in rule.array_specs]
        lines = [x for x, is_per_row in zip(arrays, per_row, strict=True) if not is_per_row]
        slots = [x for x, is_per_row in zip(arrays, per_row, strict=True) if is_per_row]
        plan = self._plan(
            len(rows),
            len(lines),
            storage=storage,
            weighted=weights is not None,
            row_values=len(slots),
            flags_rows=storage.rows_per_line > 1,
        )
        fields = [
            rows,
            *([] if weights is None else [weights]),
            *(take_scalars(x, rows) for x in slots),
        ]
        counts, blocks = in_blocks(plan, jnp.where(rows < 0, -1, bags), *fields)
        elements = len(rows) * storage.line_width
        results = self.launch(
            functools.partial(update_kernel, plan, rule, program),
            f"sparse_nnx_update_{rule.name}",
            [counts, words],
            [blocks, storage.encode(values)],
            lines,
            [result_type((len(counts) - 1, storage.rows_per_line, plan.block), jnp.int32)]
            * len(slots),
            [Buffers.shapes(plan), UpdateBuffers.shapes(plan, len(lines))],
            pl.CostEstimate(
                flops=elements * (2 + len(program.instructions)),
                transcendentals=elements * sum("sqrt" in i.op for i in program.instructions),
                bytes_accessed=4 * (elements * (1 + 2 * len(lines)) + blocks.size),
            ),
        )
        new_lines, new_slots = iter(results), iter(results[len(lines) :])

        def updated(array: Stored, is_per_row: bool) -> Stored:
            if not is_per_row:
                return next(new_lines)
            bits = next(new_slots).at[scalar_places(plan, rows)].get(mode="clip")
            return put_scalars(array, rows, jax.lax.bitcast_convert_type(bits, array.dtype))

        return tuple(map(updated, arrays, per_row))
