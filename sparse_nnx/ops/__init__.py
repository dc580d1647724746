"""The operations on a stack, as JAX primitives."""
