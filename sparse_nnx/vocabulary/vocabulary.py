"""The public vocabulary."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import Array

from sparse_nnx import _checks
from sparse_nnx._meshes import table_axes
from sparse_nnx._types import PADDING, AnyMesh, ArrayInput, AxisNames, Count, Eviction
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.vocabulary import forms
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.space import Entry, KeyArrays, KeySpace, check_eviction


@jax.tree_util.register_pytree_with_keys_class
class Vocabulary:
    """Maps keys to distinct rows in `[0, capacity)`. It is an immutable pytree.

    A keyed table has one of its own, so this is for mapping keys to anything else. Its methods take
    the result of `as_keys` or, outside `jit`, what that takes. For `Bags` or `RaggedBags` of keys,
    they give the same bags of ids. Make one with `Vocabulary.init`.

    >>> vocabulary = snx.Vocabulary.init(100, min_count=2)
    >>> vocabulary, ids, fresh = vocabulary.admit(snx.as_keys(["tea", "coffee", "tea"]))
    >>> ids.tolist(), vocabulary.find(["tea", "milk"]).tolist(), int(vocabulary.size)
    ([0, -1, 0], [0, -1], 1)
    """

    def __init__(self, keys: KeyMap, index: int) -> None:
        self._keys, self._index = keys, index

    @classmethod
    def init(
        cls,
        capacity: int,
        *,
        min_count: int = 1,
        eviction: Eviction = "lru",
        mesh: AnyMesh | None = None,
        axis_name: AxisNames = None,
    ) -> "Vocabulary":
        """Makes an empty vocabulary, which takes 31.5 bytes for each row, or 37.3 with `"lfu"`.

        Args:
          capacity: the number of rows.
          min_count: how often a key must be seen before it gets one.
          eviction: as for `TableSpec`.
          mesh, axis_name: as for `EmbeddingTables.init`. The rows don't depend on them.

        Returns:
          The vocabulary.

        Raises:
          ValueError: unless `capacity` and `min_count` are positive, and the capacity is below
            2^31.
        """
        capacity = _checks.integer("Vocabulary", "capacity", capacity)
        min_count = _checks.integer("Vocabulary", "min_count", min_count)
        check_eviction("Vocabulary", eviction)
        entry = Entry("vocabulary", capacity, min_count, eviction)
        space = KeySpace.of([entry], mesh, table_axes(mesh, axis_name), "auto")
        return cls(KeyMap.empty(space, jnp.zeros(1, jnp.int32)), 0)

    @property
    def capacity(self) -> int:
        """How many rows it can give out."""
        return self._keys.space.entries[self._index].capacity

    @property
    def size(self) -> Count:
        """How many keys have rows."""
        return self._keys.counters.size[..., self._index]

    @property
    def evicted(self) -> Count:
        """How many keys have lost their rows, to make room for others."""
        return self._keys.counters.evicted[..., self._index]

    @property
    def refused(self) -> Count:
        """How many keys reached `min_count` but got no row, summed over the calls of `admit`."""
        return self._keys.counters.refused[..., self._index]

    @property
    def forgotten(self) -> Count:
        """How many counts of keys below `min_count` were dropped, for lack of spare cells."""
        return self._keys.counters.forgotten[..., self._index]

    def find(self, keys: Ids) -> Ids:
        """Looks keys up, without admitting any.

        Args:
          keys: an array of keys, or bags of them.

        Returns:
          The row of each key in the same form, with -1 for a key that has none.
        """
        return self._keys.find([self._index], [keys])[0]

    def admit(self, keys: Ids) -> tuple["Vocabulary", Ids, Array]:
        """Gives a row to each key that has now been seen `min_count` times, repeats included.

        Where there is no room, other keys lose their rows as `eviction` says, but never one of this
        batch. It works in place under a `jit` that donates it.

        Args:
          keys: an array of keys, or bags of them.

        Returns:
          The new vocabulary; `find(keys)` in it; and `fresh`, which has those ids where a row was
          newly given, and otherwise -1. Pass that to `reset_rows`.
        """
        own = self._keys.with_counters(last_update=self._keys.counters.now)
        own, _, (was_known,) = own.admit([self._index], [keys])
        ids = (new := Vocabulary(own, self._index)).find(keys)
        return new, ids, jnp.where(was_known, PADDING, forms.ids_of(ids))

    def assign(self, ids: ArrayInput, keys: ArrayInput) -> "Vocabulary":
        """Maps each key to the row given for it, for example to mirror a trainer's vocabulary.

        Args:
          ids: the rows. -1 is skipped.
          keys: a key for each, or -1 to free the row. Of pairs that share a row or a key, the last
            wins.

        Returns:
          A vocabulary in which those rows belong to those keys, and to no earlier owner.

        Raises:
          ValueError: if the shapes differ, or for a known id outside the capacity.
        """
        return Vocabulary(self._keys.assign(self._index, ids, keys)[0], self._index)

    def keys_of(self, ids: ArrayInput) -> np.ndarray | Keys:
        """Finds the keys that own some rows.

        Args:
          ids: rows, in an array of any shape.

        Returns:
          Their keys, with -1 for padding and for a row that has none: int64 on the host, and `Keys`
          under `jit`.

        Raises:
          ValueError: for a known id outside the capacity.
        """
        return self._keys.keys_of(self._index, ids)

    def partition_specs(self) -> "Vocabulary":
        """Returns this pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        return Vocabulary(self._keys.partition_specs(), self._index)

    def __repr__(self) -> str:
        space = self._keys.space
        mesh = "" if space.mesh is None else f", split over {space.axes}"
        entry = space.entries[self._index]
        settings = f"min_count={entry.min_count}, eviction={entry.eviction!r}"
        return f"Vocabulary(capacity={self.capacity}, {settings}{mesh})"

    def tree_flatten(self) -> tuple[tuple[KeyMap], int]:
        return (self._keys,), self._index

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, KeyMap]], int]:
        return [(jax.tree_util.DictKey("keys"), self._keys)], self._index

    @classmethod
    def tree_unflatten(cls, index: int, children: tuple[KeyMap]) -> "Vocabulary":
        return cls(*children, index)


def key_map_of(vocabulary: Vocabulary) -> tuple[KeyMap, int]:
    """The map that holds a vocabulary, and its index there."""
    return vocabulary._keys, vocabulary._index


def _to_state_dict(vocabulary: Vocabulary) -> dict[str, Array]:
    """The arrays, under names that tell how they are laid out."""
    keys, entries = vocabulary._keys, vocabulary._keys.space.entries
    sizes = [(entry.capacity, entry.eviction, entry.rotation) for entry in entries]
    layout = f"{keys.space.buckets.shards}x{sizes}[{vocabulary._index}]"
    return {f"{name}@{layout}": x for name, x in keys.arrays._asdict().items()}


def _from_state_dict(own: Vocabulary, given: Mapping[str, Array]) -> Vocabulary:
    if set(given) != set(names := _to_state_dict(own)):
        raise ValueError(
            f"{own} can't take the values of {list(given)}. Use snx.save and snx.restore."
        )
    arrays = KeyArrays(*(jnp.asarray(given[name]) for name in names))
    return Vocabulary(KeyMap(own._keys.space, arrays), own._index)


serialization.register_serialization_state(Vocabulary, _to_state_dict, _from_state_dict)
