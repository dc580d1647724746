"""Draws some rows of a table as its initializer would have, without drawing the whole table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Int32

from sparse_nnx._types import COMPUTE_DTYPE, Key, Rows
from sparse_nnx.specs.initializers import RowInitializer, ScaledNormal
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.storage.stack import Table
from sparse_nnx.tables.initialize import draw


def _with_numbers_of(small: core.ClosedJaxpr, whole: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Copies the literals of the whole table's jaxpr, such as its scale, into that for few rows."""
    pairs = list(zip(small.eqns, whole.eqns, strict=False))
    if len(small.eqns) != len(whole.eqns) or any(a.primitive is not b.primitive for a, b in pairs):
        return small

    def pick(own: core.Var | core.Literal, other: core.Var | core.Literal) -> Any:
        are_numbers = isinstance(own, core.Literal) and isinstance(other, core.Literal)
        return other if are_numbers and own.aval == other.aval else own

    eqns = [a.replace(invars=[*map(pick, a.invars, b.invars)]) for a, b in pairs]
    return core.ClosedJaxpr(small.jaxpr.replace(eqns=eqns), small.consts)


def draw_rows(initializer: Initializer, table: Table, ids: Int32[Array, " n"], key: Key) -> Rows:
    """New values for some rows, from the distribution that the table's initializer gave them.

    Fan-based initializers take their scale from the shape that they are called with. So this traces
    one for the whole table too, and runs the small draw with the scale that it found there.
    """
    if isinstance(initializer, RowInitializer):
        return jax.vmap(lambda index: initializer.row(key, index, table.width))(ids)

    def traced(rows: int) -> core.ClosedJaxpr:
        make = functools.partial(draw, initializer, shape=(rows, table.width))
        return jax.make_jaxpr(lambda key: jnp.asarray(make(key), COMPUTE_DTYPE))(key)

    small = traced(len(ids))
    if small.out_avals[0].shape != (len(ids), table.width):  # It returns pretrained weights.
        return draw_rows(ScaledNormal(), table, ids, key)
    if not any(np.ndim(x) for x in small.consts):  # Otherwise tracing would build the whole table.
        small = _with_numbers_of(small, traced(table.rows))
    return core.jaxpr_as_fun(small)(key)[0]
