"""Writes a user's array into a table a part at a time, so that it may be larger than memory."""

import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from sparse_nnx._types import ArrayInput, Stored
from sparse_nnx.ops import checks
from sparse_nnx.ops.parts import Builder, Part, rows_a_part
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.stack import Stack, Table


def loads_in_parts(stack: Stack, storage: Storage, stored: Stored, weights: ArrayInput) -> bool:
    """Whether `write_in_parts` can serve, and is worth it. A traced program holds all rows."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (stored, weights))
    if is_traced or storage.per_row or isinstance(stack.mesh, jax.sharding.AbstractMesh):
        return False
    if isinstance(weights, jax.Array) and len(weights.devices()) > 1:
        return False
    return storage.on_host or math.prod(weights.shape) > rows_a_part(1)


def write_in_parts(
    stack: Stack,
    table: Table,
    storage: Storage,
    stored: Stored,
    weights: ArrayInput,
    consumes: bool,
) -> Stored:
    """The array with all of a table's rows replaced.

    Args:
      consumes: whether `stored` may be overwritten. Otherwise it is copied.
    """
    checks.check_shape(storage, table, weights)
    size = rows_a_part(table.width)

    def parts() -> Iterator[Part]:
        for start in range(0, table.rows, size):
            ids = range(start, min(start + size, table.rows))
            checks.check_values(storage, table, rows := np.asarray(weights[ids.start : ids.stop]))
            yield Part(0, ids, rows.astype(FLOAT32, copy=False))

    # A bad value must be found before the old ones are gone. Only for integers can it come late.
    for _ in itertools.islice(parts(), None if consumes and storage.bits else 1):
        pass
    with jax.set_mesh(None):  # Each device works by itself.
        builder = Builder(stack, storage, (), stored, consumes)
        builder.write(table, Storage.of_width(table.width, tight=True), parts())
        return builder.finish()
