"""The interface of a backend, and the parts of it that follow from the others."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Arrays, Flag, Hyperparameters, RowIndices, Rows, Stored
from sparse_nnx.kernels.entries import Entries, distinct_rows, join, only_if, sort_by_row
from sparse_nnx.kernels.program import Program, compile_rule
from sparse_nnx.kernels.rule import ADD, ASSIGN, Rule
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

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


class Backend(abc.ABC):
    """Operations on the stored arrays of one shard.

    Groups are never empty. `values[i]`, of shape `[groups[i].count, width]`, holds a gradient for
    each bag of `groups[i]`. `arrays` are the weights and then the slots, as `rule.array_specs`
    lists them. They are updated in place when the caller's buffers allow it.
    """

    ignores_shapes: ClassVar[bool] = False
    """Whether the kernels take a stored array as plain memory, whatever its shape."""

    @property
    def prefers_sorts(self) -> bool:
        """Whether the device sorts faster than it moves single elements, as a TPU does."""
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
    ) -> Arrays:
        """Sums `weight * values[bag]` by row, and runs `rule` once on each row that has an entry.

        Unless `enabled`, a boolean scalar, nothing changes.
        """
        for group, gradient in zip(groups, values, strict=True):
            chex.assert_shape(gradient, (group.count, rule.width))
        program = compile_rule(rule, hyperparameters)
        if program is not None and self.fuses(program, rule, storage):
            words = program.scalar_words(hyperparameters)
            return self.run(arrays, storage, groups, values, rule, program, words, enabled)
        rows, grads = self.merge(only_if(enabled, groups), values)

        per_row = [spec.per_row for spec in rule.array_specs]

        def read(x: Stored, is_per_row: bool) -> Array:
            if is_per_row:
                return take_scalars(x, rows)
            return self.take(x, storage, rows)[:, : rule.width]

        updated = self.finished(
            rows, lambda: rule.on_rows(grads, [*map(read, arrays, per_row)], hyperparameters)
        )
        return tuple(
            put_scalars(x, rows, new) if is_per_row else self.put(x, storage, rows, new)
            for x, new, is_per_row in zip(arrays, updated, per_row, strict=True)
        )

    def finished(self, rows: RowIndices, read: Callable[[], Result]) -> Result:
        """`read()`, which reads `rows` of some arrays, as one step that is over before the next.

        Otherwise XLA may fuse a read into work that follows the array's update, and then has to
        copy the whole array.
        """
        return jax.lax.optimization_barrier(read())

    def merge(self, groups: Groups, values: Values) -> tuple[RowIndices, Rows]:
        """The distinct rows in rising order, then -1s, and the summed gradient of each."""
        rows, bags, weights = sort_by_row(join(groups), self.prefers_sorts)
        unique, number = distinct_rows(rows)
        targets = jnp.where(rows < 0, -1, number)
        return unique, self.sum_runs(targets, bags, weights, jnp.concatenate(values))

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
        """The fused update. `words` are the program's scalar operands."""
        raise NotImplementedError
