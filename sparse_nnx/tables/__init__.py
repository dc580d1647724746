"""The public pytrees: `EmbeddingTables`, `SparseGrad` and `OptimizerState`."""
