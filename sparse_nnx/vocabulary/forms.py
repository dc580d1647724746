"""Keys in the forms that ids take: arrays, `Bags` and `RaggedBags`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx._types import PADDING, ArrayInput
from sparse_nnx.inputs.bags import Bags, Ids, RaggedBags
from sparse_nnx.inputs.keys import Keys, to_keys
from sparse_nnx.inputs.prepare import integers


def ids_of(given: Ids) -> ArrayInput:
    """The array of ids or keys in `Bags` or `RaggedBags`. A plain array is returned as it is."""
    if isinstance(given, Bags | RaggedBags):
        return given.ids if isinstance(given, Bags) else given.values
    return given


def with_ids(form: Ids, new: ArrayInput) -> Ids:
    """A copy of the bags `form` with `new` as their ids, or `new` itself if `form` is an array."""
    if isinstance(form, Bags):
        return dataclasses.replace(form, ids=new)
    return dataclasses.replace(form, values=new) if isinstance(form, RaggedBags) else new


def keys_in_use(given: Ids) -> Keys:
    """Converts an array or bags to `Keys` on the device. Keys outside all bags become padding."""
    keys = to_keys(ids_of(given))
    low, high = jnp.asarray(keys.low), jnp.asarray(keys.high)
    if not isinstance(given, RaggedBags):
        return Keys(low, high)
    offsets = jnp.asarray(integers("RaggedBags", "offsets", given.offsets))
    position = jax.lax.broadcasted_iota(jnp.int32, low.shape, low.ndim - 1)
    is_used = (position >= offsets.min(axis=-1, keepdims=True)) & (
        position < offsets.max(axis=-1, keepdims=True)
    )
    return Keys(jnp.where(is_used, low, PADDING), jnp.where(is_used, high, PADDING))


def as_keys(raw: Ids) -> Any:
    """Strings, bytes or 64-bit integers as keys, which pass through `jit` with all their bits.

    It runs on the host. An integer is its own key. The key of a text is the XXH64, with seed 0, of
    its UTF-8; this will not change. Among a hundred million texts, the chance that any two share a
    key is 1 in 3,700. Nulls are padding, and so is -1, which has the bits of 2^64 - 1.

    Args:
      raw: an array, nested lists, a pandas, Polars or Arrow column, or `Bags` or `RaggedBags` of
        one.

    Returns:
      `Keys` of the same shape, or bags of them.

    Raises:
      TypeError: for floats, for a 32-bit JAX array, and under `jit`.

    >>> np.asarray(snx.as_keys([2**40, None, ""])).tolist()
    [1099511627776, -1, -1205034819632174695]
    """
    return with_ids(raw, to_keys(ids_of(raw)))
