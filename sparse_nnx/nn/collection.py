"""The NNX module for many tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparse_nnx._types import AnyMesh, ArrayInput, AxisNames, BackendName, Key, PyTree
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.search import Best
from sparse_nnx.nn.module import TablesModule
from sparse_nnx.nn.variables import variable_for
from sparse_nnx.ops.operation import overwriting_host_arrays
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

    def __call__(
        self, ids: Mapping[str, Ids], *, combiner: Combiners = None
    ) -> dict[str, jax.Array]:
        """Looks up any subset of the features.

        Args:
          ids: for each feature, an integer array, `Bags` or `RaggedBags`, with -1 for padding. A
            keyed table's feature takes keys, as `as_keys` and `from_columns` give.
          combiner: overrides the specs', for all features or as a dict by feature.

        Returns:
          For each feature, an array `[..., D]`. A combiner pools the last axis of ids that have two
          or more.

        Raises:
          ValueError: for an unknown feature, or an id outside its table. Under `jit` such an id
            makes its bag NaN instead, unless its table has `invalid_ids="pad"`.
          TypeError: if ids are not integers.
        """
        with jax.named_scope("snx.EmbedCollection"):
            return self.tables(ids, combiner=combiner)

    def get_table(self, name: str) -> jax.Array:
        """Reads a whole table, onto every device.

        Args:
          name: the table's.

        Returns:
          An array `[V, D]`. Integers read as float32.

        Raises:
          ValueError: for an unknown table.
        """
        return self.tables.get_table(name)

    @overwriting_host_arrays()
    def set_table(self, name: str, array: ArrayInput) -> None:
        """Replaces all of a table's weights, in place. The optimizer's slots stay as they are.

        Args:
          name: the table's.
          array: `[V, D]`.

        Raises:
          ValueError: for an unknown table, or any other shape.
        """
        self.embedding.set_value(self.tables.set_table(name, array))

    def get_rows(self, name: str, ids: ArrayInput) -> jax.Array:
        """Reads some rows of a table bit for bit, without pooling.

        Args:
          name: the table's.
          ids: row numbers, in an array of any shape. -1 gives zeros.

        Returns:
          `[*ids.shape, D]`, in the type that `get_table` has.

        Raises:
          ValueError: for an unknown table, or an id outside it. Under `jit` that reads as NaN
            instead.
        """
        return self.tables.get_rows(name, ids)

    @overwriting_host_arrays()
    def set_rows(self, name: str, ids: ArrayInput, rows: ArrayInput) -> None:
        """Replaces some rows of a table, in place. The optimizer's slots stay as they are.

        Args:
          name: the table's.
          ids: row numbers, in an array of any shape. -1 is skipped, and of repeated ids the last
            wins.
          rows: `[*ids.shape, D]`.

        Raises:
          ValueError: for an unknown table, a wrong shape, or an id outside the table. Under `jit`
            that is counted instead.
        """
        self.embedding.set_value(self.tables.set_rows(name, ids, rows))

    def top_k(
        self,
        name: str,
        query: ArrayInput,
        k: int,
        *,
        exclude: Ids = None,
        allowed: ArrayInput = None,
    ) -> Best:
        """Finds the rows of a table with the greatest dot products, exactly.

        Args:
          name: the table's.
          query: `[..., D]`.
          k: how many rows to find for each query.
          exclude: ids to leave out: `[..., E]` or, for all queries, `[E]`, padded with -1, or
            `RaggedBags` with a bag for each query. For a keyed table they are keys, and rows
            without a key are always left out.
          allowed: booleans `[V]`. Only the rows that it marks can win.

        Returns:
          Scores and rows `[..., k]`, best first. A NaN score never wins. If too few rows remain,
          -inf and -1 follow.

        Raises:
          ValueError: for an unknown table, or shapes that don't fit.
        """
        return self.tables.top_k(name, query, k, exclude=exclude, allowed=allowed)

    def sample(self, name: str, key: Key, shape: Sequence[int]) -> jax.Array | Keys:
        """Draws ids of a table uniformly and with replacement, as negatives.

        Args:
          name: the table's.
          key: a JAX random key.
          shape: that of the result.

        Returns:
          Rows or, from a keyed table, `Keys` that have rows.

        Raises:
          ValueError: for an unknown table.
        """
        return self.tables.sample(name, key, shape)

    def find(self, name: str, keys: Ids) -> Ids:
        """Finds the rows of keys in a keyed table, without admitting any.

        Args:
          name: the table's.
          keys: the result of `as_keys`, or bags of keys. Outside `jit`, also what `as_keys` takes.

        Returns:
          The rows in the same form, with -1 for a key that has none.

        Raises:
          ValueError: unless the table is keyed.
        """
        return self.tables.find(name, keys)

    def keys_of(self, name: str, ids: ArrayInput) -> np.ndarray | Keys:
        """Finds the keys that own some rows of a keyed table, such as those that `top_k` gives.

        Args:
          name: the table's.
          ids: rows, in an array of any shape.

        Returns:
          Their keys, with -1 where there is none: int64 on the host, and `Keys` under `jit`.

        Raises:
          ValueError: unless the table is keyed, or for a known id outside it.
        """
        return self.tables.keys_of(name, ids)

    @overwriting_host_arrays()
    def assign(self, name: str, ids: ArrayInput, keys: ArrayInput) -> None:
        """Gives certain rows of a keyed table to certain keys, or erases their keys, in place.

        Args:
          name: the table's.
          ids: the rows. -1 is skipped.
          keys: a key for each, whose values you then write with `set_rows`. -1 erases the row's key
            and zeroes the row. Of pairs that share a row or a key, the last wins.

        Raises:
          ValueError: unless the table is keyed, if the shapes differ, or for a known id outside it.
        """
        self.embedding.set_value(self.tables.assign(name, ids, keys))

    def vocabulary(self, name: str) -> Vocabulary:
        """Gives a keyed table's vocabulary, to read its `size`, `evicted` and `refused`.

        Args:
          name: the table's.

        Returns:
          A `Vocabulary` that shares the module's arrays.

        Raises:
          ValueError: unless the table is keyed.
        """
        return self.tables.vocabulary(name)

    def summary(self, ids: Mapping[str, Ids] | None = None) -> str:
        """Describes the stacks: their tables, bytes on each device, padding and backend.

        Args:
          ids: a batch, or its shapes. With it, the text also has each feature's route between the
            devices, and the bytes that a device sends in a step.

        Returns:
          Several lines of text.
        """
        return self.tables.summary(ids)
