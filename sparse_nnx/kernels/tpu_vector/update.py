"""The fused update. A run is the entries for one line of the table.

Each entry fetches its bag's gradient, which is repeated along a line, and keeps its own row's
lanes. The runs' sums then lie as the table's lines do, and the rule runs on all their rows at once.

A per-row slot is too narrow for DMA. XLA reads its values into the entries' fields, and scatters
the new ones, which the kernel leaves in an array `[block, row of the line, run]`.

Two bfloat16 lines share their words, so one launch updates the even lines and another the odd.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.pallas.lanes import RowLanes, lines_at_a_time, write_row_values
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.tpu_vector import runs, words
from sparse_nnx.kernels.tpu_vector.blocks import ROW_VALUES, SIZE, Plan
from sparse_nnx.kernels.tpu_vector.pipeline import RING, Inputs, Pipeline, place_of, ring, word_type
from sparse_nnx.storage.array import LANES, Storage
from sparse_nnx.storage.rounding import round_stochastically


class UpdateBuffers(NamedTuple):
    """Scratch memory beside the pipeline's.

    Attributes:
      lines: those of the table, and of each slot that is not per-row.
      touches: if a line has several rows, one sum that counts the entries of each.
    """

    lines: Sequence[Ref]
    read_semaphores: Ref
    write_semaphores: Ref
    gradients: runs.Sums
    row_values: Sequence[runs.Sums]
    touches: Sequence[runs.Sums]
    new_row_values: Ref

    @classmethod
    def shapes(cls, plan: Plan, storages: Sequence[Storage]) -> "UpdateBuffers":
        k, arrays = plan.storage.rows_per_line, len(storages)
        return cls(
            [ring(plan, word_type(storage)) for storage in storages],
            pltpu.SemaphoreType.DMA((arrays, RING)),
            pltpu.SemaphoreType.DMA((arrays, RING)),
            runs.Sums.shapes(plan),
            [runs.Sums.shapes(plan, jnp.int32) for _ in range(plan.row_values)],
            [runs.Sums.shapes(plan, jnp.int32)] * (k > 1),
            pltpu.VMEM((k, plan.block), jnp.int32),
        )


class _Update(Pipeline):
    def __init__(
        self,
        plan: Plan,
        rule: Rule,
        program: Program,
        half: int | None,
        inputs: Inputs,
        scalars: Ref,
        outputs: Sequence[Ref],
        own: UpdateBuffers,
    ) -> None:
        super().__init__(plan, inputs)
        self._rule, self._program, self._half = rule, program, half
        self._scalars, self._own = scalars, own
        self._arrays, self._row_slots = outputs[: len(own.lines)], outputs[len(own.lines) :]
        self._sums = [own.gradients, *own.row_values, *own.touches]
        for sums in self._sums:
            sums.clear()

    def _move(self, block: Count, write: bool) -> None:
        semaphores = self._own.write_semaphores if write else self._own.read_semaphores
        place = place_of(block)

        def start(i: Count, line: Count) -> None:
            for a, (array, buffer) in enumerate(zip(self._arrays, self._own.lines, strict=True)):
                is_paired = buffer.dtype != jnp.float32
                ends = (
                    dma.line(words.as_words(array), line >> 1 if is_paired else line),
                    dma.line(buffer.at[place], i),
                )
                dma.start(ends[write], ends[not write], semaphores.at[a, place])

        self.for_each_target(block, self.header(block, SIZE), start)

    def _wait(self, block: Count, semaphores: Ref) -> None:
        place, size = place_of(block), self.header(block, SIZE)
        for a, buffer in enumerate(self._own.lines):
            dma.wait_lines(buffer.at[place], semaphores.at[a, place], size, self.plan.block)

    def prepare(self, block: Count) -> None:
        self._move(block, write=False)

    def consume(self, block: Count) -> None:
        own, lanes = self._own, self.own_lanes()
        integers = [self.field(ROW_VALUES + i) for i in range(len(own.row_values))]
        integers += [jnp.int32(1)] * len(own.touches)
        values = [self.lines(block), *(jnp.where(lanes, x, 0) for x in integers)]
        runs.add_up(self, block, self._sums, values)
        self._wait(block, own.read_semaphores)
        step = min(self.plan.block, lines_at_a_time(self.plan.storage))

        def chunk(i: Array, _: None) -> None:
            self._apply(place_of(block), pl.ds(pl.multiple_of(i * step, step), step))

        chunks = (self.header(block, SIZE) + step - 1) >> (step.bit_length() - 1)
        jax.lax.fori_loop(jnp.int32(0), chunks, chunk, None)
        self._move(block, write=True)
        for sums, out in zip(own.row_values, self._row_slots, strict=True):
            by_lane = sums.lines[:, :LANES].T
            write_row_values(by_lane, self.plan.storage, own.new_row_values, out.at[block])

    def wait_for_writes(self, block: Count) -> None:
        self._wait(block, self._own.write_semaphores)

    def _apply(self, place: Count, part: pl.Slice) -> None:
        """Runs the rule on some lines, in place."""
        own, specs = self._own, self._rule.array_specs
        gradient = own.gradients.lines[part, :]
        lanes = RowLanes(gradient.shape, self.plan.storage.stride, self._rule.width)
        lines, row_values = iter(own.lines), iter(own.row_values)
        places = [
            (next(row_values).lines, (part,)) if spec.per_row else (next(lines), (place, part))
            for spec in specs
        ]
        old = [
            jax.lax.bitcast_convert_type(ref[index], spec.dtype if spec.per_row else ref.dtype)
            for (ref, index), spec in zip(places, specs, strict=True)
        ]
        scalars = [
            jnp.full(gradient.shape, self._scalars[j]) for j in range(self._scalars.shape[0])
        ]
        paired = [i for i, x in enumerate(old) if x.dtype == jnp.uint32]
        values = [
            words.half_of(x, self._half == 1) if i in paired else x for i, x in enumerate(old)
        ]
        new = self._program.trace([gradient, *values], scalars, lanes.reduce)
        for i, seed in zip(paired, scalars[len(scalars) - len(paired) :], strict=True):
            rounded = round_stochastically(new[i], values[i], lanes.column, seed)
            new[i] = words.with_half(old[i], self._half == 1, rounded)
        touched = lanes.real & (own.touches[0].lines[part, :] != 0) if own.touches else lanes.real
        for (ref, index), before, after in zip(places, old, new, strict=True):
            ref[index] = jax.lax.bitcast_convert_type(jnp.where(touched, after, before), ref.dtype)


def update_kernel(
    plan: Plan, rule: Rule, program: Program, half: int | None, scalars: Ref, *refs: Ref
) -> None:
    """`refs` are the inputs, the arrays, those again as results, per-row results, and buffers."""
    *operands, buffers, own = refs
    inputs, outputs = Inputs._make([*operands[:4], buffers]), operands[4 + len(own.lines) :]
    _Update(plan, rule, program, half, inputs, scalars, outputs, own).run()
