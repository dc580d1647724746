"""The pipeline under every TensorCore kernel: fetch a line for each entry, and sum them by target.

In a gather the sources are table rows and the targets are bags. In an update the sources are the
bags' gradients and the targets are table rows. Entries come in order of target, in blocks, and
each turn of the loop works on four blocks at once:

    block i      its entries are copied to SMEM
    block i - 1  a DMA is started for each entry's source line
    block i - 2  those lines are summed by target line, and the sink begins with the sums
    block i - 3  the sink finishes

A block's last line may go on in the next block, so it is carried over in registers, and an empty
block at the end flushes it. Every target line therefore reaches the sink once, and complete.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.pallas.dma import Position, Ref
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantize

_SOURCE, _TARGET, _WEIGHT = range(3)
_OpenLine = tuple[Count, list[Array]]  # The target line still being summed, and its sums so far.
_TILE = 1024  # A DMA moves whole tiles of a 1-D array.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static shape of a stream.

    Attributes:
      block: entries in a block; a power of two.
      weighted: whether entries have weights.
      row_values: how many values of per-row slots each entry brings. Each is spread over the
        lanes of its target row.
      flags_rows: whether to record which rows of a line have an entry.
      gaps: whether padding may come anywhere, not just at the end.
    """

    storage: Storage
    block: int
    unroll: int
    weighted: bool
    row_values: int = 0
    flags_rows: bool = False
    gaps: bool = False
    quantization: QuantizationConfig | None = None

    @property
    def fields(self) -> int:
        return 2 + self.weighted + self.row_values

    @property
    def words(self) -> int:
        """The length of a block's record. It is 1-D, as tiled indices cost 3 bundles a row."""
        return round_up(self.fields * self.block, _TILE)

    def lines(self, dtype: DTypeLike = jnp.float32, spare: int = 0) -> pl.MemoryRef:
        """A double buffer with a line for each entry of a block."""
        return pltpu.VMEM((2, self.block + spare, self.storage.line_width), dtype)


class Buffers(NamedTuple):
    """Scratch memory. Buffers of sums have room for the carried line."""

    entries: Ref
    entry_semaphores: Ref
    sources: Ref
    source_semaphores: Ref
    sums: Ref
    spread: Sequence[Ref]  # The row values, then the flags of touched rows.
    targets: Ref  # The line that each sum is for.
    sizes: Ref  # How many complete sums each of the last four blocks had.

    @classmethod
    def shapes(cls, plan: Plan) -> "Buffers":
        return cls(
            pltpu.SMEM((3 * plan.words,), jnp.int32),
            pltpu.SemaphoreType.DMA((3,)),
            plan.lines(),
            pltpu.SemaphoreType.DMA((2,)),
            plan.lines(spare=8),
            [plan.lines(jnp.int32, spare=8) for _ in range(plan.row_values + plan.flags_rows)],
            pltpu.SMEM((2 * (plan.block + 1),), jnp.int32),
            pltpu.SMEM((4,), jnp.int32),
        )


def in_blocks(plan: Plan, sources: Array, *fields: Array) -> tuple[Array, Array]:
    """The kernel's view of entries: how many each block has, and their words by block and field.

    The counts end with 0, for the flushing block, and with the number of blocks worth visiting.
    """
    size = round_up(len(sources), plan.block)
    words = [
        pad_to(jax.lax.bitcast_convert_type(x, jnp.int32), (size,), -1).reshape(-1, plan.block)
        for x in (sources, *fields)
    ]
    counts = (words[0] >= 0).sum(axis=1, dtype=jnp.int32)
    used = jnp.where(counts > 0, jnp.arange(1, len(counts) + 1, dtype=jnp.int32), 0).max()
    records = pad_to(jnp.concatenate(words, axis=1), (len(counts), plan.words))
    return jnp.concatenate([counts, jnp.stack([0 * used, used])]), records.ravel()


class Stream(abc.ABC):
    """One run of the pipeline, inside a kernel. Subclasses are the sinks."""

    def __init__(
        self, plan: Plan, counts: Ref, entries: Ref, source: Ref, buffers: Buffers
    ) -> None:
        self.plan, self.buffers = plan, buffers
        self._counts, self._entries, self._source = counts, entries, source
        self._shift = plan.storage.rows_per_line.bit_length() - 1
        self._blocks = counts[counts.shape[0] - 1]

    def make_room(self, block: Count) -> None:  # noqa: B027
        """Called before a block's sums overwrite those of two blocks earlier."""

    @abc.abstractmethod
    def begin(self, block: Count) -> None:
        """Called once a block's sums are ready."""

    def finish(self, block: Count) -> None:  # noqa: B027
        """Called a turn later."""

    @abc.abstractmethod
    def wait_for_writes(self, block: Count) -> None:
        """Waits for what was written for a block. Called for the last two when all is done."""

    def size(self, block: Count) -> Count:
        """How many lines a block has for the sink; none for the two before the first."""
        return self.buffers.sizes[block & 3]

    def for_each_line(self, block: Count, visit: Callable[[Count, Count], None]) -> None:
        """Calls `visit(place in the block's buffers, target line)`."""
        first = (block & 1) * (self.plan.block + 1)
        targets = self.buffers.targets
        dma.unrolled(
            self.size(block),
            self.plan.unroll,
            lambda i, _: visit(i.after(), targets[i.after(first)]),
            None,
        )

    def run(self) -> None:
        last = self._blocks  # The flushing block.
        for i in range(4):
            self.buffers.sizes[i] = jnp.int32(0)

        def turn(i: Array, carry: _OpenLine) -> _OpenLine:
            pl.when(i < last)(lambda: self._copy_entries(i).start())
            pl.when((i >= 1) & (i <= last))(lambda: self._fetch(i - 1))
            due = (i >= 2) & (i <= last + 2)
            carry = jax.lax.cond(due, lambda: self._sum(i - 2, carry), lambda: carry)
            pl.when(i >= 3)(lambda: self.finish(i - 3))
            return carry

        shape = (1, self.plan.storage.line_width)
        spread = [jnp.zeros(shape, jnp.int32) for _ in self.buffers.spread]
        nothing = (jnp.int32(-1), [jnp.zeros(shape, jnp.float32), *spread])
        jax.lax.fori_loop(jnp.int32(0), last + 4, turn, nothing)
        jax.lax.fori_loop(last - 1, last + 1, lambda block, _: self.wait_for_writes(block), None)

    def _copy_entries(self, block: Count) -> Any:
        slot, words = jax.lax.rem(block, jnp.int32(3)), self.plan.words
        return pltpu.make_async_copy(
            self._entries.at[pl.ds(pl.multiple_of(block * words, words), words)],
            self.buffers.entries.at[pl.ds(pl.multiple_of(slot * words, words), words)],
            self.buffers.entry_semaphores.at[slot],
        )

    def _field_starts(self, block: Count) -> list[Array]:
        first = jax.lax.rem(block, jnp.int32(3)) * self.plan.words
        return [first + field * self.plan.block for field in range(self.plan.fields)]

    def _reader(self, block: Count) -> Callable[[int, Position], Count]:
        starts = self._field_starts(block)
        return lambda field, i: self.buffers.entries[i.after(starts[field])]

    def _close_gaps(self, block: Count) -> None:
        """Moves a block's real entries to its front, so that later loops never meet padding."""
        starts, read = self._field_starts(block), self._reader(block)

        def move(i: Position, kept: Count) -> Count:
            words = [read(field, i) for field in range(self.plan.fields)]
            for start, word in zip(starts, words, strict=True):
                self.buffers.entries[start + kept] = word
            return kept + (words[_SOURCE] >= 0).astype(jnp.int32)

        dma.unrolled(jnp.int32(self.plan.block), self.plan.unroll, move, jnp.int32(0))

    def _fetch(self, block: Count) -> None:
        self._copy_entries(block).wait()
        count, read = self._counts[block], self._reader(block)
        if self.plan.gaps:
            pl.when((count > 0) & (count < self.plan.block))(lambda: self._close_gaps(block))
        buffer = self.buffers.sources.at[block & 1]
        semaphore = self.buffers.source_semaphores.at[block & 1]

        def start(i: Position, _: None) -> None:
            source = dma.line(self._source, read(_SOURCE, i) >> self._shift)
            dma.start(source, dma.line(buffer, i.after()), semaphore)

        dma.unrolled(count, self.plan.unroll, start, None)

    def _sum(self, block: Count, carry: _OpenLine) -> _OpenLine:
        plan, buffers, half = self.plan, self.buffers, block & 1
        count, read = self._counts[block], self._reader(block)
        k, stride = plan.storage.rows_per_line, plan.storage.stride
        lanes = jax.lax.broadcasted_iota(jnp.int32, (1, plan.storage.line_width), 1)
        row_of_lane = lanes >> (stride.bit_length() - 1)

        def store(place: dma.Index, line: Count, values: Sequence[Array]) -> None:
            buffers.targets[half * (plan.block + 1) + place] = line
            for ref, value in zip([buffers.sums, *buffers.spread], values, strict=True):
                ref[half, pl.ds(place, 1), :] = value

        def add(
            i: Position, state: tuple[Count, Count, list[Array]]
        ) -> tuple[Count, Count, list[Array]]:
            place, previous, old = state
            target = read(_TARGET, i)
            line = target >> self._shift
            row = quantize(buffers.sources[half, pl.ds(i.after(), 1), :], plan.quantization)
            if plan.weighted:
                row *= jax.lax.bitcast_convert_type(read(_WEIGHT, i), jnp.float32)
            words = [read(_WEIGHT + plan.weighted + index, i) for index in range(plan.row_values)]
            spread = [
                jnp.full(row.shape, word, jnp.int32) for word in words + [1] * plan.flags_rows
            ]
            old = [jnp.where(line == previous, x, jnp.zeros_like(x)) for x in old]
            if k > 1:
                row = pltpu.roll(row, ((target - read(_SOURCE, i)) & (k - 1)) * stride, 1)
            new = [old[0] + row, *spread]
            if k > 1:  # Selecting, unlike a product with a mask, keeps a NaN in its own row.
                mine = row_of_lane == target & (k - 1)
                new = [jnp.where(mine, x, y) for x, y in zip(new, old, strict=True)]
            place += (line != previous).astype(jnp.int32)
            store(place, line, new)
            return place, line, new

        self.make_room(block)
        dma.wait_lines(
            buffers.sources.at[half], buffers.source_semaphores.at[half], count, plan.block
        )
        store(0, *carry)
        first = jnp.where(carry[0] < 0, jnp.int32(-1), jnp.int32(0))
        place, last_line, sums = dma.unrolled(count, plan.unroll, add, (first, *carry))
        buffers.sizes[block & 3] = jnp.maximum(place + (block == self._blocks).astype(jnp.int32), 0)
        self.begin(block)
        return last_line, sums
