"""Applies a delta to a copy of a model, once it is proved that the result equals the trainer.

A table's digest is a sum over its rows. So the copy's digest after a delta follows from its digest
before, and from the rows that the delta replaces, and can be compared before anything is written.
The copy keeps that digest in its ledger, and only its first delta reads all its rows.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array

from sparse_nnx._arrays import in_equal_parts
from sparse_nnx._types import ArrayInput, PyTree
from sparse_nnx.checkpoint import files, restoring
from sparse_nnx.checkpoint.deltas import VERSION, digests_of
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Item
from sparse_nnx.checkpoint.matching import WARM_START
from sparse_nnx.checkpoint.plan import Plan, Planner, Reader
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.ops import by_id
from sparse_nnx.ops.parts import rows_a_part
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.hashes import WORD, digest_terms, from_stored, hash_rows
from sparse_nnx.storage.stack import WEIGHTS, Stack, StoredArray, Table
from sparse_nnx.tables import ledger
from sparse_nnx.tables.data import TablesData, data_of
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary import free_rows
from sparse_nnx.vocabulary.key_map import KeyMap

_RESTORE = "restore the server from a new checkpoint"


class _Rows(NamedTuple):
    """Some rows of a table: their ids, their compacted weights and, if it has any, stored keys."""

    ids: Any
    weights: Any
    keys: Any

    def in_equal_parts(self, stack: Stack) -> Iterator["_Rows"]:
        limits = stack.shards * stack.shard_rows, rows_a_part(stack.storage.width)
        for positions in in_equal_parts(np.arange(len(self.ids)), *limits):
            part = jax.tree.map(operator.itemgetter(positions), self)
            yield part._replace(ids=np.where(positions < 0, np.int32(-1), part.ids))


def _read_rows(reader: Reader, record: Record, at: int) -> Iterator[_Rows]:
    def whole(name: str) -> np.ndarray:
        what = f"the delta of table {record['name']!r}"
        parts = reader.rows(record["arrays"][name], 1, lambda _: True, what)
        return np.concatenate([part.rows for part in parts])

    for shard in (name.split()[1] for name in record["arrays"] if name.startswith("ids")):
        keys = whole(f"keys {shard}") if record["keyed"] else None
        rows = _Rows(whole(f"ids {shard}"), whole(f"weights {shard}"), keys)
        if rows.ids.ndim == 2:  # Version 1 has each row's step, and also rows that the copy has.
            rows = jax.tree.map(operator.itemgetter(rows.ids[:, 1] > at), rows)
            rows = rows._replace(ids=rows.ids[:, 0])
            for row in rows.ids[~np.isfinite(rows.weights).all(axis=1)][:1]:
                raise ValueError(
                    f"Row {row} of table {record['name']!r} is not finite in the delta. Replace it "
                    "in the trainer, and save another delta."
                )
        yield rows


def _only_stack(tables: TablesData, index: int) -> TablesData:
    """The tables without the other stacks' arrays, which `jit` would copy if they are mapped."""
    none: Any = (None,) * len(tables.weights)
    keys = tables.keys if tables.layout.stacks[index].has_keys else None
    alone = TablesData(tables.layout, none, none, keys)
    return alone.with_stack(index, tables.weights[index], tables.ledgers[index])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Target:
    """Where some rows go. Which table that is, is data, so one program serves a stack's tables.

    Attributes:
      table, ids: from `Stack.as_one_table`. `key_table` and `key_ids` are those of the rows' keys.
      flags: `ledger.only` for the table.
      vocabulary, window: its index among the keyed tables, and its `free_rows.window_size`.
    """

    stack: int = dataclasses.field(metadata={"static": True})
    table: Table = dataclasses.field(metadata={"static": True})
    ids: Any
    flags: Any
    key_table: Any = dataclasses.field(default=None, metadata={"static": True})
    key_ids: Any = None
    vocabulary: Any = None
    window: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, tables: TablesData, name: str, ids: np.ndarray) -> "_Target":
        index, table = tables.layout.locate(name)
        stack = tables.layout.stacks[index]
        of_weights = index, *stack.as_one_table(table, ids), ledger.only(stack, table)
        if not tables.layout.is_keyed(name):
            return cls(*of_weights)
        keys, own = tables.vocabulary(name)
        of_keys = keys.space.row_keys.as_one_table(keys.space.row_keys.tables[own], ids)
        return cls(*of_weights, *of_keys, np.int32(own), free_rows.window_size(keys.space, own))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _change_of_digest(
    tables: TablesData, to: _Target, source: Storage, by: str, new: _Rows
) -> Array:
    """What writing some rows would add to a table's digest. `by` names the array that is hashed."""
    stack, _, storage, stored = next(x for x in tables.arrays(to.stack) if x.name == by)
    old, width = by_id.get_packed(stack, storage, stored, to.table, to.ids), to.table.width
    old_hashes = hash_rows(storage, old, width) if by == WEIGHTS else from_stored(old)
    old_keys = None
    if new.keys is not None:
        key_stack, _, key_storage, row_keys = cast(KeyMap, tables.keys).stored_row_keys
        old_keys = by_id.get_packed(key_stack, key_storage, row_keys, to.key_table, to.key_ids)
    before = digest_terms(new.ids, old_keys, old_hashes)
    after = digest_terms(new.ids, new.keys, hash_rows(source, new.weights, width))
    changes = jnp.stack(after) - jnp.stack(before)
    return changes.sum(axis=1, where=(new.ids >= 0)[None], dtype=np.uint32)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _write(tables: TablesData, to: _Target, source: Storage, new: _Rows) -> TablesData:
    if new.keys is not None:
        keys = cast(KeyMap, tables.keys)
        keys, _ = keys.assign_checked(to.vocabulary, to.window, new.ids, Keys(*~new.keys.T))
        tables = tables.replace(keys=keys)
    stack, old = tables.layout.stacks[to.stack], tables.weights[to.stack]
    batch = make_batch(to.table.name, to.table, "none", to.ids)
    values = source.unpack(source.expand(new.weights))
    record = ledger.after_rows(stack, tables.ledgers[to.stack], batch, values, new.keys, to.flags)
    if not source.bits or source.kind != stack.storage.kind:
        weights = by_id.set_rows(stack, stack.storage, old, batch, values)
        return tables.with_stack(to.stack, weights, record)
    # Decoding and rounding again would not give the trainer's bits.
    packed = stack.storage.expand(new.weights)
    weights = by_id.set_packed(stack, stack.storage, old, to.table, to.ids, packed)
    history = ledger.set_fields(record.history, to.flags, has_sources=0)
    return tables.with_stack(to.stack, weights, record._replace(history=history))


def _erased_beyond(tables: TablesData, table: Table, source: Storage, rows: int) -> _Rows:
    """Frees the rows that a server has and a trainer no longer does, after its capacity shrank."""
    keys, index = tables.vocabulary(table.name)
    ids = (rows + np.flatnonzero(np.asarray(keys.owned_rows(index))[rows:])).astype(np.int32)
    zeros = np.broadcast_to(np.zeros((), source.dtype), source.compact_shape(len(ids), table.width))
    return _Rows(ids, zeros, np.zeros((len(ids), 2), np.int32))


def _source_of(record: Record) -> Storage:
    """How the trainer stores a table. Version 1 tells that only in its arrays."""
    kinds = (x["dtype"] for name, x in record["arrays"].items() if name.startswith("weights"))
    return Storage.of_width(
        record["width"], record.get("dtype") or next(kinds, FLOAT32), tight=True
    )


def _refuse_earlier(name: str) -> NoReturn:
    raise ValueError(
        f"Table {name!r} of this copy is newer than the delta, which would undo later changes. "
        f"Skip it or, if the trainer did go back, {_RESTORE}."
    )


@dataclasses.dataclass(frozen=True)
class _ApplyRows(Plan):
    """The plan for a set of tables: `records` has one for each, and `delta` is the manifest's."""

    item: Item
    records: Sequence[Record]
    delta: Record
    at: int

    def read(self, reader: Reader) -> list[list[_Rows]]:
        return [list(_read_rows(reader, record, self.at)) for record in self.records]

    def check(self, value: list[list[_Rows]]) -> tuple[list[list[_Rows]], list[dict[str, int]]]:
        tables, proofs = data_of(self.item.value), []

        @functools.cache
        def read_digests(index: int, array_name: str) -> np.ndarray:
            """Those of all of a stack's tables, in one pass and one program."""
            pairs = zip(self.item.tables(), self.records, strict=True)
            rows = {table.name: x["rows"] for (_, i, _, table), x in pairs if i == index}
            array = next(x for x in self.item.arrays(index) if x.name == array_name)
            return digests_of(tables, array, rows)

        for (name, index, stack, table), record, rows in zip(
            self.item.tables(), self.records, value, strict=True
        ):
            history = ledger.History.of(ledger.on_host(tables.ledgers[index].history, stack, table))
            own = {field: x.item() for field, x in history._asdict().items()}
            is_earlier = self._is_earlier(own, record)
            if is_earlier and own["has_taken_delta"]:
                _refuse_earlier(name)
            if "digest" in record:
                proofs.append(self._prove(name, own, record, rows, is_earlier, read_digests))
            else:  # Version 1 has none.
                proofs.append({})
        return value, proofs

    def _is_earlier(self, own: dict[str, int], record: Record) -> bool:
        """Steps don't tell: several deltas and checkpoints may be saved at one, between writes."""
        copy_saved_at = own["time_high"] << 28 | own["time_low"]
        if not own["has_taken_delta"] and ("version" not in record or self.delta["step"] > self.at):
            return False
        if copy_saved_at:
            return self.delta.get("saved_at", 0) < copy_saved_at
        # The copy was made in memory. Weights that were loaded since may have a shorter history.
        has_other_weights = record["is_loaded"] and record["base"] != own["base"]
        return record["version"] < own["version"] and not has_other_weights

    def _hashed_array(self, name: str, index: int, own: dict[str, int], kind: str) -> StoredArray:
        """The array whose hashes are those of the trainer's rows, which are of that kind."""
        weights, *others = self.item.arrays(index)
        if kind == weights.storage.kind or (kind, weights.storage.kind) == ("bfloat16", "float32"):
            return weights
        if weights.stack.keeps_sources and own["has_sources"] == 1:
            return others[-1]
        raise ValueError(
            f"Table {name!r} is {kind} in the trainer and {weights.storage.kind} in this copy, "
            "which does not know what its rows were rounded from. Store it as the trainer does, or "
            f"make it frozen or tracked, and {_RESTORE}."
        )

    def _prove(
        self,
        name: str,
        own: dict[str, int],
        record: Record,
        rows: Sequence[_Rows],
        is_earlier: bool,
        read_digests: Callable[[int, str], np.ndarray],
    ) -> dict[str, int]:
        """Raises unless the table will have the trainer's digest. Gives its new history."""
        tables = data_of(self.item.value)
        _, index, stack, table = self.item.tables()[self.item.names.index(name)]
        array = self._hashed_array(name, index, own, record["dtype"])
        covers = ledger.hash_text(f"{record['rows']} {array.name}")
        digest = np.array([own["digest_low"], own["digest_high"]], np.uint32)
        if own["proved"] != covers:
            digest = read_digests(index, array.name)[stack.tables.index(table)]
        if is_earlier and (digest & WORD).tolist() != record["digest"]:
            _refuse_earlier(name)
        alone, source = _only_stack(tables, index), _source_of(record)
        for part in (part for x in rows for part in x.in_equal_parts(stack)):
            target = _Target.of(tables, table.name, part.ids)
            digest = digest + np.asarray(_change_of_digest(alone, target, source, array.name, part))
        if (digest & WORD).tolist() != record["digest"]:
            raise ValueError(
                f"Table {name!r} of this copy would not equal the trainer's after the delta. The "
                "delta may be of another run, the trainer may have resumed from an older "
                f"checkpoint, or `at` is wrong. Check that, or {_RESTORE}."
            )
        time_high, time_low = divmod(self.delta["saved_at"], 2**28)
        proof = dict(zip(("digest_low", "digest_high"), record["digest"], strict=True))
        times = {"time_low": time_low, "time_high": time_high, "has_taken_delta": 1}
        # An earlier delta that changes nothing must not open the way for those after it.
        return proof | {"proved": covers} | ({} if is_earlier else times)

    def complete(self, value: tuple[list[list[_Rows]], list[dict[str, int]]]) -> EmbeddingTables:
        tables = data_of(self.item.value)
        for (_, index, stack, table), record, rows, proof in zip(
            self.item.tables(), self.records, *value, strict=True
        ):
            source = _source_of(record)
            if record["keyed"] and record["rows"] < table.rows:
                rows = [_erased_beyond(tables, table, source, record["rows"]), *rows]
            for part in (part for x in rows for part in x.in_equal_parts(stack)):
                target = _Target.of(tables, table.name, part.ids)
                new = jax.block_until_ready(
                    _write(_only_stack(tables, index), target, source, part)
                )
                tables = tables.with_stack(index, new.weights[index], new.ledgers[index])
                tables = tables.replace(keys=new.keys or tables.keys)
            own = tables.ledgers[index]
            history = ledger.set_fields(own.history, ledger.only(stack, table), **proof)
            tables = tables.with_stack(index, tables.weights[index], own._replace(history=history))
        return EmbeddingTables(tables)


class _Delta(restoring.Source):
    """Reads a directory as a delta, for a copy that stands at the step `at`."""

    def __init__(self, at: int) -> None:
        super().__init__()
        self.at, self.step = at, at

    def check(self, folder: files.Path, manifest: Record) -> None:
        if files.DELTA not in manifest:
            raise ValueError(f"{folder} holds a checkpoint, not a delta. Pass it to snx.restore.")
        version, since, self.step = (manifest[files.DELTA][x] for x in ("version", "since", "step"))
        if version > VERSION:
            raise ValueError(
                f"The delta at {folder} has version {version}, newer than version {VERSION}, which "
                "this release reads. Upgrade sparse-nnx."
            )
        if not since <= self.at <= self.step:
            fix = (
                f"Apply the deltas before it first, or {_RESTORE}" if self.at < since else "Skip it"
            )
            raise ValueError(
                f"The delta at {folder} goes from step {since} to {self.step}, but the copy stands "
                f"at {self.at}. {fix}."
            )

    def plan(self, planner: Planner, item: Item, records: Sequence[Record | None]) -> Plan:
        if item.kind == "vocabulary":
            return planner.tables(item, records)
        if item.kind != "table":
            raise TypeError("apply_delta takes a model or its tables, without their optimizer.")
        saved = cast(list[Record], records)
        for (name, _, _, table), record in zip(item.tables(), saved, strict=True):
            planner.checker.is_there(item, name, record)
            is_keyed = data_of(item.value).layout.is_keyed(table.name)
            is_alike = (record["width"], record["keyed"]) == (table.width, is_keyed)
            if record["rows"] > table.rows or not is_alike:
                raise ValueError(
                    f"The delta has table {name!r} as {record['rows']:,} x {record['width']} with "
                    f"keyed={record['keyed']}, but this one is {table.rows:,} x {table.width} with "
                    f"keyed={is_keyed}. Make the model as the trainer does, and {_RESTORE}."
                )
        for leaf in jax.tree.leaves(item.value):
            if not isinstance(leaf, jax.Array | np.ndarray) or isinstance(leaf, jax.core.Tracer):
                raise TypeError(
                    "apply_delta needs the tables' values. Call it outside jit, on a real model."
                )
        return _ApplyRows(item, saved, planner.manifest[files.DELTA], self.at)


def apply_delta(path: epath.PathLike, served: PyTree, *, at: ArrayInput) -> tuple[PyTree, int]:
    """Brings a copy of a model up to a delta's step. With several hosts, all call it.

    If this returns, the copy equals the trainer in every row and key, to within its storage type.
    That is proved before anything is written, so if this raises, `served` is as it was.

    Args:
      path: the directory that `save_delta` wrote.
      served: the model or a part of it, in any storage type, stacking and mesh. Its tables are
        donated, so use only the result afterwards.
      at: the step that `served` stands at.

    Returns:
      The new copy, and the step that it stands at.

    Raises:
      FileNotFoundError: if there is no delta.
      ValueError: if the delta starts after `at`, is older than the copy, is damaged or does not
        fit, or if the copy would not equal the trainer.
    """
    source = _Delta(operator.index(at))
    try:
        return restoring.restore_on(Hosts(), path, served, True, source), source.step
    except ValueError as error:  # A delta has no warm start to offer.
        error.args = tuple(str(x).replace(WARM_START, _RESTORE) for x in error.args)
        raise
