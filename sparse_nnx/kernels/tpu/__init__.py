"""The `tpu` and `interpret` backends: Pallas kernels for the TensorCore."""

from sparse_nnx.kernels.tpu.backend import TpuBackend

__all__ = ["TpuBackend"]
