"""The specs of tables that optax trains. Their rule is known only once a transform is traced."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import optax

from sparse_nnx._functions import fingerprint
from sparse_nnx._types import Arrays
from sparse_nnx.optim.base import OptimizerSpec, Slots, Step
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True)
class OptaxSlot(SlotSpec):
    """A table's part of an optax state.

    Attributes:
      place: the path of its leaf in that state.
      copies_weights: whether it starts as a copy of the weights, and not as `initial_value`.
    """

    place: tuple[str, ...] = ()
    copies_weights: bool = False


class _NamedSlots(tuple):
    """Like a named tuple, whose names need not be identifiers."""

    _fields: tuple[str, ...]


class TracedSpec(OptimizerSpec):
    """A table that optax trains.

    Args:
      tx: its own transform, or `None` if it follows that of its model's optimizer.
      by_table: in an optimizer state, the slots of each table of the stack.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation | None = None,
        by_table: Mapping[str, Mapping[str, OptaxSlot]] | None = None,
    ) -> None:
        self.tx, self.by_table = tx, {name: dict(x) for name, x in (by_table or {}).items()}

    def _identify(self) -> Any:
        """A program makes its transforms anew for each model, so they are compared by content."""
        slots = tuple((name, tuple(own.items())) for name, own in self.by_table.items())
        return type(self), fingerprint(self.tx), slots

    def update_row(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An optax transform has no rule for one row until it is traced.")

    def short_name(self) -> str:
        return "optax"

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        return ()

    def slot_variables_initializers(self) -> Slots:
        """The slots of all the stack's tables together."""
        every: dict[str, OptaxSlot] = {}
        for name, slot in (x for own in self.by_table.values() for x in own.items()):
            if every.setdefault(name, slot).per_row != slot.per_row:
                raise ValueError(
                    f"The tables {list(self.by_table)} share a stack, but their state {name!r} has "
                    "two shapes. Keep them apart with prepare_feature_specs_for_training."
                )
        slots = _NamedSlots(every.values())
        slots._fields = tuple(every)
        return slots

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.tx, self.by_table)

    def __repr__(self) -> str:
        slots = f" with slots {list(self.slot_variables_initializers()._fields)}"  # type: ignore[attr-defined]
        return ("the optimizer's tx" if self.tx is None else "optax") + (
            slots if self.by_table else ""
        )


FOLLOWS_TX = TracedSpec()
"""The default of `optimizer=`."""

TableRule: TypeAlias = OptimizerSpec | optax.GradientTransformation | None
"""What `optimizer=` takes."""


def as_spec(rule: Any) -> Any:
    """An optax transform as a spec. Anything else is returned as it is."""
    is_optax = hasattr(rule, "init") and hasattr(rule, "update")
    return TracedSpec(rule) if is_optax and not isinstance(rule, OptimizerSpec) else rule
