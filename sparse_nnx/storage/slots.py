"""Slots, which are an optimizer's state for each row, and what the lower layers ask of a rule."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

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
        return jnp.full(shape, self.initial_value, dtype or self.dtype)


@dataclasses.dataclass(frozen=True)
class StepSlot(SlotSpec):
    """A step number for each row. A row that is reset gets the current step."""

    per_row: bool = True
    dtype: DTypeLike = jnp.int32


LAST_CHANGE = "last change"
"""With `track_changes`, a hidden slot: what `state.step` is once a row's latest change is over."""


class RowOptimizer(Protocol):
    """The part of `OptimizerSpec` that stacks and kernels use, documented there."""

    def update_row(self, *args: jax.Array) -> Sequence[jax.Array]: ...

    def get_hyperparameters(self, step: jax.Array) -> Sequence[jax.Array]: ...

    def short_name(self) -> str: ...

    def slot_variables_initializers(self) -> tuple[Initializer, ...]: ...


def slots_of(optimizer: RowOptimizer | None) -> dict[str, Initializer]:
    """The slot initializers by name. Those of a plain tuple are `slot_0`, `slot_1`, ..."""
    if isinstance(optimizer, Tracking):
        return slots_of(optimizer.rule) | {LAST_CHANGE: StepSlot()}
    initializers = () if optimizer is None else optimizer.slot_variables_initializers()
    names = getattr(initializers, "_fields", [f"slot_{i}" for i in range(len(initializers))])
    return dict(zip(names, initializers, strict=True))


def slot_specs(optimizer: RowOptimizer | None) -> dict[str, SlotSpec]:
    """The kind of each slot, by name. A plain initializer makes a value for each element."""
    slots = slots_of(optimizer).items()
    return {name: x if isinstance(x, SlotSpec) else SlotSpec() for name, x in slots}


@dataclasses.dataclass(frozen=True)
class Tracking:
    """A rule, or none, with one more slot and hyperparameter that record when a row was touched."""

    rule: RowOptimizer | None

    def update_row(self, *args: jax.Array) -> Sequence[jax.Array]:
        assert self.rule is not None
        own, (*_, step) = 2 + len(slots_of(self.rule)), args
        new = self.rule.update_row(*args[:own], *args[own + 1 : -1])
        return *(new if isinstance(new, tuple | list) else [new]), step  # type: ignore[return-value]

    def get_hyperparameters(self, step: jax.Array) -> Sequence[jax.Array]:
        return *(self.rule.get_hyperparameters(step) if self.rule else ()), step + 1

    def short_name(self) -> str:
        return self.rule.short_name() if self.rule else "frozen"

    def slot_variables_initializers(self) -> tuple[Initializer, ...]:
        return *slots_of(self.rule).values(), StepSlot()
