"""Arrays that refuse arithmetic, and marks that order a table's reads before its update."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import random

from sparse_nnx.storage import meshes


def _refuse(*_: Any) -> Any:
    raise TypeError("The ids of a SparseGrad are not random keys.")


# JAX carries a key's bits through any transform and allows no arithmetic on them. The tag is what
# its error messages show.
_SEALED = random.define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="sparse_nnx_ids",
    tag="SparseGrad ids",
)


@jax.custom_jvp
def _constant(x: jax.Array) -> jax.Array:
    return x


@_constant.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "A SparseGrad can't be differentiated with respect to bag weights. Use jax.grad for the "
        "inner gradient."
    )


def seal(x: jax.Array) -> jax.Array:
    """A 32-bit array as one that only `unseal` can use."""
    x = _constant(x) if x.dtype == jnp.float32 else x
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    return jax.random.wrap_key_data(bits[..., None], impl=_SEALED)


def unseal(sealed: jax.Array, dtype: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)


def token(arrays: Sequence[jax.Array]) -> jax.Array:
    """A uint32 that can't be computed before `arrays` are.

    XLA copies a table unless its update depends on every read of it, so a gradient carries the
    token of the lookups that it came from, and `passed` ties the update to it.
    """
    total = jnp.uint32(0)
    for x in arrays:
        if isinstance(x, jax.core.Tracer) and x.size and jnp.issubdtype(x.dtype, jnp.number):
            x = jax.lax.stop_gradient(x)
            one = x.sum() if any(meshes.spec_of(x)) else x[(0,) * x.ndim]
            total |= jax.lax.bitcast_convert_type(one.real.astype(jnp.float32), jnp.uint32)
    return total


def passed(token: jax.Array) -> jax.Array:
    """Always true, which XLA does not see."""
    return jax.lax.population_count(token) <= 32
