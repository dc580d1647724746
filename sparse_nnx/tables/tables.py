"""A set of embedding tables, as an immutable pytree."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from sparse_nnx.inputs.batch import Batch, SparseTerm
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.kernels.registry import check_backend
from sparse_nnx.ops import logical, ordering
from sparse_nnx.ops.lookup import lookup
from sparse_nnx.specs.feature import FeatureSpec, list_tables
from sparse_nnx.specs.table import check_combiner
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Layout, Stack, Table
from sparse_nnx.tables import initialize
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.summary import summarize

Combiner = str | Mapping[str, str] | None
Outputs = dict[str, jax.Array]


def total_invalid(batches: Any) -> jax.Array:
    """The number of invalid ids in some batches, over all devices."""
    counts = [batch.count_invalid() for batch in batches]
    counts = [jax.lax.psum(n, tuple(sorted(meshes.varying(n)))) for n in counts]
    return sum(counts, jnp.int32(0))


def _output_shape(feature: FeatureSpec, batch: Batch) -> tuple[int, ...]:
    *leading, width = batch.pooled_shape
    if not feature.output_shape:
        return *leading, width
    middle = tuple(feature.output_shape[1:-1])
    if middle and len(leading) == 1:
        if leading[0] % math.prod(middle):
            raise ValueError(
                f"Feature {feature.name!r}: {leading[0]} bags can't be folded into output_shape "
                f"{feature.output_shape}. Give a multiple of {math.prod(middle)}."
            )
        leading = [leading[0] // math.prod(middle), *middle]
    return *leading, feature.output_shape[-1]


@jax.tree_util.register_pytree_with_keys_class
class EmbeddingTables:
    """The weights of some tables. Specs are static; the leaves' layout is private.

    >>> table = snx.TableSpec(name="item", vocabulary_size=10, embedding_dim=2, optimizer=None,
    ...                       initializer=snx.RowIdInitializer())
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="seen", table_spec=table)])
    >>> tables({"seen": [[1, 4], [7, -1]]})["seen"].tolist()
    [[5.0, 5.0], [7.0, 7.0]]
    """

    __slots__ = ("_layout", "_stored", "__weakref__")

    def __init__(self, layout: Layout, lines: tuple[Any, ...]) -> None:
        self._layout, self._stored = layout, lines

    @classmethod
    def init(
        cls,
        key: jax.Array,
        features: Any,
        *,
        mesh: Any = None,
        axis_name: str | tuple[str, ...] | None = None,
        backend: str = "auto",
    ) -> "EmbeddingTables":
        """Makes the tables that `features` read.

        Args:
          key: with a table's name, it decides that table's initial values.
          features: any pytree of `FeatureSpec`. Stacks in it are kept; other tables are stacked.
          mesh: shards the rows, one shard to a device.
          axis_name: the mesh axes to shard over, by default all. Tables repeat over the others.
          backend: `"xla"`, `"cpu"`, `"tpu"`, `"sparsecore"`, `"interpret"`, or `"auto"` to choose
            by the platform being compiled for.
        """
        check_backend(backend)
        initializers = {name: spec.initializer for name, spec in list_tables(features).items()}
        layout = Layout(features, mesh, axis_name, backend)
        return cls(
            layout, tuple(initialize.initial_array(s, initializers, key) for s in layout.stacks)
        )

    @property
    def features(self) -> Any:
        """The features, in the container they came in, as laid out for the mesh."""
        return self._layout.features

    def __call__(self, ids: Mapping[str, Any], *, combiner: Combiner = None) -> Outputs:
        """Looks up `{feature: ids}`, for any subset of the features.

        `combiner` overrides the specs', for all features or as a dict by feature.
        """
        return self._lookup(self._batches(ids, combiner))

    def vjp(
        self, ids: Mapping[str, Any], *, combiner: Combiner = None
    ) -> tuple[Outputs, Callable[[Mapping[str, Any]], SparseGrad]]:
        """The lookup, and a function from the outputs' gradients to a `SparseGrad`."""
        batches = self._batches(ids, combiner)
        outputs = self._lookup(batches)
        token = ordering.token(list(outputs.values()))
        return outputs, lambda d_out: self._grad(batches, d_out, token)

    def grad(
        self, ids: Mapping[str, Any], d_out: Mapping[str, Any], *, combiner: Combiner = None
    ) -> SparseGrad:
        """The gradient for outputs' gradients `d_out`, without a lookup."""
        return self._grad(self._batches(ids, combiner), d_out, jnp.uint32(0))

    def count_invalid(self, ids: Mapping[str, Any]) -> jax.Array:
        """How many of the ids are neither padding nor a row of their table."""
        return total_invalid(self._batches(ids, "sum", strict=False).values())

    def get_table(self, name: str) -> jax.Array:
        """Table `name` as an array `[V, D]`, whole on every device."""
        return logical.get_logical(*self._differentiable(name))

    def set_table(self, name: str, array: Any) -> "EmbeddingTables":
        """New tables, in which table `name` holds `array`, of shape `[V, D]`."""
        index, table = self._layout.locate(name)
        stack, lines = self._layout.stacks[index], list(self._stored)
        rows = logical.rows_from_array(stack, table, array)
        lines[index] = logical.write_array(stack, table, lines[index], rows)
        return type(self)(self._layout, tuple(lines))

    @property
    def _batch_axes(self) -> int:
        """How many leading axes `vmap` added. Leaves that are no arrays count as having none."""
        return getattr(self._stored[0], "ndim", 2) - 2

    def partition_specs(self) -> "EmbeddingTables":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        specs = (stack.batched_spec(self._batch_axes) for stack in self._layout.stacks)
        return type(self)(self._layout, tuple(specs))

    def summary(self) -> str:
        """The stacks, with their tables, bytes per device, padding and backend."""
        return summarize(self._layout)

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError("Tables are stored packed. Read one as an array with get_table().")

    __iter__ = None  # Or Python would take `__getitem__` for a way to iterate.

    def __repr__(self) -> str:
        return self.summary()

    def _differentiable(self, name: str) -> tuple[Stack, Table, jax.Array]:
        """Where a table is, with no gradient through its lines if it is frozen."""
        index, table = self._layout.locate(name)
        stack, lines = self._layout.stacks[index], self._stored[index]
        return stack, table, lines if stack.optimizer else jax.lax.stop_gradient(lines)

    def _batches(self, ids: Any, combiner: Combiner, strict: bool = True) -> dict[str, Batch]:
        if not isinstance(ids, Mapping):
            raise TypeError(
                f"Ids go in a dict by feature, as in tables({{'name': ids}}); got a "
                f"{type(ids).__name__}."
            )
        overrides = combiner if isinstance(combiner, Mapping) else dict.fromkeys(ids, combiner)
        for key in overrides:
            self._layout.feature(key)
        batches = {}
        for key, given in ids.items():
            feature = self._layout.feature(key)
            choices = (overrides.get(key), feature.combiner, feature.table_spec.combiner)
            chosen = next(choice for choice in choices if choice is not None)
            check_combiner(f"Feature {key!r}", chosen)
            index, table = self._layout.locate(feature.table_spec.name)
            batches[key] = make_batch(key, table, chosen, given, strict)
            meshes.check_manual(self._layout.stacks[index], batches[key].ids)
        return batches

    def _lookup(self, batches: Mapping[str, Batch]) -> Outputs:
        outputs: dict[str, Any] = dict.fromkeys(batches)
        for stack, lines in zip(self._layout.stacks, self._stored, strict=True):
            if keys := [key for key, batch in batches.items() if batch.table in stack.tables]:
                meshes.check_stored(stack, lines)
                pooled = lookup(stack, lines, [batches[key] for key in keys], quantized=True)
                for key, rows in zip(keys, pooled, strict=True):
                    shape = _output_shape(self._layout.feature(key), batches[key])
                    outputs[key] = (
                        rows if rows.shape == shape else rows[..., : shape[-1]].reshape(shape)
                    )
        return outputs

    def _grad(self, batches: Mapping[str, Batch], d_out: Any, token: jax.Array) -> SparseGrad:
        if not isinstance(d_out, Mapping) or set(d_out) != set(batches):
            given = list(d_out) if isinstance(d_out, Mapping) else type(d_out).__name__
            raise ValueError(
                f"d_out must be a dict with the features {list(batches)}; got {given}."
            )
        sparse = []
        for key, batch in batches.items():
            shape = _output_shape(self._layout.feature(key), batch)
            values = jnp.asarray(d_out[key], jnp.float32)
            if values.shape != shape:
                raise ValueError(
                    f"Feature {key!r}: d_out has shape {values.shape}, but the output has {shape}."
                )
            if shape != batch.pooled_shape:
                cut = [(0, 0)] * (len(shape) - 1) + [(0, batch.table.width - shape[-1])]
                values = jnp.pad(values, cut).reshape(batch.pooled_shape)
            sparse.append(SparseTerm(batch, values))
        return SparseGrad._of(self._layout, sparse, [], token)

    def tree_flatten(self) -> tuple[Any, Layout]:
        return self._stored, self._layout

    def tree_flatten_with_keys(self) -> tuple[Any, Layout]:
        keys = (jax.tree_util.DictKey(stack.key) for stack in self._layout.stacks)
        return list(zip(keys, self._stored, strict=True)), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, lines: Any) -> "EmbeddingTables":
        return cls(layout, tuple(lines))
