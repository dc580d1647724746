"""Reads a checkpoint into a tree like the one given."""

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from sparse_nnx._stores import ObjectPath
from sparse_nnx._types import AnyMesh, PyTree
from sparse_nnx.checkpoint import contents, files, locks, matching, upgrades, version_1
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.fitting import FitChecker
from sparse_nnx.checkpoint.from_dense import with_dense_tables
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Inventory, Item
from sparse_nnx.checkpoint.mapping import Cache
from sparse_nnx.checkpoint.plan import Keep, Plan, Planner, Reader

_MOST_ATTEMPTS = 100


class Source:
    """What a directory is read as. This is a checkpoint, and `deltas` has the other kind."""

    def __init__(
        self, mapped: pathlib.Path | None = None, rename: Mapping[str, str | None] | None = None
    ) -> None:
        self.mapped, self.rename = mapped, rename or {}

    def check(self, folder: files.Path, manifest: Record) -> None:
        """Raises unless the manifest is of this kind."""
        if files.DELTA in manifest:
            raise ValueError(
                f"{folder} holds a delta, not a checkpoint. Pass it to snx.apply_delta."
            )

    def plan(self, planner: Planner, item: Item, records: Sequence[Record | None]) -> Plan:
        """The plan for an item that is no dense leaf."""
        return planner.tables(item, records)


def _open(folder: files.Path, manifest: Record, items: Sequence[Item]) -> tuple[Reader, Record]:
    """The reader of a directory's arrays, and its manifest in the current format."""
    reader: Reader
    if manifest["version"] == 1:
        # It has no nonce, so only its files can tell it from another with the same shapes.
        file = folder / files.MANIFEST
        nonce = (
            f"{folder} {file.version() if isinstance(file, ObjectPath) else file.stat().st_mtime}"
        )
        reader = version_1.Reader(folder / manifest["data"])
        manifest = version_1.with_batched_tables(manifest | {"nonce": nonce}, items, reader)
    else:
        data = folder / manifest["data"]
        reader = contents.Reader(files.Generation(data, manifest["nonce"], manifest.get("packs")))
        if manifest["version"] == 2:
            manifest = upgrades.with_keys_in_their_tables(manifest, reader)
    if manifest["version"] < 4:
        manifest = upgrades.with_keys_to_rehash(upgrades.with_ledgers(manifest))
    if files.DELTA not in manifest:
        manifest = with_dense_tables(manifest, items, reader)
    return reader, manifest


def _read(
    folder: files.Path,
    manifest: Record,
    inventory: Inventory,
    strict: bool,
    mesh: AnyMesh,
    source: Source,
) -> list[tuple[Plan, Any]]:
    """Each item's plan, and what it has read. Everything is compared before anything is read."""
    source.check(folder, manifest)
    items = inventory.items
    saved, cache = manifest, None
    reader, manifest = _open(folder, saved, items)
    if source.mapped is not None:
        cache = Cache(source.mapped, str(folder), files.checksum_of(saved), manifest["nonce"])
        cache.remove_stale(_current_save)
    manifest = matching.renamed(manifest, source.rename)
    tables, leaves = matching.match(manifest, items, strict)
    dense = [item for item in items if item.dense_leaves()]
    by_path = {item.path: record for item, record in zip(dense, leaves, strict=True)}
    planner = Planner(reader, manifest, FitChecker(strict), by_path, cache)
    meshes = [mesh, *(item.mesh for item in items if item.stacks)]
    of_leaves = planner.dense(dense, [] if strict else inventory.counted_states(), meshes)
    plans = [
        source.plan(planner, item, records) if item.stacks else of_leaves.get(item.path, Keep(item))
        for item, records in zip(items, tables, strict=True)
    ]
    return [(plan, plan.read(reader)) for plan in plans]


def _current_save(path: epath.PathLike) -> str:
    """A text that tells the checkpoint at a path from earlier and later ones there."""
    try:
        return files.checksum_of(files.read_manifest(files.directory(path)))
    except (OSError, TypeError, ValueError):  # Each host then raises that error itself.
        return "none"


def restore_on(
    hosts: Hosts, path: epath.PathLike, like: PyTree, strict: bool, source: Source
) -> PyTree:
    """`restore`, on some hosts. All get the same save, also while another job is replacing it."""
    mesh = jax.sharding.get_mesh()

    def read() -> tuple[Inventory, list[tuple[Plan, Any]]]:
        inventory, folder = Inventory(like), files.directory(path)
        manifest = files.read_manifest(folder)
        if files.checksum_of(manifest) != agreed:
            raise ValueError(
                f"The hosts see different checkpoints at {folder}. Give all of them one directory "
                "on a shared file system."
            )
        with locks.reading(folder / manifest["data"]), jax.set_mesh(None):
            return inventory, _read(folder, manifest, inventory, strict, mesh, source)

    for _ in range(_MOST_ATTEMPTS):
        agreed = hosts.first(lambda: _current_save(path))
        try:
            inventory, read_values = hosts.each(read)
            break
        except Exception:
            if hosts.first(lambda: _current_save(path)) == agreed:
                raise
    else:
        raise RuntimeError(
            f"The checkpoint at {path} was replaced during each of {_MOST_ATTEMPTS} restores. Save "
            "less often, or keep a history with Orbax's CheckpointManager."
        )
    with jax.set_mesh(None):
        checked = [(plan, plan.check(value)) for plan, value in read_values]
        values = [plan.complete(value) for plan, value in checked]
    return inventory.rebuild(values)


def restore(
    path: epath.PathLike,
    like: PyTree,
    *,
    strict: bool = True,
    rename: Mapping[str, str | None] | None = None,
    mapped: str | os.PathLike[str] | None = None,
) -> PyTree:
    """A new tree with the structure of `like` and the saved values. All hosts call it.

    If another job saves to `path` meanwhile, the result is the old checkpoint or the new one.

    Args:
      path: the directory that was saved to.
      like: is left as it is. It may be a part of what was saved, or abstract, as `jax.eval_shape`
        and `nnx.eval_shape` give. Its tables may have any stacking, mesh and backend.
      strict: if false, this is a warm start. It takes what fits, keeps the values of `like` for the
        rest, and logs a line for each thing that is not restored whole.
      rename: the new name of some saved tables, by their old one. `None` leaves a table out on
        purpose. Without it, a warm start that would drop one table and start another of its width
        raises.
      mapped: on a CPU, a local directory. Frozen and integer tables are then not loaded, but mapped
        from files that this builds there. Later calls use the files again if they still match the
        checkpoint, and delete those of checkpoints that are gone. Make `like` abstract, so that it
        takes no memory either.

    Returns:
      The new tree.

    Raises:
      FileNotFoundError: if there is no checkpoint.
      ValueError: if it is damaged, or does not fit `like`. A table's width must always fit.
    """
    cache = None if mapped is None else pathlib.Path(mapped).expanduser().resolve()
    return restore_on(Hosts(), path, like, strict, Source(cache, rename))
