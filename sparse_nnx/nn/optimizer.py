"""The optimizer of an NNX model."""

from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from sparse_nnx._docstrings import documented_as
from sparse_nnx._types import ArrayInput, Key, PyTree
from sparse_nnx.nn import names
from sparse_nnx.nn.collection import EmbedCollection
from sparse_nnx.nn.keyed import KeyedEmbed
from sparse_nnx.nn.module import TablesModule
from sparse_nnx.nn.trainer import Trainer, start
from sparse_nnx.nn.variables import (
    SlotInbox,
    TableState,
    UnnamedTableParam,
    UnnamedTableState,
    Watch,
)
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables import editing, ledger
from sparse_nnx.tables.data import StateData, TablesData, data_of
from sparse_nnx.tables.faults import InvalidId
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.loading import adopt_state
from sparse_nnx.tables.state import OptimizerState, checked_step
from sparse_nnx.tables.stepping import RateScale, Where
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables

_MODEL = "the module that this optimizer was made for."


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
        if isinstance(x, SlotInbox):
            return x
        weight = next((weights[path[i:]] for i in range(len(path)) if path[i:] in weights), None)
        mirrors = _is_variable(weight) and getattr(weight, "shape", None) == jnp.shape(x)
        metadata = dict(weight.get_metadata()) if weight is not None and mirrors else {}
        if "optimizer_sharding" in metadata:
            metadata["out_sharding"] = metadata.pop("optimizer_sharding")
        return nnx.OptState(x, **metadata)

    return jax.tree.map_with_path(wrap, opt_state, is_leaf=_is_variable)


class Optimizer(nnx.Pytree):
    """Trains a model with optax, and each of its tables on the rows that a batch touches.

    Args:
      model: the module to train.
      tx: the optax transform, for the dense weights and for every table without a rule of its own.
        The stages before its optimizer, such as a clip or a guard, also act on the other tables.
      wrt: which variables to train.
      processor: acts on each table's gradient. For dense weights, chain its `as_optax()`.
      graph: as for `nnx.Optimizer`.

    Raises:
      ValueError: if `tx` needs a whole table, as `optax.lamb` does, or delays updates, as
        `optax.MultiSteps` does. The message has the fix.

    Attributes:
      step: the number of updates so far. It is also the tables' step: see `set_step`.
      opt_state: the state of `tx`, without the tables' part, which `get_slots` reads.
      tables: for each table's variable, by its path, a variable holding its `OptimizerState`.

    >>> embed = snx.Embed.from_weights(np.zeros((2, 1)))
    >>> optimizer = snx.Optimizer(embed, optax.sgd(0.5))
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
        sets = {path: x.get_value() for path, x in tables.items()}
        opt_state, states = start(
            tx, params, nnx.as_pure(dense), sets, processor, lambda: SlotInbox(None)
        )
        self.opt_state = nnx.data(_as_variables(opt_state, dense))
        kinds = {
            path: UnnamedTableState if isinstance(x, UnnamedTableParam) else TableState
            for path, x in tables.items()
        }
        self.tables = nnx.data({path: kinds[path](state) for path, state in states.items()})
        # A state that is merged in brings its own rules, so ours also travel in the graphdef.
        self._processor = processor
        self._holders = tuple(
            (path, layout_of(states[path]), isinstance(x, UnnamedTableParam))
            for path, x in tables.items()
        )
        watched = {
            path: [Watch(ledger.first_bookmark(x.history)) for x in own.ledgers]
            for path, own in self._untrained(model).items()
        }
        self._watches = nnx.data(watched)

    @property
    def invalid_ids(self) -> jax.Array:
        """How many ids so far were outside their table, in lookups and in writes."""
        return trainer_of(self).invalid_ids

    @property
    @documented_as(cast(Any, OptimizerState.last_invalid).fget)
    def last_invalid(self) -> InvalidId | None:
        return trainer_of(self).last_invalid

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
          rate_scale: multiplies the tables' rates, and not the dense weights'. Or a dict by table.
          **kwargs: go to `tx.update`.

        Returns:
          The updates of the dense weights.

        Raises:
          ValueError: if the model has other tables, or `grads` lacks a trained one.
        """
        params, dense = self._split_model(model)
        trainer = trainer_of(self, params)
        table_grads, dense_grads = _split(grads, self.wrt, self.graph)
        # Nothing is assigned until everything is computed, so an error leaves all as it was.
        sets, updates, dense, opt_state, taken, _ = trainer.update(
            self.tx,
            nnx.as_pure(self.opt_state),
            nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph)),
            nnx.as_pure(dense),
            nnx.as_pure(dense_grads),
            {path: x.get_value() for path, x in table_grads.items()},
            where,
            rate_scale,
            nnx.as_pure(kwargs),
        )
        for path, new in sets.items():
            self._store(params, path, *new)
        for path, own in self._untrained(model).items() if self._watches else ():
            for watch, record in zip(self._watches.get(path, ()), own.ledgers, strict=False):
                if watch.shape[-1] == record.history.shape[-1]:
                    watch[...] = ledger.after_watching(record.history, watch[...], self.step[...])
        nnx.update(model, dense)
        variables = jax.tree.leaves(self.opt_state, is_leaf=_is_variable)
        variables = [x for x in variables if not isinstance(x, SlotInbox)]
        for variable, value in zip(variables, jax.tree.leaves(opt_state), strict=True):
            variable.set_value(value)
        self.step[...] += taken.astype(jnp.uint32)
        return updates

    @documented_as(OptimizerState.set_step)
    def set_step(self, step: ArrayInput) -> None:
        self.step[...] = self.step[...] * 0 + checked_step(step).astype(jnp.uint32)
        for path, variable in self.tables.items():
            variable.set_value(OptimizerState(trainer_of(self).state(path)))

    @documented_as(OptimizerState.get_slots)
    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, jax.Array]:
        _, own, state = trainer_of(self).locate(name)
        return state.get_slots(own, ids)

    @documented_as(OptimizerState.set_slots)
    def set_slots(self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None) -> None:
        trainer = trainer_of(self)
        path, own, _ = trainer.locate(name)
        new = editing.set_slots(trainer.state(path), own, slots, ids, consumes=True)
        self.tables[path].set_value(OptimizerState(new))

    @documented_as(
        OptimizerState.changed_rows,
        model="the model. Without it, a write or a load is listed only once an update follows.",
    )
    def changed_rows(self, name: str, since: ArrayInput = 0, *, model: PyTree = None) -> np.ndarray:
        params = {} if model is None else self._split_model(model)[0]
        return trainer_of(self, params).changed_rows(name, since)

    @documented_as(OptimizerState.reset_rows, model=_MODEL)
    def reset_rows(
        self,
        model: PyTree,
        name: str,
        ids: ArrayInput,
        key: Key,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        params = self._split_model(model)[0]
        new = trainer_of(self, params).edit(editing.reset_rows, name, ids, key, initializer, True)
        self._store(params, *new)

    @documented_as(
        OptimizerState.admit,
        module="a `KeyedEmbed` or an `EmbedCollection` of the model that this optimizer trains.",
        inputs="what it is about to be called with. A collection's plain features are ignored. A\n"
        "    `KeyedEmbed` also takes a list or a dict of `as_keys` results or bags.",
    )
    def admit(self, module: TablesModule, inputs: PyTree) -> None:
        if not isinstance(module, KeyedEmbed | EmbedCollection):
            raise TypeError(
                f"admit takes a KeyedEmbed or an EmbedCollection of the model, got a "
                f"{type(module).__name__}."
            )
        tables = data_of(module.tables)
        if isinstance(module, KeyedEmbed):
            keys = editing.for_one_table(inputs)
        else:
            keys = editing.by_vocabulary(tables.layout, inputs)
        if not keys:
            return
        # Unnamed modules of one size have equal layouts. Their ledgers tell them apart at run time.
        paths = [path for path, layout, _ in self._holders if layout.of_tables == tables.layout]
        if not paths:
            raise ValueError(
                f"This optimizer trains the tables at {list(self.tables)}, and none is like this "
                f"{type(module).__name__}'s. Pass a module of the model that it was made for."
            )
        trainer = trainer_of(self)
        with jax.named_scope("snx.admit"):
            tables, states = editing.admit([*map(trainer.state, paths)], tables, keys, None, True)
        module.embedding.set_value(EmbeddingTables(tables))
        for path, state in zip(paths, states, strict=True):
            self.tables[path].set_value(OptimizerState(state))

    @documented_as(OptimizerState.evict, "The keys that were evicted, as int64.", model=_MODEL)
    def evict(self, model: PyTree, name: str, *, older_than: int) -> np.ndarray:
        params = self._split_model(model)[0]
        *new, keys = trainer_of(self, params).edit(editing.evict, name, older_than, True)
        self._store(params, *new)
        return keys

    def _store(
        self, params: Mapping[str, nnx.Variable], path: str, tables: TablesData, state: StateData
    ) -> None:
        params[path].set_value(EmbeddingTables(tables))
        self.tables[path].set_value(OptimizerState(state))

    def _untrained(self, model: PyTree) -> dict[str, TablesData]:
        """The model's integer tables, and those that `wrt` leaves out."""
        every = _split(model, _holds_tables, self.graph)[0].items()
        return {path: data_of(x.get_value()) for path, x in every if path not in self.tables}

    def _split_model(self, model: PyTree) -> tuple[dict[str, Any], Any]:
        tables, dense = _split(model, self.wrt, self.graph)
        if set(tables) != set(self.tables):
            raise ValueError(
                f"This optimizer was made for tables at {sorted(self.tables)}, but the model has "
                f"them at {sorted(tables)}. Make a new snx.Optimizer for it."
            )
        return tables, dense


def _slot_at(states: Mapping[str, OptimizerState], keys: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The path of the set, the table and the slot that stand for a leaf of the optax state."""
    place = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
    return next(
        (path, table.name, name)
        for path, state in states.items()
        for stack in layout_of(state).stacks
        for table in stack.tables
        for name, slot in stack.slots_for(table).items()
        if getattr(slot, "place", None) == place
    )


def trainer_of(optimizer: Optimizer, params: Mapping[str, nnx.Variable] | None = None) -> Trainer:
    """The pure view of an optimizer, and of the variables that hold its model's tables."""
    states = {
        path: adopt_state(layout, optimizer._processor, optimizer.tables[path].get_value())
        for path, layout, _ in optimizer._holders
    }
    for keys, inbox in jax.tree.leaves_with_path(optimizer.opt_state, is_leaf=_is_variable):
        if isinstance(inbox, SlotInbox) and inbox.get_value() is not None:
            path, table, slot = _slot_at(states, keys)
            states[path] = states[path].set_slots(table, {slot: inbox.get_value()})
            optimizer.tables[path].set_value(states[path])
            inbox.set_value(None)
    tables = {path: x.get_value() for path, x in (params or {}).items()}
    watched: Any = nnx.as_pure(optimizer._watches)
    return Trainer(optimizer._holders, states, optimizer.step[...], tables, watched)
