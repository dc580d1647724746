"""The `tpu` backend: the pinned Pallas kernels, which add one row at a time."""

from sparse_nnx.kernels.tpu.backend import TpuBackend

for_current_chip = TpuBackend.for_current_chip

__all__ = ["TpuBackend", "for_current_chip"]
