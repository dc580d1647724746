"""JAX's default random generator, written so that XLA makes one loop of it.

On a CPU, JAX keeps Threefry's rounds in a loop, which passes over memory five times. These are the
same bits, as "Parallel random numbers: as easy as 1, 2, 3" (Salmon et al., 2011) defines them.
"""

import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import random

from sparse_nnx._types import Key

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
WIDEST_ROW = 2**15
"""The most columns for which `bits_of_row` can find a position in 32-bit arithmetic."""


def _hash(key: Array, count: Array, high: Array | int = 0) -> tuple[Array, Array]:
    """Threefry-2x32 of the words `(high, count)`."""
    keys = [key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)]
    x, y = high + keys[0], count + keys[1]
    for i in range(5):
        for bits in _ROTATIONS[i % 2]:
            x += y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + keys[(i + 1) % 3], y + keys[(i + 2) % 3] + (i + 1)
    return x, y


def _bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    assert bit_width == 32
    return jnp.bitwise_xor(
        *_hash(key, jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape))
    )


def _unused(*_: object) -> NoReturn:
    raise NotImplementedError("These keys are only folded and drawn from.")


_UNROLLED = random.define_prng_impl(
    key_shape=(2,),
    seed=_unused,
    split=_unused,
    random_bits=_bits,
    fold_in=lambda key, data: jnp.stack(_hash(key, jnp.asarray(data))),
    name="sparse_nnx_threefry",
    tag="unrolled",
)


def is_default(key: Key) -> bool:
    """Whether a key's draws are those that this file computes."""
    return jax.random.key_impl(key) == "threefry2x32" and jax.config.jax_threefry_partitionable


def unrolled(key: Key) -> Key:
    """A key that gives the same `fold_in` and 32-bit draws, faster if it is of the default kind."""
    if not is_default(key):
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


def bits_of_row(key: Key, row: Array, width: int) -> Array:
    """`jax.random.bits(key, (rows, width))[row]`, for any number of rows and a default key."""
    row, columns = row.astype(np.uint32), jnp.arange(width, dtype=np.uint32)
    high = ((row >> 16) * width + (((row & 0xFFFF) * width + columns) >> 16)) >> 16
    return jnp.bitwise_xor(*_hash(jax.random.key_data(key), row * width + columns, high))
