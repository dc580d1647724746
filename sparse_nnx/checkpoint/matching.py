"""Finds the record for each thing to restore, or says why there is none."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.storage.stack import WEIGHTS

WARM_START = "pass strict=False to take what fits and keep the rest of `like`"

Matches: TypeAlias = tuple[list[list[Record | None]], list[Record | None]]
"""The record of each item's tables, and that of each dense leaf. `None` if there is none."""


def show(path: Sequence[str]) -> str:
    return repr("/".join(path))


def describe(kind: str, name: str) -> str:
    owner = {"table": "", "state": "the optimizer state of ", "vocabulary": "the vocabulary of "}
    return f"{owner[kind]}table {name!r}"


def _identity(record: Record) -> tuple[str, Path, str]:
    """What tells a table's record from every other in its manifest."""
    return record["kind"], tuple(record["path"]), record["name"]


class _Records:
    """A manifest's records, by where and under which name they were saved."""

    def __init__(self, manifest: Record, strict: bool) -> None:
        self._strict = strict
        self.dense = {tuple(record["path"]): record for record in manifest["dense"]}
        self._by_place: dict[tuple[str, Path], dict[str, Record]] = collections.defaultdict(dict)
        self._by_name: dict[tuple[str, str], list[Record]] = collections.defaultdict(list)
        for record in manifest["tables"]:
            self._by_place[record["kind"], tuple(record["path"])][record["name"]] = record
            self._by_name[record["kind"], record["name"]].append(record)
        self.roots_of: dict[Path, set[Path]] = collections.defaultdict(set)
        for path in [*self.dense, *(path for _, path in self._by_place)]:
            for n in range(len(path) + 1):
                self.roots_of[path[n:]].add(path[:n])

    def at_same_path(self, root: Path, item: Item, name: str) -> Record | None:
        """The table's record, if it was saved just where it is now, below `root`."""
        here = self._by_place.get((item.kind, root + item.path), {})
        if item.alias is not None and len(here) == 1:
            (record,) = here.values()
            if not record.get("is_renamed"):
                return record
        return here.get(name)

    def by_name(self, item: Item, name: str, taken: set[Hashable]) -> Record | None:
        """Finds a table's record by name alone, when it was not saved at its current path.

        `taken` holds the identity of each record already matched by path. A non-strict restore
        skips those records, and returns `None` if none is left.

        Raises:
          ValueError: if several records match or, in a strict restore, if none does or the model
            is itself an unnamed `Embed`.
        """
        named, what = self._by_name.get((item.kind, name), []), describe(item.kind, name)
        is_bare = item.alias == ""  # All bare, unnamed modules have one name.
        if not self._strict:
            named = [] if is_bare else [x for x in named if _identity(x) not in taken]
            if not named:
                return None
        if not named:
            held = sorted(name for kind, name in self._by_name if kind == item.kind)
            raise ValueError(
                f"The checkpoint does not hold {what}. It has those of: {held}. If it had "
                f"another name, pass rename=. If it is new, {WARM_START}."
            )
        if len(named) > 1 or is_bare:
            places = ", ".join(show(record["path"]) for record in named)
            other_fix = f", or {WARM_START}" if is_bare else ""
            raise ValueError(
                f"The checkpoint holds {what} at {places}, and not at {show(item.path)}. Give "
                f"`like` the structure that was saved{other_fix}."
            )
        return named[0]

    def below(self, root: Path, items: Sequence[Item], leaves: Sequence[Path]) -> Matches:
        placed = [{name: self.at_same_path(root, x, name) for name in x.names} for x in items]
        taken: set[Hashable] = {_identity(x) for records in placed for x in records.values() if x}
        tables = [
            [x or self.by_name(item, name, taken) for name, x in own.items()]
            for item, own in zip(items, placed, strict=True)
        ]
        return tables, [self.dense.get(root + path) for path in leaves]


def renamed(manifest: Record, rename: Mapping[str, str | None]) -> Record:
    """A manifest whose tables have their new names, and without those that have none."""
    saved = sorted({record["name"] for record in manifest["tables"]})
    for name in rename:
        if name not in saved:
            raise ValueError(f"rename: the checkpoint has no table {name!r}. It has {saved}.")
    counts = collections.Counter(rename.get(name, name) for name in saved)
    for new in rename.values():
        if new is not None and counts[new] > 1:
            raise ValueError(f"rename: two tables would be named {new!r}. Rename one to None.")
    tables = [
        x | {"name": rename[x["name"]], "is_renamed": True} if x["name"] in rename else x
        for x in manifest["tables"]
    ]
    return manifest | {"tables": [record for record in tables if record["name"] is not None]}


def _check_not_renamed(manifest: Record, root: Path, items: Sequence[Item], found: Matches) -> None:
    """Raises if a warm start would drop a table, and start one of the same width from nothing."""
    used = {record["name"] for own in found[0] for record in own if record}
    dropped = {
        record["arrays"][WEIGHTS]["shape"][1]: record["name"]
        for record in manifest["tables"]
        if record["kind"] == "table"
        and record["name"] not in used
        and tuple(record["path"][: len(root)]) == root
    }
    for item, own in zip(items, found[0], strict=True):
        for (name, *_, table), record in zip(item.tables(), own, strict=True):
            if item.kind == "table" and record is None and table.width in dropped:
                old = dropped[table.width]
                raise ValueError(
                    f"This warm start would drop table {old!r}, and start table {name!r} of the "
                    f"same width from nothing. If they are one table, pass rename={ {old: name} }. "
                    f"If not, pass rename={ {old: None} }."
                )


def match(manifest: Record, items: Sequence[Item], strict: bool) -> Matches:
    """Finds the saved record of each item, treating the items as one subtree of the checkpoint.

    It picks the subtree in which the most dense leaves and tables are at their current paths. If
    `strict`, that subtree must hold all the dense leaves. Other tables are matched by name.
    """
    records = _Records(manifest, strict)
    every = [path for item in items for path, _ in item.dense_leaves()]
    leaves = [path for item in items for path, _ in item.dense_leaves() if not item.is_optional]
    dense = collections.Counter(
        root for path in leaves for root in records.roots_of[path] if root + path in records.dense
    )
    placed = collections.Counter(
        root
        for item in items
        for root in records.roots_of[item.path]
        for name in item.names
        if records.at_same_path(root, item, name)
    )
    roots = [root for root in {(), *dense, *placed} if not strict or dense[root] == len(leaves)]
    if not roots:
        nearest = max(sorted({(), *dense}), key=dense.__getitem__)
        missing = next(path for path in leaves if nearest + path not in records.dense)
        raise ValueError(
            f"The checkpoint holds nothing at {show(missing)}. Give `like` the structure that was "
            f"saved or a part of it, or {WARM_START}."
        )
    most = max(dense[root] + placed[root] for root in roots)
    best = sorted(root for root in roots if dense[root] + placed[root] == most)
    found = records.below(best[0], items, every)
    if best[0] and any(records.below(root, items, every) != found for root in best[1:]):
        raise ValueError(
            f"`like` fits the checkpoint at {', '.join(map(show, best))}. Give it the structure "
            "that was saved, with the key that you mean."
        )
    users: dict[Hashable, Path] = {}
    for item, own in zip(items, found[0], strict=True):
        for name, record in zip(item.names, own, strict=True):
            if record and users.setdefault(_identity(record), item.path) != item.path:
                raise ValueError(
                    f"`like` has table {name!r} twice, but the checkpoint only once. Give the "
                    f"new one another name, and {WARM_START}."
                )
    if not strict:
        _check_not_renamed(manifest, best[0], items, found)
    return found
