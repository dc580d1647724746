"""Converts a table's rows between the orders in which they come.

- In *shard order* they are as `read_rows` gives them: each shard's ids, as `Placement` deals them.
- In *logical order* row `i` is id `i`, as users see a table.
- *Ranges* are logical order, padded so that each shard holds an equal range of ids. JAX's
  initializers fill them, since no device then holds a whole table.
"""

import functools
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Shaped

from sparse_nnx import _meshes
from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import AnyMesh, ArrayInput, Count, PyTree, Stored
from sparse_nnx.kernels.slices import filled
from sparse_nnx.ops import checks
from sparse_nnx.ops.pretrained import loads_in_parts, write_in_parts
from sparse_nnx.ops.rows import read_rows, write_rows
from sparse_nnx.storage.array import BFLOAT16, Storage
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.stack import Stack, Table

_CHUNK_BYTES = 16 * 2**20


def on_shards(
    stack: Stack, function: Callable[..., PyTree], in_specs: PyTree
) -> Callable[..., PyTree]:
    """`function`, run on each shard to give that shard of the result."""
    if stack.mesh is None or _meshes.manual_axes():
        return function
    mesh = jax.sharding.get_abstract_mesh()
    return jax.shard_map(
        function,
        mesh=stack.mesh if mesh.empty or mesh == stack.mesh.abstract_mesh else None,
        in_specs=in_specs,
        out_specs=stack.spec,
        check_vma=False,
    )


def shard_index(stack: Stack) -> Count:
    """Inside `on_shards`, which shard this is."""
    return jax.lax.axis_index(stack.axes) if stack.shards > 1 else jnp.int32(0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def constant_array(stack: Stack, storage: Storage, value: float) -> Stored:
    """One of the stack's arrays, filled with one value."""
    array = on_shards(stack, lambda: filled(storage, stack.shard_rows, value), ())()
    if _meshes.manual_axes() and stack.axes:
        return jax.lax.pcast(array, stack.axes, to="varying")
    return array


def ranges_length(stack: Stack, table: Table) -> int:
    """A table's row count after padding, so that each shard holds an equal range of ids."""
    if stack.shards == 1:
        return table.rows
    return stack.shards * round_up(table.shard_rows, stack.shards)


def _transpose(
    stack: Stack, x: Shaped[Array, "shards n ..."], roll: int
) -> Shaped[Array, "shards n ..."]:
    """An `all_to_all` after a roll of the first axis, in chunks to bound its buffers."""
    count = x.shape[1]
    step = min(count, max(1, _CHUNK_BYTES // (x.dtype.itemsize * x.size // count)))

    def move(i: Count, moved: Array) -> Array:
        # The last chunk is shifted back to fit, and overlaps the one before.
        chunk = jnp.roll(jax.lax.dynamic_slice_in_dim(x, i * step, step, 1), roll, 0)
        chunk = jax.lax.all_to_all(chunk, stack.axes, 0, 0)
        return jax.lax.dynamic_update_slice_in_dim(moved, chunk, i * step, 1)

    return jax.lax.fori_loop(0, -(-count // step), move, jnp.zeros_like(x))


def from_ranges(stack: Stack, table: Table, ranges: Array) -> Array:
    """Converts a table from one contiguous range of ids per shard to shard order."""
    if stack.shards == 1:
        return pad_to(ranges, (table.shard_rows,))

    def move(own: Array) -> Array:
        x = einops.rearrange(own, "(n shard) ... -> shard n ...", shard=stack.shards)
        return _transpose(stack, x, table.rotation).reshape(own.shape)[: table.shard_rows]

    return on_shards(stack, move, stack.spec)(ranges)


def in_logical_order(stack: Stack, table: Table, x: Array, axis: int) -> Array:
    """Reorders an axis from shard order, and cuts the padding off."""
    axis %= x.ndim
    split = x.reshape(*x.shape[:axis], stack.shards, table.shard_rows, *x.shape[axis + 1 :])
    ordered = jnp.roll(split, -table.rotation, axis).swapaxes(axis, axis + 1).reshape(x.shape)
    return jax.lax.slice_in_dim(ordered, 0, table.rows, axis=axis)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def read_logical(stack: Stack, table: Table, storage: Storage, stored: Stored) -> Array:
    """A table's rows in logical order, after any batch axes, and whole on every device."""
    (rows,) = read_rows(stack, stored, table=table, storage=storage)
    axis = len(storage.batch_shape(stored))
    if _meshes.manual_axes() and stack.axes:
        rows = jax.lax.all_gather(rows, stack.axes, axis=axis, tiled=True, to="invarying")
    elif stack.mesh is not None and stack.mesh.explicit_axes:
        rows = jax.sharding.reshard(rows, NamedSharding(stack.mesh, PartitionSpec()))
    elif stack.mesh is not None:
        rows = jax.lax.with_sharding_constraint(rows, NamedSharding(stack.mesh, PartitionSpec()))
    return in_logical_order(stack, table, rows, axis).astype(storage.value_dtype)


def make_rows(stack: Stack, table: Table, make: Callable[[Array], Array], source: Array) -> Array:
    """Computes a table's rows as `make(source)`, in logical order, and returns shard order.

    Outside `shard_map` the result of `make` is sharded by ranges of ids, so that, if XLA can
    partition `make`, no device holds the whole table.
    """
    if _meshes.manual_axes():
        rows = table.offset + jnp.arange(table.shard_rows)
        ids = stack.placement(table).ids_at(shard_index(stack), rows)
        return make(source).at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def make_ranges(source: Array) -> Array:
        padded = pad_to(make(source), (ranges_length(stack, table),))
        if stack.mesh is None or stack.mesh.explicit_axes:
            return padded
        return jax.lax.with_sharding_constraint(padded, stack.sharding)

    ranges = _meshes.automatic(make_ranges, tuple(stack.spec), source, mesh=stack.mesh)
    return from_ranges(stack, table, ranges)


def _rows_from_host(stack: Stack, table: Table, storage: Storage, weights: np.ndarray) -> Array:
    """Host weights in shard order. Each device is sent only its own rows."""

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        start = index[0].start or 0 if index else 0
        ids = stack.placement(table).ids_in(start // table.shard_rows)
        held = np.asarray(weights[ids.start :: ids.step], storage.value_dtype)
        return np.pad(held, ((0, table.shard_rows - len(held)), (0, 0))[: storage.rank])

    if stack.sharding is None:
        return jnp.asarray(shard(None))
    shape = storage.decoded_shape(stack.shards * table.shard_rows, table.width)
    return jax.make_array_from_callback(shape, stack.sharding, shard)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rows_from_device(stack: Stack, table: Table, storage: Storage, weights: Array) -> Array:
    return make_rows(stack, table, lambda x: x.astype(storage.value_dtype), weights)


def rows_from_array(stack: Stack, table: Table, storage: Storage, weights: ArrayInput) -> Array:
    """A user's values for all of a table's rows in one of the stack's arrays, in shard order."""
    checks.check_shape(storage, table, weights)
    weights = weights if isinstance(weights, Array) else np.asarray(weights)
    checks.check_values(storage, table, weights)
    on_one_device = not isinstance(weights, jax.core.Tracer) and (
        isinstance(weights, np.ndarray) or len(weights.sharding.device_set) == 1
    )
    if on_one_device and not (_meshes.manual_axes() or isinstance(stack.mesh, AbstractMesh)):
        return _rows_from_host(stack, table, storage, np.asarray(weights))
    return _rows_from_device(stack, table, storage, weights)


def write_logical(
    stack: Stack,
    table: Table,
    storage: Storage,
    stored: Stored,
    values: ArrayInput,
    consumes: bool = False,
) -> Stored:
    """The array with all of a table's rows replaced by a user's. See `Operation` for `consumes`."""
    checks.check_stored(stack, storage, stored)
    values = values if hasattr(values, "shape") else np.asarray(values)
    if loads_in_parts(stack, storage, stored, values):
        return write_in_parts(stack, table, storage, stored, values, consumes and storage.on_host)
    may_leave_bounds = table.bounds is not None and storage.dtype == BFLOAT16
    rows = rows_from_array(
        stack, table, stack.in_float32.storage if may_leave_bounds else storage, values
    )
    rows = keep_in_bounds(rows, table.bounds, storage.dtype)
    return write_rows(stack, stored, rows, table=table, storage=storage, add=False)[0]


def replicated_zeros(
    mesh: AnyMesh | None, shape: tuple[int, ...] = (), dtype: DTypeLike = np.int32
) -> Array:
    """Zeros on every device of a mesh."""
    if mesh is None or _meshes.manual_axes():
        return jnp.zeros(shape, dtype)
    # On Explicit axes a step's results list every axis, and any other spec would compile it again.
    spec = [None] * len(shape) if mesh.explicit_axes else []
    everywhere = jax.NamedSharding(mesh, PartitionSpec(*spec))
    return jax.jit(jnp.copy, out_shardings=everywhere)(np.zeros(shape, dtype))
