"""Reads a checkpoint into a tree like the one given."""

import contextlib
import functools
import math
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from etils import epath

from sparse_nnx._types import AnyMesh, ArrayInput, PyTree, Stored
from sparse_nnx.checkpoint import contents, dense, files, fitting, locks, matching, version_1
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.fitting import Fit, FitChecker
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Inventory, Item
from sparse_nnx.checkpoint.mapping import Cache, open_cache
from sparse_nnx.checkpoint.upgrade_from_2 import with_keys_in_their_tables
from sparse_nnx.checkpoint.vocabularies import Moves, SavedKeys, read_key_map
from sparse_nnx.ops.checks import refuse_not_finite
from sparse_nnx.ops.parts import Builder, Part, on_every_device
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, OWN_STEP, ROW_STEPS, slot_specs, slots_of
from sparse_nnx.storage.slots import StepSlot
from sparse_nnx.storage.stack import WEIGHTS, WRITTEN, Stack, StoredArray, Table
from sparse_nnx.tables.access import state_with, tables_with, with_keys
from sparse_nnx.tables.clocks import Clocks
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.slots_by_id import step_of_new_rows
from sparse_nnx.tables.writes import UNKNOWN_STEP
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.vocabulary import Vocabulary, key_map_of

Reader: TypeAlias = version_1.Reader | contents.Reader
_STEPS_A_PART = 2**22
_MOST_ATTEMPTS = 100


def _finite(table: Table, parts: Iterator[Part]) -> Iterator[Part]:
    for part in parts:
        if not np.isfinite(
            part.rows[: len(range(part.ids.start, table.rows, part.ids.step))]
        ).all():
            refuse_not_finite(table)
        yield part


def _steps(ids: range, steps: np.ndarray) -> Iterator[Part]:
    """Parts that give those rows of each member its step."""
    for member, step in enumerate(steps.ravel()):
        for start in range(0, len(ids), _STEPS_A_PART):
            some = ids[start : start + _STEPS_A_PART]
            yield Part(member, some, np.full(len(some), step, np.int32))


def _has_beyond(capacity: int, ids: range) -> bool:
    return ids[-1] >= capacity


def _move_rows(
    builder: Builder, table: Table, source: Storage, parts: Iterator[Part], moves: Moves
) -> None:
    """Writes the rows of the keys that a smaller capacity gives other rows."""
    for member, ids, rows in parts:
        sources, targets = moves[member]
        index, rest = np.divmod(sources - ids.start, ids.step)
        is_here = (rest == 0) & (index >= 0) & (index < len(ids))
        builder.write_at(table, source, member, targets[is_here], rows[index[is_here]])


def _counts_of_trained_rows(
    reader: Reader, builder: Builder, stack: Stack, table: Table, fit: Fit, step: np.ndarray
) -> Iterator[Part]:
    """For `row_steps` that are new: the saved step, in rows whose second moment has moved."""
    name, slot = list(slot_specs(stack.optimizer).items())[1]
    wants, what = functools.partial(builder.wants, table), f"the {name} of table {table.name!r}"
    for member, ids, rows in reader.rows(fit.arrays[name], step.size, wants, what):
        has_moved = (
            (rows != np.array(slot.initial_value, rows.dtype)).reshape(len(rows), -1).any(axis=1)
        )
        yield Part(member, ids, has_moved * np.int32(step.flat[member]))


class Incomplete(NamedTuple):
    """A restored value that still needs a step on all hosts.

    Attributes:
      complete: runs that step, and gives the value.
      check: may raise. It also runs on all hosts, before any value is completed.
    """

    complete: Callable[[], Any]
    check: Callable[[], None] = lambda: None


def _saved_keys(reader: Reader, item: Item, name: str, record: Record) -> SavedKeys:
    return SavedKeys(cast(contents.Reader, reader), record, math.prod(item.batch_shape), name)


def _plan_keys(
    reader: Reader, checker: FitChecker, item: Item, records: Sequence[Record | None]
) -> Callable[[], Callable[[], KeyMap]] | None:
    """How to read the vocabularies of an item, if it has any."""
    like, saved, is_whole = None, {}, True
    for (name, _, _, table), record in zip(item.tables(), records, strict=True):
        if vocabulary := item.vocabulary(table):
            like, index = vocabulary
            if keys := checker.keys(item, name, like.space.entries[index].capacity, record):
                saved[index] = _saved_keys(reader, item, name, keys)
            is_whole &= keys is not None
    if like is None:
        return None
    if not is_whole:
        fitting.check_concrete(item.path, like.arrays.buckets)
    return functools.partial(read_key_map, like, saved, None if is_whole else like)


def _moves(
    reader: Reader, manifest: Record, item: Item, records: Sequence[Record | None]
) -> dict[str, Moves]:
    """For each keyed table that shrinks, the rows that move. A state goes by its table's keys."""
    found = {}
    for (name, _, _, table), record in zip(item.tables(), records, strict=True):
        if (
            record
            and record.get("rows", 0) > table.rows
            and layout_of(item.value).is_keyed(table.name)
        ):
            alike = [
                x
                for x in manifest["tables"]
                if "keys" in x
                and (x["name"], x["keys"]["capacity"]) == (record["name"], record["rows"])
            ]
            nearness = [len(os.path.commonprefix([x["path"], record["path"]])) for x in alike]
            if alike:
                keys = alike[int(np.argmax(nearness))]["keys"]
                found[table.name] = _saved_keys(reader, item, name, keys).cells_for(table.rows)[1]
    return found


def _plan_vocabulary(
    reader: Reader, checker: FitChecker, item: Item, record: Record | None
) -> Callable[[], Any]:
    if not checker.is_there(item, item.names[0], record):
        return lambda: jax.tree.map(functools.partial(fitting.kept, item.path), item.value)
    read = cast(Callable[[], Callable[[], KeyMap]], _plan_keys(reader, checker, item, [record]))
    return lambda: Incomplete(
        functools.partial(lambda keys: Vocabulary(keys(), key_map_of(item.value)[1]), read())
    )


def _restore_array(
    reader: Reader,
    item: Item,
    array: StoredArray,
    fits: dict[str, tuple[str, Fit]],
    moves: Mapping[str, Moves],
    step: np.ndarray,
    cache: Cache | None,
) -> Stored:
    """A stack's weights, or a slot. `fits` has each table's name in the checkpoint, and its fit."""
    stack, slot, storage, like = array
    counts_steps = item.kind == "state" and isinstance(slots_of(stack.rule)[slot], StepSlot)
    is_whole = (
        counts_steps
        or slot in (OWN_STEP, ROW_STEPS, WRITTEN)
        or all(
            slot in fits[t.name][1].arrays and fits[t.name][1].rows == t.rows for t in stack.tables
        )
    )
    if not is_whole:
        fitting.check_concrete(item.path, like)
    if cache and is_whole and slot == WEIGHTS and stack.optimizer is None and not item.batch_shape:
        builder: Builder = cache.builder(
            stack, [fits[table.name][1].arrays[slot] for table in stack.tables]
        )
    else:
        builder = Builder(stack, storage, item.batch_shape, None if is_whole else like)
    for table in stack.tables:
        name, fit = fits[table.name]
        if (saved := fit.arrays.get(slot)) is not None:
            wants, what = functools.partial(builder.wants, table), f"the {slot} of table {name!r}"
            parts = reader.rows(saved, math.prod(item.batch_shape), wants, what)
            source = contents.storage_of(saved)
            builder.write(
                table, source, _finite(table, parts) if storage.bits and not source.bits else parts
            )
            if table.name in moves:
                wants = functools.partial(_has_beyond, table.rows)
                _move_rows(
                    builder,
                    table,
                    source,
                    reader.rows(saved, len(moves[table.name]), wants, what),
                    moves[table.name],
                )
        elif slot == ROW_STEPS and fit.has_rule:
            builder.write(
                table, storage, _counts_of_trained_rows(reader, builder, stack, table, fit, step)
            )
        if counts_steps:  # Rows without a record count from now, and new ones as reset now.
            builder.write(table, storage, _steps(range(0 if saved else fit.rows), step))
            new = step + np.int32(step_of_new_rows(slot, 0))
            has_no_keys = slot == LAST_CHANGE and layout_of(item.value).is_keyed(table.name)
            builder.write(
                table, storage, _steps(range(fit.rows, table.rows), new * (not has_no_keys))
            )
            for member, (_, targets) in enumerate(
                moves.get(table.name, ()) if slot == LAST_CHANGE else ()
            ):
                builder.write_at(
                    table,
                    storage,
                    member,
                    targets,
                    np.full(len(targets), new.flat[member], np.int32),
                )
        if (
            slot == OWN_STEP
        ):  # Rows whose moments start anew, later than step 0, count for themselves.
            first_new = fit.rows if fit.has_rule else 0
            builder.write(table, storage, _steps(range(first_new, table.rows), np.minimum(step, 1)))
    return builder.finish()


def _plan_tables(
    reader: Reader,
    manifest: Record,
    checker: FitChecker,
    item: Item,
    records: Sequence[Record | None],
    mapped: pathlib.Path | None,
) -> Callable[[], Any]:
    tables = item.tables()
    fits = [
        checker.table(item, name, stack, table, record)
        for (name, _, stack, table), record in zip(tables, records, strict=True)
    ]
    counters = checker.counters(item, records, fits) if item.kind == "state" else ()
    if counters is None:  # The saved steps of changes mean nothing to a count that starts again.
        fitting.check_concrete(item.path, item.value.step)
        counters = np.asarray(item.value.step), np.asarray(item.value.invalid_ids)
        for fit in fits:
            fit.arrays.pop(LAST_CHANGE, None)
    by_table = {
        table.name: (name, fit) for (name, _, _, table), fit in zip(tables, fits, strict=True)
    }

    def filled(value: ArrayInput, dtype: type) -> jax.Array:
        return on_every_device(item.mesh, np.full(item.batch_shape, value, dtype))

    def clocks_for(index: int, stack: Stack) -> Clocks:
        own = [
            (t, fit, x or {})
            for (_, i, _, t), fit, x in zip(tables, fits, records, strict=True)
            if i == index
        ]
        paused = [
            np.full(item.batch_shape, x.get("paused", 0) if fit.has_rule else 0, np.int32)
            for _, fit, x in own
        ]
        has_new_rows = any(
            x.get("has_new_rows", False) or not fit.has_rule or fit.rows < table.rows
            for table, fit, x in own
        )
        return Clocks(
            on_every_device(item.mesh, np.stack(paused, axis=-1)) if stack.catches_up else None,
            filled(has_new_rows, np.int32) if stack.counts_own_steps else None,
        )

    read_keys = _plan_keys(reader, checker, item, records)

    def read() -> Any:
        moves = _moves(reader, manifest, item, records)
        step = counters[0] if counters else np.zeros(())
        with open_cache(mapped, manifest) if mapped else contextlib.nullcontext() as cache:
            arrays = [
                {
                    x.name: _restore_array(reader, item, x, by_table, moves, step, cache)
                    for x in item.arrays(index)
                }
                for index in range(len(item.stacks))
            ]
        if not counters:
            invalid = max(np.max((x or {}).get("invalid_writes", 0)) for x in records)
            saved = {
                i: x["updated_at"]
                for (_, i, *_), x in zip(item.tables(), records, strict=True)
                if x and "updated_at" in x
            }
            updated_at = [saved.get(i, UNKNOWN_STEP) for i in range(len(arrays))]
            tables = tables_with(
                item.value, arrays, lambda x: filled(x, np.float32), invalid, updated_at
            )
            keys = read_keys and read_keys()
            return Incomplete(lambda: with_keys(tables, keys())) if keys else tables
        clocks = [clocks_for(index, stack) for index, stack in enumerate(item.stacks)]
        steps, invalid = (on_every_device(item.mesh, x) for x in counters)
        return state_with(item.value, arrays, step=steps, invalid_ids=invalid, clocks=clocks)

    return read


def _plan_dense(
    reader: Reader,
    checker: FitChecker,
    item: Item,
    record: Record | None,
    meshes: Sequence[AnyMesh | None],
) -> Callable[[], Any]:
    if checker.dense(item.path, item.value, record) and record:
        return lambda: dense.restore_leaf(item.path, item.value, record, reader.dense, meshes)
    return lambda: fitting.kept(item.path, item.value)


class Source(NamedTuple):
    """What a directory is read as: a checkpoint, or a delta.

    Attributes:
      check: raises unless the manifest is one of those. It also gets the directory.
      plan_tables: `(reader, manifest, checker, item, records)` compares a set of tables, or a
        state, with its records, and gives a function that reads it.
    """

    check: Callable[[files.Path, Record], None]
    plan_tables: Callable[..., Callable[[], Any]]


def _refuse_delta(folder: files.Path, manifest: Record) -> None:
    if files.DELTA in manifest:
        raise ValueError(f"{folder} holds a delta, not a checkpoint. Pass it to snx.apply_delta.")


def checkpoint_source(mapped: pathlib.Path | None = None) -> Source:
    return Source(_refuse_delta, functools.partial(_plan_tables, mapped=mapped))


def _read(
    folder: files.Path,
    manifest: Record,
    items: Sequence[Item],
    strict: bool,
    mesh: AnyMesh,
    source: Source,
) -> list[Any]:
    """A value for each item. Everything is compared before anything is read."""
    source.check(folder, manifest)
    reader: Reader
    if manifest["version"] == 1:
        # It has no nonce, so only its files can tell it from another with the same shapes.
        manifest = manifest | {
            "nonce": f"{folder} {epath.Path(folder / files.MANIFEST).stat().mtime}"
        }
        reader = version_1.Reader(folder / manifest["data"])
        manifest = version_1.with_batched_tables(manifest, items, reader)
    else:
        reader = contents.Reader(files.Generation(folder / manifest["data"], manifest["nonce"]))
        if manifest["version"] == 2:
            manifest = with_keys_in_their_tables(manifest, reader)
    tables, leaves = matching.match(manifest, items, strict)
    checker, remaining = FitChecker(strict), iter(leaves)
    meshes = [mesh, *(item.mesh for item in items if item.stacks)]
    plans: list[Callable[[], Any]] = []
    for item, records in zip(items, tables, strict=True):
        if item.kind == "vocabulary":
            plans.append(_plan_vocabulary(reader, checker, item, records[0]))
        elif item.stacks:
            plans.append(source.plan_tables(reader, manifest, checker, item, records))
        elif item.dense_leaves():
            plans.append(_plan_dense(reader, checker, item, next(remaining), meshes))
        else:
            plans.append(functools.partial(fitting.kept, item.path, item.value))
    return [plan() for plan in plans]


def _current_save(path: epath.PathLike) -> str:
    """A text that tells the checkpoint at a path from earlier and later ones there."""
    try:
        return files.checksum_of(files.read_manifest(files.directory(path)))
    except (OSError, TypeError, ValueError):  # Each host then raises that error itself.
        return "none"


def restore_on(
    hosts: Hosts, path: epath.PathLike, like: PyTree, strict: bool, source: Source
) -> PyTree:
    """`restore`, on some hosts. All get the same save, also while another job is replacing it."""
    mesh = jax.sharding.get_mesh()

    def read() -> tuple[Inventory, list[Any]]:
        inventory, folder = Inventory(like), files.directory(path)
        manifest = files.read_manifest(folder)
        if files.checksum_of(manifest) != agreed:
            raise ValueError(
                f"The hosts see different checkpoints at {folder}. Give all of them one directory "
                "on a shared file system."
            )
        with locks.reading(folder / manifest["data"]), jax.set_mesh(None):
            return inventory, _read(folder, manifest, inventory.items, strict, mesh, source)

    for _ in range(_MOST_ATTEMPTS):
        agreed = hosts.first(lambda: _current_save(path))
        try:
            inventory, values = hosts.each(read)
            break
        except Exception:
            if hosts.first(lambda: _current_save(path)) == agreed:
                raise
    else:
        raise RuntimeError(
            f"The checkpoint at {path} was replaced during each of {_MOST_ATTEMPTS} restores. Save "
            "less often, or keep a history with Orbax's CheckpointManager."
        )
    with jax.set_mesh(None):
        for value in values:
            if isinstance(value, Incomplete):
                value.check()
        values = [x.complete() if isinstance(x, Incomplete) else x for x in values]
    return inventory.rebuild(values)


def restore(
    path: epath.PathLike,
    like: PyTree,
    *,
    strict: bool = True,
    mapped: str | os.PathLike[str] | None = None,
) -> PyTree:
    """A new tree with the structure of `like` and the saved values. All hosts call it.

    If another job saves to `path` meanwhile, the result is the old checkpoint or the new one.

    Args:
      path: the directory that was saved to.
      like: is left as it is. It may be a part of what was saved, or abstract, as `jax.eval_shape`
        and `nnx.eval_shape` give. Its tables may have any stacking, mesh and backend.
      strict: if false, this is a warm start. It takes what fits, keeps the values of `like` for the
        rest, and logs a line for each thing that is not restored whole.
      mapped: on a CPU, a local directory. Frozen and integer tables are then not loaded, but mapped
        from files that this builds there. Later calls use the files again if they still match the
        checkpoint, and they are safe to delete. Make `like` abstract, so that it takes no memory
        either.

    Returns:
      The new tree.

    Raises:
      FileNotFoundError: if there is no checkpoint.
      ValueError: if it is damaged, or does not fit `like`. A table's width must always fit.
    """
    cache = None if mapped is None else pathlib.Path(mapped).expanduser().resolve()
    return restore_on(Hosts(), path, like, strict, checkpoint_source(cache))
