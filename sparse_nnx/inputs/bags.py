"""The forms in which users give ids."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from sparse_nnx._types import ArrayInput

PADDING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags:
    """Bags of ids along the last axis, padded with -1, with an optional weight for each id."""

    ids: ArrayInput
    weights: ArrayInput = None

    @classmethod
    def from_lists(
        cls,
        lists: Sequence[Sequence[int]],
        weights: Sequence[Sequence[float]] | None = None,
        width: int | None = None,
    ) -> "Bags":
        """Pads lists of ids to `width`, by default the longest. Fix it to avoid recompiling.

        >>> snx.Bags.from_lists([[4, 2], [], [7]]).ids.tolist()
        [[4, 2], [-1, -1], [7, -1]]
        """
        lengths = np.array([len(bag) for bag in lists], int)
        longest = int(lengths.max(initial=0))
        width = max(longest, 1) if width is None else width
        if longest > width:
            raise ValueError(
                f"Bag {lengths.argmax()} has {longest} ids, more than width={width}. Raise the "
                "width, or use snx.RaggedBags."
            )
        flat = np.array([i for bag in lists for i in bag])
        if flat.size and flat.dtype.kind not in "iu":
            raise TypeError(f"Ids must be integers, got {flat.dtype}. See snx.hash_ids.")
        if flat.size and (wide := flat[flat != flat.astype(np.int32)]).size:
            raise ValueError(f"Id {wide[0]} does not fit in int32. Map it with snx.hash_ids.")
        filled = np.arange(width) < lengths[:, None]
        ids = np.full(filled.shape, PADDING, np.int32)
        ids[filled] = flat
        if weights is None:
            return cls(ids)
        if [len(bag) for bag in weights] != lengths.tolist():
            raise ValueError(
                "weights must hold one number for each id, in lists as long as theirs."
            )
        padded = np.zeros(filled.shape, np.float32)
        padded[filled] = [x for bag in weights for x in bag]
        return cls(ids, padded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBags:
    """Bags of very different lengths in one buffer: bag `i` is `values[offsets[i]:offsets[i+1]]`.

    What lies outside every bag is ignored, so one buffer size can serve all batches.
    """

    values: ArrayInput
    offsets: ArrayInput
    weights: ArrayInput = None


Ids: TypeAlias = Bags | RaggedBags | ArrayInput
"""A feature's ids, in any form."""
