"""Checkpoints by table name and logical row. docs/checkpoints.md describes the format."""

from sparse_nnx.checkpoint.restoring import restore
from sparse_nnx.checkpoint.saving import save

__all__ = ["restore", "save"]
