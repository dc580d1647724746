"""The lookup for Flax Linen."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.linen import dtypes
from jax.typing import DTypeLike

from sparse_nnx._arrays import without_derivative
from sparse_nnx._docstrings import documented_as
from sparse_nnx._functions import fingerprint
from sparse_nnx._types import (
    COMPUTE_DTYPE,
    AnyMesh,
    ArrayInput,
    AxisNames,
    BackendName,
    Combiner,
    Eviction,
    InvalidIds,
    Key,
    Memory,
)
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.search import Best
from sparse_nnx.nn import single
from sparse_nnx.optim.traced import FOLLOWS_TX, TableRule, as_spec
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.layout import UNNAMED
from sparse_nnx.tables.tables import EmbeddingTables


def _settings(rule: TableRule) -> object:
    """A rule, with its functions' fingerprints: a compact module makes them anew on every call."""
    spec = as_spec(rule)
    if spec is None:
        return None
    public = {name: x for name, x in vars(spec).items() if not name.startswith("_")}
    return spec.short_name(), fingerprint(public)


class Embed(linen.Module):
    """A replacement for `flax.linen.Embed` whose training step costs what the batch touches.

    Its parameter `embedding` is `EmbeddingTables` with one table, named after the module's path.

    Attributes:
      num_embeddings: the number of rows.
      features: the number of columns.
      optimizer: a rule of the table's own: a spec, or an optax transform. `None` freezes it. By
        default, the `tx` of the model's optimizer trains it.
      combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"` pools the last axis of the ids.
      mesh, axis_name, backend: as for `EmbeddingTables.init`.
      dtype: the type of the output.
      param_dtype: the type that is stored.
      embedding_init: a JAX initializer, or an array of pretrained weights.
      promote_dtype: as for `flax.linen.Embed`.
      track_changes, invalid_ids, exchange_dtype, slot_dtype, keyed, min_count, memory, eviction: as
        for `TableSpec`.

    >>> embed, ids = snx.linen.Embed(9, 4, snx.SGDOptimizerSpec()), jnp.array([1, 2])
    >>> embed.apply(embed.init(jax.random.key(0), ids), ids).shape
    (2, 4)
    """

    num_embeddings: int
    features: int
    optimizer: TableRule = FOLLOWS_TX
    combiner: Combiner = "none"
    mesh: AnyMesh | None = None
    axis_name: AxisNames = None
    backend: BackendName = "auto"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer | ArrayInput = None
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    track_changes: bool = False
    invalid_ids: InvalidIds = "nan"
    exchange_dtype: DTypeLike | None = None
    slot_dtype: DTypeLike | None = None
    keyed: bool = False
    min_count: int = 1
    memory: Memory = "device"
    eviction: Eviction = "lru"

    def setup(self) -> None:
        def make() -> EmbeddingTables:
            return single.make_table(
                self.make_rng("params"),
                self.param_dtype,
                self.mesh,
                self.axis_name,
                self.backend,
                name="/".join(self.path) or UNNAMED,
                vocabulary_size=self.num_embeddings,
                embedding_dim=self.features,
                initializer=self.embedding_init,
                optimizer=self.optimizer,
                combiner=self.combiner,
                track_changes=self.track_changes,
                invalid_ids=self.invalid_ids,
                exchange_dtype=self.exchange_dtype,
                slot_dtype=self.slot_dtype,
                memory=self.memory,
                keyed=self.keyed,
                min_count=self.min_count,
                eviction=self.eviction,
            )

        # Unlike `param`, `variable` does not trace the initializer again on every call.
        self.embedding = self._as_declared(self.variable("params", "embedding", make).value)

    @linen.nowrap
    def _as_declared(self, tables: object) -> EmbeddingTables:
        """Parameters that another model made must not train this one by that model's rule."""
        if not isinstance(tables, EmbeddingTables):
            raise TypeError(
                f"The parameter 'embedding' is a {type(tables).__name__}, not the tables "
                "that init makes. To start from an array [V, D], pass it as embedding_init."
            )
        spec = tables.features[0].table_spec
        problem = (
            f"This Embed is {self.num_embeddings} x {self.features} with {self.optimizer}, but its "
            f"parameter is {spec.vocabulary_size} x {spec.embedding_dim} with {spec.optimizer}. "
            "Init this model, and load the weights with set_table or snx.restore."
        )
        if (spec.vocabulary_size, spec.embedding_dim) != (self.num_embeddings, self.features):
            raise ValueError(problem)
        for field in ("invalid_ids", "keyed", "min_count", "eviction"):
            if (given := getattr(spec, field)) != getattr(self, field):
                raise ValueError(
                    f"This Embed has {field}={getattr(self, field)!r}, but its parameter was made "
                    f"with {given!r}. Init this model, and load the weights with snx.restore."
                )
        if layout_of(tables).is_integer and self.optimizer is FOLLOWS_TX:
            return tables
        if self.optimizer is None and spec.optimizer is not None:
            return jax.lax.stop_gradient(tables)
        if spec.track_changes != self.track_changes or _settings(self.optimizer) != _settings(
            spec.optimizer
        ):
            return without_derivative(tables, ValueError(problem))
        return tables

    def __call__(self, inputs: Ids, *, combiner: Combiner | None = None) -> jax.Array:
        """Looks up rows.

        Args:
          inputs: an integer array, `Bags` or `RaggedBags`. -1 is padding.
          combiner: overrides the module's.

        Returns:
          A row for each id or, with a combiner, for each bag.

        Raises:
          ValueError: for an id outside the table. Under `jit` it reads as NaN instead.
        """
        rows = single.look_up(self.embedding, inputs, combiner or self.combiner, self.dtype)
        return self.promote_dtype(rows, dtype=self.dtype or COMPUTE_DTYPE, inexact=False)[0]

    def attend(self, query: ArrayInput, ids: Ids = None) -> jax.Array:
        """Gives the dot products of queries with rows, for tied weights.

        Args:
          query: `[..., D]`.
          ids: the rows to score, `[K]` for all queries or `[..., K]` for each. Without them every
            row is scored, and the gradient is dense.

        Returns:
          `[..., K]`, or `[..., V]`. Padding, unknown keys and rows without a key score -1e9.
        """
        (query,) = self.promote_dtype(query, dtype=self.dtype or COMPUTE_DTYPE)
        return single.attend(self.embedding, query, ids)

    @documented_as(EmbeddingTables.get_rows)
    def get_rows(self, ids: ArrayInput) -> jax.Array:
        return self.embedding.get_rows(single.table_name(self.embedding), ids)

    @documented_as(EmbeddingTables.top_k)
    def top_k(
        self, query: ArrayInput, k: int, *, exclude: Ids = None, allowed: ArrayInput = None
    ) -> Best:
        return self.embedding.top_k(
            single.table_name(self.embedding), query, k, exclude=exclude, allowed=allowed
        )

    @documented_as(EmbeddingTables.get_table)
    def get_table(self) -> jax.Array:
        return self.embedding.get_table(single.table_name(self.embedding))

    @documented_as(EmbeddingTables.sample)
    def sample(self, key: Key, shape: Sequence[int]) -> jax.Array | Keys:
        return self.embedding.sample(single.table_name(self.embedding), key, shape)

    @documented_as(EmbeddingTables.find)
    def find(self, keys: Ids) -> Ids:
        return self.embedding.find(single.table_name(self.embedding), keys)

    @documented_as(EmbeddingTables.keys_of)
    def keys_of(self, ids: ArrayInput) -> np.ndarray | Keys:
        return self.embedding.keys_of(single.table_name(self.embedding), ids)
