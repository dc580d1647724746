"""Adds and removes the generations in a checkpoint's directory. Only the first host does this.

The directory may also hold a user's files, under any name. So a save starts by writing a *journal*,
which lists each file that it is about to write, and each file of the checkpoint that it replaces.
Only files that a journal lists are ever deleted. A save that is killed leaves its journal behind,
and the next one finishes the clean-up.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator

import xxhash
from absl import logging
from etils import epath

from sparse_nnx.checkpoint import contents, files, locks, version_1
from sparse_nnx.checkpoint.files import Path, Record

_GENERATION = re.compile(r"data-(\d+)")
_JOURNAL = re.compile(r"sparse_nnx-[0-9a-f]{16}\.journal(\.new)?")
_MANIFEST_START = b'{\n "format": "sparse_nnx",\n "version": 4,\n "data": "data-'
_MOST_DAMAGED_BYTES = 4  # In that start. With more, the file is taken for somebody else's.


def names_in(folder: Path) -> list[str]:
    """What is in a directory. An object store may also list a placeholder for a folder."""
    found = folder.iterdir() if folder.exists() else ()
    return [x.name for x in found if x != folder and not x.name.endswith("_$folder$")]


def _journal(folder: Path, nonce: str) -> Path:
    return folder / f"sparse_nnx-{nonce}.journal"


def _files_below(folder: Path, prefix: str = "") -> Iterator[str]:
    for name in names_in(folder):
        if (folder / name).is_dir() and not files.is_link(folder / name):
            yield from _files_below(folder / name, f"{prefix}{name}/")
        else:
            yield prefix + name


def _files_of(folder: Path, manifest: Record) -> list[str]:
    """The files that the save of a manifest wrote, relative to its generation."""
    if manifest["version"] == 1:
        return version_1.own_files(manifest, _files_below(folder / manifest["data"]))
    return list(contents.part_names(manifest))


def _remove(generation: Path, names: Iterable[str]) -> None:
    """Deletes those files, and the directories that this leaves empty."""
    folders = {""}
    for name in names:
        (generation / name).unlink(missing_ok=True)
        folders.update(name[:i] for i, character in enumerate(name) if character == "/")
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It holds somebody else's file, or is gone.
            if not files.is_remote(folder := generation / name):
                folder.rmdir()
            elif not names_in(folder):
                epath.Path(folder).rmtree()  # An object store may keep a placeholder for it.


def tidy(folder: Path, only_nonce: str | None = None) -> None:
    """Deletes what the journals list, except the current checkpoint and any that is being read.

    Args:
      only_nonce: if given, only the journal of the save with that nonce is followed.
    """
    try:
        current = files.read_manifest(folder)["data"]
    except FileNotFoundError:
        current = None
    except ValueError:
        if only_nonce is None:  # There is no telling which generation is the checkpoint.
            return
        current = None
    for name in filter(_JOURNAL.fullmatch, names_in(folder)):
        if only_nonce is not None and only_nonce not in name:
            continue
        is_done = True
        for generation, own_files in _read_journal(folder / name).items():
            if generation == current or files.is_link(folder / generation):
                continue
            with locks.unless_read(folder / generation) as is_free:
                if is_free:
                    _remove(folder / generation, own_files)
                is_done &= is_free
        if is_done:
            (folder / name).unlink(missing_ok=True)


def _read_journal(journal: Path) -> dict[str, list[str]]:
    """The files that a journal lists, by generation, or `{}` if it is unfinished or damaged."""
    try:
        record = json.loads(journal.read_bytes())
        is_whole = record["checksum"] == files.checksum_of(record)
    except (ValueError, KeyError, TypeError):
        return {}
    return record["files"] if is_whole and journal.suffix == ".journal" else {}


def _is_our_damaged_manifest(folder: Path, names: list[str]) -> bool:
    with (folder / files.MANIFEST).open("rb") as file:
        start = file.read(len(_MANIFEST_START))
    differing = sum(found not in (ours, 0) for found, ours in zip(start, _MANIFEST_START))  # noqa: B905
    is_alike = differing <= _MOST_DAMAGED_BYTES or start.startswith(b'{"format": "sparse_nnx"')
    return is_alike and any(map(_GENERATION.fullmatch, names))


def _replaced_files(folder: Path, names: list[str], is_delta: bool) -> dict[str, list[str]]:
    """The files of the checkpoint that a save will replace, by generation."""
    if files.MANIFEST not in names:
        if names and not any(map(_JOURNAL.fullmatch, names)):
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
    return {manifest["data"]: _files_of(folder, manifest)}


def _keep_damaged_manifest(folder: Path) -> None:
    with (folder / files.MANIFEST).open("rb") as file:
        content = file.read(files.MAX_MANIFEST_BYTES)
    copy = folder / f"{files.MANIFEST}.damaged-{xxhash.xxh3_64_hexdigest(content)}"
    files.write_file(copy, content)
    logging.warning(
        "The manifest in %s is damaged, so the files of its checkpoint can't be told from others. "
        "They are left in their data-* directory, and the manifest as %s. Delete both if you have "
        "no use for them.",
        folder,
        copy.name,
    )


def begin(folder: Path, records: Record) -> str:
    """Starts a save: cleans up after earlier ones, writes a journal and makes a data directory.

    Returns the new generation's name and nonce, separated by a space.
    """
    names = names_in(folder)
    replaced = _replaced_files(folder, names, files.DELTA in records)
    last = max((int(found[1]) for x in names if (found := _GENERATION.fullmatch(x))), default=0)
    generation, nonce = f"data-{last + 1}", secrets.token_hex(8)
    tidy(folder)
    own_files = [*contents.part_names(records), files.DRAFT]
    record = {"files": replaced | {generation: own_files}}
    journal = _journal(folder, nonce)
    draft = folder / f"{journal.name}.new"
    files.write_file(draft, json.dumps(record | {"checksum": files.checksum_of(record)}).encode())
    try:
        draft.replace(journal)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(
            f"A save is made atomic by renaming a file, which failed in {folder} ({error}). Some "
            "mounted object stores can't rename: save to a local directory, and upload that."
        ) from error
    (folder / generation).mkdir()
    return f"{generation} {nonce}"


def commit(folder: Path, generation: files.Generation, records: Record) -> None:
    """Makes a generation the checkpoint, unless another writer has deleted it meanwhile."""
    if not _journal(folder, generation.nonce).exists():
        raise RuntimeError(
            f"Another job saved to {folder} during this save. Give each job its own directory."
        )
    files.commit(folder, generation, records)
