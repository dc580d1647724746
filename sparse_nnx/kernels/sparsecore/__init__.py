"""The experimental `sparsecore` backend: Pallas kernels for the vector subcores."""

from sparse_nnx.kernels.sparsecore.backend import SparseCoreBackend

for_current_chip = SparseCoreBackend.for_current_chip

__all__ = ["SparseCoreBackend", "for_current_chip"]
