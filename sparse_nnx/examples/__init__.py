"""Runnable examples. They need the `examples` extra."""
