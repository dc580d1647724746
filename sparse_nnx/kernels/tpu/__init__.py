"""The `tpu` and `interpret` backends: Pallas kernels for the TensorCore."""

from sparse_nnx.kernels.tpu.backend import TpuBackend

for_current_chip, on_host = TpuBackend.for_current_chip, TpuBackend.on_host

__all__ = ["TpuBackend", "for_current_chip", "on_host"]
