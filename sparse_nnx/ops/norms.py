"""Sums over each table's gradient, with repeated rows added up first: norms and clipping."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import COMPUTE_DTYPE, Aval, RowIndices, Rows, Scalar
from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.kernels.entries import range_of_row
from sparse_nnx.ops import checks, processor
from sparse_nnx.ops.lookup import add_terms, count_once
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.storage.stack import Stack, Table


def table_of_row(stack: Stack, rows: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
    """The index of the table that each row belongs to. Padding gets the number of tables."""
    return range_of_row([table.offset for table in stack.tables], rows)


def _per_row(context: Context, rows: RowIndices, by_table: Array | np.ndarray) -> Array:
    """`[rows, 1]`: the value of each row's table, and zero for padding."""
    return jnp.pad(by_table, (0, 1))[table_of_row(context.stack, rows), None]


def _merge(
    context: Context, config: GradientClipConfig, batches: list[Batch], values: list[Rows]
) -> tuple[RowIndices, Rows]:
    """The distinct rows, and their summed and value-clipped gradients. Padding is zero."""
    kernels, width = context.kernels, context.stack.storage.width
    rows, sums = kernels.merge(kernels.gradient(batches, values, width))
    widths = _per_row(context, rows, np.array([t.width for t in context.stack.tables], np.int32))
    real = jnp.arange(sums.shape[1], dtype=jnp.int32)[None] < widths
    return rows, jnp.where(real, processor.clip_values(config, sums), 0.0)


def totals_by_table(context: Context, config: GradientClipConfig, terms: Terms) -> Totals:
    """The totals of each table's gradient over all shards, from this device's terms."""
    widths = np.array([table.width for table in context.stack.tables], COMPUTE_DTYPE)

    def add(totals: Totals, batches: list[Batch], values: list[Rows]) -> Totals:
        rows, x = _merge(context, config, batches, values)
        by_row = [y.sum(axis=1) for y in (x * x, jnp.abs(x), x, jnp.ones_like(x[:, :1]))]
        table = table_of_row(context.stack, rows)
        squares, magnitudes, signed, count = sum_segments(
            jnp.stack(by_row, 1), table, len(widths)
        ).T
        return jax.tree.map(jnp.add, totals, Totals(squares, magnitudes, signed, count * widths))

    totals = send.deliver(context, terms, Totals(*[jnp.zeros_like(widths)] * 4), add)
    return context.over(jax.lax.psum, totals, context.stack.axes)


def process(
    context: Context,
    config: GradientClipConfig,
    totals: Totals | None,
    batches: list[Batch],
    values: list[Rows],
) -> tuple[RowIndices, Rows]:
    """The distinct rows, and their gradients after every stage of a `GradientProcessor`."""
    rows, x = _merge(context, config, batches, values)
    if totals is not None:
        scale, shift = processor.scale_and_shift(config, totals)
        x = x * _per_row(context, rows, scale) - _per_row(context, rows, shift)
    return rows, processor.drop_small(config, x)


def _totals_types(stack: Stack, anchor: Aval, terms: Terms) -> list[Aval]:
    checks.check_terms(stack, terms.sparse)
    place = (*stack.storage.batch_shape(anchor), len(stack.tables)), _meshes.mesh_of(terms), (), ()
    return [array_type(*place), array_type(*place, jnp.int32)]


def _lower_totals(context: Context, _: Array, terms: Terms) -> tuple[Array, Array]:
    stack = context.stack

    def add(
        totals: tuple[Array, Array], batches: list[Batch], values: list[Rows]
    ) -> tuple[Array, Array]:
        gradient = context.kernels.gradient(batches, values, stack.storage.width)
        found = context.kernels.norms(gradient, [table.offset for table in stack.tables])
        return totals[0] + found[0], totals[1] + found[1]

    def on_device(terms: Terms) -> tuple[Array, Array]:
        zeros = jnp.zeros(len(stack.tables), COMPUTE_DTYPE), jnp.zeros(len(stack.tables), jnp.int32)
        totals = send.deliver(context, splitting.local_terms(context, terms), zeros, add)
        return context.over(jax.lax.psum, totals, stack.axes)

    terms = splitting.even_terms(context, terms)
    in_specs = (splitting.terms_spec(context, terms),)
    return context.per_device(on_device, in_specs, PartitionSpec())(terms)


_totals = Operation("totals", _totals_types, _lower_totals)


def squares_and_rows(stack: Stack, terms: Terms) -> list[Array]:
    """For each of the stack's tables, its gradient's squared norm, and its distinct rows."""
    checks.check_vma()
    # An operation finds its batch axes on a stored array. This one has none, so it gets a dummy.
    anchor = jnp.zeros((1,) * stack.storage.rank, COMPUTE_DTYPE)
    if isinstance(stack.mesh, Mesh) and not (stack.mesh.explicit_axes or _meshes.manual_axes()):
        # No other operand need be on the mesh, and a jit must learn its devices somewhere.
        anchor = jax.lax.with_sharding_constraint(anchor, jax.NamedSharding(stack.mesh, jax.P()))
    return _totals(stack, anchor, count_once(stack, (), terms))


def _compacted(table: Table, terms: Terms) -> tuple[Stack, Terms]:
    """A table's sparse terms, as those of a new table with only as many rows as they have ids."""
    ids = [jnp.where(term.batch.valid(), term.batch.ids, -1) for term in terms.sparse]
    known = jnp.sort(jnp.concatenate([x.ravel() for x in ids]))
    small = Table(table.name, len(known), table.width, 0, len(known), 0, None)
    places = (jnp.where(x < 0, -1, jnp.searchsorted(known, x)).astype(jnp.int32) for x in ids)
    sparse = (
        SparseTerm(dataclasses.replace(term.batch, ids=x, table=small), term.values)
        for term, x in zip(terms.sparse, places, strict=True)
    )
    return Stack(table.name, (small,), None, "xla"), Terms(tuple(sparse))


def _differentiable_squares(stack: Stack, terms: Terms) -> Scalar:
    """The same sum, of operations that have derivatives.

    It adds the terms up in an array: one as large as their ids where they can be renumbered, and
    one as large as the stack where they are dense, or lie on manual or Explicit axes.
    """
    terms = Terms(tuple(x for x in terms.sparse if not x.batch.is_empty), terms.dense)
    mesh = _meshes.mesh_of(terms)
    if terms.dense or mesh.manual_axes or mesh.explicit_axes:
        parts = [(stack.in_float32, terms)]
    else:
        parts = [_compacted(t, own) for t in stack.tables if (own := terms.of([t]))]
    total = COMPUTE_DTYPE(0)
    for stack, terms in parts:
        squares = jnp.square(add_terms(stack, constant_array(stack, stack.storage, 0), terms)).sum()
        total += jax.lax.psum(squares, tuple(_meshes.varying(squares)))
    return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_of_squares(stack: Stack, terms: Terms) -> Scalar:
    """The squared norm of a stack's gradient."""
    return squares_and_rows(stack, terms)[0].sum()


@sum_of_squares.defjvp
def _(stack: Stack, primals: tuple[Terms], tangents: tuple[Terms]) -> tuple[Scalar, Scalar]:
    return jax.jvp(functools.partial(_differentiable_squares, stack), primals, tangents)
