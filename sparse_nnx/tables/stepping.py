"""The update of a set of tables, and the controls that a caller has over it."""

import functools
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool

from sparse_nnx import _checks, _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Count, Flag, PyTree, Stored, Token
from sparse_nnx.inputs.counting import MOST, saturating_add, saturating_sum
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import count_once
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.ops.update import Controls, Launch, joint_update
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.optim.scaling import scaled_hyperparameters
from sparse_nnx.storage.array import BFLOAT16
from sparse_nnx.storage.rounding import seed_of
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, OWNER, Bookkeeping, RowOptimizer
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables import faults, settling
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import StateData, TablesData
from sparse_nnx.tables.grad import (
    Findings,
    SparseGrad,
    check_grad,
    findings_of,
    layout_of,
    terms_of,
    token_of,
)
from sparse_nnx.tables.ledger import Bookmark, History
from sparse_nnx.tables.lookups import lacks_keys
from sparse_nnx.tracing.rows import RowStep, TracedRule
from sparse_nnx.tracing.totals import GradientTotals, SetGradient
from sparse_nnx.tracing.transform import own_transform
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.operations import evict
from sparse_nnx.vocabulary.space import Counters

Where: TypeAlias = Flag | Mapping[str, Flag]
RateScale: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
"""One for all tables, or some by name."""


def as_flag(where: Flag) -> Bool[Array, ""]:
    """`where` as a boolean scalar on which all devices agree."""
    flag = jnp.asarray(where)
    if flag.shape or flag.dtype != bool:
        raise ValueError(f"where must be one boolean, got {flag.dtype}{list(flag.shape)}.")
    if axes := sorted(_meshes.varying(flag)):
        raise ValueError(
            f"where may differ between the devices along {axes}, but all must agree. Compute it "
            "from snx.global_norm(grads), or reduce it with jax.lax.pmin."
        )
    return flag


def whole_step_flag(where: Where) -> Flag:
    """The flag for the whole step: `where` itself, or `True` if it is a mapping by table name."""
    return True if isinstance(where, Mapping) else where


def check_names(known: Collection[str], **controls: object) -> None:
    """Raises if a control is given for a table that does not exist."""
    for what, control in controls.items():
        if isinstance(control, Mapping) and (unknown := [x for x in control if x not in known]):
            raise ValueError(f"{what}: unknown table {unknown[0]!r}. Use some of {list(known)}.")


def only_where(terms: Terms, where: Where) -> Terms:
    """The terms, with padding for the tables whose own flag is false."""
    flags = {k: as_flag(x) for k, x in where.items()} if isinstance(where, Mapping) else {}

    def sparse(term: SparseTerm) -> SparseTerm:
        flag = flags.get(term.table.name)
        return term if flag is None else SparseTerm(term.batch.masked(flag), term.values)

    def dense(term: DenseTerm) -> DenseTerm:
        return DenseTerm(term.values, term.touched & flags.get(term.table.name, True), term.table)

    return Terms(tuple(map(sparse, terms.sparse)), tuple(map(dense, terms.dense)))


def _for_table(control: Where | RateScale, table: Table, default: Any) -> Any:
    """A table's part of a control that is a dict. Any other control holds for all tables."""
    return control.get(table.name, default) if isinstance(control, Mapping) else control


def _in_launches(
    stack: Stack, rate_scale: RateScale, steps: Mapping[str, RowStep]
) -> list[tuple[list[Table], ArrayLike, RowStep]]:
    """Groups the tables that have the very same scale, which may be a tracer, and step."""
    groups: list[tuple[list[Table], ArrayLike, RowStep]] = []
    for table in stack.tables:
        scale, step = _for_table(rate_scale, table, 1.0), steps.get(table.name, RowStep())
        group = next((x for x in groups if x[1] is scale and x[2].is_like(step)), None)
        if group is not None:
            group[0].append(table)
        elif step.enabled is not False:
            groups.append(([table], scale, step))
    return groups


def _checked_scale(scale: ArrayLike) -> ArrayLike:
    if not isinstance(scale, Array):
        _checks.number("update", "rate_scale", scale, at_least=0)
    elif scale.shape:
        raise ValueError(f"rate_scale must be one number, got shape {scale.shape}.")
    return scale


def _hyperparameters(
    stack: Stack, step: Count, scale: ArrayLike, traced: Sequence[Array]
) -> tuple[Array, ...]:
    spec = cast(OptimizerSpec, stack.optimizer)
    scalars: Sequence[ArrayLike]
    if isinstance(scale, float | int) and scale == 1:
        scalars = spec.get_hyperparameters(step)
    elif stack.is_traced:
        scalars = [jnp.asarray(scale, COMPUTE_DTYPE)]
    else:
        scalars = scaled_hyperparameters(spec, step, jnp.asarray(scale, COMPUTE_DTYPE))
    last = [step + 1] if isinstance(stack.rule, Bookkeeping) else []
    return tuple(map(jnp.asarray, (*scalars, *traced, *last)))


class _StackStep(NamedTuple):
    """A stack's part of a step: its arrays, gradient and `Bookmark`, and what optax does to it."""

    stack: Stack
    arrays: Sequence[Stored]
    terms: Terms
    bookmark: ledgers.PackedFields
    steps: Mapping[str, RowStep]


def _operands(
    own: _StackStep, step: Count, taken: Array, where: Where, rate_scale: RateScale, token: Token
) -> tuple[Sequence[Stored], Terms, Controls]:
    """The operands of a stack's update.

    The terms of a table that `where` switches off stay as they are, and are dropped at their
    owners. So the exchange of ids is the lookup's, and XLA runs it once for both.
    """
    stack, spec = own.stack, cast(OptimizerSpec, own.stack.optimizer)
    for storage, x in zip([stack.storage, *stack.slot_storages.values()], own.arrays, strict=True):
        checks.check_stored(stack, storage, x)
    seed = seed_of(step) if BFLOAT16 in (stack.dtype, stack.slot_dtype) else jnp.int32(0)
    has_new_rows = Bookmark.of(own.bookmark).has_new_rows.any() if stack.counts_own_steps else None
    launches, by_table = [], where if isinstance(where, Mapping) else {}
    for tables, scale, traced in _in_launches(stack, rate_scale, own.steps):
        if not own.terms.of(tables):
            continue
        enabled = taken if traced.enabled is True else taken & traced.enabled
        if spec.replaces_rows():
            enabled &= spec.get_learning_rate(step) * scale != 0
        rule: RowOptimizer = spec
        if traced.function is not None:
            rule = TracedRule(spec, traced.function, traced.slots, len(traced.scalars))
        scalars = _hyperparameters(stack, step, scale, traced.scalars)
        flags = {x.name: as_flag(by_table[x.name]) for x in tables if x.name in by_table}
        launches.append(Launch(tuple(tables), rule, scalars, enabled, flags))
    terms = own.terms.of(table for launch in launches for table in launch.tables)
    controls = Controls(launches, token, seed, has_new_rows)
    return own.arrays, count_once(stack, own.arrays[0], terms), controls


def next_step(step: Count, taken: Bool[Array, ""]) -> Count:
    """The count stops one short of int32's limit, so that a rule's `step + 1` can't wrap."""
    return jnp.minimum(step + taken.astype(jnp.int32), MOST - 1)


def invalid_writes(tables: TablesData) -> Count:
    """How many ids of the writes since the last update lay outside their table."""
    counts = jnp.concatenate([History.of(x.history).invalid for x in tables.ledgers], axis=-1)
    # Only a float tells whether the exact sum has wrapped.
    is_beyond = counts.astype(COMPUTE_DTYPE).sum(axis=-1) > 2**30
    return jnp.where(is_beyond, 2**30, counts.sum(axis=-1, dtype=jnp.uint32)).astype(jnp.int32)


class Faults(NamedTuple):
    """What is wrong with a gradient.

    Attributes:
      nans: how many of its ids lay outside their table, and read as NaN.
      padded: how many did, and read as padding.
      cancels: whether it is already known that the step must be skipped.
    """

    nans: Count
    padded: Count
    cancels: Bool[Array, ""]

    @classmethod
    def of(cls, tables: TablesData, grad: SparseGrad, where: Where) -> "Faults":
        terms, findings, layout = terms_of(grad), findings_of(grad), tables.layout
        nans, cancels = faults.count_invalid(layout, terms, "nan"), jnp.bool(False)
        if findings is not None:
            unlisted = [count.astype(jnp.int32) for count, _ in findings.unlisted.values()]
            nans, cancels = saturating_sum([nans, *unlisted]), findings.is_spoiled > 0
        is_empty = lacks_keys(tables, (term.table.name for term in terms.sparse), refuse=True)
        padded = faults.count_invalid(layout, only_where(terms, where), "pad")
        return cls(nans, padded, cancels if is_empty is None else cancels | is_empty)


def is_step_sound(
    grads: Sequence[SparseGrad], found: Sequence[Faults], dense: PyTree
) -> Bool[Array, ""]:
    """Whether no invalid id has spoiled a step, given its gradients and the `Faults` of each."""
    cancels = functools.reduce(jnp.logical_or, [x.cancels.any() for x in found], jnp.bool(False))
    if all((own := findings_of(x)) and own.is_complete for x in grads):
        return ~cancels
    has_nans = jnp.stack([x.nans.any() for x in found]).any()
    gradients = [(layout_of(x), terms_of(x)) for x in grads]
    check = functools.partial(faults.is_not_finite, gradients, dense)
    return ~(cancels | faults.only_if(has_nans, check, jnp.bool(False)))


def _last_invalid(
    state: StateData,
    terms: Terms,
    findings: Findings | None,
    count: Count,
    names: Mapping[str, str],
) -> faults.Record:
    """The caller unseals the terms: outside the branch, XLA cancels that against the sealing."""

    def record() -> faults.Record:
        ids = faults.by_table(terms, names)
        if findings is not None:
            ids += [([name], bits[None]) for name, (_, bits) in findings.unlisted.items()]
        return faults.record_of(ids, state.step, state.last_invalid)

    return faults.only_if(count > 0, record, state.last_invalid)


def check_belongs(state: StateData, tables: object) -> None:
    """Raises unless `tables` are a `TablesData` like the one that the state was made for."""
    if isinstance(tables, TablesData) and tables.layout.stacks == state.layout.of_tables.stacks:
        return
    if isinstance(tables, TablesData) and tables.layout.is_integer:
        checks.refuse_integers("trained")
    raise ValueError(
        f"This state was made for tables with {state.layout}. Call "
        "state.update(tables, grads) with those, or make another with OptimizerState.init."
    )


def _hash_of_update(
    stack: Stack,
    terms: Terms,
    step: Count,
    scales: Sequence[ArrayLike],
    steps: Mapping[str, RowStep],
) -> Array:
    """Tells an update from one that another copy of the tables took in the same step."""
    if not stack.keeps_marks or stack.optimizer is None:
        return jnp.uint32(0)
    sparse = [(term.batch.ids, term.batch.weights, term.values) for term in terms.sparse]
    traced = steps.get(stack.tables[0].name, RowStep()).scalars
    rates = cast(OptimizerSpec, stack.optimizer).get_hyperparameters(step)
    scalars = [jnp.asarray(x, COMPUTE_DTYPE) for x in (*scales, *rates, *traced)]
    return ledgers.checksum((sparse, [term.values for term in terms.dense], scalars))


def _with_own_transforms(
    state: StateData, terms: Terms, steps: Mapping[str, RowStep], taken: Array, where: Where
) -> tuple[StateData, dict[str, RowStep]]:
    """Runs the transform of each table whose own rule is one, and adds its step to the others."""
    steps, optax_states = dict(steps), dict(state.optax_states)
    totals = GradientTotals({"": SetGradient(state.layout.stacks, terms)})
    for stack in (stack for stack in state.layout.stacks if stack.is_traced):
        for table in stack.tables:
            outer = steps.get(table.name)
            if table.name not in optax_states and outer is not None:
                continue
            transform, outer = own_transform(stack, table), outer or RowStep()
            if outer.function is not None:
                raise ValueError(
                    f"Table {table.name!r} has an optax transform of its own, which can't follow "
                    f"the elementwise stages of tx. Wrap those in snx.dense_only, and chain them "
                    f"into the table's transform too."
                )
            old = optax_states[table.name]
            outcome = transform.trace([], old, {}).run(totals)
            (own,) = outcome.steps.values()
            steps[table.name] = own if own.enabled is False else own._replace(enabled=outer.enabled)
            counts = taken & _for_table(where, table, True) & outer.enabled
            optax_states[table.name] = optax.tree.where(counts, outcome.state, list(old))
    return state.replace(optax_states=optax_states), steps


def _with_room_for_keys(
    tables: TablesData, state: StateData, trains: Mapping[str, Array], taken: Array, token: Token
) -> tuple[TablesData, StateData]:
    """Evicts keys from the tables that this step `trains`, so that the next step's find free rows.

    Since `admit` evicts nothing, a step that is skipped loses no key, and no row changes hands
    while a gradient for it is still to be applied.
    """
    keys, stacks = cast(KeyMap, tables.keys), state.layout.stacks
    arrays = keys.arrays
    if any(stack.has_keys and stack.optimizer is not None for stack in stacks):
        may_evict = jnp.stack([taken & trains.get(x.name, False) for x in keys.space.entries])
        tracked = [i for i, x in enumerate(stacks) if x.has_keys and LAST_CHANGE in state.slots[i]]
        changes = [state.slots[i][LAST_CHANGE] for i in tracked]
        # Settling reads the rows' keys. XLA would copy those, unless this waits for its result.
        owners = [slots[OWNER] for slots in state.slots if OWNER in slots]
        static = {"space": keys.space, "tracked": tuple(stacks[i] for i in tracked)}
        found = evict(
            keys.space.buckets, arrays, changes, state.step + 1, may_evict, token, owners, **static
        )
        arrays, changes = jax.tree.unflatten(jax.tree.structure((arrays, changes)), found)
        for i, x in zip(tracked, changes, strict=True):
            state = state.with_stack(i, {LAST_CHANGE: x}, state.bookmarks[i])
    counters = Counters.of(arrays.counters)
    last_update = jnp.where(taken, counters.now, counters.last_update)
    arrays = arrays.with_counters(last_update=last_update, wanted=jnp.zeros_like(last_update))
    return tables.replace(keys=KeyMap(keys.space, arrays)), state


def update(
    state: StateData,
    tables: TablesData,
    grad: SparseGrad,
    found: Faults,
    is_sound: Bool[Array, ""],
    where: Where,
    rate_scale: RateScale,
    path: str = "",
    steps: Mapping[str, RowStep] = types.MappingProxyType({}),
    names: Mapping[str, str] = types.MappingProxyType({}),
) -> tuple[TablesData, StateData]:
    """One step of a set of tables, as a part of a whole model's.

    Args:
      found: the faults of this gradient.
      is_sound: whether no gradient of the model cancels the step.
      path: where the set is in its model. It gives look-alike sets different histories.
      steps: what the `tx` of the model's optimizer does to each table.
      names: what the model calls those tables that have no name of their own.
    """
    check_belongs(state, tables)
    check_grad(grad, tables.layout)
    checks.check_vma()
    taken, token = as_flag(whole_step_flag(where)) & is_sound, token_of(grad)
    terms, step = terms_of(grad), state.step
    # Ids that read as NaN are counted whatever `where` is, since their NaN may have set it.
    looked_up = saturating_add(found.nans, jnp.where(taken, found.padded, 0))
    written = jnp.where(taken, invalid_writes(tables), 0)
    state = state.replace(
        invalid_ids=saturating_add(state.invalid_ids, saturating_add(looked_up, written)),
        last_invalid=_last_invalid(state, terms, findings_of(grad), looked_up, names),
    )

    state, steps = _with_own_transforms(state, terms, steps, taken, where)
    due, trains = {}, {}
    for i, stack in enumerate(state.layout.stacks):
        own = terms.of(stack.tables)
        scales = [_checked_scale(_for_table(rate_scale, table, 1.0)) for table in stack.tables]
        flags = [
            _for_table(where, x, True) & steps.get(x.name, RowStep()).enabled for x in stack.tables
        ]
        if stack.has_keys and stack.optimizer is not None:
            for table, flag, scale in zip(stack.tables, flags, scales, strict=True):
                trains[table.name] = flag & (scale != 0)
        tables, state = settling.settle(tables, state, i, taken, scales, flags)
        contents = _hash_of_update(stack, only_where(own, where), step, scales, steps)
        contents += ledgers.hash_text(path)
        ledger, is_trained = tables.ledgers[i], stack.optimizer is not None
        history, bookmark = ledgers.after_update(
            is_trained, ledger.history, state.bookmarks[i], step, taken, contents
        )
        tables = tables.with_stack(i, tables.weights[i], ledger._replace(history=history))
        if is_trained and own:
            arrays = [tables.weights[i], *(state.slots[i][name] for name in stack.slot_storages)]
            due[i] = _StackStep(stack, arrays, own, state.bookmarks[i], steps)
        state = state.with_stack(i, {}, bookmark)

    processor = state.processor
    config = None if processor is None or processor == GradientProcessor() else processor.config
    operands = {i: _operands(x, step, taken, where, rate_scale, token) for i, x in due.items()}
    operands = {i: x for i, x in operands.items() if x[1]}
    stepped = joint_update([due[i].stack for i in operands], [*operands.values()], config=config)
    for i, (weights, *slots) in zip(operands, stepped, strict=True):
        tables = tables.with_stack(i, weights, tables.ledgers[i])
        named = dict(zip(due[i].stack.slot_storages, slots, strict=True))
        state = state.with_stack(i, named, state.bookmarks[i])
    if tables.keys is not None:
        tables, state = _with_room_for_keys(tables, state, trains, taken, token)
    return tables, state.replace(step=next_step(step, taken))
