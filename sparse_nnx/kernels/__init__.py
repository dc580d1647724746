"""Pooled gather, scatter-add and the fused update on one device's shard. No collectives."""
