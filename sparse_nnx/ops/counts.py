"""Counts the valid and the invalid ids of a stack's batches, in one call where a backend can."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx import _meshes
from sparse_nnx._types import Aval
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.storage.stack import Stack


def _types(stack: Stack, anchor: Aval, batches: Sequence[Batch]) -> list[Aval]:
    shape = (*stack.storage.batch_shape(anchor), 2)
    return [array_type(shape, _meshes.mesh_of(batches), (), (), jnp.int32)]


def _lower(context: Context, _: Array, batches: Sequence[Batch]) -> Array:
    flat = [batch.flat() for batch in batches if not batch.is_empty]
    check_size(sum(batch.ids.size for batch in flat))
    return context.kernels.count(flat) if flat else jnp.zeros(2, jnp.int32)


_count = Operation("count", _types, _lower)


def count_ids(stack: Stack, batches: Sequence[Batch]) -> tuple[list[Array], list[Array]]:
    """Counts of the batches' valid ids, and of their invalid ones, for `saturating_sum`."""
    if not batches or stack.mesh is not None or not _meshes.is_one_device(batches):
        return [x.count_valid() for x in batches], [x.count_invalid() for x in batches]
    # An operation finds its batch axes on a stored array. This one has none, so it gets a dummy.
    anchor = np.zeros((1,) * stack.storage.rank, np.float32)
    (counts,) = _count(stack, anchor, jax.lax.stop_gradient(batches))
    return [counts[0]], [counts[1]]
