"""The values that describe one update of a shard to a backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import Count, Flag, Hyperparameters, Rows
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import BFLOAT16, Storage
from sparse_nnx.storage.row_optimizer import Bookkeeping


class Sorted(Protocol):
    """What `Backend.sort` gives: ids in order of row, in a form that the backend chooses."""

    def shifted(self, first_row: Array) -> Any:
        """The same ids, for a shard that starts at that row of its array."""


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The gradient of a shard's rows: each sorted id adds its factor times its bag's values.

    Attributes:
      entries: the `Sorted` ids of some batches, from the backend that is given this gradient.
      values: for each of those batches, the gradient of its bags.
      width: the columns that count. Narrower values are zero beyond their own.
    """

    entries: Any
    values: Sequence[Float32[Array, "bags _"]]
    width: int

    def padded_values(self, width: int | None = None) -> list[Rows]:
        """The values, all cut or padded to one width."""
        return [pad_to(x[:, : self.width], (len(x), width or self.width)) for x in self.values]

    def joined_values(self) -> Rows:
        return jnp.concatenate(self.padded_values())


@dataclasses.dataclass(frozen=True)
class Update:
    """Runs `rule` once on each row that the gradient touches, with the row's summed gradient.

    Attributes:
      storage: how the weights are stored.
      enabled: a boolean scalar. If it is false, nothing changes.
      seed: for stochastic rounding.
      has_new_rows: if false, the slot `OWN_STEP` is 0 in every row, so a backend may leave it out.
    """

    storage: Storage
    gradient: Gradient
    rule: Rule
    hyperparameters: Hyperparameters = ()
    enabled: Flag = True
    seed: Count | int = 0
    has_new_rows: Flag = True

    @property
    def storages(self) -> list[Storage]:
        """How each updated array is stored: the weights, and then the slots."""
        return [self.storage, *map(self.storage.for_slot, self.rule.array_specs[1:])]

    def without_own_steps(self) -> "Update | None":
        """The cheaper update that is the same until a row is reset, or `None` if this is it.

        It does not take the last array, and does nothing if the stack `has_new_rows`.
        """
        both = self.rule.optimizer
        if not (isinstance(both, Bookkeeping) and both.counts_own_steps):
            return None
        rule = Bookkeeping(both.rule, True, False) if both.tracks_changes else both.rule
        return dataclasses.replace(
            self,
            rule=dataclasses.replace(self.rule, optimizer=rule),
            hyperparameters=self.hyperparameters[: None if both.tracks_changes else -1],
            enabled=jnp.logical_and(self.enabled, jnp.logical_not(self.has_new_rows)),
        )

    def scalar_words(self, program: Program) -> Int32[Array, " words"]:
        """The bits of the program's scalar operands and then, for a bfloat16 table, the seed."""
        words = program.scalar_words(self.hyperparameters)
        return jnp.append(words, jnp.int32(self.seed)) if self.storage.dtype == BFLOAT16 else words
