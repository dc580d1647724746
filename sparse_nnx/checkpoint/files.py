"""The files of a checkpoint: a manifest, and a generation of parts. Each has a checksum."""

import collections
import concurrent.futures
import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash
from etils import epath

FORMAT = "sparse_nnx"
VERSION = 2
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
_THREADS = 4

Record: TypeAlias = dict[str, Any]
"""The manifest, or an entry in it."""

Result = TypeVar("Result")


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def directory(path: epath.PathLike) -> epath.Path:
    """A user's path, made absolute."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the directory, got a {type(path).__name__}.")
    scheme, has_scheme, _ = str(path).partition("://")
    if has_scheme and scheme != "gs":
        raise ValueError(
            f"A checkpoint is in a directory or on gs://, and can't be at {path}. Mount the store, "
            "or save to a directory and copy that."
        )
    folder = epath.Path(path)
    return folder if is_remote(folder) else folder.expanduser().resolve()


def in_threads(tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """The tasks' results, in order. Only a few run ahead, which bounds their memory."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        running: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) == _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _write(path: epath.Path, *chunks: bytes | memoryview) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(bytes(chunk) if is_remote(path) else chunk)
        if not is_remote(path):  # The data must be on disk before the older data is deleted.
            file.flush()
            os.fsync(file.fileno())


@dataclasses.dataclass(frozen=True)
class Generation:
    """The directory that holds one save's parts.

    Attributes:
      nonce: differs from save to save. It seeds the checksums together with a part's name, so that
        a part from another place or save is noticed.
    """

    folder: epath.Path
    nonce: str

    def _checksum(self, name: str, data: memoryview) -> bytes:
        return xxhash.xxh3_64_digest(
            data, xxhash.xxh3_64_intdigest(f"{self.nonce}/{name}".encode())
        )

    def write(self, name: str, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        _write(self.folder / name, data, self._checksum(name, data))

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
        """A part, or an error that says that `what` is damaged."""
        file, size = self.folder / name, math.prod(shape) * dtype.itemsize
        try:
            data = memoryview(file.read_bytes())
        except FileNotFoundError as error:
            raise damaged(what, f"{file} is missing") from error
        if len(data) != size + 8:
            raise damaged(what, f"{file} is truncated, or too long")
        if self._checksum(name, data[:size]) != data[size:]:
            raise damaged(what, f"{file} is corrupt (wrong checksum)")
        return np.frombuffer(data[:size], dtype).reshape(shape)


def damaged(what: str, cause: str) -> ValueError:
    return ValueError(f"Can't restore {what}: {cause}. Restore another copy, or an earlier save.")


def _manifest_checksum(manifest: Record) -> str:
    rest = {key: x for key, x in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())


def commit(folder: epath.Path, generation: Generation, contents: Record) -> None:
    """Makes a generation the checkpoint in `folder`, in one atomic step."""
    header = {"format": FORMAT, "version": VERSION}
    manifest = header | {"data": generation.folder.name, "nonce": generation.nonce} | contents
    manifest["checksum"] = _manifest_checksum(manifest)
    _write(folder / DRAFT, json.dumps(manifest, indent=1).encode())
    (folder / DRAFT).replace(folder / MANIFEST)


def read_manifest(folder: epath.Path) -> Record:
    """The manifest, if it is whole and this release can read it."""
    file = folder / MANIFEST
    if not file.exists():
        raise FileNotFoundError(
            f"No checkpoint at {folder}: it has no {MANIFEST}. Check the path; a first save that "
            "was interrupted leaves none."
        )
    try:
        manifest = json.loads(file.read_bytes())
        name, version = manifest["format"], int(manifest["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated, corrupt or not a sparse_nnx manifest.") from error
    if name != FORMAT:
        raise ValueError(f"{file} is corrupt, or not a sparse_nnx manifest.")
    if version > VERSION:
        raise ValueError(
            f"The checkpoint at {folder} has format version {version}, newer than version "
            f"{VERSION}, which this release reads. Upgrade sparse-nnx."
        )
    has_checksum = version != 1 or "checksum" in manifest
    if has_checksum and manifest.get("checksum") != _manifest_checksum(manifest):
        raise damaged("the manifest", f"{file} is corrupt (wrong checksum)")
    return manifest
