"""The `tpu_vector` and `interpret` backends: Pallas kernels that work on whole registers."""

from sparse_nnx.kernels.tpu_vector.backend import TpuVectorBackend

for_current_chip, on_host = TpuVectorBackend.for_current_chip, TpuVectorBackend.on_host

__all__ = ["TpuVectorBackend", "for_current_chip", "on_host"]
