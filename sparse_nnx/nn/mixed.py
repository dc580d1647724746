"""The two halves of a training step: optax for dense weights, and their own rules for tables."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_nnx._types import ArrayInput, Flag, PyTree
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.layout import batch_shape_of, layout_of
from sparse_nnx.tables.state import OptimizerState, check_changes_are_readable
from sparse_nnx.tables.stepping import RateScale, Where, as_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables


def update_tables(
    path: str,
    state: OptimizerState,
    tables: EmbeddingTables,
    grad: SparseGrad | EmbeddingTables | None,
    where: Where,
    rate_scale: RateScale,
) -> tuple[EmbeddingTables, OptimizerState]:
    """`state.update`, also for tables that `vmap` made, as in a stack of layers."""
    if batch_shape_of(tables):
        return jax.vmap(functools.partial(update_tables, path, where=where, rate_scale=rate_scale))(
            state, tables, grad
        )
    if grad is None and not any(stack.optimizer for stack in layout_of(tables).stacks):
        grad = SparseGrad.from_rows(tables, {})
    if not is_tables(grad):
        raise ValueError(
            f"The gradients hold nothing for the table at {path!r}. Differentiate with respect to "
            "it and pass the result unchanged, or freeze it with optimizer=None."
        )
    return state.update(tables, grad, where, rate_scale=rate_scale)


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


def changed_rows(
    state: OptimizerState, name: str, step: jax.Array, since: ArrayInput
) -> np.ndarray:
    """`state.changed_rows`, where `since` counts steps of an optimizer that is at `step`."""
    check_changes_are_readable(state, name)
    # After a warm start, tables with a new rule count their steps from 0 again.
    since, ahead = operator.index(since), max(0, int(step) - int(state.step))
    changed = state.changed_rows(name, 0 if 0 <= since < ahead else since - ahead)
    rows = layout_of(state).locate(name)[1].rows
    return np.arange(rows, dtype=np.int32) if since < ahead else changed
