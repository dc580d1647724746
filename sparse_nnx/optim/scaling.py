"""Multiplies any rule's learning rate at run time."""

import copy
from collections.abc import Sequence

from jax import Array

from sparse_nnx._types import Count, Scalar
from sparse_nnx.optim.base import OptimizerSpec, Step


def scaled_hyperparameters(spec: OptimizerSpec, step: Count, scale: Scalar) -> Sequence[Array]:
    """`spec.get_hyperparameters(step)`, had its learning rate been `scale` times as large."""
    steps_read: list[Step] = []

    def get_learning_rate(step: Step = None) -> Array:
        steps_read.append(step)
        return spec.get_learning_rate(step) * scale

    scaled = copy.copy(spec)
    vars(scaled)["get_learning_rate"] = get_learning_rate  # Specs are frozen against `setattr`.
    hyperparameters = scaled.get_hyperparameters(step)
    if not steps_read:
        raise ValueError(
            f"rate_scale can't reach the rate of {type(spec).__name__}. Have its "
            "get_hyperparameters call self.get_learning_rate(step)."
        )
    return hyperparameters
