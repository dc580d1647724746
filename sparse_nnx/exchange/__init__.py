"""Moves ids, rows and gradients between devices."""
