"""A set of embedding tables, as an immutable pytree."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from sparse_nnx import _meshes
from sparse_nnx._types import (
    COMPUTE_DTYPE,
    AnyMesh,
    ArrayInput,
    AxisNames,
    BackendName,
    Combiner,
    Count,
    Key,
    PyTree,
    Stored,
    Token,
)
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.maximum import pool_maxima
from sparse_nnx.inputs.prepare import make_batch, total_invalid
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.kernels.registry import check_backend
from sparse_nnx.kernels.search import Best
from sparse_nnx.ops import by_id, checks, ordering, row_order
from sparse_nnx.ops.lookup import joint_lookup, lookup
from sparse_nnx.serving.convert import convert
from sparse_nnx.serving.top_k import checked_mask, top_k
from sparse_nnx.specs.feature import FeatureSpec, list_tables
from sparse_nnx.specs.table import check_combiner, checked_dtype
from sparse_nnx.storage.array import FLOAT32, kernel_dtype
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables import copying, initialize, keyed
from sparse_nnx.tables.callers import (
    is_inside_ema,
    is_inside_grad_check,
    refuse_inside_apply_updates,
)
from sparse_nnx.tables.grad import SparseGrad, make_grad
from sparse_nnx.tables.has_layout import HasLayout, rebuilt
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.summary import check_room, describe_exchange, summarize
from sparse_nnx.tables.writes import Writes
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import KeySpace
from sparse_nnx.vocabulary.vocabulary import Vocabulary

Combiners: TypeAlias = Combiner | Mapping[str, Combiner] | None
"""One combiner for all features, or some by feature. `None` keeps those of the specs."""

Outputs: TypeAlias = dict[str, Float[Array, "... width"]]

_WRITES_NAMES = ("invalid_writes", "written_rows", "has_written_rows", "updated_at")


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


def _linear(batch: Batch) -> Batch:
    """What to look up for a batch."""
    return batch.unpooled() if batch.combiner == "max" else batch


@jax.tree_util.register_pytree_with_keys_class
class EmbeddingTables(HasLayout):
    """The weights of some tables. Specs are static; the leaves' layout is private.

    >>> table = snx.TableSpec(name="item", vocabulary_size=10, embedding_dim=2, optimizer=None,
    ...                       initializer=snx.RowIdInitializer())
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="seen", table_spec=table)])
    >>> tables({"seen": [[1, 4], [7, -1]]})["seen"].tolist()
    [[5.0, 5.0], [7.0, 7.0]]
    """

    __slots__ = ("_stored", "_writes", "_keys")

    def __init__(
        self, layout: Layout, stored: tuple[Stored, ...], writes: Writes, keys: KeyMap | None
    ) -> None:
        self._layout, self._stored, self._writes, self._keys = layout, stored, writes, keys

    @classmethod
    def init(
        cls,
        key: Key,
        features: PyTree,
        *,
        mesh: AnyMesh | None = None,
        axis_name: AxisNames = None,
        backend: BackendName = "auto",
    ) -> "EmbeddingTables":
        """Makes the tables that `features` read.

        Args:
          key: with a table's name, it decides that table's initial values.
          features: any pytree of `FeatureSpec`. Stacks in it are kept; other tables are stacked.
          mesh: shards the rows, one shard to a device.
          axis_name: the mesh axes to shard over, by default all. Tables repeat over the others.
          backend: the kernels to use, or `"auto"` to choose by the platform being compiled for.

        Raises:
          ValueError: if two features or two different tables share a name, or for an unknown
            axis or backend.
          MemoryError: if the weights can't fit the card, or XLA's limit on pinned host memory.
          RuntimeError: if the backend is not available in this installation.
        """
        check_backend(backend)
        initializers = {name: spec.initializer for name, spec in list_tables(features).items()}
        layout = Layout(features, mesh, axis_name, backend)
        if _meshes.is_eager():
            check_room(layout, with_slots=False)
        space = layout.key_space
        return cls(
            layout,
            tuple(initialize.initial_array(s, s.storage, initializers, key) for s in layout.stacks),
            Writes.none(layout),
            None
            if space is None
            else KeyMap.empty(space, keyed.seeds_for(space, key)[:, 0].view(jnp.int32)),
        )

    @property
    def features(self) -> PyTree:
        """The features, in the container they came in, as laid out for the mesh."""
        return self._layout.features

    @property
    def invalid_writes(self) -> Count:
        """How many ids that `set_rows` was given under `jit` lay outside their table.

        The next update moves this count to the optimizer's `invalid_ids`.
        """
        return self._writes.invalid_count

    def __call__(self, ids: Mapping[str, Ids], *, combiner: Combiners = None) -> Outputs:
        """Looks up any subset of the features.

        Args:
          ids: for each feature, an integer array, `Bags` or `RaggedBags`. -1 is padding.
          combiner: overrides the specs', for all features or as a dict by feature.

        Returns:
          For each feature, an array `[..., D]`. A combiner pools the last axis of ids that have
          two or more.

        Raises:
          ValueError: for an unknown feature, or an id outside its table. Under `jit` such an id
            makes its bag NaN instead, unless its table has `invalid_ids="pad"`.
          TypeError: if ids are not integers.
        """
        return self._lookup(self._batches(ids, combiner))

    def vjp(
        self, ids: Mapping[str, Ids], *, combiner: Combiners = None
    ) -> tuple[Outputs, Callable[[Mapping[str, ArrayInput]], SparseGrad]]:
        """Looks up some features, and also gives the function that makes their gradient.

        Args:
          ids, combiner: as for a call.

        Returns:
          The outputs, and a function from a dict of their gradients to a `SparseGrad`.
        """
        batches = self._batches(ids, combiner)
        outputs = self._lookup(batches)
        token = ordering.token_after(list(outputs.values()), self._layout.backend)
        return outputs, lambda d_out: self._grad(batches, d_out, token)

    def grad(
        self,
        ids: Mapping[str, Ids],
        d_out: Mapping[str, ArrayInput],
        *,
        combiner: Combiners = None,
    ) -> SparseGrad:
        """Makes the gradient of a lookup from that of its outputs, without running the lookup.

        Args:
          ids, combiner: as for a call.
          d_out: for each feature in `ids`, the gradient of its output.

        Raises:
          ValueError: if `d_out` does not have the outputs' features and shapes.
        """
        return self._grad(self._batches(ids, combiner), d_out, jnp.uint32(0))

    def count_invalid(self, ids: Mapping[str, Ids]) -> Count:
        """How many of the ids are neither padding nor a row of their table."""
        return total_invalid(self._batches(ids, "sum", strict=False).values())

    def get_table(self, name: str) -> Float[Array, "*batch rows width"]:
        """Table `name` as an array `[V, D]`, whole on every device. Integers read as float32."""
        stack, table, stored = find_table(self, name)
        return row_order.read_logical(stack, table, stack.storage, stored)

    def set_table(self, name: str, array: ArrayInput) -> "EmbeddingTables":
        """New tables, in which table `name` holds `array`.

        Raises:
          ValueError: for an unknown table, or unless `array` has shape `[V, D]`.
        """
        index, table = self._layout.locate(name)
        stack, stored = self._layout.stacks[index], list(self._stored)
        stored[index] = row_order.write_logical(stack, table, stack.storage, stored[index], array)
        return self._with(stored=tuple(stored), writes=self._writes.after_table(stack, table))

    def get_rows(self, name: str, ids: ArrayInput) -> Float[Array, "*ids width"]:
        """Some rows of table `name`, bit for bit, in the type that `get_table` has.

        Args:
          ids: of any shape. -1 gives zeros. Others outside the table are treated as in a lookup.
        """
        stack, table, stored = find_table(self, name)
        return by_id.get_rows(stack, stack.storage, stored, make_batch(name, table, "none", ids))

    def set_rows(self, name: str, ids: ArrayInput, rows: ArrayInput) -> "EmbeddingTables":
        """New tables, with some rows replaced. It works in place under a `jit` that donates them.

        Args:
          name: the table's.
          ids: of any shape. -1 is skipped, and of repeated ids the last wins.
          rows: `[*ids.shape, D]`.

        Raises:
          ValueError: for an unknown table, a wrong shape, or a known id outside the table.

        >>> embed = snx.Embed.from_weights(np.zeros((3, 1)), optimizer=None)
        >>> embed.set_rows([2, -1, 2], [[1.0], [2.0], [3.0]])
        >>> embed.get_rows([2, 0]).tolist()
        [[3.0], [0.0]]
        """
        (index, table), stored = self._layout.locate(name), list(self._stored)
        stack, batch = self._layout.stacks[index], make_batch(name, table, "none", ids)
        stored[index] = by_id.set_rows(stack, stack.storage, stored[index], batch, rows)
        return self._with(stored=tuple(stored), writes=self._writes.after_rows(stack, batch))

    def top_k(
        self,
        name: str,
        query: ArrayInput,
        k: int,
        *,
        exclude: Ids = None,
        allowed: ArrayInput = None,
    ) -> Best:
        """The rows of table `name` with the greatest dot products, exactly.

        It scans the table in blocks, so it never holds a score for every row.

        Args:
          query: `[..., D]`.
          k: how many rows to find for each query.
          exclude: ids to leave out: `[..., E]` or, for all queries, `[E]`, padded with -1, or
            `RaggedBags` with a bag for each query. For a keyed table they are keys, and rows
            without a key are always left out.
          allowed: booleans `[V]`. Only the rows that it marks can win.

        Returns:
          Scores and ids `[..., k]`, best first. A NaN score never wins. If too few rows remain,
          -inf and -1 follow.

        Raises:
          ValueError: for an unknown table, or shapes that don't fit.

        >>> embed = snx.Embed.from_weights(np.array([[1.0], [3.0], [2.0]]), optimizer=None)
        >>> [x.tolist() for x in embed.top_k(np.ones(1), 3, exclude=[1])]
        [[2.0, 1.0, -inf], [2, 0, -1]]
        """
        stack, table, stored = find_table(self, name)
        mask = None if allowed is None else checked_mask(table, allowed)
        if self._layout.is_keyed(name):
            keys, index = self._vocabulary(name)
            mask = keys.owned_rows(index) & (True if mask is None else mask)
            exclude = None if exclude is None else keys.find([index], [exclude])[0]
        return top_k(stack, table, stored, query, k, exclude, mask)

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
        return self.vocabulary(name).find(keys)

    def keys_of(self, name: str, ids: ArrayInput) -> np.ndarray | Keys:
        """Finds the keys that own some rows of a keyed table, such as those that `top_k` gives.

        Args:
          name: the table's.
          ids: rows, in an array of any shape.

        Returns:
          Their keys, with -1 for padding and for a row that has none: int64 on the host, and `Keys`
          under `jit`.

        Raises:
          ValueError: unless the table is keyed, or for a known id outside it.
        """
        return self.vocabulary(name).keys_of(ids)

    def vocabulary(self, name: str) -> Vocabulary:
        """Gives a keyed table's vocabulary, to read its `size`, `evicted` and `refused`.

        Args:
          name: the table's.

        Returns:
          A `Vocabulary` that shares these tables' arrays.

        Raises:
          ValueError: unless the table is keyed.
        """
        return Vocabulary(*self._vocabulary(name))

    def assign(self, name: str, ids: ArrayInput, keys: ArrayInput) -> "EmbeddingTables":
        """Gives certain rows of a keyed table to certain keys, or erases the keys that own them.

        A row that is left without a key becomes zeros. One that gets a key keeps its values, so
        write those with `set_rows`.

        Args:
          name: the table's.
          ids: the rows. -1 is skipped.
          keys: a key for each, or -1 to erase the row's. Of pairs that share a row or a key, the
            last wins.

        Returns:
          The new tables.

        Raises:
          ValueError: unless the table is keyed, if the shapes differ, or for a known id outside it.
        """
        old, index = self._vocabulary(name)
        new, freed = old.assign(index, ids, keys)
        zeros = jnp.zeros((*freed.shape, self._layout.locate(name)[1].width), COMPUTE_DTYPE)
        stack, table, _ = find_table(self, name)
        writes = self._writes.after_rows(stack, make_batch(name, table, "none", ids))
        return self._with(keys=new, writes=writes).set_rows(name, freed, zeros)

    def sample(self, name: str, key: Key, shape: Sequence[int]) -> Int32[Array, "*shape"] | Keys:
        """Draws ids of a table uniformly and with replacement, as negatives for `attend`.

        Args:
          name: the table's.
          key: a JAX random key.
          shape: that of the result.

        Returns:
          Rows or, from a keyed table, `Keys` that have rows. If it has none, they are padding.

        Raises:
          ValueError: for an unknown table.
        """
        table = self._layout.locate(name)[1]
        shape = np.atleast_1d(np.asarray(shape, object)).tolist()
        if not self._layout.is_keyed(name):
            return jax.random.randint(key, shape, 0, table.rows, jnp.int32)
        keys, index = self._vocabulary(name)
        return keys.sample(index, key, shape)

    def astype(self, dtype: DTypeLike, *, backend: BackendName | None = None) -> "EmbeddingTables":
        """New tables that are stored in another type. It converts a part at a time.

        Args:
          dtype: float32, bfloat16, `jnp.int8` or `jnp.int4`. Integer tables are frozen, have a
            scale and an offset for each row, and read as float32.
          backend: replaces the backend, and lays the rows out for it.

        Raises:
          ValueError: for any other type, or if a row for an integer type is not finite. Under
            `jit` such a row reads as NaN instead.

        >>> embed = snx.Embed.from_weights(np.array([[0.0, 0.8, 30.0]]), optimizer=None)
        >>> embed.astype(jnp.int4).get_table().round().tolist()
        [[0.0, 0.0, 30.0]]
        """
        layout = self._layout.converted(checked_dtype("astype", dtype), backend)
        stored = map(convert, self._layout.stacks, layout.stacks, self._stored)
        # Training donates these tables' arrays, so the new ones must share none.
        keys = self._keys and KeyMap(
            cast(KeySpace, layout.key_space), jax.tree.map(jnp.copy, self._keys.arrays)
        )
        return type(self)(layout, tuple(stored), Writes.none(layout), keys)

    def partition_specs(self) -> "EmbeddingTables":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        specs = [stack.batched_spec(len(self._batch_shape)) for stack in self._layout.stacks]
        writes = Writes.specs(self._layout, len(self._batch_shape))
        return self._with(
            stored=tuple(specs), writes=writes, keys=self._keys and self._keys.partition_specs()
        )

    def summary(self, ids: Mapping[str, Ids] | None = None) -> str:
        """Describes the stacks: their tables, bytes on each device, padding and backend.

        Args:
          ids: a batch, as for a call, or the same with `jax.ShapeDtypeStruct`s for arrays. With it,
            the text also has each feature's route between the devices, and the bytes that a device
            sends in a step under `jit`. For values those are exact. For shapes they are the most,
            unless ids crowd onto a shard.

        Returns:
          Several lines of text.
        """
        text = summarize(self._layout, math.prod(self._batch_shape))
        if ids is None:
            return text

        def flat(ids: Mapping[str, Ids]) -> dict[str, Batch]:
            return {k: _linear(x).flat() for k, x in self._batches(ids, None, strict=False).items()}

        are_shapes = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(ids))
        batches = jax.eval_shape(flat, ids) if are_shapes else flat(ids)
        return f"{text}\n{describe_exchange(self._layout, batches)}"

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError("Tables are stored packed. Read one as an array with get_table().")

    __iter__ = None  # Or Python would take `__getitem__` for a way to iterate.

    def __jax_array__(self) -> Array:
        if not is_inside_ema():
            raise TypeError(
                "EmbeddingTables are a pytree, not an array. Copy them with jax.tree.map(jnp.copy, "
                "tables), read one with get_table(), and train them with snx.Optimizer."
            )
        if self._layout.is_integer:
            checks.refuse_integers("averaged")
        return copying.placeholder_array(self)

    def __reduce__(self) -> tuple[object, ...]:
        children, static = self.tree_flatten()
        return rebuilt, (type(self), static, children)

    def __repr__(self) -> str:
        return self.summary()

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._layout.stacks[0].storage.batch_shape(self._stored[0])

    def _with(self, **changes: Any) -> "EmbeddingTables":
        names = ("layout", "stored", "writes", "keys")
        return type(self)(**{name: getattr(self, f"_{name}") for name in names} | changes)

    def _vocabulary(self, name: str) -> tuple[KeyMap, int]:
        index = self._layout.vocabulary_index(name)
        return cast(KeyMap, self._keys), index

    def _batches(
        self, ids: Mapping[str, Ids], combiner: Combiners, strict: bool = True
    ) -> dict[str, Batch]:
        ids = keyed.with_rows(self._layout, self._keys, ids)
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
            batch = make_batch(key, table, chosen, given, strict)
            batches[key] = batch.replace(dtype=kernel_dtype(feature.dtype))
            checks.check_ids(self._layout.stacks[index], batches[key].ids)
        return batches

    def _lookup(self, batches: Mapping[str, Batch]) -> Outputs:
        keys_by_stack: dict[int, list[str]] = {}
        for key, batch in batches.items():
            keys_by_stack.setdefault(self._layout.locate(batch.table.name)[0], []).append(key)
        outputs, stacks, operands = {}, [], []
        for index, keys in (groups := sorted(keys_by_stack.items())):
            stacks.append(stack := self._layout.stacks[index])
            checks.check_stored(stack, stack.storage, self._stored[index])
            operands.append((self._stored[index], [_linear(batches[key]) for key in keys]))
        for (_, keys), pooled in zip(
            groups, joint_lookup(stacks, operands, primal=True), strict=True
        ):
            for key, x in zip(keys, pooled, strict=True):
                x = pool_maxima(batches[key], x) if batches[key].combiner == "max" else x
                shape = _output_shape(feature := self._layout.feature(key), batches[key])
                x = x.astype(batches[key].dtype if feature.dtype is None else feature.dtype)
                outputs[key] = x if x.shape == shape else x[..., : shape[-1]].reshape(shape)
        return {key: outputs[key] for key in batches}

    def _grad(
        self, batches: Mapping[str, Batch], d_out: Mapping[str, ArrayInput], token: Token
    ) -> SparseGrad:
        if not isinstance(d_out, Mapping) or set(d_out) != set(batches):
            given = list(d_out) if isinstance(d_out, Mapping) else type(d_out).__name__
            raise ValueError(
                f"d_out must be a dict with the features {list(batches)}; got {given}."
            )
        sparse = []
        for key, batch in batches.items():
            shape = _output_shape(self._layout.feature(key), batch)
            values = jnp.asarray(d_out[key])
            values = values.astype(
                FLOAT32 if batch.combiner == "max" else kernel_dtype(values.dtype)
            )
            if values.shape != shape:
                raise ValueError(
                    f"Feature {key!r}: d_out has shape {values.shape}, but the output has {shape}."
                )
            if shape != batch.pooled_shape:
                cut = [(0, 0)] * (len(shape) - 1) + [(0, batch.table.width - shape[-1])]
                values = jnp.pad(values, cut).reshape(batch.pooled_shape)
            if batch.combiner == "max":
                stack, _, stored = find_table(self, batch.table.name)
                (rows,) = lookup(stack, stored, [_linear(batch)], primal=True)
                (values,) = jax.vjp(functools.partial(pool_maxima, batch), rows)[1](values)
            sparse.append(SparseTerm(_linear(batch), values))
        return make_grad(self._layout, Terms(tuple(sparse)), token)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Layout]:
        # `jax.grad` refuses integer leaves before it starts, though it handles them well.
        keys = None if self._keys is None or is_inside_grad_check() else self._keys
        return (*self._stored, *self._writes, keys), self._layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], Layout]:
        names = [*(stack.key for stack in self._layout.stacks), *_WRITES_NAMES, "keys"]
        keys = map(jax.tree_util.DictKey, names)
        return list(zip(keys, self.tree_flatten()[0], strict=True)), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple[PyTree, ...]) -> "EmbeddingTables":
        refuse_inside_apply_updates()
        *stored, invalid, marks, any_marks, updated_at, keys = children
        return cls(layout, tuple(stored), Writes(invalid, marks, any_marks, updated_at), keys)


def find_table(tables: EmbeddingTables, name: str) -> tuple[Stack, Table, Stored]:
    """A table's stack, its place there, and the stack's weights, without a gradient if frozen."""
    index, table = tables._layout.locate(name)
    stack, stored = tables._layout.stacks[index], tables._stored[index]
    return stack, table, stored if stack.optimizer else jax.lax.stop_gradient(stored)


def look_up_as(
    tables: EmbeddingTables, name: str, ids: Ids, combiner: Combiner | None, dtype: DTypeLike | None
) -> Array:
    """One feature's output: in bfloat16 if that is `dtype`, and otherwise in float32."""
    batch = tables._batches({name: ids}, combiner)[name]
    return tables._lookup({name: batch.replace(dtype=kernel_dtype(dtype))})[name]


def candidates_of(tables: EmbeddingTables, name: str, ids: Ids) -> tuple[Stack, Stored, Batch]:
    """For `attend`: a feature's stack, its weights, and a batch with a bag for each id."""
    batch = tables._batches({name: ids}, "none")[name]
    index = tables._layout.locate(batch.table.name)[0]
    return tables._layout.stacks[index], tables._stored[index], batch
