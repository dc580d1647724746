"""The arguments and the handler that let Orbax's `CheckpointManager` keep our checkpoints."""

import asyncio
import contextlib
import dataclasses
import functools
import mmap

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import files, restoring, saving
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.version_2 import Contents, Fetch

_LEAST_MAPPED_BYTES = 2**16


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


class Handler(ocp.AsyncCheckpointHandler):
    """Writes the format of `snx.save` in the directory that Orbax gives it."""

    def save(self, directory: epath.Path, args: "SaveArgs") -> None:
        saving.save(directory, args.tree)

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[ocp.future.Future]:
        def snapshot() -> tuple[epath.Path, Contents]:
            """The next step donates the arrays, so every part is copied to the host now."""
            folder, contents = files.directory(directory), saving.contents_of(args.tree)
            tasks = [functools.partial(_hold, fetch) for fetch in contents.parts.values()]
            for name, array in zip(contents.parts, files.in_threads(tasks), strict=True):
                contents.parts[name] = array.view
            return folder, contents

        hosts = Hosts()
        with jax.set_mesh(None):
            folder, contents = hosts.each(snapshot)

        async def write() -> None:
            try:
                await asyncio.to_thread(saving.write, folder, contents, hosts)
            finally:
                contents.parts.clear()  # Orbax keeps the future until the next save.

        return [ocp.future.CommitFutureAwaitingContractedSignals(write(), name="sparse_nnx")]

    def restore(self, directory: epath.Path, args: "RestoreArgs | None" = None) -> PyTree:
        if args is None:
            raise TypeError("Restore this checkpoint with args=snx.RestoreArgs(like).")
        return restoring.restore(directory, args.like, strict=args.strict)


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
      like, strict: as for `snx.restore`.
    """

    like: PyTree
    strict: bool = True
