"""The NNX module for many tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparse_nnx._docstrings import documented_as
from sparse_nnx._types import AnyMesh, ArrayInput, AxisNames, BackendName, Key, PyTree
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.search import Best
from sparse_nnx.nn.module import TablesModule
from sparse_nnx.nn.variables import variable_for
from sparse_nnx.tables import editing
from sparse_nnx.tables.tables import Combiners, EmbeddingTables
from sparse_nnx.vocabulary.vocabulary import Vocabulary


class EmbedCollection(TablesModule):
    """Many tables, stacked: `EmbeddingTables` as a module.

    Args:
      features, mesh, axis_name, backend: as for `EmbeddingTables.init`, which has the errors too.
      rngs: gives the key for the initial values.

    >>> table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=4, optimizer=None)
    >>> feature = snx.FeatureSpec(name="f", table_spec=table)
    >>> module = snx.EmbedCollection([feature], rngs=nnx.Rngs(0))
    >>> module({"f": [[1, 2]]})["f"].shape
    (1, 4)
    """

    def __init__(
        self,
        features: PyTree,
        *,
        rngs: nnx.Rngs,
        mesh: AnyMesh | None = None,
        axis_name: AxisNames = None,
        backend: BackendName = "auto",
    ) -> None:
        options: dict[str, Any] = {"mesh": mesh, "axis_name": axis_name, "backend": backend}
        self.embedding = variable_for(
            EmbeddingTables.init(rngs.params(), features, **options), True
        )

    @documented_as(EmbeddingTables.__call__)
    def __call__(
        self, ids: Mapping[str, Ids], *, combiner: Combiners = None
    ) -> dict[str, jax.Array]:
        with jax.named_scope("snx.EmbedCollection"):
            return self.tables(ids, combiner=combiner)

    @documented_as(EmbeddingTables.get_table)
    def get_table(self, name: str) -> jax.Array:
        return self.tables.get_table(name)

    @documented_as(EmbeddingTables.set_table)
    def set_table(self, name: str, array: ArrayInput) -> None:
        self._edit(editing.set_table, name, array)

    @documented_as(EmbeddingTables.get_rows)
    def get_rows(self, name: str, ids: ArrayInput) -> jax.Array:
        return self.tables.get_rows(name, ids)

    @documented_as(EmbeddingTables.iter_rows)
    def iter_rows(self, name: str, *, raw: bool = False) -> Iterator[tuple[np.ndarray, ...]]:
        return self.tables.iter_rows(name, raw=raw)

    @documented_as(EmbeddingTables.set_rows)
    def set_rows(self, name: str, ids: ArrayInput, rows: ArrayInput) -> None:
        self._edit(editing.set_rows, name, ids, rows)

    @documented_as(EmbeddingTables.top_k)
    def top_k(
        self,
        name: str,
        query: ArrayInput,
        k: int,
        *,
        exclude: Ids = None,
        allowed: ArrayInput = None,
    ) -> Best:
        return self.tables.top_k(name, query, k, exclude=exclude, allowed=allowed)

    @documented_as(EmbeddingTables.sample)
    def sample(self, name: str, key: Key, shape: Sequence[int]) -> jax.Array | Keys:
        return self.tables.sample(name, key, shape)

    @documented_as(EmbeddingTables.find)
    def find(self, name: str, keys: Ids) -> Ids:
        return self.tables.find(name, keys)

    @documented_as(EmbeddingTables.keys_of)
    def keys_of(self, name: str, ids: ArrayInput) -> np.ndarray | Keys:
        return self.tables.keys_of(name, ids)

    @documented_as(EmbeddingTables.assign)
    def assign(self, name: str, ids: ArrayInput, keys: ArrayInput) -> None:
        self._edit(editing.assign, name, ids, keys)

    @documented_as(EmbeddingTables.vocabulary)
    def vocabulary(self, name: str) -> Vocabulary:
        return self.tables.vocabulary(name)

    @documented_as(EmbeddingTables.summary)
    def summary(self, ids: Mapping[str, Ids] | None = None) -> str:
        return self.tables.summary(ids)
