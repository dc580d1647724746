"""The base of the NNX modules, which keeps their set-up when they are merged with a state.

`nnx.merge(graphdef, state)` builds a module around the state's variables, whose tables may have
another model's rules. So a module also keeps its layout as a static attribute, which travels in the
graphdef. Flax fills in a new module's attributes one by one and without `__setattr__`, so the two
are descriptors, and whichever is set last makes the tables agree with the layout.
"""

import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from sparse_nnx._types import BackendName
from sparse_nnx.nn.variables import UNNAMED_TABLES, variable_for
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.loading import adopt_tables
from sparse_nnx.tables.tables import EmbeddingTables

# The module that last adopted some tables, and what it made of them.
_adopters: weakref.WeakKeyDictionary[
    EmbeddingTables, tuple[weakref.ref["TablesModule"], weakref.ref[EmbeddingTables]]
] = weakref.WeakKeyDictionary()


def _tables_in(variable: object) -> EmbeddingTables | None:
    """A module of gradients, or of partition specs, may hold anything."""
    value = variable.get_raw_value() if isinstance(variable, nnx.Variable) else None
    return value if isinstance(value, EmbeddingTables) else None


def _adopted(module: "TablesModule", layout: Layout, source: EmbeddingTables) -> nnx.Variable:
    """A new variable, since the state's may belong to another model. Tied modules share it."""
    if source in _adopters:
        twin, tables = _adopters[source][0](), _adopters[source][1]()
        if twin and tables and _tables_in(twin.embedding) is tables and layout_of(tables) == layout:
            return twin.embedding
    variable = module.embedding.copy(adopt_tables(layout, source))
    _adopters[source] = weakref.ref(module), weakref.ref(variable.get_raw_value())
    return variable


class _Reconciled:
    """An attribute that lives in the module's `__dict__`, and is checked when it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, module: "TablesModule", value: object) -> None:
        attributes = vars(module)
        attributes[self._name] = value
        layout, tables = attributes.get("_layout"), _tables_in(attributes.get("embedding"))
        if layout is not None and tables is not None and layout_of(tables) != layout:
            attributes["embedding"] = _adopted(module, layout, tables)

    def __delete__(self, module: "TablesModule") -> None:
        del vars(module)[self._name]


class TablesModule(nnx.Module):
    """A module whose variable `embedding` holds `EmbeddingTables`."""

    embedding: nnx.Variable = _Reconciled()  # type: ignore[assignment]
    _layout = _Reconciled()

    # If an optimizer's model has several keyed modules that look alike, it records here which of
    # them this is: the paths of them all, and its own. `admit` is given a module without its model.
    _paths: frozenset[tuple[tuple[str, ...], str]] = frozenset()

    @property
    def tables(self) -> EmbeddingTables:
        """The module's `EmbeddingTables`, as they are now."""
        return self.embedding.get_value()

    def astype(self, dtype: DTypeLike, *, backend: BackendName | None = None) -> Self:
        """Makes a copy of the module whose tables are stored in another type, a part at a time.

        Args:
          dtype: float32, bfloat16, `jnp.int8` or `jnp.int4`. Integer tables are frozen, have a
            scale and an offset for each row, and read as float32.
          backend: replaces the backend, and lays the rows out for it.

        Returns:
          The new module, which shares no array with this one. Keys keep their rows.

        Raises:
          ValueError: for any other type, or if a row for an integer type is not finite.
        """
        new, old = nnx.clone(self), self.embedding
        tables = old.get_value().astype(dtype, backend=backend)
        new.embedding = variable_for(
            tables, not isinstance(old, UNNAMED_TABLES), **old.get_metadata()
        )
        # Training donates this module's arrays, so the new one must share none.
        others = nnx.state(new, lambda _, x: not isinstance(_tables_in(x), EmbeddingTables))
        nnx.update(new, jax.tree.map(jnp.copy, others))
        if hasattr(new, "param_dtype"):
            new.param_dtype = dtype
        return new

    def __setattr__(self, name: str, value: Any) -> None:
        # Assigning a variable, as to tie two modules, is a change of set-up and not a load.
        if name == "embedding" and (tables := _tables_in(value)) is not None:
            vars(self).pop("_layout", None)
            super().__setattr__(name, value)
            name, value = "_layout", layout_of(tables)
        super().__setattr__(name, value)
