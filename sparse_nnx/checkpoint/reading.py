"""Restoring."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from sparse_nnx._types import PyTree, Stored
from sparse_nnx.checkpoint import matching, storage
from sparse_nnx.checkpoint.inventory import Inventory, Item
from sparse_nnx.checkpoint.matching import Record
from sparse_nnx.checkpoint.placement import dense_shardings
from sparse_nnx.ops import row_order
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.access import Holder, with_arrays
from sparse_nnx.tables.layout import layout_of
from sparse_nnx.tables.state import counter


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _place(stack: Stack, table: Table, form: Storage, stored: Stored, ranges: jax.Array) -> Stored:
    rows = row_order.from_ranges(stack, table, ranges)
    return write_rows(stack, stored, rows, table=table, storage=form, add=False)[0]


def _read(data: epath.Path, what: str, piece: int, wanted: dict[str, Any]) -> dict[str, Any]:
    try:
        arrays = storage.read_piece(data / str(piece), wanted)
        if not all(hasattr(arrays.get(key), "shape") for key in wanted):
            raise KeyError("an array is absent")
    except Exception as error:  # Orbax and TensorStore raise many kinds, the base class included.
        raise ValueError(
            f"Can't read {what}: files in {data / str(piece)} are missing, truncated or corrupt "
            f"({type(error).__name__}: {str(error)[:200]})."
        ) from error
    return arrays


def _read_ranges(
    data: epath.Path, record: Record, slot: str, stack: Stack, table: Table
) -> jax.Array:
    saved, what = record["arrays"][slot], f"the {slot} of table {record['name']!r}"
    shape = (row_order.ranges_length(stack, table), *saved["shape"][1:])
    like = jax.ShapeDtypeStruct(shape, saved["dtype"], sharding=stack.sharding)
    wanted = {saved["key"]: None if stack.sharding is None else like}
    ranges = _read(data, what, saved["piece"], wanted)[saved["key"]]
    if stack.sharding is None:
        ranges = jnp.asarray(ranges[: table.rows])
    if int(storage.checksum(ranges)) != saved["checksum"]:
        raise ValueError(f"Can't restore {what}: its data in {data} is corrupt (wrong checksum).")
    return ranges


def _restore_tables(data: epath.Path, item: Item, records: list[Record]) -> Holder:
    layout = layout_of(item.value)
    arrays = [
        {x.name: constant_array(stack, x.storage, 0) for x in item.arrays(i)}
        for i, stack in enumerate(layout.stacks)
    ]
    for (_, i, stack, table), record in zip(item.tables(), records, strict=True):
        for x in item.arrays(i):
            ranges = _read_ranges(data, record, x.name, stack, table)
            arrays[i][x.name] = _place(stack, table, x.storage, arrays[i][x.name], ranges)
            del ranges
    if item.kind == "table":
        return with_arrays(item.value, arrays)
    invalid = sum({tuple(record["path"]): record["invalid_ids"] for record in records}.values())
    counters = counter(layout, records[0]["step"]), counter(layout, min(invalid, 2**31 - 1))
    return with_arrays(item.value, arrays, counters)


def _is_key(like: Any) -> bool:
    return hasattr(like, "dtype") and jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)


def _restore_dense(data: epath.Path, items: list[Item], records: list[Record]) -> Iterator[Any]:
    leaves = [leaf for item in items for _, leaf in item.dense_leaves()]
    targets = list(zip(leaves, dense_shardings(items), records, strict=True))
    wanted: dict[int, dict[str, Any]] = {}
    for like, sharding, record in targets:
        if "piece" in record:
            sharding = None if _is_key(like) else sharding
            target = sharding and jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
            wanted.setdefault(record["piece"], {})[record["key"]] = target
    pieces = {piece: _read(data, "the dense state", piece, keys) for piece, keys in wanted.items()}
    for like, sharding, record in targets:
        if "value" in record:
            value = record["value"]
        elif "piece" in record:
            value = pieces[record["piece"]][record["key"]]
        else:
            value = np.zeros(like.shape, like.dtype)
        if _is_key(like):
            value = jax.random.wrap_key_data(value, dtype=like.dtype)
            yield value if sharding is None else jax.device_put(value, sharding)
        elif isinstance(like, jax.Array | jax.ShapeDtypeStruct):
            yield value if isinstance(value, jax.Array) else jnp.asarray(value, like.dtype)
        else:
            yield value


def restore(path: epath.PathLike, like: PyTree) -> PyTree:
    """A new tree with the structure of `like` and the values saved in directory `path`.

    `like` is left as it is. It may be abstract, as `jax.eval_shape` and `nnx.eval_shape` give, and
    may be a part of what was saved. Its tables may have any stacking, mesh and backend.
    """
    folder, inventory = storage.directory(path), Inventory(like)
    manifest, items = storage.read_manifest(folder), inventory.items
    data = folder / manifest["data"]
    matches, dense_records = matching.match(manifest, items)
    dense = _restore_dense(data, items, dense_records)
    return inventory.rebuild(
        [
            _restore_tables(data, item, records)
            if item.is_sparse
            else jax.tree.map(lambda x: x if callable(x) else next(dense), item.value)
            for item, records in zip(items, matches, strict=True)
        ]
    )
