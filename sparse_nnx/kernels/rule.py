"""An optimizer's rule, bound to a width."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx.optim.base import Arrays, OptimizerSpec, SlotSpec, slot_spec, slots_of
from sparse_nnx.specs.table import Bounds


@dataclasses.dataclass(frozen=True)
class Rule:
    """The update of the first `width` columns of a row, weight bounds included."""

    optimizer: OptimizerSpec
    width: int
    bounds: Bounds | None = None

    @property
    def name(self) -> str:
        return "".join(c if c.isalnum() else "_" for c in self.optimizer.short_name())

    @property
    def array_specs(self) -> tuple[SlotSpec, ...]:
        """The spec of each array that the rule updates: the table, then the slots."""
        return SlotSpec(), *map(slot_spec, slots_of(self.optimizer).values())

    def row_types(self) -> list[jax.ShapeDtypeStruct]:
        """One row of each of those arrays."""
        return [
            jax.ShapeDtypeStruct((1, 1 if spec.per_row else self.width), spec.dtype)
            for spec in self.array_specs
        ]

    def __call__(self, g: jax.Array, rows: Sequence[jax.Array], scalars: Sequence[Any]) -> Arrays:
        """Updates one row, given as arrays `(1, width)` and, for per-row slots, `(1, 1)`."""
        result = self.optimizer.update_row(g, *rows, *scalars)
        new = list(result) if isinstance(result, tuple | list) else [result]
        owner = f"The rule of optimizer {self.optimizer.short_name()!r}"
        if len(new) != len(rows):
            raise ValueError(
                f"{owner} returned {len(new)} arrays. It must return the row and each of its "
                f"{len(rows) - 1} slots: (w, *slots)."
            )
        names = ["the row", *(f"slot {name!r}" for name in slots_of(self.optimizer))]
        for i, (name, old) in enumerate(zip(names, rows, strict=True)):
            value = jnp.asarray(new[i])
            if value.size not in (1, old.size):
                raise ValueError(
                    f"{owner} returned shape {value.shape} for {name}, which has {old.shape}."
                )
            new[i] = jnp.broadcast_to(value.reshape(1, -1), old.shape).astype(old.dtype)
        if self.bounds is not None:
            new[0] = jnp.clip(new[0], *self.bounds)
        return tuple(new)

    def on_rows(self, g: jax.Array, rows: Sequence[jax.Array], scalars: Sequence[Any]) -> Arrays:
        """Updates many rows: arrays `[n, width]` and, for per-row slots, `[n]`."""
        stacked = [x.reshape(len(x), 1, -1) for x in rows]
        new = jax.vmap(lambda g, rows: self(g, rows, scalars))(g[:, None], stacked)
        return tuple(x.reshape(old.shape) for x, old in zip(new, rows, strict=True))


class Add(OptimizerSpec):
    """Scatter-add, as a rule."""

    def update_row(self, g: jax.Array, w: jax.Array) -> Arrays:
        return (w + g,)


class Assign(OptimizerSpec):
    """Scatter, as a rule."""

    def update_row(self, g: jax.Array, w: jax.Array) -> Arrays:
        return (g,)
