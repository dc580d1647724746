"""The reference backend, in plain JAX. It runs on every platform, and is the one for GPUs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx.kernels.backend import Backend, Groups, Values
from sparse_nnx.kernels.entries import Entries, in_units, quantize, within_units
from sparse_nnx.specs.table import QuantizationConfig
from sparse_nnx.storage.stack import Packing


def pool(rows: jax.Array, entries: Entries) -> jax.Array:
    """Sums `rows`, one for each entry, over each bag."""
    if entries.weights is not None:
        rows = rows * entries.weights[..., None]
    rows = jnp.where(entries.rows[..., None] >= 0, rows, 0.0)
    if entries.bags is None:
        return rows.sum(axis=1)
    return jax.ops.segment_sum(rows, entries.bags, entries.count, indices_are_sorted=True)


def _distinct(rows: jax.Array) -> jax.Array:
    """Gives each trailing -1 its own index past any array, so all are sorted and unique."""
    spare = jnp.arange(len(rows), dtype=jnp.uint32) + jnp.uint32(2**31)
    return jnp.where(rows < 0, spare, rows.astype(jnp.uint32))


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

    def finished(self, rows: jax.Array, read: Callable[[], Any]) -> Any:
        if not self.weak_barriers:
            return super().finished(rows, read)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(read))
        return jax.lax.cond((rows >= 0).any(), read, lambda: nothing)

    def take(self, lines: jax.Array, packing: Packing, rows: jax.Array) -> jax.Array:
        rows, k = jnp.maximum(rows, 0), packing.rows_per_line
        if self.whole_lines and k > 1:
            return within_units(lines.at[rows // k].get(mode="promise_in_bounds"), packing, rows)
        view = lines.reshape(-1, packing.stride)
        return view.at[rows].get(mode="promise_in_bounds")[..., : packing.width]

    def gather(
        self,
        lines: jax.Array,
        packing: Packing,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[jax.Array]:
        def read(group: Entries) -> jax.Array:
            return pool(quantize(self.take(lines, packing, group.rows), quantization), group)

        return [self.finished(group.rows, functools.partial(read, group)) for group in groups]

    def sum_runs(
        self, targets: jax.Array, bags: jax.Array, weights: jax.Array | None, values: jax.Array
    ) -> jax.Array:
        rows = values.at[bags].get(mode="promise_in_bounds")
        count = len(targets)
        return pool(rows, Entries(targets, weights, targets % count, count))

    def scatter_add(
        self, lines: jax.Array, packing: Packing, groups: Groups, values: Values
    ) -> jax.Array:
        # Merging first leaves no two threads of a GPU adding to one address.
        rows, sums = self.merge(groups, values)
        return self.put(lines, packing, rows, self.take(lines, packing, rows) + sums)

    def put(self, lines: jax.Array, packing: Packing, rows: jax.Array, new: jax.Array) -> jax.Array:
        if self.whole_lines and packing.rows_per_line > 1:
            rows, new = in_units(packing, packing.line_width, rows, new, lambda at: lines[at])
            view = lines
        else:
            view = lines.reshape(-1, packing.stride)
        view = view.at[_distinct(rows), : new.shape[1]].set(
            new, mode="drop", indices_are_sorted=True, unique_indices=True
        )
        return view.reshape(lines.shape)
