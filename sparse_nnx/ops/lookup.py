"""The lookup as a primitive that is linear in the table, and the scatter that it transposes to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Site
from sparse_nnx.inputs.batch import Batch, Part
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


def _lower_lookup(site: Site, lines: jax.Array, batches: Sequence[Batch], quantized: bool) -> Any:
    def pool(lines: jax.Array, batches: Sequence[Batch]) -> list[jax.Array]:
        local = [splitting.local_batch(site, batch) for batch in batches]
        found = send.fetch(site, lines, local, site.stack.quantization if quantized else None)
        return [
            splitting.local_result(site, batch, rows[:, : batch.table.width])
            for batch, rows in zip(batches, found, strict=True)
        ]

    even = [splitting.even_batch(site, batch) for batch in batches if not batch.is_empty]
    split_pool = site.per_device(pool, (site.stack.spec, site.batch_spec), site.batch_spec)
    pooled = iter(split_pool(lines, even) if even else [])

    def shaped(shape: tuple[int, ...]) -> jax.Array:
        rows = next(pooled)
        return (rows[: math.prod(shape[:-1])] if site.splits_batch else rows).reshape(shape)

    return [
        jnp.zeros(b.pooled_shape, jnp.float32) if b.is_empty else shaped(b.pooled_shape)
        for b in batches
    ]


def split_alike(stack: Stack, lines: Any, parts: Sequence[Part], axes: Any = ()) -> list[Part]:
    """The parts, all differing over the same axes of a user's `shard_map`, `axes` among them.

    A part that the devices which share `lines` hold alike is kept by the first, to count it once.
    """
    everywhere = meshes.varying(parts).union(axes) - meshes.varying(lines) - set(stack.axes)
    results = []
    for part in parts:
        if alike := tuple(sorted(everywhere - meshes.varying(part))):
            part = Part(part.batch.masked(jax.lax.axis_index(alike) == 0), part.values)
        results.append(part)
    return results


def check_parts(stack: Stack, parts: Sequence[Part]) -> None:
    """Raises if summing these parts over a user's `shard_map` would count one more than once."""
    meshes.check_manual(stack, [part.batch.ids for part in parts])
    if len(splits := {meshes.varying(part) for part in parts}) > 1:
        raise ValueError(
            f"Stack {stack.name!r}: its features are split over different mesh axes, "
            f"{sorted(map(sorted, splits))}. Give all ids the same in_specs."
        )


def _scatter_types(stack: Stack, lines: Any, parts: Sequence[Part]) -> Any:
    check_parts(stack, parts)
    return [lines]


def _lower_scatter(site: Site, lines: jax.Array, parts: Sequence[Part]) -> Any:
    def add(lines: jax.Array, groups: Any, values: Any) -> jax.Array:
        return site.kernels.scatter_add(lines, site.stack.packing, groups, values)

    def add_all(lines: jax.Array, parts: Sequence[Part]) -> jax.Array:
        return send.deliver(site, [splitting.local_part(site, p) for p in parts], [], lines, add)

    spec = site.stack.spec
    split_add = site.per_device(add_all, (spec, site.batch_spec), spec)
    return split_add(lines, splitting.even_parts(site, parts))


lookup = Operation("lookup", _lookup_types, _lower_lookup)
"""`lookup(stack, lines, batches, quantized=...)`: the pooled rows of each batch."""

scatter = Operation("scatter", _scatter_types, _lower_scatter)
"""`scatter(stack, lines, parts)`: a list of one, the lines with the parts added."""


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
        frozen = [b.replace(gains=jnp.zeros_like(b.ids, jnp.float32)) for b in batches]
        changes = lookup(stack, d_lines, batches if stack.optimizer else frozen, quantized=False)
    weighted = [i for i, d_batch in enumerate(d_batches) if not is_absent(d_batch.gains)]
    singles = [batches[i].replace(gains=None).unpooled() for i in weighted]
    found = lookup(stack, lines, singles, quantized=quantized) if weighted else []
    for i, rows in zip(weighted, found, strict=True):
        change = sum_bags(batches[i], rows * d_batches[i].gains[..., None])
        changes[i] = change if is_absent(changes[i]) else changes[i] + change
    return results, changes


def _lookup_transpose(
    stack: Stack, cotangents: Any, lines: Any, batches: Any, quantized: bool
) -> Any:
    parts = [Part(b, ct) for b, ct in zip(batches, cotangents, strict=True) if not is_absent(ct)]
    return scatter(stack, ad.zeros_like_aval(lines.aval), parts) if parts else [None]


def _lookup_batch(flat: Any, dims: Any, **params: Any) -> Any:
    if dims[0] is not None:
        return lookup.map_all(flat, dims, **params)
    # With one table for all, the new axis is one more axis of the ids.
    axis = flat[0].ndim - 2
    moved = [jnp.moveaxis(x, 0, axis) for x in to_front(flat[1:], dims[1:])]
    results = lookup.primitive.bind(flat[0], *moved, **params)
    return results, [axis] * len(results)


def _scatter_jvp(stack: Stack, primals: Any, tangents: Any) -> Any:
    (lines, parts), (d_lines, d_parts) = primals, tangents
    terms = []
    for part, d_part in zip(parts, d_parts, strict=True):
        if not is_absent(d_part.values):
            terms.append(Part(part.batch, d_part.values))
        if not is_absent(d_part.batch.gains):
            values = spread_bags(part.batch, part.values) * d_part.batch.gains[..., None]
            terms.append(Part(part.batch.replace(gains=None).unpooled(), values))
    return scatter(stack, lines, parts), scatter(stack, ad.instantiate_zeros(d_lines), terms)


def _scatter_transpose(stack: Stack, cotangents: Any, lines: Any, parts: Any) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    batches = [part.batch for part in parts if ad.is_undefined_primal(part.values)]
    found = lookup(stack, cotangent, batches, quantized=False) if batches else []
    return [cotangent] * ad.is_undefined_primal(lines) + found


lookup.define_jvp(_lookup_jvp)
lookup.define_transpose(_lookup_transpose)
batching.primitive_batchers[lookup.primitive] = _lookup_batch
scatter.define_jvp(_scatter_jvp)
scatter.define_transpose(_scatter_transpose)
