"""The cache of `restore(mapped=)`: each shard of a frozen stack as a file, laid out as in memory.

A file's name is a digest of the checkpoint and the layout, and its last bytes repeat that, which
proves the file ours. Before them is a note of its checkpoint, so that the file can be deleted when
that is gone. It gets its name only once it is whole. It also gets a fixed modification time, so
that a later write to it shows without a read of the whole file.
"""

import contextlib
import dataclasses
import functools
import json
import mmap
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
import xxhash

from sparse_nnx._types import Stored
from sparse_nnx.checkpoint import locks
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.ops.parts import Builder, converted, padded_to_power_of_two
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack, Table

_LAYOUT_VERSION = 2  # It goes up whenever `Storage` or `Placement` move a byte.
_MODIFIED_NS = 10**18
_NAME = re.compile(r"([0-9a-f]{32})\.(rows|draft)")
_NOTE_BYTES = 2**15


class _ShardFile:
    """One shard's file, and the draft in which it is built unless it is there already."""

    def __init__(self, cache: "Cache", description: object, storage: Storage, rows: int) -> None:
        folder, self._note = cache.folder, json.dumps([cache.source, cache.checksum]).encode()
        self._digest = xxhash.xxh3_128_hexdigest(repr((_LAYOUT_VERSION, description)).encode())
        self._path, self._storage, self._rows = folder / f"{self._digest}.rows", storage, rows
        self._size = storage.nbytes(rows)
        self.draft = None if self._is_whole() else self._start()

    def _is_whole(self) -> bool:
        if not self._path.exists() or self._path.stat().st_mtime_ns != _MODIFIED_NS:
            return False
        with self._path.open("rb") as file:
            file.seek(self._size + _NOTE_BYTES)
            return file.read(2 * len(self._digest)) == self._digest.encode()

    def _start(self) -> np.memmap:
        storage = self._storage
        with (draft := self._path.with_suffix(".draft")).open("wb") as file:
            file.seek(self._size)
            file.write(self._note.ljust(_NOTE_BYTES) + self._digest.encode())
            file.flush()
            if hasattr(os, "posix_fallocate"):  # Then a full disk raises here, and no signal later.
                os.posix_fallocate(file.fileno(), 0, self._size)
        rows = np.memmap(
            draft, storage.dtype, "r+", shape=storage.decoded_shape(self._rows, storage.stride)
        )
        # Where Linux can cache the file in huge pages, it is built faster and lookups miss the TLB
        # less.
        with contextlib.suppress(AttributeError, OSError):
            cast(mmap.mmap, rows.base).madvise(mmap.MADV_HUGEPAGE)
        return rows

    def mapped(self) -> np.ndarray:
        """The stored array, read-only."""
        if self.draft is not None:
            self.draft.flush()
            self.draft, draft = None, self._path.with_suffix(".draft")
            os.utime(draft, ns=(_MODIFIED_NS, _MODIFIED_NS))
            draft.replace(self._path)
        storage = self._storage
        return np.asarray(
            np.memmap(self._path, storage.dtype, "r", shape=storage.shape(self._rows))
        )


class _FileBuilder(Builder):
    """Fills the files that are missing, in place of arrays."""

    def __init__(self, stack: Stack, storage: Storage, cache: "Cache", description: object) -> None:
        self._lay_out(stack, storage, ())
        if (platform := self._devices[0].platform) != "cpu":
            raise ValueError(
                f"mapped= serves from a CPU, but stack {stack.name!r} is on a {platform}. Leave it "
                f"out, or set JAX_PLATFORMS=cpu."
            )
        self._files = {
            x: _ShardFile(cache, (description, x), storage, stack.shard_rows)
            for x in set(self._numbers)
        }

    def wants(self, table: Table, ids: range) -> bool:
        return any(x.draft is not None for x in self._files.values()) and super().wants(table, ids)

    def _write(
        self, i: int, table: Table, source: Storage, member: int, ids: np.ndarray, rows: np.ndarray
    ) -> None:
        if (draft := self._files[self._numbers[i]].draft) is not None:
            packed = converted(source, self._storage, table.bounds, padded_to_power_of_two(rows))
            draft[self._stack.placement(table).row_of(ids)] = np.asarray(packed)[: len(ids)]

    def finish(self) -> Stored:
        arrays = {number: file.mapped() for number, file in self._files.items()}
        pairs = zip(self._numbers, self._devices, strict=True)
        self._shards = [jax.device_put(arrays[x], device, may_alias=True) for x, device in pairs]
        return super().finish()


def _note_of(file: pathlib.Path) -> bytes | None:
    """The note in one of our files, or `None` for anybody else's file."""
    name = _NAME.fullmatch(file.name)
    if name is None or file.is_symlink() or not file.is_file():
        return None
    with file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size - _NOTE_BYTES - len(name[1])))
        tail = opened.read()
    return tail[: -len(name[1])] if tail.endswith(name[1].encode()) else None


@dataclasses.dataclass(frozen=True)
class Cache:
    """A directory of mapped files, for one checkpoint.

    Attributes:
      source: the checkpoint's path.
      checksum, nonce: its manifest's.
    """

    folder: pathlib.Path
    source: str
    checksum: str
    nonce: str

    def locked(self) -> contextlib.AbstractContextManager[bool]:
        """Servers that start together take turns, so the first builds the files for all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return locks.saving(self.folder)

    def remove_stale(self, checksum_at: Callable[[str], str]) -> None:
        """Deletes the files of checkpoints that have been replaced or deleted.

        They would keep erased rows. A server that has one mapped keeps its pages until it stops.
        """
        checksum_at = functools.cache(checksum_at)

        def is_stale(note: bytes) -> bool:
            try:
                source, checksum = json.loads(note)
            except (ValueError, TypeError):  # Its layout is an earlier one.
                return True
            return checksum != self.checksum and checksum != checksum_at(source)

        with self.locked():
            for file in self.folder.iterdir():
                with contextlib.suppress(OSError):  # The directory may be read-only.
                    note = _note_of(file)
                    if note is not None and is_stale(note):
                        file.unlink()

    def builder(self, stack: Stack, storage: Storage, saved: Sequence[Record]) -> Builder:
        """The builder of one of a stack's arrays, given the saved array of each of its tables."""
        places = [(x.rows, x.width, x.offset, x.rotation, x.bounds) for x in stack.tables]
        layout = places, stack.shards, stack.shard_rows, storage.kind, storage.stride
        return _FileBuilder(stack, storage, self, (self.checksum, self.nonce, saved, layout))
