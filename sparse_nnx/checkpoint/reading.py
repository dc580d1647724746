"""Restoring."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from sparse_nnx.checkpoint import matching, storage
from sparse_nnx.checkpoint.inventory import WEIGHTS, Inventory, Item
from sparse_nnx.checkpoint.matching import Record
from sparse_nnx.checkpoint.placement import dense_shardings
from sparse_nnx.ops import logical
from sparse_nnx.optim.base import SlotSpec
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables import initialize
from sparse_nnx.tables.state import OptimizerState, counter
from sparse_nnx.tables.tables import EmbeddingTables


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _place(stack: Stack, table: Table, array: jax.Array, blocks: jax.Array) -> jax.Array:
    return logical.write_array(stack, table, array, logical.from_blocks(stack, table, blocks))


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


def _read_blocks(data: epath.Path, record: Record, slot: str, stack: Stack, table: Table) -> Any:
    saved, what = record["arrays"][slot], f"the {slot} of table {record['name']!r}"
    shape = (logical.block_rows(stack, table), *saved["shape"][1:])
    like = jax.ShapeDtypeStruct(shape, saved["dtype"], sharding=stack.sharding)
    wanted = {saved["key"]: None if stack.sharding is None else like}
    blocks = _read(data, what, saved["piece"], wanted)[saved["key"]]
    if stack.sharding is None:
        blocks = jnp.asarray(blocks[: table.rows])
    if int(storage.checksum(blocks)) != saved["checksum"]:
        raise ValueError(f"Can't restore {what}: its data in {data} is corrupt (wrong checksum).")
    return blocks


def _restore_tables(data: epath.Path, item: Item, records: list[Record]) -> Any:
    layout = item.value._layout
    arrays = [
        {
            slot: initialize.constant_array(stack, SlotSpec(0, like.ndim == 1, like.dtype))
            for slot, like in item.arrays(i).items()
        }
        for i, stack in enumerate(layout.stacks)
    ]
    for (_, i, stack, table), record in zip(item.tables(), records, strict=True):
        for slot, array in arrays[i].items():
            arrays[i][slot] = _place(
                stack, table, array, _read_blocks(data, record, slot, stack, table)
            )
    if item.kind == "table":
        return EmbeddingTables(layout, tuple(each[WEIGHTS] for each in arrays))
    invalid = sum({tuple(record["path"]): record["invalid_ids"] for record in records}.values())
    counters = counter(layout, records[0]["step"]), counter(layout, min(invalid, 2**31 - 1))
    return OptimizerState(layout, item.value._processor, arrays, *counters)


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


def restore(path: Any, like: Any) -> Any:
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
