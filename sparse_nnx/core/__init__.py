"""Inputs, tables, gradients, optimizer state and the exchange between devices."""

from sparse_nnx.core.plain import update_arrays
from sparse_nnx.optim.primitive import SparseUpdate

SparseUpdate.implementation = update_arrays
