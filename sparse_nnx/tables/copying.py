"""Lets `nnx.EMA` copy tables.

It copies a variable as `type(x)(jnp.copy(x.get_value()))`, and `jnp.copy` can only return one
array. So tables give it an empty stand-in, on which all arithmetic raises, and the variable's
constructor trades that for a copy of the tables that gave it.
"""

import contextvars
import weakref

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import PyTree
from sparse_nnx.tables.sealed import Seal

_SEAL = Seal("sparse_nnx_tables", "EmbeddingTables: read one with get_table()")
_last: contextvars.ContextVar[tuple[jax.tree_util.PyTreeDef, list[weakref.ref[Array]]]] = (
    contextvars.ContextVar("sparse_nnx_copying")
)


def placeholder_array(tables: PyTree) -> Array:
    """A placeholder array for `nnx.EMA` to copy. The tables are remembered until the next call."""
    leaves, structure = jax.tree.flatten(tables)
    _last.set((structure, [weakref.ref(x) for x in leaves]))
    return _SEAL.close(jnp.zeros(0, jnp.uint32))


def redeemed(value: PyTree) -> PyTree:
    """Turns a placeholder back into a copy of its tables. Any other value is returned as it is."""
    if not _SEAL.holds(value):
        return value
    structure, leaves = _last.get()
    return jax.tree.map(jnp.copy, structure.unflatten(leaf() for leaf in leaves))
