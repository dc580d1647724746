"""Multiplies any rule's learning rate at run time."""

import inspect
from collections.abc import Sequence
from typing import Any

from jax import Array

from sparse_nnx._types import Count, Scalar
from sparse_nnx.optim.base import OptimizerSpec, Step


class _ScaledView:
    """A read-only view of a spec, whose `get_learning_rate` is multiplied by a factor.

    The spec's methods are bound to the view, so that they see the scaled rate too.

    Attributes:
      was_rate_read: whether any of them has asked for it.
    """

    def __init__(self, spec: OptimizerSpec, factor: Scalar) -> None:
        self._viewed, self._factor, self.was_rate_read = spec, factor, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `super()` in a subclass's method checks this.
        return type(self._viewed)

    def get_learning_rate(self, step: Step = None) -> Array:
        self.was_rate_read = True
        return self._viewed.get_learning_rate(step) * self._factor

    def __getattr__(self, name: str) -> Any:
        found = inspect.getattr_static(self._viewed, name)
        is_method = name not in vars(self._viewed) and hasattr(found, "__get__")
        return found.__get__(self, type(self._viewed)) if is_method else found


def scaled_hyperparameters(spec: OptimizerSpec, step: Count, scale: Scalar) -> Sequence[Array]:
    """`spec.get_hyperparameters(step)`, had its learning rate been `scale` times as large."""
    view = _ScaledView(spec, scale)
    hyperparameters = view.get_hyperparameters(step)
    if not view.was_rate_read:
        raise ValueError(
            f"rate_scale can't reach the rate of {type(spec).__name__}. Have its "
            "get_hyperparameters call self.get_learning_rate(step)."
        )
    return hyperparameters
