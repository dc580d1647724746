"""Stand-ins for table-sized arrays, which the interpreter builds only if something needs them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from sparse_nnx._arrays import align
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops.lookup import add_terms
from sparse_nnx.storage.stack import Stack


@dataclasses.dataclass(frozen=True, eq=False)
class Broadcast:
    """`operand`, with its axes at `dims` of a larger shape. `vmap(cond(...))` makes these."""

    operand: Any
    dims: tuple[int, ...]
    aval: Any
    build: Callable[[], jax.Array]

    @property
    def repeats_table(self) -> bool:
        """Whether it is one table, repeated along batch axes."""
        return self.dims == (self.aval.ndim - 2, self.aval.ndim - 1) and (
            self.operand.shape == self.aval.shape[-2:]
        )

    def per_table(self) -> jax.Array | None:
        """Its value for each table along the batch axes, if it has only one."""
        batch = self.aval.shape[:-2]
        if any(dim >= len(batch) for dim in self.dims):
            return None
        return jax.lax.broadcast_in_dim(self.operand, batch, self.dims)


class Carried(Exception):
    """What a loop carried in, as a term of a `Sum`. Raised if its value is needed after all."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """Lines of a stack as a sum of terms. Without any terms, it is zero.

    Attributes:
      rest: terms that are whole arrays, or `Carried`.
    """

    aval: Any
    stack: Stack | None = None
    sparse: tuple[SparseTerm, ...] = ()
    dense: tuple[DenseTerm, ...] = ()
    rest: tuple[Any, ...] = ()

    @property
    def is_zero(self) -> bool:
        return not (self.sparse or self.dense or self.rest)

    def replace(self, **changes: Any) -> "Sum":
        return dataclasses.replace(self, **changes)

    def __add__(self, other: "Sum") -> "Sum":
        if self.stack and other.stack and self.stack != other.stack:
            other = Sum(other.aval, rest=(build(other),))
        dense = Terms((), self.dense).plus(Terms((), other.dense)).dense
        stack = self.stack or other.stack
        return Sum(self.aval, stack, self.sparse + other.sparse, dense, self.rest + other.rest)

    def masked(self, keep: jax.Array) -> "Sum":
        """Zero and untouched for the tables along the batch axes where `keep` is false."""
        return self.replace(
            sparse=tuple(SparseTerm(term.batch.masked(keep), term.values) for term in self.sparse),
            dense=tuple(
                DenseTerm(jnp.where(align(keep, b.values), b.values, 0), b.touched & keep, b.table)
                for b in self.dense
            ),
        )


def as_sum(x: Any, aval: Any) -> Sum:
    return x if isinstance(x, Sum) else Sum(aval, rest=(x,))


def build(x: Any) -> Any:
    """The array that `x` is or stands for."""
    if isinstance(x, Carried):
        raise x
    if isinstance(x, Broadcast):
        return x.build()
    if not isinstance(x, Sum):
        return x
    first, *others = [*map(build, x.rest)] or [ad.zeros_like_aval(x.aval)]
    lines = sum(others, first)
    return lines if x.stack is None else add_terms(x.stack, lines, Terms(x.sparse, x.dense))
