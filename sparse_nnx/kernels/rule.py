"""An optimizer's rule, bound to a width."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Arrays, Bounds, Hyperparameters
from sparse_nnx.storage.row_optimizer import RowOptimizer, slot_specs, slots_of
from sparse_nnx.storage.slots import SlotSpec


@dataclasses.dataclass(frozen=True)
class Rule:
    """The update of the first `width` columns of a row, weight bounds included."""

    optimizer: RowOptimizer
    width: int
    bounds: Bounds | None = None

    @property
    def name(self) -> str:
        return "".join(c if c.isalnum() else "_" for c in self.optimizer.short_name())

    @property
    def array_specs(self) -> tuple[SlotSpec, ...]:
        """The spec of each array that the rule updates: the table, then the slots."""
        return SlotSpec(), *slot_specs(self.optimizer).values()

    def row_types(self) -> list[jax.ShapeDtypeStruct]:
        """One row of each of those arrays."""
        return [
            jax.ShapeDtypeStruct((1, 1 if spec.per_row else self.width), spec.dtype)
            for spec in self.array_specs
        ]

    def __call__(self, g: Array, rows: Sequence[Array], scalars: Hyperparameters) -> Arrays:
        """Updates one row, given as arrays `(1, width)` and, for per-row slots, `(1, 1)`."""
        result = self.optimizer.update_row(g, *rows, *scalars)
        new = list(result) if isinstance(result, tuple | list) else [cast(Array, result)]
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

    def on_rows(self, g: Array, rows: Sequence[Array], scalars: Hyperparameters) -> Arrays:
        """Updates many rows: arrays `[n, width]` and, for per-row slots, `[n]`."""
        stacked = [x.reshape(len(x), 1, -1) for x in rows]
        new = jax.vmap(lambda g, rows: self(g, rows, scalars))(g[:, None], stacked)
        return tuple(x.reshape(old.shape) for x, old in zip(new, rows, strict=True))


@dataclasses.dataclass(frozen=True)
class _Write:
    """A scatter, as a rule without slots or hyperparameters."""

    add: bool

    def update_row(self, *args: Array) -> Arrays:
        g, w = args
        return (w + g if self.add else g,)

    def get_hyperparameters(self, step: Array) -> Arrays:
        return ()

    def short_name(self) -> str:
        return "add" if self.add else "assign"

    def slot_variables_initializers(self) -> tuple[()]:
        return ()


ADD, ASSIGN = _Write(add=True), _Write(add=False)
