"""Applies a delta to a copy of a model, after checking that the copy follows the same run."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from sparse_nnx._arrays import in_few_sizes
from sparse_nnx._types import ArrayInput, PyTree
from sparse_nnx.checkpoint import files, restoring
from sparse_nnx.checkpoint.contents import Reader
from sparse_nnx.checkpoint.deltas import COMPARED_ROWS, VERSION
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.fitting import FitChecker
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Item
from sparse_nnx.checkpoint.matching import WARM_START
from sparse_nnx.checkpoint.restoring import Incomplete, Source
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.ops.checks import check_finite
from sparse_nnx.ops.parts import rows_a_part
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary.vocabulary import key_map_of

_RESTORE = "restore the server from a new checkpoint"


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
    parts = [x.at(np.flatnonzero(x.steps == latest)[:COMPARED_ROWS]) for x in changes]
    ids = np.resize(np.concatenate([x.ids for x in parts]), COMPARED_ROWS)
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
