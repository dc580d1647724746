"""Maps strings and wide integers to ids."""

import jax
import numpy as np

from sparse_nnx import _checks
from sparse_nnx._types import PADDING, ArrayInput
from sparse_nnx.inputs import arrow, columns
from sparse_nnx.inputs.keys import WideIds, bits_of_all, check_not_cut, to_keys
from sparse_nnx.storage.stack import MAX_ROWS

_PRIMES = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)


def _rotate(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))


def _hash_words(words: np.ndarray) -> np.ndarray:
    """XXH64 of each word's 8 little-endian bytes. The library hashes only one value a call."""
    p1, p2, p3, p4, p5 = _PRIMES
    h = (p5 + np.uint64(8)) ^ (_rotate(words * p2, 31) * p1)
    h = _rotate(h, 27) * p1 + p4
    h = (h ^ (h >> np.uint64(33))) * p2
    h = (h ^ (h >> np.uint64(29))) * p3
    return h ^ (h >> np.uint64(32))


def hash_ids(raw: ArrayInput, buckets: int) -> np.ndarray:
    """Maps strings, bytes or 64-bit integers to int32 ids in `[0, buckets)`, on the host.

    An id is XXH64, with seed 0, of the UTF-8 text or of the integer's 8 little-endian bytes,
    modulo `buckets`; this will not change. The integer -1 stays -1, so padded bags stay padded.

    Args:
      raw: an array, nested lists, or a pandas, Polars or Arrow column. Nulls become -1.
        `Keys` count as integers, so hash text before it becomes keys.
      buckets: the number of rows of the table.

    Returns:
      A NumPy array of the same shape.

    Raises:
      TypeError: for floats, for a 32-bit JAX array, and under `jit`.

    >>> snx.hash_ids([["tea", "coffee"], ["tea", -1]], 1000).tolist()
    [[641, 588], [641, -1]]
    """
    if _checks.integer("hash_ids", "buckets", buckets) > MAX_ROWS:
        raise ValueError(f"hash_ids: buckets must be at most {MAX_ROWS}, got {buckets}.")
    if isinstance(raw, jax.core.Tracer):
        raise TypeError("hash_ids runs on the host: call it before jit, which cuts ids to 32 bits.")
    check_not_cut(raw)
    stored = columns.as_arrow(raw)
    if stored is not None and arrow.is_text(stored.type):
        keys = arrow.keys_of(stored)
        ids = (keys.view(np.uint64) % np.uint64(buckets)).astype(np.int32)
        return np.where(keys == PADDING, np.int32(PADDING), ids)
    try:
        column = columns.read(np.asarray(to_keys(raw)) if isinstance(raw, WideIds) else raw)
    except columns.UnevenListsError:
        raise ValueError(
            "hash_ids: the lists differ in length. Hash each by itself, as in "
            "snx.Bags.from_lists([snx.hash_ids(bag, buckets) for bag in bags])."
        ) from None
    values, bits = column.present, bits_of_all(column.present).view(np.uint64)
    # A text's key is its hash already.
    is_text: ArrayInput = values.dtype.kind in "SU"
    if values.dtype == object:
        is_text = np.fromiter((isinstance(x, str | bytes) for x in values), bool, len(values))
    ids = (np.where(is_text, bits, _hash_words(bits)) % np.uint64(buckets)).astype(np.int32)
    if values.dtype.kind in "iO":
        ids[values == PADDING] = PADDING
    return column.filled(ids, PADDING)
