"""The rows with the greatest dot products, exactly. Each shard scans its own."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Int32

from sparse_nnx import _checks, _meshes
from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, ArrayInput, Aval, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs import columns
from sparse_nnx.inputs.bags import Ids, RaggedBags
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.kernels.search import LOWEST, Best, Search
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import lookup
from sparse_nnx.ops.operation import Operation, Tangent, array_type, is_absent
from sparse_nnx.storage.stack import Stack, Table

_MOST_PADDED_K = 2**20  # The limit on k, for a table that has fewer rows.


def _best_of_shard(
    context: Context,
    table: Table,
    k: int,
    stored: Stored,
    query: Array,
    exclude: Array,
    allowed: Array | None,
) -> Best:
    placement, shard = context.stack.placement(table), context.index(context.stack.axes)
    first = placement.first_id(shard)
    excluded = exclude.at[:, 1].set(direct.own_rows(context, table, exclude[:, 1]))
    if allowed is not None:
        by_shard = pad_to(allowed, (table.shard_rows * placement.shards,)).reshape(
            -1, placement.shards
        )
        allowed = by_shard[:, first]
    size = (table.rows - 1 - first) // placement.shards + 1
    search = Search(table, size, k, query, excluded, allowed)
    scores, rows = context.kernels.best_rows(stored, context.stack.storage, search)
    return scores, placement.ids_at(shard, rows)


def _lower(
    context: Context,
    stored: Stored,
    query: Array,
    exclude: Array,
    allowed: Array | None,
    table: Table,
    k: int,
) -> Best:
    """`exclude` has pairs of a query's number and an id."""
    axes, count = context.stack.axes, query.shape[0]

    def on_device(stored: Stored, query: Array, exclude: Array, allowed: Array | None) -> Best:
        if not context.splits_batch:
            exclude = exclude.at[:, 0].add(context.index(context.axes) * count)
        query, exclude = direct.from_everyone(context, (query, exclude))
        scores, ids = _best_of_shard(context, table, k, stored, query, exclude, allowed)
        if context.stack.shards > 1:
            scores, ids = context.over(jax.lax.all_gather, (scores, ids), axes, axis=1, tiled=True)
            order = jnp.argsort(ids, axis=1)  # Of equal scores the least id wins, on any mesh.
            scores, places = jax.lax.top_k(jnp.take_along_axis(scores, order, 1), k)
            ids = jnp.take_along_axis(ids, jnp.take_along_axis(order, places, 1), 1)
        return direct.own_part(context, (jnp.where(scores == LOWEST, -jnp.inf, scores), ids), count)

    everywhere = PartitionSpec()
    in_specs = (context.stored_spec, everywhere, everywhere, everywhere)
    return context.per_device(on_device, in_specs, everywhere)(stored, query, exclude, allowed)


def _types(
    stack: Stack, stored: Aval, query: Aval, exclude: Aval, allowed: Aval, table: Table, k: int
) -> list[Aval]:
    operands = stored, query, exclude
    place = (*query.shape[:-1], k), _meshes.mesh_of(operands), (), _meshes.varying(operands)
    return [array_type(*place), array_type(*place, jnp.int32)]


def _jvp(
    stack: Stack, primals: Sequence[Array], tangents: Sequence[Tangent], table: Table, k: int
) -> tuple[list[Array], list[Tangent]]:
    """The scores change as those of a lookup of the winners would."""
    scores, ids = _top_k(stack, *primals, table=table, k=k)
    change, batch = jnp.zeros_like(scores), Batch(ids[..., None], None, None, table)
    for stored, query in ((tangents[0], primals[1]), (primals[0], tangents[1])):
        if not (is_absent(stored) or is_absent(query)):
            (rows,) = lookup(stack, stored, [batch], primal=False)
            change += (rows * query[..., None, :]).sum(axis=-1)
    return [scores, ids], [change, ad.Zero(jax.typeof(ids).to_tangent_aval())]


_top_k = Operation("top_k", _types, _lower)
_top_k.define_jvp(_jvp)


def _excluded_pairs(
    table: Table, exclude: Ids, leading: tuple[int, ...]
) -> Int32[Array, "pairs 2"]:
    """Pairs of a query's number and an id, for queries with those leading axes."""
    count, is_ragged = math.prod(leading), isinstance(exclude, RaggedBags)
    given = np.zeros(0, np.int32) if exclude is None else exclude
    batch = make_batch("exclude", table, "sum" if is_ragged else "none", given)
    bags = math.prod(batch.pooled_shape[:-1])
    if is_ragged and bags != count:
        raise ValueError(f"top_k: exclude has {bags} bags for {count} queries. Give one for each.")
    shape = batch.ids.shape[:-1]
    if not is_ragged and (not shape or shape[:-1] not in ((), leading)):
        raise ValueError(
            f"top_k: exclude must be [E] for all queries or {[*leading, 'E']} for each, got "
            f"{list(shape)}."
        )

    def pairs(batch: Batch) -> Array:
        batch = batch.flat() if batch.ids.ndim > 1 and is_ragged else batch
        ids = jnp.where(batch.valid(), batch.ids, -1)
        if is_ragged:
            return jnp.stack([batch.bag_numbers(), ids], axis=1)
        ids = jnp.broadcast_to(ids[..., 0], (*leading, shape[-1])).reshape(count, shape[-1])
        queries = _meshes.varying_like(jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0), ids)
        return jnp.stack([queries.ravel(), ids.ravel()], axis=1)

    return _meshes.automatic(pairs, (), batch)


def checked_mask(table: Table, allowed: ArrayInput) -> Bool[Array, " rows"]:
    """A user's `allowed`, if it is one boolean for each row."""
    if not isinstance(allowed, Array | np.ndarray) or isinstance(allowed, np.ma.MaskedArray):
        column = columns.read(allowed)  # A null allows nothing.
        allowed = column.filled(np.array(column.present.tolist() or np.zeros(0, bool)), False)
    mask = jnp.asarray(allowed)
    if mask.shape != (table.rows,) or mask.dtype != bool:
        raise ValueError(
            f"top_k: allowed must be a boolean for each of the {table.rows:,} rows, got "
            f"{mask.dtype}{list(mask.shape)}. For ids, pass np.isin(np.arange({table.rows}), ids)."
        )
    if _meshes.varying(mask):
        raise ValueError("top_k: allowed must be the same on all devices. Give it the in_spec P().")
    return mask


def top_k(
    stack: Stack,
    table: Table,
    stored: Stored,
    query: ArrayInput,
    k: int,
    exclude: Ids,
    allowed: Array | None,
) -> Best:
    """See `EmbeddingTables.top_k`."""
    k, query = _checks.integer("top_k", "k", k), jnp.asarray(query, COMPUTE_DTYPE)
    if k > (most := max(table.rows, _MOST_PADDED_K)):
        raise ValueError(f"top_k: k must be at most {most:,} for this table, got {k:,}.")
    checks.check_stored(stack, stack.storage, stored)
    if query.shape[-1:] != (table.width,):
        raise ValueError(f"top_k needs queries of width {table.width}, got shape {query.shape}.")
    leading = query.shape[:-1]
    flat = query.reshape(math.prod(leading), table.width)
    pairs = _excluded_pairs(table, exclude, leading)
    scores, ids = _top_k(stack, stored, flat, pairs, allowed, table=table, k=k)
    return scores.reshape(*leading, k), ids.reshape(*leading, k)
