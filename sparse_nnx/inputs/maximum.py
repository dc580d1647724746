"""The combiner `"max"`. It is not linear, so it pools rows that were looked up one by one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

from sparse_nnx import _meshes
from sparse_nnx.inputs.batch import Batch


def pool_maxima(batch: Batch, rows: Float32[Array, "*leading n d"]) -> Float32[Array, "*pooled d"]:
    """The greatest value of each bag and column, or zero. Of equal ones, the first wins."""

    def greatest(x: Array) -> Array:
        """For each id, the maximum of its bag."""
        if batch.offsets is None:
            return x.max(axis=-2, keepdims=True)
        by_bag = functools.partial(jax.ops.segment_max, num_segments=batch.count)
        spec = batch.pooled_spec(_meshes.mesh_of(batch))
        return batch.spread_bags(batch.for_each_buffer(by_bag, spec, x))

    if batch.is_empty:
        return jnp.zeros(batch.pooled_shape, rows.dtype)
    valid, values = batch.valid()[..., None], jax.lax.stop_gradient(rows)
    ranks = jnp.where(valid, jnp.where(values == values, values, np.inf), -np.inf)  # NaN wins.
    is_best = valid & (ranks == greatest(ranks))
    positions = jax.lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 2)
    earliness = jnp.where(is_best, rows.shape[-2] - positions, 0)
    is_first = is_best & (earliness == greatest(earliness))
    return batch.mark_invalid(batch.sum_bags(jnp.where(is_first, rows, 0.0)))
