"""Manages the generations in a checkpoint's directory. Only the first host does this."""

import re
import secrets

from etils import epath

from sparse_nnx.checkpoint import files

_GENERATION = re.compile(r"data-(\d+)")


def _entries(folder: epath.Path) -> list[epath.Path]:
    """What is in a directory. An object store may also list a placeholder for a folder."""
    found = folder.iterdir() if folder.exists() else ()
    return [x for x in found if x != folder and not x.name.endswith("_$folder$")]


def _remove(folder: epath.Path) -> None:
    if files.is_remote(folder):
        import orbax.checkpoint as ocp  # It is slow to import.

        # A plain rmtree that meets a folder's placeholder leaves the files.
        ocp.utils.gcs_utils.rmtree(folder, missing_ok=True)
    else:
        folder.rmtree()


def tidy(folder: epath.Path) -> None:
    """Removes every generation but that of the manifest, and then the draft."""
    has_manifest = (folder / files.MANIFEST).exists()
    current = files.read_manifest(folder)["data"] if has_manifest else None
    for entry in _entries(folder):
        if _GENERATION.fullmatch(entry.name) and entry.name != current:
            _remove(entry)
    (folder / files.DRAFT).unlink(missing_ok=True)


def begin(folder: epath.Path) -> str:
    """Makes room for a save. Returns its generation's name and nonce, with a space between."""
    names = [entry.name for entry in _entries(folder)]
    if names and files.MANIFEST not in names and files.DRAFT not in names:
        raise FileExistsError(
            f"{folder} holds files but no checkpoint. Save to a new or empty directory."
        )
    last = max((int(found[1]) for x in names if (found := _GENERATION.fullmatch(x))), default=0)
    folder.mkdir(parents=True, exist_ok=True)
    tidy(folder)
    (folder / files.DRAFT).write_text("")  # Marks the directory as ours, should this die.
    (folder / f"data-{last + 1}").mkdir()
    return f"data-{last + 1} {secrets.token_hex(8)}"
