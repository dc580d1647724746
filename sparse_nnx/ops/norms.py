"""Sums over each table's gradient, with repeated rows added up first: norms and clipping."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import COMPUTE_DTYPE, Aval, RowIndices, Rows, Scalar
from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.ops import checks, processor
from sparse_nnx.ops.lookup import add_terms, count_once
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.storage.stack import Stack, Table


def table_of_row(stack: Stack, rows: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
    """The index of the table that each row belongs to. Padding gets the number of tables."""
    offsets = np.array([table.offset for table in stack.tables], np.int32)
    index = jnp.searchsorted(offsets, rows, side="right", method="scan_unrolled") - 1
    return jnp.where(rows < 0, len(offsets), index).astype(jnp.int32)


def _per_row(context: Context, rows: RowIndices, by_table: Array | np.ndarray) -> Array:
    """`[rows, 1]`: the value of each row's table, and zero for padding."""
    return jnp.pad(by_table, (0, 1))[table_of_row(context.stack, rows), None]


def _merge(
    context: Context, config: GradientClipConfig, groups: list[Entries], values: list[Rows]
) -> tuple[RowIndices, Rows]:
    """The distinct rows, and their summed and value-clipped gradients. Padding is zero."""
    rows, sums = context.kernels.merge(groups, values)
    widths = _per_row(context, rows, np.array([t.width for t in context.stack.tables], np.int32))
    real = jnp.arange(sums.shape[1], dtype=jnp.int32)[None] < widths
    return rows, jnp.where(real, processor.clip_values(config, sums), 0.0)


def totals_by_table(context: Context, config: GradientClipConfig, terms: Terms) -> Totals:
    """The totals of each table's gradient over all shards, from this device's terms."""
    widths = np.array([table.width for table in context.stack.tables], COMPUTE_DTYPE)

    def add(totals: Totals, groups: list[Entries], values: list[Rows]) -> Totals:
        rows, x = _merge(context, config, groups, values)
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
    groups: list[Entries],
    values: list[Rows],
) -> tuple[RowIndices, Rows]:
    """The distinct rows, and their gradients after every stage of a `GradientProcessor`."""
    rows, x = _merge(context, config, groups, values)
    if totals is not None:
        scale, shift = processor.scale_and_shift(config, totals)
        x = x * _per_row(context, rows, scale) - _per_row(context, rows, shift)
    return rows, processor.drop_small(config, x)


def _squares_types(stack: Stack, anchor: Aval, terms: Terms) -> list[Aval]:
    checks.check_terms(stack, terms.sparse)
    return [array_type(stack.storage.batch_shape(anchor), _meshes.mesh_of(terms), (), ())]


def _lower_squares(context: Context, _: Array, terms: Terms) -> Scalar:
    def on_device(terms: Terms) -> Scalar:
        local = splitting.local_terms(context, terms)
        return totals_by_table(context, GradientClipConfig(), local).squares.sum()

    terms = splitting.even_terms(context, terms)
    in_specs = (splitting.terms_spec(context, terms),)
    return context.per_device(on_device, in_specs, PartitionSpec())(terms)


_squares = Operation("squares", _squares_types, _lower_squares)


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
    checks.check_vma()
    # An operation finds its batch axes on a stored array. This one has none, so it gets a dummy.
    anchor = np.zeros((1,) * stack.storage.rank, stack.storage.dtype)
    return _squares(stack, anchor, count_once(stack, (), terms))[0]


@sum_of_squares.defjvp
def _(stack: Stack, primals: tuple[Terms], tangents: tuple[Terms]) -> tuple[Scalar, Scalar]:
    return jax.jvp(functools.partial(_differentiable_squares, stack), primals, tangents)
