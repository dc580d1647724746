"""An `Embed` over raw ids."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparse_nnx._types import ArrayInput
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.nn.embed import Embed
from sparse_nnx.ops.operation import overwriting_host_arrays
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.tables.access import keys_in, with_all_rows_written, with_keys
from sparse_nnx.tables.has_layout import layout_of
from sparse_nnx.tables.loading import adopt_keys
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
        tables = self._variable.get_value()
        keys = adopt_keys(layout_of(tables), key_map_of(vocabulary)[0], vocabulary)
        tables = with_keys(tables, cast(KeyMap, keys))
        self._variable.set_value(with_all_rows_written(tables, self._name))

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
        optimizer: OptimizerSpec | None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.capacity, self.min_count = capacity, min_count
        super().__init__(capacity, features, optimizer=optimizer, rngs=rngs, **options)
        keys = cast(KeyMap, keys_in(self.tables))
        seed = jax.random.bits(rngs.params(), dtype=jnp.uint32)
        seeded = keys.with_counters(seed=keys.counters.seed * 0 + seed.view(jnp.int32))
        self.embedding.set_value(with_keys(self.tables, seeded))

    @property
    def vocabulary(self) -> LiveVocabulary:
        """Its `Vocabulary`, with the counters `size`, `evicted` and `refused`."""
        return LiveVocabulary(self.embedding, self._name)

    def find(self, keys: Ids) -> Ids:
        """Finds the rows of keys, without admitting any.

        Args:
          keys: the result of `as_keys`, or bags of keys. Outside `jit`, also what `as_keys` takes.

        Returns:
          The rows in the same form, with -1 for a key that has none.
        """
        return self.tables.find(self._name, keys)

    def keys_of(self, ids: ArrayInput) -> np.ndarray | Keys:
        """Finds the keys that own some rows, such as those that `top_k` gives.

        Args:
          ids: rows, in an array of any shape.

        Returns:
          Their keys, with -1 where there is none: int64 on the host, and `Keys` under `jit`.

        Raises:
          ValueError: for a known id outside the table.
        """
        return self.tables.keys_of(self._name, ids)

    @overwriting_host_arrays()
    def assign(self, ids: ArrayInput, keys: ArrayInput) -> None:
        """Gives certain rows to certain keys, or erases their keys, in place.

        Args:
          ids: the rows. -1 is skipped.
          keys: a key for each, whose values you then write with `set_rows`. -1 erases the row's key
            and zeroes the row. Of pairs that share a row or a key, the last wins.

        Raises:
          ValueError: if the shapes differ, or for a known id outside the table.
        """
        self.embedding.set_value(self.tables.assign(self._name, ids, keys))

    def _more_table_fields(self) -> dict[str, object]:
        return {"keyed": True, "min_count": self.min_count}
