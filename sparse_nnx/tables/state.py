"""The optimizers' state, as an immutable pytree."""

import operator
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx import _checks, _meshes
from sparse_nnx._types import ArrayInput, Count, Key
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.ops import by_id, checks, row_order
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.optim.traced import OptaxSlot
from sparse_nnx.storage.row_optimizer import OWNER
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables import editing, faults, initialize, settling, stepping
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import Facade, StateData, TablesData, data_of
from sparse_nnx.tables.grad import SparseGrad, as_sparse, check_grad
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.stepping import Faults, RateScale, Where
from sparse_nnx.tables.summary import check_room
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tracing.transform import own_transform

_Static = tuple[Layout, GradientProcessor | None]


def checked_step(step: ArrayInput) -> Count:
    """A step that a user gives, as int32."""
    if isinstance(step, jax.core.Tracer):
        return jnp.clip(step, 0, MOST - 1).astype(jnp.int32)
    whole = _checks.integer("set_step", "step", np.asarray(step)[()], at_least=0)
    if whole >= MOST:
        raise ValueError(f"set_step: step must be below {MOST:,}, got {whole:,}.")
    return jnp.int32(whole)


def initial_state(
    tables: TablesData,
    processor: GradientProcessor | None,
    followers: Mapping[str, Mapping[str, OptaxSlot]],
) -> StateData:
    """`OptimizerState.init`, given the slots of the tables that follow their optimizer's `tx`."""
    if not isinstance(processor, GradientProcessor | None):
        raise TypeError(f"processor must be a GradientProcessor or None, got {processor!r}.")
    if tables.batch_shape:  # As in an ensemble, or a stack of layers.
        return jax.vmap(lambda tables: initial_state(tables, processor, followers))(tables)
    by_table, optax_states = dict(followers), {}
    for stack in (stack for stack in tables.layout.stacks if stack.is_traced):
        for table in (table for table in stack.tables if table.name not in followers):
            transform = own_transform(stack, table)
            transform.trace([], None, {})  # It raises for what can't run on rows.
            (by_table[table.name],) = transform.slots.values()
            optax_states[table.name] = jax.tree.leaves(transform.initial_state())
    layout, slots = tables.layout.with_slots(by_table), []
    if _meshes.is_eager():
        check_room(layout, with_slots=True)
    for stack, weights in zip(layout.stacks, tables.weights, strict=True):
        own = {name: initialize.initial_slot(stack, name, weights) for name in stack.slot_storages}
        if stack.keeps_owners:
            own[OWNER] = row_order.constant_array(stack, stack.state_storages[OWNER], 0)
        slots.append(own)
    step, invalid_ids = (row_order.replicated_zeros(layout.mesh) for _ in range(2))
    bookmarks = tuple(ledgers.first_bookmark(ledger.history) for ledger in tables.ledgers)
    if layout.mesh is not None:  # Adding zero puts them on the mesh.
        optax_states = jax.tree.map(lambda x: x + step.astype(x.dtype), optax_states)
    last_invalid = row_order.replicated_zeros(
        layout.mesh, (faults.RECORD_WORDS,), np.dtype(np.uint32)
    )
    counters = step, invalid_ids, last_invalid
    return StateData(layout, processor, tuple(slots), *counters, bookmarks, optax_states)


@jax.tree_util.register_pytree_with_keys_class
class OptimizerState(Facade[StateData]):
    """The slots of every trained table, the step and the count of invalid ids.

    >>> table = snx.TableSpec(name="t", vocabulary_size=3, embedding_dim=1,
    ...                       optimizer=snx.SGDOptimizerSpec(0.5), initializer=np.ones((3, 1)))
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="f", table_spec=table)])
    >>> state = snx.OptimizerState.init(tables)
    >>> tables, state = state.update(tables, tables.grad({"f": [2, 2]}, {"f": np.ones((2, 1))}))
    >>> tables.get_table("t").tolist(), int(state.step)
    ([[1.0], [1.0], [0.0]], 1)
    """

    __slots__ = ()

    @classmethod
    def init(
        cls, tables: EmbeddingTables, processor: GradientProcessor | None = None
    ) -> "OptimizerState":
        """The state before the first step.

        Args:
          tables: the tables to train. Each one's spec names its rule.
          processor: acts on each table's gradient by itself, before the rule.

        Raises:
          ValueError: if a table has no rule of its own, or an optax one that needs the whole table.
        """
        return cls(initial_state(data_of(tables), processor, {}))

    @property
    def step(self) -> Count:
        """The number of updates so far."""
        return self._data.step

    @property
    def invalid_ids(self) -> Count:
        """How many ids, in gradients and in writes, have been outside their table."""
        return self._data.invalid_ids

    @property
    def last_invalid(self) -> faults.InvalidId | None:
        """On the host: the `table`, `id` and `step` of an invalid id in the latest step with one.

        It is `None` if no lookup has had one since the state was made or restored.
        """
        return faults.latest([self._data.last_invalid])

    def update(
        self,
        tables: EmbeddingTables,
        grads: SparseGrad | EmbeddingTables,
        where: Where = True,
        *,
        rate_scale: RateScale = 1.0,
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """One step: sums each touched row's gradients and runs its table's rule on it once.

        It works in place under a `jit` that donates `tables` and the state. If an invalid id's NaN
        has reached the gradient, the step is skipped.

        Args:
          tables: those that the state was made for.
          grads: their gradient. A dense one, as `jax.grad` gives, touches every row.
          where: one boolean. If it is false nothing changes, not even `step`. Or a dict of
            booleans by table, which skips those tables only; `step` then advances.
          rate_scale: multiplies the learning rate, with no recompiling. Or a dict by table.

        Returns:
          The new tables and the new state.

        Raises:
          ValueError: if the tables, the gradient and the state don't belong together, or for an
            unknown table.
        """
        data, grad = self._own(tables), as_sparse(grads)
        check_grad(grad, data.layout)
        stepping.check_names(data.layout.table_names, where=where, rate_scale=rate_scale)
        found = Faults.of(data, grad, where)
        is_sound = stepping.is_step_sound([grad], [found], ())
        new = stepping.update(self._data, data, grad, found, is_sound, where, rate_scale)
        return _public(*new)

    def set_step(self, step: ArrayInput) -> "OptimizerState":
        """Sets the number of updates so far, for slots that come from another trainer.

        The tables' schedules and bias corrections go on from there. Rows are not decayed for the
        steps in between. The counts in the state of an optimizer's `tx` stay as they are.

        Args:
          step: from 0 to 2^31 - 2.

        Returns:
          The new state.
        """
        return type(self)(settling.at_step(self._data, checked_step(step)))

    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, Array]:
        """Reads the optimizer's state for some rows of a table, or for all.

        Args:
          name: the table's. In a model, a module without one goes by its path.
          ids: row numbers, in any shape. -1 is padding. By default all rows, whole on every device.

        Returns:
          For each slot by name, `[*ids.shape, D]` or `[V, D]`, without `D` if it is per-row.

        Raises:
          ValueError: for an unknown table.
        """
        index, table = self._data.layout.locate(name)
        stack = self._data.layout.stacks[index]
        batch = None if ids is None else make_batch(name, table, "none", ids)
        found = {}
        for slot in stack.slots_for(table):
            array = stack.slot_storages[slot], self._data.slots[index][slot]
            found[slot] = (
                row_order.read_logical(stack, table, *array)
                if batch is None
                else by_id.get_rows(stack, *array, batch)
            )
        return found

    def set_slots(
        self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None
    ) -> "OptimizerState":
        """Replaces some of the optimizer's state for a table.

        Args:
          name: the table's. In a model, a module without one goes by its path.
          slots: by slot name, in the shapes that `get_slots` gives. Those left out stay.
          ids: row numbers, in any shape. -1 is padding. By default all rows.

        Returns:
          The new state.

        Raises:
          ValueError: for an unknown table or slot, or a wrong shape.
        """
        return type(self)(editing.set_slots(self._data, name, slots, ids, consumes=False))

    def reset_rows(
        self,
        tables: EmbeddingTables,
        name: str,
        ids: ArrayInput,
        key: Key,
        *,
        initializer: Initializer | None = None,
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """Draws some rows of a table again, and gives them the slots of a row that is new now.

        Args:
          tables: those that the state was made for.
          name: the table's. In a model, a module without one goes by its path.
          ids: row numbers, in any shape. -1 is padding.
          key: a JAX random key.
          initializer: is called with the shape `[ids.size, D]`. By default the rows are drawn as
            the table's own were or, if those were pretrained, from a normal with variance `1 / D`.

        Returns:
          The new tables and the new state.

        Raises:
          ValueError: for an unknown table, or a known id outside it.
        """
        data = self._own(tables)
        return _public(*editing.reset_rows(self._data, data, name, ids, key, initializer, False))

    def admit(
        self, tables: EmbeddingTables, inputs: Mapping[str, Ids], key: Key
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """Gives rows to the new keys of a batch, and starts those rows and their slots afresh.

        Call it in the training step, before the lookup. A key gets a row once it has been seen
        `min_count` times. It takes only free rows. In a full table, each update that is applied
        evicts enough keys to leave room for the next step's.

        Args:
          tables: those that the state was made for.
          inputs: what the tables are about to be called with. Plain tables' features are ignored.
          key: a JAX random key, for the new rows. It may be the same in every step.

        Returns:
          The new tables and the new state. It works in place under a `jit` that donates both.

        Raises:
          ValueError: for an unknown feature, or if the tables and the state don't belong together.
        """
        keys = editing.by_vocabulary(self._data.layout, inputs)
        new, (state,) = editing.admit([self._data], self._own(tables), keys, key, consumes=False)
        return _public(new, state)

    def evict(
        self, tables: EmbeddingTables, name: str, *, older_than: int
    ) -> tuple[EmbeddingTables, "OptimizerState", np.ndarray]:
        """Frees the rows of the keys that have not been seen for a while. It runs on the host.

        The rows are reset, and count as changed.

        Args:
          tables: those that the state was made for.
          name: the table's. In a model, a module without one goes by its path.
          older_than: a key is evicted if it was in none of that many of the table's last calls of
            `admit`.

        Returns:
          The new tables, the new state, and the keys that were evicted, as int64.

        Raises:
          ValueError: unless the table is keyed and `older_than` is at least 0.
          TypeError: under `jit`.
        """
        new, state, keys = editing.evict(self._data, self._own(tables), name, older_than, False)
        return *_public(new, state), keys

    def changed_rows(
        self, name: str, since: ArrayInput = 0, *, tables: EmbeddingTables | None = None
    ) -> np.ndarray:
        """Lists the rows of a table that have been updated, reset or written since some step.

        Weights that were loaded from elsewhere count as written in every row.

        Args:
          name: the table's. In a model, a module without one goes by its path.
          since: an earlier value of `step`.
          tables: the current tables. Without them, a write or a load is listed only once an update
            has followed it.

        Returns:
          The sorted row numbers, on the host.

        Raises:
          ValueError: unless the table has `track_changes=True` and `0 <= since <= step`.
        """
        data = self._data
        index, table = data.layout.locate(name)
        stack, since = data.layout.stacks[index], operator.index(since)
        if not stack.tracks_changes:
            raise ValueError(f"Table {name!r} keeps no record. Make it with track_changes=True.")
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(data)):
            raise TypeError("changed_rows runs on the host: call it outside jit.")
        if data.batch_shape:
            raise ValueError(
                f"Table {name!r} has the batch axes {data.batch_shape}, and changed_rows reads one "
                "member. Take that first, as in jax.tree.map(lambda x: x[0], optimizer)."
            )
        for array in data.arrays(index):
            checks.check_stored(stack, array.storage, array.value)
        if not 0 <= since <= int(self.step):
            raise ValueError(f"since={since} is no step of this state, which is at {self.step}.")
        ledger = None if tables is None else self._own(tables).ledgers[index]
        bookmark, slots = data.bookmarks[index], data.slots[index]
        return ledgers.changed_ids(stack, table, ledger, bookmark, slots, since)

    def partition_specs(self) -> "OptimizerState":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        return type(self)(self._data.specs())

    def __repr__(self) -> str:
        pairs = zip(self._data.layout.stacks, self._data.slots, strict=True)
        slots = {stack.name: list(slots) for stack, slots in pairs}
        return f"OptimizerState(step={self.step}, invalid_ids={self.invalid_ids}, slots={slots})"

    def _own(self, tables: object) -> TablesData:
        """The record of some tables, if this state was made for them."""
        data = data_of(tables) if isinstance(tables, EmbeddingTables) else None
        stepping.check_belongs(self._data, data)
        return cast(TablesData, data)

    def tree_flatten(self) -> tuple[tuple, _Static]:
        data = self._data
        children = (
            *data.slots,
            data.step,
            data.invalid_ids,
            data.last_invalid,
            data.bookmarks,
            data.optax_states,
        )
        return children, (data.layout, data.processor)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], _Static]:
        children, static = self.tree_flatten()
        names = [
            *(stack.key for stack in static[0].stacks),
            "step",
            "invalid_ids",
            "last_invalid",
            "bookmarks",
            "optax",
        ]
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: tuple) -> "OptimizerState":
        return cls(StateData(*static, tuple(children[:-5]), *children[-5:]))


def _public(tables: TablesData, state: StateData) -> tuple[EmbeddingTables, OptimizerState]:
    return EmbeddingTables(tables), OptimizerState(state)
