"""Lets PyTorch's tensors and safetensors' slices be read a part at a time, like NumPy's arrays."""

from typing import Any

import numpy as np

from sparse_nnx._types import ArrayInput


def _is_torch(x: object) -> bool:
    return hasattr(x, "detach") and hasattr(x, "is_floating_point")


def _to_numpy(x: Any) -> np.ndarray:
    if not _is_torch(x):
        return np.asarray(x)
    x = x.detach().cpu()
    # NumPy has no bfloat16 that PyTorch knows. Float32 holds every narrower float exactly.
    return (x.float() if x.is_floating_point() else x).numpy()


class _Sliced:
    """A tensor of which only the rows that are asked for become a NumPy array."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.shape = tuple(tensor.shape if _is_torch(tensor) else tensor.get_shape())

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(self.shape[0])
        return _to_numpy(self._tensor[start:stop])[::step]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)  # A copy, since JAX may keep it while PyTorch trains on.


def as_sliceable(x: ArrayInput) -> ArrayInput:
    """A wrapper for a PyTorch tensor or a safetensors slice, and anything else as it is."""
    if hasattr(x, "local_shards") or hasattr(x, "to_local"):
        raise TypeError(
            f"A {type(x).__name__} is spread over processes. Gather it into one tensor, or write "
            "each of its local shards with set_rows."
        )
    return _Sliced(x) if _is_torch(x) or hasattr(x, "get_shape") else x
