"""Counts the valid and the invalid ids of a stack's batches, in one call where a backend can."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sparse_nnx import _meshes
from sparse_nnx._types import Aval
from sparse_nnx.exchange import splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.ops.operation import Operation, array_type, placeholder_for
from sparse_nnx.storage.stack import Stack


def _types(stack: Stack, anchor: Aval, batches: Sequence[Batch]) -> list[Aval]:
    shape = (*stack.storage.batch_shape(anchor), 2)
    return [array_type(shape, _meshes.mesh_of(batches), (), (), jnp.int32)]


def _lower(context: Context, _: Array, batches: Sequence[Batch]) -> Array:
    shares = [splitting.even_batch(context, batch) for batch in batches if not batch.is_empty]
    check_size(sum(batch.ids.size for batch in batches))

    def on_device(shares: Sequence[Batch]) -> Array:
        return context.over(jax.lax.psum, context.kernels.count(shares), context.axes)

    count = context.per_device(on_device, (context.batch_spec,), PartitionSpec())
    return count(shares) if shares else jnp.zeros(2, jnp.int32)


_count = Operation("count", _types, _lower)


def count_ids(stack: Stack, batches: Sequence[Batch]) -> tuple[list[Array], list[Array]]:
    """Counts of the batches' valid ids, and of their invalid ones, for `saturating_sum`."""
    mesh = _meshes.mesh_of(batches) if stack.mesh is None else stack.mesh
    in_kernel: list[Batch] = []
    in_xla: list[Batch] = []
    for batch in batches:  # Devices can't split a ragged buffer and still check its offsets.
        suits = not _meshes.manual_axes() and (mesh.size <= 1 or batch.offsets is None)
        (in_kernel if suits else in_xla).append(batch)
    valid, invalid = [x.count_valid() for x in in_xla], [x.count_invalid() for x in in_xla]
    if not in_kernel:
        return valid, invalid
    (counts,) = _count(stack, placeholder_for(stack), jax.lax.stop_gradient(in_kernel))
    return [*valid, counts[0]], [*invalid, counts[1]]
