"""The pooled gather. Both kernels give a line for each bag, with its sum in the first columns."""

from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.tpu_vector import runs
from sparse_nnx.kernels.tpu_vector.blocks import SIZE, Plan
from sparse_nnx.kernels.tpu_vector.pipeline import Inputs, Pipeline, place_of


class SlabGather(Pipeline):
    """For bags of one length. The first ids of a block's bags form a slab, and so on.

    Pooling then adds whole slabs. Padding fetches line 0, which is masked.
    """

    def __init__(
        self, plan: Plan, length: int, inputs: Inputs, out: Ref, pooled: Ref, semaphores: Ref
    ) -> None:
        super().__init__(plan, inputs)
        self._length, self._out, self._pooled, self._semaphores = length, out, pooled, semaphores

    def consume(self, block: Count) -> None:
        bags = self._pooled.shape[1]
        first, *rest = (slice(j * bags, (j + 1) * bags) for j in range(self._length))
        total = sum((self.lines(block, slab) for slab in rest), self.lines(block, first))
        self._pooled[place_of(block)] = self.fold(total)
        self._copy_out(block).start()

    def wait_for_writes(self, block: Count) -> None:
        self._copy_out(block).wait()

    def _copy_out(self, block: Count) -> Any:
        bags, place = self._pooled.shape[1], place_of(block)
        out = self._out.at[pl.ds(pl.multiple_of(block * bags, bags), bags)]
        return pltpu.make_async_copy(self._pooled.at[place], out, self._semaphores.at[place])


class RunGather(Pipeline):
    """For any bags, each of which is a run. `out` starts as zeros, which empty bags keep."""

    def __init__(
        self, plan: Plan, inputs: Inputs, out: Ref, pooled: Ref, semaphores: Ref, sums: runs.Sums
    ) -> None:
        super().__init__(plan, inputs)
        self._out, self._pooled, self._semaphores, self._sums = out, pooled, semaphores, sums
        sums.clear()

    def consume(self, block: Count) -> None:
        runs.add_up(self, block, [self._sums], [self.lines(block)])
        self._pooled[place_of(block)] = self.fold(self._sums.lines[...])
        pooled, semaphore = self._pooled.at[place_of(block)], self._semaphores.at[place_of(block)]
        self.for_each_target(
            block,
            self.header(block, SIZE),
            lambda i, bag: dma.start(dma.line(pooled, i), dma.line(self._out, bag), semaphore),
        )

    def wait_for_writes(self, block: Count) -> None:
        pooled, semaphore = self._pooled.at[place_of(block)], self._semaphores.at[place_of(block)]
        dma.wait_lines(pooled, semaphore, self.header(block, SIZE), self.plan.block)


def slab_kernel(plan: Plan, length: int, *refs: Ref) -> None:
    *inputs, out, buffers, pooled, semaphores = refs
    SlabGather(plan, length, Inputs._make([*inputs, buffers]), out, pooled, semaphores).run()


def run_kernel(plan: Plan, *refs: Ref) -> None:
    *inputs, _, out, buffers, pooled, semaphores, sums = refs
    RunGather(plan, Inputs._make([*inputs, buffers]), out, pooled, semaphores, sums).run()
