"""The experimental `sparsecore` backend: Pallas kernels for the vector subcores."""

from sparse_nnx.kernels.sparsecore.backend import SparseCoreBackend

__all__ = ["SparseCoreBackend"]
