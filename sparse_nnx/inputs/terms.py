"""The terms of a gradient. A table's gradient is the sum of its terms."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax import Array
from jaxtyping import Bool, Float, Float32

from sparse_nnx.inputs.batch import Batch
from sparse_nnx.storage.stack import Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseTerm:
    """The gradient of one lookup: each id's row gets its factor times `values[bag]`."""

    batch: Batch
    values: Float[Array, "*pooled width"]  # In float32 or bfloat16.

    @property
    def table(self) -> Table:
        return self.batch.table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseTerm:
    """A gradient for every row of one table.

    Attributes:
      values: in shard order, as `ops.rows.read_rows` gives rows.
      touched: false if it comes from a branch that was not taken. Its values are then zero.
    """

    values: Float32[Array, "*batch rows width"]
    touched: Bool[Array, "*batch"]
    table: Table = dataclasses.field(metadata={"static": True})


class Terms(NamedTuple):
    """The gradient of some tables. It is false if it has no terms."""

    sparse: tuple[SparseTerm, ...] = ()
    dense: tuple[DenseTerm, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.sparse or self.dense)

    def plus(self, other: "Terms") -> "Terms":
        """The sum of two gradients, with at most one dense term for each table."""
        dense: dict[str, DenseTerm] = {}
        for term in self.dense + other.dense:
            if (old := dense.get(term.table.name)) is not None:
                term = DenseTerm(old.values + term.values, old.touched | term.touched, term.table)
            dense[term.table.name] = term
        return Terms(self.sparse + other.sparse, tuple(dense.values()))

    def of(self, tables: Iterable[Table]) -> "Terms":
        """The terms that belong to some of the tables."""
        wanted = set(tables)
        return Terms(
            tuple(term for term in self.sparse if term.table in wanted),
            tuple(term for term in self.dense if term.table in wanted),
        )

    def sum_over(self, axes: tuple[int, ...], batch_axes: int) -> "Terms":
        """Adds gradients up along some of their `batch_axes` leading axes.

        A sparse term needs no arithmetic for that. The axes move behind the batch axes that
        remain, where they count as axes of its ids.
        """
        behind = range(batch_axes - len(axes), batch_axes)
        return Terms(
            jax.tree.map(lambda x: jax.numpy.moveaxis(x, axes, behind), self.sparse),
            tuple(DenseTerm(x.values.sum(axes), x.touched.any(axes), x.table) for x in self.dense),
        )
