"""Deltas: what a trainer has changed since some step, for the copies that serve its model.

A delta is a checkpoint's directory whose tables hold only their changed rows. docs/serving.md
describes the format. This module saves one, and `applying` applies it.

A step number does not say which run reached it: a trainer may have resumed from an older
checkpoint. So a delta gives the step of each row's last change, and adds a few rows that changed
just before it starts. A copy must already have the rows that changed last before its own step.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from sparse_nnx._types import ArrayInput, PyTree
from sparse_nnx.checkpoint import files, saving
from sparse_nnx.checkpoint.contents import Contents, as_laid_out
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Item
from sparse_nnx.nn.optimizer import Optimizer
from sparse_nnx.nn.train_state import TrainState
from sparse_nnx.ops.parts import own_shards, read_scattered
from sparse_nnx.storage.stack import Stack, StoredArray, Table
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.slots_by_id import steps_of_changes
from sparse_nnx.tables.state import OptimizerState, check_changes_are_readable, written_ids

VERSION = 1
COMPARED_ROWS = 8
"""How many rows a server compares with its own, to tell whether it follows the same run."""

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
            ids, steps = steps_of_changes(stack, table, last_changes, since - ahead, COMPARED_ROWS)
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
