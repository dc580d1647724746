"""The base of the rules whose moments start at zero, and are scaled up to make up for it."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx._types import Arrays
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.optim.base import OptimizerSpec, Slots, Step, named_slots
from sparse_nnx.storage.row_optimizer import ROW_STEPS
from sparse_nnx.storage.slots import Initializer, SlotSpec


class BiasCorrectedSpec(OptimizerSpec):
    """A rule whose correction goes by the global step or, with `row_steps`, by each row's own.

    A subclass describes itself for the global step, in the three abstract methods here, and gives
    `correct_for_row`.
    """

    row_steps: bool

    @abc.abstractmethod
    def _moments(self) -> dict[str, Initializer]:
        """Its slots, without the count of `row_steps`."""

    @abc.abstractmethod
    def _scalars(self, step: Step) -> Arrays:
        """Its hyperparameters, corrected for the global step."""

    @abc.abstractmethod
    def _update(self, *args: Any) -> Arrays:
        """`update_row`, on those slots and hyperparameters."""

    def slot_variables_initializers(self) -> Slots:
        count = {ROW_STEPS: SlotSpec(0, per_row=True, dtype=jnp.int32)} if self.row_steps else {}
        return named_slots(**self._moments(), **count)

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        if not self.row_steps:
            return self._scalars(step)
        step = 0 if step is None else step
        return *self._scalars(step), jnp.asarray(step, jnp.int32) + 1

    def update_row(self, *args: jax.Array) -> Arrays:
        if not self.row_steps:
            return self._update(*args)
        arrays = args[: 2 + len(self._moments())]
        count, *scalars, step = args[2 + len(self._moments()) :]
        count = jnp.minimum(count, MOST - 1) + 1
        return *self._update(*arrays, *self.correct_for_row(scalars, step, count)), count

    def corrects_bias(self) -> bool:
        # A subclass with hyperparameters of its own may have them in any order.
        is_ours = type(self).get_hyperparameters is BiasCorrectedSpec.get_hyperparameters
        return is_ours and not self.row_steps
