"""`Embed` and `TrainState` for Flax Linen."""

from sparse_nnx.nn.linen import Embed, TrainState

__all__ = ["Embed", "TrainState"]
