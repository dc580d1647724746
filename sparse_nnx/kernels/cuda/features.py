"""Describes batches to the kernels, as `Features` in src/features.cuh."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.backend import COMBINERS
from sparse_nnx.kernels.cuda import source
from sparse_nnx.kernels.cuda.launcher import Field

Launch: TypeAlias = Callable[[str, str, int, int, Sequence[Field]], list[Array]]
"""`launch(text, kernel, blocks, threads, fields)`: compiles a text, and runs one of its kernels."""

# The features that fit a parameter of 4 KiB, and one of 32 KiB, which needs a CUDA 12.1 driver.
FEW_FEATURES, _MOST_FEATURES = 48, 400
_OFFSET_CHECKS, _THREADS, _LANES_A_BAG = 8, 256, 8  # As in src/features.cuh and src/bags.cu.


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


@dataclasses.dataclass(frozen=True)
class Features:
    """As many flat batches as one launch can take.

    Attributes:
      bad_offsets: the verdicts of the kernel `check_offsets`, if any batch is ragged.
    """

    batches: Sequence[Batch]
    bad_offsets: Array | None = None

    @classmethod
    def split(cls, launch: Launch, batches: Sequence[Batch]) -> Iterator["Features"]:
        """The batches in as few launches as hold them, each with its offsets checked."""
        for first in range(0, len(batches), _MOST_FEATURES):
            own = cls(batches[first : first + _MOST_FEATURES])
            if any(batch.offsets is not None for batch in own.batches):
                own = dataclasses.replace(own, bad_offsets=own._check_offsets(launch))
            yield own

    @property
    def capacity(self) -> int:
        return FEW_FEATURES if len(self.batches) <= FEW_FEATURES else _MOST_FEATURES

    @property
    def size(self) -> int:
        """The number of ids."""
        return sum(batch.ids.size for batch in self.batches)

    @property
    def count(self) -> int:
        """The number of bags."""
        return sum(batch.count for batch in self.batches)

    def fields(
        self, blocks: Sequence[int] = (), spans: Sequence[int] = (), pools: bool = False
    ) -> list[Field]:
        """The struct's fields.

        Args:
          blocks: how many each batch gets, for a kernel whose blocks belong to one batch each.
          spans: for each batch of a gather, the threads that share a bag.
          pools: whether the kernel writes each batch's pooled rows.
        """
        entries = _starts([batch.ids.size for batch in self.batches])
        bags, first_blocks = _starts([batch.count for batch in self.batches]), _starts(blocks)
        fields: list[Field] = [self.bad_offsets, len(self.batches)]
        for i, x in enumerate(self.batches):
            pooled = jax.ShapeDtypeStruct((x.count, x.table.width), x.dtype)
            fields += [x.ids, x.weights, x.offsets, pooled if pools else None]
            fields += [x.ids.size, x.count, x.ids.shape[-1], x.table.offset, x.table.rows]
            fields += [x.table.width, COMBINERS.index(x.combiner), x.table.invalid_ids == "nan"]
            fields += [entries[i], bags[i], first_blocks[i] if blocks else 0]
            fields += [spans[i] if spans else 0]
        return fields

    def scales(self, launch: Launch) -> Array | None:
        """What each bag's sum is multiplied by, or `None` if every batch is summed."""
        if all(batch.combiner == "sum" for batch in self.batches):
            return None
        blocks = [-(-batch.count * _LANES_A_BAG // _THREADS) for batch in self.batches]
        fields = [jax.ShapeDtypeStruct((self.count,), COMPUTE_DTYPE), *self.fields(blocks)]
        return launch(source.bags(self.capacity), "bag_scales", sum(blocks), _THREADS, fields)[0]

    def _check_offsets(self, launch: Launch) -> Array:
        blocks = len(self.batches) * _OFFSET_CHECKS
        # The fields are the same for a lookup and its update, so XLA runs this once for both.
        bare = Features([x.without_nan().replace(weights=None) for x in self.batches])
        fields = [jax.ShapeDtypeStruct((blocks,), jnp.int32), *bare.fields()]
        return launch(source.bags(self.capacity), "check_offsets", blocks, _THREADS, fields)[0]
