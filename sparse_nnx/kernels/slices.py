"""Makes a stored array, and reads and writes consecutive lines of it in place, in either memory.

XLA for CPUs in jax 0.10 casts a whole bfloat16 array to float32 to take a slice of it in a loop, or
to replace one. There, the C++ moves the lines.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx import _compat, _meshes
from sparse_nnx._types import Count, RowIndices, Stored
from sparse_nnx.kernels import cpu, host_memory
from sparse_nnx.storage.array import BFLOAT16, Storage


def _either(stored: Stored, in_cpp: Callable[[], Array], in_xla: Callable[[], Array]) -> Array:
    if stored.dtype != BFLOAT16 or not _compat.casts_bfloat16_on_cpu() or cpu.problem():
        return in_xla()
    return jax.lax.platform_dependent(
        cpu=lambda: _meshes.varying_like(in_cpp(), stored), default=in_xla
    )


def _lines(first: Count | int, count: int) -> RowIndices:
    return jnp.int32(first) + jnp.arange(count, dtype=jnp.int32)


def take_lines(stored: Stored, storage: Storage, first: Count | int, count: int) -> Stored:
    """`stored[first : first + count]`, which must be inside the array."""
    if storage.on_host:
        return host_memory.read_lines(stored, storage, first, count)
    return _either(
        stored,
        lambda: cpu.CpuBackend().read_packed(stored, storage.by_line, _lines(first, count)),
        lambda: jax.lax.dynamic_slice_in_dim(stored, first, count),
    )


def put_lines(stored: Stored, storage: Storage, first: Count | int, new: Stored) -> Stored:
    """The array with those lines replaced."""
    if storage.on_host:
        return host_memory.write_rows(stored, storage.by_line, _lines(first, len(new)), new)
    return _either(
        stored,
        lambda: cpu.CpuBackend().write_packed(
            stored, storage.by_line, _lines(first, len(new)), new
        ),
        lambda: jax.lax.dynamic_update_slice_in_dim(stored, new, first, 0),
    )


def filled(storage: Storage, rows: int, value: float) -> Stored:
    """Under `jit`, a new array for that many rows of one device, with one value throughout."""
    if storage.on_host:
        return host_memory.full(storage, rows, value)
    return jnp.full(storage.shape(rows), value, storage.dtype)
