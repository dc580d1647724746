"""Finds the rows that have no key, in time that does not grow with the capacity.

The array `free` has a bit for each row, and under those the running count of set bits, word by
word. `admit` gives out the lowest free rows first, and does not write the array: a vocabulary's
free rows are its last `capacity - size` set bits. Only what frees a row writes it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx.vocabulary.space import KeySpace

_BITS = np.arange(32, dtype=np.uint32)[None]


def packed(words: UInt32[Array, " words"]) -> Int32[Array, "2 words"]:
    """Builds the array `free`: the bitmap `words`, stacked on its running count of set bits."""
    totals = jnp.cumsum(jax.lax.population_count(words).astype(jnp.int32), dtype=jnp.int32)
    return jnp.stack([words.view(jnp.int32), totals])


def packed_on_host(are_free: Sequence[Bool[np.ndarray, " capacity"]]) -> np.ndarray:
    """Builds the array `free` with NumPy, from a mask of each vocabulary's free rows."""
    padded = [np.pad(x, (0, -len(x) % 32)) for x in are_free]
    words = np.packbits(np.concatenate(padded), bitorder="little").view("<u4")
    return np.stack([words.view(np.int32), np.cumsum(np.bitwise_count(words), dtype=np.int32)])


def all_free(space: KeySpace) -> Int32[Array, "2 words"]:
    def words_of(capacity: int) -> Array:
        full = jnp.full(-(-capacity // 32), 2**32 - 1, jnp.uint32)
        return full.at[-1].set(np.uint32(2 ** ((capacity - 1) % 32 + 1) - 1))

    return packed(jnp.concatenate([words_of(entry.capacity) for entry in space.entries]))


def nth_set_bit(free: Int32[Array, "2 words"], ranks: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
    """The position of the set bit that has `ranks` others before it."""
    word = jnp.searchsorted(free[1], ranks, side="right", method="scan_unrolled")
    word = jnp.minimum(word, free.shape[1] - 1).astype(jnp.int32)
    # It is the highest bit from which on the word still has `after` set.
    bits = free[0, word].view(jnp.uint32)
    after = free[1, word] - ranks
    bit = jnp.zeros(ranks.shape, np.uint32)
    for step in (16, 8, 4, 2, 1):
        found = jax.lax.population_count(bits >> bit + step).astype(jnp.int32)
        bit = jnp.where(found >= after, bit + step, bit)
    return 32 * word + bit.astype(jnp.int32)


def nth_free_row(
    space: KeySpace, free: Array, sizes: Array, index: Array | int, ranks: Array | int
) -> Array:
    """The free row of vocabulary `index` at each 0-based rank, counting from the lowest row.

    The result is meaningless for a rank that is not below the number of free rows.
    """
    first_words = jnp.asarray(space.first_words)
    first = free[1, first_words[1:] - 1] - (space.capacities - sizes)
    return nth_set_bit(free, first[index] + ranks) - 32 * first_words[index]


def current_words(
    space: KeySpace, free: Array, sizes: Array, index: int
) -> UInt32[Array, " words"]:
    """The bitmap of one vocabulary's free rows, with the rows that `admit` gave out cleared."""
    words = free[0, space.first_words[index] : space.first_words[index + 1]].view(jnp.uint32)
    is_full = sizes[index] == space.entries[index].capacity
    first = jnp.where(is_full, 32 * len(words), nth_free_row(space, free, sizes, index, 0))
    taken = jnp.clip(first - 32 * jnp.arange(len(words), dtype=jnp.int32), 0, 32).astype(jnp.uint32)
    return jnp.where(taken == 32, 0, words >> taken << taken)


def with_words(space: KeySpace, free: Array, index: int, words: UInt32[Array, " words"]) -> Array:
    """The array `free`, with one vocabulary's bits replaced."""
    start = int(space.first_words[index])
    return packed(jax.lax.dynamic_update_slice_in_dim(free[0].view(jnp.uint32), words, start, 0))


def flipped(words: UInt32[Array, " words"], rows: Int32[Array, " n"]) -> UInt32[Array, " words"]:
    """The bitmap `words` with the bit of each of the distinct `rows` toggled. -1 is skipped."""
    bits = jnp.where(rows < 0, 0, np.uint32(1) << (rows % 32).astype(jnp.uint32))
    return words ^ jnp.zeros_like(words).at[jnp.maximum(rows, 0) // 32].add(bits)


def are_owned(words: UInt32[Array, " words"], capacity: int) -> Bool[Array, " capacity"]:
    """Whether each row has a key, from `current_words`."""
    return (words[:, None] >> _BITS & 1 == 0).ravel()[:capacity]
