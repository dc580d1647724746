"""Dot products of queries with a few rows each, on one device, with no array of those rows.

It is linear in the table and in the queries. Both transposes are pooled operations whose weights
are the scores' gradients: a scatter of the queries, and a lookup.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import SparseTerm
from sparse_nnx.ops.lookup import lookup, scatter, zero_gradient
from sparse_nnx.ops.operation import BatchDims, Linear, Operation, Tangent, array_type, is_absent
from sparse_nnx.storage.stack import Stack


def _types(stack: Stack, stored: Aval, batch: Batch, queries: Aval, primal: bool) -> list[Aval]:
    return [array_type(batch.ids.shape, _meshes.mesh_of((stored, batch, queries)), (), ())]


def _lower(context: Context, stored: Stored, batch: Batch, queries: Array, primal: bool) -> Array:
    flat = (batch if primal else batch.without_nan()).flat()
    queries = queries.reshape(flat.count, batch.table.width)
    return context.kernels.dots(stored, context.stack.storage, flat, queries).reshape(
        batch.ids.shape
    )


dots = Operation("dots", _types, _lower)
"""`dots(stack, stored, batch, queries, primal=...)`: a list of one, a score for each id.

The batch has padded bags, and a query for each. `primal` is as for `lookup`.
"""


def _jvp(
    stack: Stack, primals: tuple[Stored, Batch, Array], tangents: Sequence[Tangent], primal: bool
) -> tuple[list[Array], list[Tangent]]:
    (stored, batch, queries), (d_stored, _, d_queries), changes = primals, tangents, []
    if not is_absent(d_stored):
        # A frozen table has no gradient, yet its ids must reach the update to be counted.
        own = queries if stack.optimizer else jnp.zeros_like(queries)
        changes += dots(stack, d_stored, batch, own, primal=False)
    if not is_absent(d_queries):
        changes += dots(stack, stored, batch, d_queries, primal=False)
    return dots(stack, *primals, primal=primal), [sum(changes[1:], changes[0])]


def _transpose(
    stack: Stack,
    cotangents: Sequence[Tangent],
    stored: Linear,
    batch: Batch,
    queries: Linear,
    primal: bool,
) -> Sequence[Tangent]:
    if is_absent(cotangents[0]):
        return [None]
    weighted = batch.replace(weights=cotangents[0])
    if ad.is_undefined_primal(stored):
        return scatter(stack, zero_gradient(stored.aval), [SparseTerm(weighted, queries)])
    return lookup(stack, stored, [weighted], primal=False)


def _batch(
    flat: Sequence[Array], dims: BatchDims, stack: Stack, tree: PyTreeDef, primal: bool
) -> tuple[list[Array], BatchDims]:
    """Under `vmap` it is a lookup, which serves ensembles, meshes and branches without copies."""

    def unfused(stored: Stored, batch: Batch, queries: Array) -> list[Array]:
        (rows,) = lookup(stack, stored, [batch.unpooled()], primal=primal)
        return [(rows * queries[..., None, :]).sum(axis=-1)]

    return jax.vmap(lambda *flat: unfused(*tree.unflatten(flat)), tuple(dims))(*flat), [0]


dots.define_jvp(_jvp)
dots.define_transpose(_transpose)
batching.primitive_batchers[dots.primitive] = _batch
