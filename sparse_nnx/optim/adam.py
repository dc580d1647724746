"""Sparse Adam."""

import dataclasses
import enum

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
    one_minus_power,
    step_number,
)
from sparse_nnx.storage.slots import SlotSpec


class LazyAdamMode(enum.Enum):
    """What becomes of a row's moments over the steps that don't touch it."""

    LAZY = "Lazy"
    """They stay as they are."""
    DORMANCY_DECAY = "DormancyDecay"
    """At the next touch they first decay as if the missed gradients had been zero."""


@dataclasses.dataclass(frozen=True, eq=False)
class AdamOptimizerSpec(OptimizerSpec):
    """Adam on touched rows, bias-corrected by the global step `t`, counted from 1.

    ::

        g += weight_decay·w
        k = 1 if mode is LAZY else t - last_step;  last_step = t
        m = beta_1^k·m + (1 - beta_1)·g
        v = beta_2^k·v + (1 - beta_2)·g²
        w -= lr·(m / (1 - beta_1^t)) / (√(v / (1 - beta_2^t)) + epsilon)

    >>> spec = snx.AdamOptimizerSpec(0.1)
    >>> g, w, m, v = jnp.array([5.0, 1.0, 0.0, 0.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, m, v, *spec.get_hyperparameters(0))]
    [0.9, 0.5, 0.025]
    """

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    mode: LazyAdamMode = LazyAdamMode.LAZY

    def __post_init__(self) -> None:
        self._check("beta_1", "beta_2", at_least=0, below=1)
        self._check("epsilon", "weight_decay", at_least=0)
        if not isinstance(self.mode, LazyAdamMode):
            raise ValueError(
                f"{type(self).__name__}: mode must be LazyAdamMode.LAZY or "
                f"LazyAdamMode.DORMANCY_DECAY, got {self.mode!r}."
            )

    def short_name(self) -> str:
        return "adam"

    def slot_variables_initializers(self) -> Slots:
        slots = {"momentum": SlotSpec(), "velocity": SlotSpec()}
        if self.mode is LazyAdamMode.DORMANCY_DECAY:
            slots["last_step"] = SlotSpec(0, per_row=True, dtype=jnp.int32)
        return named_slots(**slots)

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        """The corrected rate, both betas and the corrected epsilon; with dormancy also `t`."""
        step = 0 if step is None else step
        t = step_number(step) + 1
        correction = jnp.sqrt(one_minus_power(self.beta_2, t))
        rate = self.get_learning_rate(step) * correction / one_minus_power(self.beta_1, t)
        scalars = floats(rate, self.beta_1, self.beta_2, self.epsilon * correction)
        if self.mode is LazyAdamMode.LAZY:
            return scalars
        return *scalars, jnp.asarray(step, jnp.int32) + 1

    def update_row(
        self, g: jax.Array, w: jax.Array, m: jax.Array, v: jax.Array, *rest: jax.Array
    ) -> Arrays:
        extra: Arrays = ()
        if self.mode is LazyAdamMode.LAZY:
            rate, beta_1, beta_2, epsilon = rest
            keep_1, keep_2 = beta_1, beta_2
        else:
            last_step, rate, beta_1, beta_2, epsilon, t = rest
            k = (t - last_step).astype(g.dtype)
            keep_1, keep_2 = beta_1**k, beta_2**k
            extra = (jnp.broadcast_to(t, last_step.shape),)
        if self.weight_decay:
            g = g + self.weight_decay * w
        m = keep_1 * m + (1 - beta_1) * g
        v = keep_2 * v + (1 - beta_2) * (g * g)
        root = jnp.sqrt(v) + epsilon
        direction = m / root if self.epsilon else jnp.where(root == 0, 0.0, m / root)
        return w - rate * direction, m, v, *extra


class SparseAdamConfig(AdamOptimizerSpec):
    """`AdamOptimizerSpec` under OptiRS's names.

    >>> snx.SparseAdamConfig(lr=0.01, beta1=0.8).beta_1
    0.8
    """

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        mode: LazyAdamMode = LazyAdamMode.LAZY,
    ) -> None:
        super().__init__(lr, beta1, beta2, epsilon, weight_decay=weight_decay, mode=mode)

    @property
    def lr(self) -> LearningRate:
        return self.learning_rate

    @property
    def beta1(self) -> float:
        return self.beta_1

    @property
    def beta2(self) -> float:
        return self.beta_2
