"""Makes a module's method from one of `EmbeddingTables`. An `Embed` supplies its table's name."""

from collections.abc import Callable
from typing import Any, TypeVar

from sparse_nnx.tables.tables import EmbeddingTables

Result = TypeVar("Result")


def _named_as(method: Callable[..., object], new: Callable[..., Result]) -> Callable[..., Result]:
    """`functools.wraps` would also give it a signature with `name`, which NNX transforms check."""
    new.__name__, new.__doc__ = method.__name__, method.__doc__
    return new


def reads(method: Callable[..., Result]) -> Callable[..., Result]:
    def read(module: Any, *args: Any, **kwargs: Any) -> Result:
        return method(module.embedding.get_value(), *module._names(), *args, **kwargs)

    return _named_as(method, read)


def writes(method: Callable[..., EmbeddingTables]) -> Callable[..., None]:
    """The module changes in place, where the tables would give new ones."""

    def write(module: Any, *args: Any, **kwargs: Any) -> None:
        module.embedding.set_value(reads(method)(module, *args, **kwargs))

    return _named_as(method, write)
