"""The `cuda` backend: CUDA C++, compiled by NVRTC while lowering and launched by `jax.ffi`."""

from sparse_nnx.kernels.cuda import nvrtc, self_test
from sparse_nnx.kernels.cuda.backend import CudaBackend
from sparse_nnx.kernels.cuda.launcher import problem

__all__ = ["CudaBackend", "nvrtc", "problem", "self_test"]
