"""Maps strings and wide integers to ids."""

import jax
import numpy as np
import xxhash

from sparse_nnx import _checks
from sparse_nnx._types import PADDING, ArrayInput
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


def _hash_object(value: object) -> int:
    if isinstance(value, str | bytes):
        return xxhash.xxh64_intdigest(value.encode() if isinstance(value, str) else value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if -(2**63) <= int(value) < 2**64:
            return xxhash.xxh64_intdigest((int(value) % 2**64).to_bytes(8, "little"))
        raise ValueError(f"hash_ids: {value} needs more than 64 bits. Pass it as a string.")
    if isinstance(value, list | tuple | np.ndarray):
        raise ValueError(
            "hash_ids: the lists differ in length. Hash each by itself, as in "
            "snx.Bags.from_lists([snx.hash_ids(bag, buckets) for bag in bags])."
        )
    raise TypeError(
        f"hash_ids takes strings, bytes or integers, got {value!r}. Replace a missing value "
        "with -1, which stays padding."
    )


def hash_ids(raw: ArrayInput, buckets: int) -> np.ndarray:
    """Maps strings, bytes or 64-bit integers to int32 ids in `[0, buckets)`, on the host.

    An id is XXH64, with seed 0, of the UTF-8 text or of the integer's 8 little-endian bytes,
    modulo `buckets`; this will not change. The integer -1 stays -1, so padded bags stay padded.

    Args:
      raw: an array or nested lists, of any shape. What a masked array masks becomes -1.
      buckets: the number of rows of the table.

    Returns:
      A NumPy array of the same shape.

    Raises:
      TypeError: for floats or `None`, and under `jit`.

    >>> snx.hash_ids([["tea", "coffee"], ["tea", -1]], 1000).tolist()
    [[641, 588], [641, -1]]
    """
    if _checks.integer("hash_ids", "buckets", buckets) > MAX_ROWS:
        raise ValueError(f"hash_ids: buckets must be at most {MAX_ROWS}, got {buckets}.")
    if isinstance(raw, jax.core.Tracer):
        raise TypeError("hash_ids runs on the host: call it before jit, which cuts ids to 32 bits.")
    if isinstance(raw, np.ma.MaskedArray):
        ids = np.full(raw.shape, PADDING, np.int32)
        ids[~np.ma.getmaskarray(raw)] = hash_ids(raw.compressed(), buckets)
        return ids
    # NumPy would turn a list that mixes types, or very wide integers, into strings or floats.
    array = np.asarray(raw) if hasattr(raw, "__array__") else np.array(raw, object)
    flat = array.ravel()
    if flat.dtype.kind in "iu":
        hashes = _hash_words(flat.astype(np.uint64))
    else:
        hashes = np.fromiter(map(_hash_object, flat.tolist()), np.uint64, flat.size)
    ids = (hashes % np.uint64(buckets)).astype(np.int32)
    if flat.dtype.kind in "iO":
        ids[flat == PADDING] = PADDING
    return ids.reshape(array.shape)
