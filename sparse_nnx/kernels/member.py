"""Runs a backend on one member of an ensemble, inside the arrays that hold them all.

Slicing a member out and writing it back would copy it. So the members' arrays are read as one long
array, in which the member's rows begin further down.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Arrays, Count, Packed, PyTree, RowIndices, Rows, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.backend import Backend, SortedPairs
from sparse_nnx.kernels.update import Gradient, Sorted, Update
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig


@dataclasses.dataclass(frozen=True)
class MemberBackend(Backend):
    """Wraps a backend so that row indices refer to one member of an ensemble's stacked arrays.

    In `gather`, an array without batch axes, such as fetched rows, is read without an offset.

    Attributes:
      first_row: where the member begins.
    """

    kernels: Backend
    batch_shape: tuple[int, ...]
    first_row: Count

    def _joined(self, x: Stored) -> Stored:
        return self.kernels.as_one_shard(x, len(self.batch_shape))

    def _moved(self, rows: Array) -> Array:
        return jnp.where(rows < 0, -1, rows + self.first_row)

    def _shifted(self, gradient: Gradient) -> Gradient:
        return dataclasses.replace(gradient, entries=gradient.entries.shifted(self.first_row))

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        batches: Sequence[Batch],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        if storage.batch_shape(stored):
            stored, limit = self._joined(stored), storage.rows_of(stored)
            batches = [x.with_rows(x.ids + x.table.offset + self.first_row, limit) for x in batches]
        return self.kernels.gather(stored, storage, batches, quantization)

    def scatter_add(self, stored: Stored, storage: Storage, gradient: Gradient) -> Stored:
        added = self.kernels.scatter_add(self._joined(stored), storage, self._shifted(gradient))
        return added.reshape(stored.shape)

    def update(self, arrays: Sequence[Stored], update: Update) -> Arrays:
        update = dataclasses.replace(update, gradient=self._shifted(update.gradient))
        new = self.kernels.update([*map(self._joined, arrays)], update)
        return tuple(x.reshape(old.shape) for x, old in zip(new, arrays, strict=True))

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        return self.kernels.read_packed(self._joined(stored), storage, self._moved(rows))

    def assign(self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed) -> Stored:
        written = self.kernels.assign(self._joined(stored), storage, self._moved(rows), new)
        return written.reshape(stored.shape)

    # These read no stored array.

    def sort(self, batches: Sequence[Batch]) -> Sorted:
        return self.kernels.sort(batches)

    def sort_pairs(self, keys: Sequence[Array], bits: Sequence[int], values: PyTree) -> SortedPairs:
        return self.kernels.sort_pairs(keys, bits, values)

    def move(self, values: Array, positions: Array) -> Array:
        return self.kernels.move(values, positions)

    def merge(self, gradient: Gradient) -> tuple[RowIndices, Rows]:
        return self.kernels.merge(gradient)

    def sum_runs(self, gradient: Gradient) -> Rows:
        return self.kernels.sum_runs(gradient)
