"""Restores vocabularies from their saved buckets, into the same capacity or another."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, cast

import jax
import numpy as np
from jax import Array

from sparse_nnx._arrays import over_members
from sparse_nnx.checkpoint import contents
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.buckets import CELLS, STATE
from sparse_nnx.ops.parts import Builder, Part, on_every_device
from sparse_nnx.vocabulary import free_rows, operations
from sparse_nnx.vocabulary.assigning import NewCells
from sparse_nnx.vocabulary.groups import MOST_USES, USE_BITS
from sparse_nnx.vocabulary.key_map import BUCKETS, KeyMap
from sparse_nnx.vocabulary.space import GROUP_WIDTH, Counters, KeyArrays

_INSERTED_TOGETHER = 2**16
Moves: TypeAlias = Sequence[tuple[np.ndarray, np.ndarray]]
"""For each member of an ensemble, the rows that must move for a smaller capacity, and where to."""


def _occupied(rows: np.ndarray) -> np.ndarray:
    """`[n, 5]`: the low half, high half, state, time and uses of each cell that holds a key."""
    fields = rows[:, :GROUP_WIDTH].reshape(-1, 4, CELLS)
    bucket, cell = np.nonzero(fields[:, STATE])
    if rows.shape[1] > GROUP_WIDTH:
        uses = rows[:, GROUP_WIDTH:].reshape(-1, CELLS)[bucket, cell].view(np.uint32)
    else:
        uses = np.full(len(cell), 1 << USE_BITS)
    return np.column_stack([fields[bucket, :, cell], np.minimum(uses, MOST_USES).astype(np.int32)])


class SavedKeys:
    """One vocabulary in a checkpoint. Every host reads all of it."""

    def __init__(self, reader: contents.Reader, record: Record, members: int, name: str) -> None:
        self._reader, self.record, self._members, self._name = reader, record, members, name

    def parts(self) -> Iterator[Part]:
        what = f"the vocabulary of table {self._name!r}"
        return self._reader.rows(self.record[BUCKETS], self._members, lambda _: True, what)

    def cells_for(self, capacity: int) -> tuple[list[np.ndarray], Moves]:
        """Each member's cells, with those that have rows first, and the moves that they imply.

        If there are too many keys, those stay that were used most often, and then most recently. A
        key keeps its row if the new capacity has it.
        """
        found: list[list[np.ndarray]] = [[] for _ in range(self._members)]
        for part in self.parts():
            found[part.member].append(_occupied(part.rows))
        fitted, moves = [], []
        for parts, now in zip(found, np.ravel(self.record["counters"]["now"]), strict=True):
            cells = np.concatenate(parts)
            ages = (np.int32(now) - cells[:, 3]).view(np.uint32)
            cells = cells[
                np.lexsort((cells[:, 0], cells[:, 1], ages, -cells[:, 4], cells[:, 2] < 0))
            ]
            owners, counted = cells[cells[:, 2] > 0][:capacity], cells[cells[:, 2] < 0]
            is_outside = owners[:, 2] > capacity
            sources = owners[is_outside, 2] - 1
            is_free = np.ones(capacity, bool)
            is_free[owners[~is_outside, 2] - 1] = False
            targets = np.flatnonzero(is_free)[: len(sources)]
            owners[is_outside, 2] = targets + 1
            fitted.append(np.concatenate([owners, counted]))
            moves.append((sources, targets))
        return fitted, moves


@functools.partial(jax.jit, donate_argnums=0)
def _insert(keys: KeyMap, index: Array, cells: Array) -> KeyMap:
    if keys.batch_shape:
        return jax.vmap(_insert, (0, None, 0))(keys, index, cells)
    low, high, *rest = cells.T
    new, space = NewCells(Keys(low, high), *rest), keys.space
    arrays = operations.insert(space.buckets, keys.arrays, index, new, space=space)
    return KeyMap(space, KeyArrays(*arrays))


def with_cells(keys: KeyMap, cells_by_index: Mapping[int, Sequence[np.ndarray]]) -> KeyMap:
    """Inserts each member's cells. It runs programs on the whole mesh, so all hosts call it."""
    for index, cells in cells_by_index.items():
        size = min(_INSERTED_TOGETHER, 1 << max(8, keys.space.entries[index].capacity.bit_length()))
        for start in range(0, max(map(len, cells)), size):
            parts = [x[start : start + size] for x in cells]
            padded = [np.pad(x, ((0, size - len(x)), (0, 0))) for x in parts]
            keys = _insert(keys, np.int32(index), np.reshape(padded, (*keys.batch_shape, size, -1)))
        sizes = Counters.of(cast(Array, np.asarray(keys.arrays.counters))).size[..., index]
        lost = sum((x[:, 2] > 0).sum() for x in cells) - sizes.sum()
        if lost:
            raise ValueError(
                f"{lost} keys of {keys.space.entries[index].name!r} hash to buckets that are full "
                "at this capacity. Restore with strict=False into a slightly larger one."
            )
    return keys


def read_key_map(
    like: KeyMap, saved: Mapping[int, SavedKeys], start: KeyMap | None
) -> tuple[KeyMap, Mapping[int, Sequence[np.ndarray]]]:
    """Reads the vocabularies of a map, by their indices.

    Args:
      start: has the vocabularies that were not saved, if there are any. Without it they are empty.

    Returns:
      The map, and the cells that `with_cells` must still insert where the layout has changed.
    """
    space, batch = like.space, like.batch_shape
    stacks, members = (space.buckets, space.row_keys), math.prod(batch)
    buckets, row_keys = (
        Builder(x, x.storage, batch, start.arrays[i] if start else None)
        for i, x in enumerate(stacks)
    )
    counters = np.zeros((*batch, len(Counters._fields), len(space.entries)), np.int32)
    are_free = [np.ones((members, entry.capacity), bool) for entry in space.entries]
    if start is not None:
        counters = np.array(start.arrays.counters)
        for index in set(range(len(space.entries))) - set(saved):
            owned = functools.partial(KeyMap.owned_rows, index=index)
            are_free[index] = ~np.asarray(over_members(owned, len(batch))(start)).reshape(
                members, -1
            )
    rehashed = {}
    for index, own in saved.items():
        bucket_table, key_table = (stack.tables[index] for stack in stacks)
        if start is not None:
            buckets.clear(bucket_table)
            row_keys.clear(key_table)
        values = dict(own.record["counters"])
        entry = space.entries[index]
        if (own.record["capacity"], own.record["eviction"]) != (entry.capacity, entry.eviction):
            rehashed[index] = own.cells_for(entry.capacity)[0]
            values |= {"size": 0, "hand": 0}
        for i, name in enumerate(Counters._fields):
            counters[..., i, index] = values[name]
        for member, cells in enumerate(rehashed.get(index, ())):
            are_free[index][member, cells[cells[:, 2] > 0, 2] - 1] = False
        for part in own.parts() if index not in rehashed else ():
            buckets.write(bucket_table, space.buckets.storage, [part])
            cells = _occupied(part.rows)
            rows, halves = cells[cells[:, 2] > 0, 2] - 1, cells[cells[:, 2] > 0, :2]
            row_keys.write_at(key_table, space.row_keys.storage, part.member, rows, ~halves)
            are_free[index][part.member, rows] = False
    free = np.stack(
        [free_rows.packed_on_host([x[member] for x in are_free]) for member in range(members)]
    )
    small = (on_every_device(space.mesh, x) for x in (counters, free.reshape(*batch, 2, -1)))
    return KeyMap(space, KeyArrays(buckets.finish(), row_keys.finish(), *small)), rehashed
