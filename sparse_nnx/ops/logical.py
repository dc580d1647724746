"""Converts between rows in shard order, as `read_rows` gives them, and in logical order.

In between stand *blocks*: the logical rows, padded to `block_rows`, in one contiguous block on
each shard. Checkpoints and JAX's initializers use them, since no device then holds a whole table.
"""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sparse_nnx.exchange.plan import logical_rows
from sparse_nnx.kernels.entries import pad_to
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.specs.stacking import round_up
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack, Table

_CHUNK_BYTES = 16 * 2**20


def on_shards(stack: Stack, function: Callable[..., Any], in_specs: Any) -> Callable[..., Any]:
    """`function`, run on each shard to give that shard of the results."""
    if stack.mesh is None or meshes.manual_axes():
        return function
    mesh = jax.sharding.get_abstract_mesh()
    return jax.shard_map(
        function,
        mesh=stack.mesh if mesh.empty or mesh == stack.mesh.abstract_mesh else None,
        in_specs=in_specs,
        out_specs=stack.spec,
        check_vma=False,
    )


def shard_index(stack: Stack) -> jax.Array:
    """Inside `on_shards`, which shard this is."""
    return jax.lax.axis_index(stack.axes) if stack.shards > 1 else jnp.int32(0)


def block_rows(stack: Stack, table: Table) -> int:
    """The padded length of a table in blocks."""
    return (
        table.rows if stack.shards == 1 else stack.shards * round_up(table.shard_rows, stack.shards)
    )


def _transpose(stack: Stack, x: jax.Array, before: Any, after: Any) -> jax.Array:
    """An `all_to_all` of `x`, `[shards, n, ...]`, in chunks to bound its buffers."""
    count = x.shape[1]
    step = min(count, max(1, _CHUNK_BYTES // (4 * x.size // count)))

    def move(i: jax.Array, moved: jax.Array) -> jax.Array:
        # The last chunk is shifted back to fit, and overlaps the one before.
        chunk = before(jax.lax.dynamic_slice_in_dim(x, i * step, step, 1))
        chunk = after(jax.lax.all_to_all(chunk, stack.axes, 0, 0))
        return jax.lax.dynamic_update_slice_in_dim(moved, chunk, i * step, 1)

    return jax.lax.fori_loop(0, -(-count // step), move, jnp.zeros_like(x))


def from_blocks(stack: Stack, table: Table, blocks: jax.Array) -> jax.Array:
    """Blocks in shard order."""
    if stack.shards == 1:
        return pad_to(blocks, (table.shard_rows,))

    def move(block: jax.Array) -> jax.Array:
        x = einops.rearrange(block, "(n shard) ... -> shard n ...", shard=stack.shards)
        x = _transpose(stack, x, lambda x: jnp.roll(x, table.rotation, 0), lambda x: x)
        return x.reshape(block.shape)[: table.shard_rows]

    return on_shards(stack, move, stack.spec)(blocks)


def to_blocks(stack: Stack, table: Table, rows: jax.Array) -> jax.Array:
    """Rows in shard order as blocks, padded with zeros."""
    if stack.shards == 1:
        return rows[: table.rows]

    def move(rows: jax.Array) -> jax.Array:
        real = logical_rows(stack, table, shard_index(stack), jnp.arange(len(rows))) >= 0
        rows = jnp.where(real.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
        x = pad_to(rows, (round_up(len(rows), stack.shards),))
        x = x.reshape(stack.shards, -1, *rows.shape[1:])
        x = _transpose(stack, x, lambda x: x, lambda x: jnp.roll(x, -table.rotation, 0))
        return einops.rearrange(x, "shard n ... -> (n shard) ...")

    return on_shards(stack, move, stack.spec)(rows)


def read_array(stack: Stack, table: Table, array: jax.Array) -> jax.Array:
    """A table's rows, in shard order, from lines or from a per-row slot."""
    if array.ndim > 1:
        return read_rows(stack, array, table=table)[0]
    return on_shards(stack, lambda x: x[table.offset :][: table.shard_rows], stack.spec)(array)


def write_array(stack: Stack, table: Table, array: jax.Array, rows: jax.Array) -> jax.Array:
    """The inverse of `read_array`."""
    if array.ndim > 1:
        return write_rows(stack, array, rows, table=table, add=False)[0]

    def write(array: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, table.offset, 0)

    return on_shards(stack, write, stack.spec)(array, rows)


def in_logical_order(stack: Stack, table: Table, x: jax.Array, axis: int = 0) -> jax.Array:
    """Reorders an axis from shard order, and cuts the padding off."""
    axis %= x.ndim
    split = x.reshape(*x.shape[:axis], stack.shards, table.shard_rows, *x.shape[axis + 1 :])
    ordered = jnp.roll(split, -table.rotation, axis).swapaxes(axis, axis + 1).reshape(x.shape)
    return jax.lax.slice_in_dim(ordered, 0, table.rows, axis=axis)


@functools.partial(jax.jit, static_argnums=(0, 1))
def get_logical(stack: Stack, table: Table, array: jax.Array) -> jax.Array:
    """A table's logical rows from lines or from a per-row slot, whole on every device."""
    rows = read_array(stack, table, array)
    if meshes.manual_axes() and stack.axes:
        rows = jax.lax.all_gather(rows, stack.axes, tiled=True, to="invarying")
    elif stack.mesh is not None:
        whole = NamedSharding(stack.mesh, PartitionSpec())
        place = (
            jax.sharding.reshard if stack.mesh.explicit_axes else jax.lax.with_sharding_constraint
        )
        rows = place(rows, whole)
    return in_logical_order(stack, table, rows, axis=max(array.ndim - 2, 0))


def make_rows(stack: Stack, table: Table, make: Callable[..., Any], *args: Any) -> jax.Array:
    """The logical rows `make(*args)` in shard order, made in blocks if `make` allows it."""
    if meshes.manual_axes():
        ids = logical_rows(stack, table, shard_index(stack), jnp.arange(table.shard_rows))
        return make(*args).at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def blocks(*args: Any) -> jax.Array:
        padded = pad_to(make(*args), (block_rows(stack, table),))
        if stack.mesh is None or stack.mesh.explicit_axes:
            return padded
        return jax.lax.with_sharding_constraint(padded, stack.sharding)

    return from_blocks(stack, table, meshes.automatic(blocks, stack.spec, *args, mesh=stack.mesh))


def rows_from_host(stack: Stack, table: Table, weights: np.ndarray) -> jax.Array:
    """Host weights in shard order. Each device is sent only its own rows."""

    def shard(index: Any) -> np.ndarray:
        first = ((index[0].start or 0) // table.shard_rows - table.rotation) % stack.shards
        held = np.asarray(weights[first :: stack.shards], np.float32)
        return np.pad(held, ((0, table.shard_rows - len(held)), (0, 0)))

    shape = (stack.shards * table.shard_rows, table.width)
    if stack.sharding is None:
        return jnp.asarray(shard((slice(None),)))
    return jax.make_array_from_callback(shape, stack.sharding, shard)


def rows_from_array(stack: Stack, table: Table, weights: Any) -> jax.Array:
    """A user's weights, `[table.rows, table.width]`, in shard order."""
    weights = weights if isinstance(weights, jax.Array) else np.asarray(weights)
    if weights.shape != (table.rows, table.width):
        raise ValueError(
            f"Table {table.name!r} has shape {(table.rows, table.width)}, but the weights given "
            f"have {weights.shape}."
        )
    if not (jnp.issubdtype(weights.dtype, jnp.floating) or weights.dtype.kind in "iu"):
        raise TypeError(f"Table {table.name!r}: weights must be real numbers, not {weights.dtype}.")
    on_one_device = not isinstance(weights, jax.core.Tracer) and (
        isinstance(weights, np.ndarray) or len(weights.sharding.device_set) == 1
    )
    if on_one_device and not meshes.manual_axes():
        return rows_from_host(stack, table, np.asarray(weights))
    return _rows_from_device(stack, table, weights)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rows_from_device(stack: Stack, table: Table, weights: jax.Array) -> jax.Array:
    return make_rows(stack, table, lambda x: x.astype(jnp.float32), weights)
