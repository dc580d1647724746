"""Launches the radix sort of src/sort.cu."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import round_up
from sparse_nnx._types import COMPUTE_DTYPE
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.kernels.cuda import nvrtc, source
from sparse_nnx.kernels.cuda.features import FEW_FEATURES, Features, Launch
from sparse_nnx.kernels.cuda.launcher import Field
from sparse_nnx.kernels.cuda.tuning import Tuning
from sparse_nnx.kernels.entries import SortedEntries

_DIGIT_BITS, _THREADS, _TILE = 9, 512, 2048  # As in src/sort.cu.


class Unsorted(NamedTuple):
    """An entry for each id of some batches.

    Attributes:
      arrays: as for `Entries` in src/sort.cu: the rows, the bags and the weights, or `None`.
      bits: how many a row has. Padding's are all set, which puts it above every row.
      digit_counts: those of the first pass, if one launch made all the entries.
      id_counts: the valid and the invalid ids, in parts.
    """

    arrays: Sequence[Array | None]
    bits: int
    digit_counts: Array | None = None
    id_counts: Sequence[Int32[Array, "parts 2"]] = ()


def _digit_bits(bits: int) -> int:
    """Bits per radix digit: `bits` divided evenly over the fewest passes, rounded up."""
    return -(-bits // -(-bits // _DIGIT_BITS))


_NO_ENTRIES = [None] * 3


def _types(size: int, is_paired: bool, has_weights: bool) -> list[jax.ShapeDtypeStruct | None]:
    """Those of new `Entries`."""
    words, pairs = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((size,), (size, 2)))
    weights = jax.ShapeDtypeStruct((size,), COMPUTE_DTYPE) if has_weights else None
    return [pairs, None, weights] if is_paired else [words, words, weights]


def _like(types: Sequence[object], written: Sequence[Array]) -> list[Array | None]:
    """The arrays that a launch wrote for those types, with `None` where there was none."""
    found = iter(written)
    return [None if kind is None else next(found) for kind in types]


@dataclasses.dataclass(frozen=True)
class Sorter:
    """The sort's launches."""

    launch: Launch
    tuning: Tuning

    def _grid(self, size: int) -> tuple[int, int]:
        """The blocks for that many entries, and the entries of each."""
        most = self.tuning.sort_blocks or nvrtc.multiprocessors()
        a_block = round_up(-(-size // most), _TILE)
        return -(-size // a_block), a_block

    def _run(
        self, kernel: str, size: int, fields: Sequence[Field], features: int = FEW_FEATURES
    ) -> list[Array]:
        return self.launch(source.sort(features), kernel, self._grid(size)[0], _THREADS, fields)

    def _counts_type(self, size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._grid(size)[0], 2**_DIGIT_BITS), jnp.uint32)

    def make_entries(self, batches: Sequence[Batch]) -> Unsorted:
        """Checks and counts the ids, and gives each its row, bag and factor."""
        check_size(sum(x.ids.size for x in batches), sum(x.count for x in batches))
        bits = max(x.table.offset + x.table.rows for x in batches).bit_length()
        has_factors = any(x.weights is not None or x.combiner != "sum" for x in batches)
        made, first_bag = [], 0
        for features in Features.split(self.launch, batches):
            size, types = features.size, _types(features.size, True, has_factors)
            blocks, a_block = self._grid(size)
            fields: list[Field] = [*types, *_NO_ENTRIES]
            fields += [self._counts_type(size), size, a_block, 0, _digit_bits(bits)]
            fields += [jax.ShapeDtypeStruct((blocks, 2), jnp.int32), features.scales(self.launch)]
            fields += [first_bag, *features.fields()]
            made.append(self._run("make_entries", size, fields, features.capacity))
            first_bag += features.count
        *arrays, digit_counts, id_counts = zip(*made, strict=True)
        counts = digit_counts[0] if len(made) == 1 else None
        return Unsorted(_like(types, [*map(jnp.concatenate, arrays)]), bits, counts, id_counts)

    def sort(self, entries: Unsorted) -> SortedEntries:
        arrays: Any = entries.arrays
        counts, size, bits = entries.digit_counts, len(arrays[0]), _digit_bits(entries.bits)
        for shift in range(0, entries.bits, bits):
            numbers = size, self._grid(size)[1], shift, bits
            if shift or counts is None:
                fields = [*arrays[:2], None, *_NO_ENTRIES, self._counts_type(size), *numbers]
                (counts,) = self._run("count_digits", size, fields)
            types = _types(size, shift + bits < entries.bits, arrays[2] is not None)
            moved = self._run("move_entries", size, [*arrays, *types, counts, *numbers])
            arrays = _like(types, moved)
        return SortedEntries(*arrays)
