"""Adam with one second moment for each row, and LAMB, which also scales each row's step."""

import dataclasses

import jax
import jax.numpy as jnp

from sparse_nnx._types import Arrays
from sparse_nnx.optim.adam_family import AdamFamily
from sparse_nnx.optim.base import LearningRate, Step, floats, trust_ratio
from sparse_nnx.storage.slots import Initializer, SlotSpec


class _DecoupledAdam(AdamFamily):
    """Steps along `r`: Adam's direction, plus the weight decay."""

    weight_decay: float

    def __post_init__(self) -> None:
        self._check_adam()

    def _is_rowwise(self) -> bool:
        return True

    def _step_size(self, w: jax.Array, r: jax.Array, lr: jax.Array) -> jax.Array:
        return lr

    def _moments(self) -> dict[str, Initializer]:
        return {"momentum": SlotSpec(), "velocity": SlotSpec(per_row=self._is_rowwise())}

    def _scalars(self, step: Step) -> Arrays:
        return *self._corrected(1.0, step), *floats(self.get_learning_rate(step))

    def _update(
        self, g: jax.Array, w: jax.Array, m: jax.Array, v: jax.Array, *scalars: jax.Array
    ) -> Arrays:
        correction, beta_1, beta_2, epsilon, lr = scalars
        squares = jnp.mean(g * g, axis=-1, keepdims=True) if self._is_rowwise() else g * g
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * squares
        root = jnp.sqrt(v) + epsilon
        r = m * (
            correction / root if self.epsilon else jnp.where(root == 0, 0.0, correction / root)
        )
        if self.weight_decay:
            r = r + self.weight_decay * w
        return w - self._step_size(w, r, lr) * r, m, v


@dataclasses.dataclass(frozen=True, eq=False)
class RowwiseAdamOptimizerSpec(_DecoupledAdam):
    """Adam whose second moment is one value for each row, which halves its slots.

    FBGEMM calls it partial row-wise Adam. On each touched row, at step `t`, counted from 1::

        m = beta_1·m + (1 - beta_1)·g
        v = beta_2·v + (1 - beta_2)·mean(g²)
        w -= lr·((m / (1 - beta_1^t)) / (√(v / (1 - beta_2^t)) + epsilon) + weight_decay·w)

    Paper: Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      beta_1: the decay of the first moment, the slot `momentum`.
      beta_2: the decay of the second moment, the per-row slot `velocity`.
      epsilon: added to the root of the second moment.
      weight_decay: decoupled, and applied to touched rows only.
      row_steps: whether `t` is the row's own count of updates, kept in the slot `row_steps`. A rare
        row then takes steps of the usual size.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.RowwiseAdamOptimizerSpec(0.5)
    >>> g, w, v = jnp.array([[1.0, 7.0]]), jnp.zeros((1, 2)), jnp.zeros((1, 1))
    >>> w, m, v = spec.update_row(g, w, w, v, *spec.get_hyperparameters(0))
    >>> [round(x, 4) for x in w[0].tolist()]
    [-0.1, -0.7]
    """

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    _: dataclasses.KW_ONLY
    row_steps: bool = False

    def short_name(self) -> str:
        return "rowwise_adam"


@dataclasses.dataclass(frozen=True, eq=False)
class LambOptimizerSpec(_DecoupledAdam):
    """LAMB, with each row as a layer: a step changes a row by the share `lr` of its own length.

    It is `optax.lamb` on each touched row. With Adam's corrected moments, and norms of one row::

        r = m̂ / (√v̂ + epsilon) + weight_decay·w
        w -= lr·r·‖w‖/‖r‖        (the ratio is 1 if either norm is 0)

    Paper: You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
      2020.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      beta_1: the decay of the first moment, the slot `momentum`.
      beta_2: the decay of the second moment, the slot `velocity`.
      epsilon: added to the root of the second moment.
      weight_decay: decoupled, and applied to touched rows only.
      rowwise: whether the second moment is one value for each row, fed by `mean(g²)`.
      row_steps: whether the bias correction goes by the row's own count of updates, kept in the
        slot `row_steps`.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.LambOptimizerSpec(0.25)
    >>> g, w, m, v = jnp.array([5.0, 8.0, 0.0, 0.0]).reshape(4, 1, 1)
    >>> round(spec.update_row(g, w, m, v, *spec.get_hyperparameters(0))[0].item(), 4)
    6.0
    """

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.0
    _: dataclasses.KW_ONLY
    rowwise: bool = False
    row_steps: bool = False

    def short_name(self) -> str:
        return "rowwise_lamb" if self.rowwise else "lamb"

    def _is_rowwise(self) -> bool:
        return self.rowwise

    def _step_size(self, w: jax.Array, r: jax.Array, lr: jax.Array) -> jax.Array:
        return lr * trust_ratio(w, r)
