"""An `Embed` over raw ids."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparse_nnx._docstrings import documented_as
from sparse_nnx._types import ArrayInput, Eviction
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.nn.embed import Embed
from sparse_nnx.optim.traced import FOLLOWS_TX, TableRule
from sparse_nnx.tables import editing
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.loading import adopt_keys
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.vocabulary import Vocabulary, key_map_of


class LiveVocabulary:
    """A view of a `KeyedEmbed`'s vocabulary that always reads the module's current state.

    It has the attributes of a `Vocabulary`, such as `size`, `evicted` and `refused`.
    """

    def __init__(self, variable: nnx.Variable, name: str) -> None:
        self._variable, self._name = variable, name

    def get_value(self) -> Vocabulary:
        """Returns the `Vocabulary` as it is now."""
        return self._variable.get_value().vocabulary(self._name)

    def set_value(self, vocabulary: Vocabulary) -> None:
        """Gives the module the keys of `vocabulary`, which must have its capacity and mesh."""
        tables = data_of(self._variable.get_value())
        keys = adopt_keys(tables.layout, key_map_of(vocabulary)[0], vocabulary)
        self._variable.set_value(EmbeddingTables(editing.set_keys(tables, self._name, keys)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.get_value(), name)

    def __repr__(self) -> str:
        return repr(self.get_value())


class KeyedEmbed(Embed):
    """An `Embed` over keys, such as strings or 64-bit ids. Each key gets a row of its own.

    Calling it only finds keys, and an unknown one reads as padding. A training step first calls
    `optimizer.admit(embed, keys)`. Calls, `attend`, `sample` and `exclude` speak of keys.
    `get_rows`, `set_rows`, `changed_rows` and the results of `top_k` speak of rows, which `find`
    and `keys_of` translate.

    Args:
      capacity: the number of rows.
      features: the number of columns.
      min_count: how often a key must be seen before it gets a row.
      eviction: `"lru"` or `"lfu"`, as for `TableSpec`.
      optimizer, rngs, **options: as for `Embed`. `embedding_init` also draws each row that is given
        to a key.

    Raises:
      ValueError, TypeError: naming the argument that is wrong.

    >>> embed = snx.KeyedEmbed(100, 4, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0))
    >>> snx.Optimizer(embed, optax.sgd(0.1)).admit(embed, snx.as_keys(["tea"]))
    >>> embed(snx.as_keys(["tea", "coffee"])).any(axis=1).tolist(), int(embed.vocabulary.size)
    ([True, False], 1)
    """

    def __init__(
        self,
        capacity: int,
        features: int,
        *,
        min_count: int = 1,
        eviction: Eviction = "lru",
        optimizer: TableRule = FOLLOWS_TX,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.capacity, self.min_count, self.eviction = capacity, min_count, eviction
        super().__init__(capacity, features, optimizer=optimizer, rngs=rngs, **options)
        tables, seed = data_of(self.tables), jax.random.bits(rngs.params(), dtype=jnp.uint32)
        keys = cast(KeyMap, tables.keys)
        keys = keys.with_counters(seed=keys.counters.seed * 0 + seed.view(jnp.int32))
        self.embedding.set_value(EmbeddingTables(tables.replace(keys=keys)))

    @property
    def vocabulary(self) -> LiveVocabulary:
        """Its `Vocabulary`, with the counters `size`, `evicted`, `refused` and `forgotten`."""
        return LiveVocabulary(self.embedding, self._name)

    @documented_as(EmbeddingTables.find)
    def find(self, keys: Ids) -> Ids:
        return self.tables.find(self._name, keys)

    @documented_as(EmbeddingTables.keys_of)
    def keys_of(self, ids: ArrayInput) -> np.ndarray | Keys:
        return self.tables.keys_of(self._name, ids)

    @documented_as(EmbeddingTables.assign)
    def assign(self, ids: ArrayInput, keys: ArrayInput) -> None:
        self._edit(editing.assign, self._name, ids, keys)

    def _more_table_fields(self) -> dict[str, object]:
        return {"keyed": True, "min_count": self.min_count, "eviction": self.eviction}
