"""Runs an optax transform on the rows that a batch touches, by tracing it at full size."""
