"""Finds the rows that have no key, in time that does not grow with the capacity.

The array `free` has a bit for each row, and under those a running count of the set bits, word by
word. A vocabulary's count starts at the number of its first bit, so the counts rise through the
whole array, and yet each vocabulary's can be rewritten alone.

`admit` gives out the lowest free rows first, and does not write the array: a vocabulary's free rows
are its last `capacity - size` set bits. Only what frees a row writes it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx.exchange.context import Context
from sparse_nnx.kernels.entries import count_up_to, range_of_row
from sparse_nnx.vocabulary.space import KeySpace

_BITS = np.arange(32, dtype=np.uint32)[None]
_WORDS_TOGETHER = 2**16
_Search: TypeAlias = Callable[[Array, Array], Array]
"""`count_up_to`, or a backend's."""


def packed(words: UInt32[Array, " words"], start: Array | int = 0) -> Int32[Array, "2 words"]:
    """The bitmap `words`, stacked on its running count of set bits, which goes on from `start`."""
    totals = jnp.cumsum(jax.lax.population_count(words).astype(jnp.int32), dtype=jnp.int32)
    return jnp.stack([words.view(jnp.int32), start + totals])


def packed_on_host(are_free: Sequence[Bool[np.ndarray, " capacity"]]) -> np.ndarray:
    """Builds the array `free` with NumPy, from a mask of each vocabulary's free rows."""
    parts, start = [], 0
    for mask in are_free:
        words = np.packbits(np.pad(mask, (0, -len(mask) % 32)), bitorder="little").view("<u4")
        totals = start + np.cumsum(np.bitwise_count(words), dtype=np.int32)
        parts.append(np.stack([words.view(np.int32), totals]))
        start += 32 * len(words)
    return np.concatenate(parts, axis=1)


def all_free(space: KeySpace) -> Int32[Array, "2 words"]:
    positions = jnp.arange(space.first_words[-1], dtype=jnp.int32)
    ends = jnp.asarray(32 * space.first_words[:-1] + space.capacities)
    end = ends[range_of_row(space.first_words[:-1].tolist(), positions)]
    words = ~_from_bit(jnp.full(len(positions), 2**32 - 1, jnp.uint32), end - 32 * positions)
    return jnp.stack([words.view(jnp.int32), jnp.minimum(32 * positions + 32, end)])


def _from_bit(words: UInt32[Array, " words"], first: Array) -> UInt32[Array, " words"]:
    """Each word with its bits below `first` cleared."""
    cleared = jnp.clip(first, 0, 32).astype(jnp.uint32)
    return jnp.where(cleared == 32, 0, words >> cleared << cleared)


def nth_set_bit(
    free: Int32[Array, "2 words"], ranks: Int32[Array, "*n"], search: _Search = count_up_to
) -> Int32[Array, "*n"]:
    """The position of the set bit that has `ranks` others before it."""
    word = jnp.minimum(search(free[1], ranks), free.shape[1] - 1)
    # It is the highest bit from which on the word still has `after` set.
    bits = free[0, word].view(jnp.uint32)
    after = free[1, word] - ranks
    bit = jnp.zeros(ranks.shape, np.uint32)
    for step in (16, 8, 4, 2, 1):
        found = jax.lax.population_count(bits >> bit + step).astype(jnp.int32)
        bit = jnp.where(found >= after, bit + step, bit)
    return 32 * word + bit.astype(jnp.int32)


def nth_free_row(
    space: KeySpace,
    free: Array,
    sizes: Array,
    index: Array | int,
    ranks: Array | int,
    search: _Search = count_up_to,
) -> Array:
    """The free row of vocabulary `index` at each 0-based rank, counting from the lowest row.

    The result is meaningless for a rank that is not below the number of free rows.
    """
    first_words = jnp.asarray(space.first_words)
    first = free[1, first_words[1:] - 1] - (space.capacities - sizes)
    return nth_set_bit(free, first[index] + ranks, search) - 32 * first_words[index]


def _lowest_free_row(
    space: KeySpace, free: Array, sizes: Array, index: Array | int, search: _Search = count_up_to
) -> Array:
    capacity = jnp.asarray(space.capacities)[index]
    return jnp.where(
        sizes[index] == capacity, capacity, nth_free_row(space, free, sizes, index, 0, search)
    )


def current_words(
    space: KeySpace, free: Array, sizes: Array, index: int
) -> UInt32[Array, " words"]:
    """The bitmap of one vocabulary's free rows, with the rows that `admit` gave out cleared."""
    words = free[0, space.first_words[index] : space.first_words[index + 1]].view(jnp.uint32)
    lowest = _lowest_free_row(space, free, sizes, index)
    return _from_bit(words, lowest - 32 * jnp.arange(len(words), dtype=jnp.int32))


def window_size(space: KeySpace, index: int) -> int:
    """Enough words for one vocabulary's bits, in few sizes, so that few programs are compiled."""
    size = _WORDS_TOGETHER
    while size < space.first_words[index + 1] - space.first_words[index]:
        size *= 16
    return min(size, int(space.first_words[-1]))


def with_flipped(
    space: KeySpace, free: Array, sizes: Array, index: Array, size: int, flips: Sequence[Array]
) -> tuple[Array, Callable[[Array], Array]]:
    """The array `free` with some of a vocabulary's rows toggled, and a test of which are then free.

    Args:
      sizes: the vocabularies', before.
      size: the vocabulary's `window_size`.
      flips: arrays of distinct rows, in which -1 is skipped.
    """
    first, end = (jnp.asarray(space.first_words)[index + i] for i in range(2))
    start = jnp.minimum(first, free.shape[1] - size)
    positions = start + jnp.arange(size, dtype=jnp.int32)
    is_own, shift = (positions >= first) & (positions < end), 32 * (first - start)
    old = jax.lax.dynamic_slice_in_dim(free, start, size, axis=1)
    lowest = _lowest_free_row(space, free, sizes, index)
    words = _from_bit(old[0].view(jnp.uint32), lowest - 32 * (positions - first))
    for rows in flips:
        words ^= with_bits(jnp.zeros_like(words), jnp.where(rows < 0, -1, rows + shift))

    def is_free(rows: Array) -> Array:
        return words[(rows + shift) // 32] >> (rows % 32).astype(np.uint32) & 1 > 0

    new = jnp.where(is_own[None], packed(jnp.where(is_own, words, 0), 32 * first), old)
    return jax.lax.dynamic_update_slice_in_dim(free, new, start, 1), is_free


def with_freed(
    context: Context, space: KeySpace, free: Array, sizes: Array, counts: Array, freed: Array
) -> Array:
    """The array `free` once more rows are free. It rewrites only the vocabularies that have any.

    Args:
      sizes: the vocabularies', before.
      counts: how many rows of each were freed.
      freed: a bitmap of those that this shard freed.
    """
    first_words = jnp.asarray(space.first_words)
    size = min(_WORDS_TOGETHER, int(np.diff(space.first_words).max()))
    lowest = _lowest_free_row(
        space, free, sizes, jnp.arange(len(sizes), dtype=jnp.int32), context.backend.count_up_to
    )

    def one_vocabulary(index: Array, free: Array) -> Array:
        first, end = first_words[index], first_words[index + 1]

        def one_part(part: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            free, total = state
            start = jnp.minimum(first + part * size, free.shape[1] - size)
            positions = start + jnp.arange(size, dtype=jnp.int32)
            is_due = (positions >= first + part * size) & (positions < end)
            old = jax.lax.dynamic_slice_in_dim(free, start, size, axis=1)
            more = jax.lax.dynamic_slice_in_dim(freed, start, size)
            words = _from_bit(old[0].view(jnp.uint32), lowest[index] - 32 * (positions - first))
            words |= context.over(jax.lax.psum, more, space.axes)
            new = packed(jnp.where(is_due, words, 0), total)
            merged = context.kernels.finished(positions, lambda: jnp.where(is_due[None], new, old))
            return jax.lax.dynamic_update_slice_in_dim(free, merged, start, 1), new[1, -1]

        parts = jnp.where(counts[index] > 0, -(-(end - first) // size), 0)
        return jax.lax.fori_loop(jnp.int32(0), parts, one_part, (free, 32 * first))[0]

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(sizes)), one_vocabulary, free)


def with_bits(words: UInt32[Array, " words"], bits: Int32[Array, " n"]) -> UInt32[Array, " words"]:
    """The bitmap `words` with some distinct `bits` set, which were clear. -1 is skipped."""
    values = np.uint32(1) << (bits % 32).astype(jnp.uint32)
    return words.at[jnp.where(bits < 0, len(words), bits // 32)].add(values, mode="drop")


def are_owned(words: UInt32[Array, " words"], capacity: int) -> Bool[Array, " capacity"]:
    """Whether each row has a key, from `current_words`."""
    return (words[:, None] >> _BITS & 1 == 0).ravel()[:capacity]
