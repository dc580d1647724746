"""Paths in object stores. obstore does all their I/O, and caches nothing."""

import contextlib
import dataclasses
import datetime
import io
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_URL = re.compile(r"((?:s3|gs|az)://[^/]+)(?:/(.*))?", re.DOTALL)
_LARGEST_SINGLE_PUT = 64 * 2**20
_ATTEMPTS, _SECONDS_TO_REPEAT = 8, 20
_CLIENT_OPTIONS: Any = {
    "allow_http": True,  # It takes an endpoint that the user has set to http://.
    "timeout": "1h",  # For a whole request, which may move a dense leaf of gigabytes.
    "read_timeout": "5m",
}

Result = TypeVar("Result")


class Listed(NamedTuple):
    """An object, by its name below the listed path."""

    name: str
    size: int
    modified: datetime.datetime


class ChangedError(OSError):
    """A conditional write found another version of the object than it expected."""


@dataclasses.dataclass(frozen=True)
class ObjectPath:
    """An object, or a prefix that stands for a folder. It has the few methods of `pathlib` in use.

    Attributes:
      bucket: such as `s3://bucket`.
      key: without a slash at either end.
    """

    bucket: str
    key: str
    store: Any = dataclasses.field(compare=False, repr=False)

    @classmethod
    def parse(cls, url: str) -> "ObjectPath":
        """Credentials and endpoints come from each store's usual environment variables."""
        parts = _URL.fullmatch(url)
        if parts is None:
            raise ValueError(
                f"{url} is not in a bucket on s3://, gs:// or az://. For another store, copy the "
                "files to or from a local directory. Give a local path as a string or a "
                "pathlib.Path, since epath takes /hf/... for a URL."
            )
        try:
            from obstore.store import from_url
        except ModuleNotFoundError as error:
            raise ImportError(
                f"{url} needs obstore. Run: pip install 'sparse-nnx[stores]'"
            ) from error
        path = cls(parts[1], (parts[2] or "").strip("/"), None)
        store = path._request(lambda: from_url(path.bucket, client_options=_CLIENT_OPTIONS))
        return dataclasses.replace(path, store=store)

    def __truediv__(self, name: str) -> "ObjectPath":
        return dataclasses.replace(self, key=f"{self.key}/{name}".strip("/"))

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def _request(self, send: Callable[[], Result]) -> Result:
        """Raises as a file system would.

        obstore does not repeat a listing or a conditional write whose connection broke. All our
        requests are safe to repeat, so this does.
        """
        from obstore import exceptions

        deadline = time.monotonic() + _SECONDS_TO_REPEAT
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                return send()
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
                raise ChangedError(f"{self} has changed.") from error
            except exceptions.NotFoundError as error:
                raise FileNotFoundError(f"There is no {self}.") from error
            except exceptions.BaseError as error:
                cause = str(error).partition("\n\nDebug source")[0]
                if not ("HTTP error" in cause and attempts_left and time.monotonic() < deadline):
                    break
        raise OSError(
            f"A request for {self} failed. Check the bucket, and the credentials, region and "
            f"endpoint in the environment. {cause}"
        )

    def version(self) -> dict[str, str] | None:
        """What tells this object from earlier and later ones, or `None` if there is none."""
        try:
            found = self._request(lambda: self.store.head(self.key))
        except FileNotFoundError:
            return None
        return {name: found[name] for name in ("e_tag", "version") if found[name]}

    def exists(self) -> bool:
        return bool(self.key) and self.version() is not None

    def size(self) -> int:
        return self._request(lambda: self.store.head(self.key))["size"]

    def read_bytes(self) -> bytes:
        return bytes(self._request(lambda: self.store.get(self.key).bytes()))

    def read_range(self, start: int, size: int) -> memoryview:
        """Fewer bytes if the object ends within the range."""
        data = self._request(lambda: self.store.get_range(self.key, start=start, length=size))
        return memoryview(data)

    def open(self, mode: str = "rb") -> io.RawIOBase:
        return _Reader(self, self.size())

    def write(self, data: bytes) -> None:
        is_large = len(data) > _LARGEST_SINGLE_PUT
        options = {"use_multipart": is_large, "chunk_size": 2**24, "max_concurrency": 4}
        self._request(lambda: self.store.put(self.key, data, **options))

    def replace_version(self, version: dict[str, str] | None, data: bytes) -> None:
        """Writes atomically if `version()` still gives `version`, or raises `ChangedError`.

        It may also raise that because its own first attempt succeeded, and the answer was lost.
        """
        options = {"mode": version or "create", "use_multipart": False}
        self._request(lambda: self.store.put(self.key, data, **options))

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda: self.store.delete(self.key))

    def _listed(self, objects: list[dict[str, Any]]) -> list[Listed]:
        prefix = f"{self.key}/".lstrip("/")
        below = [x for x in objects if x["path"].startswith(prefix)]  # Not a folder's placeholder.
        return [Listed(x["path"][len(prefix) :], x["size"], x["last_modified"]) for x in below]

    def children(self) -> tuple[list[Listed], list[str]]:
        """The objects directly below this prefix, and the names of the folders there."""
        found = self._request(lambda: self.store.list_with_delimiter(self.key or None))
        folders = [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]]
        return self._listed(found["objects"]), folders

    def descendants(self) -> list[Listed]:
        return self._listed(self._request(lambda: self.store.list(self.key or None).collect()))


class _Reader(io.RawIOBase):
    """An object as a file, with a request for each read."""

    def __init__(self, path: ObjectPath, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        data = bytes(self._path.read_range(self._position, size)) if size > 0 else b""
        self._position += len(data)
        return data


def is_url(path: str) -> bool:
    """Raises for a URL that has been made a `pathlib.Path`, which would name a local folder."""
    if re.match(r"(gs|s3|az|hf):/(?!/)", path):
        raise ValueError(f"{path} is a URL that pathlib has cut a slash from. Pass it as a string.")
    return "://" in path
