"""Arithmetic on gradient trees that mix dense arrays and `SparseGrad`s."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sparse_nnx import _checks
from sparse_nnx.inputs.batch import DenseTerm
from sparse_nnx.ops.update import sum_of_squares
from sparse_nnx.storage import meshes
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.state import as_sparse
from sparse_nnx.tables.tables import EmbeddingTables

Tree = TypeVar("Tree")


def is_tables(x: Any) -> bool:
    """Whether `x` is a set of tables, or a gradient of one."""
    return isinstance(x, EmbeddingTables | SparseGrad)


def _sum_first_axis(x: Any) -> Any:
    is_sparse = isinstance(x, SparseGrad)
    if not (x._token if is_sparse else x).ndim:
        raise ValueError(
            "sum_grads takes gradients that a scan or vmap stacked along a first axis. To add "
            "single ones, use `a + b`."
        )
    if not is_sparse:
        return x.sum(axis=0)
    sparse, dense = x._terms()
    token = x._open_token()
    # To a term, the axis is just one more axis of its batch. Others that remain stay first.
    sparse = jax.tree.map(lambda y: jnp.moveaxis(y, 0, token.ndim - 1), sparse)
    dense = [DenseTerm(b.values.sum(axis=0), b.touched.any(axis=0), b.table) for b in dense]
    return SparseGrad._of(x._layout, sparse, dense, token.sum(axis=0, dtype=jnp.uint32))


def sum_grads(stacked: Tree) -> Tree:
    """Sums a tree of gradients over the first axis, as a `scan` over micro-batches stacks them."""
    return jax.tree.map(_sum_first_axis, stacked, is_leaf=lambda x: isinstance(x, SparseGrad))


def _squares(x: Any) -> jax.Array:
    if not is_tables(x):
        if axes := sorted(meshes.varying(x)):
            raise ValueError(
                f"global_norm: a dense gradient differs between the devices along {axes}. Reduce "
                "it with jax.lax.psum first, or take the norm outside shard_map."
            )
        return jnp.sum(jnp.square(jnp.abs(x).astype(jnp.float32)))
    if x._token.ndim if isinstance(x, SparseGrad) else x._batch_axes:
        return jax.vmap(_squares)(x).sum()
    grad = as_sparse(x)
    terms = [(stack, *grad._terms(stack)) for stack in grad._layout.stacks if stack.optimizer]
    return sum((sum_of_squares(s, p, b) for s, p, b in terms if p or b), jnp.float32(0))


def global_norm(grads: Any) -> jax.Array:
    """The L2 norm of dense and sparse gradients together, with repeated rows added up first."""
    return jnp.sqrt(sum(map(_squares, jax.tree.leaves(grads, is_leaf=is_tables)), jnp.float32(0)))


def clip_by_global_norm(grads: Tree, max_norm: Any) -> Tree:
    """The tree, scaled down if need be so that its `global_norm` is at most `max_norm`."""
    if not isinstance(max_norm, jax.core.Tracer):
        _checks.number("clip_by_global_norm", "max_norm", max_norm, above=0, finite=False)
    norm = global_norm(grads)
    scale = jnp.where(norm <= max_norm, 1.0, max_norm / norm)

    def scaled(x: Any) -> Any:
        return x * (scale if isinstance(x, SparseGrad) else scale.astype(x.dtype))

    return jax.tree.map(scaled, grads, is_leaf=lambda x: isinstance(x, SparseGrad))
