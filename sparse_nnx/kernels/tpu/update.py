"""The fused update: a stream whose sums are the gradients of table lines.

For each block it reads the touched lines of the table and its slots, runs the rule on all their
rows at once, keeps the old values of untouched rows, and writes the lines back.

A per-row slot is too narrow for DMA. XLA reads its values into the entries, and scatters the new
ones, which the kernel leaves in an array `[block, row of the line, place in the block]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._types import Count
from sparse_nnx.kernels.entries import run_numbers, run_starts
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.pallas.lanes import RowLanes, lines_at_a_time, write_row_values
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.tpu.stream import Plan, Stream
from sparse_nnx.storage.array import LANES


class UpdateBuffers(NamedTuple):
    """Scratch memory beside the stream's."""

    lines: Sequence[Ref]
    read_semaphores: Ref
    write_semaphores: Ref
    scalars: Sequence[Ref]

    @classmethod
    def shapes(cls, plan: Plan, arrays: int) -> "UpdateBuffers":
        return cls(
            [plan.lines() for _ in range(arrays)],
            pltpu.SemaphoreType.DMA((arrays, 2)),
            pltpu.SemaphoreType.DMA((arrays, 2)),
            [pltpu.VMEM((plan.storage.rows_per_line, plan.block), jnp.int32)]
            * bool(plan.row_values),
        )


def scalar_places(plan: Plan, rows: Array) -> tuple[Array, ...]:
    """Where the kernel leaves the new per-row value for each of the sorted rows."""
    k, size = plan.storage.rows_per_line, len(rows)
    starts = run_starts(rows // k)
    number, position = run_numbers(starts), jnp.arange(size, dtype=jnp.int32)
    later = jnp.append(jnp.where(starts, position, size)[1:], size)
    following = jax.lax.cummin(later, reverse=True)  # The first entry of the next line.
    # A line is complete in the block where the next begins, and the last in the flushing block.
    is_last = following >= (rows >= 0).sum(dtype=jnp.int32)
    block = jnp.where(is_last, -(-following // plan.block), following // plan.block)
    carried = jnp.append(0, number[plan.block - 1 :: plan.block])
    return block, rows % k, jnp.where(is_last, 0, number - carried.at[block].get(mode="clip"))


class _Update(Stream):
    def __init__(
        self,
        rule: Rule,
        program: Program,
        words: Ref,
        outputs: Sequence[Ref],
        own: UpdateBuffers,
        *stream: Ref,
    ) -> None:
        super().__init__(*stream)
        self._rule, self._program, self._words, self._own = rule, program, words, own
        self._arrays, self._scalars = outputs[: len(own.lines)], outputs[len(own.lines) :]

    def _move(self, block: Count, write: bool) -> None:
        semaphores = self._own.write_semaphores if write else self._own.read_semaphores

        def start(i: Count, line: Count) -> None:
            for a, (array, buffer) in enumerate(zip(self._arrays, self._own.lines, strict=True)):
                ends = dma.line(array, line), dma.line(buffer.at[block & 1], i)
                dma.start(ends[write], ends[not write], semaphores.at[a, block & 1])

        self.for_each_line(block, start)

    def _wait(self, block: Count, semaphores: Ref) -> None:
        for a, buffer in enumerate(self._own.lines):
            half = block & 1
            dma.wait_lines(
                buffer.at[half], semaphores.at[a, half], self.size(block), self.plan.block
            )

    def begin(self, block: Count) -> None:
        self.wait_for_writes(block - 2)
        self._move(block, write=False)

    def finish(self, block: Count) -> None:
        self._wait(block, self._own.read_semaphores)
        step = min(self.plan.block, lines_at_a_time(self.plan.storage))

        def chunk(i: Array, _: None) -> None:
            self._apply((block & 1, pl.ds(pl.multiple_of(i * step, step), step), slice(None)))

        chunks = (self.size(block) + step - 1) >> (step.bit_length() - 1)
        jax.lax.fori_loop(jnp.int32(0), chunks, chunk, None)
        self._move(block, write=True)
        for row_values, out in zip(self.buffers.spread, self._scalars, strict=False):
            by_lane = row_values[block & 1, : self.plan.block, :LANES].T
            write_row_values(by_lane, self.plan.storage, self._own.scalars[0], out.at[block])

    def wait_for_writes(self, block: Count) -> None:
        self._wait(block, self._own.write_semaphores)

    def _apply(self, where: tuple[Count, pl.Slice, slice]) -> None:
        """Runs the rule on some lines, in place."""
        gradient, specs = self.buffers.sums[where], self._rule.array_specs
        lanes = RowLanes(gradient.shape, self.plan.storage.stride, self._rule.width)
        real = lanes.real
        lines, row_values = iter(self._own.lines), iter(self.buffers.spread)
        refs = [next(row_values if spec.per_row else lines) for spec in specs]
        old = [
            jax.lax.bitcast_convert_type(ref[where], spec.dtype)
            for ref, spec in zip(refs, specs, strict=True)
        ]
        words = [jnp.full(gradient.shape, self._words[j]) for j in range(self._words.shape[0])]
        new = self._program.trace([gradient, *old], words, lanes.reduce)
        touched = real & (next(row_values)[where] != 0) if self.plan.flags_rows else real
        for ref, before, after in zip(refs, old, new, strict=True):
            ref[where] = jax.lax.bitcast_convert_type(jnp.where(touched, after, before), ref.dtype)


def update_kernel(
    plan: Plan,
    rule: Rule,
    program: Program,
    counts: Ref,
    words: Ref,
    entries: Ref,
    gradients: Ref,
    *refs: Ref,
) -> None:
    """`refs` are the arrays, the same again as results, the per-row results, and the buffers."""
    *arrays, buffers, own = refs
    outputs = arrays[len(own.lines) :]
    _Update(rule, program, words, outputs, own, plan, counts, entries, gradients, buffers).run()
