"""The terms of a lookup or of a gradient, by logical row."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_nnx.inputs.bags import PADDING
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Bags of one table's ids, after any number of leading axes.

    Attributes:
      ids: int32. The last axis is one bag or, if ragged, a buffer of `count` bags. Invalid ids are
        still in it, so that an update can count them.
      weights: float32 factors of the same shape, or `None` for ones.
      bags: if ragged, the bag of each id, non-decreasing along the last axis.
    """

    ids: jax.Array
    weights: jax.Array | None
    bags: jax.Array | None
    table: Table = dataclasses.field(metadata={"static": True})
    count: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        ragged = () if self.bags is None else (self.count,)
        return *self.ids.shape[:-1], *ragged, self.table.width

    @property
    def is_empty(self) -> bool:
        return 0 in self.ids.shape or 0 in self.pooled_shape

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    def valid(self) -> jax.Array:
        return (self.ids >= 0) & (self.ids < self.table.rows)

    def count_invalid(self) -> jax.Array:
        sides = [x.astype(jnp.int32) for x in (self.ids < PADDING, self.ids >= self.table.rows)]
        if meshes.mesh_of(self.ids).size > 1:  # Only a plain sum becomes an all-reduce.
            return (sides[0] + sides[1]).sum(dtype=jnp.int32)
        # On CPU, XLA makes one loop of a reduction of two arrays, and four passes of `sum`.
        zeros, axes = [np.int32(0)] * 2, range(self.ids.ndim)
        low, high = jax.lax.reduce(sides, zeros, lambda a, b: [a[0] + b[0], a[1] + b[1]], axes)
        return low + high

    def masked(self, keep: jax.Array) -> "Batch":
        """Padding, except where `keep`, which spans the first axes, is true."""
        return self.replace(ids=jnp.where(align(keep, self.ids), self.ids, PADDING))

    def flat(self) -> "Batch":
        """Without leading axes: ids `[bags, L]`, or one ragged buffer."""
        outer = math.prod(self.ids.shape[:-1])
        rows = jax.tree.map(lambda x: x.reshape(outer, x.shape[-1]), self)
        if rows.bags is None:
            return rows
        bags = rows.bags + self.count * jnp.arange(outer, dtype=jnp.int32)[:, None]
        return jax.tree.map(jnp.ravel, rows.replace(bags=bags, count=outer * self.count))

    def unpooled(self) -> "Batch":
        """A bag for each id."""
        weights = None if self.weights is None else self.weights[..., None]
        return Batch(self.ids[..., None], weights, None, self.table)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseTerm:
    """A sparse gradient: each id's row gets `weight * values[bag]`."""

    batch: Batch
    values: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseTerm:
    """A dense gradient of one table, with rows in the order of `read_rows`.

    Attributes:
      touched: false if it comes from a branch that was not taken. Its values are then zero.
    """

    values: jax.Array
    touched: jax.Array
    table: Table = dataclasses.field(metadata={"static": True})


def align(leading: jax.Array, like: jax.Array) -> jax.Array:
    """`leading` with axes added at the end, to broadcast against the first axes of `like`."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def merge_dense(*dense: DenseTerm) -> tuple[DenseTerm, ...]:
    """One term for each table."""
    total: dict[str, DenseTerm] = {}
    for term in dense:
        if (old := total.get(term.table.name)) is not None:
            term = DenseTerm(old.values + term.values, old.touched | term.touched, term.table)
        total[term.table.name] = term
    return tuple(total.values())
