"""Adds and removes the generations in a checkpoint's local directory. The first host does this.

A save commits by renaming its manifest. `journals` tells which files it may delete.
"""

import contextlib
import os
import pathlib
import secrets
from collections.abc import Iterable

from sparse_nnx.checkpoint import files, journals, locks
from sparse_nnx.checkpoint.files import Record


def _remove(generation: pathlib.Path, names: Iterable[str]) -> None:
    """Deletes those files, and the directories that this leaves empty."""
    folders = {""}
    for name in names:
        (generation / name).unlink(missing_ok=True)
        folders.update(name[:i] for i, character in enumerate(name) if character == "/")
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It holds somebody else's file, or is gone.
            (generation / name).rmdir()


def _tidy(folder: pathlib.Path, only_nonce: str | None = None) -> None:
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
    for name in filter(journals.NAME.fullmatch, journals.names_in(folder)):
        if only_nonce is not None and only_nonce not in name:
            continue
        is_done = True
        for generation, own_files in journals.read(folder / name).get("files", {}).items():
            if generation == current or (folder / generation).is_symlink():
                continue
            with locks.unless_read(folder / generation) as is_free:
                if is_free:
                    _remove(folder / generation, own_files)
                is_done &= is_free
        if is_done:
            (folder / name).unlink(missing_ok=True)


def _write_journal(journal: pathlib.Path, record: Record) -> None:
    draft = journal.with_name(f"{journal.name}.new")
    try:
        files.write_file(draft, journals.text(record))
        try:
            draft.replace(journal)
        except OSError as error:
            raise OSError(
                f"A save is made atomic by renaming a file, which failed in {journal.parent} "
                f"({error}). Some mounted object stores can't rename: save to the store's URL, or "
                "to a local directory."
            ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def begin(folder: pathlib.Path, records: Record) -> str:
    """Starts a save: cleans up after earlier ones, writes a journal and makes a data directory.

    Returns the new generation's name and nonce, separated by a space.
    """
    names = journals.names_in(folder)
    replaced = journals.replaced_files(folder, names, files.DELTA in records)
    numbers = [int(found[1]) for found in map(journals.GENERATION.fullmatch, names) if found]
    generation, nonce = f"data-{max(numbers, default=0) + 1}", secrets.token_hex(8)
    _tidy(folder)
    own_files = [*journals.files_of(folder, records), files.DRAFT]
    _write_journal(journals.path(folder, nonce), {"files": replaced | {generation: own_files}})
    try:
        (folder / generation).mkdir()
    except OSError:
        journals.path(folder, nonce).unlink()
        raise
    return f"{generation} {nonce}"


def _sync_directory(folder: pathlib.Path) -> None:
    """Puts a directory's list of files on disk, where its file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def commit(folder: pathlib.Path, generation: files.Generation, records: Record) -> None:
    """Makes a generation the checkpoint, unless another writer has deleted it meanwhile."""
    if not journals.path(folder, generation.nonce).exists():
        raise journals.overtaken(folder)
    draft = folder / generation.folder.name / files.DRAFT
    files.write_file(draft, files.manifest_text(generation, records))
    _sync_directory(draft.parent)
    draft.replace(folder / files.MANIFEST)
    _sync_directory(folder)


def abandon(folder: pathlib.Path, nonce: str) -> None:
    """Deletes the files of a save that has failed."""
    _tidy(folder, only_nonce=nonce)


def finish(folder: pathlib.Path, nonce: str) -> None:
    """After a commit, or an attempt at one, deletes what is not the checkpoint."""
    try:
        is_committed = files.read_manifest(folder).get("nonce") == nonce
    except (FileNotFoundError, ValueError):
        is_committed = False
    _tidy(folder, only_nonce=None if is_committed else nonce)
