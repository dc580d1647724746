"""The pooled gather: a stream whose sums are written out as they are."""

from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.tpu.stream import Buffers, Plan, Stream


class _Gather(Stream):
    def __init__(self, out: Ref, semaphores: Ref, *stream: Ref) -> None:
        super().__init__(*stream)
        self._out, self._semaphores = out, semaphores

    def make_room(self, block: Count) -> None:
        self.wait_for_writes(block - 2)

    def begin(self, block: Count) -> None:
        sums, semaphore = self.buffers.sums.at[block & 1], self._semaphores.at[block & 1]
        self.for_each_line(
            block,
            lambda i, line: dma.start(dma.line(sums, i), dma.line(self._out, line), semaphore),
        )

    def wait_for_writes(self, block: Count) -> None:
        sums, semaphore = self.buffers.sums.at[block & 1], self._semaphores.at[block & 1]
        dma.wait_lines(sums, semaphore, self.size(block), self.plan.block)


def gather_kernel(
    plan: Plan,
    counts: Ref,
    entries: Ref,
    table: Ref,
    _: Ref,
    out: Ref,
    buffers: Buffers,
    semaphores: Ref,
) -> None:
    """`out` starts as zeros, which is what bags without an entry keep."""
    _Gather(out, semaphores, plan, counts, entries, table, buffers).run()
