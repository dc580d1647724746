"""Writes a table's slots as users ask, and reads the record of changed rows."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sparse_nnx._meshes import ids_of_all_hosts
from sparse_nnx._types import Count, Key, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.ops.parts import own_shards, read_part, rows_a_part
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, OWN_STEP, slots_of
from sparse_nnx.storage.slots import SlotSpec, StepSlot
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.initialize import draw


def check_slot_names(stack: Stack, table: Table, slots: object) -> None:
    known = list(slots_of(stack.optimizer))
    if not isinstance(slots, Mapping) or not set(slots) <= set(known):
        given = list(slots) if isinstance(slots, Mapping) else type(slots).__name__
        raise ValueError(
            f"Table {table.name!r}: slots go in a dict with some of the names {known}; got {given}."
        )


def step_of_new_rows(slot: str, step: Count | int) -> Count | int:
    """What a `StepSlot` holds for a row that is reset. The change counts towards the next step."""
    return step + (slot == LAST_CHANGE)


def value_of_new_rows(name: str, slot: SlotSpec, step: Count) -> ArrayLike:
    """What a constant slot holds for a row that is reset at `step`."""
    if isinstance(slot, StepSlot):
        return step_of_new_rows(name, step)
    return 1 if name == OWN_STEP else slot.initial_value


def slots_of_new_rows(stack: Stack, batch: Batch, key: Key, step: Count) -> dict[str, Array]:
    """The slots that the rows of a batch start with, if they are reset at `step`."""
    values, (*leading, width) = {}, batch.pooled_shape
    for i, (name, slot) in enumerate(slots_of(stack.rule).items()):
        if isinstance(slot, SlotSpec):
            value = value_of_new_rows(name, slot, step)
            values[name] = jnp.full((*leading, *[width] * (not slot.per_row)), value, slot.dtype)
        else:
            drawn = draw(slot, jax.random.fold_in(key, i), (batch.ids.size, width))
            values[name] = drawn.reshape(batch.pooled_shape)
    return values


def _per_row_values(
    stack: Stack, table: Table, storage: Storage, stored: Stored
) -> Iterator[tuple[range, np.ndarray]]:
    """The ids that this host holds and their values in a per-row array, a part at a time."""
    size = rows_a_part(1)
    for shard in own_shards(stored, is_first_host=True):
        held = stack.placement(table).ids_in(stack.shard_of(shard.index, storage))
        for ids in (held[start : start + size] for start in range(0, len(held), size)):
            with jax.set_mesh(None):
                values = read_part(storage, shard.data, 0, stack.placement(table).rows_of(ids), 1)
            yield ids, values


def changed_ids(
    stack: Stack, table: Table, storage: Storage, stored: Stored, since: int
) -> np.ndarray:
    """The sorted ids whose value in a per-row array is above `since`, from all hosts."""
    parts = _per_row_values(stack, table, storage, stored)
    found = [ids.start + ids.step * np.flatnonzero(values > since) for ids, values in parts]
    return ids_of_all_hosts(np.concatenate([[], *found]).astype(np.int32), stored)


def steps_of_changes(
    stack: Stack, table: Table, stored: Stored, since: int, earlier: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids of the rows that changed after `since`, and when each last changed.

    Args:
      stored: the slot `LAST_CHANGE`.
      earlier: how many more rows to give, of those that changed last before that.
    """
    found = [np.zeros((0, 2), np.int32)]
    for ids, steps in _per_row_values(stack, table, stack.slot_storages[LAST_CHANGE], stored):
        is_later = steps > since
        latest = max(1, np.where(is_later, 0, steps).max())
        at = np.union1d(np.flatnonzero(is_later), np.flatnonzero(steps == latest)[:earlier])
        found.append(np.stack([ids.start + ids.step * at, steps[at]], axis=1).astype(np.int32))
    changed, steps = ids_of_all_hosts(np.concatenate(found), stored).T
    is_kept = steps > since
    is_kept[np.flatnonzero(steps == steps[~is_kept].max(initial=0))[:earlier]] = True
    return changed[is_kept], steps[is_kept]
