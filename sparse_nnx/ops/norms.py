"""Sums over each table's gradient, with repeated rows added up first: norms and clipping."""

from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool

from sparse_nnx import _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Aval, RowIndices, Rows, Scalar
from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.ops import checks, processor
from sparse_nnx.ops.lookup import count_once
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.storage.stack import Stack, Table


def within(rows: Array, tables: Sequence[Table]) -> Bool[Array, "*rows tables"]:
    """Whether each row belongs to each table."""
    first, size = np.array([(t.offset, t.shard_rows) for t in tables], np.int32).T
    relative = rows[..., None] - first.reshape(*[1] * rows.ndim, -1)
    return (relative >= 0) & (relative < size.reshape(*[1] * rows.ndim, -1))


def _per_row(context: Context, rows: RowIndices, by_table: Array | np.ndarray) -> Array:
    """`[rows, 1]`: the value of each row's table, and zero for padding."""
    mine = within(rows, context.stack.tables)
    return jnp.where(mine, by_table[None], 0).sum(axis=1, keepdims=True)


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
        mine = within(rows, context.stack.tables)
        squares, magnitudes, signed = (
            jnp.where(mine, einops.reduce(y, "n d -> n 1", "sum"), 0.0).sum(axis=0)
            for y in (x * x, jnp.abs(x), x)
        )
        elements = mine.sum(axis=0).astype(COMPUTE_DTYPE) * widths
        return jax.tree.map(jnp.add, totals, Totals(squares, magnitudes, signed, elements))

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


def sum_of_squares(stack: Stack, terms: Terms) -> Scalar:
    """The squared norm of a stack's gradient."""
    checks.check_vma()
    # An operation finds its batch axes on a stored array. This one has none, so it gets a dummy.
    anchor = np.zeros((1,) * stack.storage.rank, stack.storage.dtype)
    return _squares(stack, anchor, count_once(stack, (), terms))[0]
