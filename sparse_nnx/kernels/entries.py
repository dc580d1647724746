"""Batches in the plain form that XLA and the TPU kernels take, and helpers for sorted rows."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, Flag, Packed
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.storage.array import Storage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entries:
    """`count` bags of rows of one shard. Each row is either inside the shard or -1, for padding.

    Attributes:
      rows: int32, `[count, L]` for padded bags or `[n]` for ragged ones.
      weights: float32 factors of the same shape, or `None` for ones.
      bags: for ragged bags, the bag of each entry: non-decreasing and in `[0, count)`.
    """

    rows: Int32[Array, "*entries"]
    weights: Float32[Array, "*entries"] | None
    bags: Int32[Array, " n"] | None
    count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch) -> "Entries":
        """A flat batch, with its ids checked and its combiner folded into the weights."""
        rows = jnp.where(batch.valid(), batch.ids + batch.table.offset, -1)
        bags = None if batch.offsets is None else batch.bag_numbers()
        return cls(rows, batch.factors(), bags, batch.count)

    @classmethod
    def single(cls, rows: Array) -> "Entries":
        """A bag for each row."""
        return cls(rows.reshape(rows.size, 1), None, None, rows.size)

    def with_rows(self, rows: Array) -> "Entries":
        return dataclasses.replace(self, rows=rows.reshape(self.rows.shape))

    def bag_of_entry(self) -> Array:
        if self.bags is not None:
            return self.bags
        return jax.lax.broadcasted_iota(jnp.int32, self.rows.shape, 0).ravel()


class SortedEntries(NamedTuple):
    """The ids of some batches in order of row, with padding last.

    Attributes:
      bags: the bag of each, counting through all the batches.
      weights: the factor of each, or `None` for ones.
      unsorted: the entries before the sort, for a kernel that needs them in another order.
    """

    rows: Int32[Array, " n"]
    bags: Int32[Array, " n"]
    weights: Float32[Array, " n"] | None
    unsorted: Entries | None = None

    def shifted(self, first_row: Array) -> "SortedEntries":
        """The same entries, for a shard that starts at that row of its array."""

        def shift(rows: Array) -> Array:
            return jnp.where(rows < 0, -1, rows + first_row)

        unsorted = self.unsorted and self.unsorted.with_rows(shift(self.unsorted.rows))
        return self._replace(rows=shift(self.rows), unsorted=unsorted)


def only_if(enabled: Flag, rows: Array) -> Array:
    """`rows` if `enabled`, otherwise all -1.

    Masking after the sort lets an update and a gradient norm share one sort.
    """
    return rows if enabled is True else jnp.where(enabled, rows, -1)


def join(groups: Sequence[Entries]) -> Entries:
    """All groups as one ragged group, in which their bags follow each other."""
    *starts, count = itertools.accumulate((group.count for group in groups), initial=0)
    check_size(count, sum(group.rows.size for group in groups))
    weights = None
    if any(group.weights is not None for group in groups):
        each = [
            jnp.ones(g.rows.shape, COMPUTE_DTYPE) if g.weights is None else g.weights
            for g in groups
        ]
        weights = jnp.concatenate([x.ravel() for x in each])
    bags = [group.bag_of_entry() + start for group, start in zip(groups, starts, strict=True)]
    rows = jnp.concatenate([group.rows.ravel() for group in groups])
    return Entries(rows, weights, jnp.concatenate(bags), count)


def split(pooled: Array, groups: Sequence[Entries]) -> list[Array]:
    """The results for `join(groups)`, by group."""
    counts = [group.count for group in groups]
    return list(jax.lax.split(pooled[: sum(counts)], counts))


def sort_by_key(rows: Array, payloads: Sequence[Array], stable: bool = False) -> list[Array]:
    """The rows and the payloads, in order of row, with padding last."""
    key = jax.lax.bitcast_convert_type(rows, jnp.uint32)
    key, *moved = jax.lax.sort([key, *payloads], num_keys=1, is_stable=stable)
    return [jax.lax.bitcast_convert_type(key, jnp.int32), *moved]


def sort_by_row(entries: Entries, by_sorting: bool = True) -> tuple[Array, Array, Array | None]:
    """The rows, bags and weights of ragged entries, in order of row, with padding last.

    Unless `by_sorting`, the sort has one payload: only then does a GPU use a radix sort.
    """
    bags, weights = entries.bag_of_entry(), entries.weights
    if weights is None:
        rows, bags = sort_by_key(entries.rows, [bags], stable=not by_sorting)
    elif by_sorting:
        rows, bags, weights = sort_by_key(entries.rows, [bags, weights])
    else:
        rows, order = sort_by_key(
            entries.rows, [jnp.arange(len(bags), dtype=jnp.int32)], stable=True
        )
        bags, weights = (x.at[order].get(mode="promise_in_bounds") for x in (bags, weights))
    return rows, bags, weights


def count_up_to(rising: Array | np.ndarray, values: Array) -> Array:
    """For each value, how many of some rising numbers are at most that."""
    return jnp.searchsorted(rising, values, side="right", method="scan_unrolled").astype(jnp.int32)


def range_of_row(starts: Sequence[int], rows: Array) -> Array:
    """The index of the range that holds each row, given their `starts`. -1 gets `len(starts)`."""
    index = count_up_to(np.array(starts, np.int32), rows)
    return jnp.where(rows < 0, len(starts), index - 1).astype(jnp.int32)


def run_starts(*keys: Array) -> Array:
    """Marks each position whose keys differ from those of the one before."""
    differs = jnp.stack([key[1:] != key[:-1] for key in keys]).any(axis=0)
    return jnp.concatenate([jnp.ones(1, bool), differs])


def run_numbers(starts: Array) -> Array:
    """The number of the run to which each position belongs, from 0."""
    return jnp.cumsum(starts, dtype=jnp.int32) - 1


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """The distinct values among sorted rows, then -1s, and each row's place among them."""
    number = run_numbers(run_starts(rows))
    return jnp.full_like(rows, -1).at[number].set(rows, indices_are_sorted=True), number


def _bits(x: Array) -> Array:
    """Views `x` as unsigned integers, so that adding zeros keeps even NaN and -0.0 exact."""
    return x.view(f"uint{8 * x.dtype.itemsize}")


def within_units(units: Array, storage: Storage, rows: Array) -> Packed:
    """Picks each of `rows` out of the wider unit that was fetched for it."""
    k = units.shape[-1] // storage.stride
    wanted = jax.nn.one_hot(rows % k, k, dtype=bool)[..., None]
    by_row = _bits(units).reshape(*rows.shape, k, storage.stride)
    return jnp.where(wanted, by_row, 0).sum(axis=-2, dtype=by_row.dtype).view(units.dtype)


def in_units(
    storage: Storage, unit: int, rows: Array, new: Array, read: Callable[..., Array]
) -> tuple[Array, Array]:
    """Widens a write of distinct, sorted rows to whole units of `unit` elements.

    Returns the distinct units, and `read(units)` with `new` written in.
    """
    stride, count, k = storage.stride, len(rows), unit // storage.stride
    lane = jax.lax.broadcasted_iota(jnp.int32, (count, unit), 1)
    mine = (lane // stride == rows[:, None] % k) & (lane % stride < new.shape[1])
    placed = jnp.where(mine, jnp.tile(pad_to(_bits(new), (count, stride)), (1, k)), 0)
    units, number = distinct_rows(rows // k)
    merged, written = (
        jax.ops.segment_sum(x, number, count, indices_are_sorted=True)
        for x in (placed, mine.astype(placed.dtype))
    )
    return units, jnp.where(written > 0, merged, _bits(read(units))).view(new.dtype)
