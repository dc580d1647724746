"""Flax modules and optimizers."""
