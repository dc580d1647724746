"""Scores queries against every row of a table, without moving the table."""

import functools

import jax
import jax.numpy as jnp

from sparse_nnx.ops import logical
from sparse_nnx.ops.rows import read_rows
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack, Table


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend_all(stack: Stack, table: Table, lines: jax.Array, query: jax.Array) -> jax.Array:
    """`query @ table.T`, in the query's type."""
    meshes.check_stored(stack, lines)
    meshes.check_manual(stack, query)
    rows = read_rows(stack, lines, table=table)[0].astype(query.dtype)

    def score(query: jax.Array, rows: jax.Array) -> jax.Array:
        if stack.shards == 1:
            return query @ rows[: table.rows].T
        if meshes.manual_axes():
            everyone = jax.lax.all_gather(query, stack.axes) @ rows.T
            scores = jnp.moveaxis(jax.lax.all_to_all(everyone, stack.axes, 0, 0), 0, -2)
            scores = scores.reshape(*query.shape[:-1], -1)
        else:
            scores = query @ rows.T
        return logical.in_logical_order(stack, table, scores, axis=-1)

    return meshes.automatic(score, (*meshes.spec_of(query)[:-1], None), query, rows)
