"""Orders a table's reads before its update.

XLA updates a table in place only if the update depends on every read of it. A lookup that feeds
only a metric has no such link, so XLA would keep the old table for it, by copying. A gradient
therefore carries a *token*, computed from the results of all its lookups, and the update is
switched on by a test of that token which always holds.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx import _meshes
from sparse_nnx._types import Token


def token_after(arrays: Sequence[Array]) -> Token:
    """A token that can't be computed before `arrays` are."""
    token = jnp.uint32(0)
    for x in arrays:
        if isinstance(x, jax.core.Tracer) and x.size and jnp.issubdtype(x.dtype, jnp.number):
            x = jax.lax.stop_gradient(x)
            one = x.sum() if any(_meshes.spec_of(x)) else x[(0,) * x.ndim]
            token |= jax.lax.bitcast_convert_type(one.real.astype(jnp.float32), jnp.uint32)
    return token


def always_true(token: Token) -> Array:
    """True, in a way that XLA does not see through."""
    return jax.lax.population_count(token) <= 32
