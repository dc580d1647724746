"""Stochastic gradient descent."""

import dataclasses

import jax

from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import LearningRate, OptimizerSpec, Slots, named_slots
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True, eq=False)
class SGDOptimizerSpec(OptimizerSpec):
    """SGD, with optional momentum and coupled weight decay on touched rows.

    ::

        d = g + weight_decay·w
        m = momentum·m + d                      (with momentum)
        d = d + momentum·m if nesterov else m   (with momentum)
        w -= lr·d

    Paper: Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in
      deep learning", 2013.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      momentum: the decay of `m`, the slot `momentum`. At 0 there is no slot.
      nesterov: whether the step looks ahead by the momentum.
      weight_decay: added to the gradient of touched rows, as an L2 penalty.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> sgd = snx.SGDOptimizerSpec(0.5)
    >>> sgd.update_row(jnp.array([[2.0]]), jnp.array([[3.0]]), 0.5)[0].item()
    2.0
    """

    learning_rate: LearningRate = 0.001
    _: dataclasses.KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._check("momentum", at_least=0, below=1)
        self._check("weight_decay", at_least=0)

    def short_name(self) -> str:
        return "sgd"

    def slot_variables_initializers(self) -> Slots:
        return named_slots(momentum=SlotSpec()) if self.momentum else named_slots()

    def update_row(self, g: jax.Array, w: jax.Array, *rest: jax.Array) -> Arrays:
        *slots, lr = rest
        if self.weight_decay:
            g = g + self.weight_decay * w
        if not self.momentum:
            return (w - lr * g,)
        m = self.momentum * slots[0] + g
        return w - lr * (g + self.momentum * m if self.nesterov else m), m
