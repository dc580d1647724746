"""Writes a checkpoint, and replaces the one before it in one atomic step."""

import contextlib
import functools

import jax
from etils import epath
from flax import nnx

from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import files, folder, locks
from sparse_nnx.checkpoint.contents import Contents, Fetch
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


def write(directory: files.Path, contents: Contents, hosts: Hosts) -> None:
    """Replaces the checkpoint in a directory or, if that fails, leaves the directory as it was."""

    def begin() -> str:
        directory.mkdir(parents=True, exist_ok=True)
        held.enter_context(locks.saving(directory))
        return folder.begin(directory, contents.records)

    def write_part(name: str, fetch: Fetch) -> None:
        generation.write(name, fetch())

    with contextlib.ExitStack() as held:
        name, nonce = hosts.first(begin).split()
        generation = files.Generation(directory / name, nonce)
        tasks = (functools.partial(write_part, *part) for part in contents.parts.items())
        try:
            hosts.each(lambda: list(files.in_threads(tasks)))
            hosts.first(lambda: folder.commit(directory, generation, contents.records))
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one that tells the cause.
                hosts.first(lambda: folder.tidy(directory, only_nonce=nonce))
            raise
        hosts.first(lambda: folder.tidy(directory))


def save(path: epath.PathLike, tree: PyTree) -> None:
    """Saves a tree, a part at a time. With several hosts, all call it.

    A checkpoint that is already there is replaced atomically: until this returns, or if it dies,
    the old one restores whole. Files that no save wrote are never deleted.

    Args:
      path: a directory that all hosts can see, or one on `gs://`.
      tree: any pytree of tables, optimizer states, vocabularies, NNX objects, arrays and scalars.

    Raises:
      FileExistsError: if the directory holds files but no checkpoint, or one of a newer
        release.
      TypeError: for a leaf that is abstract, or no data.
      RuntimeError: if the save failed on another host.
    """
    hosts = Hosts()
    with jax.set_mesh(None):  # Each device works by itself.
        write(
            *hosts.each(lambda: (files.directory(path), contents_of(tree, hosts.is_first))), hosts
        )
