"""Makes a module's method from one of `EmbeddingTables`. An `Embed` supplies its table's name."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from sparse_nnx.tables.tables import EmbeddingTables

Result = TypeVar("Result")


def reads(method: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def read(module: Any, *args: Any, **kwargs: Any) -> Result:
        return method(module.embedding.get_value(), *module._names(), *args, **kwargs)

    return read


def writes(method: Callable[..., EmbeddingTables]) -> Callable[..., None]:
    """The module changes in place, where the tables would give new ones."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def write(module: Any, *args: Any, **kwargs: Any) -> None:
        module.embedding.set_value(reads(method)(module, *args, **kwargs))

    return write
