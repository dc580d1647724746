"""Benchmarks and compiler reports. They are not part of the package."""
