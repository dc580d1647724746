"""Refuses optax transforms that are meant for a whole model, but would skip its tables."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.typing import ArrayLike

from sparse_nnx._types import PyTree
from sparse_nnx.nn import shims, whole_model
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.trees import is_tables

_RATE = "Keep it outside tx, and pass its factor as update(..., rate_scale=)"
_ACCUMULATE = "Add gradients up with `+` or snx.sum_grads, and update once"
_GUARD = (
    "Make optax.apply_if_finite the outermost transform, or skip a step with "
    "update(..., where=jnp.isfinite(snx.global_norm(grads)))"
)
_CLIP = (
    "Put optax.clip_by_global_norm first in the chain, or clip with "
    "snx.clip_by_global_norm(grads, max_norm) before the update"
)
_NOISE = "Add noise to the looked-up rows' gradient in the model"
_MASK = (
    "Leave the tables out of the mask or the labels. Freeze one with optimizer=None or "
    "update(..., where={name: False}), and set its rate in its optimizer spec"
)
_BY_STATE = {
    "MultiStepsState": ("optax.MultiSteps", _ACCUMULATE),
    "ApplyEvery": ("optax.apply_every", _ACCUMULATE),
    "ApplyIfFiniteState": ("optax.apply_if_finite, where it stands,", _GUARD),
    "ZeroNansState": ("optax.zero_nans", _GUARD),
    "ConditionallyMaskState": ("optax.conditionally_mask", _GUARD),
    "ConditionallyTransformState": ("optax.conditionally_transform", _GUARD),
    "ReduceLROnPlateauState": ("optax.contrib.reduce_on_plateau", _RATE),
    "InjectHyperparamsState": ("optax.inject_hyperparams", _RATE),
    "InjectStatefulHyperparamsState": ("optax.inject_hyperparams", _RATE),
    "AddNoiseState": ("optax.add_noise", _NOISE),
    "DifferentiallyPrivateAggregateState": ("Private aggregation", _NOISE),
}


def _refuse(what: str, fix: str) -> NoReturn:
    raise ValueError(
        f"{what} would act on the dense weights only, and skip the embedding tables. {fix}. If it "
        "is meant for the dense weights alone, wrap it in snx.dense_only(...)."
    )


def _node_names(state: object) -> Iterator[str]:
    """The type of every node of an optax state, those inside wrappers included."""
    yield type(state).__name__
    for child in jax.tree.leaves(state, is_leaf=lambda x: x is not state):
        if child is not state:
            yield from _node_names(child)


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Runs a transform for a few steps on tiny weights, which are zero so that no decay shows."""

    tx: optax.GradientTransformation
    zeros: PyTree
    first_step: int = 0

    def updates(self, *gradients: float) -> list[np.ndarray]:
        """The updates of the second step, since a schedule may start at zero."""
        leaves, structure = jax.tree.flatten(self.zeros)
        grads = [x + gradients[min(i, len(gradients) - 1)] for i, x in enumerate(leaves)]
        state = jax.tree.map_with_path(
            lambda path, x: x + self.first_step * jax.tree_util.keystr(path).endswith(".count"),
            self.tx.init(self.zeros),
        )
        for _ in range(2):
            updates, state = self.tx.update(jax.tree.unflatten(structure, grads), state, self.zeros)
        return [np.asarray(x) for x in jax.tree.leaves(updates)]

    def check_leaves_are_independent(self) -> None:
        """Raises if one leaf's gradient changes another's update, or if no gradient does."""
        usual = self.updates(1.0)[1:]
        for other in (self.updates(1e9, 1.0)[1:], self.updates(np.nan, 1.0)[1:]):
            if not all(map(functools.partial(np.array_equal, equal_nan=True), usual, other)):
                _refuse("A transform that couples the weights, as global clipping does,", _CLIP)
        if any(np.nan_to_num(x).any() for x in self.updates(0.0)):
            _refuse("A transform that adds noise", _NOISE)


def _tiny(x: object) -> jax.Array:
    return jnp.zeros((1,) * (2 if is_tables(x) else getattr(x, "ndim", 0)), jnp.float32)


def _check_labels(tx: optax.GradientTransformation, params: PyTree) -> None:
    """Raises if a mask or a label would freeze a table, or give it a rule of its own."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_tables)
    zeros = jax.tree.map(_tiny, params, is_leaf=is_tables)
    # A large gradient shows clipping, and a late step what a schedule that starts at 0 hides.
    for gradient, first_step in (1.0, 0), (1e6, 0), (1.0, 10**3), (1.0, 10**5):
        steps = [x.item() for x in _Probe(tx, zeros, first_step).updates(gradient)]
        dense = {step for (_, x), step in zip(leaves, steps, strict=True) if not is_tables(x)}
        for (path, x), step in zip(leaves, steps, strict=True):
            is_frozen = step == 0 and (any(steps) or not (dense or first_step))
            if is_trained(x) and (is_frozen or (dense and step not in dense)):
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                _refuse(f"The mask or label that tx gives {name!r}", _MASK)


def is_trained(x: object) -> bool:
    """Whether `x` is a set of tables that are not all frozen."""
    return is_tables(x) and any(stack.optimizer for stack in layout_of(x).stacks)


def _check_rest(tx: optax.GradientTransformation, dense: PyTree, params: PyTree) -> None:
    names = set(_node_names(jax.eval_shape(tx.init, dense)))
    for name in sorted(names & set(_BY_STATE)):
        _refuse(*_BY_STATE[name])
    pair = {"a": jnp.zeros((2, 2), jnp.float32), "b": jnp.zeros((2, 2), jnp.float32)}
    checks = [_Probe(tx, pair).check_leaves_are_independent]
    if "MaskedState" in names:  # Masks may fit only the model's own structure.
        own = [_Probe(tx, jax.tree.map(_tiny, x, is_leaf=is_tables)) for x in (params, dense)]
        checks += [
            lambda: _check_labels(tx, params),
            *(x.check_leaves_are_independent for x in own),
        ]
    for check in checks:
        try:
            check()
        except Exception as error:  # It needs more arguments, or weights of another structure.
            if "snx.dense_only" in str(error):
                raise


def _check_clips_of_each_leaf(
    stages: list[optax.GradientTransformation], processor: GradientProcessor | None
) -> None:
    config = (processor or GradientProcessor()).config
    if {config.min_value, config.max_value, config.max_norm, config.max_l1_norm} != {None}:
        return
    for position, maker in enumerate(map(whole_model.maker_of, stages)):
        # After the start of a chain, clip_by_block_rms is a part of Adafactor.
        if maker in ("clip", "adaptive_grad_clip") or (maker, position) == ("clip_by_block_rms", 0):
            setter = "set_value_clip(-x, x)" if maker == "clip" else "set_max_norm(x)"
            _refuse(f"optax.{maker}", f"Pass processor=snx.GradientProcessor().{setter} too")


def checked_init(
    tx: optax.GradientTransformation,
    dense: PyTree,
    params: PyTree,
    processor: GradientProcessor | None,
) -> optax.OptState:
    """`tx.init(dense)`, unless `tx` would skip tables that it is meant for.

    Args:
      params: the dense weights and the tables together.
      processor: the tables'. If it clips, the dense weights may be clipped leaf by leaf.
    """
    if not hasattr(tx, "init"):
        raise TypeError(
            f"tx must be an optax transform for the dense weights, got a {type(tx).__name__}. A "
            "table gets its rule when it is made, as in snx.Embed(..., optimizer=...)."
        )
    if not any(map(is_trained, jax.tree.leaves(params, is_leaf=is_tables))):
        return tx.init(dense)
    try:
        state = tx.init(dense)
    except ValueError as error:
        error.add_note(f"tx sees only the dense weights. {_MASK}.")
        raise
    rest = whole_model.stages_of(tx).rest
    _check_clips_of_each_leaf(rest, processor)
    with shims.skipping_dense_only():
        _check_rest(optax.chain(*rest, optax.identity()), dense, params)
    return state


def check_extra_arguments(tx: optax.GradientTransformation, extra: dict[str, Any]) -> None:
    """Raises if `tx.update` uses one of the `extra` arguments, which tables would not see.

    It is for updates in which the user passed no `rate_scale` for the tables.
    """
    zeros = {"a": jax.ShapeDtypeStruct((2, 2), jnp.float32)}
    numbers = {name: x for name, x in extra.items() if isinstance(x, ArrayLike)}

    def update(x: PyTree, numbers: dict[str, Any]) -> PyTree:
        return tx.update(x, tx.init(x), x, **extra | numbers)

    with shims.skipping_dense_only():
        try:
            jaxpr = jax.make_jaxpr(update)(zeros, numbers).jaxpr
            used = {x for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, core.Var)}
            is_steered = any(x in used for x in jaxpr.invars[1:])
        except Exception:  # It may need weights of another structure.
            is_steered = False
        try:
            jax.eval_shape(lambda x: tx.update(x, tx.init(x), x), zeros)
        except Exception as error:
            is_steered |= any(repr(name) in str(error) for name in extra)
    if is_steered:
        _refuse(f"A transform that is steered by {list(extra)}", "Pass rate_scale= too")
