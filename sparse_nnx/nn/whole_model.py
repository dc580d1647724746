"""Extends global clipping and the finite guard, at the head of an optax transform, to the tables.

The transform itself still runs on the dense weights alone, so its state keeps its form. Before it
runs, all gradients are clipped by their joint norm, after which its own clip has nothing to do. A
table's gradient that is not finite is shown to its guard as NaN in the dense ones.

Optax has no public way to look inside a transform, so this reads its closures. Whatever is not
recognized here stays in `rest`, which `tx_checks` tests by its behaviour.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sparse_nnx._types import Flag, PyTree
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.trees import clip_by_global_norm, global_norm


def maker_of(tx: optax.GradientTransformation) -> str:
    """The name of the optax function that made a transform, or an empty one."""
    is_optax = getattr(tx.update, "__module__", "").startswith("optax.")
    return getattr(tx.update, "__qualname__", "").partition(".")[0] if is_optax else ""


def _closure(function: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals


def in_order(tx: optax.GradientTransformation) -> list[optax.GradientTransformation]:
    """The transforms that a chain runs, with nested chains opened."""
    maker = maker_of(tx)
    inside = (
        _closure(tx.update) if maker in ("chain", "named_chain", "with_extra_args_support") else {}
    )
    if "tx" in inside:
        return in_order(inside["tx"])
    if "transforms" in inside:
        return [x for _, each in inside["transforms"] for x in in_order(each)]
    if "update_fns" in inside and "init_fns" in (starts := _closure(tx.init)):
        pairs = zip(starts["init_fns"], inside["update_fns"], strict=True)
        return [x for pair in pairs for x in in_order(optax.GradientTransformationExtraArgs(*pair))]
    return [tx]


def _is_guard(x: object) -> bool:
    return isinstance(x, optax.ApplyIfFiniteState)


def count_in_guard(old: optax.OptState, new: optax.OptState, is_finite: Flag) -> optax.OptState:
    """Corrects the `new` counters of a guard that has no dense gradient to see a NaN in."""

    def counted(old: PyTree, new: PyTree) -> PyTree:
        if not _is_guard(old):
            return new
        return new._replace(
            notfinite_count=jnp.where(is_finite, 0, old.notfinite_count + 1),
            last_finite=is_finite,
            total_notfinite=old.total_notfinite + jnp.logical_not(is_finite),
        )

    return jax.tree.map(counted, old, new, is_leaf=_is_guard)


class Stages(NamedTuple):
    """A transform, split after the stages that the tables share.

    Attributes:
      max_norms: those of its leading `clip_by_global_norm`s.
      most_errors: the `max_consecutive_errors` of its leading `apply_if_finite`, if it has one.
      rest: the transforms after those, in order.
    """

    max_norms: tuple[ArrayLike, ...]
    most_errors: int | None
    rest: list[optax.GradientTransformation]

    def apply(
        self, dense: PyTree, tables: dict[str, SparseGrad], opt_state: optax.OptState
    ) -> tuple[PyTree, dict[str, SparseGrad], Flag]:
        """The clipped gradients, and whether the guard is about to accept them."""
        is_accepted: Flag = True
        if self.most_errors is not None:
            are_tables_finite = jnp.isfinite(global_norm(tables))
            dense = jax.tree.map(lambda x: jnp.where(are_tables_finite, x, jnp.nan), dense)
            is_finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(dense)]
            guard = next(filter(_is_guard, jax.tree.leaves(opt_state, _is_guard)))
            gives_up = guard.notfinite_count >= self.most_errors
            is_accepted = jnp.array([are_tables_finite, *is_finite]).all() | gives_up
        for max_norm in self.max_norms:
            dense, tables = clip_by_global_norm((dense, tables), max_norm)
        return dense, tables, is_accepted


def stages_of(tx: optax.GradientTransformation) -> Stages:
    rest, max_norms, most_errors = in_order(tx), [], None
    while rest and (maker := maker_of(rest[0])) in ("clip_by_global_norm", "apply_if_finite"):
        inside = _closure(rest[0].update)
        if maker == "clip_by_global_norm" and "max_norm" in inside:
            max_norms.append(inside["max_norm"])
            rest = rest[1:]
        elif most_errors is None and {"inner", "max_consecutive_errors"} <= set(inside):
            most_errors = inside["max_consecutive_errors"]
            rest = in_order(inside["inner"]) + rest[1:]
        else:
            break
    return Stages(tuple(max_norms), most_errors, rest)
