"""What the lower layers know of an optimizer: its rule, its slots, and the hidden slots we add."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from sparse_nnx.storage.slots import Initializer, SlotSpec, StepSlot

LAST_CHANGE = "last change"
"""With `track_changes`, a hidden slot: the step of the row's last update or write, plus one."""

OWNER = "owner"
"""For a keyed table that has slots, a hidden slot that no update touches: a hash of the key for
which the row's slots were trained."""

LAST_STEP = "last_step"
"""The slot from which a rule counts the steps that a row has missed."""
ROW_STEPS = "row_steps"
"""The slot in which a rule with `row_steps=True` counts each row's updates."""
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
