"""Advisory locks on directories, which keep saves and restores out of each other's way.

They leave no file behind, and end with their process. Object stores and some network file systems
have none. There a restore starts again if its checkpoint is replaced, and a save raises if another
overtakes it.
"""

import contextlib
import fcntl
import os
import pathlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from sparse_nnx.checkpoint.files import Path


@contextlib.contextmanager
def _lock(folder: Path, operation: int) -> Iterator[bool]:
    """Gives false only if the operation may not wait, and somebody else holds the lock."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            if isinstance(folder, pathlib.Path):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, operation)
        except BlockingIOError:
            is_free = False
        except OSError:  # The directory is gone, or its file system has no locks.
            pass
        yield is_free


def saving(folder: Path) -> AbstractContextManager[bool]:
    """Waits until no other save is writing to a checkpoint's directory."""
    return _lock(folder, fcntl.LOCK_EX)


def reading(generation: Path) -> AbstractContextManager[bool]:
    """Keeps saves from deleting a generation."""
    return _lock(generation, fcntl.LOCK_SH)


def unless_read(generation: Path) -> AbstractContextManager[bool]:
    """Tells whether no restore is reading a generation, and if so keeps new ones waiting."""
    return _lock(generation, fcntl.LOCK_EX | fcntl.LOCK_NB)
