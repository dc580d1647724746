"""Tells which files beside a checkpoint were written by saves, and so may be deleted.

A checkpoint's directory may also hold a user's files, under any name. So a save starts by writing a
*journal*, which lists each file that it is about to write, and each file of the checkpoint that it
replaces. Only files that a journal lists are ever deleted. A save that is killed leaves its journal
behind, and the next one finishes the clean-up.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import TypeVar

import xxhash
from absl import logging

from sparse_nnx._stores import ObjectPath
from sparse_nnx.checkpoint import contents, files, packs, version_1
from sparse_nnx.checkpoint.files import Path, Record

GENERATION = re.compile(r"data-(\d+)")
NAME = re.compile(r"sparse_nnx-[0-9a-f]{16}\.journal(\.new)?")
_MANIFEST_START = b'{\n "format": "sparse_nnx",\n "version": 4,\n "data": "data-'
_MOST_DAMAGED_BYTES = 4  # In that start. With more, the file is taken for somebody else's.

Folder = TypeVar("Folder", bound=Path)


def names_in(folder: Path) -> list[str]:
    """What is in a directory. An object store may also have a placeholder for a folder."""
    if isinstance(folder, ObjectPath):
        objects, folders = folder.children()
        return [*(x.name for x in objects if not x.name.endswith("_$folder$")), *folders]
    return os.listdir(folder) if folder.exists() else []


def path(folder: Folder, nonce: str) -> Folder:
    return folder / f"sparse_nnx-{nonce}.journal"  # type: ignore[return-value]


def text(record: Record) -> bytes:
    """A journal, whose `files` are lists of names by generation."""
    return json.dumps(record | {"checksum": files.checksum_of(record)}).encode()


def read(journal: Path) -> Record:
    """A journal's record, or `{}` if it is gone, unfinished or damaged."""
    try:
        record = json.loads(journal.read_bytes())
        is_whole = record["checksum"] == files.checksum_of(record)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    return record if is_whole and journal.name.endswith(".journal") else {}


def overtaken(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"Another job saved to {folder} during this save. Give each job its own directory."
    )


def _files_below(folder: Path) -> Iterator[str]:
    if isinstance(folder, ObjectPath):
        return (x.name for x in folder.descendants())
    walked = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return (os.path.relpath(file, folder) for file in walked)


def files_of(folder: Path, manifest: Record) -> list[str]:
    """The files that the save of a manifest writes, relative to its generation."""
    if manifest.get("version") == 1:
        return version_1.own_files(manifest, _files_below(folder / manifest["data"]))
    packed = packs.places(manifest.get("packs", {}))
    alone = [name for name, _ in contents.part_sizes(manifest) if name not in packed]
    return [*manifest.get("packs", {}), *alone]


def _is_our_damaged_manifest(folder: Path, names: list[str]) -> bool:
    with (folder / files.MANIFEST).open("rb") as file:
        start = file.read(len(_MANIFEST_START))
    differing = sum(found not in (ours, 0) for found, ours in zip(start, _MANIFEST_START))  # noqa: B905
    is_alike = differing <= _MOST_DAMAGED_BYTES or start.startswith(b'{"format": "sparse_nnx"')
    return is_alike and any(map(GENERATION.fullmatch, names))


def replaced_files(folder: Path, names: list[str], is_delta: bool) -> dict[str, list[str]]:
    """The files of the checkpoint that a save will replace, by generation."""
    if files.MANIFEST not in names:
        if names and not any(map(NAME.fullmatch, names)):
            raise FileExistsError(
                f"{folder} holds files but no checkpoint. Save to a new or empty directory."
            )
        return {}
    try:
        manifest = files.read_manifest(folder)
    except ValueError as error:
        if isinstance(error, files.NewerFormatError) and error.is_intact:
            raise FileExistsError(
                f"{folder} holds a checkpoint of a newer release. Save to another directory, or "
                "upgrade sparse-nnx."
            ) from error
        if not _is_our_damaged_manifest(folder, names):
            raise FileExistsError(
                f"{folder / files.MANIFEST} is not a checkpoint's manifest, and a save would "
                "overwrite it. Move it away, or save to a new or empty directory."
            ) from error
        _keep_damaged_manifest(folder)
        return {}
    if (files.DELTA in manifest) != is_delta:
        held, new = ("checkpoint", "delta") if is_delta else ("delta", "checkpoint")
        raise FileExistsError(
            f"{folder} holds a {held}, which a {new} would replace. Give each its own directory."
        )
    return {manifest["data"]: files_of(folder, manifest)}


def _keep_damaged_manifest(folder: Path) -> None:
    with (folder / files.MANIFEST).open("rb") as file:
        content = file.read(files.MAX_MANIFEST_BYTES)
    copy = folder / f"{files.MANIFEST}.damaged-{xxhash.xxh3_64_hexdigest(content)}"
    if not copy.exists():
        try:
            files.write_file(copy, content)
        except OSError:
            copy.unlink(missing_ok=True)
            raise
    logging.warning(
        "The manifest in %s is damaged, so the files of its checkpoint can't be told from others. "
        "They are left in their data-* directory, and the manifest as %s. Delete both if you have "
        "no use for them.",
        folder,
        copy.name,
    )
