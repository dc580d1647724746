"""Scores queries against every row of a table, without moving the table."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from sparse_nnx import _meshes
from sparse_nnx._types import Stored
from sparse_nnx.ops import checks, row_order
from sparse_nnx.ops.rows import read_rows
from sparse_nnx.storage.stack import Stack, Table


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend_all(
    stack: Stack, table: Table, stored: Stored, query: Float[Array, "*batch width"]
) -> Float[Array, "*batch rows"]:
    """`query @ table.T`, in the query's type."""
    checks.check_stored(stack, stack.storage, stored)
    checks.check_ids(stack, query)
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
