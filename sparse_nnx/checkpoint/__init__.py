"""Checkpoints and deltas, by table name and logical row. docs/checkpoints.md has the format."""

from sparse_nnx.checkpoint.applying import apply_delta
from sparse_nnx.checkpoint.deltas import save_delta
from sparse_nnx.checkpoint.restoring import restore
from sparse_nnx.checkpoint.saving import save

__all__ = ["apply_delta", "restore", "save", "save_delta"]
