"""Launches the radix sort of src/sort.cu."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import round_up
from sparse_nnx._types import COMPUTE_DTYPE
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.kernels.cuda import source
from sparse_nnx.kernels.cuda.features import FEW_FEATURES, Features, Launch
from sparse_nnx.kernels.cuda.launcher import Field
from sparse_nnx.kernels.cuda.tuning import Tuning
from sparse_nnx.kernels.entries import SortedEntries

_DIGIT_BITS = 8  # Equals kDigitBits in src/sort.cu.


class Unsorted(NamedTuple):
    """An entry for each id of some batches.

    Attributes:
      arrays: the rows, the bags and, unless all are ones, the weights.
      bits: how many a row has. Padding's are all set, which puts it above every row.
      digit_counts: those of the first pass, if one launch made all the entries.
      id_counts: the valid and the invalid ids, in parts.
    """

    arrays: Sequence[Array]
    bits: int
    digit_counts: Array | None = None
    id_counts: Sequence[Int32[Array, "parts 2"]] = ()


def _digit_bits(bits: int) -> int:
    """Bits per radix digit: `bits` divided evenly over the fewest passes, rounded up."""
    return -(-bits // -(-bits // _DIGIT_BITS))


def _three(arrays: Sequence[Field]) -> list[Field]:
    return [*arrays, None, None, None][:3]


@dataclasses.dataclass(frozen=True)
class Sorter:
    """The sort's launches."""

    launch: Launch
    tuning: Tuning

    def _grid(self, size: int) -> tuple[int, int]:
        """The blocks for that many entries, and the entries of each warp."""
        warps = self.tuning.sort_warps
        a_warp = round_up(-(-size // (self.tuning.sort_blocks * warps)), 32)
        return -(-size // (a_warp * warps)), a_warp

    def _run(
        self, kernel: str, size: int, fields: Sequence[Field], features: int = FEW_FEATURES
    ) -> list[Array]:
        text, threads = source.sort(features, self.tuning), 32 * self.tuning.sort_warps
        return self.launch(text, kernel, self._grid(size)[0], threads, fields)

    def _counts_type(self, size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._grid(size)[0], 2**_DIGIT_BITS), jnp.uint32)

    def make_entries(self, batches: Sequence[Batch]) -> Unsorted:
        """Checks and counts the ids, and gives each its row, bag and factor."""
        check_size(sum(x.ids.size for x in batches), sum(x.count for x in batches))
        bits = max(x.table.offset + x.table.rows for x in batches).bit_length()
        has_factors = any(x.weights is not None or x.combiner != "sum" for x in batches)
        made, first_bag = [], 0
        for features in Features.split(self.launch, batches):
            size, kinds = features.size, (jnp.int32, jnp.int32, COMPUTE_DTYPE)[: 2 + has_factors]
            blocks, a_warp = self._grid(size)
            fields = _three([jax.ShapeDtypeStruct((size,), kind) for kind in kinds]) + _three([])
            fields += [self._counts_type(size), size, a_warp, 0, _digit_bits(bits)]
            fields += [jax.ShapeDtypeStruct((blocks, 2), jnp.int32), features.scales(self.launch)]
            fields += [first_bag, *features.fields()]
            made.append(self._run("make_entries", size, fields, features.capacity))
            first_bag += features.count
        *arrays, digit_counts, id_counts = zip(*made, strict=True)
        counts = digit_counts[0] if len(made) == 1 else None
        return Unsorted([*map(jnp.concatenate, arrays)], bits, counts, id_counts)

    def sort(self, entries: Unsorted) -> SortedEntries:
        arrays, counts, size = entries.arrays, entries.digit_counts, len(entries.arrays[0])
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        for shift in range(0, entries.bits, bits := _digit_bits(entries.bits)):
            numbers = size, self._grid(size)[1], shift, bits
            if shift or counts is None:
                fields = [*_three(arrays[:1]), *_three([]), self._counts_type(size), *numbers]
                (counts,) = self._run("count_digits", size, fields)
            arrays = self._run(
                "move_entries", size, [*_three(arrays), *_three(types), counts, *numbers]
            )
        return SortedEntries(arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None)
