"""The interface of a backend, and the parts of it that follow from the others."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import Arrays, Count, Flag, Hyperparameters, Packed, RowIndices, Rows, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.entries import (
    Entries,
    distinct_rows,
    in_units,
    join,
    only_if,
    range_of_row,
    run_starts,
    sort_by_key,
    sort_by_row,
    within_units,
)
from sparse_nnx.kernels.program import Program, compile_rule
from sparse_nnx.kernels.rule import ADD, ASSIGN, Rule
from sparse_nnx.storage.array import BFLOAT16, Storage
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.rounding import round_stochastically
from sparse_nnx.storage.stack import MAX_ROWS

Groups = Sequence[Entries]
Values = Sequence[Rows]
Result = TypeVar("Result")


def take_scalars(slot: Array, rows: RowIndices) -> Array:
    """Reads a per-row slot. Padding gives any value."""
    return slot.ravel().at[jnp.maximum(rows, 0)].get(mode="promise_in_bounds")


def put_scalars(slot: Array, rows: RowIndices, values: Array) -> Array:
    """Writes a per-row slot, skipping padding. Repeated rows must bring equal values."""
    flat = slot.ravel()  # A TPU is reported to write row 0 for -1, but skips a row past the end.
    return (
        flat.at[jnp.where(rows < 0, flat.size, rows)].set(values, mode="drop").reshape(slot.shape)
    )


def _set_distinct(array: Array, rows: RowIndices, new: Array) -> Array:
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


class Backend(abc.ABC):
    """Operations on the stored arrays of one shard.

    Groups are never empty. `values[i]`, of shape `[groups[i].count, width]`, holds a gradient for
    each bag of `groups[i]`. `arrays` are the weights and then the slots, as `rule.array_specs`
    lists them. They are updated in place when the caller's buffers allow it.
    """

    ignores_shapes: ClassVar[bool] = False
    """Whether the kernels take a stored array as plain memory, whatever its shape."""

    takes_ids: ClassVar[bool] = False
    """Whether the kernels check a table's ids themselves, which saves XLA a pass for each."""

    @property
    def is_tpu(self) -> bool:
        """Whether the XLA operations around the kernels should suit a TPU.

        It sorts faster than it moves single elements, and copies an array to view it by row.
        """
        return False

    @abc.abstractmethod
    def gather(
        self,
        stored: Stored,
        storage: Storage,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        """For each group, the sum of `weight * row` over each bag: `[count, storage.width]`."""

    def count(self, batches: Sequence[Batch]) -> Int32[Array, "batches 2"]:
        """For each batch, how many of its ids are rows, and how many are invalid."""
        return jnp.array([[batch.count_valid(), batch.count_invalid()] for batch in batches])

    def scatter_add(
        self, stored: Stored, storage: Storage, groups: Groups, values: Values
    ) -> Stored:
        """Adds `weight * values[bag]` to the row of each entry."""
        return self.update([stored], storage, groups, values, Rule(ADD, storage.width), ())[0]

    def update(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        groups: Groups,
        values: Values,
        rule: Rule,
        hyperparameters: Hyperparameters,
        enabled: Flag = True,
        seed: Count | int = 0,
    ) -> Arrays:
        """Sums `weight * values[bag]` by row, and runs `rule` once on each row that has an entry.

        Unless `enabled`, a boolean scalar, nothing changes. `seed` is for stochastic rounding.
        """
        for group, gradient in zip(groups, values, strict=True):
            chex.assert_shape(gradient, (group.count, rule.width))
        program = compile_rule(rule, hyperparameters)
        if program is not None and self.fuses(program, rule, storage):
            words = program.scalar_words(hyperparameters)
            if storage.dtype == BFLOAT16:
                words = jnp.append(words, jnp.int32(seed))
            return self.run(arrays, storage, groups, values, rule, program, words, enabled)
        rows, grads = self.merge(groups, values)
        rows = only_if(enabled, rows)

        storages = [storage, *map(storage.for_slot, rule.array_specs[1:])]

        def read(x: Stored, own: Storage) -> Array:
            return (
                take_scalars(x, rows) if own.per_row else self.take(x, own, rows)[:, : rule.width]
            )

        def apply() -> Arrays:
            old = [*map(read, arrays, storages)]
            weights, *slots = rule.on_rows(grads, old, hyperparameters)
            if storage.dtype == BFLOAT16:
                column = jax.lax.broadcasted_iota(jnp.int32, weights.shape, 1)
                weights = round_stochastically(weights, old[0], column, jnp.int32(seed))
            return weights, *slots

        return tuple(
            put_scalars(x, rows, new) if own.per_row else self.put(x, own, rows, new)
            for x, new, own in zip(arrays, self.finished(rows, apply), storages, strict=True)
        )

    def finished(self, rows: RowIndices, read: Callable[[], Result]) -> Result:
        """`read()`, which reads `rows` of some arrays, as one step that is over before the next.

        Otherwise XLA may fuse a read into work that follows the array's update, and then has to
        copy the whole array.
        """
        return jax.lax.optimization_barrier(read())

    def merge(self, groups: Groups, values: Values) -> tuple[RowIndices, Rows]:
        """The distinct rows in rising order, then -1s, and the summed gradient of each."""
        rows, bags, weights = sort_by_row(join(groups), self.is_tpu)
        unique, number = distinct_rows(rows)
        targets = jnp.where(rows < 0, -1, number)
        return unique, self.sum_runs(targets, bags, weights, jnp.concatenate(values))

    def norms(self, groups: Groups, values: Values, starts: Sequence[int]) -> tuple[Array, Array]:
        """For each range of rows, the squared norm of its gradient, and its distinct rows."""
        rows, sums = self.merge(groups, values)
        ranges = range_of_row(starts, rows)
        squares = sum_segments((sums * sums).sum(axis=1, keepdims=True), ranges, len(starts))
        ends = jnp.searchsorted(
            ranges, jnp.arange(len(starts) + 1, dtype=jnp.int32), method="scan_unrolled"
        )
        return squares[:, 0], jnp.diff(ends).astype(jnp.int32)

    def sum_runs(self, targets: Array, bags: Array, weights: Array | None, values: Array) -> Array:
        """`result[targets[i]] += weights[i] * values[bags[i]]`, for rising targets and then -1s."""
        storage, count = Storage.of_width(values.shape[1]), len(targets)
        entries = Entries(jnp.where(targets < 0, -1, bags), weights, targets % count, count)
        return self.gather(storage.encode(values), storage, [entries])[0]

    def take(self, stored: Stored, storage: Storage, rows: RowIndices) -> Array:
        """The given rows."""
        return self.gather(stored, storage, [Entries.single(rows)])[0]

    def put(self, stored: Stored, storage: Storage, rows: RowIndices, new: Rows) -> Stored:
        """Overwrites the leading columns of the distinct rows that `merge` gave."""
        rule = Rule(ASSIGN, new.shape[1])
        return self.update([stored], storage, [Entries.single(rows)], [new], rule, ())[0]

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        """Rows as they are stored. Padding gives any row."""
        rows, k = jnp.maximum(rows, 0), storage.rows_per_line
        if self.is_tpu and k > 1:
            return within_units(stored.at[rows // k].get(mode="promise_in_bounds"), storage, rows)
        return storage.by_row(stored).at[rows].get(mode="promise_in_bounds")

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        """Overwrites the leading elements of rows that are distinct and rising, and then -1s."""
        if storage.per_row:
            return put_scalars(stored, rows, new)
        if self.is_tpu and storage.rows_per_line > 1:
            rows, new = in_units(storage, storage.line_width, rows, new, lambda at: stored[at])
            view = stored
        else:
            view = storage.by_row(stored)
        return _set_distinct(view, rows, new).reshape(stored.shape)

    def assign(self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed) -> Stored:
        """Overwrites rows that come in any order. Of repeated ones the last wins."""
        rows, order = sort_by_key(rows, [jnp.arange(len(rows), dtype=jnp.int32)], stable=True)
        rows, order = sort_by_key(jnp.where(run_starts(rows[::-1])[::-1], rows, -1), [order])
        return self.write_packed(stored, storage, rows, new[order])

    def probe(
        self, stored: Stored, storage: Storage, rows: Array, keys: Keys, now: Count | None = None
    ) -> tuple[Stored, Array]:
        """Seeks each key in its two `rows` of a vocabulary's buckets, of which -1 is none.

        Returns the buckets, in which the keys' times are `now` if that is given, and their states.
        """
        states, index = self.finished(
            rows,
            lambda: buckets.search(self.read_packed(stored, storage, rows.ravel()), rows, keys),
        )
        return stored if now is None else buckets.stamp(stored, rows, index, now), states

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        """Whether `run` can take the program. If not, the rule runs in XLA on gathered rows."""
        return False

    def run(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        groups: Groups,
        values: Values,
        rule: Rule,
        program: Program,
        words: Array,
        enabled: Flag,
    ) -> Arrays:
        """The fused update. `words` are the program's scalar operands.

        For a bfloat16 table, one more word follows them: the seed.
        """
        raise NotImplementedError
