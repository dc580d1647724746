"""Stops optax from stepping tables as if they were dense weights.

`nnx.Optimizer` and Flax's `TrainState` would ignore each table's rule, and move a frozen one. They
offer no hook, and call none of our code but the tables' `tree_unflatten`. So that looks at who is
calling it.
"""

import sys

import optax

_APPLY_UPDATES = optax.apply_updates.__code__
_FRAMES = 5  # Enough to pass `tree_unflatten` and the layers of `jax.tree.map`.


def refuse_inside_apply_updates() -> None:
    frame = sys._getframe(1)
    for _ in range(_FRAMES):
        if (caller := frame.f_back) is None:
            return
        if (frame := caller).f_code is _APPLY_UPDATES:
            raise TypeError(
                "optax is being applied to embedding tables, which would ignore their own "
                "optimizers and move frozen ones. Train with snx.Optimizer in place of "
                "nnx.Optimizer, snx.linen.TrainState in place of Flax's, or OptimizerState.update."
            )
