"""Saves a delta: what a trainer has changed since some step, for the copies that serve its model.

A delta is a checkpoint's directory whose tables hold only their changed rows, and the digest of all
their rows. `applying` proves a copy by that. docs/serving.md describes the format.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from etils import epath

from sparse_nnx._types import ArrayInput, PyTree, Stored
from sparse_nnx.checkpoint import files, saving
from sparse_nnx.checkpoint.contents import Contents, Fetch
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Item
from sparse_nnx.nn import optimizer as nnx_optimizer
from sparse_nnx.nn import train_state
from sparse_nnx.nn.trainer import Trainer
from sparse_nnx.ops.digests import digests
from sparse_nnx.ops.parts import as_laid_out, own_shards, read_scattered
from sparse_nnx.storage.hashes import WORD
from sparse_nnx.storage.stack import StoredArray, Table
from sparse_nnx.tables import ledger
from sparse_nnx.tables.data import TablesData, data_of
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.state import OptimizerState

VERSION = 2
AnyOptimizer: TypeAlias = nnx_optimizer.Optimizer | train_state.TrainState | OptimizerState


def digests_of(tables: TablesData, array: StoredArray, rows: Mapping[str, int]) -> np.ndarray:
    """`[tables, 2]`: the digest of the first `rows[name]` rows of some of a stack's tables."""
    stack, keys = array.stack, tables.keys if array.stack.has_keys else None
    limits = np.array([rows.get(table.name, 0) for table in stack.tables], np.int32)
    static = {"storage": array.storage, "key_stack": keys and keys.space.row_keys}
    (found,) = digests(
        stack, array.value, keys and keys.arrays.row_keys, limits, tables=frozenset(rows), **static
    )
    return np.asarray(found) & WORD


def _as_trainer(optimizer: object, sets: Mapping[str, Item]) -> Trainer:
    """An optimizer's view of the model whose sets of tables are at those paths."""
    if isinstance(optimizer, nnx_optimizer.Optimizer):
        trainer = nnx_optimizer.trainer_of(optimizer)
    elif isinstance(optimizer, train_state.TrainState):
        trainer = train_state.trainer_of(optimizer)
    elif isinstance(optimizer, OptimizerState):
        paths = [
            path for path, x in sets.items() if x.stacks == layout_of(optimizer).of_tables.stacks
        ]
        # A path that no set has, unless just one fits.
        trainer = Trainer((), {paths[0] if len(paths) == 1 else "/": optimizer}, optimizer.step, {})
    else:
        raise TypeError(
            f"save_delta takes the model's snx.Optimizer, TrainState or OptimizerState, or a list "
            f"of them, got a {type(optimizer).__name__}."
        )
    if any(path not in sets for path in trainer.states):
        raise ValueError(
            "save_delta takes the whole model that its optimizer was made for, or the parameters "
            "of its TrainState. A server may apply the delta to a part of it."
        )
    return trainer


class _Seen(NamedTuple):
    """What the optimizers know of a stack. `slots` is empty unless one of them trains it."""

    bookmark: ledger.PackedFields
    slots: Mapping[str, Stored]


def _seen_by(trainers: Sequence[Trainer], path: str, tables: TablesData, index: int) -> _Seen:
    stack, history = tables.layout.stacks[index], tables.ledgers[index].history
    for state in (data_of(x.states[path]) for x in trainers if path in x.states):
        if [x.tables for x in state.layout.stacks] != [x.tables for x in tables.layout.stacks]:
            break  # The model has since been given other tables.
        if state.layout.stacks[index].optimizer is not None and not stack.tracks_changes:
            raise ValueError(
                f"Table {stack.tables[0].name!r} is trained, but keeps no record of its changes. "
                f"Make it with track_changes=True."
            )
        return _Seen(state.bookmarks[index], state.slots[index])
    for bookmarks in (x.watched.get(path, ()) for x in trainers):
        if index < len(bookmarks) and bookmarks[index].shape[-1] == len(stack.tables):
            return _Seen(bookmarks[index], {})
    if ledger.History.of(history).version.any() and stack.optimizer is not None:
        raise ValueError(
            f"Table {stack.tables[0].name!r} has changed, but no optimizer that was given knows "
            "when. Pass save_delta a list of all the model's optimizers."
        )
    return _Seen(ledger.first_bookmark(history), {})


def _refuse_value(what: str) -> ValueError:
    return ValueError(
        f"{what} is not finite, so no delta was saved. Replace it, as with reset_rows, or resume "
        "from a checkpoint."
    )


def _shard_readers(
    array: StoredArray, table: Table, is_first_host: bool
) -> dict[int, Callable[[np.ndarray], np.ndarray]]:
    """For each shard that this host saves, a function from ids there to their compacted rows."""
    stack, _, storage, _ = array

    def read(shard: Stored, ids: np.ndarray) -> np.ndarray:
        with jax.set_mesh(None):
            return read_scattered(storage, shard, stack.placement(table).row_of(ids), table.width)

    shards = own_shards(as_laid_out(array), is_first_host)
    return {stack.shard_of(x.index, storage): functools.partial(read, x.data) for x in shards}


def _add_rows(
    contents: Contents, item: Item, index: int, table: Table, ids: np.ndarray, is_first_host: bool
) -> dict[str, Record]:
    """Adds some rows of a table as arrays for each shard, which the host that holds it writes."""
    stack, vocabulary = item.stacks[index], item.vocabulary(table)
    weights, keys = _shard_readers(item.arrays(index)[0], table, is_first_host), {}
    if vocabulary:
        key_table = vocabulary[0].space.row_keys.tables[vocabulary[1]]
        keys = _shard_readers(vocabulary[0].stored_row_keys, key_table, is_first_host)

    def read(kind: str, shard: int, own: np.ndarray, part: slice) -> np.ndarray:
        if kind != "weights":
            return own[part] if kind == "ids" else keys[shard](own[part])
        rows = weights[shard](own[part])
        # An integer row is finite if its scale and its offset are.
        is_finite = np.isfinite(rows[:, -2:].view(np.float32) if stack.storage.bits else rows)
        if not is_finite.all():
            bad = own[part][~is_finite.all(axis=1)][:1]
            key = f", of key {(~keys[shard](bad)).view(np.int64).item()}," if keys else ""
            raise _refuse_value(f"Row {bad[0]}{key} in table {item.alias or table.name!r}")
        return rows

    kinds = {"ids": ((), "int32"), "weights": ((table.width,), stack.storage.kind)}
    kinds |= {"keys": ((2,), "int32")} if vocabulary else {}
    owners, saved = stack.placement(table).shard_of(ids), {}
    for shard in np.unique(owners).tolist():
        own = ids[owners == shard].astype(np.int32)
        for kind, (shape, dtype) in kinds.items():
            reader = functools.partial(read, kind, shard, own) if shard in weights else None
            saved[f"{kind} {shard}"] = contents.add_rows((len(own), *shape), dtype, reader)
    return saved


def _refusing_nan(fetch: Fetch, path: Sequence[str]) -> np.ndarray:
    values = fetch()
    if jax.dtypes.issubdtype(values.dtype, np.floating) and np.isnan(values).any():
        raise _refuse_value(f"A value of {'/'.join(path)!r}")
    return values


def _contents(
    model: PyTree, optimizers: Sequence[Any], since: int, is_first_host: bool
) -> Contents:
    items = saving.items_to_save(model)
    sets = {"/".join(item.path): item for item in items if item.kind == "table"}
    trainers = [_as_trainer(optimizer, sets) for optimizer in optimizers]
    for item in (item for item in sets.values() if item.batch_shape):
        raise ValueError(
            f"Table {item.names[0]!r} has batch axes, and a delta is of one member. Take that "
            f"first, as in jax.tree.map(lambda x: x[0], (model, optimizer))."
        )
    step = min(int(trainer.step) for trainer in trainers)
    if not 0 <= since <= step:
        raise ValueError(f"since={since} is no step of this optimizer, which is at {step}.")
    contents = Contents([item for item in items if item.kind != "table"], is_first_host)
    paths = {str(x["data"]["number"]): x["path"] for x in contents.records["dense"] if "data" in x}
    for part, fetch in contents.parts.items():
        contents.parts[part] = functools.partial(
            _refusing_nan, fetch, paths.get(part.split("-")[0], ())
        )
    saved_at = contents.records["saved_at"]
    contents.records[files.DELTA] = {
        "version": VERSION,
        "since": since,
        "step": step,
        "saved_at": saved_at,
    }
    for path, item in sets.items():
        tables = data_of(item.value)
        for index, stack in enumerate(item.stacks):
            seen, record = _seen_by(trainers, path, tables, index), tables.ledgers[index]
            found = digests_of(
                tables, tables.arrays(index)[0], {x.name: x.rows for x in stack.tables}
            )
            for table, digest in zip(stack.tables, found, strict=True):
                ids = ledger.changed_ids(stack, table, record, *seen, since)
                history = ledger.History.of(ledger.on_host(record.history, stack, table))
                bookmark = ledger.Bookmark.of(ledger.on_host(seen.bookmark, stack, table))
                contents.records["tables"].append(
                    {
                        "kind": "table",
                        "name": item.alias or table.name,
                        "path": item.path,
                        "batch": (),
                        "rows": table.rows,
                        "width": table.width,
                        "dtype": stack.storage.kind,
                        "keyed": tables.layout.is_keyed(table.name),
                        "digest": digest.tolist(),
                        "base": history.base.item(),
                        "version": history.version.item(),
                        "is_loaded": (
                            bookmark.is_replaced(history) | (bookmark.replaced_at > since)
                        ).item(),
                        "arrays": _add_rows(contents, item, index, table, ids, is_first_host),
                    }
                )
    return contents


def save_delta(
    path: epath.PathLike,
    model: PyTree,
    optimizer: AnyOptimizer | Sequence[AnyOptimizer],
    *,
    since: ArrayInput,
) -> int:
    """Saves what has changed since a step, atomically. With several hosts, all call it.

    That is every row that was updated, written, reset, freed or loaded, its key, and all dense
    weights. A frozen table without `track_changes` is saved whole if it has changed.

    Args:
      path: a directory of its own that all hosts can see, here or in an object store.
      model: an NNX model, the parameters of a `TrainState`, or `EmbeddingTables`.
      optimizer: its `Optimizer`, that `TrainState`, or their `OptimizerState`. Or a list of them,
        whose step is the least of theirs.
      since: the step that the servers stand at, or an earlier one.

    Returns:
      The step that the delta reaches, which is the `since` of the next.

    Raises:
      ValueError: if a trained table lacks `track_changes=True`, `since` is in the future, a changed
        row is not finite, or a dense weight is NaN.
      FileExistsError: if the directory holds a checkpoint, or other files and no delta.
    """
    hosts = Hosts()
    optimizers = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    directory = hosts.each(lambda: files.directory(path))
    contents = hosts.each(
        lambda: _contents(model, optimizers, operator.index(since), hosts.is_first)
    )
    with jax.set_mesh(None):  # Each device works by itself.
        saving.write(directory, contents, hosts)
    return contents.records[files.DELTA]["step"]
