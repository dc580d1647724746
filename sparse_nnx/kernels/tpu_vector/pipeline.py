"""The pipeline under every kernel: fetch a line for each entry, and hand blocks of them on.

In a gather the sources are table rows. In an update they are the bags' gradients. Each turn of the
loop works on four blocks at once:

    block i      its record is copied to SMEM, and its fields to VMEM
    block i - 1  a DMA is started for each entry's source line
    block i - 2  those lines are summed, and the results' DMAs are started
    block i - 4  those DMAs are awaited, which frees its buffers
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.tpu_vector import words
from sparse_nnx.kernels.tpu_vector.blocks import COUNT, PART, WEIGHT, Plan
from sparse_nnx.storage.array import FLOAT32, LANES, Storage
from sparse_nnx.storage.quantization import quantize

RING = 4
"""How many blocks a buffer has room for. Block `i` uses place `i % RING`."""
_RECORDS = 8


def word_type(storage: Storage) -> DTypeLike:
    return jnp.float32 if storage.dtype == FLOAT32 else jnp.uint32


def ring(plan: Plan, dtype: DTypeLike = jnp.float32) -> pl.MemoryRef:
    """A buffer with a line for each entry of `RING` blocks."""
    return pltpu.VMEM((RING, plan.block, plan.sum_width), dtype)


def place_of(block: Count) -> Count:
    return block & (RING - 1)


class Buffers(NamedTuple):
    """Scratch memory. The fields are transposed, so that each entry's lie beside its line."""

    records: Ref
    record_semaphores: Ref
    fields: Ref
    field_semaphores: Ref
    square_fields: Ref
    columns: Ref
    sources: Ref
    source_semaphores: Ref

    @classmethod
    def shapes(cls, plan: Plan) -> "Buffers":
        return cls(
            pltpu.SMEM((_RECORDS * plan.words,), jnp.int32),
            pltpu.SemaphoreType.DMA((_RECORDS,)),
            pltpu.VMEM((RING, plan.fields, plan.block), jnp.int32),
            pltpu.SemaphoreType.DMA((RING,)),
            pltpu.VMEM((LANES, plan.block), jnp.int32),
            pltpu.VMEM((plan.block, LANES), jnp.int32),
            pltpu.VMEM((2, plan.block, plan.storage.line_width), word_type(plan.storage)),
            pltpu.SemaphoreType.DMA((2,)),
        )


class Inputs(NamedTuple):
    """What every kernel takes: the three arrays of `Blocks`, the sources, and scratch memory."""

    bounds: Ref
    records: Ref
    fields: Ref
    source: Ref
    buffers: Buffers


class Pipeline(abc.ABC):
    """One core's run of the pipeline, inside a kernel."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self._inputs, self._buffers = plan, inputs, inputs.buffers

    def prepare(self, block: Count) -> None:  # noqa: B027
        """Called a turn before `consume`, to start further reads."""

    @abc.abstractmethod
    def consume(self, block: Count) -> None:
        """Called when a block's lines have come. It starts the DMAs of the results."""

    @abc.abstractmethod
    def wait_for_writes(self, block: Count) -> None:
        """Waits for those DMAs."""

    def run(self) -> None:
        core = pl.program_id(0)
        first, end = self._inputs.bounds[core], self._inputs.bounds[core + 1]
        stages = {0: self._request, 4: self.wait_for_writes, 1: self._fetch, 2: self._arrive}

        def turn(i: Array, _: None) -> None:
            for lag, stage in stages.items():
                pl.when((i - lag >= first) & (i - lag < end))(functools.partial(stage, i - lag))

        jax.lax.fori_loop(first, end + max(stages), turn, None)

    def header(self, block: Count, which: int) -> Count:
        return self._buffers.records[self._record(block) + 2 * self.plan.block + which]

    def for_each_target(self, block: Count, count: Count, visit: Callable[..., None]) -> None:
        """Calls `visit(number of the run, its target line)`."""
        self._for_each_line(self._record(block) + self.plan.block, count, visit)

    def field(self, which: int, entries: slice = slice(None)) -> Array:
        """`[entries, 1]`: a field of the block that is being consumed."""
        return self._buffers.columns[entries, :][:, which : which + 1]

    def own_lanes(self, entries: slice = slice(None)) -> Array:
        """Which lanes of each entry's line are those of its row. Padding has none."""
        part, storage = self.field(PART, entries), self.plan.storage
        lanes = jax.lax.broadcasted_iota(jnp.int32, (len(part), storage.line_width), 1)
        if storage.row_multiple > storage.rows_per_line:
            part = jnp.where(part >= storage.rows_per_line, part - storage.rows_per_line, part)
        return part == lanes >> (storage.stride - 1).bit_length()

    def lines(self, block: Count, entries: slice = slice(None)) -> Array:
        """Each entry's row, decoded and weighted, in its own lanes of a line of zeros."""
        plan, own, planes = self.plan, self.own_lanes(entries), []
        fetched = self._buffers.sources[block & 1, entries, :]
        for x in words.decode(plan.storage, fetched, self.field(PART, entries)):
            x = quantize(x, plan.quantization)
            if plan.weighted:
                x *= jax.lax.bitcast_convert_type(self.field(WEIGHT, entries), jnp.float32)
            # Selecting, unlike a product with a mask, keeps a NaN in its own row.
            planes.append(jnp.where(own, x, 0.0))
        return jnp.concatenate(planes, axis=1)

    def fold(self, x: Array) -> Array:
        """Adds up the rows of each line, and leaves the sum in the first."""
        for bit in range(self.plan.storage.rows_per_line.bit_length() - 1):
            x += pltpu.roll(x, x.shape[1] - (self.plan.storage.stride << bit), 1)
        return x

    def _record(self, block: Count) -> Count:
        return (block & (_RECORDS - 1)) * self.plan.words

    def _for_each_line(self, first: Count, count: Count, visit: Callable[..., None]) -> None:
        records = self._buffers.records
        dma.unrolled(
            count, self.plan.unroll, lambda i, _: visit(i.after(), records[i.after(first)]), None
        )

    def _copy_record(self, block: Count) -> Any:
        size = self.plan.words
        return pltpu.make_async_copy(
            self._inputs.records.at[pl.ds(pl.multiple_of(block * size, size), size)],
            self._buffers.records.at[pl.ds(pl.multiple_of(self._record(block), size), size)],
            self._buffers.record_semaphores.at[block & (_RECORDS - 1)],
        )

    def _copy_fields(self, block: Count) -> Any:
        return pltpu.make_async_copy(
            self._inputs.fields.at[block],
            self._buffers.fields.at[place_of(block)],
            self._buffers.field_semaphores.at[place_of(block)],
        )

    def _request(self, block: Count) -> None:
        self._copy_record(block).start()
        self._copy_fields(block).start()

    def _fetch(self, block: Count) -> None:
        self._copy_record(block).wait()
        source, buffer = words.as_words(self._inputs.source), self._buffers.sources.at[block & 1]
        semaphore = self._buffers.source_semaphores.at[block & 1]

        def start(i: Count, line: Count) -> None:
            dma.start(dma.line(source, line), dma.line(buffer, i), semaphore)

        self._for_each_line(self._record(block), self.header(block, COUNT), start)
        self.prepare(block)

    def _arrive(self, block: Count) -> None:
        buffers = self._buffers
        self._copy_fields(block).wait()
        buffers.square_fields[: self.plan.fields, :] = buffers.fields[place_of(block)]
        buffers.columns[...] = buffers.square_fields[...].T
        dma.wait_lines(
            buffers.sources.at[block & 1],
            buffers.source_semaphores.at[block & 1],
            self.header(block, COUNT),
            self.plan.block,
        )
        self.consume(block)
