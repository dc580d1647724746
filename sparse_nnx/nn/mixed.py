"""The two halves of a training step: optax for dense weights, and their own rules for tables."""

import functools
import warnings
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

_WRAPPERS = {
    optax.MultiStepsState: ("MultiSteps", "Accumulate with `+` or snx.sum_grads instead"),
    optax.ApplyIfFiniteState: ("apply_if_finite", "Skip a step with `where=` instead"),
}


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


def init_dense(tx: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """`tx.init`, with a warning for wrappers that seem to control the whole step."""
    if not hasattr(tx, "init"):
        raise TypeError(
            f"tx must be an optax transform for the dense weights, got a {type(tx).__name__}. A "
            "table gets its rule when it is made, as in snx.Embed(..., optimizer=...)."
        )
    state = tx.init(params)
    for node in jax.tree.leaves(state, is_leaf=lambda x: type(x) in _WRAPPERS):
        if type(node) in _WRAPPERS:
            name, fix = _WRAPPERS[type(node)]
            warnings.warn(
                f"optax.{name} acts on the dense weights only: tables take every step. {fix}.",
                stacklevel=3,
            )
    return state


def update_dense(
    tx: optax.GradientTransformation,
    params: PyTree,
    grads: PyTree,
    state: optax.OptState,
    where: Flag,
    **extra: Any,
) -> tuple[PyTree, optax.OptState]:
    """The new weights and optax state or, if `where` is false, the old ones."""
    updates, new_state = tx.update(grads, state, params, **extra)
    new = optax.apply_updates(params, updates), new_state
    if where is True:
        return new
    flag = as_flag(where)
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, (params, state))
