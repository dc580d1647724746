"""A stack's update, and the sums over its merged gradient that norms and the processor need."""

from collections.abc import Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from sparse_nnx.exchange import send, splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import DenseTerm, SparseTerm
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.program import compile_rule
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.ops import ordering, processor
from sparse_nnx.ops.lookup import check_terms, split_alike
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack, Table


def _within(rows: jax.Array, tables: Sequence[Table]) -> jax.Array:
    """`[..., tables]`: whether each row belongs to each table."""
    first, size = np.array([(t.offset, t.shard_rows) for t in tables], np.int32).T
    relative = rows[..., None] - first.reshape(*[1] * rows.ndim, -1)
    return (relative >= 0) & (relative < size.reshape(*[1] * rows.ndim, -1))


def _per_row(within: jax.Array, by_table: Any) -> jax.Array:
    """`[n, 1]`: each row's table's value."""
    return jnp.where(within, by_table[None], 0).sum(axis=1, keepdims=True)


def _merge(context: Context, config: GradientClipConfig, groups: Any, values: Any) -> Any:
    """The distinct rows, their summed and value-clipped gradients, and their tables."""
    rows, sums = context.kernels.merge(groups, values)
    within = _within(rows, context.stack.tables)
    widths = _per_row(within, np.array([table.width for table in context.stack.tables], np.int32))
    real = jnp.arange(sums.shape[1], dtype=jnp.int32)[None] < widths
    return rows, jnp.where(real, processor.clip_values(config, sums), 0.0), within


def _totals(context: Context, config: GradientClipConfig, sparse: Any, dense: Any) -> Totals:
    """The totals of each table's gradient, over all shards."""
    widths = np.array([table.width for table in context.stack.tables], np.float32)

    def add(totals: Totals, groups: Any, values: Any) -> Totals:
        _, x, within = _merge(context, config, groups, values)
        sums = [
            jnp.where(within, einops.reduce(y, "n d -> n 1", "sum"), 0.0).sum(axis=0)
            for y in (x * x, jnp.abs(x), x)
        ]
        elements = within.sum(axis=0).astype(jnp.float32) * widths
        return jax.tree.map(jnp.add, totals, Totals(sums[0], sums[1], sums[2], elements))

    zeros = Totals(*[jnp.zeros_like(widths)] * 4)
    totals = send.deliver(context, sparse, dense, zeros, add)
    return context.over(jax.lax.psum, totals, context.stack.axes)


def _rules(stack: Stack, hyperparameters: Any) -> list[tuple[Rule, list[Table]]]:
    """The stack's tables by rule. Widths share one if it treats every column by itself."""
    assert stack.optimizer is not None
    shared: dict[Any, tuple[Rule, list[Table]]] = {}
    for table in sorted(stack.tables, key=lambda table: -table.width):
        rule = Rule(stack.optimizer, table.width, table.bounds)
        program = compile_rule(rule, hyperparameters)
        key = rule if program is None or program.reduces else program
        shared.setdefault(key, (rule, []))[1].append(table)
    return list(shared.values())


def _block_specs(stack: Stack, dense: Sequence[DenseTerm]) -> list[Any]:
    specs: Any = (stack.spec, PartitionSpec())
    return [DenseTerm(specs[0], specs[1], term.table) for term in dense]


def _lower_update(
    context: Context,
    arrays: Sequence[jax.Array],
    sparse: Sequence[SparseTerm],
    dense: Sequence[DenseTerm],
    scalars: Any,
    config: GradientClipConfig | None,
) -> Any:
    stack = context.stack

    def on_device(arrays: Any, sparse: Any, dense: Any, scalars: Any) -> Any:
        hyperparameters, where, token = scalars
        enabled = where & ordering.passed(token)
        rules = _rules(stack, hyperparameters)
        sparse = [splitting.local_term(context, term) for term in sparse]
        if config is not None and processor.needs_totals(config):
            scale, shift = processor.scale_and_shift(
                config, _totals(context, config, sparse, dense)
            )

        def apply(arrays: Any, groups: Any, values: Any) -> Any:
            if config is not None:
                rows, x, within = _merge(context, config, groups, values)
                if processor.needs_totals(config):
                    x = x * _per_row(within, scale) - _per_row(within, shift)
                groups, values = [Entries.single(rows)], [processor.drop_small(config, x)]
            for rule, tables in rules:
                own = groups
                if len(rules) > 1:
                    mine = [_within(group.rows, tables).any(axis=-1) for group in groups]
                    own = [
                        g.with_rows(jnp.where(m, g.rows, -1))
                        for g, m in zip(groups, mine, strict=True)
                    ]
                columns = [x[:, : rule.width] for x in values]
                arrays = context.kernels.update(
                    arrays, stack.packing, own, columns, rule, hyperparameters, enabled
                )
            return arrays

        return send.deliver(context, sparse, dense, tuple(arrays), apply)

    specs = (stack.spec, context.batch_spec, _block_specs(stack, dense), PartitionSpec())
    split_update = context.per_device(on_device, specs, stack.spec)
    return split_update(arrays, splitting.even_terms(context, sparse), list(dense), scalars)


def _update_types(stack: Stack, arrays: Any, sparse: Any, *_: Any, config: Any) -> Any:
    check_terms(stack, sparse)
    return list(arrays)


update = Operation("update", _update_types, _lower_update)
"""`update(stack, arrays, sparse, dense, (hyperparameters, where, token), config=...)`."""


def _lower_squares(context: Context, _: jax.Array, sparse: Any, dense: Any) -> jax.Array:
    def on_device(sparse: Any, dense: Any) -> jax.Array:
        sparse = [splitting.local_term(context, term) for term in sparse]
        return _totals(context, GradientClipConfig(), sparse, dense).squares.sum()

    specs = (context.batch_spec, _block_specs(context.stack, dense))
    split_sum = context.per_device(on_device, specs, PartitionSpec())
    return split_sum(splitting.even_terms(context, sparse), list(dense))


def _squares_types(stack: Stack, anchor: Any, sparse: Any, dense: Any) -> Any:
    check_terms(stack, sparse)
    return [array_type(anchor.shape[:-2], meshes.mesh_of((sparse, dense)), (), ())]


_squares = Operation("squares", _squares_types, _lower_squares)


def sum_of_squares(
    stack: Stack, sparse: Sequence[SparseTerm], dense: Sequence[DenseTerm]
) -> jax.Array:
    """The squared norm of a stack's gradient, with repeated rows added up first."""
    meshes.check_typed()
    return _squares(stack, np.zeros((1, 1), np.float32), split_alike(stack, (), sparse), dense)[0]
