"""Launches the CUDA kernels. The struct that each takes is at the top of its file in src/."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx._arrays import round_up
from sparse_nnx._types import (
    COMPUTE_DTYPE,
    Arrays,
    Count,
    Flag,
    Packed,
    PyTree,
    RowIndices,
    Rows,
    Stored,
    Token,
)
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.backend import Backend, SortedPairs
from sparse_nnx.kernels.buckets import WIDTH, Found, Pairs
from sparse_nnx.kernels.cuda import launcher, nvrtc, source
from sparse_nnx.kernels.cuda.features import Features
from sparse_nnx.kernels.cuda.host_rows import HostRows
from sparse_nnx.kernels.cuda.launcher import Field, InPlace
from sparse_nnx.kernels.cuda.sort import Sorter, Unsorted
from sparse_nnx.kernels.cuda.source import RowShape
from sparse_nnx.kernels.cuda.tuning import Tuning
from sparse_nnx.kernels.entries import SortedEntries
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import ASSIGN, Rule
from sparse_nnx.kernels.update import Gradient, Update
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.stack import MAX_ROWS

_THREADS = 256  # In a block of finish_update, sum_norms and probe, as in src/.
_LANES_A_KEY = 8
_SECTOR_WORDS = 8  # A chunk of entries starts at a sector of memory.
_NORM_BLOCKS = 256
# The gradients that fit a parameter of 4 KiB, and one of 32 KiB, with room for 50 slots.
_GRADIENT_CAPACITIES = (224, 2000)


def _gradient_fields(gradient: Gradient) -> list[Field]:
    """The fields of src/update.cu from `count` on. Gradients that don't fit are joined."""
    values, most = [x.astype(gradient.dtype) for x in gradient.values], _GRADIENT_CAPACITIES[-1]
    if len(values) > most:
        rest = dataclasses.replace(gradient, values=values[most - 1 :])
        values[most - 1 :] = [jnp.concatenate(rest.padded_values())]
    starts = itertools.accumulate(map(len, values), initial=0)
    each: Iterable[Sequence[Field]] = (
        (x, start, x.shape[1]) for x, start in zip(values, starts, strict=False)
    )
    bags_each = len(values[0]) if len({*map(len, values)}) == 1 else 0
    return [len(values), bags_each, *itertools.chain.from_iterable(each)]


@dataclasses.dataclass(frozen=True)
class CudaBackend(Backend):
    """Kernels that read each feature's arrays where they are, in a few launches for all.

    Attributes:
      compile: turns a text into what the driver loads: an image for each kind of card.
    """

    skips_padding = True

    compile: Callable[[str], Sequence[bytes]] = nvrtc.for_attached_cards
    tuning: Tuning = dataclasses.field(default_factory=Tuning.from_environment)

    def _launch(
        self, text: str, kernel: str, blocks: int, threads: int, fields: Sequence[Field]
    ) -> list[Array]:
        return launcher.launch(kernel, self.compile(text), blocks, threads, fields)

    @property
    def _sorter(self) -> Sorter:
        return Sorter(self._launch, self.tuning)

    def as_one_shard(self, stored: Stored, batch_axes: int) -> Stored:
        return stored  # The kernels see plain memory, and XLA copies what is reshaped for them.

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        batches: Sequence[Batch],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        if storage.on_host:
            stored, batches = HostRows(self, self._launch, stored, storage).stage(batches)
        shape = RowShape(storage, storage.width, self.tuning.block, self.tuning.gather_loads)
        order, pooled = _longest_first(batches), []
        if len({batch.dtype for batch in batches}) > 1:  # A launch writes one type.
            batches = [batch.replace(dtype=FLOAT32) for batch in batches]
        for features in Features.split(self._launch, [batches[i] for i in order]):
            own = features.batches
            spans = [*map(shape.span, own)]
            bags = [
                shape.block // x if x else shape.block // shape.lanes * shape.rows_in_flight
                for x in spans
            ]
            blocks = [-(-x.count // a_block) for x, a_block in zip(own, bags, strict=True)]
            text = source.gather(shape, features.capacity, quantization, own[0].dtype)
            fields = [stored, *features.fields(blocks, spans, pools=True)]
            pooled += self._launch(text, "gather", sum(blocks), shape.block, fields)
        return [pooled[i] for i in np.argsort(order)]

    def dots(self, stored: Stored, storage: Storage, batch: Batch, queries: Rows) -> Array:
        if storage.on_host:
            stored, (batch,) = HostRows(self, self._launch, stored, storage).stage([batch])
        table, (bags, length) = batch.table, batch.ids.shape
        shape = RowShape(storage, table.width, self.tuning.block, self.tuning.gather_loads)
        fields: list[Field] = [
            stored,
            batch.ids,
            queries,
            jax.ShapeDtypeStruct((bags, length), COMPUTE_DTYPE),
        ]
        fields += [bags, length, table.offset, table.rows, table.invalid_ids == "nan"]
        blocks = shape.blocks(bags * -(-length // shape.rows_in_flight))
        return self._launch(source.dots(shape), "dots", blocks, shape.block, fields)[0]

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        if not storage.on_host:
            return super().read_packed(stored, storage, rows)
        buffer, indices = HostRows(self, self._launch, stored, storage).read_distinct(rows)
        return buffer[indices]

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        if not storage.on_host:
            return super().write_packed(stored, storage, rows, new)
        return HostRows(self, self._launch, stored, storage).write(rows, new)

    def read_lines(self, stored: Stored, storage: Storage, first: Count, count: int) -> Stored:
        if not storage.on_host:
            return super().read_lines(stored, storage, first, count)
        lines = first + jnp.arange(count, dtype=jnp.int32)
        return HostRows(self, self._launch, stored, storage.by_line).read(lines)

    def count(self, batches: Sequence[Batch]) -> Array:
        # This is the first launch of the sort, which XLA then runs once for both.
        parts = self._sorter.make_entries(batches).id_counts
        # XLA merges the launches that read one array, but not those that read one scalar of it.
        return jax.lax.optimization_barrier(jnp.concatenate(parts).sum(axis=0, dtype=jnp.int32))

    def token(self, arrays: Sequence[Array]) -> Token:
        images = self.compile(source.plain("token.cu"))
        fields = [jax.ShapeDtypeStruct((), jnp.uint32)]
        return launcher.launch("token", images, 1, 32, fields, after=arrays)[0]

    def sort(self, batches: Sequence[Batch]) -> SortedEntries:
        return self._sorter.sort(self._sorter.make_entries(batches))

    def sort_pairs(self, keys: Sequence[Array], bits: Sequence[int], values: PyTree) -> SortedPairs:
        def sort_one(key: Array, bits: int) -> tuple[Array, Array]:
            pairs = key.view(jnp.int32), jnp.arange(len(key), dtype=jnp.int32), None
            found, order, *_ = self._sorter.sort(Unsorted(pairs, bits))
            return found.view(jnp.uint32), order

        # The sort is stable, so the least significant key goes first.
        found, order = sort_one(keys[-1], bits[-1])
        for key, width in reversed(list(zip(keys[:-1], bits[:-1], strict=True))):
            found, moves = sort_one(key[order], width)
            order = order[moves]
        rest, values = jax.tree.map(lambda x: x[order], (list(keys[1:]), values))
        return [found, *rest], order, values

    def _for_each_row(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        gradient: Gradient,
        rule_code: str,
        words: Array | None = None,
        enabled: Flag = True,
    ) -> Arrays:
        """Sums each row's gradient, and runs a rule's code on it. See src/update.cu."""
        tuning, (rows, bags, weights, _) = self.tuning, gradient.entries
        shape = RowShape(storage, gradient.width, tuning.block, tuning.update_loads)
        chunk = min(tuning.chunk, round_up(max(1, len(rows) // tuning.teams), _SECTOR_WORDS))
        chunks, gradients = -(-len(rows) // chunk), _gradient_fields(gradient)
        capacity = _GRADIENT_CAPACITIES[len(gradient.values) > _GRADIENT_CAPACITIES[0]]
        text = source.update(shape, capacity, rule_code, gradient.dtype)
        shared = rows, bags, weights, None if enabled is True else jnp.asarray(enabled), words
        partial = jax.ShapeDtypeStruct((chunks, shape.padded), COMPUTE_DTYPE)
        fields = [*shared, partial, partial, *map(InPlace, arrays), len(rows), chunk, *gradients]
        heads, tails, *arrays = self._launch(
            text, "update", shape.blocks(chunks), shape.block, fields
        )
        fields = [*shared, heads, tails, *map(InPlace, arrays), len(rows), chunk, 0]
        threads = shape.lanes if shape.lanes > 32 else _THREADS
        blocks = -(-chunks * shape.lanes // threads)
        return tuple(self._launch(text, "finish_update", blocks, threads, fields))

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return source.can_express(program)

    def run(self, arrays: Sequence[Stored], update: Update, program: Program) -> Arrays:
        code = source.rule_code(program, update.rule, update.storages)
        words = update.scalar_words(program)
        return self._for_each_row(
            arrays, update.storage, update.gradient, code, words, update.enabled
        )

    def sum_runs(self, gradient: Gradient) -> Rows:
        storage = Storage.of_width(gradient.width, tight=True)
        zeros = jnp.zeros((len(gradient.entries.rows), storage.stride), COMPUTE_DTYPE)
        (sums,) = self.update([zeros], Update(storage, gradient, Rule(ASSIGN, gradient.width)))
        return sums[:, : gradient.width]

    def norms(self, gradient: Gradient, starts: Sequence[int]) -> tuple[Array, Array]:
        rows, storage = gradient.entries.rows, Storage.of_width(gradient.width, tight=True)
        zeros, code = jnp.zeros(len(rows), COMPUTE_DTYPE), source.read("squares.cuh")
        (squares,) = self._for_each_row([zeros], storage, gradient, code)
        parts = max(1, min(_NORM_BLOCKS // len(starts), len(rows) // _THREADS))
        types = [jax.ShapeDtypeStruct((len(starts), parts), x) for x in (COMPUTE_DTYPE, jnp.int32)]
        fields = [rows, squares, np.array([*starts, MAX_ROWS], np.int32), *types, len(rows), parts]
        text, blocks = source.plain("norms.cu"), len(starts) * parts
        sums, distinct = self._launch(text, "sum_norms", blocks, _THREADS, fields)
        return sums.sum(axis=1), distinct.sum(axis=1, dtype=jnp.int32)

    def probe(
        self, stored: Stored, pairs: Pairs, keys: Keys, now: Array | None = None
    ) -> tuple[Stored, Found]:
        count, result = keys.low.size, jax.ShapeDtypeStruct(keys.shape, jnp.int32)
        fields: list[Field] = [stored if now is None else InPlace(stored), pairs]
        fields += [keys.low, keys.high, now, result, result, count, stored.size // WIDTH]
        blocks = -(-count * _LANES_A_KEY // _THREADS)
        *written, states, cells = self._launch(
            source.plain("probe.cu"), "probe", blocks, _THREADS, fields
        )
        return written[0] if written else stored, Found(states, cells)


def _longest_first(batches: Sequence[Batch]) -> list[int]:
    """An order in which long bags start early, so that they don't hold up the end of a launch.

    Ragged batches keep their order, since the gather then shares the check of their offsets.
    """
    if any(batch.offsets is not None for batch in batches):
        return list(range(len(batches)))
    return sorted(range(len(batches)), key=lambda i: -batches[i].ids.shape[1])
