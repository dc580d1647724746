"""A train state for Flax Linen, or for any pytree of parameters."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from sparse_nnx._docstrings import documented_as
from sparse_nnx._types import ArrayInput, Key, PyTree
from sparse_nnx.autodiff.trainable import trainable
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.nn import names
from sparse_nnx.nn.trainer import Trainer, start
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables import editing
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.faults import InvalidId, is_new_value
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.state import OptimizerState, checked_step
from sparse_nnx.tables.stepping import RateScale, Where, next_step
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables

_NEW = "The new state."


def _joined(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _split(tree: PyTree, like: PyTree) -> tuple[dict[str, Any], PyTree]:
    """A tree's tables by path, and the tree with `None` for all but the dense weights of `like`."""
    tables, is_trained = [], iter(trainable(like, EmbeddingTables))

    def take(path: jax.tree_util.KeyPath, original: object, x: PyTree) -> PyTree:
        if is_tables(original):
            tables.append((_joined(path), x))
        return x if next(is_trained) and not is_tables(original) else None

    dense = jax.tree.map_with_path(take, like, tree, is_leaf=is_tables)
    return names.by_joined_path(tables), dense


def _beside_tables(params: PyTree, dense: PyTree) -> PyTree:
    return jax.tree.map(lambda x, own: x if is_tables(x) else own, params, dense, is_leaf=is_tables)


class TrainState(struct.PyTreeNode):
    """Flax's `TrainState`, for any tree of parameters that holds `EmbeddingTables`.

    Attributes:
      step: the number of updates so far. It is also the tables' step: see `set_step`.
      apply_fn, params, tx: those that `create` was given, with the parameters as they are now.
      opt_state: the state of `tx`.
      table_states: an `OptimizerState` for each set of tables, by its path.

    >>> params = {"bias": jnp.zeros(())}
    >>> state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.5))
    >>> state.apply_gradients(grads={"bias": jnp.ones(())}).params["bias"].item()
    -0.5
    """

    step: jax.Array
    apply_fn: Callable[..., Any] = struct.field(pytree_node=False)
    params: PyTree
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    opt_state: optax.OptState
    table_states: dict[str, OptimizerState]

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any],
        params: PyTree,
        tx: optax.GradientTransformation,
        processor: GradientProcessor | None = None,
        **kwargs: Any,
    ) -> "TrainState":
        """Makes the state before the first step.

        Args:
          apply_fn: usually `model.apply`. It is only kept.
          params: the tree to train.
          tx: the optax transform, as for `snx.Optimizer`.
          processor: acts on each table's gradient.
          **kwargs: fill the fields that a subclass adds.

        Raises:
          ValueError: if `tx` needs a whole table, or delays updates.
        """
        tables, dense = _split(params, params)
        opt_state, states = start(tx, _beside_tables(params, dense), dense, tables, processor)
        return cls(jnp.zeros((), jnp.int32), apply_fn, params, tx, opt_state, states, **kwargs)

    @property
    def invalid_ids(self) -> jax.Array:
        """How many ids so far were outside their table, in lookups and in writes."""
        return trainer_of(self).invalid_ids

    @property
    @documented_as(cast(Any, OptimizerState.last_invalid).fget)
    def last_invalid(self) -> InvalidId | None:
        return trainer_of(self).last_invalid

    def apply_gradients(
        self, *, grads: PyTree, where: Where = True, rate_scale: RateScale = 1.0, **kwargs: Any
    ) -> "TrainState":
        """Takes one step.

        Args:
          grads: the parameters' gradients, from `snx.grad`.
          where: one boolean. If it is false nothing changes. Or a dict of booleans by table, which
            skips those tables only.
          rate_scale: multiplies the tables' learning rates. Or a dict by table.
          **kwargs: replace fields, such as `batch_stats`, even if `where` is false. In a step that
            an invalid id has spoiled, their floats keep their old values.

        Returns:
          The new state.

        Raises:
          ValueError: for an unknown table, or if `grads` lacks a trained one.
        """
        dense = _split(self.params, self.params)[1]
        table_grads, dense_grads = _split(grads, self.params)
        sets, _, dense, opt_state, taken, is_sound = trainer_of(self).update(
            self.tx,
            self.opt_state,
            _beside_tables(self.params, dense),
            dense,
            dense_grads,
            table_grads,
            where,
            rate_scale,
            {},
        )
        params = jax.tree.map(
            lambda old, new: old if new is None else new, self.params, dense, is_leaf=is_tables
        )
        new = self.replace(step=next_step(self.step, taken), params=params, opt_state=opt_state)
        fields = {
            k: _floats_unless(~is_sound, x, getattr(self, k, None)) for k, x in kwargs.items()
        }
        return new._with(sets).replace(**fields)

    @documented_as(OptimizerState.set_step)
    def set_step(self, step: ArrayInput) -> "TrainState":
        states = {path: state.set_step(step) for path, state in self.table_states.items()}
        return self.replace(step=self.step * 0 + checked_step(step), table_states=states)

    @documented_as(OptimizerState.get_slots)
    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, jax.Array]:
        return trainer_of(self).locate(name)[2].get_slots(name, ids)

    @documented_as(OptimizerState.set_slots)
    def set_slots(
        self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None
    ) -> "TrainState":
        trainer = trainer_of(self)
        path = trainer.locate(name)[0]
        state = OptimizerState(trainer.state(path)).set_slots(name, slots, ids)
        return self.replace(table_states=self.table_states | {path: state})

    @documented_as(OptimizerState.changed_rows)
    def changed_rows(self, name: str, since: ArrayInput = 0) -> np.ndarray:
        return trainer_of(self).changed_rows(name, since)

    @documented_as(OptimizerState.reset_rows, _NEW)
    def reset_rows(
        self, name: str, ids: ArrayInput, key: Key, *, initializer: Initializer | None = None
    ) -> "TrainState":
        path, *new = trainer_of(self).edit(editing.reset_rows, name, ids, key, initializer, False)
        return self._with({path: new})

    @documented_as(
        OptimizerState.admit,
        _NEW,
        inputs="keys by feature. That of a `linen.Embed` has the module's path for a name.",
        key="a JAX random key for the new rows. By default, the tables have their own.",
    )
    def admit(self, inputs: Mapping[str, Ids], key: Key | None = None) -> "TrainState":
        trainer, sets = trainer_of(self), {}
        every = [name for _, layout, _ in trainer.holders for name in layout.feature_names]
        unknown = [name for name in inputs if name not in every]
        if unknown:
            raise ValueError(f"Unknown feature {unknown[0]!r}. Use some of {every}.")
        for path, layout, _ in trainer.holders:
            own = {name: x for name, x in inputs.items() if name in layout.feature_names}
            keys, tables = editing.by_vocabulary(layout, own), data_of(trainer.tables[path])
            tables, (state,) = editing.admit([trainer.state(path)], tables, keys, key, False)
            sets[path] = tables, state
        return self._with(sets)

    @documented_as(OptimizerState.evict, "The new state, and the keys that were evicted, as int64.")
    def evict(self, name: str, *, older_than: int) -> tuple["TrainState", np.ndarray]:
        path, *new, keys = trainer_of(self).edit(editing.evict, name, older_than, False)
        return self._with({path: new}), keys

    def _with(self, sets: Mapping[str, Any]) -> "TrainState":
        """The state with a new `TablesData` and `StateData` for some paths."""

        def latest(path: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
            is_new = is_tables(x) and _joined(path) in sets
            return EmbeddingTables(sets[_joined(path)][0]) if is_new else x

        states = {path: OptimizerState(state) for path, (_, state) in sets.items()}
        params = jax.tree.map_with_path(latest, self.params, is_leaf=is_tables)
        return self.replace(params=params, table_states=self.table_states | states)


def _floats_unless(is_spoiled: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new`, but with the floats of `old` in a spoiled step, if the two are alike."""
    structure: Any = jax.tree.structure(new, is_leaf=is_tables)
    if structure != jax.tree.structure(old, is_leaf=is_tables):
        return new

    def kept(x: Any, y: Any) -> Any:
        return jnp.where(is_spoiled, y, x) if is_new_value(x, y) else x

    return jax.tree.map(kept, new, old, is_leaf=is_tables)


def trainer_of(state: TrainState) -> Trainer:
    holders = [(path, layout_of(x), False) for path, x in state.table_states.items()]
    return Trainer(holders, state.table_states, state.step, _split(state.params, state.params)[0])
