"""Small operations on sizes and arrays that every layer uses."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import PyTree


def round_up(x: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `x`."""
    return -(-x // multiple) * multiple


def pad_to(x: Array, shape: Sequence[int], fill: float = 0) -> Array:
    """`x`, padded at the end of its leading axes up to `shape`."""
    extra = [want - have for want, have in zip(shape, x.shape, strict=False)]
    if not any(extra):
        return x
    extra += [0] * (x.ndim - len(extra))
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(0, n, 0) for n in extra])


def align(leading: Array, like: Array) -> Array:
    """`leading` with axes added at the end, to broadcast against the first axes of `like`."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def without_derivative(tree: PyTree, error: Exception) -> PyTree:
    """`tree`, except that `error` is raised if anything is differentiated through it."""

    def refuse(*_: object) -> NoReturn:
        raise error

    same = jax.custom_jvp(lambda tree: tree)
    same.defjvp(refuse)
    return same(tree)
