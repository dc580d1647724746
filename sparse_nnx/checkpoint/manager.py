"""The arguments and the handler that let Orbax's `CheckpointManager` keep our checkpoints."""

import asyncio
import dataclasses

import jax
import orbax.checkpoint as ocp
from etils import epath

from sparse_nnx._types import PyTree
from sparse_nnx.checkpoint import files, restoring, saving
from sparse_nnx.checkpoint.hosts import Hosts
from sparse_nnx.checkpoint.version_2 import Contents


class Handler(ocp.AsyncCheckpointHandler):
    """Writes the format of `snx.save` in the directory that Orbax gives it."""

    def save(self, directory: epath.Path, args: "SaveArgs") -> None:
        saving.save(directory, args.tree)

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[ocp.future.Future]:
        def snapshot() -> tuple[epath.Path, Contents]:
            """The next step donates the arrays, so every part is copied to the host now."""
            folder, contents = files.directory(directory), saving.contents_of(args.tree)
            for name, array in zip(
                contents.parts, files.in_threads(contents.parts.values()), strict=True
            ):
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
