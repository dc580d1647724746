"""Reads format version 1, whose arrays are in Orbax checkpoints.

Its tables with batch axes are dense leaves, laid out as they were in memory and filed under their
stack's key. `with_batched_tables` gives them the records that they would have today.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import files
from sparse_nnx.checkpoint.contents import PART_BYTES
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.ops.parts import Part
from sparse_nnx.specs.feature import FeatureSpec, list_tables
from sparse_nnx.specs.stacking import auto_stack_tables
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.row_optimizer import slots_of
from sparse_nnx.storage.stack import WEIGHTS, Stack
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.layout import Layout

_ORBAX_FILE = re.compile(
    r"(\d+)/(_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt"
    r"|array_metadatas/process_\d+|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32}))"
)


def own_files(manifest: Record, names: Iterable[str]) -> list[str]:
    """Of the files in a generation, those that Orbax wrote for the manifest's pieces."""
    arrays = [x for table in manifest["tables"] for x in table["arrays"].values()]
    pieces = {str(record.get("piece")) for record in (*arrays, *manifest["dense"])}
    return [x for x in names if (found := _ORBAX_FILE.fullmatch(x)) and found[1] in pieces]


class Reader:
    """Reads the arrays of a version 1 checkpoint. Each saved shard is one chunk, read whole."""

    def __init__(self, data: files.Path) -> None:
        self._data = data

    def _read(self, saved: Record, what: str, use: Callable[[Any], Any]) -> Any:
        import tensorstore

        piece = f"{self._data / str(saved['piece'])}/"
        if piece.startswith(("s3://", "az://")):
            raise ValueError(f"{self._data} has format 1. Download it, and restore the copy.")
        base = piece if piece.startswith("gs://") else {"driver": "file", "path": piece}
        store = {"driver": "ocdbt", "base": base, "path": saved["key"]}
        try:
            return use(tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result())
        except (ValueError, IndexError) as error:
            cause = f"files in {piece} are missing, truncated or corrupt ({str(error)[:200]})"
            raise files.damaged(what, cause) from error

    def _slice(self, saved: Record, index: Sequence[int | slice], what: str) -> np.ndarray:
        return self._read(saved, what, lambda x: x[tuple(index)].read().result())

    def dense(self, record: Record, index: Sequence[slice], what: str) -> np.ndarray:
        if "piece" not in record:
            return np.zeros(record["shape"], record["dtype"])[tuple(index)]
        return self._slice(record, index, what)

    def rows(
        self, saved: Record, members: int, wants: Callable[[range], bool], what: str
    ) -> Iterator[Part]:
        for part in self._batched(saved, what) if "stack" in saved else self._ranges(saved, what):
            size = 1 << max(0, (PART_BYTES // part.rows[:1].nbytes).bit_length() - 1)
            for i in range(0, len(part.ids), size):
                yield Part(part.member, part.ids[i : i + size], part.rows[i : i + size])

    def _ranges(self, saved: Record, what: str) -> Iterator[Part]:
        """The ranges of rows to read. All are needed, since the checksum covers every word."""
        size = self._read(saved, what, lambda x: x.chunk_layout.read_chunk.shape[0])
        total, count = 0, saved["shape"][0]
        for ids in (range(start, min(start + size, count)) for start in range(0, count, size)):
            rows = self._slice(saved, [slice(ids.start, ids.stop)], what)
            total += int(rows.view(np.uint32).sum(dtype=np.uint32))
            yield Part(0, ids, rows)
        if total % 2**32 != saved["checksum"]:
            raise files.damaged(what, f"its data in {self._data} is corrupt (wrong checksum)")

    def _batched(self, saved: Record, what: str) -> Iterator[Part]:
        stack, table, storage, batch = saved["stack"]
        lines = storage.shape(stack.shard_rows)[0]
        for number in range(stack.shards):
            index = [*[slice(None)] * len(batch), slice(number * lines, (number + 1) * lines)]
            shard, ids = self._slice(saved, index, what), stack.placement(table).ids_in(number)
            for member, place in enumerate(np.ndindex(*batch) if ids else ()):
                packed = storage.by_row(shard[place])[table.offset :][: len(ids)]
                yield Part(member, ids, storage.compact(packed, table.width))


def _stacked_by_combiner(features: PyTree, shards: int) -> PyTree:
    """Version 1 never put tables with different combiners in one stack."""
    tables = list_tables(features).values()
    mixed = {
        t.setting_in_stack.stack_name for t in tables if t.combiner != t.stacked_table_spec.combiner
    }

    def unstacked(feature: FeatureSpec) -> FeatureSpec:
        if feature.table_spec.setting_in_stack.stack_name not in mixed:
            return feature
        return dataclasses.replace(feature, table_spec=dataclasses.replace(feature.table_spec))

    features = jax.tree.map(unstacked, features)
    return auto_stack_tables(features, shards, activation_mem_bytes_limit=sys.maxsize)


def _stacks_as_saved(item: Item, keys: set[str]) -> Sequence[Stack]:
    """The item's stacks as version 1 laid them out, for the shard count that `keys` show."""
    found = (re.search(r"@(\d+)x\d+x\d+-\w{8}$", key) for key in keys)
    shards = next((int(match[1]) for match in found if match), 1)
    features = _stacked_by_combiner(layout_of(item.value).features, shards)
    layout = Layout(features, AbstractMesh((shards,), ("x",)), None, "xla")
    return [dataclasses.replace(stack, dtype=FLOAT32, tight=False) for stack in layout.stacks]


def _records_at(
    item: Item, path: Path, dense: dict[Path, Record], reader: Reader
) -> Iterator[Record]:
    below = {key[len(path) :]: record for key, record in dense.items() if key[: len(path)] == path}
    facts = {}
    if item.kind == "state":
        counters = {name: below[name,] for name in ("step", "invalid_ids")}
        facts = {name: reader.dense(x, (), "a step").tolist() for name, x in counters.items()}
    for stack in _stacks_as_saved(item, {key[0] for key in below}):
        storages = {WEIGHTS: stack.storage}
        if item.kind == "state":
            storages = {name: stack.slot_storages[name] for name in slots_of(stack.optimizer)}
        saved = {(*key, WEIGHTS)[1]: x for key, x in below.items() if key[0] == stack.key}
        if set(saved) != set(storages):
            continue
        for table in stack.tables:
            arrays, batch = {}, np.shape(facts.get("step", 0))
            for name, storage in storages.items():
                batch = tuple(saved[name]["shape"][: -storage.rank])
                shape = storage.decoded_shape(table.rows, table.width)
                arrays[name] = saved[name] | {
                    "shape": shape,
                    "stack": (stack, table, storage, batch),
                }
            record = {"kind": item.kind, "name": item.alias or table.name, "path": path}
            yield record | facts | {"batch": batch, "arrays": arrays}


def with_batched_tables(manifest: Record, items: Sequence[Item], reader: Reader) -> Record:
    """The manifest, with a table record wherever its dense leaves are an item's."""
    dense = {tuple(record["path"]): record for record in manifest["dense"]}
    found = {}
    for item in (item for item in items if item.kind in ("table", "state") and item.batch_shape):
        paths = {
            path[:-1]
            for path in dense
            if path[:-1][len(path) - 1 - len(item.path) :] == item.path
            if (path[-1] == "invalid_ids" if item.kind == "state" else "@" in path[-1])
        }
        for record in (x for path in sorted(paths) for x in _records_at(item, path, dense, reader)):
            found[record["path"], record["name"]] = record
    return manifest | {"tables": [*manifest["tables"], *found.values()]}
