"""The optimizers' state, and the training step."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool

from sparse_nnx import _checks, _meshes
from sparse_nnx._arrays import in_few_sizes
from sparse_nnx._types import PADDING, ArrayInput, Count, Key, Stored
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.counting import MOST, saturating_add, saturating_sum
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch, total_invalid
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.ops import by_id, checks, row_order
from sparse_nnx.ops.checks import refuse_integers
from sparse_nnx.ops.counts import count_ids
from sparse_nnx.ops.operation import may_overwrite
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.ops.row_order import replicated_zeros
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, OWN_STEP, slots_of
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.storage.stack import WEIGHTS
from sparse_nnx.tables import initialize, keyed, slots_by_id, stepping
from sparse_nnx.tables.clocks import LAST_STEP, Clocks, update_step_slots
from sparse_nnx.tables.grad import (
    SparseGrad,
    check_grad,
    dense_terms,
    make_grad,
    terms_of,
    token_of,
)
from sparse_nnx.tables.has_layout import HasLayout, rebuilt
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.new_rows import draw_rows
from sparse_nnx.tables.stepping import RateScale, Where, as_flag
from sparse_nnx.tables.summary import check_room
from sparse_nnx.tables.tables import EmbeddingTables, find_table
from sparse_nnx.tables.writes import MARKS, keeps_marks

_EVICTED_TOGETHER = 2**16
_Static = tuple[Layout, GradientProcessor | None]


def as_sparse(grads: SparseGrad | EmbeddingTables) -> SparseGrad:
    """A gradient of either kind as a `SparseGrad`. `jax.grad` gives `EmbeddingTables`."""
    if isinstance(grads, SparseGrad):
        return grads
    if not isinstance(grads, EmbeddingTables):
        raise TypeError(
            f"Expected a SparseGrad, got a {type(grads).__name__}. Make one from the outputs' "
            "gradients with tables.grad(ids, d_out)."
        )
    pairs = zip(grads._layout.stacks, grads._stored, strict=True)
    dense = (term for stack, x in pairs if stack.optimizer for term in dense_terms(stack, x))
    token = jnp.zeros(grads._batch_shape, jnp.uint32)
    return make_grad(grads._layout, Terms(dense=tuple(dense)), token)


def next_step(step: Count, taken: Bool[Array, ""]) -> Count:
    """The count stops one short of int32's limit, so that a rule's `step + 1` can't wrap."""
    return jnp.minimum(step + taken.astype(jnp.int32), MOST - 1)


class InvalidCounts(NamedTuple):
    """The ids in a gradient that lay outside their table.

    Attributes:
      fatal: those that read as NaN, and so cancel the step.
      padded: those that read as padding.
    """

    fatal: Count
    padded: Count

    @classmethod
    def of(cls, grad: SparseGrad, where: Where = True) -> "InvalidCounts":
        every, counts = terms_of(grad), []
        for policy, terms in (("nan", every), ("pad", stepping.only_where(every, where))):
            parts = []
            for stack in grad._layout.stacks:
                own = terms.of(x for x in stack.tables if x.invalid_ids == policy)
                parts += count_ids(stack, [term.batch for term in own.sparse])[1]
            counts.append(saturating_sum(parts))
        return cls(*counts)


@jax.tree_util.register_pytree_with_keys_class
class OptimizerState(HasLayout):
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

    __slots__ = ("_processor", "_slots", "_step", "_invalid_ids", "_clocks")

    def __init__(
        self,
        layout: Layout,
        processor: GradientProcessor | None,
        slots: Sequence[dict[str, Stored]],
        step: Count,
        invalid_ids: Count,
        clocks: Sequence[Clocks],
    ) -> None:
        self._layout, self._processor, self._slots = layout, processor, tuple(slots)
        self._step, self._invalid_ids, self._clocks = step, invalid_ids, tuple(clocks)

    @classmethod
    def init(
        cls, tables: EmbeddingTables, processor: GradientProcessor | None = None
    ) -> "OptimizerState":
        """The state before the first step.

        Args:
          tables: the tables to train. Each one's spec names its rule.
          processor: acts on each table's gradient by itself, before the rule.
        """
        if not isinstance(processor, GradientProcessor | None):
            raise TypeError(f"processor must be a GradientProcessor or None, got {processor!r}.")
        if tables._batch_shape:  # As in an ensemble, or a stack of layers.
            return jax.vmap(lambda tables: cls.init(tables, processor))(tables)
        layout = tables._layout
        if _meshes.is_eager():
            check_room(layout, with_slots=True)
        slots = [
            {n: initialize.initial_slot(stack, n, x) for n, x in slots_of(stack.rule).items()}
            for stack in layout.stacks
        ]
        step, invalid_ids = replicated_zeros(layout.mesh), replicated_zeros(layout.mesh)
        return cls(layout, processor, slots, step, invalid_ids, [*map(Clocks.start, layout.stacks)])

    @property
    def step(self) -> Count:
        """The number of updates so far."""
        return self._step

    @property
    def invalid_ids(self) -> Count:
        """How many ids, in gradients and in writes, have been outside their table."""
        return self._invalid_ids

    def update(
        self,
        tables: EmbeddingTables,
        grads: SparseGrad | EmbeddingTables,
        where: Where = True,
        *,
        rate_scale: RateScale = 1.0,
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """One step: sums each touched row's gradients and runs its table's rule on it once.

        It works in place under a `jit` that donates `tables` and the state. If the gradient has an
        invalid id that read as NaN, nothing changes but `invalid_ids`.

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
        self._check_tables(tables)
        check_grad(grad := as_sparse(grads), self._layout)
        stepping.check_names(self._layout.table_names, where=where, rate_scale=rate_scale)
        invalid = InvalidCounts.of(grad, where)
        return apply_update(self, tables, grad, invalid, invalid.fatal == 0, where, rate_scale)

    def get_slots(self, name: str, ids: ArrayInput = None) -> dict[str, Array]:
        """The slots of table `name`, by slot name.

        Args:
          ids: the rows to read, as for `get_rows`. By default all, whole on every device.

        Returns:
          `[V, D]` or `[*ids.shape, D]` for each slot, without `D` if it is per-row.
        """
        index, table = self._layout.locate(name)
        stack = self._layout.stacks[index]
        batch = None if ids is None else make_batch(name, table, "none", ids)
        found = {}
        for slot in slots_of(stack.optimizer):
            array = stack.slot_storages[slot], self._slots[index][slot]
            found[slot] = (
                row_order.read_logical(stack, table, *array)
                if batch is None
                else by_id.get_rows(stack, *array, batch)
            )
        return found

    def set_slots(
        self, name: str, slots: Mapping[str, ArrayInput], ids: ArrayInput = None
    ) -> "OptimizerState":
        """A new state, in which some slots of table `name` are replaced.

        Args:
          slots: by slot name, in the shapes that `get_slots` gives. Those left out stay.
          ids: the rows to write, as for `set_rows`. By default all.

        Raises:
          ValueError: for an unknown table or slot, or a wrong shape.
        """
        index, table = self._layout.locate(name)
        slots_by_id.check_slot_names(stack := self._layout.stacks[index], table, slots)
        batch = None if ids is None else make_batch(name, table, "none", ids)
        if stack.counts_own_steps and slots:  # Moments from elsewhere are as old as the table.
            shape = (table.rows,) if batch is None else batch.ids.shape[:-1]
            slots = {**slots, OWN_STEP: jnp.zeros(shape, jnp.int32)}
        return self._with_slots(name, slots, batch)

    def reset_rows(
        self,
        tables: EmbeddingTables,
        name: str,
        ids: ArrayInput,
        key: Key,
        *,
        initializer: Initializer | None = None,
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """Draws some rows of table `name` again, and gives them the slots of a row that is new now.

        Args:
          ids: as for `set_rows`.
          key: for the initializer.
          initializer: is called with the shape `[ids.size, D]`. By default the rows are drawn as
            the table's own were or, if those were pretrained, from a normal with variance `1 / D`.

        Returns:
          The new tables and the new state.
        """
        self._check_tables(tables)
        index, table = self._layout.locate(name)
        stack, batch = self._layout.stacks[index], make_batch(name, table, "none", ids)
        if initializer is None:
            rows = draw_rows(self._layout.initializer(name), table, batch.ids.ravel(), key)
        else:
            rows = initialize.draw(initializer, key, (batch.ids.size, table.width))
        stored, clocks = list(tables._stored), list(self._clocks)
        rows = jnp.reshape(rows, batch.pooled_shape)
        stored[index] = by_id.set_rows(stack, stack.storage, stored[index], batch, rows)
        clocks[index] = clocks[index].with_new_rows()
        slots = slots_by_id.slots_of_new_rows(stack, batch, key, self.step)
        state = self._with_slots(name, slots, batch)._with(clocks=clocks)
        return tables._with(stored=tuple(stored)), state

    def admit(
        self, tables: EmbeddingTables, inputs: Mapping[str, Ids], key: Key
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """Gives rows to the new keys of a batch, and starts those rows and their slots afresh.

        Call it in the training step, before the lookup. A key gets a row once it has been seen
        `min_count` times. Where there is no room, the key that was seen least recently among up to
        32 candidates loses its row, but never one that was admitted since the last update.

        Args:
          tables: those that the state was made for.
          inputs: what they are about to be called with. Features of plain tables are ignored.
          key: a JAX random key, for the new rows. It may be the same in every step.

        Returns:
          The new tables and the new state. It works in place under a `jit` that donates both.

        Raises:
          ValueError: for an unknown feature, or if the tables and the state don't belong together.
        """
        return admit_keys(self, tables, keyed.by_vocabulary(self._layout, inputs), key)

    def evict(
        self, tables: EmbeddingTables, name: str, *, older_than: int
    ) -> tuple[EmbeddingTables, "OptimizerState", np.ndarray]:
        """Frees the rows of the keys that have not been seen for a while. It runs on the host.

        The rows are reset, and count as changed.

        Args:
          tables: those that the state was made for.
          name: a keyed table's.
          older_than: a key is evicted if it was in none of that many of the table's last calls of
            `admit`.

        Returns:
          The new tables, the new state, and the keys that were evicted, as int64.

        Raises:
          ValueError: unless the table is keyed and `older_than` is at least 0.
          TypeError: under `jit`.
        """
        self._check_tables(tables)
        keys, index = tables._vocabulary(name)
        if isinstance(keys.arrays.buckets, jax.core.Tracer) or keys.batch_shape:
            raise TypeError("evict runs on the host, on one model: call it outside jit and vmap.")
        stale = keys.stale_rows(
            index, _checks.integer("evict", "older_than", older_than, at_least=0)
        )
        both, evicted = (tables, self), [np.zeros(0, np.int64)]
        for i, ids in enumerate(in_few_sizes(stale, _EVICTED_TOGETHER)):
            evicted.append(np.asarray(both[0].keys_of(name, ids))[ids >= 0])
            if not i and any(map(may_overwrite, tables._stored)):  # Only small arrays are copied.
                both = jax.tree.map(lambda x: x if may_overwrite(x) else jnp.copy(x), both)
            both = (_evict_in_place if i or any(map(may_overwrite, both[0]._stored)) else _evict)(
                *both, ids, name
            )
        return *both, np.concatenate(evicted)

    def changed_rows(
        self, name: str, since: ArrayInput = 0, *, tables: EmbeddingTables | None = None
    ) -> np.ndarray:
        """The sorted ids of the rows that have been updated, reset or written, on the host.

        Args:
          name: the table's.
          since: an earlier value of `step`.
          tables: the current tables. The state learns of what `set_rows` and `set_table` wrote
            in the next update, and lists it from then on. Given these, it lists that now too. The
            same goes for weights that were loaded from elsewhere, of which every row counts as
            written.

        Raises:
          ValueError: unless the table has `track_changes=True` and `0 <= since <= step`.
        """
        index, table = self._layout.locate(name)
        stack, last_changes = self._layout.stacks[index], check_changes_are_readable(self, name)
        if not 0 <= (since := operator.index(since)) <= int(self.step):
            raise ValueError(f"since={since} is no step of this state, which is at {self.step}.")
        changed = slots_by_id.changed_ids(
            stack, table, stack.slot_storages[LAST_CHANGE], last_changes, since
        )
        if tables is None:
            return changed
        self._check_tables(tables)
        return np.union1d(changed, written_ids(tables, name, self.step))

    def partition_specs(self) -> "OptimizerState":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        pairs = zip(self._layout.stacks, self._slots, strict=True)
        batch_axes = len(self._batch_shape)
        slots = [dict.fromkeys(slots, stack.batched_spec(batch_axes)) for stack, slots in pairs]
        static = self._layout, self._processor
        small = jax.tree.map(lambda _: PartitionSpec(), (0, 0, self._clocks))
        return self.tree_unflatten(static, (*slots, *small))

    def __reduce__(self) -> tuple[object, ...]:
        children, static = self.tree_flatten()
        return rebuilt, (type(self), static, children)

    def __repr__(self) -> str:
        pairs = zip(self._layout.stacks, self._slots, strict=True)
        slots = {stack.name: list(slots) for stack, slots in pairs}
        return f"OptimizerState(step={self.step}, invalid_ids={self.invalid_ids}, slots={slots})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return getattr(self._step, "shape", ())

    def _check_tables(self, tables: object) -> None:
        if isinstance(tables, EmbeddingTables) and tables._layout.stacks == self._layout.stacks:
            return
        if isinstance(tables, EmbeddingTables) and tables._layout.is_integer:
            refuse_integers("trained")
        raise ValueError(
            f"This state was made for tables with {self._layout}. Call "
            "state.update(tables, grads) with those, or make another with OptimizerState.init."
        )

    def _with_slots(
        self, name: str, values: Mapping[str, ArrayInput], batch: Batch | None
    ) -> "OptimizerState":
        (index, table), slots = self._layout.locate(name), [*map(dict, self._slots)]
        stack = self._layout.stacks[index]
        for slot, x in values.items():
            array = stack.slot_storages[slot], slots[index][slot]
            slots[index][slot] = (
                row_order.write_logical(stack, table, *array, x)
                if batch is None
                else by_id.set_rows(stack, *array, batch, x)
            )
        invalid = total_invalid([] if batch is None else [batch])
        return self._with(slots=slots, invalid_ids=saturating_add(self.invalid_ids, invalid))

    def _with(self, **changes: Any) -> "OptimizerState":
        names = ("layout", "processor", "slots", "step", "invalid_ids", "clocks")
        return OptimizerState(**{name: getattr(self, f"_{name}") for name in names} | changes)

    def tree_flatten(self) -> tuple[tuple, _Static]:
        children = *self._slots, self._step, self._invalid_ids, self._clocks
        return children, (self._layout, self._processor)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], _Static]:
        children, static = self.tree_flatten()
        names = [*(stack.key for stack in self._layout.stacks), "step", "invalid_ids", "clocks"]
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: tuple) -> "OptimizerState":
        *slots, step, invalid_ids, clocks = children
        return cls(static[0], static[1], slots, step, invalid_ids, clocks)


def apply_update(
    state: OptimizerState,
    tables: EmbeddingTables,
    grad: SparseGrad,
    invalid: InvalidCounts,
    is_sound: Bool[Array, ""],
    where: Where,
    rate_scale: RateScale,
) -> tuple[EmbeddingTables, OptimizerState]:
    """`state.update`, for a caller that has counted the invalid ids of a whole model.

    Args:
      invalid: those of this gradient.
      is_sound: whether no gradient of the model has one that cancels the step.
    """
    state._check_tables(tables)
    check_grad(grad, state._layout)
    checks.check_vma()
    processor, taken = state._processor, as_flag(stepping.whole_step_flag(where)) & is_sound
    config = None if processor is None or processor == GradientProcessor() else processor.config
    stored, slots, clocks = list(tables._stored), [*map(dict, state._slots)], list(state._clocks)
    terms = stepping.only_where(terms_of(grad), where)
    token = token_of(grad)
    writes = tables._writes
    keyed.check_admitted(state._layout, tables._keys, terms)
    due = {}
    for i, stack in enumerate(state._layout.stacks):
        if keeps_marks(stack):
            names = [LAST_CHANGE] * stack.tracks_changes + [LAST_STEP] * stack.catches_up
            is_training = stepping.is_training(stack, where, rate_scale)
            settled, writes, clocks[i] = update_step_slots(
                stack,
                {x: slots[i][x] for x in names},
                writes,
                clocks[i],
                state.step,
                taken,
                is_training,
            )
            slots[i] |= settled
        if stack.optimizer is not None and (own := terms.of(stack.tables)):
            arrays = [stored[i], *(slots[i][name] for name in stack.slot_storages)]
            due[i] = stepping.StackStep(stack, arrays, own, clocks[i].has_new_rows)
    stepped = stepping.step_stacks(list(due.values()), state.step, taken, rate_scale, token, config)
    for i, (weights, *new) in zip(due, stepped, strict=True):
        stored[i] = weights
        slots[i] = dict(zip(due[i].stack.slot_storages, new, strict=True))
    # Ids that cancel a step are counted whatever `where` is, since their NaN may have set it.
    others = jnp.where(taken, saturating_add(invalid.padded, writes.invalid_count), 0)
    total = saturating_add(state.invalid_ids, saturating_add(invalid.fatal, others))
    writes = writes._replace(invalid=jnp.where(taken, 0, writes.invalid))
    new_state = state._with(
        slots=slots, step=next_step(state.step, taken), invalid_ids=total, clocks=clocks
    )
    keys = keyed.after_update(tables._keys, taken, new_state.step)
    return tables._with(stored=tuple(stored), writes=writes, keys=keys), new_state


def admit_keys(
    state: OptimizerState,
    tables: EmbeddingTables,
    inputs: Sequence[tuple[int, Ids]],
    key: Key | None,
) -> tuple[EmbeddingTables, OptimizerState]:
    """`state.admit`, for keys that come with their vocabulary's index. See `keyed.admit`."""
    state._check_tables(tables)
    if tables._keys is None or not inputs:
        return tables, state
    arrays = [{WEIGHTS: x, **slots} for x, slots in zip(tables._stored, state._slots, strict=True)]
    keys, changed = keyed.admit(tables._layout, tables._keys, arrays, state.step, inputs, key)
    clocks = list(state._clocks)
    for i, stack in enumerate(tables._layout.stacks):
        if stack in changed:
            arrays[i], clocks[i] = changed[stack], clocks[i].with_new_rows()
    stored = tuple(own.pop(WEIGHTS) for own in arrays)
    return tables._with(stored=stored, keys=keys), state._with(slots=arrays, clocks=clocks)


def _free_and_reset(
    tables: EmbeddingTables, state: OptimizerState, ids: Array, name: str
) -> tuple[EmbeddingTables, OptimizerState]:
    keys, index = tables._vocabulary(name)
    none, counters = jnp.full_like(ids, PADDING), keys.counters
    key = jax.random.fold_in(jax.random.key(counters.seed[index]), counters.now[index])
    tables = tables._with(keys=keys.assign(index, ids, Keys(none, none))[0])
    return state.reset_rows(tables, name, ids, jax.random.fold_in(key, ids[0]))


_evict = jax.jit(_free_and_reset, static_argnums=3)
_evict_in_place = jax.jit(_free_and_reset, static_argnums=3, donate_argnums=(0, 1))


def written_ids(tables: EmbeddingTables, name: str, step: Count | int) -> np.ndarray:
    """The sorted rows of a tracked table that were written since a state reached `step`."""
    stack, table, _ = find_table(tables, name)
    if tables._writes.were_replaced(stack, jnp.asarray(step)):
        return np.arange(table.rows, dtype=np.int32)
    marks = jnp.asarray(tables._writes.marks[stack.key])
    return slots_by_id.changed_ids(stack, table, MARKS, marks, 0)


def check_changes_are_readable(state: OptimizerState, name: str) -> Stored:
    """The slot in which a table records its changes, if the host can read it."""
    stack = state._layout.stacks[index := state._layout.locate(name)[0]]
    if not stack.tracks_changes:
        raise ValueError(f"Table {name!r} keeps no record. Make it with track_changes=True.")
    if isinstance(last_changes := state._slots[index][LAST_CHANGE], jax.core.Tracer):
        raise TypeError("changed_rows runs on the host: call it outside jit.")
    if state._batch_shape:
        raise ValueError(
            f"Table {name!r} has the batch axes {state._batch_shape}, and changed_rows reads one "
            "member. Take that first, as in jax.tree.map(lambda x: x[0], optimizer)."
        )
    checks.check_stored(stack, stack.slot_storages[LAST_CHANGE], last_changes)
    return last_changes
