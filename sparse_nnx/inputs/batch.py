"""A feature's ids once they are checked, and sums over its bags."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh
from jaxtyping import Bool, Float32, Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import align, sum_segments
from sparse_nnx._types import COMPUTE_DTYPE, INVALID, PADDING, UNKNOWN, AxisSpec, Combiner, Count
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.stack import MAX_ROWS, Table

MAX_IDS = 2**30
"""The most ids that one feature may have in one call."""


def check_size(*sizes: int) -> None:
    """Raises unless int32 can number that many ids or bags."""
    # An exported program's batch size may be a symbol, which is not known to be too large.
    if (most := max((n for n in sizes if isinstance(n, int)), default=0)) >= MAX_ROWS:
        raise ValueError(
            f"A step has {most:,} ids or bags, more than int32 can count. Split the batch."
        )


def check_count(owner: str, count: int) -> None:
    """Raises if a user's call has more ids than the limit, before anything is done with them."""
    if isinstance(count, int) and count > MAX_IDS:
        raise ValueError(
            f"{owner}: {count:,} ids are over the limit of {MAX_IDS:,}. Split the batch."
        )


def _count(*conditions: Array) -> Count:
    """How many elements meet one of two conditions, which exclude each other."""
    check_size(conditions[0].size)
    sides = [x.astype(jnp.int32) for x in conditions]
    if _meshes.mesh_of(sides).size > 1:  # Only a plain sum becomes an all-reduce.
        return (sides[0] + sides[1]).sum(dtype=jnp.int32)
    # On CPU, XLA makes one loop of a reduction of two arrays, and four passes of `sum`.
    zeros, axes = [np.int32(0)] * 2, range(sides[0].ndim)
    low, high = jax.lax.reduce(sides, zeros, lambda a, b: [a[0] + b[0], a[1] + b[1]], axes)
    return low + high


def _are_sound(offsets: Int32[Array, "*leading bags"], size: int) -> Bool[Array, "*leading"]:
    rises = (offsets[..., 1:] >= offsets[..., :-1]).all(axis=-1)
    return rises & (offsets[..., 0] >= 0) & (offsets[..., -1] <= size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Bags of one table's ids, after any number of leading axes.

    It holds the arrays as the user gave them, so that kernels can read them where they are. The
    methods here say in plain JAX what those arrays mean.

    Attributes:
      ids: the last axis is one bag or, if ragged, a buffer of bags. Invalid ids are still in it,
        so that an update can count them.
      weights: a factor for each id, or `None` for ones.
      offsets: if ragged, where each bag starts, and then where the last ends. Ids outside every
        bag are padding. If the offsets decrease or leave the buffer, all its ids are invalid.
      combiner: how a bag is pooled. A lookup does not take `"max"`: see `inputs.maximum`.
      dtype: the type of a lookup's result, float32 or bfloat16. Bags are always summed in float32.
      is_of_keys: whether the ids were found for keys, and so may be `UNKNOWN`. No kernel sees
        those.
    """

    ids: Int32[Array, "*leading n"]
    weights: Float32[Array, "*leading n"] | None
    offsets: Int32[Array, "*leading bags+1"] | None
    table: Table = dataclasses.field(metadata={"static": True})
    combiner: Combiner = dataclasses.field(default="sum", metadata={"static": True})
    dtype: np.dtype = dataclasses.field(default=FLOAT32, metadata={"static": True})
    is_of_keys: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of_rows(cls, rows: Int32[Array, "*n"], limit: int, width: int) -> "Batch":
        """A flat batch with a bag for each of some rows of an array that has `limit`."""
        return cls(rows.reshape(rows.size, 1), None, None, Table.of_array(limit, width))

    @property
    def count(self) -> int:
        """The number of bags in a flat batch, or in each buffer of a ragged one."""
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[-1] - 1

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        """The shape of a lookup's result."""
        ragged = () if self.offsets is None else (self.count,)
        return *self.ids.shape[:-1], *ragged, self.table.width

    def pooled_spec(self, mesh: AbstractMesh) -> AxisSpec:
        """How that result is split over Explicit axes: as the ids are."""
        *leading, last = _meshes.spec_of(self.ids)
        if self.offsets is not None:
            leading.append(last if _meshes.divides(last, self.count, mesh) else None)
        return *leading, None

    @property
    def is_empty(self) -> bool:
        return 0 in self.ids.shape or 0 in self.pooled_shape

    @property
    def is_unpooled(self) -> bool:
        """Whether each bag is one id without a weight, so that its result is a row."""
        return self.offsets is None and self.ids.shape[-1] == 1 and self.weights is None

    def replace(self, **changes: Array | Table | Combiner | np.dtype | bool | None) -> "Batch":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def without_unknown(self) -> "Batch":
        """The same bags, with padding for the keys that had no row."""
        if not self.is_of_keys:
            return self
        return self.replace(ids=jnp.where(self.ids == UNKNOWN, PADDING, self.ids), is_of_keys=False)

    def without_nan(self) -> "Batch":
        """The same ids, of which invalid ones read as padding. A lookup of these is linear."""
        return self.replace(table=dataclasses.replace(self.table, invalid_ids="pad"))

    def has_sound_offsets(self) -> Bool[Array, "*leading"]:
        """Whether the offsets of each ragged buffer rise, and stay inside it."""
        check = functools.partial(_are_sound, size=self.ids.shape[-1])
        return _meshes.automatic(check, _meshes.spec_of(self.ids)[:-1], self.offsets)

    def effective_ids(self) -> Int32[Array, "*leading n"]:
        """The ids, with padding outside every bag, and all invalid where offsets are unsound."""

        def apply(ids: Array, offsets: Array) -> Array:
            position = jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
            inside = (position >= offsets[..., :1]) & (position < offsets[..., -1:])
            is_sound = _are_sound(offsets, ids.shape[-1])[..., None]
            return jnp.where(is_sound, jnp.where(inside, ids, PADDING), INVALID)

        if self.offsets is None:
            return self.ids
        return _meshes.automatic(apply, _meshes.spec_of(self.ids), self.ids, self.offsets)

    def valid(self) -> Bool[Array, "*leading n"]:
        """Whether each id is in a bag, and a row of the table."""
        ids = self.effective_ids()
        return (ids >= 0) & (ids < self.table.rows)

    def count_invalid(self) -> Count:
        """How many ids are neither a row nor padding."""
        ids = self.without_unknown().effective_ids()
        return _count(ids < PADDING, ids >= self.table.rows)

    def count_unknown(self) -> Count:
        """How many keys had no row."""
        return ((self.effective_ids() == UNKNOWN) & self.is_of_keys).sum(dtype=jnp.int32)

    def count_valid(self) -> Count:
        ids = self.effective_ids()
        return ids.size - _count(ids < 0, ids >= self.table.rows)

    def masked(self, keep: Bool[Array, "..."]) -> "Batch":
        """Padding, except where `keep`, which spans some of the leading axes, is true."""
        offsets = jax.tree.map(lambda x: jnp.where(align(keep, x), x, 0), self.offsets)
        ids = jnp.where(align(keep, self.ids), self.ids, PADDING)
        return self.replace(ids=ids, offsets=offsets)

    def with_rows(self, rows: Int32[Array, "*leading n"], limit: int) -> "Batch":
        """The same bags, of rows of an array that has `limit`. Other ids than rows stay so."""
        is_row = (self.ids >= 0) & (self.ids < self.table.rows)
        others = jnp.where(self.ids == PADDING, np.int32(PADDING), np.int32(INVALID))
        table = Table.of_array(limit, self.table.width, self.table.invalid_ids)
        return self.replace(ids=jnp.where(is_row, rows, others), table=table)

    def flat(self) -> "Batch":
        """Without leading axes: ids `[bags, L]`, or one ragged buffer."""
        outer, size = math.prod(self.ids.shape[:-1]), self.ids.shape[-1]
        check_size(self.ids.size, math.prod(self.pooled_shape[:-1]))
        rows = jax.tree.map(lambda x: x.reshape(outer, x.shape[-1]), self)
        if rows.offsets is None:
            return rows
        if outer == 1:
            return jax.tree.map(jnp.ravel, rows)
        # What lies between two buffers' bags becomes padding at the end of the earlier one's last.
        starts = jnp.where(rows.has_sound_offsets()[:, None], rows.offsets[:, :-1], 0)
        starts = (starts + size * jnp.arange(outer, dtype=jnp.int32)[:, None]).ravel()
        offsets = jnp.append(starts.at[0].set(0), np.int32(outer * size))
        ids, weights = jax.tree.map(jnp.ravel, (rows.effective_ids(), rows.weights))
        return self.replace(ids=ids, weights=weights, offsets=offsets)

    def _valid_weights(self) -> Float32[Array, "*leading n"]:
        valid = self.valid()
        return (
            valid.astype(COMPUTE_DTYPE)
            if self.weights is None
            else jnp.where(valid, self.weights, 0)
        )

    def bag_scales(self) -> Float32[Array, "*pooled 1"] | None:
        """What the combiner multiplies each bag's sum by, or `None`. A divisor of zero gives 0."""
        if self.combiner not in ("mean", "sqrtn"):
            return None
        weights, is_mean = self._valid_weights(), self.combiner == "mean"
        total = self.sum_bags((weights if is_mean else weights * weights)[..., None])
        safe = jnp.where(total == 0, 1.0, total)
        return jnp.where(total == 0, 0.0, 1 / safe if is_mean else jax.lax.rsqrt(safe))

    def factors(self) -> Float32[Array, "*leading n"] | None:
        """What each id's row is multiplied by, the combiner included, or `None` for ones."""
        if self.is_empty:
            return None
        if (scales := self.bag_scales()) is None:
            return None if self.weights is None else self._valid_weights()
        return self._valid_weights() * self.spread_bags(scales)[..., 0]

    def unpooled(self, weights: Float32[Array, "*leading n"] | None = None) -> "Batch":
        """A bag for each id, with those weights."""
        ids, weights = jax.tree.map(lambda x: x[..., None], (self.effective_ids(), weights))
        return Batch(ids, weights, None, self.table, is_of_keys=self.is_of_keys)

    def mark_invalid(self, pooled: Float32[Array, "*pooled d"]) -> Float32[Array, "*pooled d"]:
        """NaN in place of each bag that has an invalid id, if the table asks for that."""
        if self.table.invalid_ids == "pad":
            return pooled
        ids = self.without_unknown().ids
        is_invalid = (ids < PADDING) | (ids >= self.table.rows)
        if self.offsets is None:
            return jnp.where(is_invalid.any(axis=-1, keepdims=True), np.nan, pooled)

        def by_bag(is_invalid: Array, offsets: Array) -> Array:
            so_far = jnp.pad(jnp.cumsum(is_invalid, dtype=jnp.int32), (1, 0))
            has_any = jnp.diff(so_far.at[offsets].get(mode="clip")) > 0
            return (has_any | ~_are_sound(offsets, is_invalid.size))[:, None]

        spec = self.pooled_spec(_meshes.mesh_of(self))
        return jnp.where(self._map_buffers(by_bag, spec, is_invalid, self.offsets), np.nan, pooled)

    def bag_numbers(self) -> Int32[Array, "*leading n"]:
        """The bag of each id of a ragged batch. They never decrease, whatever the offsets are."""

        def number(ids: Array, offsets: Array) -> Array:
            starts = jnp.zeros_like(ids).at[jnp.maximum(offsets, 0)].add(1, mode="drop")
            return jnp.clip(jnp.cumsum(starts, dtype=jnp.int32) - 1, 0, max(self.count - 1, 0))

        return self._map_buffers(number, _meshes.spec_of(self.ids), self.ids, self.offsets)

    def sum_bags(self, x: Float32[Array, "*leading n d"]) -> Float32[Array, "*pooled d"]:
        """Sums a vector for each id over each bag. Those of ids outside every bag must be zero."""
        if self.offsets is None:
            return x.sum(axis=-2)
        by_segment = functools.partial(sum_segments, count=self.count)
        return self.for_each_buffer(by_segment, self.pooled_spec(_meshes.mesh_of(self)), x)

    def spread_bags(self, x: Float32[Array, "*pooled d"]) -> Float32[Array, "*leading #n d"]:
        """Gives each id the vector that `x` has for its bag."""
        if self.offsets is None:
            return x[..., None, :]
        return self.for_each_buffer(lambda x, bags: x[bags], (*_meshes.spec_of(self.ids), None), x)

    def for_each_buffer(
        self, function: Callable[[Array, Array], Array], spec: AxisSpec, x: Array
    ) -> Array:
        """`function(x, bag numbers)`, mapped over the leading axes of a ragged batch."""
        return self._map_buffers(function, spec, x, self.bag_numbers())

    def _map_buffers(
        self, function: Callable[..., Array], spec: AxisSpec, *operands: Array | None
    ) -> Array:
        for _ in self.ids.shape[:-1]:
            function = jax.vmap(function)
        return _meshes.automatic(function, spec, *operands)
