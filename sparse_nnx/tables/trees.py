"""Arithmetic on gradient trees that mix dense arrays and `SparseGrad`s."""

from typing import TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sparse_nnx import _checks, _meshes
from sparse_nnx._types import COMPUTE_DTYPE, PyTree, Scalar
from sparse_nnx.ops.norms import sum_of_squares
from sparse_nnx.tables.grad import (
    SparseGrad,
    as_sparse,
    batch_shape_of,
    findings_of,
    layout_of,
    make_grad,
    terms_of,
    token_of,
)
from sparse_nnx.tables.tables import EmbeddingTables

Tree = TypeVar("Tree")


def is_tables(x: object) -> TypeGuard[EmbeddingTables | SparseGrad]:
    """Whether `x` is a set of tables, or a gradient of one."""
    return isinstance(x, EmbeddingTables | SparseGrad)


def _is_sparse(x: object) -> bool:
    return isinstance(x, SparseGrad)


def _sum_first_axis(x: SparseGrad | Array) -> SparseGrad | Array:
    batch_shape = batch_shape_of(x) if isinstance(x, SparseGrad) else x.shape
    if not batch_shape:
        raise ValueError(
            "sum_grads takes gradients that a scan or vmap stacked along a first axis. To add "
            "single ones, pass a list of them."
        )
    if not isinstance(x, SparseGrad):
        return x.sum(axis=0)
    terms = terms_of(x).sum_over((0,), len(batch_shape))
    token, findings = token_of(x).sum(axis=0, dtype=jnp.uint32), findings_of(x)
    return make_grad(layout_of(x), terms, token, findings and findings.sum_first_axis())


def sum_grads(stacked: Tree) -> Tree:
    """Adds up the gradients of several micro-batches.

    Args:
      stacked: a tree of arrays and `SparseGrad`s, as a `scan` or `vmap` stacks them along a first
        axis. Or a list of whole models' gradients, each with a `SparseGrad` that is not stacked.

    Returns:
      One gradient: the same tree without that axis, or a tree like those in the list.

    Raises:
      ValueError: if a gradient has no such axis.

    >>> snx.sum_grads({"bias": jnp.ones((4, 2))})["bias"].tolist()
    [4.0, 4.0]
    """
    sparse = [x for x in jax.tree.leaves(stacked, is_leaf=_is_sparse) if _is_sparse(x)]
    if isinstance(stacked, list | tuple) and any(not batch_shape_of(x) for x in sparse):
        return jax.tree.map(lambda *xs: sum(xs[1:], xs[0]), *stacked, is_leaf=_is_sparse)
    return jax.tree.map(_sum_first_axis, stacked, is_leaf=_is_sparse)


def _squares(x: EmbeddingTables | SparseGrad | Array) -> Scalar:
    if not isinstance(x, EmbeddingTables | SparseGrad):
        if axes := sorted(_meshes.varying(x)):
            raise ValueError(
                f"global_norm: a dense gradient differs between the devices along {axes}. Reduce "
                "it with jax.lax.psum first, or take the norm outside shard_map."
            )
        return jnp.sum(jnp.square(jnp.abs(x).astype(COMPUTE_DTYPE)))
    if batch_shape_of(x):
        return jax.vmap(_squares)(x).sum()
    terms = terms_of(as_sparse(x))
    trained = {
        stack: own
        for stack in layout_of(x).stacks
        if stack.optimizer and (own := terms.of(stack.tables))
    }
    return sum_of_squares(tuple(trained), list(trained.values()))


def global_norm(grads: PyTree) -> Scalar:
    """The L2 norm of dense and sparse gradients together, with repeated rows added up first.

    Args:
      grads: a tree of arrays and gradients of tables. Frozen tables don't count.

    Raises:
      ValueError: inside `shard_map`, if a dense array differs between devices.

    >>> embed = snx.Embed(9, 1, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0))
    >>> snx.global_norm([snx.grad(lambda m: m([5, 5, 5]).sum())(embed), jnp.array(4.0)]).item()
    5.0
    """
    leaves = jax.tree.leaves(grads, is_leaf=is_tables)
    return jnp.sqrt(sum(map(_squares, leaves), COMPUTE_DTYPE(0)))


def clip_by_global_norm(grads: Tree, max_norm: ArrayLike) -> Tree:
    """Scales gradients down, if need be, so that their `global_norm` is at most `max_norm`.

    Returns:
      A tree like `grads`.

    Raises:
      ValueError: unless `max_norm` is positive.

    >>> snx.clip_by_global_norm(jnp.array([3.0, 4.0]), 2.5).tolist()
    [1.5, 2.0]
    """
    if not isinstance(max_norm, jax.core.Tracer):
        _checks.number("clip_by_global_norm", "max_norm", max_norm, above=0, finite=False)
    norm = global_norm(grads)
    scale = jnp.where(norm <= max_norm, 1.0, max_norm / norm)

    def scaled(x: SparseGrad | Array) -> SparseGrad | Array:
        return x * (scale if isinstance(x, SparseGrad) else scale.astype(x.dtype))

    return jax.tree.map(scaled, grads, is_leaf=_is_sparse)
