"""Finds the record for each thing to restore, or says why there is none."""

from collections.abc import Sequence
from typing import Any

from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.access import StoredArray

Record = dict[str, Any]


def _show(path: Sequence[str]) -> str:
    return repr("/".join(path))


class _Tables:
    """The records of tables and of optimizer states."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._by_place: dict[tuple[str, Path], list[Record]] = {}
        for record in records:
            self._by_place.setdefault((record["kind"], tuple(record["path"])), []).append(record)

    def in_place(self, root: Path, item: Item, name: str) -> Record | None:
        """The table's record, if it was saved just where it is now, below `root`."""
        here = self._by_place.get((item.kind, root + item.path), [])
        if item.alias is not None and len(here) == 1:
            return here[0]
        return next((record for record in here if record["name"] == name), None)

    def by_name(self, item: Item, name: str) -> Record:
        what = f"table {name!r}"
        what = what if item.kind == "table" else f"the optimizer state of {what}"
        same_kind = [record for record in self._records if record["kind"] == item.kind]
        named = [record for record in same_kind if record["name"] == name]
        if not named:
            held = sorted({record["name"] for record in same_kind})
            raise ValueError(f"The checkpoint does not hold {what}. It has those of: {held}.")
        if len(named) > 1 or item.alias == "":  # All bare, unnamed modules have one name.
            places = ", ".join(_show(record["path"]) for record in named)
            raise ValueError(
                f"The checkpoint holds {what} at {places}, and not at {_show(item.path)}. Give "
                "`like` the structure that was saved."
            )
        return named[0]


def _check_table(record: Record, stack: Stack, table: Table, stored: list[StoredArray]) -> None:
    """Raises unless the record has just these arrays, in their logical shapes."""
    name, saved = record["name"], record["arrays"]
    arrays = {array.name: array.storage for array in stored}
    optimizer = stack.optimizer.short_name() if stack.optimizer else None
    if set(saved) != set(arrays) or record.get("optimizer", optimizer) != optimizer:
        raise ValueError(
            f"Table {name!r} was saved with optimizer {record['optimizer']} and slots "
            f"{list(saved)}, but now has {optimizer} and {list(arrays)}. Restore the weights "
            "alone, and make a new optimizer state."
        )
    for slot, storage in arrays.items():
        shape = list(storage.decoded_shape(table.rows, table.width))
        if (saved[slot]["shape"], saved[slot]["dtype"]) != (shape, storage.dtype.name):
            raise ValueError(
                f"Table {name!r}: the checkpoint has {slot} of shape {tuple(saved[slot]['shape'])} "
                f"in {saved[slot]['dtype']}, but the spec asks for {tuple(shape)} in "
                f"{storage.dtype.name}. Restore into the sizes that were saved."
            )


def _check_dense(record: Record, path: Path, leaf: Any) -> None:
    have, want = tuple(record.get("shape", ())), getattr(leaf, "shape", ())
    dtypes = record.get("dtype"), str(leaf.dtype) if hasattr(leaf, "dtype") else None
    if have != want or (all(dtypes) and dtypes[0] != dtypes[1]):
        raise ValueError(
            f"{_show(path)} was saved as {dtypes[0]}{list(have)}, but `like` has "
            f"{dtypes[1]}{list(want)}."
        )


def _check_tables(items: Sequence[Item], matches: Sequence[Sequence[Record]]) -> None:
    users: dict[int, Path] = {}
    for item, records in zip(items, matches, strict=True):
        for (name, index, stack, table), record in zip(item.tables(), records, strict=True):
            _check_table(record, stack, table, item.arrays(index))
            if users.setdefault(id(record), item.path) != item.path:
                raise ValueError(f"`like` has table {name!r} twice, but the checkpoint only once.")
        if len({record.get("step") for record in records}) > 1:
            steps = {record["name"]: record["step"] for record in records}
            raise ValueError(
                f"These tables were saved at different steps, {steps}, so they can't share a state."
            )


def match(manifest: Record, items: Sequence[Item]) -> tuple[list[list[Record]], list[Record]]:
    """The record of each item's tables, and that of each dense leaf.

    The items are taken for one subtree of what was saved: that which has all their dense leaves,
    and the most of their tables in place. Tables that have moved are found by name.
    """
    tables = _Tables(manifest["tables"])
    dense = {tuple(record["path"]): record for record in manifest["dense"]}
    leaves = [leaf for item in items for leaf in item.dense_leaves()]
    paths = [*dense, *(tuple(record["path"]) for record in manifest["tables"])]
    roots = {path[:n] for path in paths for n in range(len(path) + 1)} | {()}
    placed = {
        root: sum(bool(tables.in_place(root, x, name)) for x in items for name, *_ in x.tables())
        for root in roots
        if all(root + path in dense for path, _ in leaves)
    }
    if not placed:
        missing = next(path for path, _ in leaves if path not in dense)
        raise ValueError(
            f"The checkpoint holds nothing at {_show(missing)}. Give `like` the structure that was "
            "saved, or a part of it."
        )

    def below(root: Path) -> tuple[list[list[Record]], list[Record]]:
        def find(item: Item, name: str) -> Record:
            return tables.in_place(root, item, name) or tables.by_name(item, name)

        found = [[find(item, name) for name, *_ in item.tables()] for item in items]
        return found, [dense[root + path] for path, _ in leaves]

    most = max(placed.values())
    best = sorted(root for root in placed if placed[root] == most)
    found = below(best[0])
    if best[0] and any(below(root) != found for root in best[1:]):
        raise ValueError(
            f"`like` fits the checkpoint at {', '.join(map(_show, best))}. Give it the structure "
            "that was saved, with the key that you mean."
        )
    _check_tables(items, found[0])
    for record, leaf in zip(found[1], leaves, strict=True):
        _check_dense(record, *leaf)
    return found
