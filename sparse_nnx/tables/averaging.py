"""The arithmetic of `nnx.EMA` on tables: `decay * average + (1 - decay) * current`.

Only weights are averaged. The vocabularies are the current ones, and a row that has gone to another
key since the last average starts again from its current values.
"""

import weakref

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_nnx._types import COMPUTE_DTYPE, Stored
from sparse_nnx.ops.checks import refuse_whole_table
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.tables.loading import adopt_tables
from sparse_nnx.tables.tables import EmbeddingTables

# The weights before scaling, by the `id` of the first scaled array, for as long as that lives.
_unscaled: dict[int, tuple[Stored, ...]] = {}


def scaled(tables: EmbeddingTables, factor: ArrayLike) -> EmbeddingTables:
    """The tables with their weights multiplied."""
    for stack in (x for x in tables._layout.stacks if x.on_host):
        refuse_whole_table(stack, "an average", "Leave the tables out with the filter of nnx.EMA")
    result = tables._with(stored=tuple((x * factor).astype(x.dtype) for x in tables._stored))
    _unscaled[id(first := result._stored[0])] = tables._stored
    weakref.finalize(first, _unscaled.pop, id(first), None)
    return result


def added(old: EmbeddingTables, new: EmbeddingTables) -> EmbeddingTables:
    """The sum of the weights, with the layout of `old` and the keys of `new`."""
    current = _unscaled.get(id(new._stored[0]), new._stored)
    layout, new = old._layout, adopt_tables(old._layout, new)
    stored = [*map(jnp.add, old._stored, new._stored)]
    if old._keys is None or new._keys is None:
        return old._with(stored=tuple(stored))
    key_stack = new._keys.space.row_keys
    differs = (old._keys.arrays.row_keys != new._keys.arrays.row_keys).astype(COMPUTE_DTYPE)
    for key_table in key_stack.tables:
        (index, table), as_floats = layout.locate(key_table.name), key_stack.in_float32
        stack = layout.stacks[index]
        (has_moved,) = read_rows(as_floats, differs, table=key_table, storage=as_floats.storage)
        place = {"table": table, "storage": stack.storage}
        own, average = (read_rows(stack, x[index], **place)[0] for x in (current, stored))
        rows = jnp.where(has_moved.any(axis=-1, keepdims=True), own, average)
        (stored[index],) = write_rows(stack, stored[index], rows, add=False, **place)
    return old._with(stored=tuple(stored), keys=jax.tree.map(jnp.copy, new._keys))
