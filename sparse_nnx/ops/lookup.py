"""The lookup as a primitive that is linear in the table, and the scatter that it transposes to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch, SparseTerm
from sparse_nnx.ops.operation import Operation, array_type, is_absent, to_front
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack


def _pooled_spec(batch: Batch, mesh: Any) -> tuple[Any, ...]:
    """On Explicit axes, a result is split as its ids are."""
    *leading, last = meshes.spec_of(batch.ids)
    ragged = [] if batch.bags is None else [meshes.split_evenly(batch.count, last, mesh)]
    return *leading, *ragged, None


def _lookup_types(stack: Stack, lines: Any, batches: Sequence[Batch], quantized: bool) -> Any:
    meshes.check_manual(stack, [batch.ids for batch in batches])
    mesh = meshes.mesh_of((lines, batches))
    return [
        array_type(b.pooled_shape, mesh, _pooled_spec(b, mesh), meshes.varying((lines, b)))
        for b in batches
    ]


def _lower_lookup(
    context: Context, lines: jax.Array, batches: Sequence[Batch], quantized: bool
) -> Any:
    def pool(lines: jax.Array, batches: Sequence[Batch]) -> list[jax.Array]:
        local = [splitting.local_batch(context, batch) for batch in batches]
        found = send.fetch(context, lines, local, context.stack.quantization if quantized else None)
        return [
            splitting.local_result(context, batch, rows[:, : batch.table.width])
            for batch, rows in zip(batches, found, strict=True)
        ]

    even = [splitting.even_batch(context, batch) for batch in batches if not batch.is_empty]
    split_pool = context.per_device(
        pool, (context.stack.spec, context.batch_spec), context.batch_spec
    )
    pooled = iter(split_pool(lines, even) if even else [])

    def shaped(shape: tuple[int, ...]) -> jax.Array:
        rows = next(pooled)
        return (rows[: math.prod(shape[:-1])] if context.splits_batch else rows).reshape(shape)

    return [
        jnp.zeros(b.pooled_shape, jnp.float32) if b.is_empty else shaped(b.pooled_shape)
        for b in batches
    ]


def split_alike(
    stack: Stack, lines: Any, sparse: Sequence[SparseTerm], axes: Any = ()
) -> list[SparseTerm]:
    """The sparse, all differing over the same axes of a user's `shard_map`, `axes` among them.

    A term that the devices which share `lines` hold alike is kept by the first, to count it once.
    """
    everywhere = meshes.varying(sparse).union(axes) - meshes.varying(lines) - set(stack.axes)
    results = []
    for term in sparse:
        if alike := tuple(sorted(everywhere - meshes.varying(term))):
            term = SparseTerm(term.batch.masked(jax.lax.axis_index(alike) == 0), term.values)
        results.append(term)
    return results


def check_terms(stack: Stack, sparse: Sequence[SparseTerm]) -> None:
    """Raises if summing these sparse over a user's `shard_map` would count one more than once."""
    meshes.check_manual(stack, [term.batch.ids for term in sparse])
    if len(splits := {meshes.varying(term) for term in sparse}) > 1:
        raise ValueError(
            f"Stack {stack.name!r}: its features are split over different mesh axes, "
            f"{sorted(map(sorted, splits))}. Give all ids the same in_specs."
        )


def _scatter_types(stack: Stack, lines: Any, sparse: Sequence[SparseTerm]) -> Any:
    check_terms(stack, sparse)
    return [lines]


def _lower_scatter(context: Context, lines: jax.Array, sparse: Sequence[SparseTerm]) -> Any:
    def add(lines: jax.Array, groups: Any, values: Any) -> jax.Array:
        return context.kernels.scatter_add(lines, context.stack.packing, groups, values)

    def add_all(lines: jax.Array, sparse: Sequence[SparseTerm]) -> jax.Array:
        return send.deliver(
            context, [splitting.local_term(context, p) for p in sparse], [], lines, add
        )

    spec = context.stack.spec
    split_add = context.per_device(add_all, (spec, context.batch_spec), spec)
    return split_add(lines, splitting.even_terms(context, sparse))


lookup = Operation("lookup", _lookup_types, _lower_lookup)
"""`lookup(stack, lines, batches, quantized=...)`: the pooled rows of each batch."""

scatter = Operation("scatter", _scatter_types, _lower_scatter)
"""`scatter(stack, lines, sparse)`: a list of one, the lines with the sparse added."""


def _by_buffer(function: Callable[..., jax.Array], spec: Any, batch: Batch, x: jax.Array) -> Any:
    """`function(x, bags)` for each buffer of a ragged batch."""
    for _ in batch.ids.shape[:-1]:
        function = jax.vmap(function)
    return meshes.automatic(function, spec, x, batch.bags)


def sum_bags(batch: Batch, x: jax.Array) -> jax.Array:
    """Sums `x`, which has a vector for each id, over each bag."""
    if batch.bags is None:
        return x.sum(axis=-2)

    def by_segment(x: jax.Array, bags: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, bags, batch.count, indices_are_sorted=True)

    return _by_buffer(by_segment, _pooled_spec(batch, meshes.mesh_of(batch)), batch, x)


def spread_bags(batch: Batch, x: jax.Array) -> jax.Array:
    """Gives each id the vector that `x` has for its bag, up to broadcasting."""
    if batch.bags is None:
        return x[..., None, :]
    return _by_buffer(lambda x, bags: x[bags], (*meshes.spec_of(batch.ids), None), batch, x)


def _lookup_jvp(stack: Stack, primals: Any, tangents: Any, quantized: bool) -> Any:
    (lines, batches), (d_lines, d_batches) = primals, tangents
    results = lookup(stack, lines, batches, quantized=quantized)
    changes: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not is_absent(d_lines):
        # A frozen table has no gradient, yet its ids must reach the update to be counted.
        frozen = [b.replace(weights=jnp.zeros_like(b.ids, jnp.float32)) for b in batches]
        changes = lookup(stack, d_lines, batches if stack.optimizer else frozen, quantized=False)
    weighted = [i for i, d_batch in enumerate(d_batches) if not is_absent(d_batch.weights)]
    singles = [batches[i].replace(weights=None).unpooled() for i in weighted]
    found = lookup(stack, lines, singles, quantized=quantized) if weighted else []
    for i, rows in zip(weighted, found, strict=True):
        change = sum_bags(batches[i], rows * d_batches[i].weights[..., None])
        changes[i] = change if is_absent(changes[i]) else changes[i] + change
    return results, changes


def _lookup_transpose(
    stack: Stack, cotangents: Any, lines: Any, batches: Any, quantized: bool
) -> Any:
    sparse = [
        SparseTerm(b, ct) for b, ct in zip(batches, cotangents, strict=True) if not is_absent(ct)
    ]
    return scatter(stack, ad.zeros_like_aval(lines.aval), sparse) if sparse else [None]


def _lookup_batch(flat: Any, dims: Any, **params: Any) -> Any:
    if dims[0] is not None:
        return lookup.map_all(flat, dims, **params)
    # With one table for all, the new axis is one more axis of the ids.
    axis = flat[0].ndim - 2
    moved = [jnp.moveaxis(x, 0, axis) for x in to_front(flat[1:], dims[1:])]
    results = lookup.primitive.bind(flat[0], *moved, **params)
    return results, [axis] * len(results)


def _scatter_jvp(stack: Stack, primals: Any, tangents: Any) -> Any:
    (lines, sparse), (d_lines, d_parts) = primals, tangents
    terms = []
    for term, d_part in zip(sparse, d_parts, strict=True):
        if not is_absent(d_part.values):
            terms.append(SparseTerm(term.batch, d_part.values))
        if not is_absent(d_part.batch.weights):
            values = spread_bags(term.batch, term.values) * d_part.batch.weights[..., None]
            terms.append(SparseTerm(term.batch.replace(weights=None).unpooled(), values))
    return scatter(stack, lines, sparse), scatter(stack, ad.instantiate_zeros(d_lines), terms)


def _scatter_transpose(stack: Stack, cotangents: Any, lines: Any, sparse: Any) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    batches = [term.batch for term in sparse if ad.is_undefined_primal(term.values)]
    found = lookup(stack, cotangent, batches, quantized=False) if batches else []
    return [cotangent] * ad.is_undefined_primal(lines) + found


lookup.define_jvp(_lookup_jvp)
lookup.define_transpose(_lookup_transpose)
batching.primitive_batchers[lookup.primitive] = _lookup_batch
scatter.define_jvp(_scatter_jvp)
scatter.define_transpose(_scatter_transpose)
