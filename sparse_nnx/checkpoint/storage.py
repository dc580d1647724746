"""The files of a checkpoint: a manifest, and the Orbax checkpoints that it points to."""

import functools
import json
import os
import re
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

FORMAT = "sparse_nnx"
VERSION = 1
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
GENERATION = re.compile(r"data-(\d+)")


@functools.cache
def orbax() -> types.ModuleType:
    """Orbax takes a while to import, so only its users wait for it."""
    import orbax.checkpoint

    return orbax.checkpoint


def directory(path: epath.PathLike) -> epath.Path:
    """A user's path, made absolute as Orbax needs."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the directory, got a {type(path).__name__}.")
    folder = epath.Path(path)
    return folder if "://" in str(folder) else folder.expanduser().resolve()


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"sparse_nnx:{name}")


@jax.jit
def checksum(rows: jax.Array) -> jax.Array:
    """The sum of an array's words modulo 2^32, which rows of zeros don't change."""
    return jnp.sum(jax.lax.bitcast_convert_type(rows, jnp.uint32), dtype=jnp.uint32)


def write_piece(folder: epath.Path, arrays: dict[str, Any]) -> None:
    with orbax().Checkpointer(orbax().PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(folder, args=orbax().args.PyTreeSave(arrays))


def read_piece(
    folder: epath.Path, wanted: dict[str, jax.ShapeDtypeStruct | None]
) -> dict[str, Any]:
    """Some of a piece's arrays: sharded, and padded or cut to the shapes given, or else NumPy."""
    ocp = orbax()
    restore_args = {
        key: ocp.RestoreArgs(restore_type=np.ndarray)
        if like is None
        else ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, strict=False)
        for key, like in wanted.items()
    }
    args = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args, partial_restore=True)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        return checkpointer.restore(folder, args=args)


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    """The manifest, if this release can read it."""
    file = folder / MANIFEST
    if not file.exists():
        raise FileNotFoundError(
            f"No checkpoint at {folder}: it has no {MANIFEST}. Check the path; a first save that "
            "was interrupted leaves none."
        )
    try:
        manifest = json.loads(file.read_text())
        name, version = manifest["format"], int(manifest["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated, corrupt or not a sparse_nnx manifest.") from error
    if name != FORMAT:
        raise ValueError(f"{file} is not a sparse_nnx manifest.")
    if version > VERSION:
        raise ValueError(
            f"The checkpoint at {folder} has format version {version}, newer than version "
            f"{VERSION}, which this release reads. Upgrade sparse-nnx."
        )
    return manifest
