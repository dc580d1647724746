"""Inputs, tables, gradients, optimizer state and the exchange between devices."""

from sparse_nnx.optim.primitive import SparseUpdate
from sparse_nnx.tables.plain import update_arrays

SparseUpdate.implementation = update_arrays
