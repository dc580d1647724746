"""An `Embed` over raw ids."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from sparse_nnx import _meshes
from sparse_nnx._arrays import first_true
from sparse_nnx._types import PADDING, ArrayInput, Combiner, Count, OutSharding
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.nn import single
from sparse_nnx.nn.embed import Embed
from sparse_nnx.nn.variables import VocabularyState
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.serving.top_k import Best, top_k
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables, find_table
from sparse_nnx.vocabulary import vocabulary as vocabularies
from sparse_nnx.vocabulary.vocabulary import Vocabulary

_RESET_TOGETHER = 256


class KeyedEmbed(Embed):
    """An `Embed` over keys: a `Vocabulary` gives each a row of its own.

    Calling it only finds keys, and an unknown one reads as padding. A training step first calls
    `optimizer.admit(embed, keys)`. `get_rows`, `set_rows`, `top_k` and `changed_rows` speak of
    rows, which `find` and `keys_of` translate.

    Args:
      capacity: the number of rows.
      features: the number of columns.
      min_count: how often a key must be seen before it gets a row.
      **options: as for `Embed`. `embedding_init` also draws each row that is given to a key.

    Attributes:
      vocabulary: a variable that holds the `Vocabulary`, and has its counters.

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
        optimizer: OptimizerSpec | None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(capacity, features, optimizer=optimizer, rngs=rngs, **options)
        layout = layout_of(self.embedding.get_value())
        settings = vocabularies.checked_settings(
            capacity, min_count, layout.mesh, layout.axes or None, layout.backend
        )
        self.vocabulary = VocabularyState(vocabularies.empty(settings), table=options.get("name"))
        self.seed = nnx.Variable(jax.random.bits(rngs.params(), dtype=jnp.uint32))
        self.capacity, self.min_count = capacity, settings.min_count
        self._places: frozenset[tuple[tuple[str, ...], str]] = frozenset()

    def __call__(
        self, inputs: Ids, out_sharding: OutSharding = None, *, combiner: Combiner | None = None
    ) -> Array:
        """As for `Embed`, on the result of `as_keys`, or `Bags` or `RaggedBags` of keys."""
        return super().__call__(self.find(inputs), out_sharding, combiner=combiner)

    def attend(
        self, query: ArrayInput, ids: Ids = None, *, out_sharding: OutSharding = None
    ) -> Array:
        """As for `Embed`, where `ids` are keys. Without them, rows that have no key score too."""
        rows = (
            ids if ids is None or isinstance(ids, jax.P | jax.sharding.Sharding) else self.find(ids)
        )
        return super().attend(query, rows, out_sharding=out_sharding)

    def top_k(self, query: ArrayInput, k: int, *, exclude: ArrayInput = None) -> Best:  # type: ignore[override]
        """As for `Embed`, among the rows that have keys. `exclude` is rows, or from `as_keys`."""
        tables, owned = self.embedding.get_value(), vocabularies.owned_rows(self._current())
        exclude = self.find(exclude) if isinstance(exclude, Keys) else exclude
        return top_k(*find_table(tables, single.table_name(tables)), query, k, exclude, owned)

    def find(self, keys: Ids) -> Ids:
        """As `Vocabulary.find`."""
        with jax.named_scope("snx.KeyedEmbed"):
            return self._current().find(keys)

    def keys_of(self, ids: ArrayInput) -> np.ndarray:
        """As `Vocabulary.keys_of`."""
        return self._current().keys_of(ids)

    def assign(self, ids: ArrayInput, keys: ArrayInput) -> None:
        """As `Vocabulary.assign`, in place. Write the same rows with `set_rows`."""
        self.vocabulary.set_value(self._current().assign(ids, keys))

    def _current(self) -> Vocabulary:
        """A state that is merged in brings its own `min_count`, so ours travels in the graphdef."""
        arrays, settings = self.vocabulary.get_value().tree_flatten()
        return Vocabulary(dataclasses.replace(settings, min_count=self.min_count), *arrays)


def admit(embed: KeyedEmbed, state: OptimizerState, keys: Ids) -> OptimizerState:
    """Admits keys to a module, resets the rows that they were given, and returns the new state."""
    vocabulary, _, fresh = embed._current().admit(keys)
    tables = embed.embedding.get_value()
    key = jax.random.fold_in(jax.random.key(embed.seed[...]), vocabularies.time_of(vocabulary))
    fresh = _meshes.automatic(jnp.ravel, (), fresh)
    totals, size = jnp.cumsum(fresh >= 0, dtype=jnp.int32), min(_RESET_TOGETHER, fresh.size)

    def reset(
        i: Count, both: tuple[EmbeddingTables, OptimizerState]
    ) -> tuple[EmbeddingTables, OptimizerState]:
        ids = fresh.at[first_true(totals, i * size, size)].get(mode="fill", fill_value=PADDING)
        name, own_key = single.table_name(tables), jax.random.fold_in(key, i)
        return both[1].reset_rows(both[0], name, ids, own_key)

    if size:  # Few keys are new as a rule, and only their rows are drawn.
        if axes := tuple(sorted(_meshes.varying(fresh))):
            key = jax.random.fold_in(key, jax.lax.axis_index(axes))
        count = jax.lax.pmax(totals[-1], axes) if axes else totals[-1]
        tables, state = jax.lax.fori_loop(jnp.int32(0), -(-count // size), reset, (tables, state))
    embed.vocabulary.set_value(vocabulary)
    embed.embedding.set_value(tables)
    return state
