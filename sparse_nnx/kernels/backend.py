"""The interface of a backend, and the parts of it that follow from the others."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp

from sparse_nnx.kernels.entries import Entries, distinct_rows, join, only_if, pack, sort_by_row
from sparse_nnx.kernels.program import Program, compile_rule
from sparse_nnx.kernels.rule import Add, Assign, Rule
from sparse_nnx.optim.base import Arrays
from sparse_nnx.specs.table import QuantizationConfig
from sparse_nnx.storage.stack import Packing

Groups = Sequence[Entries]
Values = Sequence[jax.Array]


def take_scalars(slot: jax.Array, rows: jax.Array) -> jax.Array:
    """Reads a per-row slot. Padding gives any value."""
    return slot.at[jnp.maximum(rows, 0)].get(mode="promise_in_bounds")


def put_scalars(slot: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Writes a per-row slot, skipping padding. Repeated rows must bring equal values."""
    return slot.at[rows].set(values, mode="drop", wrap_negative_indices=False)


class Backend(abc.ABC):
    """Operations on the lines of one shard.

    Groups are never empty. `values[i]`, of shape `[groups[i].count, width]`, holds a gradient for
    each bag of `groups[i]`. `arrays` are the table's lines and its slots: lines too, or 1-D if
    per-row. They are updated in place when the caller's buffers allow it.
    """

    @abc.abstractmethod
    def gather(
        self,
        lines: jax.Array,
        packing: Packing,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[jax.Array]:
        """For each group, the sum of `weight * row` over each bag: `[count, packing.width]`."""

    def scatter_add(
        self, lines: jax.Array, packing: Packing, groups: Groups, values: Values
    ) -> jax.Array:
        """Adds `weight * values[bag]` to the row of each entry."""
        return self.update([lines], packing, groups, values, Rule(Add(), packing.width), ())[0]

    def update(
        self,
        arrays: Values,
        packing: Packing,
        groups: Groups,
        values: Values,
        rule: Rule,
        hyperparameters: Values,
        enabled: Any = True,
    ) -> Arrays:
        """Sums `weight * values[bag]` by row, and runs `rule` once on each row that has an entry.

        Unless `enabled`, a boolean scalar, nothing changes.
        """
        for group, gradient in zip(groups, values, strict=True):
            chex.assert_shape(gradient, (group.count, rule.width))
        program = compile_rule(rule, hyperparameters)
        if program is not None and self.fuses(program, rule, packing):
            words = program.scalar_words(hyperparameters)
            return self.run(arrays, packing, groups, values, rule, program, words, enabled)
        rows, grads = self.merge(only_if(enabled, groups), values)

        def read(x: jax.Array) -> jax.Array:
            return (
                take_scalars(x, rows)
                if x.ndim == 1
                else self.take(x, packing, rows)[:, : rule.width]
            )

        updated = self.finished(
            rows, lambda: rule.on_rows(grads, [*map(read, arrays)], hyperparameters)
        )
        return tuple(
            put_scalars(x, rows, new) if x.ndim == 1 else self.put(x, packing, rows, new)
            for x, new in zip(arrays, updated, strict=True)
        )

    def finished(self, rows: jax.Array, read: Callable[[], Any]) -> Any:
        """`read()`, which reads `rows` of some arrays, as one step that is over before the next.

        Otherwise XLA may fuse a read into work that follows the array's update, and then has to
        copy the whole array.
        """
        return jax.lax.optimization_barrier(read())

    def merge(self, groups: Groups, values: Values) -> tuple[jax.Array, jax.Array]:
        """The distinct rows in rising order, then -1s, and the summed gradient of each."""
        rows, bags, weights = sort_by_row(join(groups))
        unique, number = distinct_rows(rows)
        targets = jnp.where(rows < 0, -1, number)
        return unique, self.sum_runs(targets, bags, weights, jnp.concatenate(values))

    def sum_runs(
        self, targets: jax.Array, bags: jax.Array, weights: jax.Array | None, values: jax.Array
    ) -> jax.Array:
        """`result[targets[i]] += weights[i] * values[bags[i]]`, for rising targets and then -1s."""
        packing, count = Packing(values.shape[1]), len(targets)
        entries = Entries(jnp.where(targets < 0, -1, bags), weights, targets % count, count)
        return self.gather(pack(values, packing), packing, [entries])[0]

    def take(self, lines: jax.Array, packing: Packing, rows: jax.Array) -> jax.Array:
        """The given rows."""
        return self.gather(lines, packing, [Entries.single(rows)])[0]

    def put(self, lines: jax.Array, packing: Packing, rows: jax.Array, new: jax.Array) -> jax.Array:
        """Overwrites the leading columns of the distinct rows that `merge` gave."""
        rule = Rule(Assign(), new.shape[1])
        return self.update([lines], packing, [Entries.single(rows)], [new], rule, ())[0]

    def fuses(self, program: Program, rule: Rule, packing: Packing) -> bool:
        """Whether `run` can take the program. If not, the rule runs in XLA on gathered rows."""
        return False

    def run(
        self,
        arrays: Values,
        packing: Packing,
        groups: Groups,
        values: Values,
        rule: Rule,
        program: Program,
        words: jax.Array,
        enabled: Any,
    ) -> Arrays:
        """The fused update. `words` are the program's scalar operands."""
        raise NotImplementedError
