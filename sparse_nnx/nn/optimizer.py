"""The optimizer of an NNX model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from sparse_nnx._types import ArrayInput, Key, PyTree
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.nn import names, trainer
from sparse_nnx.nn.collection import EmbedCollection
from sparse_nnx.nn.keyed import KeyedEmbed
from sparse_nnx.nn.module import TablesModule
from sparse_nnx.nn.tx_checks import check_extra_arguments, checked_init, is_trained
from sparse_nnx.nn.variables import TableState, UnnamedTableParam, UnnamedTableState
from sparse_nnx.ops.operation import overwriting_host_arrays
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.keyed import by_vocabulary, for_one_table
from sparse_nnx.tables.loading import adopt_state
from sparse_nnx.tables.state import OptimizerState, admit_keys
from sparse_nnx.tables.stepping import RateScale, Where, whole_step_flag
from sparse_nnx.tables.trees import is_tables


def _is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def _holds_tables(_: object, x: nnx.Variable) -> bool:
    return _is_variable(x) and is_tables(x.get_value())


def _split(
    node: PyTree, wrt: nnx.filterlib.Filter, graph: bool | None
) -> tuple[dict[str, Any], Any]:
    """The variables that hold tables, by path, and the dense ones."""
    tables, dense = nnx.split_state(nnx.state(node, wrt, graph=graph), _holds_tables, ...)
    return names.by_joined_path(
        ("/".join(map(str, path)), x) for path, x in nnx.to_flat_state(tables)
    ), dense


def _as_variables(opt_state: optax.OptState, dense: nnx.State) -> optax.OptState:
    """An optax state as variables. What mirrors a weight gets its sharding and other metadata."""
    weights = dict(jax.tree.leaves_with_path(dense, is_leaf=_is_variable))

    def wrap(path: jax.tree_util.KeyPath, x: Any) -> nnx.OptState:
        weight = next((weights[path[i:]] for i in range(len(path)) if path[i:] in weights), None)
        mirrors = _is_variable(weight) and getattr(weight, "shape", None) == jnp.shape(x)
        metadata = dict(weight.get_metadata()) if weight is not None and mirrors else {}
        if "optimizer_sharding" in metadata:
            metadata["out_sharding"] = metadata.pop("optimizer_sharding")
        return nnx.OptState(x, **metadata)

    return jax.tree.map_with_path(wrap, opt_state)


class Optimizer(nnx.Pytree):
    """Trains dense weights with optax, and each table with its own rule.

    Args:
      model: the module to train.
      tx: the optax transform. It gives the dense weights their rule. If it starts with
        `clip_by_global_norm` or `apply_if_finite`, those cover the tables too.
      wrt: which variables to train.
      processor: acts on each table's gradient. For dense weights, chain its `as_optax()`.
      graph: as for `nnx.Optimizer`.

    Raises:
      ValueError: if another part of `tx` is meant for the whole model, as `optax.MultiSteps` is.
        Wrap it in `snx.dense_only` if it is not.

    Attributes:
      step: the number of updates so far.
      opt_state: the state of `tx`.
      tables: for each table's variable, by its path, a variable holding its `OptimizerState`.

    >>> embed = snx.Embed.from_weights(np.zeros((2, 1)), optimizer=snx.SGDOptimizerSpec(0.5))
    >>> optimizer = snx.Optimizer(embed, optax.adam(0.01))
    >>> _ = optimizer.update(embed, snx.grad(lambda m: m([1]).sum())(embed))
    >>> embed.get_table().tolist()
    [[0.0], [-0.5]]
    """

    def __init__(
        self,
        model: PyTree,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        processor: GradientProcessor | None = None,
        graph: bool | None = None,
    ) -> None:
        tables, dense = _split(model, wrt, graph)
        self.tx, self.wrt, self.graph = tx, wrt, graph
        self.step = nnx.OptState(jnp.zeros((), jnp.uint32))
        params = nnx.as_pure(nnx.state(model, wrt, graph=graph))
        self.opt_state = nnx.data(
            _as_variables(checked_init(tx, nnx.as_pure(dense), params, processor), dense)
        )
        states = {}
        for path, param in tables.items():
            variable = UnnamedTableState if isinstance(param, UnnamedTableParam) else TableState
            states[path] = variable(OptimizerState.init(param.get_value(), processor))
        self.tables = nnx.data(states)
        # A state that is merged in brings its own rules, so ours also travel in the graphdef.
        self._processor = processor
        self._holders = tuple(
            (path, layout_of(x.get_value()), isinstance(x, UnnamedTableParam))
            for path, x in tables.items()
        )
        # Records each keyed module's path, since two with equal layouts can't be told apart
        # otherwise.
        nodes = (x for _, x in nnx.iter_graph(model, graph=graph))
        modules = [
            x for x in nodes if isinstance(x, TablesModule) and layout_of(x.tables).key_space
        ]
        trained = {id(x): path for path, x in tables.items()}
        untrained = [x for x in modules if id(x.embedding) not in trained]
        self._resemble_others = frozenset(path for x in untrained for path in self._paths_like(x))
        for module in modules:
            own, alike = trained.get(id(module.embedding)), self._paths_like(module)
            if own is not None and not self._is_unique(alike):
                module._paths |= {(alike, own)}

    @property
    def invalid_ids(self) -> jax.Array:
        """How many ids so far were outside their table, in lookups and in writes."""
        return saturating_sum(x.get_value().invalid_ids for x in self.tables.values())

    def update(
        self,
        model: PyTree,
        grads: PyTree,
        where: Where = True,
        *,
        rate_scale: RateScale | None = None,
        **kwargs: Any,
    ) -> optax.Updates:
        """One step, in place.

        Args:
          model: the module that this optimizer was made for.
          grads: its gradients, from `snx.grad` or, at the cost of the whole table, `nnx.grad`.
          where: one boolean. If it is false nothing changes. Or a dict of booleans by table, which
            skips those tables only. An `Embed` without a name goes by its path in the model.
          rate_scale: multiplies the tables' rates, and not that of `tx`. Or a dict by table.
          **kwargs: go to `tx.update`.

        Returns:
          The updates of the dense weights.

        Raises:
          ValueError: if the model has other tables, or `grads` lacks a trained one.
        """
        tables, dense = self._split_model(model)
        table_grads, dense_grads = _split(grads, self.wrt, self.graph)
        wheres = names.by_path(self._holders, where)
        scales = names.by_path(self._holders, 1.0 if rate_scale is None else rate_scale)
        if (
            kwargs
            and rate_scale is None
            and any(is_trained(x.get_value()) for x in tables.values())
        ):
            check_extra_arguments(self.tx, kwargs)
        steps = {}
        for path, param in tables.items():
            grad = table_grads[path].get_value() if path in table_grads else None
            grad = trainer.checked_grad(path, param.get_value(), grad)
            steps[path] = trainer.TablesStep(
                self._state(path), param.get_value(), grad, wheres[path], scales[path]
            )
        # Nothing is assigned until everything is computed, so an error leaves all as it was.
        dense, dense_grads, opt_state = map(nnx.as_pure, (dense, dense_grads, self.opt_state))
        updated, updates, dense, opt_state, taken = trainer.step(
            self.tx,
            steps,
            dense,
            dense_grads,
            opt_state,
            whole_step_flag(where),
            nnx.as_pure(kwargs),
        )
        for path, (new_tables, new_state) in updated.items():
            tables[path].set_value(new_tables)
            self.tables[path].set_value(new_state)
        nnx.update(model, dense)
        variables = jax.tree.leaves(self.opt_state, is_leaf=_is_variable)
        for variable, value in zip(variables, jax.tree.leaves(opt_state), strict=True):
            variable.set_value(value)
        self.step[...] += taken.astype(jnp.uint32)
        return updates

    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, jax.Array]:
        """Reads the optimizer's state for some rows of a table, or for all.

        Args:
          name: the table's. An `Embed` without one goes by its path in the model.
          ids: row numbers, in an array of any shape. -1 is padding. By default all rows, whole on
            every device.

        Returns:
          For each slot by name, `[*ids.shape, D]` or `[V, D]`, without `D` if it has one value a
          row.

        Raises:
          ValueError: for an unknown table.
        """
        path, own = names.locate(self._holders, name)
        return self._state(path).get_slots(own, ids)

    @overwriting_host_arrays()
    def set_slots(self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None) -> None:
        """Replaces some of the optimizer's state for a table, in place.

        Args:
          name: the table's. An `Embed` without one goes by its path in the model.
          slots: by slot name, in the shapes that `get_slots` gives. Those left out stay.
          ids: row numbers, in an array of any shape. -1 is padding. By default all rows.

        Raises:
          ValueError: for an unknown table or slot, or a wrong shape.
        """
        path, own = names.locate(self._holders, name)
        self.tables[path].set_value(self._state(path).set_slots(own, slots, ids))

    def changed_rows(self, name: str, since: ArrayInput = 0, *, model: PyTree = None) -> np.ndarray:
        """Lists the rows of a table that have been updated, reset or written since some step.

        Args:
          name: the table's. An `Embed` without one goes by its path in the model.
          since: an earlier value of `step`.
          model: the model. Given this, rows written since the last update are listed too.

        Returns:
          The sorted row numbers, on the host.

        Raises:
          ValueError: unless the table has `track_changes=True` and `0 <= since <= step`.
        """
        path, own = names.locate(self._holders, name)
        tables = None if model is None else self._split_model(model)[0][path].get_value()
        return trainer.changed_rows(self._state(path), own, self.step[...], since, tables)

    @overwriting_host_arrays()
    def reset_rows(
        self,
        model: PyTree,
        name: str,
        ids: ArrayInput,
        key: Key,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        """Draws some rows of a table again, and gives them the slots of a new row, in place.

        Args:
          model: the module that this optimizer was made for.
          name: the table's. An `Embed` without one goes by its path in the model.
          ids: row numbers, in an array of any shape. -1 is padding.
          key: a JAX random key.
          initializer: is called with the shape `[ids.size, D]`. By default the rows are drawn as
            the table's own were.

        Raises:
          ValueError: for an unknown table, or a known id outside it.
        """
        path, own = names.locate(self._holders, name)
        param, state = self._split_model(model)[0][path], self._state(path)
        tables, state = state.reset_rows(param.get_value(), own, ids, key, initializer=initializer)
        param.set_value(tables)
        self.tables[path].set_value(state)

    @overwriting_host_arrays()
    def admit(self, module: TablesModule, inputs: PyTree) -> None:
        """Gives rows to a batch's new keys, and starts those rows and their slots afresh, in place.

        Call it in the training step, before `snx.grad`. A key gets a row once it has been seen
        `min_count` times. Where there is no room, the key that was seen least recently among up to
        32 candidates loses its row, but never one that was admitted since the last update.

        Args:
          module: a `KeyedEmbed` or an `EmbedCollection` of the model that this optimizer trains.
          inputs: what it is about to be called with. A collection's plain features are ignored. A
            `KeyedEmbed` also takes a list or a dict of `as_keys` results or bags.

        Raises:
          TypeError: for any other kind of module.
          ValueError: if the module is not one of the model's, or for an unknown feature.
        """
        if not isinstance(module, KeyedEmbed | EmbedCollection):
            raise TypeError(
                f"admit takes a KeyedEmbed or an EmbedCollection of the model, got a "
                f"{type(module).__name__}."
            )
        is_alone = isinstance(module, KeyedEmbed)
        keys = (
            for_one_table(inputs) if is_alone else by_vocabulary(layout_of(module.tables), inputs)
        )
        if not keys:
            return
        alike = self._paths_like(module)
        paths = [x for x in alike if self._is_unique(alike) or (alike, x) in module._paths]
        if len(paths) != 1:
            raise ValueError(
                f"This optimizer trains the tables at {list(self.tables)}, and can't tell that one "
                f"is this {type(module).__name__}'s. If it is, give each module a name=."
            )
        with jax.named_scope("snx.admit"):
            tables, state = admit_keys(self._state(paths[0]), module.tables, keys, None)
        module.embedding.set_value(tables)
        self.tables[paths[0]].set_value(state)

    @overwriting_host_arrays()
    def evict(self, model: PyTree, name: str, *, older_than: int) -> np.ndarray:
        """Frees the rows of the keys that have not been seen for a while, in place, on the host.

        The rows are reset, and count as changed.

        Args:
          model: the module that this optimizer was made for.
          name: a keyed table's. A `KeyedEmbed` without a name goes by its path in the model.
          older_than: a key is evicted if it was in none of that many of the table's last calls of
            `admit`.

        Returns:
          The keys that were evicted, as int64.

        Raises:
          ValueError: unless the table is keyed and `older_than` is at least 0.
          TypeError: under `jit`.
        """
        path, own = names.locate(self._holders, name)
        param = self._split_model(model)[0][path]
        tables, state, keys = self._state(path).evict(param.get_value(), own, older_than=older_than)
        param.set_value(tables)
        self.tables[path].set_value(state)
        return keys

    def _is_unique(self, alike: tuple[str, ...]) -> bool:
        return len(alike) == 1 and alike[0] not in self._resemble_others

    def _paths_like(self, module: TablesModule) -> tuple[str, ...]:
        own = layout_of(module.tables)
        return tuple(path for path, layout, _ in self._holders if layout == own)

    def _state(self, path: str) -> OptimizerState:
        layout = next(layout for own, layout, _ in self._holders if own == path)
        return adopt_state(layout, self._processor, self.tables[path].get_value())

    def _split_model(self, model: PyTree) -> tuple[dict[str, Any], Any]:
        tables, dense = _split(model, self.wrt, self.graph)
        if set(tables) != set(self.tables):
            raise ValueError(
                f"This optimizer was made for tables at {sorted(self.tables)}, but the model has "
                f"them at {sorted(tables)}. Make a new snx.Optimizer for it."
            )
        return tables, dense
