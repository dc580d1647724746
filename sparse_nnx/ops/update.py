"""A stack's update: each touched row's gradients are summed, and its rule runs on it once."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sparse_nnx._types import Arrays, Aval, Count, Flag, Hyperparameters, Rows, Token
from sparse_nnx.exchange import splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.gradients import Delivery, rows_batch
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.kernels.program import compile_rule
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.update import Update
from sparse_nnx.ops import checks, norms, ordering, processor
from sparse_nnx.ops.joint import JointOperation, for_one_stack
from sparse_nnx.ops.operation import Operation
from sparse_nnx.ops.processor import GradientClipConfig, Totals
from sparse_nnx.storage.array import BFLOAT16
from sparse_nnx.storage.rounding import bfloat16_bounds
from sparse_nnx.storage.row_optimizer import RowOptimizer
from sparse_nnx.storage.stack import Stack, Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Launch:
    """One run of a rule over some of a stack's tables. All launches share the stack's exchange.

    Attributes:
      optimizer: the rule, in place of the stack's own.
      where: if false, nothing changes.
      flags: the same for single tables, by name.
    """

    tables: tuple[Table, ...] = dataclasses.field(metadata={"static": True})
    optimizer: RowOptimizer = dataclasses.field(metadata={"static": True})
    hyperparameters: Hyperparameters
    where: Flag
    flags: dict[str, Array]


class Controls(NamedTuple):
    """What decides an update besides its gradient.

    Attributes:
      token: orders the update after the lookups that the gradient came from.
      seed: for stochastic rounding.
      has_new_rows: as for `Update`.
    """

    launches: Sequence[Launch]
    token: Token
    seed: Count
    has_new_rows: Flag | None = None


def _rules(stack: Stack, launch: Launch) -> list[tuple[Rule, list[Table]]]:
    """Groups a launch's tables by update rule, as pairs of a rule and the tables that use it.

    Tables of different widths can share a rule if it updates each column independently.
    """
    optimizer = dataclasses.replace(stack, optimizer=launch.optimizer).rule
    assert optimizer is not None
    shared: dict[Hashable, tuple[Rule, list[Table]]] = {}
    for table in sorted(launch.tables, key=lambda table: -table.width):
        bounds = table.bounds
        if bounds is not None and stack.dtype == BFLOAT16:
            bounds = bfloat16_bounds(bounds)
        rule = Rule(optimizer, table.width, bounds)
        program = compile_rule(rule, launch.hyperparameters)
        key = rule if program is None or program.reduces else program
        shared.setdefault(key, (rule, []))[1].append(table)
    return list(shared.values())


def _only(
    stack: Stack,
    tables: Sequence[Table],
    flags: Mapping[str, Array],
    batches: list[Batch],
    values: list[Rows],
) -> tuple[list[Batch], list[Rows]]:
    """The part of a gradient that belongs to some of the stack's tables, if their flag is true."""
    wanted, every = set(tables), set(stack.tables)
    if wanted == every and not flags:
        return batches, values
    is_wanted = jnp.array([*(x in wanted and flags.get(x.name, True) for x in stack.tables), False])

    def own(batch: Batch) -> Batch:
        if batch.table in every:
            return batch.masked(flags[batch.table.name]) if batch.table.name in flags else batch
        mine = is_wanted[norms.table_of_row(stack, batch.ids)]  # These ids are the shard's rows.
        return batch.replace(ids=jnp.where(mine, batch.ids, -1))

    kept = [i for i, batch in enumerate(batches) if batch.table not in every - wanted]
    return [own(batches[i]) for i in kept], [values[i] for i in kept]


class _Progress(NamedTuple):
    """What one stack's update carries through the rounds of the exchange."""

    arrays: Arrays
    controls: Controls
    totals: Totals | None


def _apply(
    config: GradientClipConfig | None,
    context: Context,
    progress: _Progress,
    batches: list[Batch],
    values: list[Rows],
) -> _Progress:
    """Runs the stack's rule on some rows of its shard, given their whole gradient."""
    stack, (arrays, controls, totals) = context.stack, progress
    if config is not None:
        rows, processed = norms.process(context, config, totals, batches, values)
        batches, values = [rows_batch(context, rows)], [processed]
    has_new_rows = True if controls.has_new_rows is None else controls.has_new_rows
    for launch in controls.launches:
        enabled = launch.where & ordering.always_true(controls.token)
        scalars = launch.hyperparameters, enabled, controls.seed, has_new_rows, stack.slot_dtype
        for rule, tables in _rules(stack, launch):
            own = _only(stack, tables, launch.flags, batches, values)
            if own[0]:
                update = Update(
                    stack.storage, context.kernels.gradient(*own, rule.width), rule, *scalars
                )
                arrays = context.kernels.update(arrays, update)
    return progress._replace(arrays=arrays)


def _lower_updates(
    contexts: Sequence[Context],
    each: Sequence[tuple[Arrays, Terms, Controls]],
    config: GradientClipConfig | None,
) -> list[Arrays]:
    def on_device(
        arrays: list[Arrays], gradients: list[Terms], controls: list[Controls]
    ) -> list[Arrays]:
        delivery = Delivery(contexts, gradients)
        totals: Sequence[Totals | None] = [None] * len(contexts)
        if config is not None and processor.needs_totals(config):
            totals = norms.totals_by_table(contexts, config, delivery)
        start = [*map(_Progress, arrays, controls, totals)]
        return [x.arrays for x in delivery.fold(functools.partial(_apply, config), start)]

    arrays, gradients, controls = map(list, zip(*each, strict=True))
    gradients, spec = [*map(splitting.even_terms, contexts, gradients)], contexts[0].stored_spec
    in_specs = (spec, [*map(splitting.terms_spec, contexts, gradients)], PartitionSpec())
    return contexts[0].per_device(on_device, in_specs, spec)(
        [*map(tuple, arrays)], gradients, controls
    )


def _update_types(
    stack: Stack,
    arrays: Sequence[Aval],
    terms: Terms,
    controls: Controls,
    config: GradientClipConfig | None,
) -> list[Aval]:
    checks.check_terms(stack, terms.sparse)
    if terms.dense and stack.on_host:
        checks.check_accumulates(stack)
    checks.check_replicas(
        stack, arrays, (terms.dense, [x.hyperparameters for x in controls.launches])
    )
    return list(arrays)


update = Operation("update", _update_types, for_one_stack(_lower_updates), access="writes")
"""`update(stack, (weights, *slots), terms, controls, config=...)`: the new weights and slots.

`config` holds the stages of a `GradientProcessor`, or is `None`.
"""

joint_update = JointOperation(update, _lower_updates)


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "A table's update has no derivative. Put jax.lax.stop_gradient around the tables and the "
        "gradient that it takes or, to learn through a step, take that step on looked-up rows."
    )


update.define_jvp(_refuse_derivative)
