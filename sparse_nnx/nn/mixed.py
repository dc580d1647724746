"""The two halves of a training step: optax for dense weights, and their own rules for tables."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_nnx.core.state import OptimizerState, as_flag
from sparse_nnx.core.tables import EmbeddingTables
from sparse_nnx.core.trees import is_tables
from sparse_nnx.optim.processor import GradientProcessor


def init_state(tables: EmbeddingTables, processor: GradientProcessor | None) -> OptimizerState:
    """`OptimizerState.init`, also for tables that `vmap` made, as in a stack of layers."""
    if tables._lines[0].ndim > 2:
        return jax.vmap(lambda tables: init_state(tables, processor))(tables)
    return OptimizerState.init(tables, processor)


def update_tables(
    path: str, state: OptimizerState, tables: EmbeddingTables, grad: Any, where: Any
) -> tuple[EmbeddingTables, OptimizerState]:
    """`state.update`, likewise."""
    if not is_tables(grad):
        raise ValueError(
            f"The gradients hold nothing for the table at {path!r}. Differentiate with respect to "
            "it, or freeze it with optimizer=None."
        )
    if tables._lines[0].ndim > 2:
        return jax.vmap(functools.partial(update_tables, path, where=where))(state, tables, grad)
    return state.update(tables, grad, where)


def update_dense(
    tx: Any, params: Any, grads: Any, state: Any, where: Any, **extra: Any
) -> tuple[Any, Any]:
    """The new weights and optax state or, if `where` is false, the old ones."""
    updates, new_state = tx.update(grads, state, params, **extra)
    new = optax.apply_updates(params, updates), new_state
    if where is True:
        return new
    flag = as_flag(where)
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, (params, state))
