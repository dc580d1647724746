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

HASHES = Storage(1, 1, np.dtype(np.int32), per_row=True)
"""How a hash for each row is stored."""


def mix(x: AnyArray) -> AnyArray:
    """MurmurHash3's finalizer, on uint32."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _sum_of_words(words: AnyArray, first: int, count: Any) -> AnyArray:
    """Hashes each row's first `count` words with their positions, which start at `first`."""
    column = np.arange(words.shape[1], dtype=np.int32)[None]
    salts = (column + first).view(np.uint32) * GOLDEN
    return (mix(words + salts) * (column < count)).sum(axis=1, dtype=np.uint32)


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


def digest_terms(ids: AnyArray, keys: AnyArray | None, hashes: AnyArray) -> list[AnyArray]:
    """What each row adds to the two 32-bit halves of its table's digest.

    Args:
      keys: `[n, 2]`, as `KeySpace.row_keys` stores them, or `None` unless the table is keyed.
      hashes: from `hash_rows`.
    """
    place = ids.view(np.uint32)
    if keys is not None:
        halves = keys.view(np.uint32)
        place = place ^ mix(halves[:, 0] ^ mix(halves[:, 1]))
    place, hashes = mix(place + GOLDEN), hashes.view(np.uint32)
    return [mix(hashes ^ place), mix(hashes + mix(place + GOLDEN))]
