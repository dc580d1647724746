"""Lowers, costs and compiles programs for TPUs that are not there."""
