"""Optimizer specs, one row rule each, and the gradient processor."""
