"""The vocabularies of a set of tables, as one pytree."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx import _meshes
from sparse_nnx._meshes import ids_of_all_hosts
from sparse_nnx._types import PADDING, ArrayInput, Count, Key, PyTree
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import Batch, check_count, check_size
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.kernels.buckets import CELLS
from sparse_nnx.ops import by_id, checks
from sparse_nnx.ops.row_order import constant_array, replicated_zeros
from sparse_nnx.storage.stack import StoredArray
from sparse_nnx.vocabulary import forms, free_rows, operations
from sparse_nnx.vocabulary.operations import RowReset
from sparse_nnx.vocabulary.space import GROUP_WIDTH, Counters, KeyArrays, KeySpace

BUCKETS, ROW_KEYS = "buckets", "keys"
_GROUPS_A_PART = 2**10


@functools.partial(jax.jit, static_argnums=0)
def _start(
    space: KeySpace, seeds: Int32[Array, " vocabularies"], zero: Count
) -> tuple[Array, Array]:
    """The counters and `free` of empty vocabularies, on the devices that `zero` is on."""
    counters = Counters(*[jnp.zeros_like(seeds)] * len(Counters._fields))._replace(seed=seeds)
    return counters.packed() + zero, free_rows.all_free(space) + zero


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class KeyMap:
    """Maps keys to rows and back. Methods name a vocabulary by its index in the space."""

    space: KeySpace
    arrays: KeyArrays

    @classmethod
    def empty(cls, space: KeySpace, seeds: Int32[Array, " vocabularies"]) -> "KeyMap":
        stored = (constant_array(x, x.storage, 0) for x in (space.buckets, space.row_keys))
        return cls(space, KeyArrays(*stored, *_start(space, seeds, replicated_zeros(space.mesh))))

    @property
    def counters(self) -> Counters:
        return Counters.of(self.arrays.counters)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.space.buckets.storage.batch_shape(self.arrays.buckets)

    @property
    def stored_buckets(self) -> StoredArray:
        return StoredArray(
            self.space.buckets, BUCKETS, self.space.buckets.storage, self.arrays.buckets
        )

    @property
    def stored_row_keys(self) -> StoredArray:
        stack = self.space.row_keys
        return StoredArray(stack, ROW_KEYS, stack.storage, self.arrays.row_keys)

    def with_counters(self, **changes: Array) -> "KeyMap":
        return KeyMap(self.space, self.arrays.with_counters(**changes))

    def find(
        self, indices: Sequence[int], given: Sequence[Ids], unknown: int = PADDING
    ) -> list[Ids]:
        """The rows of keys in any form, in the same forms. A key that has none gives `unknown`."""
        keys = self._checked(given)
        some = [i for i, x in enumerate(keys) if 0 not in x.shape]
        rows = {i: x.low for i, x in enumerate(keys)}
        if some:
            static = tuple(indices[i] for i in some)
            found = operations.find(
                self.space.buckets, self.arrays.buckets, [keys[i] for i in some], indices=static
            )
            for i, x in zip(some, found, strict=True):
                rows[i] = (
                    x
                    if unknown == PADDING
                    else jnp.where((x < 0) & ~keys[i].is_padding, unknown, x)
                )
        return [*map(forms.with_ids, given, rows.values())]

    def admit(
        self,
        indices: Sequence[int],
        given: Sequence[Ids],
        reset: RowReset | None = None,
        stored: PyTree = (),
        scalars: PyTree = (),
        consumes: bool = False,
    ) -> tuple["KeyMap", PyTree, Sequence[Array]]:
        """Admits keys in any form. See `Operation` for `consumes`.

        Returns:
          The new map, `stored` as `reset` left it, and whether each key had a row before.
        """
        checks.check_vma()
        keys = self._checked(given)
        were_known = [jnp.zeros(x.shape, bool) for x in keys]
        if not (some := [i for i, x in enumerate(keys) if 0 not in x.shape]):
            return self, stored, were_known
        own = [jax.tree.map(lambda x: _meshes.varying_like(x, keys), keys[i]) for i in some]
        static = {"space": self.space, "indices": tuple(indices[i] for i in some), "reset": reset}
        found = operations.admit(
            self.space.buckets, self.arrays, stored, scalars, own, consumes=consumes, **static
        )
        arrays, stored, known = jax.tree.unflatten(
            jax.tree.structure((self.arrays, stored, some)), found
        )
        for i, x in zip(some, known, strict=True):
            were_known[i] = x
        return KeyMap(self.space, arrays), stored, were_known

    def never_admitted(self) -> Bool[Array, "*batch vocabularies"]:
        """Which vocabularies have no keys, and have never been asked to admit any."""
        return (self.counters.now == 0) & (self.counters.size == 0)

    def assign(self, index: int, ids: ArrayInput, given: ArrayInput) -> tuple["KeyMap", Array]:
        """As `Vocabulary.assign`. It also returns the rows that are left without a key, or -1s."""
        checks.check_vma()
        (keys,), ids = self._checked([given]), self._rows(index, ids).ids[..., 0]
        if ids.shape != keys.shape:
            raise ValueError(f"assign takes a key for each id, got {keys.shape} for {ids.shape}.")
        if not ids.size:
            return self, ids
        window = free_rows.window_size(self.space, index)
        return self.assign_checked(jnp.int32(index), window, ids, keys)

    def assign_checked(
        self, index: Count, window: int, ids: Array, keys: Keys
    ) -> tuple["KeyMap", Array]:
        """`assign`, in one program for all vocabularies that have that `free_rows.window_size`."""
        keys = jax.tree.map(lambda x: _meshes.varying_like(x, ids), keys)
        *arrays, freed = operations.assign(
            self.space.buckets, self.arrays, keys, ids, index, space=self.space, window=window
        )
        return KeyMap(self.space, KeyArrays(*arrays)), freed

    def keys_of(self, index: int, ids: ArrayInput) -> Keys | np.ndarray:
        """As `Vocabulary.keys_of`."""
        stack = self.space.row_keys
        halves = ~by_id.get_rows(stack, stack.storage, self.arrays.row_keys, self._rows(index, ids))
        if isinstance(halves, jax.core.Tracer):
            return Keys(halves[..., 0], halves[..., 1])
        return np.asarray(Keys(*np.moveaxis(np.asarray(halves), -1, 0)))

    def owned_rows(self, index: int) -> Bool[Array, " capacity"]:
        """Whether each row has a key."""
        return _owned_rows(self, index)

    def sample(self, index: int, key: Key, shape: Sequence[int]) -> Keys:
        """Keys that have rows, uniformly. An empty vocabulary gives padding."""
        return _sample(self, index, key, tuple(shape))

    def stale_rows(self, index: int, older_than: int) -> np.ndarray:
        """The sorted rows whose keys were not seen in the last `older_than` calls of `admit`."""
        table, now = self.space.buckets.tables[index], np.asarray(self.counters.now)[index]
        shards = jnp.asarray(self.arrays.buckets).addressable_shards
        found, end = [np.zeros(0, np.int32)], table.offset + table.shard_rows
        with jax.set_mesh(None):
            for shard in (x.data for x in shards if x.replica_id == 0):
                for start in range(table.offset, end, _GROUPS_A_PART):
                    part = np.asarray(shard[start : min(start + _GROUPS_A_PART, end), :GROUP_WIDTH])
                    _, _, states, times = part.reshape(-1, 4, CELLS).swapaxes(0, 1)
                    is_old = (now - times).view(np.uint32) >= min(older_than, 2**32 - 1)
                    found.append(states[(states > 0) & is_old] - 1)
        return ids_of_all_hosts(np.concatenate(found), self.arrays.buckets)

    def partition_specs(self) -> "KeyMap":
        return KeyMap(self.space, KeyArrays.specs(self.space, len(self.batch_shape)))

    def _rows(self, index: int, ids: ArrayInput) -> Batch:
        table = self.space.row_keys.tables[index]
        return make_batch(table.name, table, "none", ids)

    def _checked(self, given: Sequence[Ids]) -> list[Keys]:
        counts = [math.prod(getattr(forms.ids_of(x), "shape", ())) for x in given]
        for count in counts:  # Before any of them is copied.
            check_count("Keys", count)
        check_size(sum(counts))
        stack, keys = self.space.buckets, [*map(forms.keys_in_use, given)]
        if getattr(self.arrays.buckets, "dtype", None) != np.int32:
            raise TypeError(
                "The vocabulary of these tables has been averaged, scaled or cast, which destroys "
                "its keys. Use nnx.EMA or astype, or apply the operation to float leaves only."
            )
        checks.check_stored(stack, stack.storage, self.arrays.buckets)
        checks.check_ids(stack, keys)
        return keys

    def tree_flatten(self) -> tuple[KeyArrays, KeySpace]:
        return self.arrays, self.space

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], KeySpace]:
        names = self.space.buckets.key, self.space.row_keys.key, "counters", "free"
        return list(zip(map(jax.tree_util.DictKey, names), self.arrays, strict=True)), self.space

    @classmethod
    def tree_unflatten(cls, space: KeySpace, children: tuple) -> "KeyMap":
        return cls(space, KeyArrays(*children))


def _free_words(keys: KeyMap, index: int) -> Array:
    return free_rows.current_words(keys.space, keys.arrays.free, keys.counters.size, index)


@functools.partial(jax.jit, static_argnums=1)
def _owned_rows(keys: KeyMap, index: int) -> Array:
    return free_rows.are_owned(_free_words(keys, index), keys.space.entries[index].capacity)


@functools.partial(jax.jit, static_argnums=(1, 3))
def _sample(keys: KeyMap, index: int, key: Key, shape: tuple[int, ...]) -> Keys:
    size = keys.counters.size[index]
    ranks = jax.random.randint(key, shape, 0, jnp.maximum(size, 1), jnp.int32)
    rows = free_rows.nth_set_bit(free_rows.packed(~_free_words(keys, index)), ranks)
    return cast(Keys, keys.keys_of(index, jnp.where(size > 0, rows, PADDING)))
