"""The names by which a model's tables go, in `stats` and in an optimizer's methods.

A table goes by its own name. That of an `Embed` without one goes by the module's path in its model.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from sparse_nnx.tables.layout import Layout, name_in_model

Control = TypeVar("Control")
Holders: TypeAlias = Sequence[tuple[str, Layout, bool]]
"""For each set of tables in a model: its path, its layout, and whether it is an unnamed `Embed`."""


def by_joined_path(pairs: Iterable[tuple[str, Control]]) -> dict[str, Control]:
    """A dict of tables by their paths, which are joined with slashes, if no two have the same."""
    found: dict[str, Control] = {}
    for path, value in pairs:
        if path in found:
            raise ValueError(
                f"Two tables have the path {path!r}, since a name on the way has a slash in it, or "
                "reads as a number. Rename one of the modules."
            )
        found[path] = value
    return found


def _names(holders: Holders) -> dict[str, list[tuple[str, str]]]:
    found: dict[str, list[tuple[str, str]]] = {}
    for path, layout, is_unnamed in holders:
        for own in layout.table_names:
            name = name_in_model(path) if is_unnamed else own
            found.setdefault(name, []).append((path, own))
    return found


def locate(holders: Holders, name: str) -> tuple[str, str]:
    """The path of the set that holds a table, and the table's name there."""
    names = _names(holders)
    if name not in names:
        raise ValueError(f"Unknown table {name!r}. Use one of {list(names)}.")
    if len(names[name]) > 1:
        paths = [path for path, _ in names[name]]
        raise ValueError(f"The tables at {paths} are all named {name!r}. Give each its own name.")
    return names[name][0]


def all_names(holders: Holders) -> dict[str, tuple[str, str]]:
    return {name: locate(holders, name) for name in _names(holders)}


def by_path(holders: Holders, control: Control) -> dict[str, Control]:
    """Splits a dict by table into one for each set of tables. Anything else serves them all."""
    if not isinstance(control, Mapping):
        return {path: control for path, *_ in holders}
    found: dict = {path: {} for path, *_ in holders}
    for name, value in control.items():
        path, own = locate(holders, name)
        found[path][own] = value
    return found
