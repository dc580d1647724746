"""Sparse Adam."""

import dataclasses
import enum

import jax
import jax.numpy as jnp

from sparse_nnx._types import Arrays
from sparse_nnx.optim.adam_family import AdamFamily, adam_moments, decay_factors
from sparse_nnx.optim.base import (
    LearningRate,
    Step,
)
from sparse_nnx.storage.slots import Initializer, SlotSpec, StepSlot


class LazyAdamMode(enum.Enum):
    """What becomes of a row's moments over the steps that don't touch it."""

    LAZY = "Lazy"
    """They stay as they are."""
    DORMANCY_DECAY = "DormancyDecay"
    """At the next touch they first decay as if the missed gradients had been zero."""


def _check_fields(spec: "AdamOptimizerSpec | AdamWOptimizerSpec") -> None:
    spec._check_adam()
    if not isinstance(spec.mode, LazyAdamMode):
        raise ValueError(
            f"{type(spec).__name__}: mode must be LazyAdamMode.LAZY or "
            f"LazyAdamMode.DORMANCY_DECAY, got {spec.mode!r}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class AdamOptimizerSpec(AdamFamily):
    """Adam on touched rows, bias-corrected by the global step `t`, counted from 1.

    ::

        g += weight_decay·w
        k = 1 if mode is LAZY else t - last_step;  last_step = t
        m = beta_1^k·m + (1 - beta_1)·g
        v = beta_2^k·v + (1 - beta_2)·g²
        w -= lr·(m / (1 - beta_1^t)) / (√(v / (1 - beta_2^t)) + epsilon)

    Paper: Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      beta_1: the decay of `m`, the slot `momentum`.
      beta_2: the decay of `v`, the slot `velocity`.
      epsilon: added to the corrected root, so that it is not zero.
      weight_decay: added to the gradient of touched rows, as an L2 penalty.
      mode: what becomes of a row's moments over the steps that don't touch it.
      row_steps: correct the bias by each row's own count of updates, so that rare rows take steps
        of the usual size.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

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
    row_steps: bool = False

    def __post_init__(self) -> None:
        _check_fields(self)

    def short_name(self) -> str:
        return "adam"

    def _moments(self) -> dict[str, Initializer]:
        slots: dict[str, Initializer] = {"momentum": SlotSpec(), "velocity": SlotSpec()}
        if self.mode is LazyAdamMode.DORMANCY_DECAY:
            slots["last_step"] = SlotSpec(0, per_row=True, dtype=jnp.int32)
        return slots

    def _scalars(self, step: Step) -> Arrays:
        """The corrected rate, both betas and the corrected epsilon; with dormancy also `t`."""
        step = 0 if step is None else step
        scalars = self._corrected(self.get_learning_rate(step), step)
        if self.mode is LazyAdamMode.LAZY:
            return scalars
        return *scalars, jnp.asarray(step, jnp.int32) + 1

    def _update(
        self, g: jax.Array, w: jax.Array, m: jax.Array, v: jax.Array, *rest: jax.Array
    ) -> Arrays:
        k, extra = None, []
        if self.mode is LazyAdamMode.LAZY:
            rate, beta_1, beta_2, epsilon = rest
        else:
            last_step, rate, beta_1, beta_2, epsilon, t = rest
            k = (t - last_step).astype(g.dtype)
            extra = [jnp.broadcast_to(t, last_step.shape)]
        keeps = decay_factors(k, beta_1, beta_2)
        if self.weight_decay:
            g = g + self.weight_decay * w
        direction, m, v = adam_moments(g, m, v, keeps, beta_1, beta_2, epsilon, bool(self.epsilon))
        return w - rate * direction, m, v, *extra


@dataclasses.dataclass(frozen=True, eq=False)
class AdamWOptimizerSpec(AdamFamily):
    """Adam on touched rows with decoupled weight decay, as `optax.adamw`, whose defaults it has.

    `m`, `v`, `t` and `mode` are as for `AdamOptimizerSpec`. With `catch_up`, a touched row first
    gets the decay of the steps that it missed, at the current rate. That takes 4 bytes a row. ::

        k = t - last_step if catch_up else 1;  last_step = t
        w = (1 - lr·weight_decay)^k·w - lr·(m / (1 - beta_1^t)) / (√(v / (1 - beta_2^t)) + epsilon)

    Paper: Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      beta_1: the decay of `m`, the slot `momentum`.
      beta_2: the decay of `v`, the slot `velocity`.
      epsilon: added to the corrected root, so that it is not zero.
      weight_decay: each update shrinks a touched row by this times the rate.
      mode: what becomes of a row's moments over the steps that don't touch it.
      catch_up: also apply the decay of the steps that did not touch the row.
      row_steps: correct the bias by each row's own count of updates, so that rare rows take steps
        of the usual size.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.AdamWOptimizerSpec(0.1, weight_decay=0.5)
    >>> g, w, m, v = jnp.array([5.0, 1.0, 0.0, 0.0]).reshape(4, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, m, v, *spec.get_hyperparameters(0))]
    [0.85, 0.5, 0.025]
    """

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 1e-4
    _: dataclasses.KW_ONLY
    mode: LazyAdamMode = LazyAdamMode.LAZY
    catch_up: bool = False
    row_steps: bool = False

    def __post_init__(self) -> None:
        _check_fields(self)

    def short_name(self) -> str:
        return "adamw"

    def _moments(self) -> dict[str, Initializer]:
        has_steps = self.catch_up or self.mode is LazyAdamMode.DORMANCY_DECAY
        steps = {"last_step": StepSlot()} if has_steps else {}
        return {"momentum": SlotSpec(), "velocity": SlotSpec(), **steps}

    def _scalars(self, step: Step) -> Arrays:
        """Those of Adam, then `lr·weight_decay`, `log|1 - that|`, and `t`."""
        step = 0 if step is None else step
        decay = self.get_learning_rate(step) * self.weight_decay
        # Float32 would round `1 - decay` to 1, so its powers go by its logarithm.
        logarithm = jnp.log1p(jnp.where(decay <= 1, -decay, decay - 2))
        return (
            *self._corrected(self.get_learning_rate(step), step),
            decay,
            logarithm,
            jnp.asarray(step, jnp.int32) + 1,
        )

    def _update(
        self, g: jax.Array, w: jax.Array, m: jax.Array, v: jax.Array, *rest: jax.Array
    ) -> Arrays:
        *last_step, rate, beta_1, beta_2, epsilon, decay, logarithm, t = rest
        k = (t - last_step[0]).astype(g.dtype) if last_step else None
        decayed = w - decay * w
        if self.catch_up:
            assert k is not None
            sign = jnp.where((decay > 1) & (2 * jnp.floor(k / 2) != k), -1.0, 1.0)
            decayed = jnp.where(k == 1, decayed, sign * jnp.exp(k * logarithm) * w)
        keeps = decay_factors(
            k if self.mode is LazyAdamMode.DORMANCY_DECAY else None, beta_1, beta_2
        )
        direction, m, v = adam_moments(g, m, v, keeps, beta_1, beta_2, epsilon, bool(self.epsilon))
        return decayed - rate * direction, m, v, *(jnp.broadcast_to(t, x.shape) for x in last_step)


class SparseAdamConfig(AdamOptimizerSpec):
    """`AdamOptimizerSpec` under OptiRS's names.

    That class has the equations. Paper: Kingma and Ba, "Adam: A Method for Stochastic
    Optimization", 2015.

    Args:
      lr: a number, or a function of the 0-based step such as an optax schedule.
      beta1: the decay of `m`, the slot `momentum`.
      beta2: the decay of `v`, the slot `velocity`.
      epsilon: added to the corrected root, so that it is not zero.
      weight_decay: added to the gradient of touched rows, as an L2 penalty.
      mode: what becomes of a row's moments over the steps that don't touch it.
      row_steps: correct the bias by each row's own count of updates, so that rare rows take steps
        of the usual size.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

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
        *,
        row_steps: bool = False,
    ) -> None:
        super().__init__(
            lr, beta1, beta2, epsilon, weight_decay=weight_decay, mode=mode, row_steps=row_steps
        )

    @property
    def lr(self) -> LearningRate:
        """Another name for `learning_rate`."""
        return self.learning_rate

    @property
    def beta1(self) -> float:
        """Another name for `beta_1`."""
        return self.beta_1

    @property
    def beta2(self) -> float:
        """Another name for `beta_2`."""
        return self.beta_2
