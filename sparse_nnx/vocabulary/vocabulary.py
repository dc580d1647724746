"""The public vocabulary."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import Array
from jax.experimental import multihost_utils
from jaxtyping import Bool, Int32

from sparse_nnx import _checks, _meshes
from sparse_nnx._arrays import round_up
from sparse_nnx._meshes import mesh_for_pickle, table_axes, unpickled_mesh
from sparse_nnx._types import PADDING, AnyMesh, ArrayInput, AxisNames, BackendName, Count, Stored
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import check_size
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.kernels.buckets import PLACES, WIDTH
from sparse_nnx.ops import checks
from sparse_nnx.ops.row_order import constant_array, replicated_zeros
from sparse_nnx.storage.stack import MAX_ROWS, Stack, StoredArray, Table, count_shards
from sparse_nnx.tables.loading import to_state_dict
from sparse_nnx.vocabulary import forms, gaps, operations
from sparse_nnx.vocabulary.placing import ROWS_A_BUCKET, Counters

BUCKETS = "buckets"
_LINES_A_PART = 2**15


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static part of a vocabulary."""

    capacity: int
    min_count: int
    mesh: AnyMesh | None
    axes: tuple[str, ...]
    backend: BackendName

    @functools.cached_property
    def stack(self) -> Stack:
        """The buckets, as a table of integers."""
        count = max(2, -(-self.capacity // ROWS_A_BUCKET))
        shard_rows = round_up(-(-count // count_shards(self.mesh, self.axes)), 2)
        table = Table("vocabulary", count, WIDTH, 0, shard_rows, 0, None)
        return Stack(
            table.name,
            (table,),
            None,
            self.backend,
            mesh=self.mesh,
            axes=self.axes,
            dtype=np.dtype(np.int32),
        )

    @property
    def rows(self) -> Table:
        """The rows that it gives out, as a table against which to check ids."""
        return Table("vocabulary", self.capacity, 1, 0, self.capacity, 0, None)

    def __reduce__(self) -> tuple[object, ...]:
        fields = self.capacity, self.min_count, mesh_for_pickle(self.mesh), self.axes, self.backend
        return _unpickle, fields


def _unpickle(
    capacity: int, min_count: int, mesh: tuple, axes: tuple[str, ...], backend: BackendName
) -> Settings:
    return Settings(capacity, min_count, unpickled_mesh(*mesh), axes, backend)


@jax.tree_util.register_pytree_with_keys_class
class Vocabulary:
    """Gives keys rows in `[0, capacity)`. Two keys never share one. It is an immutable pytree.

    Its methods take the result of `as_keys` or, outside `jit`, what that takes. For `Bags` or
    `RaggedBags` of keys, they give the same bags of ids.

    >>> vocabulary = snx.Vocabulary.init(100, min_count=2)
    >>> vocabulary, ids, fresh = vocabulary.admit(snx.as_keys(["tea", "coffee", "tea"]))
    >>> ids.tolist(), vocabulary.find(["tea", "milk"]).tolist(), int(vocabulary.size)
    ([0, -1, 0], [0, -1], 1)
    """

    def __init__(self, settings: Settings, buckets: Stored, counters: Int32[Array, " n"]) -> None:
        self._settings, self._buckets, self._counters = settings, buckets, counters

    @classmethod
    def init(
        cls,
        capacity: int,
        *,
        min_count: int = 1,
        mesh: AnyMesh | None = None,
        axis_name: AxisNames = None,
    ) -> "Vocabulary":
        """An empty vocabulary, which takes 23.4 bytes a row.

        Args:
          capacity: the number of rows.
          min_count: how often a key must be seen before it gets one.
          mesh, axis_name: as for `EmbeddingTables.init`. The rows don't depend on them.
        """
        return empty(checked_settings(capacity, min_count, mesh, axis_name, "auto"))

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def size(self) -> Count:
        """How many keys have rows."""
        return self._counted.size

    @property
    def evicted(self) -> Count:
        """How many keys have lost their row to another."""
        return self._counted.evicted

    @property
    def refused(self) -> Count:
        """How many keys were due a row when there was no room, once for each call."""
        return self._counted.refused

    def find(self, keys: Ids) -> Ids:
        """The row of each key, and -1 for one that has none."""
        found = self._checked(keys)
        if 0 in found.shape:
            return forms.holding(keys, found.low)
        return forms.holding(keys, operations.find(self._settings.stack, self._buckets, found)[0])

    def admit(self, keys: Ids) -> tuple["Vocabulary", Ids, Array]:
        """Gives a row to each key that has now been seen `min_count` times, repeats included.

        Where there is no room, the key that was seen least recently among up to 32 candidates loses
        its row, but never one of this batch. It works in place under a `jit` that donates it.

        Returns:
          The new vocabulary; `find(keys)` in it; and `fresh`, which has those ids where a row was
          newly given, and otherwise -1. Pass that to `reset_rows`.
        """
        found, settings = self._checked(keys), self._settings
        checks.check_vma()
        if 0 in found.shape:
            return self, forms.holding(keys, found.low), found.low
        *arrays, ids, fresh = operations.admit(
            settings.stack,
            self._buckets,
            self._counters,
            found,
            capacity=settings.capacity,
            min_count=settings.min_count,
        )
        return Vocabulary(settings, *arrays), forms.holding(keys, ids), fresh

    def assign(self, ids: ArrayInput, keys: ArrayInput) -> "Vocabulary":
        """A vocabulary in which those rows belong to those keys, and to no earlier owner.

        It is for a copy that follows a trainer, and reads every bucket. An id of -1 is skipped, a
        key of -1 frees its row, and of pairs that share a row or a key the last wins.

        Raises:
          ValueError: if the shapes differ, or for a known id outside the capacity.
        """
        found, settings = self._checked(keys), self._settings
        checks.check_vma()
        ids = make_batch("ids", settings.rows, "none", ids).ids[..., 0]
        if ids.shape != found.shape:
            raise ValueError(f"assign takes a key for each id, got {found.shape} for {ids.shape}.")
        if not ids.size:
            return self
        found = jax.tree.map(lambda x: _meshes.varying_like(x, ids), found)
        operands = self._buckets, self._counters, found, ids
        arrays = operations.assign(settings.stack, *operands, capacity=self.capacity)
        return _with_gaps(Vocabulary(settings, *arrays))

    def keys_of(self, ids: ArrayInput) -> np.ndarray:
        """The keys of rows, as int64, with -1 for padding and for a row that has none.

        It runs on the host and reads every bucket, so ask for many rows at once.
        """
        if any(isinstance(x, jax.core.Tracer) for x in (ids, self._buckets)):
            raise TypeError("keys_of runs on the host: call it outside jit.")
        stack, buckets = self._settings.stack, jnp.asarray(self._buckets)
        checks.check_stored(stack, stack.storage, buckets)
        ids = np.asarray(make_batch("ids", self._settings.rows, "none", ids).ids)[..., 0]
        states, back = np.unique(ids + 1, return_inverse=True)
        found = np.full((2, len(states)), PADDING, np.int32)
        with jax.set_mesh(None):
            for shard in (x.data for x in buckets.addressable_shards if x.replica_id == 0):
                for first in range(0, len(shard), _LINES_A_PART):
                    part = np.asarray(shard[first : first + _LINES_A_PART]).reshape(-1, 4, PLACES)
                    bucket, place = np.nonzero(np.isin(part[:, 2], states[states > 0]))
                    which = np.searchsorted(states, part[bucket, 2, place])
                    found[:, which] = part[bucket, :2, place].T
        if not buckets.is_fully_addressable:  # At most one host has each key.
            found = np.bitwise_and.reduce(multihost_utils.process_allgather(found))
        return np.asarray(Keys(*found))[back].reshape(ids.shape)

    def partition_specs(self) -> "Vocabulary":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        stack = self._settings.stack
        spec = stack.batched_spec(len(stack.storage.batch_shape(self._buckets)))
        return self.tree_unflatten(self._settings, (spec, jax.P()))

    def __repr__(self) -> str:
        settings = self._settings
        mesh = "" if settings.mesh is None else f", split over {settings.axes}"
        return f"Vocabulary(capacity={settings.capacity}, min_count={settings.min_count}{mesh})"

    @property
    def _counted(self) -> Counters:
        return gaps.counters_in(self._counters)

    def _checked(self, keys: Ids) -> Keys:
        stack, found = self._settings.stack, forms.keys_in_use(keys)
        check_size(2 * found.low.size)
        checks.check_stored(stack, stack.storage, self._buckets)
        checks.check_ids(stack, found)
        return found

    def tree_flatten(self) -> tuple[tuple[Stored, Array], Settings]:
        return (self._buckets, self._counters), self._settings

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], Settings]:
        names = map(jax.tree_util.DictKey, (self._settings.stack.key, "counters"))
        return list(zip(names, self.tree_flatten()[0], strict=True)), self._settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, children: tuple) -> "Vocabulary":
        return cls(settings, *children)


def checked_settings(
    capacity: int, min_count: int, mesh: AnyMesh | None, axis_name: AxisNames, backend: BackendName
) -> Settings:
    """`backend` is that of a table beside it. Only `cpu` and `cuda` have a kernel for keys."""
    if (capacity := _checks.integer("Vocabulary", "capacity", capacity)) >= MAX_ROWS:
        raise ValueError(f"Vocabulary: ids are int32, so capacity must be below {MAX_ROWS:,}.")
    min_count = min(_checks.integer("Vocabulary", "min_count", min_count), MAX_ROWS)
    backend = backend if backend in ("auto", "cpu", "cuda") else "xla"
    return Settings(capacity, min_count, mesh, table_axes(mesh, axis_name), backend)


def empty(settings: Settings) -> Vocabulary:
    buckets = constant_array(settings.stack, settings.stack.storage, 0)
    return Vocabulary(
        settings, buckets, replicated_zeros(settings.mesh, (gaps.length(settings.capacity),))
    )


def settings_of(vocabulary: Vocabulary) -> Settings:
    return vocabulary._settings


def time_of(vocabulary: Vocabulary) -> Count:
    """How often it has admitted keys."""
    return vocabulary._counted.now


def stored_buckets(vocabulary: Vocabulary) -> StoredArray:
    stack = vocabulary._settings.stack
    return StoredArray(stack, BUCKETS, stack.storage, vocabulary._buckets)


def owned_rows(vocabulary: Vocabulary) -> Bool[Array, " capacity"]:
    """Whether each row has a key."""
    arrays, settings = vocabulary.tree_flatten()
    return operations.owned(settings.stack, *arrays, capacity=settings.capacity)[0]


def counters_of(vocabulary: Vocabulary) -> np.ndarray:
    """What a checkpoint keeps besides the buckets."""
    return np.asarray(vocabulary._counters)[..., : len(Counters._fields)]


@jax.jit
def _find_gaps(vocabulary: Vocabulary) -> Array:
    return gaps.with_gaps(vocabulary._counters, owned_rows(vocabulary))


def _with_gaps(vocabulary: Vocabulary) -> Vocabulary:
    return Vocabulary(vocabulary._settings, vocabulary._buckets, _find_gaps(vocabulary))


def reopened(saved: Vocabulary, settings: Settings) -> Vocabulary:
    """A whole vocabulary from its buckets and `counters_of`. Its capacity may now be greater."""
    (buckets, counters), old = saved.tree_flatten()
    if old.stack.storage.batch_shape(buckets):
        return jax.vmap(lambda x: reopened(x, settings))(saved)
    if settings.capacity != old.capacity:
        new = constant_array(settings.stack, settings.stack.storage, 0)
        buckets, counters = operations.rehash(
            settings.stack, new, buckets, counters, source=old.stack
        )
    return _with_gaps(Vocabulary(settings, buckets, counters))


def _from_state_dict(own: Vocabulary, given: Mapping[str, Array]) -> Vocabulary:
    if set(given) != set(keys := (own._settings.stack.key, "counters")):
        raise ValueError(
            f"{own} can't take the values of {list(given)}. Use snx.save and snx.restore."
        )
    return Vocabulary(own._settings, *(jnp.asarray(given[key]) for key in keys))


def adopt(own: Vocabulary, given: Vocabulary | Mapping[str, Array]) -> Vocabulary:
    """The keys of another vocabulary, or of its state dict, with the settings of `own`."""
    if isinstance(given, Vocabulary) and given._settings == own._settings:
        return given
    if isinstance(given, Vocabulary) and given.capacity != own.capacity:
        raise ValueError(f"{own} can't take the keys of {given}. Use snx.save and snx.restore.")
    return _from_state_dict(own, serialization.to_state_dict(given))


serialization.register_serialization_state(Vocabulary, to_state_dict, _from_state_dict)
