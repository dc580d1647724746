"""The update on plain arrays that `OptimizerSpec.get_optimizer_primitive` returns."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from sparse_nnx.kernels.entries import pack, pad_to
from sparse_nnx.kernels.registry import check_backend
from sparse_nnx.ops import logical
from sparse_nnx.ops.update import update
from sparse_nnx.optim.base import OptimizerSpec, slot_spec, slots_of
from sparse_nnx.optim.primitive import Updated
from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.table import TableSpec
from sparse_nnx.storage.stack import Layout
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.tables import EmbeddingTables


def update_arrays(
    optimizer: OptimizerSpec,
    ids: Any,
    weights: Any,
    slots: Sequence[Any],
    grads: Any,
    hyperparameters: Sequence[Any],
    backend: str,
) -> Updated:
    """See `SparseUpdate.__call__`."""
    check_backend(backend)
    rows, width = jnp.shape(weights)
    forms = [slot_spec(initializer) for initializer in slots_of(optimizer).values()]
    shapes = [(rows,) if form.per_row else (rows, width) for form in forms]
    if (given := [jnp.shape(slot) for slot in slots]) != shapes:
        raise ValueError(f"{optimizer.short_name()} needs slots of shapes {shapes}, got {given}.")
    spec = TableSpec(name="table", vocabulary_size=rows, embedding_dim=width, optimizer=optimizer)
    layout = Layout([FeatureSpec(name="table", table_spec=spec)], None, None, backend)
    (stack,) = layout.stacks
    dtypes = [jnp.float32, *(form.dtype for form in forms)]
    padded = [
        pad_to(jnp.asarray(x, dtype), (stack.shard_rows,))
        for x, dtype in zip([weights, *slots], dtypes, strict=True)
    ]
    arrays = [x if x.ndim == 1 else pack(x, stack.packing) for x in padded]
    sparse = SparseGrad.from_rows(EmbeddingTables(layout, (arrays[0],)), {"table": (ids, grads)})
    scalars = (tuple(map(jnp.asarray, hyperparameters)), jnp.bool(True), jnp.uint32(0))
    arrays = update(stack, arrays, *sparse._terms(), scalars, config=None)
    new, *new_slots = (logical.get_logical(stack, stack.tables[0], x) for x in arrays)
    return new, tuple(new_slots)
