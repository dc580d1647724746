"""Recognizes three library functions that would mishandle tables.

None offers a hook. All that they call of ours is `__jax_array__` or a method of the pytree
protocol, so those look at who is calling them.
"""

import sys
import types
from collections.abc import Callable

import optax

_APPLY_UPDATES = optax.apply_updates.__code__
_FRAMES = 7  # Enough to pass the layers of `jax.tree.map` or `jnp.copy`.


def _is_called_by(matches: Callable[[types.FrameType], bool]) -> bool:
    frame = sys._getframe(2)
    for _ in range(_FRAMES):
        if (caller := frame.f_back) is None:
            return False
        if matches(frame := caller):
            return True
    return False


def is_inside_ema() -> bool:
    """Whether `nnx.EMA` is making its first copy of a variable."""
    return _is_called_by(lambda frame: frame.f_globals.get("__name__") == "flax.nnx.training.ema")


def is_inside_grad_check() -> bool:
    """Whether `jax.grad` is listing its argument's leaves, to check that all are floats."""
    lister = sys._getframe(2)
    caller = lister.f_back
    return (
        lister.f_code.co_name == "tree_leaves"
        and caller is not None
        and caller.f_code.co_name == "value_and_grad_f"
    )


def refuse_inside_apply_updates() -> None:
    """Raises under `nnx.Optimizer` and Flax's `TrainState`, which would ignore a table's rule."""
    if _is_called_by(lambda frame: frame.f_code is _APPLY_UPDATES):
        raise TypeError(
            "optax is being applied to embedding tables, which would ignore their own "
            "optimizers and move frozen ones. Train with snx.Optimizer in place of "
            "nnx.Optimizer, snx.linen.TrainState in place of Flax's, or OptimizerState.update."
        )
