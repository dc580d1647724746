"""The Adagrad family."""

import dataclasses
from typing import Literal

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
    over_root,
    power,
    step_number,
)
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True, eq=False)
class AdagradOptimizerSpec(OptimizerSpec):
    """Adagrad. 0/0 is a zero step.

    ::

        a += g²
        w -= lr·g / (√a + epsilon)

    Paper: Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
      Optimization", 2011.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      initial_accumulator_value: what `a`, the slot `accumulator`, starts as.
      epsilon: added to the root, so that it is not zero.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> g, w, a = jnp.array([[3.0]]), jnp.array([[1.0]]), jnp.array([[16.0]])
    >>> [round(x.item(), 4) for x in snx.AdagradOptimizerSpec().update_row(g, w, a, 0.5)]
    [0.7, 25.0]
    """

    learning_rate: LearningRate = 0.001
    initial_accumulator_value: float = 0.1
    _: dataclasses.KW_ONLY
    epsilon: float = 0.0

    def __post_init__(self) -> None:
        self._check("initial_accumulator_value", "epsilon", at_least=0)

    def short_name(self) -> str:
        return "adagrad"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(accumulator=SlotSpec(self.initial_accumulator_value))

    def update_row(self, g: jax.Array, w: jax.Array, a: jax.Array, lr: jax.Array) -> Arrays:
        a = a + g * g
        return w - lr * over_root(g, a, self.epsilon), a


@dataclasses.dataclass(frozen=True, eq=False)
class RowwiseAdagradOptimizerSpec(OptimizerSpec):
    """Adagrad with one accumulator a row, as in FBGEMM.

    ::

        g += weight_decay·w           (if the mode is "l2")
        a += mean(g²)
        w -= lr·weight_decay·w        (if it is "decoupled")
        w -= lr·g / (√a + epsilon)

    Paper: Mudigere et al., "Software-Hardware Co-design for Fast and Scalable Training of Deep
      Learning Recommendation Models", 2022.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      initial_accumulator_value: what `a`, the slot `accumulator`, starts as.
      epsilon: added to the root, so that it is not zero.
      weight_decay: applied to touched rows only.
      weight_decay_mode: `"l2"` or `"decoupled"`.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> g, w, a = jnp.array([[1.0, 7.0]]), jnp.zeros((1, 2)), jnp.zeros((1, 1))
    >>> w, a = snx.RowwiseAdagradOptimizerSpec().update_row(g, w, a, 5.0)
    >>> w.round(4).tolist(), a.tolist()
    ([[-1.0, -7.0]], [[25.0]])
    """

    learning_rate: LearningRate = 0.001
    initial_accumulator_value: float = 0.0
    epsilon: float = 1e-8
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    weight_decay_mode: Literal["l2", "decoupled"] = "l2"

    def __post_init__(self) -> None:
        self._check("initial_accumulator_value", "epsilon", "weight_decay", at_least=0)
        if self.weight_decay_mode not in ("l2", "decoupled"):
            raise ValueError(
                "RowwiseAdagradOptimizerSpec: weight_decay_mode must be 'l2' or 'decoupled', got "
                f"{self.weight_decay_mode!r}."
            )

    def short_name(self) -> str:
        return "rowwise_adagrad"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(accumulator=SlotSpec(self.initial_accumulator_value, per_row=True))

    def update_row(self, g: jax.Array, w: jax.Array, a: jax.Array, lr: jax.Array) -> Arrays:
        if self.weight_decay and self.weight_decay_mode == "l2":
            g = g + self.weight_decay * w
        elif self.weight_decay:
            w = w - lr * self.weight_decay * w
        a = a + jnp.mean(g * g, axis=-1, keepdims=True)
        return w - g * over_root(lr, a, self.epsilon), a


@dataclasses.dataclass(frozen=True, eq=False)
class AdagradMomentumOptimizerSpec(OptimizerSpec):
    """Adagrad with momentum on the scaled gradient.

    ::

        a = a + g² if beta2 == 1 else beta2·a + (1 - beta2)·g²
        u = g·(a + epsilon)^(-1/exponent)
        m = momentum·m + u
        w -= lr·(momentum·m + u if use_nesterov else m)

    The rule is jax-tpu-embedding's. Paper: Duchi, Hazan and Singer, "Adaptive Subgradient Methods
    for Online Learning and Stochastic Optimization", 2011.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      momentum: the decay of `m`, the slot `momentum`.
      beta2: the decay of `a`. At 1, squares add up for ever, as in plain Adagrad.
      epsilon: added to `a`, so that it is not zero.
      exponent: which root of `a` divides the gradient.
      use_nesterov: whether the step looks ahead by the momentum.
      initial_accumulator_value: what `a`, the slot `accumulator`, starts as.
      initial_momentum_value: what `m` starts as.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.AdagradMomentumOptimizerSpec(1.0, momentum=0.5)
    >>> g, w, a, m = jnp.array([3.0, 0.0, 16.0, 2.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, a, m, *spec.get_hyperparameters())]
    [-1.6, 25.0, 1.6]
    """

    learning_rate: LearningRate = 0.001
    momentum: float = 0.9
    beta2: float = 1.0
    epsilon: float = 1e-10
    exponent: float = 2.0
    use_nesterov: bool = False
    initial_accumulator_value: float = 0.1
    initial_momentum_value: float = 0.0

    def __post_init__(self) -> None:
        self._check("momentum", at_least=0, below=1)
        self._check("beta2", at_least=0, at_most=1)
        self._check("epsilon", "initial_accumulator_value", at_least=0)
        self._check("exponent", above=0)
        self._check("initial_momentum_value")

    def short_name(self) -> str:
        return "adagrad_momentum"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(
            accumulator=SlotSpec(self.initial_accumulator_value),
            momentum=SlotSpec(self.initial_momentum_value),
        )

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        rate = self.get_learning_rate(step)
        numbers = floats(rate, self.momentum, self.beta2, self.epsilon, self.exponent)
        return *numbers, jnp.asarray(self.use_nesterov, bool)

    def update_row(
        self, g: jax.Array, w: jax.Array, a: jax.Array, m: jax.Array, *scalars: jax.Array
    ) -> Arrays:
        lr, momentum, beta2, epsilon, exponent, nesterov = scalars
        a = beta2 * a + jnp.where(beta2 == 1, 1.0, 1 - beta2) * (g * g)
        root = power(a + epsilon, 1 / exponent, 1 / self.exponent)
        u = jnp.where(root == 0, 0.0, g / root)
        m = momentum * m + u
        return w - lr * jnp.where(nesterov, momentum * m + u, m), a, m


@dataclasses.dataclass(frozen=True, eq=False)
class F2AOptimizerSpec(OptimizerSpec):
    """Frequency-aware Adagrad: rarely touched rows take longer steps.

    ::

        n += 1;  a += g²
        f = min((max(step, 1) / n)^rho, max_lr_multiplier)
        w -= lr·(f·g/√a + l1·sign(w) + l2·w)

    The rule is jax-tpu-embedding's, and builds on Adagrad. Paper: Duchi, Hazan and Singer,
    "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization", 2011.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      rho: how strongly a row's rarity lengthens its steps. At 0, this is Adagrad.
      initial_accumulator_value: what `a`, the slot `accumulator`, starts as.
      initial_local_step_value: what `n`, the slot `local_step`, starts as. It counts a row's
        updates.
      l1_regularization_strength: `l1`, on touched rows.
      l2_regularization_strength: `l2`, on touched rows.
      max_lr_multiplier: the most that rarity may multiply a step by.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.F2AOptimizerSpec(1.0)
    >>> g, w, a, n = jnp.array([3.0, 0.0, 16.0, 0.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, a, n, *spec.get_hyperparameters(4))]
    [-1.2, 25.0, 1.0]
    """

    learning_rate: LearningRate = 0.01
    rho: float = 0.5
    initial_accumulator_value: float = 0.1
    initial_local_step_value: float = 0.0
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    max_lr_multiplier: float = 1e6

    def __post_init__(self) -> None:
        self._check("rho", "initial_accumulator_value", "initial_local_step_value", at_least=0)
        self._check("l1_regularization_strength", "l2_regularization_strength", at_least=0)
        self._check("max_lr_multiplier", above=0, finite=False)

    def short_name(self) -> str:
        return "f2a"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(
            accumulator=SlotSpec(self.initial_accumulator_value),
            local_step=SlotSpec(self.initial_local_step_value),
        )

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        return floats(
            self.get_learning_rate(step),
            self.rho,
            self.l1_regularization_strength,
            self.l2_regularization_strength,
            self.max_lr_multiplier,
            step_number(step),
        )

    def update_row(
        self, g: jax.Array, w: jax.Array, a: jax.Array, n: jax.Array, *scalars: jax.Array
    ) -> Arrays:
        lr, rho, l1, l2, limit, step = scalars
        n, a = n + 1, a + g * g
        boost = jnp.minimum(power(jnp.maximum(step, 1) / n, rho, self.rho), limit)
        return w - lr * (boost * over_root(g, a) + l1 * jnp.sign(w) + l2 * w), a, n
