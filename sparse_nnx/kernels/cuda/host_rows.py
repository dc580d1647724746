"""Moves rows between the card and an array in pinned host memory.

The bus is far slower than the card's memory, so each distinct row crosses it once.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx._types import Packed, RowIndices, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.cuda import source
from sparse_nnx.kernels.cuda.features import Launch
from sparse_nnx.kernels.cuda.launcher import Field, InPlace
from sparse_nnx.kernels.entries import distinct_rows
from sparse_nnx.storage.array import Storage

_THREADS = 256  # As in src/copy.cu.


@dataclasses.dataclass(frozen=True)
class HostRows:
    """An array in host memory, and the backend that reaches it."""

    backend: Backend
    launch: Launch
    stored: Stored
    storage: Storage

    def _copy(self, rows: RowIndices, buffer: Array | jax.ShapeDtypeStruct) -> Array:
        writes, size = not isinstance(buffer, jax.ShapeDtypeStruct), self.storage.dtype.itemsize
        stride, width = self.storage.stride * size, buffer.shape[1] * size
        unit = math.gcd(stride, width, 16)
        fields: list[Field] = [InPlace(self.stored) if writes else self.stored, rows, buffer]
        fields += [len(rows), stride // unit, width // unit, writes]
        blocks = -(-len(rows) * (width // unit) // _THREADS)
        return self.launch(source.copy(unit), "copy_rows", blocks, _THREADS, fields)[0]

    def read(self, rows: RowIndices) -> Packed:
        """The rows, with a transfer for each. Padding gives zeros."""
        return self._copy(
            rows, jax.ShapeDtypeStruct((len(rows), self.storage.stride), self.storage.dtype)
        )

    def write(self, rows: RowIndices, new: Packed) -> Stored:
        """The array with the leading elements of some distinct rows overwritten."""
        return self._copy(rows, new)

    def read_distinct(self, rows: RowIndices) -> tuple[Packed, RowIndices]:
        """A buffer that holds each of the rows once, and the index of each row in it."""
        limit = self.storage.rows_of(self.stored)
        key = jnp.where(rows < 0, limit, rows).astype(jnp.uint32)
        (key,), order, _ = self.backend.sort_pairs([key], [limit.bit_length()], ())
        distinct, number = distinct_rows(jnp.where(key == limit, -1, key.astype(jnp.int32)))
        return self.read(distinct[: limit + 1]), self.backend.move(number, order)

    def stage(self, batches: Sequence[Batch]) -> tuple[Stored, list[Batch]]:
        """A small table on the card with the rows that some batches need, and batches for it."""
        rows = [jnp.where(x.valid(), x.ids + x.table.offset, -1).ravel() for x in batches]
        buffer, indices = self.read_distinct(jnp.concatenate(rows))
        parts = jnp.split(indices, np.cumsum([*map(len, rows)])[:-1])
        pairs = zip(batches, parts, strict=True)
        return buffer, [x.with_rows(own.reshape(x.ids.shape), len(buffer)) for x, own in pairs]
