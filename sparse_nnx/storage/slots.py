"""Slots, which are an optimizer's state for each row, and what the lower layers ask of a rule."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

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
"""With `track_changes`, a hidden slot: the step of the row's last update or write, plus one."""

OWN_STEP = "own step"
"""Under a bias correction, a hidden slot: for a row that was reset or added, the number of its
next update, from 1. A row that has been there from the start has 0, and goes by the global step."""


class RowOptimizer(Protocol):
    """The part of `OptimizerSpec` that stacks and kernels use, documented there."""

    def update_row(self, *args: jax.Array) -> Sequence[jax.Array]: ...

    def get_hyperparameters(self, step: jax.Array) -> Sequence[jax.Array]: ...

    def short_name(self) -> str: ...

    def slot_variables_initializers(self) -> tuple[Initializer, ...]: ...


def slots_of(optimizer: RowOptimizer | None) -> dict[str, Initializer]:
    """The slot initializers by name. Those of a plain tuple are `slot_0`, `slot_1`, ..."""
    if isinstance(optimizer, Bookkeeping):
        return slots_of(optimizer.rule) | optimizer.hidden_slots
    initializers = () if optimizer is None else optimizer.slot_variables_initializers()
    names = getattr(initializers, "_fields", [f"slot_{i}" for i in range(len(initializers))])
    return dict(zip(names, initializers, strict=True))


def slot_specs(optimizer: RowOptimizer | None) -> dict[str, SlotSpec]:
    """The kind of each slot, by name. A plain initializer makes a value for each element."""
    slots = slots_of(optimizer).items()
    return {name: x if isinstance(x, SlotSpec) else SlotSpec() for name, x in slots}


@dataclasses.dataclass(frozen=True)
class Bookkeeping:
    """An optimizer's rule, or none, with hidden slots after its own.

    It takes the rule's hyperparameters and then, if it has hidden slots, the step from 1.

    Attributes:
      tracks_changes: whether it has the slot `LAST_CHANGE`.
      counts_own_steps: whether it has the slot `OWN_STEP`, which then comes last.
    """

    rule: Any
    tracks_changes: bool
    counts_own_steps: bool

    @classmethod
    def around(
        cls, rule: RowOptimizer | None, tracks_changes: bool, counts_own_steps: bool
    ) -> RowOptimizer | None:
        """The rule itself, if it needs no hidden slot."""
        needs_any = tracks_changes or counts_own_steps
        return cls(rule, tracks_changes, counts_own_steps) if needs_any else rule

    @property
    def hidden_slots(self) -> dict[str, SlotSpec]:
        changes = {LAST_CHANGE: StepSlot()} if self.tracks_changes else {}
        own_step = SlotSpec(0, per_row=True, dtype=jnp.int32)
        return changes | ({OWN_STEP: own_step} if self.counts_own_steps else {})

    def update_row(self, *args: jax.Array) -> Sequence[jax.Array]:
        own = 2 + len(slots_of(self.rule))
        first_scalar = own + len(self.hidden_slots)
        *scalars, step = args[first_scalar:]
        hidden = [step] * self.tracks_changes
        if self.counts_own_steps:
            count = args[first_scalar - 1]
            scalars = self.rule.correct_for_row(scalars, step, count)
            hidden.append(jnp.where(count > 0, jnp.minimum(count, 2**31 - 2) + 1, 0))
        new = self.rule.update_row(*args[:own], *scalars)
        return *(new if isinstance(new, tuple | list) else [new]), *hidden

    def get_hyperparameters(self, step: jax.Array) -> Sequence[jax.Array]:
        return *(self.rule.get_hyperparameters(step) if self.rule else ()), step + 1

    def short_name(self) -> str:
        return self.rule.short_name() if self.rule else "frozen"

    def slot_variables_initializers(self) -> tuple[Initializer, ...]:
        return tuple(slots_of(self).values())
