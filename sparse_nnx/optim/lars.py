"""Layer-wise adaptive rate scaling, with each row as a layer."""

import dataclasses

import jax

from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import LearningRate, OptimizerSpec, Slots, named_slots, trust_ratio
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True, eq=False)
class LarsOptimizerSpec(OptimizerSpec):
    """LARS: SGD with momentum, whose step for a row is in proportion to that row's length.

    It is `optax.lars` on each touched row. With norms of one row::

        u = g + weight_decay·w
        u *= trust_coefficient·‖w‖/‖u‖        (unless either norm is 0)
        m = momentum·m - lr·u
        w += m

    Paper: You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      momentum: the decay of the slot `momentum`.
      weight_decay: applied to touched rows only.
      trust_coefficient: scales the step of every row that is not zero.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> spec = snx.LarsOptimizerSpec(trust_coefficient=0.5)
    >>> g, w, m = jnp.array([3.0, 8.0, 0.0]).reshape(3, 1, 1)
    >>> [round(x.item(), 4) for x in spec.update_row(g, w, m, 0.5)]
    [6.0, -2.0]
    """

    learning_rate: LearningRate = 0.001
    momentum: float = 0.9
    weight_decay: float = 0.0
    trust_coefficient: float = 0.001

    def __post_init__(self) -> None:
        self._check("momentum", at_least=0, below=1)
        self._check("weight_decay", at_least=0)
        self._check("trust_coefficient", above=0)

    def short_name(self) -> str:
        return "lars"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(momentum=SlotSpec())

    def update_row(self, g: jax.Array, w: jax.Array, m: jax.Array, lr: jax.Array) -> Arrays:
        if self.weight_decay:
            g = g + self.weight_decay * w
        m = self.momentum * m - lr * trust_ratio(w, g, self.trust_coefficient) * g
        return w + m, m
