"""Checkpoints by table name and logical row. docs/checkpoints.md describes the format."""

from sparse_nnx.checkpoint.reading import restore
from sparse_nnx.checkpoint.writing import save

__all__ = ["restore", "save"]
