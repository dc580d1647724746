"""Scores queries against some rows of a table, or all, without moving the table."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from sparse_nnx import _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.ops import checks, row_order
from sparse_nnx.ops.dots import dots
from sparse_nnx.ops.lookup import lookup
from sparse_nnx.ops.rows import read_rows
from sparse_nnx.storage.stack import Stack, Table

_NO_SCORE = -1e9
"""It loses to any real score. Unlike minus infinity, it keeps a masked loss finite."""


def lowest_unless(is_real: Bool[Array, "..."], scores: Array) -> Array:
    """The scores, with one that never wins where a mask over their last axes is false."""
    lowest = max(_NO_SCORE, float(jnp.finfo(scores.dtype).min))
    is_real = jnp.expand_dims(is_real, range(scores.ndim - is_real.ndim))
    spec = _meshes.spec_of(scores)
    return _meshes.automatic(lambda mask, x: jnp.where(mask, x, lowest), spec, is_real, scores)


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend_all(
    stack: Stack, table: Table, stored: Stored, query: Float[Array, "*batch width"]
) -> Float[Array, "*batch rows"]:
    """`query @ table.T`, in the query's type."""
    checks.check_stored(stack, stack.storage, stored)
    checks.check_ids(stack, query)
    if stack.on_host:
        checks.refuse_whole_table(stack, "attend without ids", "Pass sampled ids, or use top_k")
    rows = read_rows(stack, stored, table=table, storage=stack.storage)[0].astype(query.dtype)

    def score(query: Array, rows: Array) -> Array:
        if stack.shards == 1:
            return query @ rows[: table.rows].T
        if _meshes.manual_axes():
            everyone = jax.lax.all_gather(query, stack.axes) @ rows.T
            scores = jnp.moveaxis(jax.lax.all_to_all(everyone, stack.axes, 0, 0), 0, -2)
            scores = scores.reshape(*query.shape[:-1], -1)
        else:
            scores = query @ rows.T
        return row_order.in_logical_order(stack, table, scores, axis=-1)

    return _meshes.automatic(score, (*_meshes.spec_of(query)[:-1], None), query, rows)


def attend_some(
    stack: Stack, stored: Stored, batch: Batch, query: Float[Array, "*batch width"]
) -> Float[Array, "*batch ids"]:
    """The scores of a batch that has a bag for each id: `[K]` for all queries, or `K` for each."""
    checks.check_stored(stack, stack.storage, stored)
    shape = batch.ids.shape[:-1]
    if not shape or shape[:-1] not in ((), query.shape[:-1]):
        raise ValueError(
            f"attend takes ids [K] for all queries or {[*query.shape[:-1], 'K']} for each, got "
            f"{list(shape)}."
        )
    is_alone = stack.mesh is None and _meshes.is_one_device((stored, batch, query))
    if len(shape) > 1 and is_alone and batch.weights is None and not batch.is_empty:
        bags = batch.replace(ids=batch.ids[..., 0])
        return dots(stack, stored, bags, query.astype(COMPUTE_DTYPE), primal=True)[0].astype(
            query.dtype
        )
    rows = lookup(stack, stored, [batch], primal=True)[0].astype(query.dtype)
    score = functools.partial(jnp.einsum, "...d,...kd->...k" if len(shape) > 1 else "...d,kd->...k")
    return _meshes.automatic(score, (*_meshes.spec_of(query)[:-1], None), query, rows)
