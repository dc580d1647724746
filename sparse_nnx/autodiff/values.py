"""Symbolic arrays: descriptions of a table or its gradient that are built only if needed.

Each stands for an array `[*batch, lines, line_width]`, whose type is that of the jaxpr's variable.
They are pytrees, and all their leaves but `BroadcastTable.array` begin with those batch axes, so
they cross a `scan` or a `cond` as their leaves do.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad
from jaxtyping import Bool, Shaped

from sparse_nnx import _meshes
from sparse_nnx._arrays import align
from sparse_nnx._types import Aval, AxisSpec, Stored
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops.lookup import add_terms
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.grad import dense_terms

_STATIC = {"static": True}
Mask: TypeAlias = Bool[Array, "*batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class UniformArray:
    """A symbolic array with one value throughout, as `vmap(cond(...))` makes of its predicate."""

    values: Shaped[Array, "*batch"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outer:
    """Refers to an operand of a loop or a branch from its result, so that no copy is made."""

    operand: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BroadcastTable:
    """A symbolic array that is a real table, broadcast along the batch axes that it lacks.

    `vmap(cond(...))` gives each example a table of its own, with `stop_gradient` on it in the
    branches that the example does not take.

    Attributes:
      dims: the batch axes that `array` has, in rising order.
      origin: the operation that made `array`, to name if it turns out to be a dense gradient.
      present: where it is false the table is zeros. `None` is true everywhere.
      live: where it is false no derivative flows. `None` is true everywhere.
      stopped: whether no derivative flows anywhere.
    """

    array: Stored | Outer
    dims: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    origin: str = dataclasses.field(metadata=_STATIC)
    present: Mask | None = None
    live: Mask | None = None
    stopped: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, array: Stored, origin: str) -> "BroadcastTable":
        return cls(array, tuple(range(array.ndim - 2)), origin)

    @property
    def source(self) -> Stored:
        """`array`, without a derivative if it is stopped."""
        assert not isinstance(self.array, Outer)
        return jax.lax.stop_gradient(self.array) if self.stopped else self.array

    def is_plain(self, aval: Aval) -> bool:
        return len(self.dims) == aval.ndim - 2 and self.present is None and self.live is None


class Carried(Exception):
    """What a loop carried in, as a term of a `Sum`. Raised if its value is needed after all."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """A gradient as a sum of terms. Without any, it is zero, of whatever type.

    Inside `shard_map`, sparse terms are also summed over the axes along which they differ and the
    variable does not.

    Attributes:
      fallbacks: the operations whose results came as whole arrays, and are now dense terms.
    """

    sparse: tuple[SparseTerm, ...] = ()
    dense: tuple[DenseTerm, ...] = ()
    stack: Stack | None = dataclasses.field(default=None, metadata=_STATIC)
    carried: tuple[Carried, ...] = dataclasses.field(default=(), metadata=_STATIC)
    fallbacks: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)

    @property
    def terms(self) -> Terms:
        return Terms(self.sparse, self.dense)

    def with_terms(self, terms: Terms) -> "Sum":
        return dataclasses.replace(self, sparse=terms.sparse, dense=terms.dense)

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(
            *self.terms.plus(other.terms),
            self.stack or other.stack,
            self.carried + other.carried,
            tuple(dict.fromkeys(self.fallbacks + other.fallbacks)),
        )

    def known(self) -> "Sum":
        """Returns itself, or raises `Carried` if it has a term that a loop has yet to supply."""
        if self.carried:
            raise self.carried[0]
        return self

    def masked(self, keep: Mask) -> "Sum":
        """Zero and untouched for the tables where `keep` is false."""
        sparse = (
            SparseTerm(x.batch.masked(keep), jnp.where(align(keep, x.values), x.values, 0))
            for x in self.sparse
        )
        dense = (
            DenseTerm(jnp.where(align(keep, x.values), x.values, 0), x.touched & keep, x.table)
            for x in self.dense
        )
        return self.known().with_terms(Terms(tuple(sparse), tuple(dense)))


ZERO = Sum()
StandIn: TypeAlias = UniformArray | BroadcastTable | Sum
Value: TypeAlias = Array | StandIn
Kind: TypeAlias = Literal["sum", "filled", "whole"]


def is_zero(x: Value) -> bool:
    return isinstance(x, Sum) and not (x.terms or x.carried)


def spread(x: Array, dims: Sequence[int], shape: Sequence[int], spec: AxisSpec) -> Array:
    """`broadcast_in_dim`, split over Explicit axes by `spec`."""
    if len(dims) == len(shape) and jnp.shape(x) == tuple(shape):
        return x
    sharding = jax.NamedSharding(_meshes.mesh_of(x), jax.P(*spec)) if any(spec) else None
    return jax.lax.broadcast_in_dim(x, shape, dims, out_sharding=sharding)


def over_batch(x: Array, aval: Aval, dims: Sequence[int] = ()) -> Array:
    """`x`, whose axes are `dims`, spread over all the batch axes of `aval`."""
    return spread(x, dims, aval.shape[:-2], _meshes.spec_of(aval)[:-2])


def build(x: Value, aval: Aval) -> Array:
    """The array that `x` is or stands for."""
    if not isinstance(x, UniformArray | BroadcastTable | Sum):
        return x
    last, spec = (aval.ndim - 2, aval.ndim - 1), _meshes.spec_of(aval)
    if isinstance(x, Sum):
        x, zeros = x.known(), ad.zeros_like_aval(aval)
        return zeros if x.stack is None else add_terms(x.stack, zeros, x.terms)
    if isinstance(x, UniformArray):
        return _meshes.varying_like(spread(x.values, range(last[0]), aval.shape, spec), aval)
    array = spread(x.source, x.dims + last, aval.shape, spec)
    if x.live is not None:
        array = jnp.where(align(x.live, array), array, jax.lax.stop_gradient(array))
    if x.present is not None:
        array = jnp.where(align(x.present, array), array, 0)
    return _meshes.varying_like(array, aval)


def as_sum(x: Value, aval: Aval, stack: Stack) -> Sum:
    """`x` as terms of the stack's tables.

    A whole array says nothing of which tables the loss read, so those that it has only zeros for
    count as untouched. Otherwise a table would move because of what it is stacked with.
    """
    if isinstance(x, Sum) and (x.stack is None or x.stack.tables == stack.tables):
        return x
    dense = []
    for term in dense_terms(stack, build(x, aval)):
        touched = (term.values != 0).any(axis=(-2, -1))
        dense.append(DenseTerm(term.values, _meshes.on_any(touched, stack.axes), term.table))
    origin = x.origin if isinstance(x, BroadcastTable) else "broadcast_in_dim"
    return Sum((), tuple(dense), stack, fallbacks=(origin,))


def common_kind(cases: Sequence[Value]) -> Kind | None:
    """The one kind of symbolic array that can represent every case of a select, if any."""
    others = [x for x in cases if not is_zero(x)]
    if not others or any(isinstance(x, Sum) for x in others):
        return "sum"
    if all(isinstance(x, UniformArray) for x in others):
        return "filled"
    first = others[0]
    return "whole" if all(_share_an_array(first, x) for x in others) else None


def _share_an_array(a: Value, b: Value) -> bool:
    if not (isinstance(a, BroadcastTable) and isinstance(b, BroadcastTable)) or a.dims != b.dims:
        return False
    if isinstance(a.array, Outer) and isinstance(b.array, Outer):
        return a.array == b.array
    return a.array is b.array


def as_filled(x: Value, aval: Aval) -> UniformArray:
    """A `UniformArray`, a zero or a scalar as a `UniformArray`."""
    if isinstance(x, UniformArray):
        return x
    return UniformArray(over_batch(jnp.asarray(0 if is_zero(x) else x, aval.dtype), aval))


def as_whole(x: Value, aval: Aval, cases: Sequence[Value]) -> BroadcastTable:
    """Converts one case of a select to a `BroadcastTable`, with the structure that all share."""
    wholes = [case for case in cases if isinstance(case, BroadcastTable)]
    own = x if isinstance(x, BroadcastTable) else wholes[0]

    def mask(given: Mask | None, default: bool) -> Mask:
        return over_batch(jnp.asarray(default), aval) if given is None or own is not x else given

    present = live = None
    if len(wholes) < len(cases) or any(case.present is not None for case in wholes):
        present = mask(own.present, own is x)
    stopped = all(case.stopped for case in wholes)
    if not stopped and any(case.stopped or case.live is not None for case in wholes):
        live = mask(None, False) if own.stopped else mask(own.live, True)
    return BroadcastTable(own.array, own.dims, wholes[0].origin, present, live, stopped)
