"""Packs the arrays of many features and stacks into one collective."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Shaped

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import Count, PyTree
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.plan import message_sizes
from sparse_nnx.inputs.batch import check_size

Collective: TypeAlias = Callable[[Array], Array]
"""Takes `[peers, length]`, and gives `[senders, length]`."""

_BYTES_WORTH_A_COLLECTIVE = 2**17
"""From this size for each peer, packing and unpacking take a CPU longer than one more message."""


def _as_words(arrays: Sequence[Array]) -> list[Array]:
    """Each array as `[peers, length]`, all of one type.

    That is an unsigned integer, unless they have a 32-bit type in common: XLA for CPUs would send
    bfloat16 as float32.
    """
    dtypes = {x.dtype for x in arrays}
    size = min(dtype.itemsize for dtype in dtypes)
    word = arrays[0].dtype if len(dtypes) == 1 and size == 4 else np.dtype(f"uint{8 * size}")
    return [x.reshape(len(x), math.prod(x.shape[1:])).view(word) for x in arrays]


def _like(words: Array, original: Array) -> Array:
    return words.view(original.dtype).reshape(len(words), *original.shape[1:])


def send_together(collective: Collective, tree: PyTree) -> PyTree:
    """Runs a collective once for all the arrays of a tree, whose first axes must be equal."""
    arrays, structure = jax.tree.flatten(tree)
    if not arrays:
        return tree
    words = _as_words(arrays)
    arrived = collective(jnp.concatenate(words, axis=1))
    parts = jax.lax.split(arrived, [x.shape[1] for x in words], axis=1)
    return jax.tree.unflatten(structure, map(_like, parts, arrays))


def send_large_apart(context: Context, collective: Collective, tree: PyTree) -> PyTree:
    """`send_together`, except that on a CPU each large array has a collective of its own."""
    arrays, structure = jax.tree.flatten(tree)
    apart = {
        i: send_together(collective, x)
        for i, x in enumerate(arrays)
        if context.platform == "cpu" and x.nbytes >= len(x) * _BYTES_WORTH_A_COLLECTIVE
    }
    found = apart | send_together(
        collective, {i: x for i, x in enumerate(arrays) if i not in apart}
    )
    return jax.tree.unflatten(structure, [found[i] for i in range(len(arrays))])


def send_used_rows(
    collective: Collective,
    buffers: Sequence[Shaped[Array, "peers window width"]],
    used: Sequence[Count],
) -> list[Array]:
    """Sends buffers of which only the first rows are filled, and little more than those.

    Shapes are fixed when a program is compiled, so it has a branch for each of a few sizes. XLA
    can't overlap a collective in a branch with other work, so the smallest size is always sent
    first, outside them.

    Args:
      used: how many rows of each buffer matter. All devices must agree on it.

    Returns:
      The buffers that arrive. Past the used rows they hold anything.
    """
    if not buffers:
        return []
    words, window = _as_words(buffers), max(x.shape[1] for x in buffers)
    check_size(full := sum(x.shape[1] for x in words))
    if len(sizes := message_sizes(full, window)) == 1:
        return send_together(collective, list(buffers))
    triples = zip(words, buffers, used, strict=True)
    lengths = (x.shape[1] // buffer.shape[1] * rows for x, buffer, rows in triples)
    *starts, needed = itertools.accumulate(lengths, initial=jnp.int32(0))
    message = pad_to(words[0], (len(words[0]), full))
    for x, start in zip(
        words[1:], starts[1:], strict=True
    ):  # Each covers the last one's spare rows.
        message = jax.lax.dynamic_update_slice_in_dim(message, x, start, axis=1)

    def rest(size: int, first: Array, message: Array) -> Array:
        more = [collective(message[:, sizes[0] : size])] if size > sizes[0] else []
        spare = jnp.zeros((len(first), full - size), first.dtype)
        return jnp.concatenate([first, *more, spare], axis=1)

    branch = (needed > np.array(sizes[:-1], np.int32)).sum(dtype=jnp.int32)
    branches = [functools.partial(rest, size) for size in sizes]
    arrived = jax.lax.switch(branch, branches, collective(message[:, : sizes[0]]), message)
    return [
        _like(jax.lax.dynamic_slice_in_dim(arrived, start, x.shape[1], axis=1), buffer)
        for x, buffer, start in zip(words, buffers, starts, strict=True)
    ]
