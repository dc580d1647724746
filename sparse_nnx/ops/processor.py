"""Clipping, centralization and thresholding of gradients."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_nnx import _checks
from sparse_nnx._types import ArrayInput

FOR_DENSE_WEIGHTS = "for_dense_weights"
"""The name of a jitted function of one gradient, which a traced transform skips for tables."""


@dataclasses.dataclass(frozen=True)
class GradientClipConfig:
    """The settings of a `GradientProcessor`. `None` turns a stage off.

    Attributes:
      max_value, min_value: the bounds to which each element is clipped.
      max_norm: the L2 norm to which a longer gradient is scaled down.
      max_l1_norm: the same for the L1 norm.
      centralization: whether to subtract the mean of all elements.
      zero_threshold: elements of smaller magnitude become zero.
    """

    max_value: float | None = None
    min_value: float | None = None
    max_norm: float | None = None
    max_l1_norm: float | None = None
    centralization: bool = False
    zero_threshold: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_value", "min_value", "max_norm", "max_l1_norm", "zero_threshold"):
            if (value := getattr(self, name)) is not None:
                above = 0 if name.endswith("norm") else None
                value = _checks.number("GradientProcessor", name, value, above=above, finite=False)
                object.__setattr__(self, name, value)
        low, high = self.min_value, self.max_value
        if low is not None and high is not None and low > high:
            raise ValueError(
                f"GradientProcessor: min_value {low} is above max_value {high}. "
                "To move both at once, call set_value_clip(min_value, max_value)."
            )


class Totals(NamedTuple):
    """Sums over a gradient's value-clipped elements: all that the later stages need of it."""

    squares: jax.Array
    magnitudes: jax.Array
    values: jax.Array
    elements: jax.Array


def clip_values(config: GradientClipConfig, x: jax.Array) -> jax.Array:
    """The first stage."""
    return jnp.clip(x, config.min_value, config.max_value)


def needs_totals(config: GradientClipConfig) -> bool:
    """Whether any stage looks beyond a single element."""
    return config.max_norm is not None or config.max_l1_norm is not None or config.centralization


def scale_and_shift(config: GradientClipConfig, totals: Totals) -> tuple[jax.Array, jax.Array]:
    """Both norm clips and centralization, folded into `x * scale - shift`."""
    scale = jnp.ones_like(totals.squares)
    if config.max_norm is not None:
        norm = jnp.sqrt(totals.squares)
        scale = jnp.where(norm > config.max_norm, config.max_norm / norm, scale)
    if config.max_l1_norm is not None:
        too_long = totals.magnitudes * scale > config.max_l1_norm
        scale = jnp.where(too_long, config.max_l1_norm / totals.magnitudes, scale)
    if not config.centralization:
        return scale, jnp.zeros_like(scale)
    return scale, scale * totals.values / jnp.maximum(totals.elements, 1)


def drop_small(config: GradientClipConfig, x: jax.Array) -> jax.Array:
    """The last stage."""
    if config.zero_threshold is None:
        return x
    return jnp.where(jnp.abs(x) < abs(config.zero_threshold), 0, x)


@dataclasses.dataclass(frozen=True)
class GradientProcessor:
    """Clips, centres and thresholds each table's gradient before its rule runs.

    The stages are value clip, L2 clip, L1 clip, centralization and zero threshold, in that order.

    Norms and the mean run over all elements of an array. In a sparse update, each table is one
    such array: the summed gradients of its touched rows. Every setter returns a new processor.

    Attributes:
      config: its settings.

    >>> processor = snx.GradientProcessor().set_max_norm(2.5).set_zero_threshold(1.75)
    >>> processor.process(jnp.array([3.0, 4.0])).tolist()
    [0.0, 2.0]
    """

    config: GradientClipConfig = GradientClipConfig()

    def __post_init__(self) -> None:
        if not isinstance(self.config, GradientClipConfig):
            raise TypeError(f"GradientProcessor takes a GradientClipConfig, got {self.config!r}.")

    @classmethod
    def with_config(cls, config: GradientClipConfig) -> "GradientProcessor":
        """Returns a processor with exactly the settings of `config`."""
        return cls(config)

    def _set(self, **changes: float | bool) -> "GradientProcessor":
        return type(self)(dataclasses.replace(self.config, **changes))  # type: ignore[arg-type]

    def set_min_value(self, value: float) -> "GradientProcessor":
        """Raises smaller elements to `value`."""
        return self._set(min_value=value)

    def set_max_value(self, value: float) -> "GradientProcessor":
        """Lowers larger elements to `value`."""
        return self._set(max_value=value)

    def set_value_clip(self, min_value: float, max_value: float) -> "GradientProcessor":
        """Returns a processor that clips each element to `[min_value, max_value]`."""
        return self._set(min_value=min_value, max_value=max_value)

    def set_max_norm(self, value: float) -> "GradientProcessor":
        """Scales the gradient down to an L2 norm of `value`."""
        return self._set(max_norm=value)

    def set_max_l1_norm(self, value: float) -> "GradientProcessor":
        """Scales the gradient down to an L1 norm of `value`."""
        return self._set(max_l1_norm=value)

    set_norm_clip = set_max_norm
    set_l1_norm_clip = set_max_l1_norm

    def set_centralization(self, enabled: bool) -> "GradientProcessor":
        """Returns a processor that, if `enabled`, subtracts the mean of all elements."""
        return self._set(centralization=enabled)

    def enable_centralization(self) -> "GradientProcessor":
        """Subtracts the mean of all elements."""
        return self.set_centralization(True)

    def set_zero_threshold(self, value: float) -> "GradientProcessor":
        """Zeroes elements whose magnitude is strictly below that of `value`."""
        return self._set(zero_threshold=value)

    def process(self, gradient: ArrayInput) -> jax.Array:
        """Returns one `gradient` array of any rank, after all the stages."""
        x = jnp.asarray(gradient)
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.dtype(jnp.float32)
        x = clip_values(self.config, x.astype(dtype if dtype.itemsize >= 4 else jnp.float32))
        if needs_totals(self.config):
            count = jnp.asarray(float(x.size), x.dtype)
            totals = Totals(jnp.sum(x * x), jnp.sum(jnp.abs(x)), jnp.sum(x), count)
            scale, shift = scale_and_shift(self.config, totals)
            x = x * scale - shift
        return drop_small(self.config, x).astype(dtype)

    def as_optax(self) -> optax.GradientTransformation:
        """A stateless transform that processes each dense leaf by itself."""

        @jax.jit
        def for_dense_weights(gradient: jax.Array) -> jax.Array:
            return self.process(gradient)

        return optax.stateless(lambda updates, _: jax.tree.map(for_dense_weights, updates))
