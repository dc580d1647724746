"""A set of embedding tables, as an immutable pytree."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from sparse_nnx import _meshes
from sparse_nnx._arrays import over_members
from sparse_nnx._types import AnyMesh, ArrayInput, AxisNames, BackendName, Count, Key, PyTree
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch, total_invalid
from sparse_nnx.kernels.registry import check_backend
from sparse_nnx.kernels.search import Best
from sparse_nnx.ops import by_id, ordering, row_order
from sparse_nnx.serving.convert import convert
from sparse_nnx.serving.export import iter_rows
from sparse_nnx.serving.top_k import checked_mask, top_k
from sparse_nnx.specs.feature import list_tables
from sparse_nnx.specs.initializers import Pretrained
from sparse_nnx.specs.table import checked_dtype
from sparse_nnx.storage.stack import WEIGHTS, StoredArray
from sparse_nnx.tables import editing, initialize, lookups, stepping
from sparse_nnx.tables import ledger as ledgers
from sparse_nnx.tables.data import Facade, TablesData
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.lookups import Combiners, Outputs
from sparse_nnx.tables.summary import check_room, describe_exchange, summarize
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import KeySpace
from sparse_nnx.vocabulary.vocabulary import Vocabulary


@dataclasses.dataclass
class Hooks:
    """What `nn.shims` installs, to work around callers in Flax and optax.

    Attributes:
      as_array: gives what `jnp.asarray(tables)` does, or `None` for an error.
      on_unflatten: may raise.
    """

    as_array: Callable[["EmbeddingTables"], Array | None] = lambda _: None
    on_unflatten: Callable[[], None] = lambda: None


hooks = Hooks()
_PACKED = "Tables are stored packed. Read one as an array with get_table(), or use attend()."


@jax.tree_util.register_pytree_with_keys_class
class EmbeddingTables(Facade[TablesData]):
    """The weights of some tables. Specs are static; the leaves' layout is private.

    >>> table = snx.TableSpec(name="item", vocabulary_size=10, embedding_dim=2, optimizer=None,
    ...                       initializer=snx.RowIdInitializer())
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="seen", table_spec=table)])
    >>> tables({"seen": [[1, 4], [7, -1]]})["seen"].tolist()
    [[5.0, 5.0], [7.0, 7.0]]
    """

    __slots__ = ()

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
        keys = seeds = None
        if layout.key_space is not None:
            seeds = editing.seeds_for(layout.key_space, key)[:, 0]
            keys = KeyMap.empty(layout.key_space, seeds.view(jnp.int32))
        weights, records = [], []
        for index, stack in enumerate(layout.stacks):
            weights.append(initialize.initial_array(stack, stack.storage, initializers, key))
            own_seeds = (
                editing.for_stack(layout, index, cast(Array, seeds)) if stack.has_keys else None
            )
            ledger = ledgers.start(stack, weights[-1], own_seeds)
            for table in stack.tables:
                initializer = initializers[table.name]
                if isinstance(initializer, Pretrained):
                    ledger = ledgers.with_sources(stack, ledger, table, initializer.array())
            records.append(ledger)
        return cls(TablesData(layout, tuple(weights), tuple(records), keys))

    @property
    def features(self) -> PyTree:
        """The features, in the container they came in, as laid out for the mesh."""
        return self._data.layout.features

    @property
    def invalid_writes(self) -> Count:
        """How many ids that `set_rows` was given under `jit` lay outside their table.

        The next update moves this count to the optimizer's `invalid_ids`.
        """
        return stepping.invalid_writes(self._data)

    def __call__(self, ids: Mapping[str, Ids], *, combiner: Combiners = None) -> Outputs:
        """Looks up any subset of the features.

        Args:
          ids: for each feature, an integer array, `Bags` or `RaggedBags`, with -1 for padding. A
            keyed table's feature takes keys, as `as_keys` and `from_columns` give.
          combiner: overrides the specs', for all features or as a dict by feature.

        Returns:
          For each feature, an array `[..., D]`. A combiner pools the last axis of ids that have
          two or more.

        Raises:
          ValueError: for an unknown feature, or an id outside its table. Under `jit` such an id
            makes its bag NaN instead, unless its table has `invalid_ids="pad"`.
          TypeError: if ids are not integers.
        """
        return lookups.look_up(self._data, lookups.batches_of(self._data, ids, combiner))

    def vjp(
        self, ids: Mapping[str, Ids], *, combiner: Combiners = None
    ) -> tuple[Outputs, Callable[[Mapping[str, ArrayInput]], SparseGrad]]:
        """Looks up some features, and also gives the function that makes their gradient.

        Args:
          ids, combiner: as for a call.

        Returns:
          The outputs, and a function from a dict of their gradients to a `SparseGrad`.
        """
        data, batches = self._data, lookups.batches_of(self._data, ids, combiner)
        outputs = lookups.look_up(data, batches)
        token = ordering.token_after(list(outputs.values()), data.layout.backend)
        for name, batch in batches.items():
            is_empty = lookups.lacks_keys(data, [batch.table.name], refuse=False)
            if is_empty is not None:
                outputs[name] = jnp.where(is_empty, jnp.nan, outputs[name])
        return outputs, lambda d_out: lookups.gradient(data, batches, d_out, token)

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
        batches = lookups.batches_of(self._data, ids, combiner)
        return lookups.gradient(self._data, batches, d_out, jnp.uint32(0))

    def count_invalid(self, ids: Mapping[str, Ids]) -> Count:
        """How many of the ids are neither padding nor a row of their table."""
        return total_invalid(lookups.batches_of(self._data, ids, "sum", strict=False).values())

    def get_table(self, name: str) -> Float[Array, "*batch rows width"]:
        """Reads a whole table, onto every device.

        Args:
          name: the table's.

        Returns:
          An array `[V, D]`. Integers read as float32.
        """
        stack, table, stored = self._data.find(name)
        return row_order.read_logical(stack, table, stack.storage, stored)

    def set_table(self, name: str, array: ArrayInput) -> "EmbeddingTables":
        """Replaces all of a table's weights. The optimizer's slots stay as they are.

        Args:
          name: the table's.
          array: `[V, D]`: an array, a PyTorch tensor or a safetensors slice. It is read in parts.

        Returns:
          The new tables.

        Raises:
          ValueError: for an unknown table, or any other shape.
        """
        return type(self)(editing.set_table(self._data, name, array, consumes=False))

    def get_rows(self, name: str, ids: ArrayInput) -> Float[Array, "*ids width"]:
        """Reads some rows of a table bit for bit, without pooling.

        Args:
          name: the table's.
          ids: row numbers, in an array of any shape. -1 gives zeros.

        Returns:
          `[*ids.shape, D]`, in the type that `get_table` has.

        Raises:
          ValueError: for an unknown table, or an id outside it. Under `jit` that reads as NaN.
        """
        stack, table, stored = self._data.find(name)
        return by_id.get_rows(stack, stack.storage, stored, make_batch(name, table, "none", ids))

    def iter_rows(self, name: str, *, raw: bool = False) -> Iterator[tuple[np.ndarray, ...]]:
        """Reads a whole table onto the host, a part at a time, in the order of its rows.

        With several hosts, all iterate together, and each gets the rows that it holds.

        Args:
          name: the table's.
          raw: for an integer table, give what is stored. A row is `codes * scale + offset`.

        Returns:
          An iterator of `(ids, rows)`, or with `raw` of `(ids, codes, scales, offsets)`. For a
          keyed table the ids are its keys, as int64, and rows without a key are left out.

        Raises:
          ValueError: for an unknown table, one with batch axes, or `raw` for a table of floats.

        >>> embed = snx.Embed.from_weights(np.array([[1.0], [3.0]]), optimizer=None)
        >>> [(ids.tolist(), rows.tolist()) for ids, rows in embed.iter_rows()]
        [([0, 1], [[1.0], [3.0]])]
        """
        stack, table, stored = self._data.find(name)
        keys_of = self.vocabulary(name).keys_of if self._data.layout.is_keyed(name) else None
        return iter_rows(StoredArray(stack, WEIGHTS, stack.storage, stored), table, keys_of, raw)

    def set_rows(self, name: str, ids: ArrayInput, rows: ArrayInput) -> "EmbeddingTables":
        """Replaces some rows of a table. The optimizer's slots stay as they are.

        Args:
          name: the table's.
          ids: row numbers, in any shape. -1 is skipped, and of repeated ids the last wins.
          rows: `[*ids.shape, D]`.

        Returns:
          The new tables. A `jit` that donates the old ones writes in place.

        Raises:
          ValueError: for an unknown table, a wrong shape, or an id outside the table. Under `jit`
            that is counted instead.

        >>> embed = snx.Embed.from_weights(np.zeros((3, 1)), optimizer=None)
        >>> embed.set_rows([2, -1, 2], [[1.0], [2.0], [3.0]])
        >>> embed.get_rows([2, 0]).tolist()
        [[3.0], [0.0]]
        """
        return type(self)(editing.set_rows(self._data, name, ids, rows, consumes=False))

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

        It scans the table in blocks, so it never holds a score for every row.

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

        >>> embed = snx.Embed.from_weights(np.array([[1.0], [3.0], [2.0]]), optimizer=None)
        >>> [x.tolist() for x in embed.top_k(np.ones(1), 3, exclude=[1])]
        [[2.0, 1.0, -inf], [2, 0, -1]]
        """
        stack, table, stored = self._data.find(name)
        mask = None if allowed is None else checked_mask(table, allowed)
        if self._data.layout.is_keyed(name):
            keys, index = self._data.vocabulary(name)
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
        return Vocabulary(*self._data.vocabulary(name))

    def assign(self, name: str, ids: ArrayInput, keys: ArrayInput) -> "EmbeddingTables":
        """Gives certain rows of a keyed table to certain keys, or erases the keys that own them.

        A row that is left without a key becomes zeros. One that gets a key keeps its values, so
        write those with `set_rows`. The slots of both start again in the next update.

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
        return type(self)(editing.assign(self._data, name, ids, keys, consumes=False))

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
        table = self._data.layout.locate(name)[1]
        shape = np.atleast_1d(np.asarray(shape, object)).tolist()
        if not self._data.layout.is_keyed(name):
            return jax.random.randint(key, shape, 0, table.rows, jnp.int32)
        keys, index = self._data.vocabulary(name)
        return keys.sample(index, key, shape)

    def astype(self, dtype: DTypeLike, *, backend: BackendName | None = None) -> "EmbeddingTables":
        """Makes a copy whose tables are stored in another type. It converts a part at a time.

        Args:
          dtype: float32, bfloat16, `jnp.int8` or `jnp.int4`. Integer tables are frozen, have a
            scale and an offset for each row, and read as float32.
          backend: replaces the backend, and lays the rows out for it.

        Returns:
          The copy, which shares no array with the original. Keys keep their rows.

        Raises:
          ValueError: for any other type, or if a row for an integer type is not finite. Under
            `jit` such a row reads as NaN instead.

        >>> embed = snx.Embed.from_weights(np.array([[0.0, 0.8, 30.0]]), optimizer=None)
        >>> embed.astype(jnp.int4).get_table().round().tolist()
        [[0.0, 0.0, 30.0]]
        """
        old = self._data
        layout = old.layout.converted(checked_dtype("astype", dtype), backend)
        weights, records = [], []
        for i, stacks in enumerate(zip(old.layout.stacks, layout.stacks, strict=True)):
            weights.append(convert(*stacks, old.weights[i]))
            record = functools.partial(ledgers.after_conversion, *stacks)
            records.append(
                over_members(record, len(old.batch_shape))(old.ledgers[i], old.weights[i])
            )
        # Training donates these tables' arrays, so the new ones must share none.
        keys = old.keys and KeyMap(
            cast(KeySpace, layout.key_space), jax.tree.map(jnp.copy, old.keys.arrays)
        )
        return type(self)(TablesData(layout, tuple(weights), tuple(records), keys))

    def partition_specs(self) -> "EmbeddingTables":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        return type(self)(self._data.specs())

    def summary(self, ids: Mapping[str, Ids] | None = None) -> str:
        """Describes the stacks and vocabularies: their bytes on each device, and their settings.

        Args:
          ids: a batch, as for a call, or the same with `jax.ShapeDtypeStruct`s for arrays. With it,
            the text also has each feature's route between the devices, and the bytes that a device
            sends in a step under `jit`. For values those are exact. For shapes they are the most,
            unless ids crowd onto a shard.

        Returns:
          Several lines of text.
        """
        text = summarize(self._data.layout, math.prod(self._data.batch_shape))
        if ids is None:
            return text

        def linear(ids: Mapping[str, Ids]) -> dict[str, Batch]:
            batches = lookups.batches_of(self._data, ids, None, strict=False)
            return {name: lookups.linear(batch) for name, batch in batches.items()}

        are_shapes = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(ids))
        batches = jax.eval_shape(linear, ids) if are_shapes else linear(ids)
        return f"{text}\n{describe_exchange(self._data.layout, batches)}"

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(_PACKED)

    __matmul__ = __rmatmul__ = __getitem__

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" {_PACKED}" if hasattr(np.ndarray, name) else ""
            raise AttributeError(f"EmbeddingTables have no attribute {name!r}.{hint}")

    __iter__ = None  # Or Python would take `__getitem__` for a way to iterate.

    def __jax_array__(self) -> Array:
        array = hooks.as_array(self)
        if array is None:
            raise TypeError(
                "EmbeddingTables are a pytree, not an array. Copy them with jax.tree.map(jnp.copy, "
                "tables), read one with get_table(), and train them with snx.Optimizer."
            )
        return array

    def __repr__(self) -> str:
        return self.summary()

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Layout]:
        data = self._data
        return (*data.weights, data.ledgers, data.keys), data.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], Layout]:
        children, layout = self.tree_flatten()
        names = [*(stack.key for stack in layout.stacks), "ledgers", "keys"]
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple[PyTree, ...]) -> "EmbeddingTables":
        hooks.on_unflatten()
        return cls(TablesData(layout, tuple(children[:-2]), *children[-2:]))
