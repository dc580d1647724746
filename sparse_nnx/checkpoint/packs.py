"""Joins small parts into *packs*, since a store takes as long for a small object as for a large.

A manifest's `packs` has a text for each pack, such as `"0-0-0:72 3-0:12"`: its parts in order, with
their sizes. Each is followed by its checksum, as in a file of its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

CHECKSUM_BYTES = 8
SMALL_PART_BYTES = 4 * 2**20
_PACK_BYTES = 16 * 2**20


class Place(NamedTuple):
    """Where a part starts in a file, and the size of that whole file."""

    file: str
    start: int
    file_size: int


def plan(sizes: Mapping[str, int], host: int) -> dict[str, str]:
    """The packs of one host, given the size of each part that it writes."""
    packs: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size >= SMALL_PART_BYTES:
            continue
        if size + CHECKSUM_BYTES > room:
            packs.append([])
            room = _PACK_BYTES
        packs[-1].append(f"{name}:{size}")
        room -= size + CHECKSUM_BYTES
    return {f"pack-{host}-{i}": " ".join(parts) for i, parts in enumerate(packs)}


def parts_in(pack: str) -> dict[str, int]:
    """The size of each part in a pack's text."""
    return {name: int(size) for name, size in (part.split(":") for part in pack.split())}


def places(packs: Mapping[str, str]) -> dict[str, Place]:
    """The place of every packed part."""
    found = {}
    for file, pack in packs.items():
        sizes, start = parts_in(pack), 0
        file_size = sum(sizes.values()) + CHECKSUM_BYTES * len(sizes)
        for name, size in sizes.items():
            found[name] = Place(file, start, file_size)
            start += size + CHECKSUM_BYTES
    return found
