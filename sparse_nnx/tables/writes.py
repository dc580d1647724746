"""What `set_rows` and `set_table` have done to some tables since their last update.

Those methods don't have the optimizer's state at hand. So the tables keep a record, and the next
update moves it into the state. They also carry the step of their last update, by which the state
knows weights that were loaded from elsewhere, as `nnx.update` or `restore` can do.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Float32

from sparse_nnx._types import Count, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.prepare import total_invalid
from sparse_nnx.ops import by_id, row_order
from sparse_nnx.ops.row_order import replicated_zeros
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.layout import Layout

MARKS = Storage(1, 1, per_row=True)
"""How a stack's marks are stored."""

UNKNOWN_STEP = -1
"""The `updated_at` of tables from a checkpoint that does not record it."""

_STEP_PERIOD = 2**24  # Up to here, float32 holds every integer.


def keeps_marks(stack: Stack) -> bool:
    """Whether the stack's optimizer state depends on when its rows were written."""
    return stack.tracks_changes or stack.catches_up


class Writes(NamedTuple):
    """The writes since the last update, in floats because `jax.grad` refuses integer leaves.

    Attributes:
      invalid: how many of the ids that were given lay outside their table.
      marks: for each stack that `keeps_marks`, by its key, whether each row was written.
      any_marks: for the same stacks, whether any was.
      updated_at: for the same stacks, the state's step after their last update, modulo 2^24.
    """

    invalid: Float32[Array, ""]
    marks: Mapping[str, Stored]
    any_marks: Mapping[str, Float32[Array, ""]]
    updated_at: Mapping[str, Float32[Array, ""]]

    @classmethod
    def none(cls, layout: Layout) -> "Writes":
        stacks = [stack for stack in layout.stacks if keeps_marks(stack)]
        return cls(
            replicated_zeros(layout.mesh, dtype=np.float32),
            {stack.key: row_order.constant_array(stack, MARKS, 0) for stack in stacks},
            {stack.key: replicated_zeros(layout.mesh, dtype=np.float32) for stack in stacks},
            {stack.key: replicated_zeros(layout.mesh, dtype=np.float32) for stack in stacks},
        )

    @classmethod
    def specs(cls, layout: Layout, batch_axes: int) -> "Writes":
        marks = {x.key: x.batched_spec(batch_axes) for x in layout.stacks if keeps_marks(x)}
        scalars = dict.fromkeys(marks, PartitionSpec())
        return cls(PartitionSpec(), marks, scalars, scalars)  # type: ignore[arg-type]

    @property
    def invalid_count(self) -> Count:
        return jnp.clip(self.invalid, 0, 2**30).astype(jnp.int32)

    def renamed(self, keys: Mapping[str, str]) -> "Writes":
        """For tables whose stacks have other keys. `keys` maps each new one to the old."""
        by_stack = ({new: x[old] for new, old in keys.items()} for x in self[1:])  # type: ignore[index]
        return Writes(self.invalid, *by_stack)

    def with_marks(self, stack: Stack, marks: Stored, any_marks: Array) -> "Writes":
        flags = {**self.any_marks, stack.key: any_marks.astype(jnp.float32)}
        return self._replace(marks={**self.marks, stack.key: marks}, any_marks=flags)

    def were_replaced(self, stack: Stack, step: Count) -> Bool[Array, ""]:
        """Whether a stack's weights are others than those that a state at `step` last updated."""
        at = self.updated_at[stack.key]
        return (step > 0) & (at != UNKNOWN_STEP) & (at != (step % _STEP_PERIOD).astype(at.dtype))

    def after_update(self, stack: Stack, step: Count, taken: Bool[Array, ""]) -> "Writes":
        """Records the update of a state that was at `step`, if it is `taken`."""
        old = self.updated_at[stack.key]
        new = jnp.where(taken, ((step + 1) % _STEP_PERIOD).astype(old.dtype), old)
        return self._replace(updated_at={**self.updated_at, stack.key: new})

    def after_rows(self, stack: Stack, batch: Batch) -> "Writes":
        """Records a write to the rows in `batch`, one id per bag, and counts its invalid ids."""
        new = self._replace(
            invalid=self.invalid + total_invalid([batch]).astype(self.invalid.dtype)
        )
        if not keeps_marks(stack):
            return new
        ones = jnp.ones(batch.ids.shape[:-1], jnp.float32)
        marks = by_id.set_rows(stack, MARKS, self.marks[stack.key], batch, ones)
        return new.with_marks(stack, marks, self.any_marks[stack.key] * 0 + 1)

    def after_table(self, stack: Stack, table: Table) -> "Writes":
        if not keeps_marks(stack):
            return self
        ones = jnp.ones(table.rows, jnp.float32)
        marks = row_order.write_logical(stack, table, MARKS, self.marks[stack.key], ones)
        return self.with_marks(stack, marks, self.any_marks[stack.key] * 0 + 1)
