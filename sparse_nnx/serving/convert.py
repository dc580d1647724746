"""Stores a stack's weights in another type or with another stride. Each shard converts its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from sparse_nnx import _meshes
from sparse_nnx._arrays import over_members
from sparse_nnx._types import Count, Stored
from sparse_nnx.kernels.slices import filled, put_lines, take_lines
from sparse_nnx.ops import checks, row_order
from sparse_nnx.ops.norms import table_of_row
from sparse_nnx.storage.array import LANES
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.stack import Stack

_CHUNK_VALUES = 2**20
_State = tuple[Stored, Bool[Array, " tables"]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convert(old: Stack, new: Stack, stored: Stored) -> _State:
    """The new array and, for each shard and table, whether a row of it is not finite."""
    source, target, tables = old.storage, new.storage, old.tables
    rows = sum(table.shard_rows for table in tables)
    step = max(1, _CHUNK_VALUES // source.width // LANES) * LANES  # Whole lines of any storage.

    def on_shard(stored: Stored) -> _State:
        def move(first: Count | int, count: int, state: _State) -> _State:
            lines = take_lines(
                stored, source, first // source.rows_per_line, source.shape(count)[0]
            )
            values = source.decode(lines)[:count]
            owner = table_of_row(old, first + jnp.arange(count, dtype=jnp.int32))
            widths = jnp.array([table.width for table in tables])[owner]
            own = np.arange(source.width)[None] < widths[:, None]
            is_bad = (own & ~jnp.isfinite(values)).any(axis=1)
            for bounds in {table.bounds for table in tables if table.bounds}:
                has_them = jnp.array([table.bounds == bounds for table in tables])[owner, None]
                values = jnp.where(has_them, keep_in_bounds(values, bounds, target.dtype), values)
            lines = target.in_lines(target.pack(jnp.where(own, values, 0), widths))
            bad = state[1].at[owner].max(is_bad, indices_are_sorted=True)
            return put_lines(state[0], target, first // target.rows_per_line, lines), bad

        state = filled(target, new.shard_rows, 0), jnp.zeros(len(tables), bool)
        state = jax.tree.map(lambda x: _meshes.varying_like(x, stored), state)
        if rows >= step:
            state = jax.lax.fori_loop(0, rows // step, lambda i, x: move(i * step, step, x), state)
        return move(rows - rows % step, rows % step, state) if rows % step else state

    return row_order.on_shards(old, on_shard, old.spec)(stored)


def convert(old: Stack, new: Stack, stored: Stored) -> Stored:
    """The weights of `old` as `new`, which has the same tables, stores them."""
    function = over_members(
        functools.partial(_convert, old, new), len(old.storage.batch_shape(stored))
    )
    converted, bad = function(stored)
    if new.storage.bits and not isinstance(bad, jax.core.Tracer) and bad.any():
        checks.refuse_not_finite(old.tables[int(bad.argmax()) % len(old.tables)])
    return converted
