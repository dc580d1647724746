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
from sparse_nnx._types import PADDING, AxisSpec, Count
from sparse_nnx.storage.stack import MAX_ROWS, Table


def check_size(*sizes: int) -> None:
    """Raises unless int32 can number that many ids or bags."""
    # An exported program's batch size may be a symbol, which is not known to be too large.
    if (most := max((n for n in sizes if isinstance(n, int)), default=0)) >= MAX_ROWS:
        raise ValueError(
            f"A step has {most:,} ids or bags, more than int32 can count. Split the batch."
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Bags of one table's ids, after any number of leading axes.

    A lookup gives the sum of `weight * row` over each bag, so a combiner is part of the weights.

    Attributes:
      ids: the last axis is one bag or, if ragged, a buffer of `count` bags. Invalid ids are still
        in it, so that an update can count them.
      weights: a factor for each id, or `None` for ones.
      bags: if ragged, the bag of each id, non-decreasing along the last axis.
      takes_max: whether the bags are to be pooled by `inputs.maximum`, and not by a lookup.
    """

    ids: Int32[Array, "*leading n"]
    weights: Float32[Array, "*leading n"] | None
    bags: Int32[Array, "*leading n"] | None
    table: Table = dataclasses.field(metadata={"static": True})
    count: int = dataclasses.field(default=0, metadata={"static": True})
    takes_max: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        """The shape of a lookup's result."""
        ragged = () if self.bags is None else (self.count,)
        return *self.ids.shape[:-1], *ragged, self.table.width

    def pooled_spec(self, mesh: AbstractMesh) -> AxisSpec:
        """How that result is split over Explicit axes: as the ids are."""
        *leading, last = _meshes.spec_of(self.ids)
        if self.bags is not None:
            leading.append(last if _meshes.divides(last, self.count, mesh) else None)
        return *leading, None

    @property
    def is_empty(self) -> bool:
        return 0 in self.ids.shape or 0 in self.pooled_shape

    def replace(self, **changes: Array | int | None) -> "Batch":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def valid(self) -> Bool[Array, "*leading n"]:
        """Whether each id is a row of the table."""
        return (self.ids >= 0) & (self.ids < self.table.rows)

    def count_invalid(self) -> Count:
        """How many ids are neither a row nor padding."""
        return _count(self.ids < PADDING, self.ids >= self.table.rows)

    def count_valid(self) -> Count:
        return self.ids.size - _count(self.ids < 0, self.ids >= self.table.rows)

    def masked(self, keep: Bool[Array, "..."]) -> "Batch":
        """Padding, except where `keep`, which spans the first axes, is true."""
        return self.replace(ids=jnp.where(align(keep, self.ids), self.ids, PADDING))

    def flat(self) -> "Batch":
        """Without leading axes: ids `[bags, L]`, or one ragged buffer."""
        outer = math.prod(self.ids.shape[:-1])
        check_size(self.ids.size, outer * self.count)
        rows = jax.tree.map(lambda x: x.reshape(outer, x.shape[-1]), self)
        if rows.bags is None:
            return rows
        bags = rows.bags + self.count * jnp.arange(outer, dtype=jnp.int32)[:, None]
        return jax.tree.map(jnp.ravel, rows.replace(bags=bags, count=outer * self.count))

    def unpooled(self) -> "Batch":
        """A bag for each id."""
        weights = None if self.weights is None else self.weights[..., None]
        return Batch(self.ids[..., None], weights, None, self.table)

    def sum_bags(self, x: Float32[Array, "*leading n d"]) -> Float32[Array, "*pooled d"]:
        """Sums a vector for each id over each bag."""
        if self.bags is None:
            return x.sum(axis=-2)

        by_segment = functools.partial(sum_segments, count=self.count)
        return self.for_each_buffer(by_segment, self.pooled_spec(_meshes.mesh_of(self)), x)

    def spread_bags(self, x: Float32[Array, "*pooled d"]) -> Float32[Array, "*leading #n d"]:
        """Gives each id the vector that `x` has for its bag."""
        if self.bags is None:
            return x[..., None, :]
        return self.for_each_buffer(lambda x, bags: x[bags], (*_meshes.spec_of(self.ids), None), x)

    def for_each_buffer(
        self, function: Callable[[Array, Array], Array], spec: AxisSpec, x: Array
    ) -> Array:
        """`function(x, bags)`, mapped over the leading axes of a ragged batch."""
        for _ in self.ids.shape[:-1]:
            function = jax.vmap(function)
        return _meshes.automatic(function, spec, x, self.bags)
