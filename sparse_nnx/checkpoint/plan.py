"""Compares a manifest with the tree to restore, and makes a plan for each of the tree's items.

A plan is data: which saved arrays to copy, which rows to fill or move, and which keys to insert.
Making one reads no table and changes nothing, so whatever does not fit raises early.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from sparse_nnx._types import AnyMesh, Stored
from sparse_nnx.checkpoint import contents, dense, fitting, version_1
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.fitting import FitChecker
from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.checkpoint.mapping import Cache
from sparse_nnx.checkpoint.vocabularies import Moves, SavedKeys, read_key_map, with_cells
from sparse_nnx.ops.checks import refuse_not_finite
from sparse_nnx.ops.parts import Builder, Part, on_every_device, rows_a_part
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.hashes import from_stored, to_stored
from sparse_nnx.storage.row_optimizer import ROW_STEPS, slot_specs
from sparse_nnx.storage.stack import WEIGHTS, StoredArray, Table
from sparse_nnx.tables import ledger
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.ledger import Fill, Found, Rewrite
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.vocabulary import Vocabulary, key_map_of

Reader: TypeAlias = version_1.Reader | contents.Reader
_FILLED_TOGETHER = 2**22


class Plan:
    """How one item gets its value, in three phases. Each ends for all items before the next."""

    def read(self, reader: Reader) -> Any:
        """Reads the files. Each host works by itself, and may be asked to start again."""
        raise NotImplementedError

    def check(self, value: Any) -> Any:
        """May still raise, on all hosts together. It passes on what `read` gave."""
        return value

    def complete(self, value: Any) -> Any:
        """Gives the item's new value, on all hosts together. It may consume the old one."""
        return value


@dataclasses.dataclass(frozen=True)
class Keep(Plan):
    """The item keeps the value that it has in `like`, or becomes zeros if it is optional."""

    item: Item

    def read(self, reader: Reader) -> Any:
        if self.item.is_optional:
            return jnp.zeros(self.item.value.shape, self.item.value.dtype)
        if self.item.kind == "vocabulary":
            return jax.tree.map(functools.partial(fitting.kept, self.item.path), self.item.value)
        return fitting.kept(self.item.path, self.item.value)


@dataclasses.dataclass(frozen=True)
class CopyLeaf(Plan):
    """A dense leaf. `meshes` are those that may give its sharding devices."""

    item: Item
    record: Record
    meshes: Sequence[AnyMesh | None]

    def read(self, reader: Reader) -> Any:
        path, like = self.item.path, self.item.value
        return dense.restore_leaf(path, like, self.record, reader.dense, self.meshes)


class TableRows(NamedTuple):
    """Where one table's rows in one array come from.

    Attributes:
      saved: the array to copy, if there is one. `what` names it in errors.
      rewrite: if not `None`, makes our rows from the saved ones.
      moves: the rows whose keys a smaller capacity has given other rows.
      fills: the rows that are then set to one value.
    """

    table: Table
    saved: Record | None
    what: str
    rewrite: Rewrite | None
    moves: Moves
    fills: Sequence[Fill]


class ArrayPlan(NamedTuple):
    """One array of a stack. The rows that no table's plan sets are `like`'s if it `is_partial`."""

    like: StoredArray
    is_partial: bool
    tables: Sequence[TableRows]


def _saved_parts(
    reader: Reader, saved: Record, members: int, wanted: Any, what: str
) -> Iterator[Part]:
    if "dense" not in saved:
        yield from reader.rows(saved, members, wanted, what)
        return
    rows = reader.dense(saved["dense"], (), what).astype(
        saved["dtype"], copy=False
    )  # See `from_dense`.
    size = rows_a_part(math.prod(rows.shape[1:]))
    for start in range(0, len(rows), size):
        yield Part(0, range(start, min(start + size, len(rows))), rows[start : start + size])


def _copy_rows(
    reader: Reader, builder: Builder, storage: Storage, members: int, plan: TableRows
) -> None:
    table, saved = plan.table, cast(Record, plan.saved)
    source = contents.storage_of(saved)

    def parts(wanted: Any) -> Iterator[Part]:
        for part in _saved_parts(reader, saved, members, wanted, plan.what):
            count = len(range(part.ids.start, table.rows, part.ids.step))
            if storage.bits and not source.bits and not np.isfinite(part.rows[:count]).all():
                refuse_not_finite(table)
            yield part._replace(rows=plan.rewrite(source, part)) if plan.rewrite else part

    written_as = storage if plan.rewrite else source
    builder.write(table, written_as, parts(functools.partial(builder.wants, table)))
    for member, ids, rows in parts(lambda ids: ids[-1] >= table.rows) if plan.moves else ():
        sources, targets = plan.moves[member]
        index, rest = np.divmod(sources - ids.start, ids.step)
        is_here = (rest == 0) & (index >= 0) & (index < len(ids))
        builder.write_at(table, written_as, member, targets[is_here], rows[index[is_here]])


def _fill_rows(builder: Builder, storage: Storage, plan: TableRows, fill: Fill) -> None:
    for member, value in enumerate(fill.by_member.ravel()):
        if fill.ids is None and plan.moves:
            targets = plan.moves[member][1]
            builder.write_at(
                plan.table, storage, member, targets, np.full(len(targets), value, np.int32)
            )
        for start in range(0, len(fill.ids or ()), _FILLED_TOGETHER):
            ids = cast(range, fill.ids)[start : start + _FILLED_TOGETHER]
            builder.write(
                plan.table, storage, [Part(member, ids, np.full(len(ids), value, np.int32))]
            )


def _build(reader: Reader, plan: ArrayPlan, batch: tuple[int, ...], cache: Cache | None) -> Stored:
    stack, name, storage, like = plan.like
    saved = [own.saved for own in plan.tables]
    is_served = name in (WEIGHTS, ledger.SOURCES) and stack.optimizer is None and not batch
    if cache and is_served and not plan.is_partial and all(saved):
        builder = cache.builder(stack, storage, cast(list[Record], saved))
    else:
        builder = Builder(stack, storage, batch, like if plan.is_partial else None)
    for own in plan.tables:
        if own.saved is not None:
            _copy_rows(reader, builder, storage, math.prod(batch), own)
        for fill in own.fills:
            _fill_rows(builder, storage, own, fill)
    return builder.finish()


@dataclasses.dataclass(frozen=True)
class CopyTables(Plan):
    """A set of tables, an optimizer state, or a vocabulary that stands alone.

    Attributes:
      arrays: those of each stack.
      ledgers: the packed `History` or `Bookmark` of each stack.
      counters: a state's `step` and `invalid_ids`.
      optax_states: its stored state for each table whose own rule is an optax transform.
      keys: the saved vocabularies, by their index in `like_keys`. `keeps_keys` is true if there are
        others, which stay as they are.
      mapped: the files of `restore(mapped=)`.
    """

    item: Item
    arrays: Sequence[Sequence[ArrayPlan]] = ()
    ledgers: Sequence[np.ndarray] = ()
    counters: Sequence[np.ndarray] = ()
    optax_states: Mapping[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    like_keys: KeyMap | None = None
    keys: Mapping[int, SavedKeys] = dataclasses.field(default_factory=dict)
    keeps_keys: bool = False
    mapped: Cache | None = None

    def read(self, reader: Reader) -> Any:
        with self.mapped.locked() if self.mapped else contextlib.nullcontext():
            arrays = [
                {x.like.name: _build(reader, x, self.item.batch_shape, self.mapped) for x in plans}
                for plans in self.arrays
            ]
        start = self.like_keys if self.keeps_keys else None
        return arrays, self.like_keys and read_key_map(self.like_keys, self.keys, start)

    def complete(self, value: Any) -> Any:
        arrays, keys, like = value[0], value[1] and with_cells(*value[1]), self.item.value
        if self.item.kind == "vocabulary":
            return Vocabulary(keys, key_map_of(like)[1])
        place = functools.partial(on_every_device, self.item.mesh)
        data, packed = data_of(like), tuple(map(place, self.ledgers))
        if self.item.kind == "state":
            step, invalid = map(place, self.counters)
            none = place(np.zeros(data.last_invalid.shape, np.uint32))
            data = data.replace(
                slots=tuple(arrays),
                step=step,
                invalid_ids=invalid,
                last_invalid=none,
                bookmarks=packed,
            )
            return type(like)(data.replace(optax_states=jax.tree.map(place, self.optax_states)))
        for index, (own, history) in enumerate(zip(arrays, packed, strict=True)):
            data = data.with_stack(index, own[WEIGHTS], ledger.Ledger.of(history, own))
        return type(like)(data.replace(keys=keys))


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the plans for a checkpoint.

    Attributes:
      leaves: the record of each of the tree's dense leaves, by its path there.
    """

    reader: Reader
    manifest: Record
    checker: FitChecker
    leaves: Mapping[Path, Record | None]
    mapped: Cache | None

    def dense(
        self, items: Sequence[Item], counted: Sequence[Path], meshes: Sequence[AnyMesh | None]
    ) -> dict[Path, Plan]:
        """The plans of the dense leaves.

        An optax state among those `counted` starts again whole if it lacks a leaf. Adam's moments
        would otherwise start at zero without their bias correction, and take far too long steps.
        """
        plans: dict[Path, Plan] = {}
        for item in items:
            record = self.leaves[item.path]
            if item.is_optional:
                fits = record is not None and tuple(record["shape"]) == item.value.shape
            else:
                fits = self.checker.dense(item.path, item.value, record)
            plans[item.path] = CopyLeaf(item, record, meshes) if fits and record else Keep(item)
        for root in counted:
            members = [item for item in items if item.path[: len(root)] == root]
            if len({type(plans[item.path]) for item in members}) > 1:
                logging.warning(
                    "The optax state at %r lacks a leaf: it starts new.", "/".join(root)
                )
                plans |= {item.path: Keep(item) for item in members}
        return plans

    def tables(self, item: Item, records: Sequence[Record | None]) -> Plan:
        if item.kind == "vocabulary":
            if not self.checker.is_there(item, item.names[0], records[0]):
                return Keep(item)
            return CopyTables(item, **self._keys(item, records))
        found = {
            table.name: self.checker.table(item, name, stack, table, record)
            for (name, _, stack, table), record in zip(item.tables(), records, strict=True)
        }
        counters = self._counters(item, found) if item.kind == "state" else ()
        step = counters[0] if counters else None
        moves = {
            table.name: self._moves(item, table, found[table.name]) for *_, table in item.tables()
        }
        indices = range(len(item.stacks))
        arrays = [
            [self._array(item, x, found, moves, step) for x in item.arrays(i)] for i in indices
        ]
        ledgers = [self._ledger(item, i, found, step) for i in indices]
        return CopyTables(
            item,
            arrays,
            ledgers,
            counters,
            self._optax_states(item, found),
            mapped=self.mapped,
            **self._keys(item, records),
        )

    def _counters(self, item: Item, found: dict[str, Found]) -> tuple[np.ndarray, np.ndarray]:
        """A state's step and count of invalid ids. It also notes each table's `lag` in `found`."""
        saved, owner = (
            self.checker.counters(item, list(found.values())),
            self.leaves.get(item.step_path or ("",)),
        )
        if saved is not None and (owner is None or self.manifest["version"] >= 4):
            return saved
        if saved is None:
            fitting.check_concrete(item.path, item.value.step)
            saved = np.asarray(item.value.step), np.asarray(item.value.invalid_ids)
        if owner is None or len(owner.get("shape", ())) > saved[0].ndim:
            return saved
        value = owner["value"] if "value" in owner else self.reader.dense(owner, (), "a step")
        # Tables in a stack of layers have more batch axes than their optimizer.
        step = np.maximum(saved[0].T, np.asarray(value).T).T.astype(np.int32)
        for name, own in found.items():
            found[name] = own._replace(lag=step - saved[0] if own.record else 0)
        return step, saved[1]

    def _optax_states(self, item: Item, found: Mapping[str, Found]) -> dict[str, list[np.ndarray]]:
        states = {}
        for name, like in getattr(data_of(item.value), "optax_states", {}).items():
            saved = (found[name].record or {}).get("optax", []) if found[name].has_rule else []
            if [*map(np.shape, saved)] != [x.shape for x in like]:
                self.checker.misfit(
                    f"Table {name!r} was saved with another transform", "it starts new"
                )
                saved = [fitting.kept(item.path, x) for x in like]
            states[name] = [np.asarray(x, own.dtype) for x, own in zip(saved, like, strict=True)]
        return states

    def _array(
        self,
        item: Item,
        array: StoredArray,
        found: Mapping[str, Found],
        moves: Mapping[str, Moves],
        step: np.ndarray | None,
    ) -> ArrayPlan:
        plans, is_partial = [], False
        for table in (x for x in array.stack.tables if array.stack.uses(x, array.name)):
            own = found[table.name]
            source, rewrite = ledger.source_of(array, own)
            fills = None if step is None else ledger.fills_for(array, table, own, step)
            if array.name == ROW_STEPS and not array.stack.is_traced:
                fills = []
                if own.has_rule and source not in own.arrays:
                    source, slot = list(slot_specs(array.stack.optimizer).items())[1]
                    rewrite = functools.partial(_step_if_trained, slot.initial_value, step)
            is_saved = source in own.arrays or (step is None and own.record is not None)
            is_partial |= fills is None and not (is_saved and own.rows == table.rows)
            what = f"the {source} of table {item.alias or table.name!r}"
            saved = own.arrays.get(source)
            plans.append(TableRows(table, saved, what, rewrite, moves[table.name], fills or ()))
        if is_partial:
            fitting.check_concrete(item.path, array.value)
        return ArrayPlan(array, is_partial, plans)

    def _ledger(
        self, item: Item, index: int, found: Mapping[str, Found], step: np.ndarray | None
    ) -> np.ndarray:
        stack, data, columns = item.stacks[index], data_of(item.value), []
        for i, table in enumerate(stack.tables):
            own, is_keyed = found[table.name], data.layout.is_keyed(table.name)
            if step is not None:
                columns.append(ledger.restored_bookmark(stack, table, own, step))
            elif own.record is None:
                columns.append(from_stored(np.asarray(data.ledgers[index].history))[..., i])
            else:
                columns.append(
                    ledger.restored_history(
                        stack,
                        table,
                        own,
                        item.batch_shape,
                        is_keyed,
                        self.manifest.get("saved_at", 0),
                    )
                )
        packed = np.stack(columns, axis=-1)
        return packed if step is not None else to_stored(packed, stack.word_storage.dtype)

    def _saved_keys(self, item: Item, name: str, record: Record) -> SavedKeys:
        return SavedKeys(
            cast(contents.Reader, self.reader), record, math.prod(item.batch_shape), name
        )

    def _keys(self, item: Item, records: Sequence[Record | None]) -> dict[str, Any]:
        """The fields of `CopyTables` for an item's vocabularies."""
        like, saved, is_partial = None, dict[int, SavedKeys](), False
        for (name, _, _, table), record in zip(item.tables(), records, strict=True):
            vocabulary = item.vocabulary(table)
            if vocabulary:
                like, index = vocabulary
                keys = self.checker.keys(item, name, like.space.entries[index].capacity, record)
                saved |= {index: self._saved_keys(item, name, keys)} if keys else {}
                is_partial |= keys is None
        if like is not None and is_partial:
            fitting.check_concrete(item.path, like.arrays.buckets)
        return {"like_keys": like, "keys": saved, "keeps_keys": is_partial}

    def _moves(self, item: Item, table: Table, found: Found) -> Moves:
        """The rows that move if a keyed table shrinks. A state goes by the nearest table's keys."""
        record, is_keyed = found.record, layout_of(item.value).is_keyed(table.name)
        if not is_keyed or record is None or record.get("rows", 0) <= table.rows:
            return ()
        alike = [
            x
            for x in self.manifest["tables"]
            if "keys" in x
            and (x["name"], x["keys"]["capacity"]) == (record["name"], record["rows"])
        ]
        if not alike:
            return ()
        nearest = max(alike, key=lambda x: len(os.path.commonprefix([x["path"], record["path"]])))
        return self._saved_keys(item, record["name"], nearest["keys"]).cells_for(table.rows)[1]


def _step_if_trained(initial: float, step: Any, _: Storage, part: Part) -> np.ndarray:
    """For `row_steps` that are new: the saved step, in the rows whose second moment has moved."""
    has_moved = (part.rows != np.array(initial, part.rows.dtype)).reshape(len(part.ids), -1)
    return np.where(has_moved.any(axis=1), np.int32(step.flat[part.member]), np.int32(0))
