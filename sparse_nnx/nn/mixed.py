"""The two halves of a training step: optax for dense weights, and their own rules for tables."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_nnx._types import Flag, PyTree
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.layout import batch_shape_of, layout_of
from sparse_nnx.tables.state import OptimizerState, as_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables


def update_tables(
    path: str,
    state: OptimizerState,
    tables: EmbeddingTables,
    grad: SparseGrad | EmbeddingTables | None,
    where: Flag,
) -> tuple[EmbeddingTables, OptimizerState]:
    """`state.update`, also for tables that `vmap` made, as in a stack of layers."""
    if batch_shape_of(tables):
        return jax.vmap(functools.partial(update_tables, path, where=where))(state, tables, grad)
    if grad is None and not any(stack.optimizer for stack in layout_of(tables).stacks):
        grad = SparseGrad.from_rows(tables, {})
    if not is_tables(grad):
        raise ValueError(
            f"The gradients hold nothing for the table at {path!r}. Differentiate with respect to "
            "it and pass the result unchanged, or freeze it with optimizer=None."
        )
    return state.update(tables, grad, where)


def update_dense(
    tx: optax.GradientTransformation,
    params: PyTree,
    grads: PyTree,
    state: optax.OptState,
    where: Flag,
    **extra: Any,
) -> tuple[optax.Updates, PyTree, optax.OptState]:
    """The updates, new weights and new optax state; unless `where`, zeros and the old ones."""
    updates, new_state = tx.update(grads, state, params, **extra)
    new = updates, optax.apply_updates(params, updates), new_state
    if where is True:
        return new
    flag, old = as_flag(where), (optax.tree.zeros_like(updates), params, state)
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, old)
