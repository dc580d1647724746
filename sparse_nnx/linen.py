"""`Embed` and `TrainState` for Flax Linen."""

from sparse_nnx.nn.linen import Embed
from sparse_nnx.nn.train_state import TrainState

__all__ = ["Embed", "TrainState"]
