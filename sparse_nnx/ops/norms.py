"""Sums over each table's gradient, with repeated rows added up first: norms and clipping."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import COMPUTE_DTYPE, Aval, RowIndices, Rows, Scalar
from sparse_nnx.exchange import splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.gradients import Delivery
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.kernels.entries import range_of_row
from sparse_nnx.ops import checks, processor
from sparse_nnx.ops.joint import JointOperation, for_one_stack
from sparse_nnx.ops.lookup import add_terms, count_once
from sparse_nnx.ops.operation import Operation, array_type, placeholder_for
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.ops.row_order import constant_array
from sparse_nnx.storage.stack import Stack, Table

Sums = TypeVar("Sums", Totals, tuple[Array, Array])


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


def totals_by_table(
    contexts: Sequence[Context], config: GradientClipConfig, delivery: Delivery
) -> list[Totals]:
    """For each stack, the totals of each table's gradient over all shards."""

    def add(context: Context, totals: Totals, batches: list[Batch], values: list[Rows]) -> Totals:
        widths = np.array([table.width for table in context.stack.tables], COMPUTE_DTYPE)
        rows, x = _merge(context, config, batches, values)
        by_row = [y.sum(axis=1) for y in (x * x, jnp.abs(x), x, jnp.ones_like(x[:, :1]))]
        by_table = sum_segments(
            jnp.stack(by_row, 1), table_of_row(context.stack, rows), len(widths)
        )
        squares, magnitudes, signed, count = by_table.T
        return jax.tree.map(jnp.add, totals, Totals(squares, magnitudes, signed, count * widths))

    zeros = [Totals(*[jnp.zeros(len(x.stack.tables), COMPUTE_DTYPE)] * 4) for x in contexts]
    return _over_shards(contexts[0], delivery.fold(add, zeros))


def _over_shards(context: Context, totals: Sequence[Sums]) -> list[Sums]:
    """Adds up the totals of several stacks over the shards, in one collective for each field."""
    joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), *totals)
    joined = context.over(jax.lax.psum, joined, context.stack.axes)
    ends = itertools.accumulate((len(own[0]) for own in totals), initial=0)
    return [
        jax.tree.map(operator.itemgetter(slice(*span)), joined) for span in itertools.pairwise(ends)
    ]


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


def _lower_totals(
    contexts: Sequence[Context], each: Sequence[tuple[Array, Terms]]
) -> list[tuple[Array, Array]]:
    def add(
        context: Context, totals: tuple[Array, Array], batches: list[Batch], values: list[Rows]
    ) -> tuple[Array, Array]:
        gradient = context.kernels.gradient(batches, values, context.stack.storage.width)
        found = context.kernels.norms(gradient, [table.offset for table in context.stack.tables])
        return totals[0] + found[0], totals[1] + found[1]

    def on_device(gradients: list[Terms]) -> list[tuple[Array, Array]]:
        counts = [len(context.stack.tables) for context in contexts]
        zeros = [(jnp.zeros(n, COMPUTE_DTYPE), jnp.zeros(n, jnp.int32)) for n in counts]
        return _over_shards(contexts[0], Delivery(contexts, gradients).fold(add, zeros))

    gradients = [
        splitting.even_terms(x, terms) for x, (_, terms) in zip(contexts, each, strict=True)
    ]
    in_specs = ([*map(splitting.terms_spec, contexts, gradients)],)
    return contexts[0].per_device(on_device, in_specs, PartitionSpec())(gradients)


_totals = JointOperation(
    Operation("totals", _totals_types, for_one_stack(_lower_totals)), _lower_totals
)


def squares_and_rows(stacks: Sequence[Stack], gradients: Sequence[Terms]) -> list[list[Array]]:
    """For each stack: each of its tables' squared gradient norm, and number of distinct rows."""
    checks.check_vma()
    pairs = zip(stacks, gradients, strict=True)
    return _totals(stacks, [(placeholder_for(x), count_once(x, (), terms)) for x, terms in pairs])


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
    """The squared norm of one stack's gradient, computed with differentiable operations.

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
def sum_of_squares(stacks: tuple[Stack, ...], gradients: Sequence[Terms]) -> Scalar:
    """The squared norm of the gradients of some stacks."""
    return sum((own[0].sum() for own in squares_and_rows(stacks, gradients)), jnp.float32(0))


@sum_of_squares.defjvp
def _(
    stacks: tuple[Stack, ...], primals: tuple[Sequence[Terms]], tangents: tuple[Sequence[Terms]]
) -> tuple[Scalar, Scalar]:
    def total(gradients: Sequence[Terms]) -> Scalar:
        return sum(map(_differentiable_squares, stacks, gradients), jnp.float32(0))

    return jax.jvp(total, primals, tangents)


def _reduced_types(
    stack: Stack, anchor: Aval, terms: Terms, *_: object, **__: object
) -> list[Aval]:
    return _totals_types(stack, anchor, terms)


def _lower_reduced(
    context: Context,
    _: Array,
    terms: Terms,
    scalars: Sequence[Array],
    function: Callable[..., Sequence[Array]],
    op: str,
    width: int,
) -> tuple[Array, Array]:
    stack, count = context.stack, len(context.stack.tables)
    join, across, start = {
        "sum": (jnp.add, jax.lax.psum, 0.0),
        "max": (jnp.maximum, jax.lax.pmax, -np.inf),
        "min": (jnp.minimum, jax.lax.pmin, np.inf),
    }[op]

    def on_device(terms: Terms, scalars: Sequence[Array]) -> tuple[Array, Array]:
        def add(_: Context, totals: tuple, batches: list[Batch], values: list[Rows]) -> tuple:
            rows, sums = context.kernels.merge(context.kernels.gradient(batches, values, width))
            by_row = getattr(jnp, op)(function([sums[:, :width]], scalars)[0], axis=1)
            by_row, tables = by_row.astype(COMPUTE_DTYPE), table_of_row(stack, rows)
            is_own = tables[None] == jnp.arange(count, dtype=tables.dtype)[:, None]
            found = getattr(jnp, op)(jnp.where(is_own, by_row[None], start), axis=1)
            return join(totals[0], found), totals[1] + is_own.sum(axis=1, dtype=jnp.int32)

        first = jnp.full(count, start, COMPUTE_DTYPE), jnp.zeros(count, jnp.int32)
        ((totals, rows),) = Delivery([context], [terms]).fold(add, [first])
        return context.over(across, totals, stack.axes), context.over(
            jax.lax.psum, rows, stack.axes
        )

    terms = splitting.even_terms(context, terms)
    in_specs = splitting.terms_spec(context, terms), PartitionSpec()
    return context.per_device(on_device, in_specs, PartitionSpec())(terms, scalars)


_reduced = Operation("reduced", _reduced_types, _lower_reduced)


def reduce_rows(stack: Stack, terms: Terms, scalars: Sequence[Array], **static: Any) -> list[Array]:
    """For each table, a total of a function of its touched rows' gradient, and how many they are.

    Args:
      terms: those of the stack's tables that have one width.
      **static: that `width`; `function([rows], scalars)`, which gives a list of one; and `op`,
        which is "sum", "max" or "min".
    """
    checks.check_vma()
    return _reduced(stack, placeholder_for(stack), count_once(stack, (), terms), scalars, **static)
