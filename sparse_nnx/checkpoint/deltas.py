"""Deltas: what a trainer has changed since some step, for the copies that serve its model.

A delta is a checkpoint's directory whose tables hold only their changed rows. docs/serving.md
describes the format.

A step number does not say which run reached it: a trainer may have resumed from an older
checkpoint. So a delta gives the step of each row's last change, and adds a few rows that changed
just before it starts. A copy must already have the rows that changed last before its own step.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from sparse_nnx._arrays import in_few_sizes
from sparse_nnx._types import ArrayInput, PyTree
from sparse_nnx.checkpoint import files, restoring, saving
from sparse_nnx.checkpoint.contents import Contents, Reader, as_laid_out
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.fitting import FitChecker
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Item
from sparse_nnx.checkpoint.matching import WARM_START
from sparse_nnx.checkpoint.restoring import Incomplete, Source
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.nn.optimizer import Optimizer
from sparse_nnx.nn.train_state import TrainState
from sparse_nnx.ops.checks import check_finite
from sparse_nnx.ops.parts import own_shards, read_scattered, rows_a_part
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.stack import Stack, StoredArray, Table
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.slots_by_id import steps_of_changes
from sparse_nnx.tables.state import OptimizerState, check_changes_are_readable, written_ids
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary.vocabulary import key_map_of

VERSION = 1
_COMPARED_ROWS = 8
_RESTORE = "restore the server from a new checkpoint"
Trainer = Optimizer | TrainState | OptimizerState


def _state_for(trainer: Trainer, item: Item) -> OptimizerState | None:
    """The state that trains a set of tables, if the trainer has one."""
    if isinstance(trainer, OptimizerState):
        return trainer if layout_of(trainer).stacks == item.stacks else None
    if isinstance(trainer, TrainState):
        return trainer.table_states.get("/".join(item.path))
    variable = trainer.tables.get("/".join(item.path))
    return None if variable is None else variable.get_value()


def _check_trainer(trainer: Trainer, items: Sequence[Item]) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"save_delta takes the model's snx.Optimizer, TrainState or OptimizerState, got a "
            f"{type(trainer).__name__}."
        )
    expected = (
        1
        if isinstance(trainer, OptimizerState)
        else len(trainer.table_states if isinstance(trainer, TrainState) else trainer.tables)
    )
    if sum(_state_for(trainer, item) is not None for item in items) != expected:
        raise ValueError(
            "save_delta takes the whole model that its optimizer was made for, or the parameters "
            "of its TrainState. A server may apply the delta to a part of it."
        )
    if batched := [item for item in items if item.batch_shape]:
        raise ValueError(
            f"Table {batched[0].names[0]!r} has batch axes, and a delta is of one member. Take "
            f"that first, as in jax.tree.map(lambda x: x[0], (model, optimizer))."
        )


def _changed_rows(
    item: Item, stack: Stack, table: Table, state: OptimizerState | None, step: int, since: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids of the rows to save, and the step of each one's last change.

    What was written after the last update counts towards the next step.
    """
    ids = steps = np.zeros(0, np.int32)
    if not stack.tracks_changes:
        if state is not None and stack.optimizer is not None:
            raise ValueError(
                f"Table {table.name!r} is trained, but keeps no record of its changes. Make it "
                f"with track_changes=True."
            )
        return ids, steps
    written = written_ids(item.value, table.name, 0 if state is None else state.step)
    if state is not None:
        # After a warm start, tables with a new rule count their steps from 0 again.
        last_changes, ahead = (
            check_changes_are_readable(state, table.name),
            max(0, step - int(state.step)),
        )
        if since < ahead:
            written = np.arange(table.rows, dtype=np.int32)
        else:
            ids, steps = steps_of_changes(stack, table, last_changes, since - ahead, _COMPARED_ROWS)
            steps = steps + ahead
    ids, first = np.unique(np.concatenate([written, ids]), return_index=True)
    return ids, np.concatenate([np.full_like(written, step + 1), steps])[first]


def _add_changes(
    contents: Contents, array: StoredArray, table: Table, ids: np.ndarray, is_first_host: bool
) -> dict[int, Record]:
    """Adds some rows of a table as an array for each shard, which the host that holds it writes."""
    stack, storage = array.stack, array.storage
    held = {
        stack.shard_of(x.index, storage): x.data
        for x in own_shards(as_laid_out(array), is_first_host)
    }
    owners, saved = stack.placement(table).shard_of(ids), {}

    def read(shard: int, rows: np.ndarray, part: slice) -> np.ndarray:
        with jax.set_mesh(None):
            return read_scattered(storage, held[shard], rows[part], table.width)

    for shard in np.unique(owners).tolist():
        rows = stack.placement(table).row_of(ids[owners == shard])
        own = functools.partial(read, shard, rows) if shard in held else None
        saved[shard] = contents.add_rows((len(rows), table.width), storage.value_dtype, own)
    return saved


def _contents(model: PyTree, trainer: Trainer, since: int, is_first_host: bool) -> Contents:
    items = saving.items_to_save(model)
    sets = [item for item in items if item.kind == "table"]
    _check_trainer(trainer, sets)
    step = int(trainer.step[...])
    if not 0 <= since <= step:
        raise ValueError(f"since={since} is no step of this optimizer, which is at {step}.")
    contents = Contents([item for item in items if item.kind != "table"], is_first_host)
    contents.records[files.DELTA] = {"version": VERSION, "since": since, "step": step}
    for item in sets:
        for name, index, stack, table in item.tables():
            ids, steps = _changed_rows(item, stack, table, _state_for(trainer, item), step, since)
            by_kind = {
                "weights": _add_changes(contents, item.arrays(index)[0], table, ids, is_first_host)
            }
            if vocabulary := item.vocabulary(table):
                keys, own = vocabulary
                by_kind["keys"] = _add_changes(
                    contents,
                    keys.stored_row_keys,
                    keys.space.row_keys.tables[own],
                    ids,
                    is_first_host,
                )
            owners, by_kind["ids"] = stack.placement(table).shard_of(ids), {}
            for shard in by_kind["weights"]:
                part = np.stack([ids, steps], axis=1)[owners == shard].astype(np.int32)
                by_kind["ids"][shard] = contents.add_rows(
                    part.shape, part.dtype, part.__getitem__ if is_first_host else None
                )
            contents.records["tables"].append(
                {
                    "kind": "table",
                    "name": name,
                    "path": item.path,
                    "batch": (),
                    "rows": table.rows,
                    "width": table.width,
                    "keyed": bool(vocabulary),
                    "arrays": {
                        f"{kind} {shard}": x
                        for kind, own in by_kind.items()
                        for shard, x in own.items()
                    },
                }
            )
    return contents


def save_delta(
    path: epath.PathLike, model: PyTree, optimizer: Trainer, *, since: ArrayInput
) -> int:
    """Saves what has changed since a step, atomically. With several hosts, all call it.

    That is every row that was updated, written, reset or freed, its key, and all dense weights. A
    frozen table without `track_changes` is taken to be unchanged.

    Args:
      path: a directory of its own that all hosts can see, or one on `gs://`.
      model: an NNX model, the parameters of a `TrainState`, or `EmbeddingTables`.
      optimizer: its `Optimizer`, that `TrainState`, or their `OptimizerState`.
      since: the step that the servers stand at, or an earlier one.

    Returns:
      The step that the delta reaches, which is the `since` of the next.

    Raises:
      ValueError: if a trained table lacks `track_changes=True`, or `since` is in the future.
      FileExistsError: if the directory holds a checkpoint, or other files and no delta.
    """
    hosts = Hosts()
    directory = hosts.each(lambda: files.directory(path))
    contents = hosts.each(
        lambda: _contents(model, optimizer, operator.index(since), hosts.is_first)
    )
    with jax.set_mesh(None):  # Each device works by itself.
        saving.write(directory, contents, hosts)
    return contents.records[files.DELTA]["step"]


class _Changes(NamedTuple):
    """Some changed rows of one table, on the host. `keys` is `None` unless the table is keyed."""

    ids: np.ndarray
    steps: np.ndarray
    weights: np.ndarray
    keys: Keys | None

    def at(self, positions: np.ndarray) -> "_Changes":
        return jax.tree.map(operator.itemgetter(positions), self)


def _read_changes(reader: Reader, record: Record) -> Iterator[_Changes]:
    def whole(name: str) -> np.ndarray:
        what = f"the delta of table {record['name']!r}"
        return np.concatenate(
            [x.rows for x in reader.rows(record["arrays"][name], 1, lambda _: True, what)]
        )

    for shard in (name.split()[1] for name in record["arrays"] if name.startswith("ids")):
        keys = Keys(*~whole(f"keys {shard}").T) if record["keyed"] else None
        ids, steps = whole(f"ids {shard}").T
        yield _Changes(ids, steps, whole(f"weights {shard}"), keys)


def _check_history(
    tables: EmbeddingTables, stack: Stack, table: Table, changes: Sequence[_Changes], at: int
) -> None:
    """Raises if the copy lacks most of the rows that the trainer changed last before step `at`."""
    if not (latest := max((x.steps[x.steps <= at].max(initial=0) for x in changes), default=0)):
        return
    parts = [x.at(np.flatnonzero(x.steps == latest)[:_COMPARED_ROWS]) for x in changes]
    ids = np.resize(np.concatenate([x.ids for x in parts]), _COMPARED_ROWS)
    saved = np.resize(np.concatenate([x.weights for x in parts]), (len(ids), table.width))
    found = np.asarray(tables.get_rows(table.name, ids), np.float32)
    is_rounded = saved.dtype != FLOAT32 or stack.dtype != FLOAT32
    saved, bits = saved.astype(np.float32), stack.storage.bits
    level = np.ptp(saved, axis=1, keepdims=True) / (2**bits - 1) if bits else 0
    agrees = np.isclose(found, saved, 2**-7 * is_rounded, level, equal_nan=True).all(axis=1)
    if agrees.mean() < 0.5:
        raise ValueError(
            f"Table {table.name!r} of this copy is not what the trainer had at step {at}: row "
            f"{ids[np.argmin(agrees)]} differs. The trainer may have resumed from an older "
            f"checkpoint, or `at` is wrong. Check it, or {_RESTORE}."
        )


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _write(tables: EmbeddingTables, name: str, changes: _Changes) -> EmbeddingTables:
    if changes.keys is not None:
        tables = tables.assign(name, changes.ids, changes.keys)
    return tables.set_rows(name, changes.ids, changes.weights)


def _apply(tables: EmbeddingTables, table: Table, changes: _Changes, at: int) -> EmbeddingTables:
    """Writes the rows that changed after step `at`."""
    for positions in in_few_sizes(np.flatnonzero(changes.steps > at), rows_a_part(table.width)):
        part = changes.at(positions)
        part = part._replace(ids=np.where(positions < 0, np.int32(-1), part.ids))
        tables = jax.block_until_ready(_write(tables, table.name, part))
    return tables


def _erased_beyond(tables: EmbeddingTables, table: Table, rows: int, at: int) -> _Changes:
    """Frees the rows that a server has and a trainer no longer does, after its capacity shrank."""
    keys, index = key_map_of(tables.vocabulary(table.name))
    ids = (rows + np.flatnonzero(np.asarray(keys.owned_rows(index))[rows:])).astype(np.int32)
    none: Any = np.full_like(ids, -1)
    zeros = np.broadcast_to(np.float32(0), (len(ids), table.width))
    return _Changes(ids, np.full_like(ids, at + 1), zeros, Keys(none, none))


def _plan_tables(
    reader: Reader,
    manifest: Record,
    checker: FitChecker,
    item: Item,
    records: Sequence[Record],
    at: int,
) -> Callable[[], Incomplete]:
    if item.kind != "table":
        raise TypeError("apply_delta takes a model or its tables, without their optimizer.")
    pairs = list(zip(item.tables(), records, strict=True))
    for (name, _, _, table), record in pairs:
        checker.is_there(item, name, record)
        is_keyed = layout_of(item.value).is_keyed(table.name)
        if record["rows"] > table.rows or (record["width"], record["keyed"]) != (
            table.width,
            is_keyed,
        ):
            raise ValueError(
                f"The delta has table {name!r} as {record['rows']:,} x {record['width']} with "
                f"keyed={record['keyed']}, but this one is {table.rows:,} x {table.width} with "
                f"keyed={is_keyed}. Make the model as the trainer does, and {_RESTORE}."
            )
    for leaf in jax.tree.leaves(item.value):
        if not isinstance(leaf, jax.Array | np.ndarray) or isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                "apply_delta needs the tables' values. Call it outside jit, on a restored model."
            )

    def read() -> Incomplete:
        changes = [[*_read_changes(reader, record)] for record in records]
        for ((_, _, stack, table), _), own in zip(pairs, changes, strict=True):
            for part in own:
                check_finite(stack.storage, table, part.weights)

        def check() -> None:
            for ((_, _, stack, table), _), own in zip(pairs, changes, strict=True):
                _check_history(item.value, stack, table, own, at)

        def complete() -> EmbeddingTables:
            tables = item.value
            for ((_, _, _, table), record), own in zip(pairs, changes, strict=True):
                if record["keyed"] and record["rows"] < table.rows:
                    tables = _apply(
                        tables, table, _erased_beyond(tables, table, record["rows"], at), at
                    )
                for part in own:
                    tables = _apply(tables, table, part, at)
            return tables

        return Incomplete(complete, check)

    return read


def apply_delta(path: epath.PathLike, served: PyTree, *, at: ArrayInput) -> tuple[PyTree, int]:
    """Brings a copy of a model up to a delta's step. With several hosts, all call it.

    The whole delta is read and checked first, so if this raises, `served` is as it was.

    Args:
      path: the directory that `save_delta` wrote.
      served: the model or a part of it, in any storage type, stacking and mesh. Its tables are
        donated, so use only the result afterwards.
      at: the step that `served` stands at.

    Returns:
      The new copy, and the step that it stands at.

    Raises:
      FileNotFoundError: if there is no delta.
      ValueError: if the delta starts after `at`, ends before it, is damaged or does not fit, or if
        the rows that changed last before `at` show that the copy follows another run.
    """
    at, found = operator.index(at), {}

    def check(folder: files.Path, manifest: Record) -> None:
        if (delta := manifest.get(files.DELTA)) is None:
            raise ValueError(f"{folder} holds a checkpoint, not a delta. Pass it to snx.restore.")
        if delta["version"] > VERSION:
            raise ValueError(
                f"The delta at {folder} has version {delta['version']}, newer than version "
                f"{VERSION}, which this release reads. Upgrade sparse-nnx."
            )
        if not delta["since"] <= at <= delta["step"]:
            fix = (
                f"Apply the deltas before it first, or {_RESTORE}"
                if at < delta["since"]
                else "Skip it"
            )
            raise ValueError(
                f"The delta at {folder} goes from step {delta['since']} to {delta['step']}, but "
                f"the copy stands at {at}. {fix}."
            )
        found.update(delta)

    try:
        source = Source(check, functools.partial(_plan_tables, at=at))
        return restoring.restore_on(Hosts(), path, served, True, source), found["step"]
    except ValueError as error:  # A delta has no warm start to offer.
        error.args = tuple(str(x).replace(WARM_START, _RESTORE) for x in error.args)
        raise
