"""The gradient of a set of tables."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from sparse_nnx.inputs.batch import Batch, DenseTerm, SparseTerm, merge_dense
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.ops import logical, ordering
from sparse_nnx.ops.lookup import scatter, split_alike
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.optim.base import SlotSpec
from sparse_nnx.storage.stack import Layout, Stack
from sparse_nnx.tables import initialize

if TYPE_CHECKING:
    from sparse_nnx.tables.tables import EmbeddingTables


def dense_terms(stack: Stack, lines: jax.Array) -> list[DenseTerm]:
    """A dense gradient of a stack, by table."""
    touched = jnp.ones(lines.shape[:-2], bool)
    return [DenseTerm(read_rows(stack, lines, table=t)[0], touched, t) for t in stack.tables]


def densify(
    stack: Stack, lines: jax.Array, sparse: Sequence[SparseTerm], dense: Sequence[DenseTerm]
) -> Any:
    """`lines` with the terms added."""
    if sparse:
        (lines,) = scatter(stack, lines, split_alike(stack, lines, sparse))
    for term in dense:
        (lines,) = write_rows(stack, lines, term.values, table=term.table, add=True)
    return lines


def _unsealed(batch: Batch) -> Batch:
    ids, bags = jax.tree.map(lambda x: ordering.unseal(x, jnp.int32), (batch.ids, batch.bags))
    weights = jax.tree.map(lambda x: ordering.unseal(x, jnp.float32), batch.weights)
    return batch.replace(ids=ids, weights=weights, bags=bags)


@jax.tree_util.register_pytree_with_keys_class
class SparseGrad:
    """The gradient of `EmbeddingTables`: ids and their values, and perhaps a dense term.

    It supports `a + b`, `a - b`, `g * scalar` and `g / scalar`. It is a pytree, so it passes
    through `jit` and `scan`, but its ids are opaque: a `tree.map`, an optax transform or a `pmean`
    that would do arithmetic on them raises. Make one with `snx.grad`, `tables.vjp`, `tables.grad`
    or `from_rows`.
    """

    __array_ufunc__ = None  # So that NumPy leaves `scalar * grad` to `__rmul__`.

    def __init__(self, layout: Layout, sparse: Any, dense: Any, token: Any) -> None:
        self._layout, self._sparse, self._dense, self._token = layout, sparse, dense, token

    @classmethod
    def _of(
        cls,
        layout: Layout,
        sparse: Sequence[SparseTerm],
        dense: Sequence[DenseTerm],
        token: jax.Array,
    ) -> "SparseGrad":
        return cls(
            layout,
            tuple(
                SparseTerm(jax.tree.map(ordering.seal, term.batch), term.values) for term in sparse
            ),
            tuple(
                DenseTerm(term.values, ordering.seal(term.touched.astype(jnp.uint32)), term.table)
                for term in merge_dense(*dense)
            ),
            ordering.seal(token),
        )

    def _terms(self, stack: Stack | None = None) -> tuple[list[SparseTerm], list[DenseTerm]]:
        """The terms in the open, of one stack or of all."""
        sparse = [p for p in self._sparse if stack is None or p.batch.table in stack.tables]
        dense = [b for b in self._dense if stack is None or b.table in stack.tables]
        return (
            [SparseTerm(_unsealed(p.batch), p.values.astype(jnp.float32)) for p in sparse],
            [
                DenseTerm(
                    b.values.astype(jnp.float32),
                    ordering.unseal(b.touched, jnp.uint32) > 0,
                    b.table,
                )
                for b in dense
            ],
        )

    def _open_token(self) -> jax.Array:
        return ordering.unseal(self._token, jnp.uint32)

    def _check(self, layout: Layout, batch_shape: tuple[int, ...] = ()) -> None:
        """Raises unless this is a single gradient for tables of that layout and batch axes."""
        if self._layout.stacks != layout.stacks:
            raise ValueError(
                f"This gradient belongs to other tables: {self._layout} differs from {layout} in "
                "names, sizes, optimizers, mesh or backend."
            )
        if self._token.shape != batch_shape:
            raise ValueError(
                f"This SparseGrad holds {self._token.shape} gradients that a scan or vmap stacked. "
                "Add them up with snx.sum_grads first."
            )

    @classmethod
    def from_rows(
        cls, tables: "EmbeddingTables", rows: Mapping[str, tuple[Any, Any]]
    ) -> "SparseGrad":
        """The gradient that gives row `ids[i]` of each named table `values[i]`; repeats add up.

        Args:
          tables: the tables that it is for.
          rows: `{table name: (ids, values)}`, with values of shape `ids.shape + (D,)`.
        """
        sparse = []
        for name, (ids, values) in rows.items():
            batch = make_batch(name, tables._layout.locate(name)[1], "none", ids)
            values = jnp.asarray(values, jnp.float32)
            if values.shape != batch.pooled_shape:
                raise ValueError(
                    f"Table {name!r}: these ids need rows of shape {batch.pooled_shape}, got "
                    f"{values.shape}."
                )
            sparse.append(SparseTerm(batch, values))
        return cls._of(tables._layout, sparse, [], jnp.uint32(0))

    def to_dense(self, name: str) -> jax.Array:
        """The gradient of table `name` as an array `[V, D]`, which takes that much memory."""
        if self._token.ndim:
            return jax.vmap(lambda grad: grad.to_dense(name))(self)
        return _to_dense(self, name)

    def __add__(self, other: Any) -> "SparseGrad":
        if isinstance(other, int) and other == 0:  # As `sum` starts.
            return self
        if not isinstance(other, SparseGrad):
            return NotImplemented
        fewer, more = sorted((self, other), key=lambda grad: grad._token.ndim)
        more._check(fewer._layout, fewer._token.shape)
        (sparse, dense), (more_parts, more_blocks) = self._terms(), other._terms()
        token = self._open_token() | other._open_token()
        return self._of(self._layout, sparse + more_parts, dense + more_blocks, token)

    def __mul__(self, scalar: Any) -> "SparseGrad":
        if isinstance(scalar, SparseGrad) or jnp.ndim(scalar):
            raise TypeError("A SparseGrad can only be scaled by a scalar.")
        scalar = jnp.asarray(scalar, jnp.float32)
        return jax.tree.map(
            lambda x: x * scalar if jnp.issubdtype(x.dtype, jnp.floating) else x, self
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "SparseGrad":
        return self * (1 / jnp.asarray(scalar, jnp.float32))

    def __neg__(self) -> "SparseGrad":
        return self * -1

    def __sub__(self, other: "SparseGrad") -> "SparseGrad":
        return self + -other

    def __repr__(self) -> str:
        terms = [
            f"{p.batch.table.name}: {getattr(p.batch.ids, 'size', '?')} ids" for p in self._sparse
        ]
        terms += [f"{term.table.name}: dense" for term in self._dense]
        return f"SparseGrad({', '.join(terms)})"

    def tree_flatten_with_keys(self) -> tuple[Any, Layout]:
        names = ("_sparse", "_dense", "_token")
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: Any) -> "SparseGrad":
        return cls(layout, *children)


@functools.partial(jax.jit, static_argnums=1)
def _to_dense(grad: SparseGrad, name: str) -> jax.Array:
    index, table = grad._layout.locate(name)
    stack = grad._layout.stacks[index]
    sparse, dense = grad._terms(stack)
    lines = densify(
        stack,
        initialize.constant_array(stack, SlotSpec()),
        [term for term in sparse if term.batch.table == table],
        [term for term in dense if term.table == table],
    )
    return logical.get_logical(stack, table, lines)
