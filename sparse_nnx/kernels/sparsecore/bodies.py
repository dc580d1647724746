"""The kernel bodies. Targets, which are bags or distinct rows, are dealt to workers in chunks.

A worker sums the source rows of a chunk's entries, then writes the sums out or updates with them.
No target is in two chunks, so workers share nothing that they write.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx.kernels.pallas.dma import Index, Ref
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.sparsecore.launch import Launcher, can_skip
from sparse_nnx.storage.quantization import QuantizationConfig, quantize

_Vector = tuple[Array, pl.Slice]  # A row of a buffer, and one register's worth of its columns.
RECORD = 16  # Words in the smallest DMA, and at least a vector.


class Work(NamedTuple):
    """Entries in order of target, and the rows that they name.

    Attributes:
      records: for each chunk, its first entry, the next chunk's, and how many chunks have any.
    """

    records: Ref
    sources: Ref
    targets: Ref
    weights: Ref
    rows: Ref

    @classmethod
    def of(
        cls,
        size: int,
        count: int,
        sources: Array,
        targets: Array,
        weights: Array | None,
        rows: Array,
    ) -> "Work":
        """For `count` targets, in chunks of `size`. Padding has a source of -1."""
        chunks = -(-count // size)
        starts = jnp.searchsorted(targets, size * jnp.arange(chunks + 1, dtype=jnp.int32))
        used = jnp.where(sources >= 0, targets // size + 1, 0).max()
        records = jnp.stack([starts[:-1], starts[1:], jnp.full(chunks, used)], axis=1)
        weights = jnp.ones(len(sources), jnp.float32) if weights is None else weights
        sources, targets, weights = (
            pad_to(x, (round_up(len(x), size),)) for x in (sources, targets, weights)
        )
        return cls(
            pad_to(records.astype(jnp.int32), (chunks, RECORD)).ravel(),
            sources,
            targets,
            weights,
            rows,
        )


class Scratch(NamedTuple):
    """A worker's memory. Buffers that are read a word at a time have a vector to spare."""

    record: Ref
    wanted: Ref
    sources: Ref
    targets: Ref
    weights: Ref
    fetched: Ref
    sums: Ref
    arrays: Sequence[Ref]
    words: Ref

    @classmethod
    def shapes(cls, size: int, width: int, arrays: int = 0, words: int = RECORD) -> "Scratch":
        def rows() -> pl.MemoryRef:
            return pltpu.VMEM((size, width), jnp.float32)

        ints = [pltpu.VMEM((n,), jnp.int32) for n in (RECORD, size, size + RECORD, size + RECORD)]
        weights = pltpu.VMEM((size + RECORD,), jnp.float32)
        held = [rows() for _ in range(arrays)]
        return cls(
            ints[0],
            ints[1],
            ints[2],
            ints[3],
            weights,
            rows(),
            rows(),
            held,
            pltpu.VMEM((words,), jnp.int32),
        )


def _for_vectors(lanes: int, shape: Sequence[int], visit: Callable[[_Vector], None]) -> None:
    @pl.loop(0, shape[0])
    def _(row: Array) -> None:
        pl.loop(0, shape[1], step=lanes)(lambda column: visit((row, pl.ds(column, lanes))))


def _for_chunks(
    worker: Array,
    launcher: Launcher,
    work: Work,
    scratch: Scratch,
    quantization: QuantizationConfig | None,
    consume: Callable[[pl.Slice], None],
) -> None:
    """Calls `consume(slice of targets)` for each of this worker's chunks, with its sums ready."""
    lanes, (size, width) = launcher.lanes, scratch.sums.shape

    def read_record(chunk: Index) -> Array:
        pltpu.sync_copy(
            work.records.at[pl.ds(pl.multiple_of(chunk * RECORD, RECORD), RECORD)],  # type: ignore[arg-type]
            scratch.record,
        )
        return scratch.record[pl.ds(0, lanes)]

    def clear(where: _Vector) -> None:
        scratch.sums[where] = jnp.zeros(lanes, jnp.float32)

    def add_entry(i: Array, first_target: Array) -> None:
        source, target, weight = (
            ref[pl.ds(i, lanes)][0] for ref in (scratch.sources, scratch.targets, scratch.weights)
        )

        @pl.when(source >= 0)
        def _() -> None:
            @pl.loop(0, width, step=lanes, unroll=min(8, width // lanes))
            def _(column: Array) -> None:
                row = quantize(scratch.fetched[i, pl.ds(column, lanes)], quantization)
                scratch.sums[target - first_target, pl.ds(column, lanes)] += weight * row

    def add_block(start: Array, low: Array, high: Array, first_target: Array) -> None:
        """Adds those of the `size` entries from `start` that lie in `[low, high)`."""
        buffers = (scratch.sources, scratch.targets, scratch.weights)
        for array, buffer in zip(work[1:4], buffers, strict=True):
            pltpu.sync_copy(array.at[pl.ds(start, size)], buffer.at[pl.ds(0, size)])

        @pl.loop(0, size, step=lanes)
        def _(i: Array) -> None:
            position = start + i + jax.lax.iota(jnp.int32, lanes)
            mine = (position >= low) & (position < high)
            wanted = jnp.where(mine, scratch.sources[pl.ds(i, lanes)], -1)
            scratch.wanted[pl.ds(i, lanes)] = wanted if can_skip(width) else jnp.maximum(wanted, 0)

        launcher.move_rows(work.rows, scratch.wanted, scratch.fetched, write=False)
        inside = jnp.maximum(low - start, 0), jnp.minimum(high - start, size)
        pl.loop(*inside)(lambda i: add_entry(i, first_target))

    @pl.loop(worker, read_record(0)[2], step=launcher.workers)
    def _(chunk: Array) -> None:
        record, first = read_record(chunk), pl.multiple_of(chunk * size, size)
        low, high = record[0], record[1]
        _for_vectors(lanes, (size, width), clear)
        blocks = pl.loop(low & -size, high, step=size)
        blocks(lambda start: add_block(pl.multiple_of(start, size), low, high, first))
        consume(pl.ds(first, size))


def gather_body(
    quantization: QuantizationConfig | None,
    worker: Array,
    launcher: Launcher,
    inputs: Sequence[Ref],
    updated: Sequence[Ref],
    scratch: Scratch,
) -> None:
    """The pooled gather. Its inputs are a `Work`, and its result must start as zeros."""

    def write(bags: pl.Slice) -> None:
        pltpu.sync_copy(scratch.sums, updated[0].at[bags])

    _for_chunks(worker, launcher, Work(*inputs), scratch, quantization, write)


def _repeat_first_row(lanes: int, scratch: Scratch) -> None:
    """Fills the unused end of a chunk with its first row and gradient, whose writes then agree."""
    size, width = scratch.sums.shape
    first = scratch.wanted[pl.ds(0, lanes)][0]

    @pl.loop(0, size, step=lanes)
    def _(i: Array) -> None:
        rows = scratch.sources[pl.ds(i, lanes)] = scratch.wanted[pl.ds(i, lanes)]
        scratch.wanted[pl.ds(i, lanes)] = jnp.where(rows < 0, first, rows)

    @pl.loop(0, size)
    def _(i: Array) -> None:
        @pl.when(scratch.sources[pl.ds(i, lanes)][0] < 0)
        def _() -> None:
            @pl.loop(0, width, step=lanes)
            def _(column: Array) -> None:
                scratch.sums[i, pl.ds(column, lanes)] = scratch.sums[0, pl.ds(column, lanes)]


def update_body(
    program: Program,
    width: int,
    worker: Array,
    launcher: Launcher,
    inputs: Sequence[Ref],
    updated: Sequence[Ref],
    scratch: Scratch,
) -> None:
    """The fused update. It takes the distinct rows, the rule's scalars as vectors, and a `Work`."""
    (distinct, words, *work), lanes = inputs, launcher.lanes
    pltpu.sync_copy(words, scratch.words)

    def apply(where: _Vector) -> None:
        old = [buffer[where] for buffer in scratch.arrays]
        scalars = [scratch.words[pl.ds(j, lanes)] for j in range(0, words.shape[0], RECORD)]
        new = program.trace([scratch.sums[where], *old], scalars)
        real = where[1].start + jax.lax.iota(jnp.int32, lanes) < width
        for buffer, before, after in zip(scratch.arrays, old, new, strict=True):
            buffer[where] = jnp.where(real, after, before)

    def update(targets: pl.Slice) -> None:
        pltpu.sync_copy(distinct.at[targets], scratch.wanted)
        if not can_skip(scratch.sums.shape[1]):
            _repeat_first_row(lanes, scratch)
        for array, buffer in zip(updated, scratch.arrays, strict=True):
            launcher.move_rows(array, scratch.wanted, buffer, write=False)
        _for_vectors(lanes, (scratch.sums.shape[0], round_up(width, lanes)), apply)
        for array, buffer in zip(updated, scratch.arrays, strict=True):
            launcher.move_rows(array, scratch.wanted, buffer, write=True)

    _for_chunks(worker, launcher, Work(*work), scratch, None, update)
