"""The NNX variables that hold tables and their optimizer states."""

from typing import Any

import jax
from flax import nnx

_KEEP: Any = object()


class _Packed:
    """Tells Flax's sharding helpers, which expect one array a variable, how a pytree is split."""

    __slots__ = ()

    @property
    def sharding(self: Any) -> Any:
        """Without one, `nnx.eval_shape` under a mesh would make the value a single array."""
        return getattr(self.get_value(), "partition_specs", jax.P)()  # A gradient has none.

    def replace(self, value: Any = _KEEP, **metadata: Any) -> Any:
        """`nnx.get_partition_spec` passes `None` for a value that is no array."""
        given = () if value is _KEEP else (self.sharding if value is None else value,)
        return super().replace(*given, **metadata)  # type: ignore[misc]


class TableParam(_Packed, nnx.Param):
    """A parameter whose value is `EmbeddingTables`, and whose gradient may be a `SparseGrad`."""


class UnnamedTableParam(TableParam):
    """The table of an `Embed` without a name: a checkpoint knows it by the module's path."""


class TableState(_Packed, nnx.OptState):
    """A variable whose value is an `OptimizerState`."""


class UnnamedTableState(TableState):
    """The state of an `UnnamedTableParam`."""
