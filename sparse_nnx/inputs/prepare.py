"""Checks a feature's ids and turns them into a `Batch`."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from sparse_nnx import _meshes
from sparse_nnx._types import COMPUTE_DTYPE, INVALID, PADDING, ArrayInput, Combiner, Count
from sparse_nnx.inputs import columns
from sparse_nnx.inputs.bags import MISSING_IDS, Bags, Ids, RaggedBags
from sparse_nnx.inputs.batch import Batch, check_count, check_size
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.inputs.keys import Keys, WideIds
from sparse_nnx.inputs.terms import SparseTerm
from sparse_nnx.storage.stack import Table

_AnyArray = jax.Array | np.ndarray


def _array(owner: str, what: str, x: ArrayInput) -> _AnyArray:
    """Ids, offsets or weights in any container. Missing ids are padding, and missing weights 0."""
    if isinstance(x, WideIds):
        return x.as_ids()
    if isinstance(x, list | tuple):
        leaves = jax.tree.leaves(x, is_leaf=lambda item: isinstance(item, WideIds))
        if any(isinstance(leaf, jax.core.Tracer | WideIds) for leaf in leaves):
            fill = 0 if what == "weights" else PADDING
            return jnp.stack(
                [jnp.asarray(fill if y is None else _array(owner, what, y)) for y in x]
            )
    check_count(owner, math.prod(getattr(x, "shape", ())))
    if isinstance(x, jax.Array):
        return x
    try:
        return columns.numbers(x, 0 if what == "weights" else PADDING)
    except columns.UnevenListsError:
        raise ValueError(
            f"{owner}: the lists of {what} differ in length, or one is None. Pad them with -1, or "
            "with snx.Bags.from_lists."
        ) from None


def integers(owner: str, what: str, x: ArrayInput) -> _AnyArray:
    if isinstance(x, Keys):
        raise TypeError(
            f"{owner}: these are keys, not rows. Look them up in a snx.KeyedEmbed or a table with "
            "keyed=True, or pass the rows that `find` gives for them."
        )
    x = _array(owner, what, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        fix = MISSING_IDS if what == "ids" else "Cast them with .astype('int64')."
        if x.dtype == bool:
            fix = "For a multi-hot mask, pass jnp.where(mask, jnp.arange(mask.shape[-1]), -1)."
        raise TypeError(f"{owner}: {what} must be integers, got {x.dtype}. {fix}")
    return x


def _known(x: _AnyArray) -> np.ndarray | None:
    """The values, unless they are traced or partly on other hosts."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def _narrow(owner: str, table: Table, ids: _AnyArray, used: np.ndarray | bool) -> jax.Array:
    """The ids as int32. Known ones that are `used` must be valid; others stay invalid."""
    if (known := _known(ids)) is not None:
        invalid = (known < PADDING) | (known >= table.rows)
        if (bad := known[invalid & used]).size:
            raise ValueError(
                f"{owner}: id {bad[0]} is outside table {table.name!r}, which has rows 0 to "
                f"{table.rows - 1}. Use -1 for padding, a larger vocabulary, or snx.hash_ids."
            )
        if isinstance(ids, np.ndarray):
            return jnp.asarray(np.where(invalid, np.int32(INVALID), known.astype(np.int32)))
    if np.can_cast(ids.dtype, np.int32):
        return jnp.asarray(ids, jnp.int32)
    narrowed = ids.astype(jnp.int32)
    lowest = PADDING if jnp.issubdtype(ids.dtype, jnp.signedinteger) else 0
    return jnp.where((ids < table.rows) & (ids >= lowest), narrowed, INVALID)


def _weights(owner: str, weights: ArrayInput, ids: _AnyArray) -> jax.Array | None:
    if weights is None:
        return None
    weights = _array(owner, "weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{owner}: weights have shape {weights.shape} and ids {ids.shape}. Give one weight "
            "for each id."
        )
    if weights.dtype.kind in "OSUcmM":
        raise TypeError(f"{owner}: weights must be real numbers, got {weights.dtype}. Cast them.")
    return jnp.asarray(weights, COMPUTE_DTYPE)


def _ragged(owner: str, table: Table, bags: RaggedBags, strict: bool) -> Batch:
    ids, offsets = integers(owner, "ids", bags.values), integers(owner, "offsets", bags.offsets)
    is_matched = offsets.ndim == ids.ndim and offsets.shape[:-1] == ids.shape[:-1]
    if not is_matched or ids.ndim not in (1, 2) or not offsets.size:
        raise ValueError(
            f"{owner}: RaggedBags takes values [n] and offsets [bags + 1], or values [parts, n] "
            f"and offsets [parts, bags + 1]; got {ids.shape} and {offsets.shape}."
        )
    check_size(ids.size, offsets.size)
    size = ids.shape[-1]
    used: np.ndarray | bool = False
    if (known := _known(offsets)) is not None:
        first, last = known[..., :1], known[..., -1:]
        if (known[..., 1:] < known[..., :-1]).any() or first.min() < 0 or last.max() > size:
            raise ValueError(
                f"{owner}: offsets must not decrease, and must lie between 0 and the {size} "
                f"values; got {known}. They mark where bags start, and are not lengths."
            )
        used = (np.arange(size) >= first) & (np.arange(size) < last)
    weights, ids = _weights(owner, bags.weights, ids), _narrow(owner, table, ids, used & strict)
    if not np.can_cast(offsets.dtype, np.int32):  # A cast could wrap a bad one into range.
        offsets = jnp.where((offsets < 0) | (offsets > size), -1, offsets.astype(jnp.int32))
    offsets = jnp.asarray(offsets, jnp.int32)
    return Batch(
        _meshes.varying_like(ids, offsets), weights, _meshes.varying_like(offsets, ids), table
    )


def make_batch(
    feature: str,
    table: Table,
    combiner: Combiner,
    given: Ids,
    strict: bool = True,
    is_of_keys: bool = False,
) -> Batch:
    """The batch for a feature's ids, in any form. If `strict`, known invalid ids raise."""
    owner, strict = f"Feature {feature!r}", strict and not is_of_keys
    if isinstance(given, RaggedBags):
        batch = _ragged(owner, table, given, strict)
        if combiner == "none":
            batch = batch.unpooled(batch.weights)
    else:
        bags = given if isinstance(given, Bags) else Bags(given)
        ids = integers(owner, "ids", bags.ids)
        batch = Batch(
            _narrow(owner, table, ids, strict), _weights(owner, bags.weights, ids), None, table
        )
        if combiner == "none" or ids.ndim < 2:
            batch = batch.unpooled(batch.weights)
    if combiner == "max" and batch.weights is not None:
        raise ValueError(f"{owner}: 'max' takes no weights. Drop them, or use 'sum'.")
    is_sum = combiner == "none" or (batch.is_unpooled and combiner != "max")
    return batch.replace(combiner="sum" if is_sum else combiner, is_of_keys=is_of_keys)


def term_of_rows(table: Table, ids: ArrayInput, values: ArrayInput) -> SparseTerm:
    """A sparse gradient term in which `values[i]` is the gradient of row `ids[i]`."""
    batch, values = make_batch(table.name, table, "none", ids), jnp.asarray(values, COMPUTE_DTYPE)
    if values.shape != batch.pooled_shape:
        raise ValueError(
            f"Table {table.name!r}: these ids need rows of shape {batch.pooled_shape}, got "
            f"{values.shape}."
        )
    return SparseTerm(batch, values)


def total_invalid(batches: Iterable[Batch]) -> Count:
    """How many ids, on all devices, are neither a row nor padding, up to int32's limit."""
    counts = [batch.count_invalid() for batch in batches]
    return saturating_sum(counts)
