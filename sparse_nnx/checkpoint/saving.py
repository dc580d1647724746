"""Writes a checkpoint, and replaces the one before it in one atomic step."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from flax import nnx

from sparse_nnx._stores import ObjectPath
from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import bucket, files, folder, locks, packs
from sparse_nnx.checkpoint.contents import Contents, part_sizes
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Inventory, Item
from sparse_nnx.nn.optimizer import Optimizer, trainer_of


def items_to_save(tree: PyTree) -> list[Item]:
    """What a tree holds, if all of it has values."""
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Pytree)):
        for _, x in nnx.iter_graph(node) if isinstance(node, nnx.Pytree) else ():
            if isinstance(x, Optimizer):
                trainer_of(x)  # It takes in any slots that `nnx.update` has left for it.
    items = Inventory(tree).items
    for item in items:
        for leaf in jax.tree.leaves(item.value):
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise TypeError(f"{'/'.join(item.path)!r} has no value to save: it is abstract.")
    return items


def contents_of(tree: PyTree, is_first_host: bool) -> Contents:
    return Contents(items_to_save(tree), is_first_host)


def _files_to_write(contents: Contents, hosts: Hosts) -> dict[str, dict[str, int]]:
    """The parts in each of this host's files, with their sizes. It adds `packs` to the records."""
    sizes = {name: size for name, size in part_sizes(contents.records) if name in contents.parts}
    own = packs.plan(sizes, jax.process_index())
    everyone = map(json.loads, hosts.gather(json.dumps(own)))
    contents.records["packs"] = {name: pack for x in everyone for name, pack in x.items()}
    packed = packs.places(own)
    alone = {name: {name: size} for name, size in sizes.items() if name not in packed}
    return {name: packs.parts_in(pack) for name, pack in own.items()} | alone


def write(directory: files.Path, contents: Contents, hosts: Hosts) -> None:
    """Replaces the checkpoint in a directory or, if that fails, leaves the directory as it was."""
    place: Any = bucket if isinstance(directory, ObjectPath) else folder

    def begin() -> str:
        if not isinstance(directory, ObjectPath):
            directory.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.saving(directory))
        return place.begin(directory, contents.records)

    def write_file(file: str, sizes: Mapping[str, int]) -> None:
        parts = {name: contents.parts[name]() for name in sizes}
        assert {name: x.nbytes for name, x in parts.items()} == sizes
        generation.write(file, parts)

    own_files = _files_to_write(contents, hosts)
    with contextlib.ExitStack() as held:
        name, nonce = hosts.first(begin).split()
        generation, clean_up = files.Generation(directory / name, nonce), place.abandon
        tasks = (functools.partial(write_file, *file) for file in own_files.items())
        try:
            hosts.each(lambda: list(files.in_threads(tasks)))
            clean_up = place.finish  # A commit that raises may yet have happened.
            hosts.first(lambda: place.commit(directory, generation, contents.records))
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one that tells the cause.
                hosts.first(lambda: clean_up(directory, nonce))
            raise
        hosts.first(lambda: place.finish(directory, nonce))


def save(path: epath.PathLike, tree: PyTree) -> None:
    """Saves a tree, a part at a time. With several hosts, all call it.

    A checkpoint that is already there is replaced atomically: until this returns, or if it dies,
    the old one restores whole. Files that no save wrote are never deleted.

    Args:
      path: a directory that all hosts can see, or one on `s3://`, `gs://` or `az://`.
      tree: any pytree of tables, optimizer states, vocabularies, NNX objects, arrays and scalars.

    Raises:
      FileExistsError: if the directory holds files but no checkpoint, or one of a newer
        release.
      TypeError: for a leaf that is abstract, or no data.
      RuntimeError: if the save failed on another host, or another save to `path` overtook it.
    """
    hosts = Hosts()
    with jax.set_mesh(None):  # Each device works by itself.
        write(
            *hosts.each(lambda: (files.directory(path), contents_of(tree, hosts.is_first))), hosts
        )
