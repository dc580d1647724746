"""The NNX variables that hold tables and their optimizer states."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from sparse_nnx._types import PyTree
from sparse_nnx.tables import copying, loading
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary import vocabulary
from sparse_nnx.vocabulary.vocabulary import Vocabulary

_KEEP: Any = object()


def _adopt(own: PyTree, given: PyTree) -> PyTree:
    if isinstance(own, Vocabulary) and isinstance(given, Vocabulary | Mapping):
        return vocabulary.adopt(own, given)
    return loading.adopt(own, given)


class _Packed(nnx.Variable):
    """A variable whose value is a pytree with a set-up of its own, not one array.

    Every way in which Flax writes to it keeps that set-up, and takes only the values.
    """

    def set_raw_value(self, value: PyTree, **options: bool) -> None:
        super().set_raw_value(_adopt(self.get_raw_value(), value), **options)

    def set_value(self, value: PyTree, *, index: object = ...) -> None:
        if index is not ...:
            raise TypeError("Tables are stored packed. Write one with set_table().")
        value = value.get_value() if isinstance(value, nnx.Variable) else value
        super().set_value(_adopt(self.get_raw_value(), value))

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        given = variable_state.get_raw_value()
        value = _adopt(self.get_raw_value(), given)
        super().update_from_state(variable_state if value is given else variable_state.copy(value))

    @property
    def sharding(self) -> PyTree:
        """Without one, `nnx.eval_shape` under a mesh would make the value a single array."""
        return getattr(self.get_value(), "partition_specs", jax.P)()  # A gradient has none.

    def replace(self, value: PyTree = _KEEP, **metadata: object) -> PyTree:
        """`nnx.get_partition_spec` passes `None` for a value that is no array."""
        given = () if value is _KEEP else (self.sharding if value is None else value,)
        return super().replace(*given, **metadata)


class TableParam(_Packed, nnx.Param):
    """A parameter whose value is `EmbeddingTables`, and whose gradient may be a `SparseGrad`.

    It can be copied, scaled and added as `nnx.EMA` does.
    """

    def __init__(self, value: PyTree, **metadata: Any) -> None:
        super().__init__(copying.redeemed(value), **metadata)

    def __mul__(self, scalar: ArrayLike) -> PyTree:
        value = self.get_value()
        if not isinstance(value, EmbeddingTables):
            return value * scalar
        return self._mapped(lambda x: (x * scalar).astype(x.dtype))

    __rmul__ = __mul__

    def __add__(self, other: PyTree) -> PyTree:
        value = self.get_value()
        other = other.get_value() if isinstance(other, nnx.Variable) else other
        if not isinstance(value, EmbeddingTables):
            return value + other
        return self._mapped(jax.numpy.add, loading.adopt(value, other))

    def _mapped(self, function: Callable[..., jax.Array], *others: PyTree) -> PyTree:
        return self.copy(jax.tree.map(function, self.get_value(), *others))


class UnnamedTableParam(TableParam):
    """The table of an `Embed` without a name: a checkpoint knows it by the module's path."""


class IntegerTable(_Packed):
    """Holds integer tables. It is no parameter, so a model that has one can be differentiated."""


class UnnamedIntegerTable(IntegerTable):
    """The same for an `Embed` without a name."""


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


class VocabularyState(_Packed):
    """A variable whose value is a `Vocabulary`. Its metadata `table` names its table, if any."""

    @property
    def size(self) -> jax.Array:  # type: ignore[override]
        return self.get_value().size
