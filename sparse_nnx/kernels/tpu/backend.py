"""Prepares entries for the TensorCore kernels, sizes their blocks and launches them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from sparse_nnx._types import COMPUTE_DTYPE, Arrays, PyTree, Rows, Stored
from sparse_nnx.kernels.backend import Values, put_scalars, take_scalars
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.long_sums import SequentialBackend, Sorted
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.tpu.gather import gather_kernel
from sparse_nnx.kernels.tpu.stream import Buffers, Plan, in_blocks
from sparse_nnx.kernels.tpu.update import UpdateBuffers, scalar_places, update_kernel
from sparse_nnx.storage.array import LANES, Storage
from sparse_nnx.storage.quantization import QuantizationConfig

_MIB = 2**20
_BLOCKS_TO_OVERLAP = 8
_UNLOWERED = {"expm1"}  # By Mosaic.


def result_type(shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result, complete enough for use inside `shard_map`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


@dataclasses.dataclass(frozen=True)
class TpuBackend(SequentialBackend):
    """The defaults suit the chip with the least memory.

    Attributes:
      interpret: `True` or `InterpretParams` runs the kernels on the host.
      block: fixes the entries in a block, instead of sizing it by memory.
      least_block: the smallest block to use otherwise.
    """

    vmem_bytes: int = 16 * _MIB
    smem_bytes: int = _MIB
    unroll: int = 16
    interpret: bool | pltpu.InterpretParams = False
    block: int | None = None
    least_block: int = LANES

    @classmethod
    def for_current_chip(cls) -> "TpuBackend":
        if not pltpu.is_tpu_device():  # Compiling ahead of time, without a mesh to name the chip.
            return cls()
        chip = pltpu.get_tpu_info()
        # XLA keeps its own operands in VMEM too, so the kernels claim a quarter.
        return cls(chip.vmem_capacity_bytes // 4, chip.smem_capacity_bytes)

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
            raise ValueError(
                f"Rows of {plan.storage.width} columns are too wide for this TPU's vector memory. "
                "Split the table by columns, or pass backend='xla'."
            )
        block = max(self.least_block, min(by_vmem, by_smem, entries // _BLOCKS_TO_OVERLAP))
        return dataclasses.replace(plan, block=self.block or 1 << (block.bit_length() - 1))

    def _launch(
        self,
        kernel: Callable[..., None],
        name: str,
        scalars: Values,
        inputs: Values,
        aliased: Values,
        extra: Sequence[jax.ShapeDtypeStruct],
        scratch: PyTree,
        cost: pl.CostEstimate,
    ) -> list[Array]:
        """Runs a kernel once. `aliased` are updated in place, and `extra` are further results."""
        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        results = [*(result_type(x.shape) for x in aliased), *extra]
        first = len(scalars) + len(inputs)
        with jax.enable_x64(False):  # Mosaic has no 64-bit types.
            return pl.pallas_call(
                kernel,
                name=name,
                out_shape=results,
                in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)] * len(scalars)
                + [in_hbm] * (len(inputs) + len(aliased)),
                out_specs=[in_hbm] * len(results),
                scratch_shapes=scratch,
                input_output_aliases={first + i: i for i in range(len(aliased))},
                # Every row was checked against its table before it became an entry.
                compiler_params=pltpu.CompilerParams(
                    disable_bounds_checks=True, vmem_limit_bytes=self.vmem_bytes
                ),
                cost_estimate=cost,
                interpret=self.interpret,
            )(*scalars, *inputs, *aliased)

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
        (pooled,) = self._launch(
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
        return not program.vector_ops & _UNLOWERED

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
        results = self._launch(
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
