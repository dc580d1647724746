"""A rule's fused sparse update as a function of plain arrays."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import ArrayInput, BackendName, Hyperparameters
from sparse_nnx.inputs.prepare import term_of_rows
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.kernels.registry import check_backend
from sparse_nnx.ops.row_order import read_logical
from sparse_nnx.ops.update import Controls, Launch, update
from sparse_nnx.storage.row_optimizer import RowOptimizer
from sparse_nnx.storage.stack import Stack, Table


@dataclasses.dataclass(frozen=True)
class SparseUpdate:
    """What `OptimizerSpec.get_optimizer_primitive` returns."""

    optimizer: RowOptimizer

    def __call__(
        self,
        ids: ArrayInput,
        table: ArrayInput,
        slots: Sequence[ArrayInput],
        grads: ArrayInput,
        hyperparameters: Hyperparameters,
        *,
        backend: BackendName = "auto",
    ) -> tuple[Array, tuple[Array, ...]]:
        """Sums `grads` by id and runs the rule once on each row that `ids` names.

        Args:
          ids: integers `[n]`, with -1 as padding.
          table: float32 `[V, D]`.
          slots: one array for each slot, `[V, D]` or, for a per-row slot, `[V]`.
          grads: `[n, D]`; `grads[i]` belongs to `ids[i]`.
          hyperparameters: the result of `get_hyperparameters(step)`.
          backend: as for `EmbeddingTables.init`.

        Returns:
          The new table and slots. They are repacked on every call, so train with
          `OptimizerState.update`, which works in place.

        Raises:
          ValueError: if the shapes don't fit together, or a known id is outside the table.
        """
        check_backend(backend)
        rows, width = jnp.shape(table)
        place = Table("table", rows, width, 0, round_up(rows, 8), 0, None)
        stack = Stack("table", (place,), self.optimizer, backend)
        storages = [stack.storage, *stack.slot_storages.values()]
        shapes = [storage.decoded_shape(rows, width) for storage in storages[1:]]
        if (given := [jnp.shape(slot) for slot in slots]) != shapes:
            name = self.optimizer.short_name()
            raise ValueError(f"{name} needs slots of shapes {shapes}, got {given}.")
        arrays = [
            storage.encode(pad_to(jnp.asarray(x, storage.dtype), (stack.shard_rows,)))
            for storage, x in zip(storages, [table, *slots], strict=True)
        ]
        terms = Terms((term_of_rows(place, ids, grads),))
        scalars = tuple(map(jnp.asarray, hyperparameters))
        launch = Launch((place,), self.optimizer, scalars, jnp.bool(True), {})
        controls = Controls([launch], jnp.uint32(0), jnp.int32(0))
        updated = update(stack, arrays, terms, controls, config=None)
        new, *new_slots = (
            read_logical(stack, place, *pair) for pair in zip(storages, updated, strict=True)
        )
        return new, tuple(new_slots)
