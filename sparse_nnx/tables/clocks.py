"""Corrects the slots that hold step numbers after rows are written or a table is frozen."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Int32

from sparse_nnx._arrays import once_if
from sparse_nnx._types import Count, Stored
from sparse_nnx.ops import row_order
from sparse_nnx.ops.norms import table_of_row
from sparse_nnx.ops.row_order import replicated_zeros
from sparse_nnx.storage.row_optimizer import LAST_CHANGE
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.writes import Writes

LAST_STEP = "last_step"
"""The slot from which AdamW's `catch_up` counts the steps that a row has missed."""


class Clocks(NamedTuple):
    """An optimizer state's counters for one stack. Each is `None` if the stack has no use for it.

    Attributes:
      paused: for a stack that catches up, how many steps each table has now been frozen for.
      has_new_rows: for one that counts rows' own steps, 1 once any row does.
    """

    paused: Int32[Array, " tables"] | None = None
    has_new_rows: Count | None = None

    @classmethod
    def start(cls, stack: Stack) -> "Clocks":
        return cls(
            replicated_zeros(stack.mesh, (len(stack.tables),)) if stack.catches_up else None,
            replicated_zeros(stack.mesh) if stack.counts_own_steps else None,
        )

    def with_new_rows(self) -> "Clocks":
        """The clocks once some rows have been reset."""
        return (
            self if self.has_new_rows is None else self._replace(has_new_rows=self.has_new_rows | 1)
        )


@functools.partial(jax.jit, static_argnums=0)
def update_step_slots(
    stack: Stack,
    slots: dict[str, Stored],
    writes: Writes,
    clocks: Clocks,
    step: Count,
    taken: Bool[Array, ""],
    is_training: Bool[Array, " tables"],
) -> tuple[dict[str, Stored], Writes, Clocks]:
    """Updates the slots that hold step numbers, before an optimizer step.

    Rows written since the last update are recorded as changed in this step, with no missed weight
    decay. So are all rows of weights that were replaced. When a frozen table resumes training, its
    rows' `LAST_STEP` advances by the number of frozen steps, so that no decay is applied for them.
    Either case costs one pass over a value per row, in the first step after the write or the
    resumption.

    Args:
      slots: whichever of `LAST_CHANGE` and `LAST_STEP` the stack has.
      taken: false if this step is skipped, in which case nothing changes.
      is_training: whether each table learns in this step.
    """
    is_replaced, thawed = writes.were_replaced(stack, step), None
    is_due = (writes.any_marks[stack.key] > 0) | is_replaced
    if clocks.paused is not None:
        thawed = jnp.where(is_training, clocks.paused, 0)
        is_due |= thawed.any()
        paused = jnp.where(is_training, 0, clocks.paused + 1)
        clocks = clocks._replace(paused=jnp.where(taken, paused, clocks.paused))

    def on_shard(
        arrays: tuple, is_due: Array, is_replaced: Array, step: Count, thawed: Array | None
    ) -> tuple:
        def apply(arrays: tuple[Stored, dict[str, Stored]]) -> tuple:
            marks, slots = arrays[0], dict(arrays[1])
            is_written = (marks > 0) | is_replaced
            if stack.tracks_changes:
                slots[LAST_CHANGE] = jnp.where(is_written, step + 1, slots[LAST_CHANGE])
            if thawed is not None:
                shift = thawed[table_of_row(stack, jnp.arange(len(marks), dtype=jnp.int32))]
                moved = jnp.minimum(slots[LAST_STEP], step - shift) + shift
                slots[LAST_STEP] = jnp.where(is_written, step, moved)
            return marks * 0, slots

        return once_if(is_due, apply, arrays)

    in_specs = stack.spec, *[PartitionSpec()] * 4
    marks, slots = row_order.on_shards(stack, on_shard, in_specs)(
        (writes.marks[stack.key], slots), is_due & taken, is_replaced, step, thawed
    )
    writes = writes.with_marks(stack, marks, ~taken & (writes.any_marks[stack.key] > 0))
    return slots, writes.after_update(stack, step, taken), clocks
