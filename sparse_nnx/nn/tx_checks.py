"""Warns about optax transforms that seem to control the tables, which they never see."""

import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_nnx._types import PyTree
from sparse_nnx.tables.trees import is_tables

_RATE = "Pass the same factor to the tables as `update(..., rate_scale=)`"
_WRAPPERS = {
    optax.MultiStepsState: ("MultiSteps", "Accumulate with `+` or snx.sum_grads instead"),
    optax.ApplyIfFiniteState: ("apply_if_finite", "Skip a step with `where=` instead"),
    optax.contrib.ReduceLROnPlateauState: ("contrib.reduce_on_plateau", _RATE),
    optax.InjectHyperparamsState: ("inject_hyperparams", _RATE),
    optax.InjectStatefulHyperparamsState: ("inject_hyperparams", _RATE),
}
_MASK_FIX = (
    "Leave the tables out of the mask or the labels. Freeze one with optimizer=None or "
    "`where={name: False}`, and set its rate in its optimizer spec or by `rate_scale={name: x}`."
)


def _node_types(state: object) -> Iterator[type]:
    """The type of every node of an optax state, those inside wrappers included."""
    yield type(state)
    children = jax.tree.leaves(state, is_leaf=lambda x: x is not state)
    for child in children:
        if child is not state:
            yield from _node_types(child)


def _singled_out(tx: optax.GradientTransformation, params: PyTree) -> list[str]:
    """The tables that `tx`, were they dense weights, would treat unlike any dense weight.

    It is tried for a few steps, since a schedule may start at zero, on weights of one element.
    """

    def tiny(x: object) -> jax.Array:
        return jnp.ones((1,) * (2 if is_tables(x) else getattr(x, "ndim", 0)))

    with jax.ensure_compile_time_eval():
        ones = jax.tree.map(tiny, params, is_leaf=is_tables)
        try:
            state = tx.init(ones)
            for _ in range(2):
                updates, state = tx.update(ones, state, ones)
        except (TypeError, ValueError):  # It needs more arguments, or has no place for a table.
            return []
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_tables)
    steps = [np.asarray(x).item() for x in jax.tree.leaves(updates)]
    dense = {step for (_, x), step in zip(leaves, steps, strict=True) if not is_tables(x)}
    return [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for (path, x), step in zip(leaves, steps, strict=True)
        if is_tables(x) and step not in dense
    ]


def checked_init(tx: optax.GradientTransformation, dense: PyTree, params: PyTree) -> optax.OptState:
    """`tx.init(dense)`, where `params` are the dense weights and the tables together."""
    if not hasattr(tx, "init"):
        raise TypeError(
            f"tx must be an optax transform for the dense weights, got a {type(tx).__name__}. A "
            "table gets its rule when it is made, as in snx.Embed(..., optimizer=...)."
        )
    if not any(map(is_tables, jax.tree.leaves(params, is_leaf=is_tables))):
        return tx.init(dense)
    try:
        state = tx.init(dense)
    except ValueError as error:
        error.add_note(f"tx sees only the dense weights. {_MASK_FIX}")
        raise
    kinds = set(_node_types(state))
    for name, fix in (_WRAPPERS[kind] for kind in _WRAPPERS if kind in kinds):
        message = f"optax.{name} acts on the dense weights only, and not on tables. {fix}."
        warnings.warn(message, stacklevel=3)
    if optax.MaskedState in kinds and (names := _singled_out(tx, params)):
        message = f"A mask or label in tx names the tables at {names}, but tx never sees them."
        warnings.warn(f"{message} {_MASK_FIX}", stacklevel=3)
    return state
