"""Small operations on sizes and arrays that every layer uses."""

from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int32

from sparse_nnx._types import PyTree

_CHUNK = 256
# These weigh a part's fixed cost against its padding, for which even a few ids pay.
_SMALLEST_PART, _LARGEST_PART, _PARTS_AN_ARRAY = 2**11, 2**15, 64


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


def once_if(flag: Array, change: Callable[[PyTree], PyTree], arrays: PyTree) -> PyTree:
    """`change(arrays)` if the flag is true. A loop works in place, where a `cond` may copy."""
    return jax.lax.while_loop(
        lambda state: state[0], lambda state: (state[0] & False, change(state[1])), (flag, arrays)
    )[1]


def sum_segments(
    x: Float[Array, "n width"], segments: Int32[Array, " n"], count: int
) -> Float[Array, "count width"]:
    """`segment_sum` for non-decreasing segments, about as accurate as `jnp.sum` for long ones.

    `segment_sum` adds one value at a time, so its error grows with a segment's length. Here each
    chunk that lies inside one segment is summed first, and then those sums likewise.
    """
    chunks, width = x.shape[0] // _CHUNK, x.shape[1]
    if jax.export.is_symbolic_dim(chunks) or chunks < 2:
        return jax.ops.segment_sum(x, segments, count, indices_are_sorted=True)
    size = chunks * _CHUNK
    first, last = segments[:size:_CHUNK], segments[_CHUNK - 1 : size : _CHUNK]
    inside = first == last
    sums = jnp.where(inside[:, None], x[:size].reshape(chunks, _CHUNK, width).sum(axis=1), 0)
    summed = pad_to(jnp.repeat(inside, _CHUNK), (len(x),))
    rest = jnp.where(summed[:, None], 0, x)
    return sum_segments(sums, first, count).at[segments].add(rest, indices_are_sorted=True)


def in_equal_parts(ids: np.ndarray, rows: int, most: int) -> Iterator[np.ndarray]:
    """Some ids of an array that has `rows`, in parts of at most `most`, padded with -1.

    The size follows from `rows` alone, so another number of ids compiles nothing new.
    """
    size = min(most, rows, _LARGEST_PART, max(_SMALLEST_PART, rows // _PARTS_AN_ARRAY))
    for start in range(0, len(ids), size):
        part = ids[start : start + size]
        yield np.pad(part, (0, size - len(part)), constant_values=-1)


def over_members(function: Callable[..., PyTree], batch_axes: int) -> Callable[..., PyTree]:
    """Maps a function over the leading axes that `vmap` gave its arguments, as in an ensemble."""
    for _ in range(batch_axes):
        function = jax.vmap(function)
    return function
