"""The NNX variables that hold tables and their optimizer states."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from sparse_nnx._types import PyTree
from sparse_nnx.nn import shims
from sparse_nnx.tables import loading
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.tables import EmbeddingTables

_KEEP: Any = object()


class _Packed(nnx.Variable):
    """A variable whose value is a pytree with a static layout, rather than one array.

    When Flax writes to it, the variable keeps its own layout and takes only the new values.
    """

    def set_raw_value(self, value: PyTree, **options: bool) -> None:
        super().set_raw_value(loading.load_values(self.get_raw_value(), value), **options)

    def set_value(self, value: PyTree, *, index: object = ...) -> None:
        if index is not ...:
            raise TypeError("Tables are stored packed. Write one with set_table().")
        value = value.get_value() if isinstance(value, nnx.Variable) else value
        super().set_value(loading.load_values(self.get_raw_value(), value))

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        given = variable_state.get_raw_value()
        value = loading.load_values(self.get_raw_value(), given)
        super().update_from_state(variable_state if value is given else variable_state.copy(value))

    @property
    def sharding(self) -> PyTree:
        """The partition specs of the value.

        Without this property, `nnx.eval_shape` under a mesh would make the value a single array.
        """
        return getattr(self.get_value(), "partition_specs", jax.P)()  # A gradient has none.

    def replace(self, value: PyTree = _KEEP, **metadata: object) -> PyTree:
        """As `nnx.Variable.replace`, but a `value` of `None` stands for the partition specs.

        `nnx.get_partition_spec` passes `None` for a variable whose value is not an array.
        """
        given = () if value is _KEEP else (self.sharding if value is None else value,)
        return super().replace(*given, **metadata)


class TableParam(_Packed, nnx.Param):
    """A parameter whose value is `EmbeddingTables`, and whose gradient may be a `SparseGrad`.

    It can be copied, scaled and added as `nnx.EMA` does.
    """

    def __init__(self, value: PyTree, **metadata: Any) -> None:
        super().__init__(shims.redeemed(value), **metadata)

    def __mul__(self, scalar: ArrayLike) -> PyTree:
        value = self.get_value()
        return _Share(self, scalar) if isinstance(value, EmbeddingTables) else value * scalar

    __rmul__ = __mul__


@dataclasses.dataclass(frozen=True)
class _Share:
    """Some tables times a number. It waits for the sum, whose keys decide which rows to average."""

    variable: TableParam
    factor: ArrayLike

    def __add__(self, other: "_Share") -> nnx.Variable:
        old, new = self.variable.get_value(), other.variable.get_value()
        return self.variable.copy(loading.blend(old, self.factor, new, other.factor))


class UnnamedTableParam(TableParam):
    """The table of an `Embed` without a name: a checkpoint knows it by the module's path."""


shims.put_in_params(TableParam)
shims.put_in_params(UnnamedTableParam)


class IntegerTable(_Packed):
    """Holds integer tables. It is no parameter, so a model that has one can be differentiated."""


class UnnamedIntegerTable(IntegerTable):
    """The integer table of an unnamed `Embed`. A checkpoint identifies it by the module's path."""


UNNAMED_TABLES = (UnnamedTableParam, UnnamedIntegerTable)


def variable_for(tables: EmbeddingTables, is_named: bool, **metadata: Any) -> nnx.Variable:
    """A new variable of the right kind."""
    if layout_of(tables).is_integer:
        return (IntegerTable if is_named else UnnamedIntegerTable)(tables, **metadata)
    return (TableParam if is_named else UnnamedTableParam)(tables, **metadata)


class TableState(_Packed, nnx.OptState):
    """A variable whose value is an `OptimizerState`."""


class UnnamedTableState(TableState):
    """The state of an `UnnamedTableParam`."""


class Watch(nnx.OptState):
    """An optimizer's `Bookmark` for a stack that it does not train. A checkpoint may lack it."""


class SlotInbox(nnx.OptState):
    """Stands in an optax state for a table's slot, which the table's `OptimizerState` holds.

    It is empty, unless `nnx.update` has just put a dense model's array here for the optimizer.
    """
