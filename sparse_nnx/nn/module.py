"""The base of the NNX modules. `shims` tells how they keep their set-up through a merge."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from sparse_nnx._docstrings import documented_as
from sparse_nnx._types import BackendName
from sparse_nnx.nn.shims import Reconciled, tables_in
from sparse_nnx.nn.variables import UNNAMED_TABLES, variable_for
from sparse_nnx.tables.data import TablesData, data_of
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.tables import EmbeddingTables


class TablesModule(nnx.Module):
    """A module whose variable `embedding` holds `EmbeddingTables`."""

    embedding: nnx.Variable = Reconciled()  # type: ignore[assignment]
    _layout = Reconciled()

    @property
    def tables(self) -> EmbeddingTables:
        """The module's `EmbeddingTables`, as they are now."""
        tables = self.embedding.get_value()
        if isinstance(tables, jax.Array | np.ndarray):
            raise TypeError(
                "A plain array has been put in the place of this module's tables. Load it with "
                "set_table(array) or nnx.update, or make the module with Embed.from_weights."
            )
        return tables

    @documented_as(EmbeddingTables.astype)
    def astype(self, dtype: DTypeLike, *, backend: BackendName | None = None) -> Self:
        new, old = nnx.clone(self), self.embedding
        tables = old.get_value().astype(dtype, backend=backend)
        new.embedding = variable_for(
            tables, not isinstance(old, UNNAMED_TABLES), **old.get_metadata()
        )
        # Training donates this module's arrays, so the new one must share none.
        others = nnx.state(new, lambda _, x: not isinstance(tables_in(x), EmbeddingTables))
        nnx.update(new, jax.tree.map(jnp.copy, others))
        if hasattr(new, "param_dtype"):
            new.param_dtype = dtype
        return new

    def _edit(self, edit: Callable[..., TablesData], *args: object) -> None:
        """Runs one of `tables.editing`'s functions in place."""
        self.embedding.set_value(EmbeddingTables(edit(data_of(self.tables), *args, consumes=True)))

    def __setattr__(self, name: str, value: Any) -> None:
        # Assigning a variable, as to tie two modules, is a change of set-up and not a load.
        tables = tables_in(value) if name == "embedding" else None
        if tables is not None:
            vars(self).pop("_layout", None)
            super().__setattr__(name, value)
            name, value = "_layout", layout_of(tables)
        super().__setattr__(name, value)
