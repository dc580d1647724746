"""A rule's fused sparse update as a function of plain arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

Updated = tuple[jax.Array, tuple[jax.Array, ...]]


@dataclasses.dataclass(frozen=True)
class SparseUpdate:
    """What `OptimizerSpec.get_optimizer_primitive` returns."""

    optimizer: Any

    # The kernels depend on this layer, so the layer that joins the two fills this in.
    implementation: ClassVar[Callable[..., Updated]]

    def __call__(
        self,
        ids: Any,
        table: Any,
        slots: Sequence[Any],
        grads: Any,
        hyperparameters: Sequence[Any],
        *,
        backend: str = "auto",
    ) -> Updated:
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
        """
        return SparseUpdate.implementation(
            self.optimizer, ids, table, slots, grads, hyperparameters, backend
        )
