"""The pure core of `Optimizer` and `TrainState`: optax for dense weights, and rules for tables."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_nnx._arrays import over_members
from sparse_nnx._types import Count, Flag, PyTree
from sparse_nnx.inputs.counting import MOST, saturating_sum
from sparse_nnx.nn import names, whole_model
from sparse_nnx.nn.tx_checks import is_trained
from sparse_nnx.tables import settling, stepping
from sparse_nnx.tables.data import StateData, TablesData, data_of
from sparse_nnx.tables.grad import SparseGrad, as_sparse, batch_shape_of, check_grad, layout_of
from sparse_nnx.tables.ledger import PackedFields
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.stepping import Faults, RateScale, Where, as_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import global_norm, is_tables


def _checked_grad(path: str, tables: EmbeddingTables, grad: object) -> SparseGrad:
    """`grad` as a `SparseGrad` of the tables at `path`. For frozen ones it may be `None`."""
    if grad is None and not is_trained(tables):
        empty = over_members(lambda x: SparseGrad.from_rows(x, {}), len(batch_shape_of(tables)))
        return empty(tables)
    if not is_tables(grad):
        raise ValueError(
            f"The gradients hold nothing for the table at {path!r}. Differentiate with respect to "
            "it and pass the result unchanged, or freeze it with optimizer=None."
        )
    sparse = as_sparse(grad)
    check_grad(sparse, layout_of(tables), batch_shape_of(tables))
    return sparse


class Stepped(NamedTuple):
    """The results of `Trainer.update`.

    Attributes:
      sets: the new tables and state of each set, by its path.
      taken: whether the step counts.
    """

    sets: dict[str, tuple[TablesData, StateData]]
    updates: optax.Updates
    dense: PyTree
    opt_state: optax.OptState
    taken: jax.Array


@dataclasses.dataclass(frozen=True)
class Trainer:
    """An optimizer's view of its model's tables. Sets of tables go by their path in the model.

    Attributes:
      step: the optimizer's, which is also that of all its tables.
      tables: the sets that it trains, or none where a method needs only their states.
      watched: the bookmarks for each stack of the model's other sets, by which a delta knows
        whether those have changed.
    """

    holders: names.Holders
    states: Mapping[str, OptimizerState]
    step: Any
    tables: Mapping[str, EmbeddingTables]
    watched: Mapping[str, Sequence[PackedFields]] = dataclasses.field(default_factory=dict)

    @property
    def invalid_ids(self) -> Count:
        return saturating_sum(state.invalid_ids for state in self.states.values())

    def state(self, path: str) -> StateData:
        """The state of a set at the optimizer's step, which a user may have assigned."""
        step = jnp.minimum(jnp.asarray(self.step), MOST - 1).astype(jnp.int32)
        return settling.at_step(data_of(self.states[path]), step)

    def locate(self, name: str) -> tuple[str, str, OptimizerState]:
        """The path of the set that holds a table, the table's name there, and the set's state."""
        path, own = names.locate(self.holders, name)
        return path, own, self.states[path]

    def edit(self, edit: Callable[..., tuple], name: str, *args: object) -> tuple:
        """Runs `edit(state, tables, name, *args)`. It gives the set's path, and the results."""
        path, own, _ = self.locate(name)
        return path, *edit(self.state(path), data_of(self.tables[path]), own, *args)

    def changed_rows(self, name: str, since: Any) -> Any:
        path, own, state = self.locate(name)
        if not batch_shape_of(state):  # Otherwise the state raises.
            state = OptimizerState(data_of(state).replace(step=self.step))
        return state.changed_rows(own, since, tables=self.tables.get(path))

    def update(
        self,
        tx: optax.GradientTransformation,
        opt_state: optax.OptState,
        dense: PyTree,
        dense_grads: PyTree,
        table_grads: Mapping[str, object],
        where: Where,
        rate_scale: RateScale,
        extra: Mapping[str, Any],
    ) -> Stepped:
        """One step of a whole model. An id that read as NaN, in any table, cancels all of it.

        Args:
          extra: further keyword arguments of `tx.update`.
        """
        wheres, scales = names.by_path(self.holders, where), names.by_path(self.holders, rate_scale)
        given = {k: _checked_grad(k, x, table_grads.get(k)) for k, x in self.tables.items()}
        faults, is_sound = {}, jnp.bool(True)
        for path, tables in self.tables.items():
            count = functools.partial(Faults.of, where=wheres[path])
            batch_axes = len(batch_shape_of(tables))
            faults[path] = over_members(count, batch_axes)(data_of(tables), given[path])
            is_sound &= ~faults[path].cancels.any()
        flag = stepping.whole_step_flag(where)
        taken, grads = as_flag(flag) & is_sound, given
        stages = whole_model.stages_of(tx) if any(map(is_trained, self.tables.values())) else None
        if stages is not None:
            dense_grads, grads, is_accepted = stages.apply(dense_grads, grads, opt_state)
            is_sound &= is_accepted
        sets = {}
        for path, tables in self.tables.items():
            step = functools.partial(
                stepping.update,
                is_sound=is_sound,
                where=wheres[path],
                rate_scale=scales[path],
                path=path,
            )
            operands = self.state(path), data_of(tables), grads[path], faults[path]
            sets[path] = over_members(step, len(batch_shape_of(tables)))(*operands)
        is_certain = flag is True and not sets
        updates, dense, new_state = _update_dense(
            tx, dense, dense_grads, opt_state, True if is_certain else taken, **extra
        )
        if stages is not None and stages.most_errors is not None and not jax.tree.leaves(dense):
            counted = whole_model.count_in_guard(
                opt_state, new_state, jnp.isfinite(global_norm(given))
            )
            new_state = optax.tree.where(taken, counted, opt_state)
        return Stepped(sets, updates, dense, new_state, taken)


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
