"""Follow the regularized leader."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import (
    LearningRate,
    OptimizerSpec,
    Slots,
    Step,
    floats,
    named_slots,
    power,
)
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True, eq=False)
class FTRLOptimizerSpec(OptimizerSpec):
    """FTRL-Proximal, as in TensorFlow.

    The rule replaces `w` with a function of the slots, so a touched row loses its initial value.
    A row that was written or loaded keeps its value: its `z` is first set to what gives that.
    With `p = -learning_rate_power`, and `k = lr` if `multiply_linear_by_learning_rate` else 1::

        z += k·(g - ((a + g²)^p - a^p)·w / lr)
        a += g²
        w = (clip(z, -k·l1, k·l1) - z) / (k·((a^p + beta)/lr + 2·l2))

    Paper: McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      learning_rate_power: how fast a weight's rate falls as its squared gradients add up. At most
        0.
      l1_regularization_strength: `l1`. Weights whose `z` is smaller than this are exactly zero.
      l2_regularization_strength: `l2`.
      beta: added to the root of `a`, which damps the first steps.
      initial_accumulator_value: what `a`, the slot `accumulator`, starts as.
      initial_linear_value: what `z`, the slot `linear`, starts as.
      multiply_linear_by_learning_rate: keep `z` scaled by the rate, which suits a schedule that
        starts at 0.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.FTRLOptimizerSpec(1.0)
    >>> g, w, a, z = jnp.array([3.0, 1.0, 16.0, 0.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, a, z, *spec.get_hyperparameters())]
    [-0.4, 25.0, 2.0]
    """

    learning_rate: LearningRate = 0.01
    learning_rate_power: float = -0.5
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1
    initial_linear_value: float = 0.0
    multiply_linear_by_learning_rate: bool = False

    def __post_init__(self) -> None:
        self._check("learning_rate_power", at_most=0)
        self._check("l1_regularization_strength", "l2_regularization_strength", at_least=0)
        self._check("beta", "initial_accumulator_value", at_least=0)
        self._check("initial_linear_value")

    def short_name(self) -> str:
        return "ftrl"

    def replaces_rows(self) -> bool:
        return True

    def slots_for_row(
        self, w: jax.Array, slots: Sequence[jax.Array], learning_rate: jax.Array
    ) -> Arrays:
        a, z = slots
        k = learning_rate if self.multiply_linear_by_learning_rate else 1.0
        root = a**-self.learning_rate_power
        divisor = k * ((root + self.beta) / learning_rate + 2 * self.l2_regularization_strength)
        l1 = k * self.l1_regularization_strength
        return a, jnp.where(w == 0, jnp.clip(z, -l1, l1), -w * divisor - jnp.sign(w) * l1)

    def slot_variables_initializers(self) -> Slots:
        return named_slots(
            accumulator=SlotSpec(self.initial_accumulator_value),
            linear=SlotSpec(self.initial_linear_value),
        )

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        return floats(
            self.get_learning_rate(step),
            self.learning_rate_power,
            self.l1_regularization_strength,
            self.l2_regularization_strength,
            self.beta,
        )

    def update_row(
        self, g: jax.Array, w: jax.Array, a: jax.Array, z: jax.Array, *scalars: jax.Array
    ) -> Arrays:
        lr, rate_power, l1, l2, beta = scalars
        before = power(a, -rate_power, -self.learning_rate_power)
        a = a + g * g
        after = power(a, -rate_power, -self.learning_rate_power)
        divisor = after + beta + 2 * l2 * lr
        if self.multiply_linear_by_learning_rate:
            z = z + (lr * g - (after - before) * w)
            shrunk = jnp.clip(z, -lr * l1, lr * l1) - z
        else:
            # A warm-up may start at a rate of 0, which must not leave infinities in `z`.
            z = z + (g - (after - before) * w * jnp.where(lr == 0, 0.0, 1 / lr))
            shrunk = lr * (jnp.clip(z, -l1, l1) - z)
        return jnp.where(divisor == 0, 0.0, shrunk / divisor), a, z
