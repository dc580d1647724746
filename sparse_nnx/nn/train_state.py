"""A train state for Flax Linen, or for any pytree of parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from sparse_nnx._types import ArrayInput, Key, PyTree
from sparse_nnx.autodiff.trainable import trainable
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.nn import names, trainer
from sparse_nnx.nn.tx_checks import checked_init
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.keyed import by_vocabulary
from sparse_nnx.tables.state import OptimizerState, admit_keys, next_step
from sparse_nnx.tables.stepping import RateScale, Where, whole_step_flag
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables


def _split(tree: PyTree, like: PyTree) -> tuple[dict[str, Any], PyTree]:
    """A tree's tables by path, and the tree with `None` for all but the dense weights of `like`."""
    tables, is_trained = [], iter(trainable(like, EmbeddingTables))

    def take(path: jax.tree_util.KeyPath, original: object, x: PyTree) -> PyTree:
        if is_tables(original):
            tables.append((jax.tree_util.keystr(path, simple=True, separator="/"), x))
        return x if next(is_trained) and not is_tables(original) else None

    dense = jax.tree.map_with_path(take, like, tree, is_leaf=is_tables)
    return names.by_joined_path(tables), dense


class TrainState(struct.PyTreeNode):
    """Flax's `TrainState`, for any tree of parameters that holds `EmbeddingTables`.

    Attributes:
      step: the number of updates so far.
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
          tx: the optax transform for the dense weights, as for `snx.Optimizer`.
          processor: acts on each table's gradient.
          **kwargs: fill the fields that a subclass adds.

        Raises:
          ValueError: if a part of `tx` is meant for the whole model, and would skip the tables.
        """
        tables, dense = _split(params, params)
        states = {path: OptimizerState.init(x, processor) for path, x in tables.items()}
        opt_state = checked_init(tx, dense, params, processor)
        return cls(jnp.zeros((), jnp.int32), apply_fn, params, tx, opt_state, states, **kwargs)

    @property
    def invalid_ids(self) -> jax.Array:
        """How many ids so far were outside their table, in lookups and in writes."""
        return saturating_sum(state.invalid_ids for state in self.table_states.values())

    def apply_gradients(
        self, *, grads: PyTree, where: Where = True, rate_scale: RateScale = 1.0, **kwargs: Any
    ) -> "TrainState":
        """Takes one step.

        Args:
          grads: the parameters' gradients, from `snx.grad`.
          where: one boolean. If it is false nothing changes. Or a dict of booleans by table, which
            skips those tables only.
          rate_scale: multiplies the tables' learning rates. Or a dict by table.
          **kwargs: replace fields, even in a step that is skipped.

        Returns:
          The new state.

        Raises:
          ValueError: for an unknown table, or if `grads` lacks a trained one.
        """
        wheres = names.by_path(self._holders, where)
        scales = names.by_path(self._holders, rate_scale)
        tables, dense = _split(self.params, self.params)
        table_grads, dense_grads = _split(grads, self.params)
        steps = {}
        for path, own in tables.items():
            grad = trainer.checked_grad(path, own, table_grads.get(path))
            steps[path] = trainer.TablesStep(
                self.table_states[path], own, grad, wheres[path], scales[path]
            )
        updated, _, dense, opt_state, taken = trainer.step(
            self.tx, steps, dense, dense_grads, self.opt_state, whole_step_flag(where), {}
        )
        new_tables = (x for x, _ in updated.values())

        def latest(old: PyTree, new: PyTree) -> PyTree:
            return next(new_tables) if is_tables(old) else old if new is None else new

        params = jax.tree.map(latest, self.params, dense, is_leaf=is_tables)
        return self.replace(
            step=next_step(self.step, taken),
            params=params,
            opt_state=opt_state,
            table_states={path: state for path, (_, state) in updated.items()},
            **kwargs,
        )

    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, jax.Array]:
        """Reads the optimizer's state for some rows of a table, or for all.

        Args:
          name: the table's, which for a `linen.Embed` is its path.
          ids: row numbers, in an array of any shape. -1 is padding. By default all rows, whole on
            every device.

        Returns:
          For each slot by name, `[*ids.shape, D]` or `[V, D]`, without `D` if it has one value a
          row.

        Raises:
          ValueError: for an unknown table.
        """
        return self.table_states[self._path(name)].get_slots(name, ids)

    def set_slots(
        self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None
    ) -> "TrainState":
        """Replaces some of the optimizer's state for a table.

        Args:
          name: the table's, which for a `linen.Embed` is its path.
          slots: by slot name, in the shapes that `get_slots` gives. Those left out stay.
          ids: row numbers, in an array of any shape. -1 is padding. By default all rows.

        Returns:
          The new state.

        Raises:
          ValueError: for an unknown table or slot, or a wrong shape.
        """
        state = self.table_states[path := self._path(name)].set_slots(name, slots, ids)
        return self.replace(table_states=self.table_states | {path: state})

    def changed_rows(self, name: str, since: ArrayInput = 0) -> np.ndarray:
        """Lists the rows of a table that have been updated, reset or written since some step.

        Args:
          name: the table's, which for a `linen.Embed` is its path.
          since: an earlier value of `step`.

        Returns:
          The sorted row numbers, on the host.

        Raises:
          ValueError: unless the table has `track_changes=True` and `0 <= since <= step`.
        """
        tables = self._tables_at(path := self._path(name))
        return trainer.changed_rows(self.table_states[path], name, self.step, since, tables)

    def reset_rows(
        self, name: str, ids: ArrayInput, key: Key, *, initializer: Initializer | None = None
    ) -> "TrainState":
        """Draws some rows of a table again, and gives them the slots of a new row.

        Args:
          name: the table's, which for a `linen.Embed` is its path.
          ids: row numbers, in an array of any shape. -1 is padding.
          key: a JAX random key.
          initializer: is called with the shape `[ids.size, D]`. By default the rows are drawn as
            the table's own were.

        Returns:
          The new state.

        Raises:
          ValueError: for an unknown table, or a known id outside it.
        """
        path = self._path(name)
        state, old = self.table_states[path], self._tables_at(path)
        return self._replacing(
            path, *state.reset_rows(old, name, ids, key, initializer=initializer)
        )

    def admit(self, inputs: Mapping[str, Ids], key: Key | None = None) -> "TrainState":
        """Gives rows to the new keys of a batch, and starts those rows and their slots afresh.

        Call it in the training step, before the lookup. See `OptimizerState.admit`.

        Args:
          inputs: keys by feature, for any of the parameters' tables. The feature of a `linen.Embed`
            has the module's path for a name. Features of plain tables are ignored.
          key: a JAX random key for the new rows. By default, the tables have their own.

        Returns:
          The new state.

        Raises:
          ValueError: for a feature that no table has.
        """
        known = {path: layout_of(state).feature_names for path, state in self.table_states.items()}
        if unknown := [x for x in inputs if not any(x in own for own in known.values())]:
            every = [name for own in known.values() for name in own]
            raise ValueError(f"Unknown feature {unknown[0]!r}. Use some of {every}.")
        new = self
        for path, state in self.table_states.items():
            own = by_vocabulary(
                layout_of(state), {k: x for k, x in inputs.items() if k in known[path]}
            )
            new = new._replacing(path, *admit_keys(state, new._tables_at(path), own, key))
        return new

    def evict(self, name: str, *, older_than: int) -> tuple["TrainState", np.ndarray]:
        """Frees the rows of the keys that have not been seen for a while. It runs on the host.

        Args:
          name: a keyed table's.
          older_than: a key is evicted if it was in none of that many of the table's last calls of
            `admit`.

        Returns:
          The new state, and the keys that were evicted, as int64.

        Raises:
          ValueError: unless the table is keyed and `older_than` is at least 0.
        """
        path = self._path(name)
        *both, keys = self.table_states[path].evict(
            self._tables_at(path), name, older_than=older_than
        )
        return self._replacing(path, *both), keys  # type: ignore[arg-type]

    def _tables_at(self, path: str) -> EmbeddingTables:
        return _split(self.params, self.params)[0][path]

    def _replacing(self, path: str, tables: EmbeddingTables, state: OptimizerState) -> "TrainState":
        old = self._tables_at(path)
        params = jax.tree.map(lambda x: tables if x is old else x, self.params, is_leaf=is_tables)
        return self.replace(params=params, table_states=self.table_states | {path: state})

    @property
    def _holders(self) -> names.Holders:
        return [(path, layout_of(state), False) for path, state in self.table_states.items()]

    def _path(self, name: str) -> str:
        return names.locate(self._holders, name)[0]
