"""The lookup as a primitive that is linear in the table, and the scatter that it transposes to."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from sparse_nnx import _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Aval, PyTree, Rows, Stored
from sparse_nnx.exchange import splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.gradients import Delivery
from sparse_nnx.exchange.rows import Source, look_up
from sparse_nnx.exchange.splitting import Share
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.kernels.host_memory import DEVICE, HOST, is_on_host
from sparse_nnx.ops import checks
from sparse_nnx.ops.joint import JointOperation, for_one_stack
from sparse_nnx.ops.operation import (
    BatchDims,
    Linear,
    Operation,
    Tangent,
    array_type,
    is_absent,
    to_front,
)
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.storage.stack import Stack


def _lookup_types(stack: Stack, stored: Aval, batches: Sequence[Batch], primal: bool) -> list[Aval]:
    checks.check_ids(stack, [batch.ids for batch in batches])
    mesh = _meshes.mesh_of((stored, batches))
    return [
        array_type(b.pooled_shape, mesh, b.pooled_spec(mesh), _meshes.varying((stored, b)), b.dtype)
        for b in batches
    ]


def _shaped(context: Context, batch: Batch, rows: Rows | None) -> Array:
    """Gives a batch's pooled rows their final shape and dtype. `None` for `rows` gives zeros."""
    shape = batch.pooled_shape
    if rows is None:
        rows = jnp.zeros(shape, batch.dtype)
    else:
        rows = (rows[: math.prod(shape[:-1])] if context.splits_batch else rows).reshape(shape)
        rows = rows.astype(batch.dtype)
    is_as_given = batch.ids.ndim == 1 and not (context.splits_batch or batch.is_empty)
    if batch.offsets is None or batch.table.invalid_ids == "pad" or is_as_given:
        return rows
    # The kernels did not see these offsets, so they marked only the bags that got an id.
    return jnp.where(batch.has_sound_offsets()[..., None, None], rows, jnp.nan)


def _lower_lookups(
    contexts: Sequence[Context], each: Sequence[tuple[Stored, Sequence[Batch]]], primal: bool
) -> list[list[Array]]:
    context = contexts[0]
    batches = [[x if primal else x.without_nan() for x in own] for _, own in each]
    shares = {
        i: [splitting.even_batch(contexts[i], x) for x in own if not x.is_empty]
        for i, own in enumerate(batches)
        if not all(x.is_empty for x in own)
    }

    def pool(stored: dict[int, Stored], shares: dict[int, list[Share]]) -> dict[int, list[Rows]]:
        sources = [
            Source(contexts[i], x, contexts[i].stack.quantization if primal else None)
            for i, x in stored.items()
        ]
        return {
            i: [splitting.local_result(context, *pair) for pair in zip(own, found, strict=True)]
            for (i, own), found in zip(
                shares.items(), look_up(sources, list(shares.values())), strict=True
            )
        }

    specs = {i: [splitting.share_spec(context, x) for x in own] for i, own in shares.items()}
    split_pool = context.per_device(pool, (context.stored_spec, specs), context.batch_spec)
    pooled = split_pool({i: each[i][0] for i in shares}, shares) if shares else {}
    found = {i: iter(rows) for i, rows in pooled.items()}
    return [
        [_shaped(context, x, None if x.is_empty else next(found[i])) for x in own]
        for i, own in enumerate(batches)
    ]


def _scatter_types(stack: Stack, stored: Aval, sparse: Sequence[SparseTerm]) -> list[Aval]:
    checks.check_terms(stack, sparse)
    return [stored]


def _lower_scatter(context: Context, stored: Stored, sparse: Sequence[SparseTerm]) -> Stored:
    checks.check_accumulates(context.stack)

    def add(context: Context, stored: Stored, batches: list[Batch], values: list[Rows]) -> Stored:
        kernels, storage = context.kernels, context.stack.storage
        return kernels.scatter_add(
            stored, storage, kernels.gradient(batches, values, storage.width)
        )

    def add_all(stored: Stored, terms: Terms) -> Stored:
        return Delivery([context], [terms]).fold(add, [stored])[0]

    spec, terms = context.stored_spec, splitting.even_terms(context, Terms(tuple(sparse)))
    in_specs = (spec, splitting.terms_spec(context, terms))
    return context.per_device(add_all, in_specs, spec)(stored, terms)


lookup = Operation("lookup", _lookup_types, for_one_stack(_lower_lookups), access="reads")
"""`lookup(stack, stored, batches, primal=...)`: the pooled rows of each batch.

For a padded batch of valid ids, that is `(table[ids] * weights[..., None]).sum(-2)`. With
`primal`, values are quantized and invalid ids may read as NaN. A derivative's lookup does neither.
"""

joint_lookup = JointOperation(lookup, _lower_lookups)

scatter = Operation("scatter", _scatter_types, _lower_scatter, access="writes")
"""`scatter(stack, stored, sparse)`: a list of one, the stored array with the terms added."""


def count_once(stack: Stack, like: PyTree, terms: Terms, axes: Iterable[str] = ()) -> Terms:
    """Masks terms inside a user's `shard_map`, so that summing over devices counts each once.

    The exchange adds up the sparse terms of all those devices. So if one term is split over an
    axis and another, such as shared negatives, is the same all along it, only the first device may
    keep the latter. `axes` are treated as split in any case. Dense terms take no part in the
    exchange, so they are summed here.
    """
    split = _meshes.varying(terms.sparse).union(axes) - _meshes.varying(like) - set(stack.axes)
    sparse = []
    for term in terms.sparse:
        if alike := tuple(sorted(split - _meshes.varying(term))):
            term = SparseTerm(term.batch.masked(jax.lax.axis_index(alike) == 0), term.values)
        sparse.append(term)

    def summed(term: DenseTerm) -> DenseTerm:
        own = tuple(sorted(_meshes.varying(term) - _meshes.varying(like) - set(stack.axes)))
        values = jax.lax.psum(term.values, own) if own else term.values
        return DenseTerm(values, _meshes.on_any(term.touched, own), term.table)

    return Terms(tuple(sparse), tuple(map(summed, terms.dense)))


def add_terms(stack: Stack, stored: Stored, terms: Terms) -> Stored:
    """An array stored as the stack's weights are, with a gradient added."""
    terms = count_once(stack, stored, terms)
    if terms.sparse:
        (stored,) = scatter(stack, stored, terms.sparse)
    for term in terms.dense:
        options = {"table": term.table, "storage": stack.storage}
        (stored,) = write_rows(stack, stored, term.values, add=True, **options)
    return stored


def _factors_tangent(batch: Batch, d_weights: Array) -> Array:
    """`[..., n, 1]`: how each id's factor changes with the weights, under the batch's combiner."""
    if batch.is_empty:
        return d_weights[..., None]
    _, change = jax.jvp(lambda x: batch.replace(weights=x).factors(), [batch.weights], [d_weights])
    return change[..., None]


def _lookup_jvp(
    stack: Stack,
    primals: tuple[Stored, Sequence[Batch]],
    tangents: tuple[Tangent, Sequence[Tangent]],
    primal: bool,
) -> tuple[list[Array], list[Tangent]]:
    (stored, batches), (d_stored, d_batches) = primals, tangents
    results = lookup(stack, stored, batches, primal=primal)
    changes: list[Tangent] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    if not is_absent(d_stored):
        # A frozen table has no gradient, yet its ids must reach the update to be counted.
        frozen = [b.replace(weights=jnp.zeros_like(b.ids, COMPUTE_DTYPE)) for b in batches]
        changes = lookup(stack, d_stored, batches if stack.optimizer else frozen, primal=False)
    weighted = [i for i, d_batch in enumerate(d_batches) if not is_absent(d_batch.weights)]
    singles = [batches[i].without_nan().unpooled() for i in weighted]
    found = lookup(stack, stored, singles, primal=primal) if weighted else []
    for i, rows in zip(weighted, found, strict=True):
        change = batches[i].sum_bags(rows * _factors_tangent(batches[i], d_batches[i].weights))
        change = change.astype(batches[i].dtype)
        changes[i] = change if is_absent(changes[i]) else changes[i] + change
    return results, changes


def zero_gradient(stored: Aval) -> Stored:
    """The zeros to which a transpose adds its terms. `snx.grad` never builds them."""
    zeros = ad.zeros_like_aval(stored.update(memory_space=DEVICE))
    return jax.device_put(zeros, HOST) if is_on_host(stored) else zeros


def _lookup_transpose(
    stack: Stack,
    cotangents: Sequence[Tangent],
    stored: Linear,
    batches: Sequence[Batch],
    primal: bool,
) -> Sequence[Tangent]:
    pairs = zip(batches, cotangents, strict=True)
    sparse = [SparseTerm(batch, values) for batch, values in pairs if not is_absent(values)]
    return scatter(stack, zero_gradient(stored.aval), sparse) if sparse else [None]


def _lookup_batch(
    flat: Sequence[Array], dims: BatchDims, **params: Any
) -> tuple[list[Array], BatchDims]:
    if dims[0] is not None:
        return lookup.map_all(flat, dims, **params)
    # With one table for all, the new axis is one more axis of the ids.
    axis = len(params["stack"].storage.batch_shape(flat[0]))
    moved = [jnp.moveaxis(x, 0, axis) for x in to_front(flat[1:], dims[1:])]
    results = lookup.primitive.bind(flat[0], *moved, **params)
    return results, [axis] * len(results)


def _scatter_jvp(
    stack: Stack,
    primals: tuple[Stored, Sequence[SparseTerm]],
    tangents: tuple[Tangent, Sequence[Tangent]],
) -> tuple[list[Array], list[Tangent]]:
    (stored, sparse), (d_stored, d_sparse) = primals, tangents
    changes = []
    for term, d_term in zip(sparse, d_sparse, strict=True):
        if not is_absent(d_term.values):
            changes.append(SparseTerm(term.batch, d_term.values))
        if not is_absent(d_term.batch.weights):
            values = term.batch.spread_bags(term.values) * _factors_tangent(
                term.batch, d_term.batch.weights
            )
            changes.append(SparseTerm(term.batch.unpooled(), values))
    return scatter(stack, stored, sparse), scatter(stack, ad.instantiate_zeros(d_stored), changes)


def _scatter_transpose(
    stack: Stack, cotangents: Sequence[Tangent], stored: Linear, sparse: Sequence[Linear]
) -> list[Tangent]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    batches = [
        x.batch.replace(dtype=x.values.aval.dtype)
        for x in sparse
        if ad.is_undefined_primal(x.values)
    ]
    found = lookup(stack, cotangent, batches, primal=False) if batches else []
    return [cotangent] * ad.is_undefined_primal(stored) + found


lookup.define_jvp(_lookup_jvp)
lookup.define_transpose(_lookup_transpose)
batching.primitive_batchers[lookup.primitive] = _lookup_batch
scatter.define_jvp(_scatter_jvp)
scatter.define_transpose(_scatter_transpose)
