"""Before an update, brings the slots up to date with what happened to the tables behind their back.

`ledger` tells what that was. It costs a pass over a value for each row, in the first step after a
write or a load, and nothing in other steps.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Bool, Float32

from sparse_nnx._arrays import align, once_if
from sparse_nnx._types import COMPUTE_DTYPE, Count, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.ops import row_order
from sparse_nnx.ops.norms import table_of_row
from sparse_nnx.ops.operation import Operation
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.storage.array import AnyArray
from sparse_nnx.storage.hashes import mix
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, LAST_STEP, OWN_STEP, OWNER, slot_specs
from sparse_nnx.storage.slots import SlotSpec
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import StateData, TablesData
from sparse_nnx.tables.ledger import ANY_OWNER, REFIT_ALL, REFIT_NONE, Bookmark, Flags, History
from sparse_nnx.tables.new_rows import NewRows, assign_slots, owners_of, read_owners
from sparse_nnx.tracing.transform import own_transform

_CHUNK_VALUES = 2**18


def _is_stale(owners: AnyArray, current: AnyArray) -> AnyArray:
    """Whether slots that were trained for `owners` must start again, now that keys have moved."""
    return (owners != current) & ((owners != ANY_OWNER) | (current == 0))


class _Work(NamedTuple):
    """What there is to do to the slots that are as wide as a row.

    Attributes:
      refits_marked, refits_all: in which tables to fit the slots to the marked rows, or to all.
      rates: each table's learning rate in the coming update.
    """

    is_due: Bool[Array, ""]
    step: Count
    refits_marked: Flags
    refits_all: Flags
    rates: Float32[Array, " tables"]


def _refitted(
    context: Context, weights: Stored, slots: dict[str, Stored], rows: Array, rates: Array
) -> dict[str, Stored]:
    """Gives some rows the slots from which a rule like FTRL would compute their present weights."""
    stack, rule = context.stack, cast(OptimizerSpec, context.stack.optimizer)
    storages = {name: stack.slot_storages[name] for name in slot_specs(rule)}

    def read(stored: Stored, name: str | None) -> Array:
        storage = storages[name] if name else stack.storage
        values = storage.unpack(context.kernels.read_packed(stored, storage, rows))
        values = values if storage.per_row else values.astype(COMPUTE_DTYPE)
        return values.reshape(len(rows), 1, -1)

    old = context.kernels.finished(rows, lambda: [read(slots[name], name) for name in storages])
    new = jax.vmap(rule.slots_for_row)(read(weights, None), old, rates)
    packed = {
        name: storage.pack(x.reshape(storage.decoded_shape(len(rows), storage.width)))
        for (name, storage), x in zip(storages.items(), new, strict=True)
    }
    return assign_slots(context, slots, rows, packed)


def _lower_renew(
    context: Context,
    arrays: tuple[Stored, Stored | None, dict[str, Stored]],
    row_keys: Stored | None,
    work: _Work,
    key_stack: Stack | None,
) -> tuple[Stored, Stored | None, dict[str, Stored]]:
    stack, kernels = context.stack, context.kernels
    size = max(1, _CHUNK_VALUES // max(64, stack.storage.stride))

    def on_device(arrays: tuple, row_keys: Stored, work: _Work) -> tuple:
        weights, marks, slots = arrays

        def one_chunk(chunk: Count, carried: tuple) -> tuple:
            marks, slots = carried
            rows = chunk * size + jnp.arange(size, dtype=jnp.int32)
            position = table_of_row(stack, rows)
            ids = stack.placements(position).ids_at(context.index(stack.axes), rows)
            rows = jnp.where(ids < 0, -1, rows)
            if key_stack is not None:
                owners = kernels.read_packed(slots[OWNER], stack.state_storages[OWNER], rows)
                current = read_owners(context, key_stack, row_keys, position, rows)
                moved = jnp.where(owners != current, rows, -1)
                stale = jnp.where(_is_stale(owners, current), rows, -1)

                def restart(slots: dict[str, Stored]) -> dict[str, Stored]:
                    keys = mix(jnp.stack([ids, current], axis=1).view(np.uint32))
                    present = kernels.read_packed(weights, stack.storage, stale)
                    new = NewRows(context, stack.tables, position, ids, keys).slots(
                        present, work.step
                    )
                    new.pop(LAST_CHANGE, None)  # The marks tell that.
                    if OWN_STEP in new:  # At step 0, all rows are as old as the table.
                        new[OWN_STEP] = jnp.where(work.step > 0, new[OWN_STEP], 0)
                    slots = assign_slots(context, slots, stale, new)
                    return assign_slots(context, slots, moved, {OWNER: current})

                slots = once_if((moved >= 0).any(), restart, slots)
            if stack.replaces_rows:
                words = kernels.read_packed(marks, stack.word_storage, rows)
                # XLA would copy marks that this loop only read, since the next one clears them.
                marks, is_marked = kernels.assign(marks, stack.word_storage, rows, words), words > 0
                is_unfit = work.refits_all[position] | (work.refits_marked[position] & is_marked)
                unfit, rates = jnp.where(is_unfit, rows, -1), work.rates[position]
                refit = functools.partial(_refitted, context, weights, rows=unfit, rates=rates)
                slots = once_if((unfit >= 0).any(), refit, slots)
            return marks, slots

        chunks = jnp.where(work.is_due, -(-stack.shard_rows // size), 0)
        return weights, *jax.lax.fori_loop(jnp.int32(0), chunks, one_chunk, (marks, slots))

    in_specs = context.stored_spec, stack.spec, PartitionSpec()
    return context.per_device(on_device, in_specs, context.stored_spec)(arrays, row_keys, work)


renew_slots = Operation(
    "renew_slots", lambda _, arrays, *__, **___: jax.tree.leaves(arrays), _lower_renew, "writes"
)
"""`renew_slots(stack, (weights, marks, slots), row_keys, work, key_stack=...)`: those arrays, after
restarting the slots of rows whose key has changed, and refitting those of written rows."""


def _renewed(
    tables: TablesData, state: StateData, index: int, taken: Array, rates: Array
) -> tuple[TablesData, StateData]:
    stack, ledger = state.layout.stacks[index], tables.ledgers[index]
    history, seen = History.of(ledger.history), Bookmark.of(state.bookmarks[index])
    is_replaced, is_edited = seen.is_replaced(history), seen.is_edited(history)
    may_refit = (seen.refit != REFIT_NONE) & stack.replaces_rows
    refits_all = may_refit & (is_replaced | (seen.refit == REFIT_ALL))
    refits_marked, has_rate = may_refit & is_edited, rates != 0
    checks_keys = is_replaced | (history.has_new_keys > 0) | (seen.checks_keys > 0)
    checks_keys &= stack.keeps_owners
    is_due = taken & (checks_keys | ((refits_all | refits_marked) & has_rate)).any()
    work = _Work(is_due, state.step, refits_marked & has_rate, refits_all & has_rate, rates)
    keys = tables.keys if stack.keeps_owners else None
    arrays = tables.weights[index], ledger.marks, state.slots[index]
    new = renew_slots(
        stack, arrays, keys and keys.arrays.row_keys, work, key_stack=keys and keys.space.row_keys
    )
    weights, marks, slots = jax.tree.unflatten(jax.tree.structure(arrays), new)
    bookmark = ledgers.set_in_bookmark(
        state.bookmarks[index],
        taken,
        # No slots give a row's weights at a rate of zero, so that fit waits.
        refit=jnp.where((refits_all | refits_marked) & ~has_rate, REFIT_ALL, 0),
        checks_keys=0,
        has_new_rows=jnp.where(checks_keys & (state.step > 0), 1, seen.has_new_rows),
    )
    tables = tables.with_stack(index, weights, ledger._replace(marks=marks))
    return tables, state.with_stack(index, slots, bookmark)


@functools.partial(jax.jit, static_argnums=0)
def _take_marks(
    stack: Stack,
    ledger: ledgers.Ledger,
    slots: dict[str, Stored],
    bookmark: ledgers.PackedFields,
    step: Count,
    taken: Array,
    is_training: Flags,
) -> tuple[Stored, dict[str, Stored], ledgers.PackedFields]:
    """Moves the marks into the slots that hold step numbers, and gives the three anew.

    A row that was written or loaded has missed no weight decay. Nor has a table while it was
    frozen: when it resumes training, its rows' `LAST_STEP` advances by the frozen steps.
    """
    history, seen = History.of(ledger.history), Bookmark.of(bookmark)
    is_replaced, thawed = seen.is_replaced(history), jnp.where(is_training, seen.paused, 0)
    is_due = history.edits != 0
    if stack.catches_up:
        is_due |= is_replaced | (thawed > 0)
        paused = jnp.where(is_training, 0, seen.paused + 1)
        bookmark = ledgers.set_in_bookmark(bookmark, taken, paused=paused)

    def on_shard(
        arrays: tuple, is_due: Array, is_replaced: Array, thawed: Array, step: Count
    ) -> tuple:
        def apply(arrays: tuple[Stored, dict[str, Stored]]) -> tuple:
            marks, slots = arrays[0], dict(arrays[1])
            if stack.tracks_changes:
                slots[LAST_CHANGE] = jnp.where(marks > 0, step + 1, slots[LAST_CHANGE])
            if stack.catches_up:
                position = table_of_row(stack, jnp.arange(len(marks), dtype=jnp.int32))
                shift = thawed[position]
                moved = jnp.minimum(slots[LAST_STEP], step - shift) + shift
                slots[LAST_STEP] = jnp.where((marks > 0) | is_replaced[position], step, moved)
            # XLA would copy the marks unless it must read them first, so the zeros that clear them
            # are computed from the new slots. Constant ones would be made in every step.
            never = sum(x.min() == np.iinfo(np.int32).min for x in slots.values())
            return jnp.minimum(marks, jnp.asarray(never, marks.dtype)), slots

        return once_if(is_due, apply, arrays)

    settle = row_order.on_shards(stack, on_shard, (stack.spec, *[PartitionSpec()] * 4))
    marks, slots = settle((ledger.marks, slots), taken & is_due.any(), is_replaced, thawed, step)
    return marks, slots, bookmark


def settle(
    tables: TablesData,
    state: StateData,
    index: int,
    taken: Bool[Array, ""],
    scales: Sequence[ArrayLike],
    is_enabled: Sequence[Array],
) -> tuple[TablesData, StateData]:
    """Settles one stack, unless the step is not `taken`.

    Args:
      scales, is_enabled: the `rate_scale` and the `where` of each of its tables.
    """
    stack = state.layout.stacks[index]
    if not (stack.keeps_marks or stack.keeps_owners):
        return tables, state
    scale = jnp.array(scales, COMPUTE_DTYPE)
    if stack.keeps_owners or stack.replaces_rows:
        rates = scale
        if stack.replaces_rows:
            rates = scale * cast(OptimizerSpec, stack.optimizer).get_learning_rate(state.step)
        tables, state = _renewed(tables, state, index, taken, rates)
    if not stack.keeps_marks:
        return tables, state
    ledger = tables.ledgers[index]
    steps = {k: x for k, x in state.slots[index].items() if k in (LAST_CHANGE, LAST_STEP)}
    is_training = jnp.array(is_enabled) & (scale != 0)
    marks, steps, bookmark = _take_marks(
        stack, ledger, steps, state.bookmarks[index], state.step, taken, is_training
    )
    tables = tables.with_stack(index, tables.weights[index], ledger._replace(marks=marks))
    return tables, state.with_stack(index, steps, bookmark)


@functools.partial(jax.jit, static_argnums=0)
def _shifted(stack: Stack, last_steps: Stored, old: Count, new: Count) -> Stored:
    def on_shard(last_steps: Stored, old: Count, new: Count) -> Stored:
        def shift(x: Stored) -> Stored:  # A later step than `old` was imported, and is right.
            return jnp.where(x <= old, x + (new - old), x)

        return once_if(old != new, shift, last_steps)

    if old.shape:
        return jax.vmap(functools.partial(_shifted, stack))(last_steps, old, new)
    in_specs = stack.spec, PartitionSpec(), PartitionSpec()
    return row_order.on_shards(stack, on_shard, in_specs)(last_steps, old, new)


def at_step(state: StateData, step: Count) -> StateData:
    """The state with another step. No time passes, so no row has missed the steps in between."""
    step = state.step * 0 + align(step, state.step)  # In the shape and on the devices of the old.
    for index, stack in enumerate(state.layout.stacks):
        if LAST_STEP in state.slots[index]:
            shifted = _shifted(stack, state.slots[index][LAST_STEP], state.step, step)
            state = state.with_stack(index, {LAST_STEP: shifted}, state.bookmarks[index])
    optax_states = dict(state.optax_states)
    for name, leaves in state.optax_states.items():  # A table's own transform counts its steps.
        index, table = state.layout.locate(name)
        fields = own_transform(state.layout.stacks[index], table).stored_fields
        optax_states[name] = [
            jnp.maximum(x + (step - state.step), 0) if field == "count" else x
            for x, field in zip(leaves, fields, strict=True)
        ]
    return state.replace(step=step, optax_states=optax_states)


def erased_slots(
    state: StateData, candidates: Sequence[TablesData], name: str
) -> tuple[np.ndarray, dict[str, float]]:
    """For a save: the rows on this host whose key has gone, and whose slots no update has reset.

    Args:
      candidates: the tables that are saved with the state. It takes those that the state trains.

    Returns:
      Their ids, and the value to save in their place for each slot that tells of the key.
    """
    index, table = state.layout.locate(name)
    stack, found = state.layout.stacks[index], []
    if not stack.keeps_owners or not state.layout.is_keyed(name) or state.batch_shape:
        return np.zeros(0, int), {}
    seen = Bookmark.of(ledgers.on_host(state.bookmarks[index], stack, table))
    for tables in (
        x for x in candidates if x.layout == state.layout.of_tables and not x.batch_shape
    ):
        history = History.of(ledgers.on_host(tables.ledgers[index].history, stack, table))
        if seen.is_replaced(history).any():
            continue
        stale = [np.zeros(0, int)]
        if history.has_new_keys.any():
            keys, own = tables.vocabulary(name)
            key_parts = ledgers.local_parts(keys.stored_row_keys, keys.space.row_keys.tables[own])
            owner_parts = ledgers.local_parts(state.arrays(index)[-1], table)
            for (ids, owners), (_, row_keys) in zip(owner_parts, key_parts, strict=True):
                is_stale = _is_stale(owners, owners_of(row_keys))
                stale.append(ids.start + ids.step * np.flatnonzero(is_stale))
        found.append(np.concatenate(stale))
    blanks = {slot: x.initial_value for slot, x in slot_specs(stack.optimizer).items()}
    blanks |= {
        k: x.initial_value for k, x in stack.slots_for(table).items() if isinstance(x, SlotSpec)
    }
    erased = functools.reduce(np.intersect1d, found) if found else np.zeros(0, int)
    return erased, blanks | {OWNER: 0}
