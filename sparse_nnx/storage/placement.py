"""Which shard and row hold an id, and the reverse."""

import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

Integers: TypeAlias = Any
"""An int, or a NumPy or JAX array of them."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """Deals one table's ids to the shards in turn, so that popular low ids spread evenly.

    Id `i` is row `offset + i // shards` of shard `(i + rotation) % shards`. To describe the rows of
    several tables at once, `rows`, `offset` and `rotation` may be arrays.

    Attributes:
      shards: the number of shards.
      rows: the number of ids in the table.
      offset: the table's first row in each shard.
      rotation: the shard that holds id 0. It keeps small tables from all starting on shard 0.
    """

    shards: int
    rows: Integers
    offset: Integers
    rotation: Integers

    def shard_of(self, ids: Integers) -> Integers:
        """The shard that holds each valid id."""
        return (ids % self.shards + self.rotation) % self.shards

    def row_of(self, ids: Integers) -> Integers:
        """The row of each valid id, in the shard that holds it."""
        return self.offset + ids // self.shards

    def rows_of(self, ids: range) -> range:
        """The rows of evenly spaced ids that one shard holds."""
        first, step = self.row_of(ids.start), ids.step // self.shards
        return range(first, first + step * len(ids), step)

    def first_id(self, shard: Integers) -> Integers:
        """The id that a shard holds in row `offset`."""
        return (shard - self.rotation) % self.shards

    def ids_in(self, shard: int) -> range:
        """The ids that a shard holds, in the order of its rows."""
        return range(self.first_id(shard), self.rows, self.shards)

    def ids_at(self, shard: Integers, rows: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """The id in each of some rows of a shard, and -1 where the row is not the table's."""
        first, local = self.first_id(shard), rows - self.offset
        is_held = (local >= 0) & (local <= (self.rows - 1 - first) // self.shards)
        return jnp.where(is_held, local * self.shards + first, -1)

    def rows_in(self, shard: Integers, ids: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """Each id's row in one shard, and -1 for an id that is elsewhere, padding or invalid."""
        is_here = (self.shard_of(ids) == shard) & (ids >= 0) & (ids < self.rows)
        return jnp.where(is_here, self.row_of(ids), -1)
