"""The pure core of `Optimizer` and `TrainState`: optax for dense weights, and rules for tables."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_nnx._arrays import over_members
from sparse_nnx._types import Count, PyTree
from sparse_nnx.inputs.counting import MOST, saturating_sum
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.nn import names
from sparse_nnx.nn.model_transform import is_trained, transform_for
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.tables import faults, settling, stepping
from sparse_nnx.tables.data import StateData, TablesData, data_of
from sparse_nnx.tables.grad import (
    SparseGrad,
    as_sparse,
    batch_shape_of,
    check_grad,
    findings_of,
    layout_of,
    make_grad,
    terms_of,
    token_of,
)
from sparse_nnx.tables.layout import UNNAMED, name_in_model
from sparse_nnx.tables.ledger import PackedFields
from sparse_nnx.tables.state import OptimizerState, initial_state
from sparse_nnx.tables.stepping import Faults, RateScale, Where, as_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables
from sparse_nnx.tracing.step import Outcome
from sparse_nnx.tracing.totals import GradientTotals, SetGradient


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


def _scaled(grad: SparseGrad, factors: Mapping[str, jax.Array]) -> SparseGrad:
    """The gradient with some tables' multiplied."""
    if not factors:
        return grad

    def scaled(term: Any) -> Any:
        factor = factors.get(term.table.name)
        return term if factor is None else dataclasses.replace(term, values=term.values * factor)

    terms = Terms(*(tuple(map(scaled, own)) for own in terms_of(grad)))
    return make_grad(layout_of(grad), terms, token_of(grad), findings_of(grad))


def start(
    tx: optax.GradientTransformation,
    params: PyTree,
    dense: PyTree,
    tables: Mapping[str, EmbeddingTables],
    processor: GradientProcessor | None,
    slot: Callable[[], Any] = lambda: None,
) -> tuple[optax.OptState, dict[str, OptimizerState]]:
    """The state of `tx`, and that of each set of tables, before the first step.

    Args:
      params: the `dense` weights and the `tables` together.
      slot: makes what the state of `tx` has in the place of each of a table's slots.
    """
    transform = transform_for(tx, params, dense)
    opt_state = transform.initial_state(dense, slot) if transform else tx.init(dense)
    states = {
        path: initial_state(data_of(x), processor, transform.slots_at(path) if transform else {})
        for path, x in tables.items()
    }
    return opt_state, {path: OptimizerState(x) for path, x in states.items()}


class Stepped(NamedTuple):
    """The results of `Trainer.update`.

    Attributes:
      sets: the new tables and state of each set, by its path.
      taken: whether the step counts.
      is_sound: false if an invalid id has spoiled it.
    """

    sets: dict[str, tuple[TablesData, StateData]]
    updates: optax.Updates
    dense: PyTree
    opt_state: optax.OptState
    taken: jax.Array
    is_sound: jax.Array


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

    @property
    def last_invalid(self) -> faults.InvalidId | None:
        return faults.latest([data_of(state).last_invalid for state in self.states.values()])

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
        params: PyTree,
        dense: PyTree,
        dense_grads: PyTree,
        table_grads: Mapping[str, object],
        where: Where,
        rate_scale: RateScale | None,
        extra: Mapping[str, Any],
    ) -> Stepped:
        """One step of a whole model. An invalid id that spoils any gradient cancels all of it.

        Args:
          params: the `dense` weights and the tables together.
          extra: further keyword arguments of `tx.update`.
        """
        wheres, scales = (
            names.by_path(self.holders, where),
            names.by_path(self.holders, 1.0 if rate_scale is None else rate_scale),
        )
        given = {k: _checked_grad(k, x, table_grads.get(k)) for k, x in self.tables.items()}
        found = {}
        for path, tables in self.tables.items():
            count = functools.partial(Faults.of, where=wheres[path])
            batch_axes = len(batch_shape_of(tables))
            found[path] = over_members(count, batch_axes)(data_of(tables), given[path])
        is_sound = stepping.is_step_sound([*given.values()], [*found.values()], dense_grads)
        is_blind = not any(isinstance(x, SparseGrad) for x in table_grads.values())
        if is_blind and (
            self.tables or self.watched
        ):  # No ids came along, so any NaN may be theirs.
            gradients = [(layout_of(x), terms_of(x)) for x in given.values()]
            is_sound &= ~faults.is_not_finite(gradients, dense_grads)
        flag = stepping.whole_step_flag(where)
        taken, transform = as_flag(flag) & is_sound, transform_for(tx, params, dense)
        outcome = Outcome([], [], {}, {})
        if transform is None:
            updates, new_state = tx.update(dense_grads, opt_state, dense, **extra)
        else:
            traced = transform.trace(dense_grads, opt_state, extra)
            if rate_scale is None:
                traced.check_nothing_steers(list(extra))
            by_set = {
                path: SetGradient(layout_of(x).stacks, terms_of(x), len(batch_shape_of(x)))
                for path, x in given.items()
            }
            outcome = traced.run(GradientTotals(by_set))
            updates = jax.tree.unflatten(jax.tree.structure(dense), outcome.updates)
            new_state = jax.tree.unflatten(jax.tree.structure(opt_state), outcome.state)
        sets, unnamed = {}, {path for path, _, is_unnamed in self.holders if is_unnamed}
        for path, tables in self.tables.items():
            step = functools.partial(
                stepping.update,
                is_sound=is_sound,
                where=wheres[path],
                rate_scale=scales[path],
                path=path,
                steps=_at(path, outcome.steps),
                names={UNNAMED: name_in_model(path)} if path in unnamed else {},
            )
            grad = _scaled(given[path], _at(path, outcome.factors))
            operands = self.state(path), data_of(tables), grad, found[path]
            sets[path] = over_members(step, len(batch_shape_of(tables)))(*operands)
        new = updates, optax.apply_updates(dense, updates), new_state
        if sets or self.watched or flag is not True:
            old = optax.tree.zeros_like(updates), dense, opt_state
            new = jax.tree.map(functools.partial(jnp.where, taken), new, old)
        return Stepped(sets, *new, taken, is_sound)


def _at(path: str, by_table: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries of one set's tables, by their names."""
    return {name: x for (own, name), x in by_table.items() if own == path}
