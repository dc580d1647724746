"""Reads and writes consecutive lines of a stored array, in place.

XLA for CPUs in jax 0.10 casts a whole bfloat16 array to float32 to take a slice of it in a loop, or
to replace one. There, the C++ moves the lines.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx import _compat, _meshes
from sparse_nnx._types import Count, Stored
from sparse_nnx.kernels import cpu
from sparse_nnx.storage.array import BFLOAT16, Storage


def _either(stored: Stored, in_cpp: Callable[[], Array], in_xla: Callable[[], Array]) -> Array:
    if stored.dtype != BFLOAT16 or not _compat.casts_bfloat16_on_cpu() or cpu.problem():
        return in_xla()
    return jax.lax.platform_dependent(
        cpu=lambda: _meshes.varying_like(in_cpp(), stored), default=in_xla
    )


def _as_rows(stored: Stored, first: Count | int, count: int) -> tuple[Storage, Array]:
    lines = jnp.int32(first) + jnp.arange(count, dtype=jnp.int32)
    return Storage(stored.shape[1], stored.shape[1], stored.dtype), lines


def take_lines(stored: Stored, first: Count | int, count: int) -> Stored:
    """`stored[first : first + count]`, which must be inside the array."""
    return _either(
        stored,
        lambda: cpu.CpuBackend().read_packed(stored, *_as_rows(stored, first, count)),
        lambda: jax.lax.dynamic_slice_in_dim(stored, first, count),
    )


def put_lines(stored: Stored, first: Count | int, new: Stored) -> Stored:
    """The array with those lines replaced."""
    return _either(
        stored,
        lambda: cpu.CpuBackend().write_packed(stored, *_as_rows(stored, first, len(new)), new),
        lambda: jax.lax.dynamic_update_slice_in_dim(stored, new, first, 0),
    )
