"""Saving."""

import functools
import json
import os
from typing import Any

import jax
import numpy as np
from etils import epath

from sparse_nnx._types import PyTree, Stored
from sparse_nnx.checkpoint import storage
from sparse_nnx.checkpoint.inventory import Inventory, Item, Path
from sparse_nnx.checkpoint.matching import Record
from sparse_nnx.ops import row_order
from sparse_nnx.ops.rows import read_rows
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack, Table

_PIECE_BYTES = 256 * 2**20


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _in_ranges(stack: Stack, table: Table, form: Storage, stored: Stored) -> jax.Array:
    return row_order.to_ranges(stack, table, read_rows(stack, stored, table=table, storage=form)[0])


class _Pieces:
    """Writes arrays as they come, small ones together, so that only one large copy is alive."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._number, self._bytes = folder, 0, 0
        self._arrays: dict[str, jax.Array | np.ndarray] = {}

    def add(self, array: jax.Array | np.ndarray) -> Record:
        """Returns where the array will be."""
        place = {"piece": self._number, "key": f"array_{len(self._arrays)}"}
        self._arrays[str(place["key"])] = array
        self._bytes += array.nbytes
        if self._bytes >= _PIECE_BYTES:
            self.flush()
        return place

    def flush(self) -> None:
        if self._arrays:
            storage.write_piece(self._folder / str(self._number), self._arrays)
            self._number, self._bytes, self._arrays = self._number + 1, 0, {}


def _table_records(item: Item, pieces: _Pieces) -> list[Record]:
    records = []
    for name, index, stack, table in item.tables():
        arrays = {}
        for _, slot, form, stored in item.arrays(index):
            ranges = _in_ranges(stack, table, form, stored)
            shape = [table.rows, *ranges.shape[1:]]
            facts = {
                "shape": shape,
                "dtype": ranges.dtype.name,
                "checksum": int(storage.checksum(ranges)),
            }
            arrays[slot] = facts | pieces.add(ranges)
            del ranges
        record: Record = {
            "kind": item.kind,
            "name": name,
            "path": item.path,
            "arrays": arrays,
        }
        if item.kind == "state":
            record["optimizer"] = stack.optimizer.short_name() if stack.optimizer else None
            record |= {"step": int(item.value.step), "invalid_ids": int(item.value.invalid_ids)}
        records.append(record)
    return records


def _dense_record(path: Path, leaf: Any, pieces: _Pieces) -> Record:
    if isinstance(leaf, bool | int | float | str) and not isinstance(leaf, np.generic):
        return {"path": path, "value": leaf}
    record = {"path": path, "shape": leaf.shape, "dtype": str(leaf.dtype)}
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if not isinstance(leaf, jax.Array) or (jax.process_count() > 1 and leaf.is_fully_addressable):
        leaf = np.asarray(leaf)  # Each host has its own, and the first host's is saved.
    return record | pieces.add(leaf) if leaf.size else record


def _next_generation(folder: epath.Path) -> tuple[str, list[epath.Path]]:
    """The name for this save's data, and the earlier data that it will replace."""
    entries = list(folder.iterdir()) if folder.exists() else []
    old = [entry for entry in entries if storage.GENERATION.fullmatch(entry.name)]
    if (folder / storage.MANIFEST).exists():
        storage.read_manifest(folder)
    elif entries and not (folder / storage.DRAFT).exists():
        raise FileExistsError(
            f"{folder} holds files but no checkpoint. Save to a new or empty directory."
        )
    last = max((int(entry.name.removeprefix("data-")) for entry in old), default=0)
    return f"data-{last + 1}", old


def _commit(folder: epath.Path, manifest: Record) -> None:
    draft = folder / storage.DRAFT
    with draft.open("w") as file:
        json.dump(manifest, file, indent=1)
        if "://" not in str(folder):
            file.flush()
            os.fsync(file.fileno())
    draft.replace(folder / storage.MANIFEST)


def save(path: epath.PathLike, tree: PyTree) -> None:
    """Saves any pytree of tables, optimizer states, NNX objects and arrays in directory `path`.

    A checkpoint that is already there is replaced atomically: until this returns, or if it dies,
    the old one restores whole. With several hosts, all call it, on a directory that all can see.
    """
    folder, items = storage.directory(path), Inventory(tree).items
    for item in items:
        for leaf in jax.tree.leaves(item.value):
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise TypeError(f"{'/'.join(item.path)!r} has no value to save: it is abstract.")
    generation, old = _next_generation(folder)
    storage.barrier("listed")
    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / storage.DRAFT).write_text("")  # Marks the directory as ours, should this die.
        (folder / generation).mkdir()
    storage.barrier("created")
    pieces = _Pieces(folder / generation)
    tables = [record for item in items for record in _table_records(item, pieces)]
    dense = [
        _dense_record(leaf_path, leaf, pieces)
        for item in items
        for leaf_path, leaf in item.dense_leaves()
    ]
    pieces.flush()
    if jax.process_index() == 0:
        header = {"format": storage.FORMAT, "version": storage.VERSION, "data": generation}
        _commit(folder, header | {"tables": tables, "dense": dense})
        for entry in old:
            entry.rmtree()
    storage.barrier("saved")
