"""Reads and writes rows by id, bit for bit. Everything here runs on one device.

Every device gets all the ids, and serves those of its own shard. That suits the few ids of a
maintenance call, and needs no plan.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx._arrays import align
from sparse_nnx._types import Packed, RowIndices, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Table

Tree = TypeVar("Tree")


def from_everyone(context: Context, tree: Tree) -> Tree:
    """All-gathers `tree` inside a user's `shard_map`. Outside one, returns it unchanged."""
    axes = () if context.splits_batch else context.axes
    return context.over(jax.lax.all_gather, tree, axes, tiled=True)


def own_part(context: Context, tree: Tree, count: int) -> Tree:
    """Slices this device's `count` results out of those for the operands of `from_everyone`."""
    if context.splits_batch or context.devices == 1:
        return tree
    first = context.index(context.axes) * count
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, count), tree)


def own_rows(context: Context, table: Table, ids: Int32[Array, "*n"]) -> RowIndices:
    """Each id's row in this shard, or -1 if it is elsewhere, or no row at all."""
    return context.stack.placement(table).rows_in(context.index(context.stack.axes), ids)


def read(context: Context, table: Table, storage: Storage, stored: Stored, ids: Array) -> Packed:
    """The rows of ids that all devices have. Padding gives zeros."""
    return read_own(context, storage, stored, own_rows(context, table, ids))


def read_own(context: Context, storage: Storage, stored: Stored, rows: RowIndices) -> Packed:
    """`read`, given each id's row in this shard, or -1."""
    bits = context.kernels.read_packed(stored, storage, rows).view(f"uint{8 * stored.itemsize}")
    bits = jnp.where(align(rows >= 0, bits), bits, 0)
    return context.over(jax.lax.psum, bits, context.stack.axes).view(stored.dtype)


def write(
    context: Context, table: Table, storage: Storage, stored: Stored, ids: Array, new: Packed
) -> Stored:
    """Overwrites the rows of ids that all devices have. Of repeated ids the last wins."""
    return context.kernels.assign(stored, storage, own_rows(context, table, ids), new)
