"""Hashes of rows, by which a copy of a table is proved equal to its trainer's.

A table's *digest* is the sum, over its rows, of a hash of the row's id, key and bits. A sum is the
same on any mesh, and a copy can keep it up to date from the rows that it replaces. Deltas depend on
these functions, and cpu/src/hashes.inc repeats `hash_rows`. They take NumPy and JAX arrays alike.
"""

from typing import Any

import numpy as np

from sparse_nnx.storage.array import BFLOAT16, AnyArray, Storage

GOLDEN = np.uint32(0x9E3779B9)
"""2^32 over the golden ratio. Its multiples lie far apart, so they make good salts."""

WORD = np.uint32(2**28 - 1)
"""The bits of a *word*: a hash or a count that tables keep beside their weights."""

_LEAST_FLOAT = np.uint32(2**23)  # The bits of the least normal float32.


def mix(x: AnyArray) -> AnyArray:
    """MurmurHash3's finalizer, on uint32."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def to_stored(words: AnyArray, dtype: np.dtype) -> AnyArray:
    """Words, cut to their 28 bits, as an array of int32 or of floats.

    `jax.grad` refuses a pytree that has an integer leaf, so tables that it must take keep their
    words in the bits of floats. Those are below 2^-94, and add nothing to a norm of the leaves.
    """
    words = words.astype(np.uint32) & WORD
    if np.issubdtype(dtype, np.integer):
        return words.astype(dtype)
    return ((words + _LEAST_FLOAT) * (words > 0).astype(np.uint32)).view(np.float32).astype(dtype)


def from_stored(stored: AnyArray) -> AnyArray:
    """The inverse of `to_stored`, as uint32."""
    if np.issubdtype(stored.dtype, np.integer):
        return stored.astype(np.uint32) & WORD
    bits = stored.astype(np.float32).view(np.uint32)
    return (bits - _LEAST_FLOAT) * (bits > 0).astype(np.uint32) & WORD


def _sum_of_words(words: AnyArray, first: int, count: Any) -> AnyArray:
    """Hashes each row's first `count` words with their positions, which start at `first`."""
    column = np.arange(words.shape[-1], dtype=np.int32)
    column = column.reshape((1,) * (words.ndim - 1) + (-1,))
    salts = (column + first).view(np.uint32) * GOLDEN
    return (mix(words + salts) * (column < count).astype(np.uint32)).sum(axis=-1, dtype=np.uint32)


def hash_rows(storage: Storage, packed: AnyArray, width: Any) -> AnyArray:
    """A uint32 for each row, from the bits of its first `width` columns.

    A bfloat16 value hashes as the float32 that equals it.

    Args:
      packed: rows as they are stored, or as `Storage.compact` gives them if `width` is the
        storage's own.
    """
    if storage.dtype == BFLOAT16:
        return _sum_of_words(packed.view(np.uint16).astype(np.uint32) << 16, 1, width)
    if not storage.bits:
        return _sum_of_words(packed.view(np.uint32), 1, width)
    words = min(storage.code_words, packed.shape[1] - 2)
    shifts = np.arange(0, 32, storage.bits, dtype=np.uint32)[None, None]
    codes = packed[:, :words, None] >> shifts & np.uint32(2**storage.bits - 1)
    factors = _sum_of_words(packed[:, words : words + 2], 1, 2)
    return factors + _sum_of_words(codes.reshape(len(packed), words * shifts.size), 3, width)


def hash_keys(keys: AnyArray) -> AnyArray:
    """A uint32 for each of the keys `[n, 2]` that `KeySpace.row_keys` stores. No key gives 0."""
    halves = keys.view(np.uint32)
    return mix(halves[:, 0] ^ mix(halves[:, 1]))


def digest_terms(ids: AnyArray, keys: AnyArray | None, hashes: AnyArray) -> list[AnyArray]:
    """What each row adds to the two words of its table's digest.

    Args:
      keys: `[n, 2]`, as `KeySpace.row_keys` stores them, or `None` unless the table is keyed.
      hashes: from `hash_rows`.
    """
    place = ids.view(np.uint32)
    if keys is not None:
        place = place ^ hash_keys(keys)
    place, hashes = mix(place + GOLDEN), hashes & WORD
    return [mix(hashes ^ place), mix(hashes + mix(place + GOLDEN))]
