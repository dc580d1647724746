"""Table and feature specs, initializers, stacking and the storage layout."""
