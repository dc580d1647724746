"""The arguments and the handler that let Orbax's `CheckpointManager` keep our checkpoints."""

import asyncio
import contextlib
import dataclasses
import functools
import mmap
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import files, journals, restoring, saving
from sparse_nnx.checkpoint.contents import Contents, Fetch
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.inventory import Inventory

_LEAST_MAPPED_BYTES = 2**16
_SECONDS_FOR_FIRST_HOST = 15


def _hold(fetch: Fetch) -> np.ndarray:
    """Fetches a part into host memory that goes back to the system once it is dropped.

    `malloc` would keep it for the thread that asked, and the process would grow with every save.
    """
    part = fetch()
    if part.nbytes < _LEAST_MAPPED_BYTES:
        return part
    memory = mmap.mmap(-1, part.nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages, if any, fill sooner.
        memory.madvise(mmap.MADV_HUGEPAGE)
    held = np.ndarray(part.shape, part.dtype, memory)
    held[...] = part
    return held


def _processes_of(tree: PyTree) -> list[int]:
    """The processes whose devices hold a tree. For one that spans no others, just this one."""
    meshes = [item.mesh for item in Inventory(tree).items if item.stacks]
    meshes += [getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(tree)]
    concrete = {mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)}
    spanned = {device.process_index for mesh in concrete for device in mesh.devices.flat}
    return sorted(spanned) or [jax.process_index()]


def _is_written_by_another_host(directory: files.Path) -> bool:
    """Whether the first host saves this tree, of which each host has its own copy."""
    deadline = time.monotonic() + _SECONDS_FOR_FIRST_HOST * (jax.process_index() > 0)
    while time.monotonic() < deadline:
        if journals.names_in(directory):
            return True
        time.sleep(0.1)
    return False


class Handler(ocp.AsyncCheckpointHandler):
    """Writes the format of `snx.save` in the directory that Orbax gives it.

    Orbax does not tell a handler its `active_processes`, so the hosts that wait for each other
    are those whose devices hold the tree.
    """

    def _start(self, directory: epath.Path, tree: PyTree, copies: bool) -> Callable[[], None]:
        """Returns the function that writes the tree. With `copies`, it needs the tree no more."""
        hosts = Hosts(processes := _processes_of(tree))

        def prepare() -> tuple[files.Path, Contents]:
            path, contents = files.directory(directory), saving.contents_of(tree, hosts.is_first)
            tasks = [functools.partial(_hold, x) for x in contents.parts.values() if copies]
            for name, array in zip(contents.parts, files.in_threads(tasks), strict=copies):
                contents.parts[name] = array.view
            return path, contents

        def write() -> None:
            try:
                if len(processes) > 1 or not _is_written_by_another_host(path):
                    saving.write(path, contents, hosts)
            finally:
                contents.parts.clear()  # Orbax keeps this function until the next save.

        with jax.set_mesh(None):
            path, contents = hosts.each(prepare)
        return write

    def save(self, directory: epath.Path, args: "SaveArgs") -> None:
        write = self._start(directory, args.tree, copies=False)
        with jax.set_mesh(None):
            write()

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[ocp.future.Future]:
        # The next step donates the arrays, so every part is copied to the host now.
        writing = asyncio.to_thread(self._start(directory, args.tree, copies=True))
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing, name="sparse_nnx")]

    def restore(self, directory: epath.Path, args: "RestoreArgs | None" = None) -> PyTree:
        if args is None:
            raise TypeError("Restore this checkpoint with args=snx.RestoreArgs(like).")
        hosts = Hosts(_processes_of(args.like))
        source = restoring.Source(rename=args.rename)
        return restoring.restore_on(hosts, directory, args.like, args.strict, source)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class SaveArgs(ocp.args.CheckpointArgs):
    """`args=` for `CheckpointManager.save`, alone or in an `ocp.args.Composite`.

    A background save first copies this host's share of the tree to host memory.

    Attributes:
      tree: as for `snx.save`.
    """

    tree: PyTree


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """`args=` for `CheckpointManager.restore`.

    Attributes:
      like, strict, rename: as for `snx.restore`.
    """

    like: PyTree
    strict: bool = True
    rename: Mapping[str, str | None] | None = None
