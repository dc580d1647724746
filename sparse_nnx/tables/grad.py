"""The gradient of a set of tables."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import random
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float32, UInt32

from sparse_nnx._types import COMPUTE_DTYPE, ArrayInput, Stored, Token
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.inputs.prepare import term_of_rows
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops.checks import refuse_integers
from sparse_nnx.ops.lookup import add_terms
from sparse_nnx.ops.row_order import constant_array, read_logical
from sparse_nnx.ops.rows import read_rows
from sparse_nnx.storage.array import kernel_dtype
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.data import Facade, TablesData, data_of
from sparse_nnx.tables.layout import Layout


def _refuse(*_: object) -> NoReturn:
    raise TypeError("The arrays inside tables and their gradients are not random keys.")


class Seal:
    """A kind of array that JAX carries through every transform, but refuses to do arithmetic on.

    A gradient's ids are leaves of a pytree, so `jax.tree.map(lambda x: 2 * x, grads)` would
    silently double them. Random keys have just the protection that they need, so they travel as
    keys. JAX's error messages show their type as `key<tag>`.
    """

    def __init__(self, name: str, tag: str) -> None:
        self._impl = random.define_prng_impl(
            key_shape=(1,),
            seed=_refuse,
            split=_refuse,
            random_bits=_refuse,
            fold_in=_refuse,
            name=name,
            tag=tag,
        )
        self._dtype_name = f"key<{tag}>"

    def holds(self, x: object) -> bool:
        """Whether `x` is an array with this seal."""
        return isinstance(x, Array) and str(x.dtype) == self._dtype_name

    def close(self, x: Array) -> Array:
        """Wraps a 32-bit array as PRNG keys, so that arithmetic on it raises until `unseal`."""
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
        return jax.random.wrap_key_data(jax.lax.expand_dims(bits, [-1]), impl=self._impl)


def unseal(sealed: Array, dtype: DTypeLike) -> Array:
    """The array that was sealed, which had type `dtype`."""
    return jax.lax.bitcast_convert_type(jax.lax.squeeze(jax.random.key_data(sealed), [-1]), dtype)


_SEAL = Seal("sparse_nnx_ids", "SparseGrad ids: use snx.Optimizer, or tree.map with is_leaf")


@jax.custom_jvp
def _constant(weights: Array) -> Array:
    """Sealed weights would silently get a zero derivative, so asking for one raises."""
    return weights


@_constant.defjvp
def _(*_: object) -> NoReturn:
    raise NotImplementedError(
        "A SparseGrad can't be differentiated with respect to bag weights. Use jax.grad for the "
        "inner gradient."
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Findings:
    """What `value_and_grad` found out about invalid ids, for the update. Arrays have batch axes.

    Attributes:
      is_spoiled: 1 if such an id's NaN reached the loss or any gradient.
      unlisted: for the lookups that have no terms, as under `stop_gradient`, by their table's
        name: how many ids were invalid, and the bits of one.
      is_complete: false once terms have been added that nobody has checked.
    """

    is_spoiled: UInt32[Array, "*batch"]
    unlisted: dict[str, tuple[UInt32[Array, "*batch"], UInt32[Array, "*batch"]]]
    is_complete: bool = dataclasses.field(default=True, metadata={"static": True})

    def plus(self, other: "Findings | None") -> "Findings":
        if other is None:
            return dataclasses.replace(self, is_complete=False)
        unlisted = self.unlisted | other.unlisted
        for name in self.unlisted.keys() & other.unlisted.keys():
            (a, one), (b, another) = self.unlisted[name], other.unlisted[name]
            unlisted[name] = jnp.minimum(a + b, MOST), jnp.maximum(one, another)
        is_complete = self.is_complete and other.is_complete
        return Findings(self.is_spoiled | other.is_spoiled, unlisted, is_complete)

    def sum_first_axis(self) -> "Findings":
        def total(counts: Array) -> Array:
            return jnp.minimum(counts, MOST // len(counts)).sum(axis=0, dtype=jnp.uint32)

        unlisted = {k: (total(n), bits.max(axis=0)) for k, (n, bits) in self.unlisted.items()}
        return Findings(self.is_spoiled.max(axis=0), unlisted, self.is_complete)


@jax.tree_util.register_pytree_with_keys_class
class SparseGrad:
    """The gradient of `EmbeddingTables`: ids and their values, and perhaps a dense part.

    It supports `a + b`, `a - b`, `g * scalar` and `g / scalar`. It is a pytree, so it passes
    through `jit` and `scan`, but its ids are opaque: a `tree.map`, an optax transform or a `pmean`
    that would do arithmetic on them raises. Make one with `snx.grad`, `tables.vjp`, `tables.grad`
    or `from_rows`.

    >>> table = snx.TableSpec(name="t", vocabulary_size=3, embedding_dim=1, optimizer=None)
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="f", table_spec=table)])
    >>> grad = snx.SparseGrad.from_rows(tables, {"t": ([2, 2], [[1.0], [3.0]])})
    >>> (grad / 2).to_dense("t").tolist()
    [[0.0], [0.0], [2.0]]
    """

    __array_ufunc__ = None  # So that NumPy leaves `scalar * grad` to `__rmul__`.

    def __init__(
        self,
        layout: Layout,
        sparse: tuple[SparseTerm, ...],
        dense: tuple[DenseTerm, ...],
        token: Array,
        findings: Findings | None,
    ) -> None:
        self._layout, self._sparse, self._dense = layout, sparse, dense
        self._token, self._findings = token, findings

    @classmethod
    def from_rows(
        cls, tables: Facade[TablesData], rows: Mapping[str, tuple[ArrayInput, ArrayInput]]
    ) -> "SparseGrad":
        """The gradient that gives row `ids[i]` of each named table `values[i]`; repeats add up.

        Args:
          tables: the `EmbeddingTables` that it is for.
          rows: `{table name: (ids, values)}`, with values of shape `ids.shape + (D,)`.

        Raises:
          ValueError: for an unknown table, a wrong shape, or a known id outside its table.
        """
        layout = data_of(tables).layout
        sparse = (term_of_rows(layout.locate(name)[1], *pair) for name, pair in rows.items())
        return make_grad(layout, Terms(tuple(sparse)), jnp.uint32(0))

    def to_dense(self, name: str) -> Float32[Array, "*batch rows width"]:
        """The gradient of table `name` as an array `[V, D]`, which takes that much memory."""
        if self._batch_shape:
            return jax.vmap(lambda grad: grad.to_dense(name))(self)
        return _to_dense(self, name)

    def __add__(self, other: "SparseGrad | int") -> "SparseGrad":
        if isinstance(other, int) and other == 0:  # As `sum` starts.
            return self
        if not isinstance(other, SparseGrad):
            return NotImplemented
        fewer, more = sorted((self, other), key=lambda grad: len(grad._batch_shape))
        check_grad(more, fewer._layout, fewer._batch_shape)
        terms = terms_of(self).plus(terms_of(other))
        own, others = findings_of(self), findings_of(other)
        findings = own.plus(others) if own else others and others.plus(None)
        return make_grad(self._layout, terms, token_of(self) | token_of(other), findings)

    def __mul__(self, scalar: ArrayLike) -> "SparseGrad":
        if isinstance(scalar, SparseGrad) or jnp.ndim(scalar):
            raise TypeError("A SparseGrad can only be scaled by a scalar.")
        scalar = jnp.asarray(scalar, COMPUTE_DTYPE)
        return jax.tree.map(
            lambda x: x * scalar if jnp.issubdtype(x.dtype, jnp.floating) else x, self
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SparseGrad":
        return self * (1 / jnp.asarray(scalar, COMPUTE_DTYPE))

    def __neg__(self) -> "SparseGrad":
        return self * -1

    def __sub__(self, other: "SparseGrad") -> "SparseGrad":
        return self + -other

    def __repr__(self) -> str:
        terms = [f"{x.table.name}: {getattr(x.batch.ids, 'size', '?')} ids" for x in self._sparse]
        terms += [f"{term.table.name}: dense" for term in self._dense]
        return f"SparseGrad({', '.join(terms)})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._token.shape

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Layout]:
        names = ("_sparse", "_dense", "_token", "_findings")
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple) -> "SparseGrad":
        return cls(layout, *children)


def layout_of(x: Facade | SparseGrad) -> Layout:
    """That of some tables, of their optimizer state or of their gradient."""
    return x._layout if isinstance(x, SparseGrad) else data_of(x).layout


def batch_shape_of(x: Facade | SparseGrad) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` gave the leaves of one of those."""
    return x._batch_shape if isinstance(x, SparseGrad) else data_of(x).batch_shape


def make_grad(
    layout: Layout, terms: Terms, token: Token, findings: Findings | None = None
) -> SparseGrad:
    """Seals everything but the terms' values. The token's shape gives the batch axes."""
    if terms and layout.is_integer:
        refuse_integers("trained")

    def sealed(term: SparseTerm) -> SparseTerm:
        batch = term.batch.replace(weights=jax.tree.map(_constant, term.batch.weights))
        return SparseTerm(jax.tree.map(_SEAL.close, batch), term.values)

    dense = (
        DenseTerm(term.values, _SEAL.close(term.touched.astype(jnp.uint32)), term.table)
        for term in Terms().plus(terms).dense
    )
    notes = jax.tree.map(_SEAL.close, (token, findings))
    return SparseGrad(layout, tuple(map(sealed, terms.sparse)), tuple(dense), *notes)


def terms_of(grad: SparseGrad) -> Terms:
    """A gradient's terms, unsealed."""

    def opened(term: SparseTerm) -> SparseTerm:
        batch = term.batch
        ids, offsets = jax.tree.map(lambda x: unseal(x, jnp.int32), (batch.ids, batch.offsets))
        weights = jax.tree.map(lambda x: unseal(x, COMPUTE_DTYPE), batch.weights)
        batch = batch.replace(ids=ids, weights=weights, offsets=offsets)
        return SparseTerm(batch, term.values.astype(kernel_dtype(term.values.dtype)))

    dense = (
        DenseTerm(x.values.astype(COMPUTE_DTYPE), unseal(x.touched, jnp.uint32) > 0, x.table)
        for x in grad._dense
    )
    return Terms(tuple(map(opened, grad._sparse)), tuple(dense))


def token_of(grad: SparseGrad) -> Token:
    return unseal(grad._token, jnp.uint32)


def findings_of(grad: SparseGrad) -> Findings | None:
    return jax.tree.map(lambda x: unseal(x, jnp.uint32), grad._findings)


def check_grad(grad: SparseGrad, layout: Layout, batch_shape: tuple[int, ...] = ()) -> None:
    """Raises unless this is a gradient for tables of that layout and those batch axes."""
    if grad._layout.stacks != layout.stacks:
        raise ValueError(
            f"This gradient belongs to other tables: {grad._layout} differs from {layout} in "
            "names, sizes, optimizers, mesh or backend."
        )
    if grad._batch_shape != batch_shape:
        raise ValueError(
            f"This SparseGrad holds {grad._batch_shape} gradients that a scan or vmap stacked. "
            "Add them up with snx.sum_grads first."
        )


def dense_terms(stack: Stack, stored: Stored) -> tuple[DenseTerm, ...]:
    """A gradient that is stored as the stack's weights are, as a term for each table."""
    touched = jnp.ones(stack.storage.batch_shape(stored), bool)
    return tuple(
        DenseTerm(read_rows(stack, stored, table=table, storage=stack.storage)[0], touched, table)
        for table in stack.tables
    )


@functools.partial(jax.jit, static_argnums=1)
def _to_dense(grad: SparseGrad, name: str) -> Array:
    index, table = grad._layout.locate(name)
    stack = grad._layout.stacks[index].in_float32
    zeros = constant_array(stack, stack.storage, 0)
    return read_logical(
        stack, table, stack.storage, add_terms(stack, zeros, terms_of(grad).of([table]))
    )


def as_sparse(grads: SparseGrad | Facade[TablesData]) -> SparseGrad:
    """A gradient of either kind as a `SparseGrad`. `jax.grad` gives `EmbeddingTables`."""
    if isinstance(grads, SparseGrad):
        return grads
    if not isinstance(grads, Facade) or not isinstance(data_of(grads), TablesData):
        raise TypeError(
            f"Expected a SparseGrad, got a {type(grads).__name__}. Make one from the outputs' "
            "gradients with tables.grad(ids, d_out)."
        )
    data = data_of(grads)
    pairs = zip(data.layout.stacks, data.weights, strict=True)
    dense = (term for stack, x in pairs if stack.optimizer for term in dense_terms(stack, x))
    return make_grad(
        data.layout, Terms(dense=tuple(dense)), jnp.zeros(data.batch_shape, jnp.uint32)
    )
