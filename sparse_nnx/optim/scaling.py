"""Multiplies any rule's learning rate at run time."""

import copy
from collections.abc import Sequence

import jax
from jax import Array

from sparse_nnx._types import Count, Scalar
from sparse_nnx.optim.base import OptimizerSpec, Step


def scaled_hyperparameters(spec: OptimizerSpec, step: Count, scale: Scalar) -> Sequence[Array]:
    """`spec.get_hyperparameters(step)`, had its learning rate been `scale` times as large."""
    is_used = False

    def scaled_rate(step: Step = None) -> jax.Array:
        nonlocal is_used
        is_used = True
        return spec.get_learning_rate(step) * scale

    scaled = copy.copy(spec)
    vars(scaled)["get_learning_rate"] = scaled_rate
    hyperparameters = scaled.get_hyperparameters(step)
    if not is_used:
        raise ValueError(
            f"rate_scale can't reach the rate of {type(spec).__name__}. Have its "
            "get_hyperparameters call self.get_learning_rate(step)."
        )
    return hyperparameters
