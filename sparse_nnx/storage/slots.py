"""Declares slots, which are an optimizer's state for each weight or each row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparse_nnx import _checks

Initializer: TypeAlias = Callable[..., jax.Array]
"""`(key, shape, dtype) -> array`, as in `jax.nn.initializers`. It need not take a `dtype`."""


@dataclasses.dataclass(frozen=True)
class SlotSpec:
    """Declares a slot, and is its constant initializer.

    Attributes:
      initial_value: what every entry starts as.
      per_row: one value a row instead of one an element.
      dtype: float32; a per-row slot may also be int32.

    Raises:
      ValueError: for any other type.

    >>> snx.SlotSpec(0.5, per_row=True)(None, (2,)).tolist()
    [0.5, 0.5]
    """

    initial_value: float = 0.0
    per_row: bool = False
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        _checks.number("SlotSpec", "initial_value", self.initial_value)
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.dtype != np.float32 and not (self.per_row and self.dtype == np.int32):
            raise ValueError(
                f"SlotSpec: dtype must be float32, or int32 with per_row=True; got {self.dtype}."
            )
        whole = self.initial_value == int(self.initial_value) and abs(self.initial_value) < 2**31
        if self.dtype == np.int32 and not whole:
            raise ValueError(f"SlotSpec: int32 can't hold {self.initial_value}. Use float32.")

    def __call__(
        self, key: object, shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns an array of that `shape` and `dtype`, all `initial_value`. `key` is not used."""
        return jnp.full(shape, self.initial_value, dtype or self.dtype)


@dataclasses.dataclass(frozen=True)
class StepSlot(SlotSpec):
    """A step number for each row. A row that is reset gets the current step."""

    per_row: bool = True
    dtype: DTypeLike = jnp.int32
