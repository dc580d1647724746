"""Simulated quantization of the values that a lookup reads."""

import dataclasses

import jax
import jax.numpy as jnp

from sparse_nnx import _checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """Rounds each looked-up value to one of `num_buckets` levels, before pooling.

    This simulates quantization: storage stays float32 and the gradient passes straight through.

    Raises:
      ValueError: unless `min_value < max_value` and `num_buckets >= 2`.

    >>> levels = snx.QuantizationConfig(min_value=-1, max_value=1, num_buckets=256)
    """

    min_value: float
    max_value: float
    num_buckets: int

    def __post_init__(self) -> None:
        owner = "QuantizationConfig"
        _checks.integer(owner, "num_buckets", self.num_buckets, at_least=2)
        low = _checks.number(owner, "min_value", self.min_value)
        high = _checks.number(owner, "max_value", self.max_value, above=low)
        object.__setattr__(self, "min_value", low)
        object.__setattr__(self, "max_value", high)


def quantization_step(config: QuantizationConfig) -> float:
    """The distance between two levels."""
    return (config.max_value - config.min_value) / (config.num_buckets - 1)


def quantize(x: jax.Array, config: QuantizationConfig | None) -> jax.Array:
    """Rounds to the nearest of the config's levels."""
    if config is None:
        return x
    low, step = config.min_value, quantization_step(config)
    level = (jnp.clip(x, low, config.max_value) - low) * (1 / step) + 0.5
    # The level is positive, so a cast rounds it down, and SparseCore has no floor.
    rounded = low + step * level.astype(jnp.int32).astype(jnp.float32)
    return jnp.where(x == x, rounded, x)
