"""The files of a checkpoint: a manifest, and a generation of parts. Each has a checksum."""

import collections
import concurrent.futures
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash
from etils import epath

from sparse_nnx._stores import ObjectPath, is_url
from sparse_nnx.checkpoint import packs

FORMAT = "sparse_nnx"
VERSION = 4
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
DELTA = "delta"
"""The entry that only a delta's manifest has."""

MAX_MANIFEST_BYTES = 2**28
MAX_MANIFEST_DEPTH = 64
_THREADS = 4
_MOST_PREFETCHED_BYTES = 64 * 2**20

Path: TypeAlias = pathlib.Path | ObjectPath

Record: TypeAlias = dict[str, Any]
"""The manifest, or an entry in it."""

Result = TypeVar("Result")


class NewerFormatError(ValueError):
    """A manifest states a format version that this release can't read.

    Attributes:
      is_intact: whether its checksum holds. If not, the version may be what is damaged.
    """

    is_intact: bool = True


def directory(path: epath.PathLike) -> Path:
    """A user's path, made absolute."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the directory, got a {type(path).__name__}.")
    text = os.fspath(path)
    return ObjectPath.parse(text) if is_url(text) else pathlib.Path(text).expanduser().resolve()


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
    if isinstance(path, ObjectPath):
        path.write(b"".join(chunks))
        return
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())  # The data must be on disk before the older data is deleted.


def _size_of(file: Path) -> int:
    return file.size() if isinstance(file, ObjectPath) else os.path.getsize(file)


def _read_range(file: Path, start: int, size: int) -> memoryview:
    if isinstance(file, ObjectPath):
        return file.read_range(start, size)
    with file.open("rb") as opened:
        opened.seek(start)
        return memoryview(opened.read(size))


class Generation:
    """The directory that holds one save's parts.

    Args:
      nonce: differs from save to save. It seeds the checksums together with a part's name, so that
        a part from another place or save is noticed.
      packed: the manifest's `packs`, to read them.
    """

    def __init__(self, folder: Path, nonce: str, packed: Mapping[str, str] | None = None) -> None:
        self.folder, self.nonce, self._places = folder, nonce, packs.places(packed or {})
        # From a store, a few packs are read whole, and not with a request for each part.
        total = sum({x.file: x.file_size for x in self._places.values()}.values())
        self._prefetches = isinstance(folder, ObjectPath) and total <= _MOST_PREFETCHED_BYTES
        self._prefetched: dict[str, memoryview] = {}
        self._sizes: dict[str, int] = {}

    def _checksum(self, name: str, data: memoryview) -> bytes:
        return xxhash.xxh3_64_digest(
            data, xxhash.xxh3_64_intdigest(f"{self.nonce}/{name}".encode())
        )

    def write(self, file: str, parts: Mapping[str, np.ndarray]) -> None:
        """Writes a pack, or a part under its own name."""
        chunks: list[bytes | memoryview] = []
        for name, array in parts.items():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            chunks += [data, self._checksum(name, data)]
        write_file(self.folder / file, *chunks)

    def _read(self, place: packs.Place, size: int, is_packed: bool) -> memoryview:
        """Some bytes of a file, or none if the file has the wrong size."""
        file = self.folder / place.file
        if place.file not in self._sizes:
            self._sizes[place.file] = _size_of(file)
        if self._sizes[place.file] != place.file_size:
            return memoryview(b"")
        if not (is_packed and self._prefetches):
            return _read_range(file, place.start, size)
        if place.file not in self._prefetched:
            self._prefetched[place.file] = _read_range(file, 0, place.file_size)
        return memoryview(bytes(self._prefetched[place.file][place.start :][:size]))

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
        """A part, or an error that says that `what` is damaged."""
        size = math.prod(shape) * dtype.itemsize
        stored_size = size + packs.CHECKSUM_BYTES
        place = self._places.get(name, packs.Place(name, 0, stored_size))
        file = self.folder / place.file
        try:
            data = self._read(place, stored_size, name in self._places)
        except FileNotFoundError as error:
            raise damaged(what, f"{file} is missing") from error
        if len(data) != stored_size:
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


def manifest_text(generation: Generation, contents: Record) -> bytes:
    header = {"format": FORMAT, "version": VERSION}
    manifest = header | {"data": generation.folder.name, "nonce": generation.nonce} | contents
    manifest["checksum"] = checksum_of(manifest)
    text = json.dumps(manifest, indent=1).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The tree needs a manifest of {len(text):,} bytes, above the limit of "
            f"{MAX_MANIFEST_BYTES:,}. Put its long lists of numbers, and long texts, in arrays."
        )
    return text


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
