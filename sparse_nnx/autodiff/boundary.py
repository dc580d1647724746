"""Passes symbolic arrays out of a loop, a branch or a `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import jax
from jax.extend import core
from jax.interpreters import ad

from sparse_nnx._types import PADDING, PyTree
from sparse_nnx.autodiff.tracking import Tracked
from sparse_nnx.autodiff.values import BroadcastTable, Outer, Value
from sparse_nnx.inputs.terms import SparseTerm

Evaluate: TypeAlias = Callable[[Tracked, Sequence[Value]], list[Value]]


class Traced:
    """A function traced once, so that its results' structure is known before it is called.

    Attributes:
      types: its results, with an abstract value for each leaf.
    """

    def __init__(self, function: Callable[..., PyTree], *avals: PyTree) -> None:
        self._jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
        self._tree = cast(PyTree, jax.tree.structure(shapes))
        self.types = self._tree.unflatten(self._jaxpr.out_avals)

    def __call__(self, *args: PyTree) -> PyTree:
        return self._tree.unflatten(core.jaxpr_as_fun(self._jaxpr)(*jax.tree.leaves(args)))


def _array(x: Value) -> PyTree:
    return x.array if isinstance(x, BroadcastTable) else x


def hide(x: Value, operands: Sequence[Value]) -> Value:
    """Replaces an operand's table in a result by a reference, since returning it would copy it."""
    if isinstance(x, BroadcastTable):
        for i, operand in enumerate(operands):
            if x.array is _array(operand):
                return dataclasses.replace(x, array=Outer(i))
    return x


def reveal(x: Value, operands: Sequence[Value]) -> Value:
    """Puts the operand's table back in place of the reference that `hide` made."""
    if isinstance(x, BroadcastTable) and isinstance(x.array, Outer):
        return dataclasses.replace(x, array=_array(operands[x.array.operand]))
    return x


def nothing(types: PyTree) -> PyTree:
    """Terms of the given types that add nothing and touch no row."""

    def pad(term: PyTree) -> PyTree:
        if not isinstance(term, SparseTerm):
            return term
        return SparseTerm(term.batch.replace(ids=term.batch.ids + PADDING), term.values)

    zeros = jax.tree.map(ad.zeros_like_aval, types)
    return jax.tree.map(pad, zeros, is_leaf=lambda x: isinstance(x, SparseTerm))
