"""Runs a backend on one member of an ensemble, inside the arrays that hold them all.

Slicing a member out and writing it back would copy it. So the members' arrays are read as one long
array, in which the member's rows begin further down.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Arrays, Count, Flag, Hyperparameters, Packed, RowIndices, Rows, Stored
from sparse_nnx.kernels.backend import Backend, Groups, Values
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig


@dataclasses.dataclass(frozen=True)
class MemberBackend(Backend):
    """Arrays with batch axes are the ensemble's. Others, such as fetched rows, are left alone.

    Attributes:
      first_row: where the member begins.
    """

    kernels: Backend
    batch_shape: tuple[int, ...]
    first_row: Count

    @property
    def is_tpu(self) -> bool:
        return self.kernels.is_tpu

    def _joined(self, x: Stored) -> Stored:
        if self.kernels.ignores_shapes:  # XLA copies what is reshaped around a foreign call.
            return x
        axes = len(self.batch_shape) + 1
        return x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])

    def _moved(self, rows: Array) -> Array:
        return jnp.where(rows < 0, -1, rows + self.first_row)

    def _shifted(self, groups: Groups) -> list[Entries]:
        return [group.with_rows(self._moved(group.rows)) for group in groups]

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        if storage.batch_shape(stored):
            stored, groups = self._joined(stored), self._shifted(groups)
        return self.kernels.gather(stored, storage, groups, quantization)

    def scatter_add(
        self, stored: Stored, storage: Storage, groups: Groups, values: Values
    ) -> Stored:
        added = self.kernels.scatter_add(
            self._joined(stored), storage, self._shifted(groups), values
        )
        return added.reshape(stored.shape)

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
        joined, groups = [*map(self._joined, arrays)], self._shifted(groups)
        new = self.kernels.update(
            joined, storage, groups, values, rule, hyperparameters, enabled, seed
        )
        return tuple(x.reshape(old.shape) for x, old in zip(new, arrays, strict=True))

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        return self.kernels.read_packed(self._joined(stored), storage, self._moved(rows))

    def assign(self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed) -> Stored:
        written = self.kernels.assign(self._joined(stored), storage, self._moved(rows), new)
        return written.reshape(stored.shape)

    def merge(self, groups: Groups, values: Values) -> tuple[RowIndices, Rows]:
        return self.kernels.merge(groups, values)

    def sum_runs(self, targets: Array, bags: Array, weights: Array | None, values: Array) -> Array:
        return self.kernels.sum_runs(targets, bags, weights, values)
