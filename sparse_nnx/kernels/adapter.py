"""The base of the backends whose kernels take `Entries`: plain XLA, and those for TPUs.

Here XLA checks the ids, numbers the bags and applies the combiners, before any kernel runs.
"""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Packed, PyTree, RowIndices, Rows, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.backend import Backend, SortedPairs, set_distinct
from sparse_nnx.kernels.entries import (
    Entries,
    SortedEntries,
    in_units,
    join,
    sort_by_row,
    within_units,
)
from sparse_nnx.kernels.update import Gradient
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig


class EntriesBackend(Backend):
    """Turns batches into `Entries` for its kernels."""

    @abc.abstractmethod
    def pool_groups(
        self,
        stored: Stored,
        storage: Storage,
        groups: Sequence[Entries],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        """For each group, the sum of `weight * row` over each bag: `[count, storage.width]`."""

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        batches: Sequence[Batch],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        pooled = self.pool_groups(stored, storage, [*map(Entries.of, batches)], quantization)
        return [
            batch.mark_invalid(rows[:, : batch.table.width])
            for batch, rows in zip(batches, pooled, strict=True)
        ]

    def sort(self, batches: Sequence[Batch]) -> SortedEntries:
        entries = join([*map(Entries.of, batches)])
        return SortedEntries(*sort_by_row(entries, by_sorting=False))

    def sum_runs(self, gradient: Gradient) -> Rows:
        targets, bags, weights, _ = gradient.entries
        storage, count = Storage.of_width(gradient.width), len(targets)
        entries = Entries(jnp.where(targets < 0, -1, bags), weights, targets % count, count)
        return self.pool_groups(storage.encode(gradient.joined_values()), storage, [entries])[0]


class TpuSuitedBackend(EntriesBackend):
    """The XLA operations around the kernels, written for a TPU.

    A TPU sorts faster than it moves single elements, and copies an array to view it by row. So
    values travel as the payloads of sorts, and narrow rows are reached through their lines.
    """

    def sort(self, batches: Sequence[Batch]) -> SortedEntries:
        entries = join([*map(Entries.of, batches)])
        return SortedEntries(*sort_by_row(entries), unsorted=entries)

    def sort_pairs(self, keys: Sequence[Array], bits: Sequence[int], values: PyTree) -> SortedPairs:
        order = jnp.arange(len(keys[0]), dtype=jnp.int32)
        operands, structure = jax.tree.flatten((list(keys), order, values))
        # With the position as the last key, equal ones keep their order.
        found = jax.lax.sort(operands, num_keys=len(keys) + 1, is_stable=False)
        return jax.tree.unflatten(structure, found)

    def move(self, values: Array, positions: Array) -> Array:
        return jax.lax.sort([positions, values], is_stable=False)[1]

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        if storage.rows_per_line == 1:
            return super().read_packed(stored, storage, rows)
        rows = jnp.maximum(rows, 0)
        lines = stored.at[rows // storage.rows_per_line].get(mode="promise_in_bounds")
        return within_units(lines, storage, rows)

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        if storage.rows_per_line == 1:
            return super().write_packed(stored, storage, rows, new)
        lines, new = in_units(storage, storage.line_width, rows, new, lambda at: stored[at])
        return set_distinct(stored, lines, new)
