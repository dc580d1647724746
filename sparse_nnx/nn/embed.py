"""The NNX module for one table."""

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

from sparse_nnx._docstrings import documented_as
from sparse_nnx._tensors import as_sliceable
from sparse_nnx._types import (
    COMPUTE_DTYPE,
    AnyMesh,
    ArrayInput,
    AxisNames,
    BackendName,
    Combiner,
    InvalidIds,
    Key,
    Memory,
    OutSharding,
)
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.search import Best
from sparse_nnx.nn import single
from sparse_nnx.nn.module import TablesModule
from sparse_nnx.nn.variables import variable_for
from sparse_nnx.optim.traced import FOLLOWS_TX, TableRule
from sparse_nnx.specs.initializers import is_sliceable
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables import editing
from sparse_nnx.tables.layout import UNNAMED
from sparse_nnx.tables.tables import EmbeddingTables


class Embed(TablesModule):
    """A replacement for `nnx.Embed` whose training step costs what the batch touches.

    >>> embed = snx.Embed(1000, 8, optimizer=snx.AdagradOptimizerSpec(0.1), rngs=nnx.Rngs(0))
    >>> embed(jnp.array([[3, 7, -1]])).shape, embed(jnp.array([[3, 7, -1]]), combiner="mean").shape
    ((1, 3, 8), (1, 8))

    Args:
      num_embeddings: the number of rows.
      features: the number of columns.
      optimizer: a rule of the table's own: a spec, or an optax transform. `None` freezes it. By
        default, the `tx` of the model's optimizer trains it.
      combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"` pools the last axis of the ids.
      name: names the table in messages and checkpoints. Without one, checkpoints use its path.
      mesh, axis_name, backend: as for `EmbeddingTables.init`.
      slot_dtype, exchange_dtype, memory, track_changes, invalid_ids: as for `TableSpec`.
      dtype: the type of the output. Kernels write `jnp.bfloat16`, and read its gradient, with no
        float32 copy.
      param_dtype: the type that is stored, as `TableSpec`'s `dtype`.
      embedding_init: a JAX initializer; by default, normal with variance `1 / features`.
      promote_dtype, rngs, embedding_metadata: as for `nnx.Embed`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        optimizer: TableRule = FOLLOWS_TX,
        combiner: Combiner = "none",
        name: str | None = None,
        mesh: AnyMesh | None = None,
        axis_name: AxisNames = None,
        backend: BackendName = "auto",
        slot_dtype: DTypeLike | None = None,
        exchange_dtype: DTypeLike | None = None,
        memory: Memory = "device",
        track_changes: bool = False,
        invalid_ids: InvalidIds = "nan",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer | ArrayInput = None,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        embedding_metadata: Mapping[str, Any] = types.MappingProxyType({}),
    ) -> None:
        mesh, axis_name, metadata = single.take_sharding(mesh, axis_name, embedding_metadata)
        tables = single.make_table(
            rngs.params(),
            param_dtype,
            mesh,
            axis_name,
            backend,
            name=UNNAMED if name is None else name,
            vocabulary_size=num_embeddings,
            embedding_dim=features,
            initializer=embedding_init,
            optimizer=optimizer,
            combiner=combiner,
            slot_dtype=slot_dtype,
            exchange_dtype=exchange_dtype,
            memory=memory,
            track_changes=track_changes,
            invalid_ids=invalid_ids,
            **self._more_table_fields(),
        )
        self.embedding = variable_for(tables, name is not None, **metadata)
        self.num_embeddings = num_embeddings
        self.features = features
        self.dtype = dtype or jnp.dtype(COMPUTE_DTYPE)
        self.param_dtype = param_dtype
        self.promote_dtype = promote_dtype

    @classmethod
    def from_weights(
        cls, array: ArrayInput, *, optimizer: TableRule = FOLLOWS_TX, **kwargs: Any
    ) -> "Embed":
        """A module that starts from pretrained weights.

        Args:
          array: `[V, D]`: an array, a PyTorch tensor, a safetensors slice, or a `np.memmap`. It is
            read in parts, and each device is sent only its own rows.
          optimizer, **kwargs: as for the constructor. `rngs` is not needed.

        Raises:
          ValueError: unless `array` has two axes.

        >>> snx.Embed.from_weights(np.eye(2), optimizer=None)([1]).tolist()
        [[0.0, 1.0]]
        """
        array = array if is_sliceable(array) else np.asarray(array)
        shape = tuple(as_sliceable(array).shape)
        if len(shape) != 2:
            raise ValueError(f"from_weights needs an array [V, D], got shape {shape}.")
        rows, width = shape
        kwargs = {"rngs": nnx.Rngs(0), **kwargs}
        return cls(rows, width, optimizer=optimizer, embedding_init=array, **kwargs)

    def __call__(
        self, inputs: Ids, out_sharding: OutSharding = None, *, combiner: Combiner | None = None
    ) -> jax.Array:
        """Looks up rows.

        Args:
          inputs: an integer array, `Bags` or `RaggedBags`. -1 is padding.
          out_sharding: how to split the result over Explicit axes.
          combiner: overrides the module's.

        Returns:
          Without a combiner, a row for each id: `[*ids.shape, D]`, or `[len(values), D]` for
            `RaggedBags`, with zeros outside every bag. With one, a row for each bag. The bags of an
            array are its last axis, unless it has only one: then each id is a bag.

        Raises:
          ValueError: for an id outside the table. Under `jit` it reads as NaN instead.
          TypeError: if the ids are not integers.
        """
        with jax.named_scope("snx.Embed"):
            rows = single.look_up(self.tables, inputs, combiner, self.dtype)
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def embed(self, ids: Ids, combiner: Combiner | None = None) -> jax.Array:
        """Looks up rows, as calling the module does.

        Args:
          ids: an integer array, `Bags` or `RaggedBags`. -1 is padding.
          combiner: overrides the module's.
        """
        return self(ids, combiner=combiner)

    def attend(
        self, query: ArrayInput, ids: Ids = None, *, out_sharding: OutSharding = None
    ) -> jax.Array:
        """The dot products of queries `[..., D]` with rows, for tied weights.

        Args:
          query: `[..., D]`.
          ids: the rows to score, `[K]` for all queries or `[..., K]` for each. They keep the
            gradient sparse. Without them every row is scored, and the gradient is dense.
          out_sharding: how to split the result over Explicit axes.

        Returns:
          `[..., K]`, or `[..., V]`. Padding, unknown keys and rows without a key score -1e9.

        Raises:
          ValueError: if the shapes don't fit.

        >>> snx.Embed.from_weights(np.eye(3), optimizer=None).attend(np.arange(3.0), [2]).tolist()
        [2.0]
        """
        (query,) = self.promote_dtype((query,), dtype=self.dtype)
        scores = single.attend(self.tables, query, ids)
        return scores if out_sharding is None else jax.sharding.reshard(scores, out_sharding)

    @documented_as(EmbeddingTables.sample)
    def sample(self, key: Key, shape: Sequence[int]) -> jax.Array | Keys:
        return self.tables.sample(self._name, key, shape)

    @documented_as(EmbeddingTables.top_k)
    def top_k(
        self, query: ArrayInput, k: int, *, exclude: Ids = None, allowed: ArrayInput = None
    ) -> Best:
        return self.tables.top_k(self._name, query, k, exclude=exclude, allowed=allowed)

    @documented_as(EmbeddingTables.get_table)
    def get_table(self) -> jax.Array:
        return self.tables.get_table(self._name)

    @documented_as(EmbeddingTables.set_table)
    def set_table(self, array: ArrayInput) -> None:
        self._edit(editing.set_table, self._name, array)

    @documented_as(EmbeddingTables.get_rows)
    def get_rows(self, ids: ArrayInput) -> jax.Array:
        return self.tables.get_rows(self._name, ids)

    @documented_as(EmbeddingTables.iter_rows)
    def iter_rows(self, *, raw: bool = False) -> Iterator[tuple[np.ndarray, ...]]:
        return self.tables.iter_rows(self._name, raw=raw)

    @documented_as(EmbeddingTables.set_rows)
    def set_rows(self, ids: ArrayInput, rows: ArrayInput) -> None:
        self._edit(editing.set_rows, self._name, ids, rows)

    @documented_as(EmbeddingTables.summary)
    def summary(self, ids: Ids = None) -> str:
        return self.tables.summary(None if ids is None else {self._name: ids})

    @property
    def _name(self) -> str:
        return single.table_name(self.tables)

    def _more_table_fields(self) -> dict[str, object]:
        """What a subclass adds to the `TableSpec`."""
        return {}
