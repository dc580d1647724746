"""The interface of a backend, and the parts of it that follow from the others."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import round_up, sum_segments
from sparse_nnx._types import (
    Arrays,
    Count,
    Packed,
    PyTree,
    RowIndices,
    Rows,
    Stored,
    Token,
)
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets, cells
from sparse_nnx.kernels.buckets import Found, Pairs
from sparse_nnx.kernels.cells import CellRequest, Placed
from sparse_nnx.kernels.entries import (
    SortedEntries,
    count_up_to,
    distinct_rows,
    only_if,
    range_of_row,
    run_starts,
    sort_by_key,
)
from sparse_nnx.kernels.program import Program, compile_rule
from sparse_nnx.kernels.rule import ADD, ASSIGN, Rule
from sparse_nnx.kernels.search import Best, Search, scan
from sparse_nnx.kernels.update import Gradient, Sorted, Update
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.hashes import hash_rows
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.rounding import round_stochastically
from sparse_nnx.storage.stack import MAX_ROWS

COMBINERS = ("sum", "mean", "sqrtn")
"""In the order of the enum `Combiner` in the C++ and CUDA sources."""

Result = TypeVar("Result")
SortedPairs: TypeAlias = tuple[Sequence[Array], Int32[Array, " n"], PyTree]


def take_scalars(slot: Array, rows: RowIndices) -> Array:
    """Reads a per-row slot. Padding gives any value."""
    return slot.ravel().at[jnp.maximum(rows, 0)].get(mode="promise_in_bounds")


def put_scalars(slot: Array, rows: RowIndices, values: Array) -> Array:
    """Writes a per-row slot, skipping padding. Repeated rows must bring equal values."""
    flat = slot.ravel()  # A TPU is reported to write row 0 for -1, but skips a row past the end.
    return (
        flat.at[jnp.where(rows < 0, flat.size, rows)].set(values, mode="drop").reshape(slot.shape)
    )


def set_distinct(array: Array, rows: RowIndices, new: Array) -> Array:
    """Overwrites the leading columns of rows that are distinct and rising, and then -1s.

    Each -1 gets an index of its own past the end, so that all are still sorted and unique. They
    must be positive int32, which JAX casts indices to. Where there are too few such numbers, they
    share one, and XLA is not told that they are unique.
    """
    unique = len(array) + len(rows) <= MAX_ROWS
    spare = len(array) + jnp.arange(len(rows), dtype=jnp.int32) * int(unique)
    return array.at[jnp.where(rows < 0, spare, rows), : new.shape[1]].set(
        new, mode="drop", indices_are_sorted=True, unique_indices=unique
    )


def token_from_elements(arrays: Sequence[Array]) -> Token:
    """The bits of one element of each array, combined."""
    token = jnp.uint32(0)
    for x in arrays:
        one = x.sum() if any(_meshes.spec_of(x)) else x[(0,) * x.ndim]
        token |= jax.lax.bitcast_convert_type(one.real.astype(jnp.float32), jnp.uint32)
    return token


class Backend(abc.ABC):
    """Operations on the stored arrays of one shard.

    Batches are flat and never empty, and arrive one by one, as users gave them. Id `i` of a batch
    is row `batch.table.offset + i` of the array. Arrays are updated in place when the caller's
    buffers allow it.

    Attributes:
      skips_padding: whether padding costs its kernels next to nothing. If not, they need as much
        time and memory for it as for a row.
      has_fixed_shapes: whether its kernels must keep the shapes that a TPU's compiler accepted.
    """

    skips_padding: ClassVar[bool] = False
    has_fixed_shapes: ClassVar[bool] = False

    @abc.abstractmethod
    def gather(
        self,
        stored: Stored,
        storage: Storage,
        batches: Sequence[Batch],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        """For each batch, its pooled bags: `[batch.count, batch.table.width]`.

        They are in the batch's `dtype` if the kernels can write it, and otherwise in float32.
        """

    def dots(self, stored: Stored, storage: Storage, batch: Batch, queries: Rows) -> Array:
        """For padded bags, the dot product of each id's row with its bag's query."""
        (rows,) = self.gather(stored, storage, [batch.unpooled().flat()])
        return (rows.reshape(*batch.ids.shape, batch.table.width) * queries[:, None]).sum(axis=-1)

    @abc.abstractmethod
    def sort(self, batches: Sequence[Batch]) -> Sorted:
        """The batches' valid ids in order of row. It needs no gradient, and reads no table."""

    @abc.abstractmethod
    def sum_runs(self, gradient: Gradient) -> Rows:
        """Sums by row, for `SortedEntries` whose rows are numbered from 0 without gaps."""

    def gradient(self, batches: Sequence[Batch], values: Sequence[Rows], width: int) -> Gradient:
        """Sorts the batches, and pairs them with the gradients of their bags."""
        for batch, own in zip(batches, values, strict=True):
            chex.assert_shape(own, (batch.count, None))
        return Gradient(self.sort(batches), values, width)

    def count(self, batches: Sequence[Batch]) -> Int32[Array, "2"]:
        """How many of the batches' ids are rows, and how many are invalid."""
        counts = jnp.array([[batch.count_valid(), batch.count_invalid()] for batch in batches])
        return counts.sum(axis=0, dtype=jnp.int32)

    def token(self, arrays: Sequence[Array]) -> Token:
        """A scalar that XLA can't compute before the arrays. See `ops.ordering`."""
        return token_from_elements(arrays)

    def sort_pairs(self, keys: Sequence[Array], bits: Sequence[int], values: PyTree) -> SortedPairs:
        """Sorts arrays by some keys. Equal ones keep their order.

        Args:
          keys: uint32 arrays, the most significant first.
          bits: how many each key has.
          values: arrays to move along with the keys.

        Returns:
          The sorted keys, the position that each came from, and the values in that order.
        """
        order = jnp.arange(len(keys[0]), dtype=jnp.int32)
        *keys, order = jax.lax.sort([*keys, order], num_keys=len(keys), is_stable=True)
        return keys, order, jax.tree.map(lambda x: x[order], values)

    def move(self, values: Array, positions: Int32[Array, " n"]) -> Array:
        """`result[positions[i]] = values[i]`, for positions from 0 up without gaps or repeats.

        A value whose position is `len(values)` is dropped, and the end of the result is anything.
        """
        return jnp.zeros_like(values).at[positions].set(values, mode="drop")

    def positions_of(self, flags: Bool[Array, " n"]) -> tuple[Count, Int32[Array, " n"]]:
        """How many flags are set, and their positions, followed by any positions."""
        totals, positions = self.running_sums(flags), jnp.arange(len(flags), dtype=jnp.int32)
        return totals[-1], self.move(positions, jnp.where(flags, totals - 1, len(flags)))

    def running_sums(self, values: Array) -> Int32[Array, " n"]:
        """The cumulative sums of flags or of int32."""
        return jnp.cumsum(values, dtype=jnp.int32)

    def count_up_to(self, rising: Int32[Array, " m"], values: Int32[Array, "*n"]) -> Array:
        """For each value, how many of some rising numbers are at most that."""
        return count_up_to(rising, values)

    def before_buffers(self, nbytes: int, tree: PyTree) -> PyTree:
        """Returns `tree`, after which about `nbytes` of temporary buffers will be in use."""
        return tree

    def as_one_shard(self, stored: Stored, batch_axes: int) -> Stored:
        """An ensemble's array, with the rows of its members one after another."""
        return stored.reshape(-1, *stored.shape[batch_axes + 1 :])

    def scatter_add(self, stored: Stored, storage: Storage, gradient: Gradient) -> Stored:
        """The array with a gradient added."""
        return self.update([stored], Update(storage, gradient, Rule(ADD, storage.width)))[0]

    def sum_by_row(self, gradient: Gradient, storage: Storage, rows: int) -> Rows:
        """`[rows, width]`: the gradient of a small float32 array, with zeros in untouched rows."""
        zeros = jnp.zeros(storage.shape(round_up(rows, storage.row_multiple)), storage.dtype)
        return storage.decode(self.scatter_add(zeros, storage, gradient))[:rows]

    def update(self, arrays: Sequence[Stored], update: Update) -> Arrays:
        """The new weights and slots, in the order of `update.storages`."""
        rule, storage, storages = update.rule, update.storage, update.storages
        program = compile_rule(rule, update.hyperparameters)
        if program is not None and self.fuses(program, rule, storage):
            return self.run(arrays, update, program)
        rows, grads = self.merge(update.gradient)
        rows = only_if(update.enabled, rows)

        def read(x: Stored, own: Storage) -> Array:
            return (
                take_scalars(x, rows) if own.per_row else self.take(x, own, rows)[:, : rule.width]
            )

        def apply() -> Arrays:
            old = [*map(read, arrays, storages)]
            new = list(rule.on_rows(grads, old, update.hyperparameters))
            column = jax.lax.broadcasted_iota(jnp.int32, new[0].shape, 1)
            for i, seed in update.seeds.items():
                new[i] = round_stochastically(new[i], old[i], column, seed)
            return tuple(new)

        return tuple(
            put_scalars(x, rows, new) if own.per_row else self.put(x, own, rows, new)
            for x, new, own in zip(arrays, self.finished(rows, apply), storages, strict=True)
        )

    def finished(self, rows: RowIndices, read: Callable[[], Result]) -> Result:
        """Runs `read()`, which reads `rows` of some arrays, to its end before any later write.

        Otherwise XLA may fuse a read into work that follows the array's update, and then has to
        copy the whole array.
        """
        return jax.lax.optimization_barrier(read())

    def merge(self, gradient: Gradient) -> tuple[RowIndices, Rows]:
        """The distinct rows in rising order, then -1s, and the summed gradient of each."""
        entries: SortedEntries = gradient.entries
        unique, number = distinct_rows(entries.rows)
        numbered = entries._replace(rows=jnp.where(entries.rows < 0, -1, number))
        return unique, self.sum_runs(dataclasses.replace(gradient, entries=numbered))

    def norms(self, gradient: Gradient, starts: Sequence[int]) -> tuple[Array, Array]:
        """For each range of rows, the squared norm of its gradient, and its distinct rows."""
        rows, sums = self.merge(gradient)
        ranges = range_of_row(starts, rows)
        squares = sum_segments((sums * sums).sum(axis=1, keepdims=True), ranges, len(starts))
        ends = jnp.searchsorted(
            ranges, jnp.arange(len(starts) + 1, dtype=jnp.int32), method="scan_unrolled"
        )
        return squares[:, 0], jnp.diff(ends).astype(jnp.int32)

    def take(self, stored: Stored, storage: Storage, rows: RowIndices) -> Array:
        """The given rows."""
        batch = Batch.of_rows(rows, storage.rows_of(stored), storage.width)
        return self.gather(stored, storage, [batch])[0]

    def put(self, stored: Stored, storage: Storage, rows: RowIndices, new: Rows) -> Stored:
        """Overwrites the leading columns of the distinct rows that `merge` gave."""
        width = new.shape[1]
        batch = Batch.of_rows(rows, storage.rows_of(stored), width)
        gradient = self.gradient([batch], [new], width)
        return self.update([stored], Update(storage, gradient, Rule(ASSIGN, width)))[0]

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        """Rows as they are stored. Padding gives any row."""
        rows = jnp.maximum(rows, 0)
        return storage.by_row(stored).at[rows].get(mode="promise_in_bounds")

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        """Overwrites the leading elements of rows that are distinct and rising, and then -1s."""
        if storage.per_row:
            return put_scalars(stored, rows, new)
        return set_distinct(storage.by_row(stored), rows, new).reshape(stored.shape)

    def assign(self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed) -> Stored:
        """Overwrites rows that come in any order. Of repeated ones the last wins."""
        rows, order = sort_by_key(rows, [jnp.arange(len(rows), dtype=jnp.int32)], stable=True)
        rows, order = sort_by_key(jnp.where(run_starts(rows[::-1])[::-1], rows, -1), [order])
        return self.write_packed(stored, storage, rows, new[order])

    def hash_rows(self, stored: Stored, storage: Storage, rows: RowIndices, width: Count) -> Array:
        """A uint32 for each row, from its first `width` columns. Padding gives any value."""
        return hash_rows(storage, self.read_packed(stored, storage, rows), width)

    def probe(
        self, stored: Stored, pairs: Pairs, keys: Keys, now: Array | None = None
    ) -> tuple[Stored, Found]:
        """Seeks each key in its pair of a vocabulary's buckets.

        If `now` is given, which has a time for each key, the cells that are found get those times.
        """
        found = self.finished(pairs, lambda: buckets.search(stored, pairs, keys))
        if now is not None:
            stored = buckets.write(stored, pairs, found.cell, {buckets.TIME: now})
        return stored, found

    def place(
        self, stored: Stored, pairs: Pairs, keys: Keys, request: CellRequest
    ) -> tuple[Stored, Placed]:
        """Stores distinct keys in their pairs of buckets, as if one after another.

        In each turn, those go that are the first of the waiting ones in both their buckets.
        """
        nowhere = stored.size // buckets.WIDTH

        def turn(state: tuple[Stored, Array, Placed]) -> tuple[Stored, Array, Placed]:
            stored, is_waiting, placed = state
            wanted = jnp.where(is_waiting[:, None], pairs, nowhere).ravel().astype(jnp.uint32)
            (wanted,), order, _ = self.sort_pairs([wanted], [nowhere.bit_length()], ())
            is_first = self.move(run_starts(wanted).astype(jnp.int32), order).reshape(-1, 2) > 0
            goes = is_waiting & is_first.all(axis=1)
            own, new = self.finished(
                pairs, lambda: cells.choose(buckets.Cells.read(stored, pairs), keys, request)
            )
            stored = cells.write(stored, pairs, keys, request.time, own, new, goes)
            placed = jax.tree.map(functools.partial(jnp.where, goes), new, placed)
            return stored, is_waiting & ~goes, placed

        zeros = jnp.zeros_like(request.state)
        start = stored, pairs[:, 0] >= 0, Placed(zeros - 1, zeros, zeros)
        stored, _, placed = jax.lax.while_loop(lambda state: state[1].any(), turn, start)
        return stored, placed

    def best_rows(self, stored: Stored, storage: Storage, search: Search) -> Best:
        """The scores and the rows that a search finds."""
        return scan(functools.partial(self.read_lines, stored, storage), storage, search)

    def read_lines(self, stored: Stored, storage: Storage, first: Count, count: int) -> Stored:
        """`stored[first : first + count]`, which must be inside the array."""
        return jax.lax.dynamic_slice_in_dim(stored, first, count)

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        """Whether `run` can take the program. If not, the rule runs in XLA on gathered rows."""
        return False

    def run(self, arrays: Sequence[Stored], update: Update, program: Program) -> Arrays:
        """The fused update, for a program that the backend `fuses`."""
        raise NotImplementedError
