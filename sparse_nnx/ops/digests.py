"""Hashes every row of a stack, a chunk at a time. `storage.hashes` says what a digest is."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32, UInt32

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, Count, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.ops.operation import Operation, array_type
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.hashes import digest_terms, from_stored, to_stored
from sparse_nnx.storage.stack import Stack

Carry = TypeVar("Carry")
_MOST_CHUNK_VALUES = 2**22


class _Chunk(NamedTuple):
    """Some consecutive rows of one table in this shard.

    Attributes:
      table: the table's index in its stack.
      ids, rows: -1 where the chunk runs past the table's end.
    """

    table: Count
    ids: Int32[Array, " n"]
    rows: Int32[Array, " n"]
    hashes: UInt32[Array, " n"]


def _fold_chunks(
    context: Context,
    stored: Stored,
    storage: Storage,
    tables: Collection[str],
    add: Callable[[Carry, _Chunk], Carry],
    start: Carry,
) -> Carry:
    """Folds over the chunks of some tables. They are data here, so one loop serves any number."""
    stack = context.stack
    usual_rows = 1 << (stack.shard_rows // len(stack.tables)).bit_length()
    size = max(1, min(usual_rows, _MOST_CHUNK_VALUES // max(storage.stride, 16)))
    chunks = [
        (index, first, table.width)
        for index, table in enumerate(stack.tables)
        if table.name in tables
        for first in range(table.offset, table.offset + table.shard_rows, size)
    ]

    def one_chunk(carry: Carry, chunk: Int32[Array, "3"]) -> tuple[Carry, None]:
        index, first, width = chunk
        rows = first + jnp.arange(size, dtype=jnp.int32)
        ids = stack.placements(index).ids_at(context.index(stack.axes), rows)
        rows = jnp.where(ids < 0, -1, rows)
        if storage.per_row:
            hashes = from_stored(context.kernels.read_packed(stored, storage, rows))
        else:
            hashes = context.kernels.hash_rows(stored, storage, rows, width)
        return add(carry, _Chunk(index, ids, rows, hashes)), None

    return jax.lax.scan(one_chunk, start, jnp.array(chunks, np.int32))[0]


def _lower_digests(
    context: Context,
    stored: Stored,
    row_keys: Stored | None,
    limits: Int32[Array, " tables"],
    storage: Storage,
    key_stack: Stack | None,
    tables: Collection[str],
) -> UInt32[Array, "tables 2"]:
    stack = context.stack

    def on_device(stored: Stored, row_keys: Stored | None, limits: Array) -> Array:
        def add(totals: Array, chunk: _Chunk) -> Array:
            keys = None
            if key_stack is not None and row_keys is not None:
                rows = stack.rows_in(key_stack, chunk.table, chunk.rows)
                keys = context.kernels.read_packed(row_keys, key_stack.storage, rows)
                keys = jnp.where(rows[:, None] < 0, 0, keys)
            is_counted = (chunk.ids >= 0) & (chunk.ids < limits[chunk.table])
            terms = digest_terms(chunk.ids, keys, chunk.hashes)
            sums = [x.sum(where=is_counted, dtype=np.uint32) for x in terms]
            return totals.at[chunk.table].add(jnp.stack(sums))

        zeros = jnp.zeros((len(stack.tables), 2), np.uint32)
        totals = _fold_chunks(context, stored, storage, tables, add, zeros)
        return context.over(jax.lax.psum, totals, stack.axes)

    in_specs = stack.spec, stack.spec, PartitionSpec()
    return context.per_device(on_device, in_specs, PartitionSpec())(stored, row_keys, limits)


def _digests_type(
    stack: Stack, stored: Aval, *_: object, storage: Storage, **__: object
) -> list[Aval]:
    shape = (*storage.batch_shape(stored), len(stack.tables), 2)
    varying = _meshes.varying(stored) - set(stack.axes)
    return [array_type(shape, stored.sharding.mesh, (), varying, np.uint32)]


digests = Operation("digests", _digests_type, _lower_digests)
"""`digests(stack, stored, row_keys, limits, storage=..., key_stack=..., tables=...)`: a list of
one, the digest of the first `limits[i]` rows of each table, or zeros for a table that is not named.
`stored` is the weights, or a word for each row that stands for its hash. The keys and their stack
are `None` if no table is keyed."""


def _lower_hashes(context: Context, stored: Stored, like: Stored, storage: Storage) -> Stored:
    stack, target = context.stack, Storage(1, 1, like.dtype, per_row=True)

    def put(hashes: Stored, chunk: _Chunk) -> Stored:
        words = to_stored(chunk.hashes, target.dtype)
        return context.kernels.write_packed(hashes, target, chunk.rows, words)

    def on_device(stored: Stored, like: Stored) -> Stored:
        names = {table.name for table in stack.tables}
        return _fold_chunks(context, stored, storage, names, put, like)

    return context.per_device(on_device, stack.spec, stack.spec)(stored, like)


row_hashes = Operation("row_hashes", lambda _, stored, like, storage: [like], _lower_hashes)
"""`row_hashes(stack, stored, like, storage=...)`: a list of one, the per-row array of words `like`
with the hash of each row. `stored` is as for `digests`."""
