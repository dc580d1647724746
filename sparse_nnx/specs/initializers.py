"""The library's own initializers."""

import abc
import copy
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparse_nnx import _checks
from sparse_nnx._tensors import as_sliceable
from sparse_nnx._types import ArrayInput, Key
from sparse_nnx.specs.threefry import unrolled


class RowInitializer(abc.ABC):
    """An initializer that can make any row by itself, so a table is filled in small chunks."""

    @abc.abstractmethod
    def row(self, key: Key, index: jax.Array, width: int) -> jax.Array:
        """Logical row `index`, of `width` columns, of the table whose random key is `key`."""

    def __call__(self, key: Key, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        rows = jax.vmap(lambda index: self.row(key, index, shape[1]))(jnp.arange(shape[0]))
        return rows.astype(dtype)


@dataclasses.dataclass(frozen=True)
class ScaledNormal(RowInitializer):
    """The default: normal with variance `1 / D`, the distribution that `nnx.Embed` uses."""

    def row(self, key: Key, index: jax.Array, width: int) -> jax.Array:
        own = jax.random.fold_in(unrolled(key), index)
        return jax.random.normal(own, (width,), jnp.float32) / width**0.5


@dataclasses.dataclass(frozen=True)
class RowIdInitializer(RowInitializer):
    """Fills logical row `i` with `offset + i`. Float32 is exact up to 2**24.

    >>> snx.RowIdInitializer(offset=5)(None, (2, 2), jnp.int32).tolist()
    [[5, 5], [6, 6]]
    """

    offset: int = 0

    def __post_init__(self) -> None:
        _checks.number("RowIdInitializer", "offset", self.offset)

    def row(self, key: Key, index: jax.Array, width: int) -> jax.Array:
        return jnp.full((width,), index.astype(jnp.float32) + float(self.offset))

    def __call__(
        self, key: Key | None, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        """Returns an array of that `shape` and `dtype` whose rows count up. `key` is not used."""
        return jax.lax.broadcasted_iota(dtype, tuple(shape), 0) + jnp.asarray(self.offset, dtype)


def is_sliceable(x: object) -> bool:
    """Whether `x` is an array of any library, such as a `np.memmap` or an HDF5 dataset."""
    x = as_sliceable(x)
    return hasattr(x, "shape") and hasattr(x, "__getitem__")


class Pretrained:
    """An array given where an initializer is expected. Two are equal if they hold one object.

    One that was `released` is known only by its shape.
    """

    def __init__(self, weights: ArrayInput) -> None:
        self.weights, self.shape = weights, tuple(as_sliceable(weights).shape)

    def released(self) -> "Pretrained":
        """A copy without the array, for tables to keep: they would otherwise hold it for ever."""
        released = copy.copy(self)
        released.weights = None
        return released

    def __call__(
        self, key: Key | None, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        return jnp.asarray(self.array(), dtype)

    def array(self) -> ArrayInput:
        if self.weights is None:
            raise ValueError(
                "tables.features does not keep pretrained weights. Initialize from the features "
                "that you made, or copy the weights over with get_table and set_table."
            )
        return as_sliceable(self.weights)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pretrained) or self.shape != other.shape:
            return False
        return self.weights is other.weights or self.weights is None or other.weights is None

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"<weights of shape {self.shape}>"


@dataclasses.dataclass(frozen=True)
class Unpicklable:
    """Stands for an initializer that was left out of a pickle."""

    def __call__(self, key: Key, shape: Sequence[int]) -> NoReturn:
        raise ValueError(
            "This table's initializer could not be pickled with it. Pass reset_rows an "
            "initializer=, or make the model again and load it with snx.restore."
        )


def name_words(name: str) -> np.ndarray:
    """A table's name as two uint32."""
    return np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")


def table_key(key: Key, words: np.ndarray | jax.Array) -> jax.Array:
    """The key of the table whose name gave `words`, whatever its neighbours or place."""
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])
