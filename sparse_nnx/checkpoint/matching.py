"""Finds the record for each thing to restore, or says why there is none."""

from collections.abc import Sequence
from typing import Any

from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.specs.layout import Stack, Table

Record = dict[str, Any]


def _show(path: Sequence[str]) -> str:
    return repr("/".join(path))


def find_table(records: Sequence[Record], item: Item, name: str) -> Record:
    """By name; and where several tables have that name, by place in the tree."""
    what = f"table {name!r}" if item.kind == "table" else f"the optimizer state of table {name!r}"
    same_kind = [record for record in records if record["kind"] == item.kind]
    named = [record for record in same_kind if record["name"] == name]
    if not named:
        held = sorted({record["name"] for record in same_kind})
        raise ValueError(f"The checkpoint does not hold {what}. It has those of: {held}.")
    placed = named if len(named) == 1 else [r for r in named if tuple(r["path"]) == item.path]
    if len(placed) != 1:
        places = ", ".join(_show(record["path"]) for record in named)
        raise ValueError(
            f"The checkpoint holds {what} at {places}, and not at {_show(item.path)}. Give `like` "
            "the structure that was saved."
        )
    return placed[0]


def check_table(record: Record, stack: Stack, table: Table, arrays: dict[str, Any]) -> None:
    """Raises unless the record has just these arrays, in their logical shapes."""
    name, saved = record["name"], record["arrays"]
    optimizer = stack.optimizer.short_name() if stack.optimizer else None
    if set(saved) != set(arrays) or record.get("optimizer", optimizer) != optimizer:
        raise ValueError(
            f"Table {name!r} was saved with optimizer {record['optimizer']} and slots "
            f"{list(saved)}, but now has {optimizer} and {list(arrays)}. Restore the weights "
            "alone, and make a new optimizer state."
        )
    for slot, array in arrays.items():
        shape = [table.rows] if array.ndim == 1 else [table.rows, table.width]
        if (saved[slot]["shape"], saved[slot]["dtype"]) != (shape, array.dtype.name):
            raise ValueError(
                f"Table {name!r}: the checkpoint has {slot} of shape {tuple(saved[slot]['shape'])} "
                f"in {saved[slot]['dtype']}, but the spec asks for {tuple(shape)} in "
                f"{array.dtype.name}. Restore into the sizes that were saved."
            )


def find_dense(
    records: Sequence[Record], leaves: Sequence[tuple[Path, Any]], hints: set[Path]
) -> list[Record]:
    """By path, within the one subtree of what was saved that has them all.

    `hints` are the subtrees in which the tables were found.
    """
    by_path = {tuple(record["path"]): record for record in records}
    paths = [path for path, _ in leaves]
    roots = {path[:n] for path in by_path for n in range(len(path) + 1)} | {()}
    fitting = {root for root in roots if all(root + path in by_path for path in paths)}
    fitting = {()} if () in fitting else fitting & hints or fitting
    if not fitting:
        missing = next(path for path in paths if path not in by_path)
        raise ValueError(
            f"The checkpoint holds nothing at {_show(missing)}. Give `like` the structure that was "
            "saved, or a part of it."
        )
    if len(fitting) > 1:
        places = ", ".join(sorted(map(_show, fitting)))
        raise ValueError(
            f"`like` fits the checkpoint at {places}. Wrap it in the key that you mean."
        )
    (root,) = fitting
    found = [by_path[root + path] for path in paths]
    for record, (path, leaf) in zip(found, leaves, strict=True):
        have, want = tuple(record.get("shape", ())), getattr(leaf, "shape", ())
        dtypes = record.get("dtype"), str(leaf.dtype) if hasattr(leaf, "dtype") else None
        if have != want or (all(dtypes) and dtypes[0] != dtypes[1]):
            raise ValueError(
                f"{_show(path)} was saved as {dtypes[0]}{list(have)}, but `like` has "
                f"{dtypes[1]}{list(want)}."
            )
    return found
