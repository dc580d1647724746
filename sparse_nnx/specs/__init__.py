"""Table and feature specs, initializers and stacking."""
