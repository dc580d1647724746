"""The files of a checkpoint: a manifest, and a generation of parts. Each has a checksum."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash
from etils import epath

FORMAT = "sparse_nnx"
VERSION = 4
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
DELTA = "delta"
"""The entry that only a delta's manifest has."""

MAX_MANIFEST_BYTES = 2**28
MAX_MANIFEST_DEPTH = 64
_THREADS = 4

Path: TypeAlias = pathlib.Path | epath.Path
"""A local path, or one on `gs://`. `epath` would take a local `/gs/x` or `/hf/x` for a URL."""

Record: TypeAlias = dict[str, Any]
"""The manifest, or an entry in it."""

Result = TypeVar("Result")


class NewerFormatError(ValueError):
    """A manifest states a format version that this release can't read.

    Attributes:
      is_intact: whether its checksum holds. If not, the version may be what is damaged.
    """

    is_intact: bool = True


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def is_link(path: Path) -> bool:
    return not is_remote(path) and os.path.islink(path)


def directory(path: epath.PathLike) -> Path:
    """A user's path, made absolute."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the directory, got a {type(path).__name__}.")
    text = os.fspath(path)
    if text.startswith("gs://"):
        return epath.Path(text)
    if re.match(r"(gs|s3|az|hf):/(?!/)", text):
        raise ValueError(f"{text} is a URL that pathlib has cut a slash from. Pass it as a string.")
    if "://" in text:
        raise ValueError(
            f"A checkpoint is in a directory or on gs://, and can't be at {path}. Save to a local "
            "directory and upload that, or download the checkpoint and restore the copy. Give a "
            "local path as a string or a pathlib.Path, since epath takes /hf/... for a URL."
        )
    return pathlib.Path(text).expanduser().resolve()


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


def write_file(path: Path, *chunks: bytes | memoryview) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(bytes(chunk) if is_remote(path) else chunk)
        if not is_remote(path):  # The data must be on disk before the older data is deleted.
            file.flush()
            os.fsync(file.fileno())


def _size_of(file: Path) -> int:
    return epath.Path(file).stat().length if is_remote(file) else os.path.getsize(file)


def _sync_directory(folder: Path) -> None:
    """Puts a directory's list of files on disk, where its file system can."""
    if not is_remote(folder):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)


@dataclasses.dataclass(frozen=True)
class Generation:
    """The directory that holds one save's parts.

    Attributes:
      nonce: differs from save to save. It seeds the checksums together with a part's name, so that
        a part from another place or save is noticed.
    """

    folder: Path
    nonce: str

    def _checksum(self, name: str, data: memoryview) -> bytes:
        return xxhash.xxh3_64_digest(
            data, xxhash.xxh3_64_intdigest(f"{self.nonce}/{name}".encode())
        )

    def write(self, name: str, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        write_file(self.folder / name, data, self._checksum(name, data))

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
        """A part, or an error that says that `what` is damaged."""
        file, size = self.folder / name, math.prod(shape) * dtype.itemsize
        try:
            data = memoryview(file.read_bytes() if _size_of(file) == size + 8 else b"")
        except FileNotFoundError as error:
            raise damaged(what, f"{file} is missing") from error
        if len(data) != size + 8:
            raise damaged(what, f"{file} is truncated, or too long")
        if self._checksum(name, data[:size]) != data[size:]:
            raise damaged(what, f"{file} is corrupt (wrong checksum)")
        return np.frombuffer(data[:size], dtype).reshape(shape)


def damaged(what: str, cause: str) -> ValueError:
    return ValueError(f"Can't restore {what}: {cause}. Restore another copy, or an earlier save.")


def checksum_of(manifest: Record) -> str:
    """The checksum of a JSON record's fields, other than its `checksum`."""
    rest = {key: x for key, x in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())


def commit(folder: Path, generation: Generation, contents: Record) -> None:
    """Makes a generation the checkpoint in `folder`, in one atomic step."""
    header = {"format": FORMAT, "version": VERSION}
    manifest = header | {"data": generation.folder.name, "nonce": generation.nonce} | contents
    manifest["checksum"] = checksum_of(manifest)
    text = json.dumps(manifest, indent=1).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The tree needs a manifest of {len(text):,} bytes, above the limit of "
            f"{MAX_MANIFEST_BYTES:,}. Put its long lists of numbers, and long texts, in arrays."
        )
    write_file(generation.folder / DRAFT, text)
    _sync_directory(generation.folder)
    (generation.folder / DRAFT).replace(str(folder / MANIFEST))
    _sync_directory(folder)


def _depth(value: object) -> int:
    """How deeply the lists and objects of a JSON value are nested."""
    level, depth = [value], 0
    while level := [x for x in level if isinstance(x, list | dict)]:
        level = [y for x in level for y in (x.values() if isinstance(x, dict) else x)]  # type: ignore[attr-defined]
        depth += 1
    return depth


def read_manifest(folder: Path) -> Record:
    """The manifest, if it is whole and this release can read it."""
    file = folder / MANIFEST
    if not file.exists():
        raise FileNotFoundError(
            f"No checkpoint at {folder}: it has no {MANIFEST}. Check the path; a first save that "
            "was interrupted leaves none."
        )
    if _size_of(file) > MAX_MANIFEST_BYTES:
        raise damaged("the manifest", f"{file} is above the limit of {MAX_MANIFEST_BYTES:,} bytes")
    too_deep = f"{file} is nested more than {MAX_MANIFEST_DEPTH} deep, which no save writes"
    try:
        manifest = json.loads(file.read_bytes())
        name, version = manifest["format"], int(manifest["version"])
    except RecursionError:
        raise damaged("the manifest", too_deep) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated, corrupt or not a sparse_nnx manifest.") from error
    if _depth(manifest) > MAX_MANIFEST_DEPTH:
        raise damaged("the manifest", too_deep)
    if name != FORMAT:
        raise ValueError(f"{file} is corrupt, or not a sparse_nnx manifest.")
    is_intact = manifest.get("checksum") == checksum_of(manifest)
    if version > VERSION:
        newer = NewerFormatError(
            f"The checkpoint at {folder} has format version {version}, newer than version "
            f"{VERSION}, which this release reads. Upgrade sparse-nnx."
        )
        newer.is_intact = is_intact
        raise newer
    if not is_intact and (version != 1 or "checksum" in manifest):
        raise damaged("the manifest", f"{file} is corrupt (wrong checksum)")
    if not re.fullmatch(r"data-\d+", str(manifest.get("data"))):
        raise damaged("the manifest", f"{file} is corrupt (it names no generation)")
    return manifest
