"""The hit rate of a full vocabulary, beside TorchRec's managed-collision tables."""
