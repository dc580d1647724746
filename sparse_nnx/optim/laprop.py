"""LaProp."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_nnx._types import COMPUTE_DTYPE, Arrays
from sparse_nnx.optim.base import (
    LearningRate,
    Step,
    floats,
    one_minus_power,
    over_root,
    row_correction,
    step_number,
)
from sparse_nnx.optim.bias_correction import BiasCorrectedSpec
from sparse_nnx.storage.slots import Initializer, SlotSpec


@dataclasses.dataclass(frozen=True, eq=False)
class LaPropOptimizerSpec(BiasCorrectedSpec):
    """LaProp as jax-tpu-embedding defines it, with optional update clipping.

    ::

        d = get_decay_rate(step)
        nu = d·nu + (1 - d)·(g² + eps)
        u = g/√nu
        u /= max(1, rms(u) / rms_clip_threshold)   (with a threshold; rms over the row)
        mu = b1·mu + √(1 - b1²)·u
        w -= lr·mu

    The paper weights `u` by `1 - b1`, so at `b1 = 0.9` these steps settle at 4.36 times its own.

    Paper: Ziyin, Wang and Ueda, "LaProp: Separating Momentum and Adaptivity in Adam", 2020.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      b1: the decay of the slot `mu`.
      b2: the decay of the slot `nu`, before its bias correction.
      eps: added to the squared gradient, so that `nu` is not zero.
      rms_clip_threshold: if given, the greatest root mean square of a row's `u`.
      initial_slot_value: what both slots start as.
      row_steps: correct the bias by each row's own count of updates, so that rare rows take steps
        of the usual size.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.LaPropOptimizerSpec(1.0, b1=0.6)
    >>> g, w, mu, nu = jnp.array([2.0, 1.0, 0.0, 0.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, mu, nu, *spec.get_hyperparameters(0))]
    [0.2, 0.8, 4.0]
    """

    learning_rate: LearningRate = 0.001
    b1: float = 0.9
    b2: float = 0.95
    eps: float = 1e-30
    rms_clip_threshold: float | None = None
    initial_slot_value: float = 0.0
    _: dataclasses.KW_ONLY
    row_steps: bool = False

    def __post_init__(self) -> None:
        self._check("b1", "b2", at_least=0, below=1)
        self._check("eps", "initial_slot_value", at_least=0)
        if self.rms_clip_threshold is not None:
            self._check("rms_clip_threshold", above=0)

    def short_name(self) -> str:
        return "laprop"

    def _moments(self) -> dict[str, Initializer]:
        slot = SlotSpec(self.initial_slot_value)
        return {"mu": slot, "nu": slot}

    def get_decay_rate(self, step: Step = None) -> jax.Array:
        """`b2·(1 - b2^step) / (1 - b2^(step + 1))`, or `b2` without a step."""
        if step is None:
            return jnp.asarray(self.b2, COMPUTE_DTYPE)
        s = step_number(step)
        return self.b2 * one_minus_power(self.b2, s) / one_minus_power(self.b2, s + 1)

    def _scalars(self, step: Step) -> Arrays:
        return floats(self.get_learning_rate(step), self.b1, self.get_decay_rate(step), self.eps)

    def corrects_bias(self) -> bool:
        return super().corrects_bias() and type(self).get_decay_rate.__module__ == __name__

    def correct_for_row(
        self, hyperparameters: Sequence[jax.Array], step: jax.Array, own_step: jax.Array
    ) -> Arrays:
        lr, b1, decay, eps = hyperparameters
        # `1 - decay` is `(1 - b2) / (1 - b2^step)`.
        own = jnp.maximum(0.0, 1 - (1 - decay) / row_correction(self.b2, step, own_step))
        return lr, b1, jnp.where(own_step > 0, own, decay), eps

    def _update(
        self, g: jax.Array, w: jax.Array, mu: jax.Array, nu: jax.Array, *scalars: jax.Array
    ) -> Arrays:
        lr, b1, decay, eps = scalars
        nu = decay * nu + (1 - decay) * (g * g + eps)
        u = over_root(g, nu)
        if self.rms_clip_threshold is not None:
            rms = jnp.sqrt(jnp.mean(u * u, axis=-1, keepdims=True))
            u = u / jnp.maximum(1.0, rms / self.rms_clip_threshold)
        mu = b1 * mu + jnp.sqrt(1 - b1 * b1) * u
        return w - lr * mu, mu, nu
