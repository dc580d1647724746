"""Arrays that JAX carries through every transform, but refuses to do arithmetic on.

A gradient's ids are leaves of a pytree, so `jax.tree.map(lambda x: 2 * x, grads)` would silently
double them. Random keys have just the protection that they need, so they travel as keys.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import random
from jax.typing import DTypeLike


def _refuse(*_: object) -> NoReturn:
    raise TypeError("The arrays inside tables and their gradients are not random keys.")


class Seal:
    """One kind of sealed array. JAX's error messages show its type as `key<tag>`."""

    def __init__(self, name: str, tag: str) -> None:
        self._impl = random.define_prng_impl(
            key_shape=(1,),
            seed=_refuse,
            split=_refuse,
            random_bits=_refuse,
            fold_in=_refuse,
            name=name,
            tag=tag,
        )
        self._dtype_name = f"key<{tag}>"

    def holds(self, x: object) -> bool:
        """Whether `x` is an array with this seal."""
        return isinstance(x, Array) and str(x.dtype) == self._dtype_name

    def close(self, x: Array) -> Array:
        """Wraps a 32-bit array as PRNG keys, so that arithmetic on it raises until `unseal`."""
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
        return jax.random.wrap_key_data(bits[..., None], impl=self._impl)


def unseal(sealed: Array, dtype: DTypeLike) -> Array:
    """The array that was sealed, which had type `dtype`."""
    return jax.lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)
