"""The current format: which part holds which rows of a table, and which box of a dense leaf."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from sparse_nnx.checkpoint import files
from sparse_nnx.checkpoint.files import Generation, Record
from sparse_nnx.checkpoint.inventory import Item, Path, is_key
from sparse_nnx.ops.parts import Part, as_laid_out, own_shards, read_part, rows_a_part
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import StoredArray, Table
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.settling import erased_slots
from sparse_nnx.vocabulary.key_map import BUCKETS, KeyMap
from sparse_nnx.vocabulary.space import Counters

PART_BYTES = 16 * 2**20

Fetch: TypeAlias = Callable[[], np.ndarray]
"""Copies a part to the host."""


def storage_of(saved: Record) -> Storage:
    """The type and width of a saved array of rows."""
    if len(saved["shape"]) == 1:
        return Storage(1, 1, jnp.dtype(saved["dtype"]), per_row=True)
    return Storage.of_width(saved["shape"][1], jnp.dtype(saved["dtype"]), tight=True)


def _parts(saved: Record, members: int, first: int) -> Iterator[tuple[str, int, range]]:
    """The name, member and ids of each part of the shard whose first id is `first`."""
    ids, size = range(first, saved["shape"][0], saved["shards"]), saved["part_rows"]
    for member, start in itertools.product(range(members), range(0, len(ids), size)):
        yield f"{saved['number']}-{member}-{ids[start]}", member, ids[start : start + size]


def part_sizes(manifest: Record) -> Iterator[tuple[str, int]]:
    """The name and the bytes of every part that a manifest's records describe, on all hosts."""
    for record in manifest["tables"]:
        buckets = [record["keys"][BUCKETS]] if "keys" in record else []
        for saved in (*record["arrays"].values(), *buckets):
            storage = storage_of(saved)
            row = math.prod(storage.compact_shape(1, storage.width)) * storage.dtype.itemsize
            for first in range(saved["shards"]):
                parts = _parts(saved, math.prod(record["batch"]), first)
                yield from ((name, len(ids) * row) for name, _, ids in parts)
    for data in (record["data"] for record in manifest["dense"] if "data" in record):
        for i, box in enumerate(data["boxes"]):
            values = math.prod(stop - start for start, stop in box)
            yield f"{data['number']}-{i}", values * jnp.dtype(data["dtype"]).itemsize


def _box(index: Sequence[slice], shape: Sequence[int]) -> list[list[int]]:
    return [list(each.indices(size)[:2]) for each, size in zip(index, shape, strict=True)]


class Contents:
    """What is to be saved: the manifest's records, and the parts that this host writes.

    Args:
      is_first_host: whether this host writes the arrays of which each host has its own.
    """

    def __init__(self, items: Sequence[Item], is_first_host: bool) -> None:
        self._is_first_host = is_first_host
        self.parts: dict[str, Fetch] = {}
        self._numbers = itertools.count()
        self._sets = [data_of(item.value) for item in items if item.kind == "table"]
        self.records: Record = {
            "saved_at": time.time_ns() // 1000,
            "tables": [record for item in items for record in self._tables(item)],
            "dense": [self._dense(*leaf) for item in items for leaf in item.dense_leaves()],
        }

    def _tables(self, item: Item) -> Iterator[Record]:
        for name, index, _, table in item.tables():
            record = {"kind": item.kind, "name": name, "path": item.path, "rows": table.rows}
            erased, blanks = np.zeros(0, int), dict[str, float]()
            if item.kind == "state":
                erased, blanks = erased_slots(data_of(item.value), self._sets, table.name)
            record["batch"] = item.batch_shape
            record["arrays"] = {
                x.name: self._rows(x, table, erased, blanks.get(x.name))
                for x in item.arrays(index)
                if x.stack.uses(table, x.name)
            }
            vocabulary = item.vocabulary(table)
            if vocabulary:
                record["keys"] = self._keys(*vocabulary)
            yield record | item.facts(index, table)

    def add_rows(
        self, shape: tuple[int, ...], kind: str, read: Callable[[slice], np.ndarray] | None
    ) -> Record:
        """Adds an array whose rows `read` gives, unless another host has them. Gives its record."""
        size = rows_a_part(math.prod(shape[1:]))
        saved = {
            "shape": shape,
            "dtype": kind,
            "number": next(self._numbers),
            "shards": 1,
            "part_rows": size,
        }
        for name, _, ids in _parts(saved, 1, 0):
            if read is not None:
                self.parts[name] = functools.partial(read, slice(ids.start, ids.stop))
        return saved

    def _keys(self, keys: KeyMap, index: int) -> Record:
        """A vocabulary. All else that it holds follows from its buckets."""
        counters = Counters.of(cast(jax.Array, np.asarray(keys.arrays.counters)))._asdict()
        return {
            "capacity": keys.space.entries[index].capacity,
            "eviction": keys.space.entries[index].eviction,
            "counters": {name: x[..., index].tolist() for name, x in counters.items()},
            BUCKETS: self._rows(keys.stored_buckets, keys.space.buckets.tables[index]),
        }

    def _rows(
        self, array: StoredArray, table: Table, erased: Any = (), blank: float | None = None
    ) -> Record:
        """Adds a table's rows in one array. Given a `blank`, that stands for the `erased` ids."""
        stack, _, storage, value = array
        members = math.prod(storage.batch_shape(value))
        rows_that_fit = PART_BYTES // (storage.stride * storage.dtype.itemsize)

        def read(shard: jax.Array, member: int, ids: range) -> np.ndarray:
            rows = read_part(
                storage, shard, member, stack.placement(table).rows_of(ids), table.width
            )
            if blank is not None and len(erased):
                rows = np.array(rows)
                rows[np.isin(np.arange(ids.start, ids.stop, ids.step), erased)] = blank
            return rows

        saved = {
            "shape": storage.decoded_shape(table.rows, table.width),
            "dtype": storage.kind,
            "number": next(self._numbers),
            "shards": stack.shards,
            "part_rows": 1 << max(0, rows_that_fit.bit_length() - 1),
        }
        for shard in own_shards(as_laid_out(array), self._is_first_host):
            held = stack.placement(table).ids_in(stack.shard_of(shard.index, storage))
            for name, member, ids in _parts(saved, members, held.start):
                self.parts[name] = functools.partial(read, shard.data, member, ids)
        return saved

    def _dense(self, path: Path, leaf: Any) -> Record:
        if isinstance(leaf, bool | int | float | str) and not isinstance(leaf, np.generic):
            return {"path": path, "value": leaf}
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if (
            not is_array
            or np.ma.isMaskedArray(leaf)
            or leaf.dtype == object
            or getattr(leaf.dtype, "names", None)
        ):
            raise TypeError(
                f"A checkpoint can't hold the {type(leaf).__name__} at {'/'.join(path)!r}. Make it "
                "a plain array of numbers, a number or a string."
            )
        x: Any = leaf
        x = jax.random.key_data(x) if is_key(x) else x
        if isinstance(x, jax.Array) and (jax.process_count() == 1 or not x.is_fully_addressable):
            indices = x.sharding.devices_indices_map(x.shape).values()
            own = [(shard.index, shard.data) for shard in own_shards(x, self._is_first_host)]
        else:  # Each host has its own, and the first host's is saved.
            indices = [(slice(None),) * x.ndim]  # type: ignore[assignment]
            own = [(index, x) for index in indices if self._is_first_host]
        every = sorted(_box(index, x.shape) for index in indices)
        boxes, number = [box for box, _ in itertools.groupby(every)], next(self._numbers)
        for index, data in own:
            name = f"{number}-{boxes.index(_box(index, x.shape))}"
            self.parts[name] = functools.partial(np.array, data)
        data = {"shape": x.shape, "dtype": str(x.dtype), "number": number, "boxes": boxes}
        return {"path": path, "shape": leaf.shape, "dtype": str(leaf.dtype), "data": data}


class Reader:
    """Reads the arrays that records describe. `what` names one in errors."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def rows(
        self, saved: Record, members: int, wants: Callable[[range], bool], what: str
    ) -> Iterator[Part]:
        """The parts of a table's array, but for those whose ids are not wanted."""
        storage = storage_of(saved)

        def read(name: str, member: int, ids: range) -> Part:
            shape = storage.compact_shape(len(ids), storage.width)
            return Part(member, ids, self._generation.read(name, shape, storage.dtype, what))

        parts = (x for first in range(saved["shards"]) for x in _parts(saved, members, first))
        return files.in_threads(functools.partial(read, *x) for x in parts if wants(x[2]))

    def dense(self, record: Record, index: Sequence[slice], what: str) -> np.ndarray:
        """A box of a dense leaf. `index` has a slice for each of its first axes."""
        data, dtype = record["data"], jnp.dtype(record["data"]["dtype"])
        index = [*index, *[slice(None)] * (len(data["shape"]) - len(index))]
        wanted = np.array(_box(index, data["shape"]), int).reshape(-1, 2)
        result = np.empty(wanted[:, 1] - wanted[:, 0], dtype)
        for i, box in enumerate(np.array(x, int).reshape(-1, 2) for x in data["boxes"]):
            low, high = np.maximum(box[:, 0], wanted[:, 0]), np.minimum(box[:, 1], wanted[:, 1])
            if (low < high).all():
                shape = tuple(box[:, 1] - box[:, 0])
                part = self._generation.read(f"{data['number']}-{i}", shape, dtype, what)
                into, out_of = (
                    tuple(map(slice, low - x[:, 0], high - x[:, 0])) for x in (wanted, box)
                )
                result[into] = part[out_of]
        return result
