"""Stochastic rounding to bfloat16. The C++ and CUDA kernels repeat it bit for bit.

Sixteen bits of noise are added below the last bit that bfloat16 keeps, and then cut off. So a step
that is too small to change a weight does change it now and then, by the right amount on average.
The noise is a hash of the step, the column and the old value. It needs no state and no row number,
so it is the same on any backend, stacking and mesh, and after a resume.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from sparse_nnx._types import Bounds, Count

_FACTORS = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32).tolist()
_HIGH_HALF, _NAN = -(1 << 16), 0x7FC00000


def _high(x: Array) -> Array:
    return jax.lax.shift_right_logical(x, jnp.full_like(x, 16))


def _mix(x: Array) -> Array:
    x *= _FACTORS[0]
    return (x ^ _high(x)) * _FACTORS[1]


def _bfloat16_at_least(x: float) -> float:
    nearest = np.array(x).astype(jnp.bfloat16)
    return float(
        nearest if float(nearest) >= x else np.nextafter(nearest, np.array(np.inf, nearest.dtype))
    )


def bfloat16_bounds(bounds: Bounds) -> Bounds:
    """The widest bounds inside those that bfloat16 holds exactly. No rounding leaves them."""
    low, high = bounds
    return (
        None if low is None else _bfloat16_at_least(low),
        None if high is None else -_bfloat16_at_least(-high),
    )


def keep_in_bounds(x: Array, bounds: Bounds | None, dtype: np.dtype) -> Array:
    """Moves values that are inside the bounds, so that they still are once cast to `dtype`."""
    if bounds is None or dtype != jnp.bfloat16:
        return x
    x = x.astype(jnp.float32)
    return jnp.where(x == jnp.clip(x, *bounds), jnp.clip(x, *bfloat16_bounds(bounds)), x)


def seed_of(step: Count) -> Count:
    """The hash's seed for a step."""
    x = _mix(step + 1)
    return _mix(x ^ _high(x))


def round_stochastically(
    new: Float32[Array, "*n"], old: Float32[Array, "*n"], column: Int32[Array, "*n"], seed: Array
) -> Float32[Array, "*n"]:
    """`new`, as one of the two bfloat16 numbers around it. `old` is the stored value."""
    new_bits, old_bits = (jax.lax.bitcast_convert_type(x, jnp.int32) for x in (new, old))
    rounded = (new_bits + _high(_mix(old_bits ^ column ^ seed))) & _HIGH_HALF
    return jax.lax.bitcast_convert_type(jnp.where(new == new, rounded, _NAN), jnp.float32)
