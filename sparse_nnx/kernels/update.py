"""The values that describe one update of a shard to a backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int32

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import Count, Flag, Hyperparameters, Rows
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import BFLOAT16, FLOAT32, Storage
from sparse_nnx.storage.rounding import seed_of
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
      values: for each of those batches, the gradient of its bags, in float32 or bfloat16.
      width: the columns that count. Narrower values are zero beyond their own.
    """

    entries: Any
    values: Sequence[Float[Array, "bags _"]]
    width: int

    @property
    def dtype(self) -> np.dtype:
        """The type in which kernels read all the values: bfloat16 only if each has it."""
        return BFLOAT16 if all(x.dtype == BFLOAT16 for x in self.values) else FLOAT32

    def padded_values(self, width: int | None = None) -> list[Array]:
        """The values in `dtype`, all cut or padded to one width."""
        shapes = [(len(x), width or self.width) for x in self.values]
        return [*map(pad_to, (x[:, : self.width].astype(self.dtype) for x in self.values), shapes)]

    def joined_values(self) -> Rows:
        return jnp.concatenate(self.padded_values()).astype(FLOAT32)


@dataclasses.dataclass(frozen=True)
class Update:
    """Runs `rule` once on each row that the gradient touches, with the row's summed gradient.

    Attributes:
      storage: how the weights are stored.
      slot_dtype: the type of the slots that are as wide as a row.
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
    slot_dtype: np.dtype = FLOAT32

    @property
    def storages(self) -> list[Storage]:
        """How each updated array is stored: the weights, and then the slots."""
        return [
            self.storage,
            *(self.storage.for_slot(x, self.slot_dtype) for x in self.rule.array_specs[1:]),
        ]

    @property
    def seeds(self) -> dict[int, Count]:
        """The seed of each bfloat16 array, by its index. Each rounds with noise of its own."""
        seed = jnp.int32(self.seed)
        narrow = (i for i, storage in enumerate(self.storages) if storage.dtype == BFLOAT16)
        return {i: seed_of(seed + i) if i else seed for i in narrow}

    def without_own_steps(self) -> "Update | None":
        """This update without the `OWN_STEP` slot, or `None` if the rule has no such slot.

        The result is cheaper, and equivalent until a row is reset.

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
        """The bits of the program's scalar operands and then the `seeds`."""
        words = program.scalar_words(self.hyperparameters)
        return jnp.append(words, jnp.stack(seeds)) if (seeds := [*self.seeds.values()]) else words
