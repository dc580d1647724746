"""The reference backend, in plain JAX. It runs on every platform, and is the default on GPUs."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx import _compat
from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import RowIndices, Rows, Stored
from sparse_nnx.kernels.backend import Backend, Groups, Result, Values
from sparse_nnx.kernels.entries import Entries, in_units, within_units
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantize
from sparse_nnx.storage.stack import MAX_ROWS


def pool(rows: Array, entries: Entries) -> Array:
    """Sums `rows`, one for each entry, over each bag."""
    if entries.weights is not None:
        rows = rows * entries.weights[..., None]
    rows = jnp.where(entries.rows[..., None] >= 0, rows, 0.0)
    if entries.bags is None:
        return rows.sum(axis=1)
    return sum_segments(rows, entries.bags, entries.count)


def _set_distinct(array: Array, rows: RowIndices, new: Array) -> Array:
    """Overwrites the leading columns of rows that are distinct and rising, and then -1s.

    Each -1 gets an index of its own past the end, so that all are still sorted and unique. They
    must be positive int32, which JAX casts indices to. Where there are too few such numbers, they
    share one, and XLA is not told that they are unique.
    """
    unique = len(array) + len(rows) <= MAX_ROWS
    spare = len(array) + jnp.arange(len(rows), dtype=jnp.int32) * unique
    return array.at[jnp.where(rows < 0, spare, rows), : new.shape[1]].set(
        new, mode="drop", indices_are_sorted=True, unique_indices=unique
    )


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    """Sorts, gathers and scatters.

    Attributes:
      whole_lines: address narrow rows through their lines. A TPU copies the table if its lines
        are reshaped to rows; elsewhere that reshape is free and moves fewer bytes.
      weak_barriers: the compiler fuses across an optimization barrier, though not a conditional.
    """

    whole_lines: bool = False
    weak_barriers: bool = False

    @classmethod
    def for_platform(cls, platform: str) -> "XlaBackend":
        return cls(platform == "tpu", _compat.fuses_across_barriers(platform))

    @property
    def prefers_sorts(self) -> bool:
        return self.whole_lines

    def finished(self, rows: Array, read: Callable[[], Result]) -> Result:
        if not self.weak_barriers:
            return super().finished(rows, read)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(read))
        return jax.lax.cond((rows >= 0).any(), read, lambda: nothing)

    def take(self, stored: Stored, storage: Storage, rows: RowIndices) -> Array:
        rows, k = jnp.maximum(rows, 0), storage.rows_per_line
        if self.whole_lines and k > 1:
            return within_units(stored.at[rows // k].get(mode="promise_in_bounds"), storage, rows)
        view = storage.by_row(stored)
        return view.at[rows].get(mode="promise_in_bounds")[..., : storage.width]

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        def read(group: Entries) -> Array:
            return pool(quantize(self.take(stored, storage, group.rows), quantization), group)

        return [self.finished(group.rows, functools.partial(read, group)) for group in groups]

    def sum_runs(self, targets: Array, bags: Array, weights: Array | None, values: Array) -> Array:
        rows = values.at[bags].get(mode="promise_in_bounds")
        count = len(targets)
        return pool(rows, Entries(targets, weights, targets % count, count))

    def scatter_add(
        self, stored: Stored, storage: Storage, groups: Groups, values: Values
    ) -> Array:
        # On a GPU `merge` adds by atomics, so the last bits may differ from run to run.
        rows, sums = self.merge(groups, values)
        return self.put(stored, storage, rows, self.take(stored, storage, rows) + sums)

    def put(self, stored: Stored, storage: Storage, rows: RowIndices, new: Rows) -> Stored:
        if self.whole_lines and storage.rows_per_line > 1:
            rows, new = in_units(storage, storage.line_width, rows, new, lambda at: stored[at])
            view = stored
        else:
            view = storage.by_row(stored)
        return _set_distinct(view, rows, new).reshape(stored.shape)
