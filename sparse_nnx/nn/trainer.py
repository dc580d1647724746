"""The two halves of a training step: optax for dense weights, and their own rules for tables."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_nnx._arrays import over_members
from sparse_nnx._types import ArrayInput, Flag, PyTree
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.nn import whole_model
from sparse_nnx.nn.tx_checks import is_trained
from sparse_nnx.tables.grad import SparseGrad, check_grad
from sparse_nnx.tables.has_layout import batch_shape_of, layout_of
from sparse_nnx.tables.state import (
    InvalidCounts,
    OptimizerState,
    apply_update,
    as_sparse,
    check_changes_are_readable,
)
from sparse_nnx.tables.stepping import RateScale, Where, as_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import global_norm, is_tables


class TablesStep(NamedTuple):
    """The arguments of `OptimizerState.update`, for one set of a model's tables."""

    state: OptimizerState
    tables: EmbeddingTables
    grad: SparseGrad
    where: Where
    rate_scale: RateScale


def checked_grad(path: str, tables: EmbeddingTables, grad: object) -> SparseGrad:
    """Checks `grad` against the tables at `path`, and returns it as a `SparseGrad`.

    If all the tables are frozen, `grad` may be `None`, which gives an empty gradient.
    """
    if grad is None and not is_trained(tables):
        return over_members(lambda x: SparseGrad.from_rows(x, {}), len(batch_shape_of(tables)))(
            tables
        )
    if not is_tables(grad):
        raise ValueError(
            f"The gradients hold nothing for the table at {path!r}. Differentiate with respect to "
            "it and pass the result unchanged, or freeze it with optimizer=None."
        )
    check_grad(sparse := as_sparse(grad), layout_of(tables), batch_shape_of(tables))
    return sparse


class Stepped(NamedTuple):
    """The results of `step`.

    Attributes:
      tables: the new tables and state of each set, by its path.
      taken: whether the step counts.
    """

    tables: dict[str, tuple[EmbeddingTables, OptimizerState]]
    updates: optax.Updates
    dense: PyTree
    opt_state: optax.OptState
    taken: jax.Array


def step(
    tx: optax.GradientTransformation,
    steps: Mapping[str, TablesStep],
    dense: PyTree,
    dense_grads: PyTree,
    opt_state: optax.OptState,
    where: Flag,
    extra: Mapping[str, Any],
) -> Stepped:
    """One step of a whole model. An id that read as NaN, in any table, cancels all of it.

    Args:
      extra: further keyword arguments of `tx.update`.
    """
    invalid = {
        path: over_members(
            functools.partial(InvalidCounts.of, where=x.where), len(batch_shape_of(x.tables))
        )(x.grad)
        for path, x in steps.items()
    }
    is_sound = saturating_sum(counts.fatal for counts in invalid.values()) == 0
    taken = as_flag(where) & is_sound
    grads = {path: x.grad for path, x in steps.items()}
    stages = (
        whole_model.stages_of(tx) if any(is_trained(x.tables) for x in steps.values()) else None
    )
    if stages is not None:
        dense_grads, grads, is_accepted = stages.apply(dense_grads, grads, opt_state)
        is_sound &= is_accepted

    def update(path: str, own: TablesStep) -> tuple[EmbeddingTables, OptimizerState]:
        step = functools.partial(
            apply_update, is_sound=is_sound, where=own.where, rate_scale=own.rate_scale
        )
        apply = over_members(step, len(batch_shape_of(own.tables)))
        return apply(own.state, own.tables, grads[path], invalid[path])

    updated = {path: update(path, own) for path, own in steps.items()}
    is_certain = where is True and not steps
    new = _update_dense(tx, dense, dense_grads, opt_state, True if is_certain else taken, **extra)
    updates, dense, new_state = new
    if stages is not None and stages.most_errors is not None and not jax.tree.leaves(dense):
        is_finite = jnp.isfinite(global_norm({path: x.grad for path, x in steps.items()}))
        new_state = optax.tree.where(
            taken, whole_model.count_in_guard(opt_state, new_state, is_finite), opt_state
        )
    return Stepped(updated, updates, dense, new_state, taken)


def _update_dense(
    tx: optax.GradientTransformation,
    params: PyTree,
    grads: PyTree,
    state: optax.OptState,
    where: Flag,
    **extra: Any,
) -> tuple[optax.Updates, PyTree, optax.OptState]:
    """Runs `tx`, and returns the updates, the new weights and the new optax state.

    If `where` is false, it returns zero updates, and the old weights and state.
    """
    updates, new_state = tx.update(grads, state, params, **extra)
    new = updates, optax.apply_updates(params, updates), new_state
    if where is True:
        return new
    flag, old = as_flag(where), (optax.tree.zeros_like(updates), params, state)
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, old)


def changed_rows(
    state: OptimizerState,
    name: str,
    step: jax.Array | int,
    since: ArrayInput,
    tables: EmbeddingTables | None,
) -> np.ndarray:
    """Calls `state.changed_rows`, converting `since` from the model's step count to the state's.

    `step` is the model optimizer's current step, which can be ahead of `state.step` after a warm
    start. If `since` is earlier than the state's first step, every row is returned.
    """
    check_changes_are_readable(state, name)
    # After a warm start, tables with a new rule count their steps from 0 again.
    since, ahead = operator.index(since), max(0, int(step) - int(state.step))
    changed = state.changed_rows(name, 0 if 0 <= since < ahead else since - ahead, tables=tables)
    rows = layout_of(state).locate(name)[1].rows
    return np.arange(rows, dtype=np.int32) if since < ahead else changed
