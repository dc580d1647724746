"""The rows with the greatest dot products, exactly. Each shard scans its own, a block at a time."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad
from jax.sharding import PartitionSpec
from jaxtyping import Float32, Int32

from sparse_nnx import _checks, _meshes
from sparse_nnx._types import COMPUTE_DTYPE, ArrayInput, Aval, Count, Stored
from sparse_nnx.exchange import direct
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.kernels.slices import take_lines
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import lookup
from sparse_nnx.ops.operation import Operation, Tangent, array_type, is_absent
from sparse_nnx.storage.stack import Stack, Table

Best: TypeAlias = tuple[Float32[Array, "*queries k"], Int32[Array, "*queries k"]]
"""Scores and ids, best first."""

_BLOCK_VALUES = 2**22  # Of a block's scores, and of its rows.
_MOST_PADDED_K = 2**20  # The limit on k, for a table that has fewer rows.
_LOWEST = float(np.finfo(np.float32).min)


def _scan(
    context: Context,
    table: Table,
    k: int,
    stored: Stored,
    query: Array,
    exclude: Array,
    allowed: Array | None,
) -> Best:
    """The best of this shard."""
    stack, storage = context.stack, context.stack.storage
    per_line, shard = storage.rows_per_line, context.index(stack.axes)
    first = table.offset // per_line
    count = storage.shape(table.offset + table.shard_rows)[0] - first
    step = min(count, max(k, _BLOCK_VALUES // max(len(query), table.width)) // per_line + 1)
    size, each = step * per_line, jnp.arange(len(query))[:, None]
    excluded = direct.own_rows(context, table, exclude)

    def visit(i: Count, best: Best) -> Best:
        start = first + jnp.minimum(i * step, count - step)  # The last overlaps the one before.
        local = start * per_line + jnp.arange(size, dtype=jnp.int32)
        is_new = local >= (first + i * step) * per_line
        ids = jnp.where(is_new, stack.placement(table).ids_at(shard, local), -1)
        if allowed is not None:
            ids = jnp.where(allowed[ids], ids, -1)
        rows = storage.decode(take_lines(stored, start, step), table.width).astype(COMPUTE_DTYPE)
        scores = jnp.einsum("qd,rd->qr", query, rows, precision="highest")
        # A row must beat padding even if it scores minus infinity. A NaN score never wins.
        scores = jnp.where(scores == scores, jnp.maximum(scores, _LOWEST), -jnp.inf)
        # Those that can't win any more are dropped too, which makes the search below faster.
        scores = jnp.where((ids[None] < 0) | (scores <= best[0][:, -1:]), -jnp.inf, scores)
        if exclude.size:
            places = jnp.where(excluded < local[0], size, excluded - local[0])
            scores = scores.at[each, places].set(-jnp.inf, mode="drop")
        scores, places = jax.lax.top_k(scores, min(k, size))
        scores, order = jax.lax.top_k(jnp.concatenate([best[0], scores], axis=1), k)
        return scores, jnp.concatenate([best[1], ids[places]], axis=1)[each, order]

    none = (
        jnp.full((len(query), k), -jnp.inf, COMPUTE_DTYPE),
        jnp.full((len(query), k), -1, jnp.int32),
    )
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-count // step)), visit, none)


def _lower(
    context: Context,
    stored: Stored,
    query: Array,
    exclude: Array,
    allowed: Array | None,
    table: Table,
    k: int,
) -> Best:
    axes, count = context.stack.axes, len(query)

    def on_device(stored: Stored, query: Array, exclude: Array, allowed: Array | None) -> Best:
        query, exclude = direct.from_everyone(context, (query, exclude))
        scores, ids = _scan(context, table, k, stored, query, exclude, allowed)
        if context.stack.shards > 1:
            scores, ids = context.over(jax.lax.all_gather, (scores, ids), axes, axis=1, tiled=True)
            order = jnp.argsort(ids, axis=1)  # Of equal scores the least id wins, on any mesh.
            scores, places = jax.lax.top_k(jnp.take_along_axis(scores, order, 1), k)
            ids = jnp.take_along_axis(ids, jnp.take_along_axis(order, places, 1), 1)
        best = (
            jnp.where(scores == _LOWEST, -jnp.inf, scores),
            jnp.where(scores == -jnp.inf, -1, ids),
        )
        return direct.own_part(context, best, count)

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


def top_k(
    stack: Stack,
    table: Table,
    stored: Stored,
    query: ArrayInput,
    k: int,
    exclude: ArrayInput,
    allowed: Array | None = None,
) -> Best:
    """See `EmbeddingTables.top_k`. `allowed` tells of each row whether it may win."""
    k, query = _checks.integer("top_k", "k", k), jnp.asarray(query, COMPUTE_DTYPE)
    if k > (most := max(table.rows, _MOST_PADDED_K)):
        raise ValueError(f"top_k: k must be at most {most:,} for this table, got {k:,}.")
    checks.check_stored(stack, stack.storage, stored)
    if query.shape[-1:] != (table.width,):
        raise ValueError(f"top_k needs queries of width {table.width}, got shape {query.shape}.")
    leading, count = query.shape[:-1], query.size // table.width
    given = np.zeros(0, np.int32) if exclude is None else exclude
    batch = make_batch("exclude", table, "none", given)
    ids = jnp.where(batch.valid(), batch.ids, -1)[..., 0]
    if not ids.ndim or ids.shape[:-1] not in ((), leading):
        raise ValueError(
            f"top_k: exclude must be [E] for all queries or {[*leading, 'E']} for each, got "
            f"{list(ids.shape)}."
        )
    ids = jnp.broadcast_to(ids, (*leading, ids.shape[-1])).reshape(count, ids.shape[-1])
    scores, ids = _top_k(
        stack, stored, query.reshape(count, table.width), ids, allowed, table=table, k=k
    )
    return scores.reshape(*leading, k), ids.reshape(*leading, k)
