"""Adds and removes the generations of a checkpoint in an object store, as `folder` does on disk.

A store has no rename and no lock. So each save writes to a generation named after its own nonce,
and commits by one conditional write of the manifest, which succeeds only if the manifest is still
the one that the save began with: its *base*. Once the manifest is any other, that save can never
commit, and its journal's files may be deleted, even while it is still running.
"""

import datetime
import functools
import secrets

from absl import logging

from sparse_nnx._stores import ChangedError, ObjectPath
from sparse_nnx.checkpoint import files, journals
from sparse_nnx.checkpoint.files import Record

# A save that was overtaken may go on writing, and then be killed. Its journal stays this long.
_LONGEST_SAVE = datetime.timedelta(days=1)


def begin(folder: ObjectPath, records: Record) -> str:
    """Starts a save by writing its journal. Returns its generation and nonce, with a space."""
    base = (folder / files.MANIFEST).version()
    replaced = journals.replaced_files(folder, journals.names_in(folder), files.DELTA in records)
    nonce = secrets.token_hex(8)
    generation, journal = _generation(nonce), journals.path(folder, nonce)
    own_files = journals.files_of(folder, records)
    text = journals.text({"files": replaced | {generation: own_files}, "base": base})
    journal.write(text)
    try:
        journal.replace_version(None, text)
    except ChangedError:  # As it must, since the journal exists.
        return f"{generation} {nonce}"
    journal.unlink()
    raise OSError(
        f"The store of {folder} ignores conditional writes, which make a save atomic. Upgrade it, "
        "or save to a local directory and upload that."
    )


def _generation(nonce: str) -> str:
    return f"data-{int(nonce, 16)}"


def commit(folder: ObjectPath, generation: files.Generation, records: Record) -> None:
    """Makes a generation the checkpoint, unless another save has committed since this one began."""
    manifest, text = folder / files.MANIFEST, files.manifest_text(generation, records)
    journal = journals.read(journals.path(folder, generation.nonce))
    if not journal:
        raise journals.overtaken(folder)
    try:
        manifest.replace_version(journal["base"], text)
    except ChangedError:
        if not manifest.exists() or manifest.read_bytes() != text:
            raise journals.overtaken(folder) from None


def _remove(generation: ObjectPath, names: list[str]) -> None:
    present = {x.name for x in generation.descendants()}.intersection(names)
    list(files.in_threads(functools.partial((generation / name).unlink) for name in present))


def abandon(folder: ObjectPath, nonce: str) -> None:
    """Deletes the files of a save that has not tried to commit, and never will."""
    journal, generation = journals.path(folder, nonce), _generation(nonce)
    _remove(folder / generation, journals.read(journal).get("files", {}).get(generation, []))
    journal.unlink()


def _tidy(folder: ObjectPath, nonce: str) -> None:
    # In this order: a save whose base is not `version` has committed by now, or never will.
    listed = [x for x in folder.children()[0] if journals.NAME.fullmatch(x.name)]
    version = (folder / files.MANIFEST).version()
    current = version and files.read_manifest(folder)["data"]
    newest = max((x.modified for x in listed), default=datetime.datetime.min)
    for name, _, modified in listed:
        journal = journals.read(folder / name)
        if journal.get("base", "none") == version:
            continue
        for generation, own_files in journal.get("files", {}).items():
            if generation != current:
                _remove(folder / generation, own_files)
        if nonce in name or newest - modified > _LONGEST_SAVE:
            (folder / name).unlink()


def finish(folder: ObjectPath, nonce: str) -> None:
    """After a commit, or an attempt at one, deletes what no save can make the checkpoint."""
    try:
        _tidy(folder, nonce)
    except (OSError, ValueError) as error:
        logging.warning("The next save to %s will delete its older files. %s", folder, error)
