"""One stack's part of a training step, and the controls that a caller has over it."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool

from sparse_nnx import _checks, _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Count, Flag, Stored, Token
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import count_once
from sparse_nnx.ops.processor import GradientClipConfig
from sparse_nnx.ops.update import Controls, joint_update
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.optim.scaling import scaled_hyperparameters
from sparse_nnx.storage.array import BFLOAT16
from sparse_nnx.storage.rounding import seed_of
from sparse_nnx.storage.row_optimizer import Bookkeeping
from sparse_nnx.storage.stack import Stack, Table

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


def is_training(stack: Stack, where: Where, rate_scale: RateScale) -> Bool[Array, " tables"]:
    """Whether each table learns in a step that is taken: it has no false flag, nor a scale of 0."""
    flags = where if isinstance(where, Mapping) else {}

    def of(name: str) -> Flag:
        scale = rate_scale.get(name, 1.0) if isinstance(rate_scale, Mapping) else rate_scale
        return flags.get(name, True) & (scale != 0)  # type: ignore[return-value]

    return jnp.array([of(table.name) for table in stack.tables] if stack.catches_up else [True])


def _by_scale(stack: Stack, rate_scale: RateScale) -> list[tuple[Sequence[Table], ArrayLike]]:
    if not isinstance(rate_scale, Mapping):
        return [(stack.tables, rate_scale)]
    groups: dict[int, tuple[list[Table], ArrayLike]] = {}
    for table in stack.tables:
        scale = rate_scale.get(table.name, 1.0)
        groups.setdefault(id(scale), ([], scale))[0].append(table)
    return list(groups.values())


def _hyperparameters(stack: Stack, step: Count, scale: ArrayLike) -> tuple[Array, ...]:
    spec = cast(OptimizerSpec, stack.optimizer)
    if not isinstance(scale, Array):
        _checks.number("update", "rate_scale", scale, at_least=0)
    elif scale.shape:
        raise ValueError(f"rate_scale must be one number, got shape {scale.shape}.")
    if isinstance(scale, float | int) and scale == 1:
        scalars = spec.get_hyperparameters(step)
    else:
        scalars = tuple(scaled_hyperparameters(spec, step, jnp.asarray(scale, COMPUTE_DTYPE)))
    return *map(jnp.asarray, scalars), *[step + 1] * isinstance(stack.rule, Bookkeeping)


class StackStep(NamedTuple):
    """A stack's part of a step: its weights and slots, its gradient, and `Clocks.has_new_rows`."""

    stack: Stack
    arrays: Sequence[Stored]
    terms: Terms
    has_new_rows: Count | None


def _launches(
    own: StackStep, step: Count, where: Bool[Array, ""], rate_scale: RateScale, token: Token
) -> Iterator[tuple[Terms, Controls]]:
    """Yields the terms and controls of one update for each group of tables sharing a rate scale."""
    stack, spec = own.stack, cast(OptimizerSpec, own.stack.optimizer)
    for storage, x in zip([stack.storage, *stack.slot_storages.values()], own.arrays, strict=True):
        checks.check_stored(stack, storage, x)
    seed = seed_of(step) if BFLOAT16 in (stack.dtype, stack.slot_dtype) else jnp.int32(0)
    has_new_rows = None if own.has_new_rows is None else own.has_new_rows > 0
    for tables, scale in _by_scale(stack, rate_scale):
        if terms := own.terms.of(tables):
            scalars, enabled = _hyperparameters(stack, step, scale), where
            if spec.replaces_rows():
                enabled &= spec.get_learning_rate(step) * scale != 0
            controls = Controls(scalars, enabled, token, seed, has_new_rows)
            yield count_once(stack, own.arrays[0], terms), controls


def step_stacks(
    stacks: Sequence[StackStep],
    step: Count,
    where: Bool[Array, ""],
    rate_scale: RateScale,
    token: Token,
    config: GradientClipConfig | None,
) -> list[Sequence[Stored]]:
    """The new weights and slots of each stack."""
    arrays = [own.arrays for own in stacks]
    for turn in itertools.zip_longest(
        *(_launches(x, step, where, rate_scale, token) for x in stacks)
    ):
        due = [i for i, launch in enumerate(turn) if launch is not None]
        operands = [(arrays[i], *turn[i]) for i in due]
        updated = joint_update([stacks[i].stack for i in due], operands, config=config)
        for i, new in zip(due, updated, strict=True):
            arrays[i] = new
    return arrays
