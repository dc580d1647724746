"""What Adam, AdamW, row-wise Adam and LAMB share: their moments, and the bias correction."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import Step, floats, one_minus_power, row_correction, step_number
from sparse_nnx.optim.bias_correction import BiasCorrectedSpec


class AdamFamily(BiasCorrectedSpec):
    """Rules whose hyperparameters start with those of `_corrected`."""

    beta_1: float
    beta_2: float
    epsilon: float

    def _check_adam(self) -> None:
        self._check("beta_1", "beta_2", at_least=0, below=1)
        self._check("epsilon", "weight_decay", at_least=0)

    def _corrected(self, rate: ArrayLike, step: Step) -> Arrays:
        """The rate, both betas and epsilon, with bias correction folded into the first and last."""
        t = step_number(step) + 1
        correction = jnp.sqrt(one_minus_power(self.beta_2, t))
        rate = rate * correction / one_minus_power(self.beta_1, t)
        return floats(rate, self.beta_1, self.beta_2, self.epsilon * correction)

    def correct_for_row(
        self, hyperparameters: Sequence[jax.Array], step: jax.Array, own_step: jax.Array
    ) -> Arrays:
        rate, beta_1, beta_2, epsilon, *rest = hyperparameters
        root = jnp.sqrt(row_correction(self.beta_2, step, own_step))
        rate = rate * root / row_correction(self.beta_1, step, own_step)
        return rate, beta_1, beta_2, epsilon * root, *rest


def decay_factors(steps: jax.Array | None, *betas: jax.Array) -> Arrays:
    """How much of each moment is left after some steps, or after one."""
    return tuple(beta if steps is None else beta**steps for beta in betas)


def adam_moments(
    g: jax.Array,
    m: jax.Array,
    v: jax.Array,
    keeps: Arrays,
    beta_1: jax.Array,
    beta_2: jax.Array,
    epsilon: jax.Array,
    has_epsilon: bool,
) -> Arrays:
    """The direction of the step, and the new moments."""
    m = keeps[0] * m + (1 - beta_1) * g
    v = keeps[1] * v + (1 - beta_2) * (g * g)
    root = jnp.sqrt(v) + epsilon
    return m / root if has_epsilon else jnp.where(root == 0, 0.0, m / root), m, v
