"""Tells the leaves of a model that can be trained from those that only configure it."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np

from sparse_nnx._types import PyTree
from sparse_nnx.tables.data import Facade
from sparse_nnx.tables.grad import layout_of


def _is_equinox(x: object) -> bool:
    return "equinox" in sys.modules and isinstance(x, sys.modules["equinox"].Module)


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.number | jax.ShapeDtypeStruct)


def trainable(tree: PyTree, is_unit: type | types.UnionType) -> list[bool]:
    """For each leaf, whether it is a number. A node of type `is_unit` is one leaf, and counts.

    In an Equinox module only float arrays count, as for `eqx.filter_grad`: a Python float there is
    a setting, such as a dropout rate.
    """

    def is_leaf(x: object) -> bool:
        return isinstance(x, is_unit)

    def is_codes(x: object) -> bool:
        return isinstance(x, Facade) and not is_leaf(x) and layout_of(x).is_integer

    found = []
    for x in jax.tree.leaves(tree, is_leaf=lambda x: is_leaf(x) or _is_equinox(x) or is_codes(x)):
        if is_codes(x):
            found += [False] * len(jax.tree.leaves(x))
        elif _is_equinox(x):
            leaves = jax.tree.leaves(x, is_leaf=is_leaf)
            found += [
                is_leaf(y) or (is_array(y) and jnp.issubdtype(y.dtype, jnp.inexact)) for y in leaves
            ]
        else:
            found.append(is_leaf(x) or is_array(x) or isinstance(x, float | complex))
    return found
