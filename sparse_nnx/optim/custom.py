"""An optimizer made from a user's function."""

import dataclasses
from collections.abc import Callable

import jax

from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import LearningRate, OptimizerSpec, Slots


@dataclasses.dataclass(frozen=True, eq=False)
class CustomOptimizerSpec(OptimizerSpec):
    """Runs `custom_computation_fn(g, w, *slots, lr) -> (w, *slots)` on each touched row.

    The function sees one row at a time, as arrays of shape `(1, D)`, and is fused like a built-in
    rule. For more hyperparameters than the learning rate, subclass `OptimizerSpec`.

    A slot with one value a row has the shape `(1, 1)`.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.
      custom_computation_fn: the rule, written with `jax.numpy`.
      stablehlo: must be `None`. jax-tpu-embedding takes a rule as text here.
      slot_variable_initializers_tuple: a `SlotSpec` or a JAX initializer for each slot. A named
        tuple also names them.
      short_name_str: the rule's name in summaries and checkpoints.

    Raises:
      ValueError, TypeError: naming the argument that is out of range.

    >>> def sign_sgd(g, w, lr):
    ...     return (w - lr * jnp.sign(g),)
    >>> spec = snx.CustomOptimizerSpec(0.25, sign_sgd)
    >>> spec.update_row(jnp.array([[9.0]]), jnp.array([[1.0]]), 0.25)[0].item()
    0.75
    """

    learning_rate: LearningRate = 0.001
    custom_computation_fn: Callable[..., Arrays] | None = None
    stablehlo: None = None
    slot_variable_initializers_tuple: Slots = ()
    short_name_str: str = "custom"

    def __post_init__(self) -> None:
        if self.stablehlo is not None or not callable(self.custom_computation_fn):
            raise ValueError(
                "CustomOptimizerSpec needs custom_computation_fn, a jax.numpy function "
                "(g, w, *slots, lr) -> (w, *slots). StableHLO text is not supported."
            )
        slots = self.slot_variable_initializers_tuple
        if not isinstance(slots, tuple | list) or not all(map(callable, slots)):
            raise TypeError(
                "CustomOptimizerSpec: slot_variable_initializers_tuple must be a tuple of "
                f"initializers, such as (snx.SlotSpec(0.1),), got {slots!r}."
            )

    def short_name(self) -> str:
        return self.short_name_str

    def slot_variables_initializers(self) -> Slots:
        slots = self.slot_variable_initializers_tuple
        return slots if isinstance(slots, tuple) else tuple(slots)

    def update_row(self, *operands: jax.Array) -> Arrays:
        assert self.custom_computation_fn is not None
        return self.custom_computation_fn(*operands)
