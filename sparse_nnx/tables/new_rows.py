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

_MOST_VALUES_DRAWN_WHOLE = 2**24


def _traced(initializer: Initializer, key: Key, rows: int, width: int) -> core.ClosedJaxpr:
    make = functools.partial(draw, initializer, shape=(rows, width))
    return jax.make_jaxpr(lambda key: jnp.asarray(make(key), COMPUTE_DTYPE))(key)


def _tells_rows_apart(jaxpr: core.Jaxpr, rows: int) -> bool:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in ("qr", "dynamic_update_slice") or name.startswith("scatter"):
            return True
        if name in ("iota", "concatenate"):
            aval: Any = eqn.outvars[0].aval
            if aval.shape[eqn.params["dimension"]] == rows:
                return True
        if any(_tells_rows_apart(x, rows) for x in core.jaxprs_in_params(eqn.params)):
            return True
    return False


def needs_whole_table(initializer: Initializer, table: Table) -> bool:
    """Whether a row's values depend on its number or on other rows, as with `orthogonal`."""
    rows = table.width + 1  # So that no axis of columns has this size.
    return not isinstance(initializer, RowInitializer) and _tells_rows_apart(
        _traced(initializer, jax.random.key(0), rows, table.width).jaxpr, rows
    )


def rows_of_whole_draw(initializer: Initializer, table: Table, ids: Array, key: Key) -> Rows:
    """Some rows of a new draw of the whole table, unless that is too large."""
    if table.rows * table.width > _MOST_VALUES_DRAWN_WHOLE:
        raise ValueError(
            f"The initializer of table {table.name!r} makes each row depend on its place among all "
            f"{table.rows:,}, so it can't draw a few new ones. Give the table one that draws rows "
            f"independently, such as jax.nn.initializers.normal, or pass initializer= to "
            f"reset_rows."
        )
    return jnp.asarray(draw(initializer, key, (table.rows, table.width)), COMPUTE_DTYPE)[ids]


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

    if needs_whole_table(initializer, table):
        return rows_of_whole_draw(initializer, table, ids, key)

    small = _traced(initializer, key, len(ids), table.width)
    if small.out_avals[0].shape != (len(ids), table.width):  # It returns pretrained weights.
        return draw_rows(ScaledNormal(), table, ids, key)
    if not any(np.ndim(x) for x in small.consts):  # Otherwise tracing would build the whole table.
        small = _with_numbers_of(small, _traced(initializer, key, table.rows, table.width))
    return core.jaxpr_as_fun(small)(key)[0]
