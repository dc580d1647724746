"""The `cpu` backend: C++ kernels behind `jax.ffi`."""

from sparse_nnx.kernels.cpu.backend import CpuBackend
from sparse_nnx.kernels.cpu.library import problem

__all__ = ["CpuBackend", "problem"]
