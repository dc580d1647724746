"""The static description of some vocabularies that share their arrays."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx._arrays import round_up
from sparse_nnx._meshes import mesh_for_pickle, unpickled_mesh
from sparse_nnx._types import AnyMesh, BackendName, Eviction, Stored
from sparse_nnx.kernels.buckets import CELLS, WIDTH
from sparse_nnx.storage.stack import MAX_ROWS, Stack, Table, count_shards

BUCKETS_A_GROUP = 64
"""A key hashes to a group, and to two buckets in it. A group is one row of `KeySpace.buckets`, so
one device holds all the cells that a key may take."""

ROWS_A_GROUP = 11 * BUCKETS_A_GROUP
"""11 for every 16 cells. The spare cells keep keys from being turned away, and count those that are
not yet admitted. Checkpoints depend on it."""

GROUP_WIDTH = BUCKETS_A_GROUP * WIDTH
"""The words of a group's buckets. Under `"lfu"`, a count of uses for each cell follows them."""

USES_WIDTH = BUCKETS_A_GROUP * CELLS


def check_eviction(owner: str, eviction: object) -> None:
    if eviction not in get_args(Eviction):
        raise ValueError(f"{owner}: eviction must be 'lru' or 'lfu', got {eviction!r}.")


class Entry(NamedTuple):
    """One vocabulary.

    Attributes:
      capacity: the number of rows that it gives out.
      min_count: how often a key must be seen before it gets one.
      eviction: which keys go first once it is full.
      rotation: that of its table, so that a row and its key lie on one shard.
    """

    name: str
    capacity: int
    min_count: int
    eviction: Eviction
    rotation: int = 0

    @property
    def groups(self) -> int:
        return -(-self.capacity // ROWS_A_GROUP)

    @property
    def group_width(self) -> int:
        return GROUP_WIDTH + USES_WIDTH if self.eviction == "lfu" else GROUP_WIDTH


def _stack(space: "KeySpace", name: str, shapes: Sequence[tuple[int, int]], multiple: int) -> Stack:
    """A table of integers for each vocabulary, whose rows in a shard are padded to a `multiple`."""
    shards, offset, tables = count_shards(space.mesh, space.axes), 0, []
    for entry, (rows, width) in zip(space.entries, shapes, strict=True):
        size = round_up(rows, multiple * shards) // shards
        tables.append(Table(entry.name, rows, width, offset, size, entry.rotation, None))
        offset += size
    return Stack(
        name,
        tuple(tables),
        None,
        space.backend,
        mesh=space.mesh,
        axes=space.axes,
        dtype=np.dtype(np.int32),
    )


@dataclasses.dataclass(frozen=True)
class KeySpace:
    """The vocabularies of all the keyed tables in a set. Each goes by its index in `entries`."""

    entries: tuple[Entry, ...]
    mesh: AnyMesh | None
    axes: tuple[str, ...]
    backend: BackendName

    @classmethod
    def of(
        cls,
        entries: Iterable[Entry],
        mesh: AnyMesh | None,
        axes: tuple[str, ...],
        backend: BackendName,
    ) -> "KeySpace":
        """Makes a space from the tables' `backend`, using `xla` if that has no kernel for keys."""
        own = tuple(x._replace(min_count=min(x.min_count, MAX_ROWS)) for x in entries)
        if (total := sum(round_up(x.capacity, 32) for x in own)) >= MAX_ROWS:
            raise ValueError(
                f"Keyed tables that are made together may have a capacity below {MAX_ROWS - 31:,} "
                f"in all, not {total:,}. Put some in a collection of their own."
            )
        return cls(own, mesh, axes, backend if backend in ("auto", "cpu", "cuda") else "xla")

    @functools.cached_property
    def buckets(self) -> Stack:
        """The hash buckets, with a group to a row. `kernels.buckets` describes a bucket."""
        return _stack(self, "vocabulary", [(x.groups, x.group_width) for x in self.entries], 1)

    @functools.cached_property
    def row_keys(self) -> Stack:
        """For each row, the two halves of its key, with every bit flipped: zeros are no key."""
        return _stack(self, "keys", [(x.capacity, 2) for x in self.entries], 8)

    @functools.cached_property
    def first_words(self) -> np.ndarray:
        """Each vocabulary's first 32-bit word in the free-row bitmap, then the total word count."""
        return np.cumsum([0, *(-(-x.capacity // 32) for x in self.entries)], dtype=np.int32)

    @property
    def capacities(self) -> np.ndarray:
        return np.array([x.capacity for x in self.entries], np.int32)

    @property
    def nbytes(self) -> int:
        """What the vocabularies take on each device."""
        split = sum(x.storage.nbytes(x.shard_rows) for x in (self.buckets, self.row_keys))
        return split + 4 * (
            2 * int(self.first_words[-1]) + len(Counters._fields) * len(self.entries)
        )

    @property
    def counts_uses(self) -> bool:
        """Whether the groups have counts of uses, as all do if any vocabulary needs them."""
        return any(x.eviction == "lfu" for x in self.entries)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.entries, mesh_for_pickle(self.mesh), self.axes, self.backend)


def _unpickle(
    entries: tuple[Entry, ...], mesh: tuple, axes: tuple[str, ...], backend: BackendName
) -> KeySpace:
    return KeySpace(entries, unpickled_mesh(*mesh), axes, backend)


class Counters(NamedTuple):
    """A number for each vocabulary.

    Attributes:
      size, evicted, refused, forgotten: as for `Vocabulary`.
      now: how many calls of `admit` there have been. It may wrap, since only differences count.
      last_update: `now` at the last update. The next one evicts no key that was seen later.
      wanted: how many keys have asked for a row since the last update, skipped ones included.
      hand: the group in which eviction goes on.
      seed: from which a module draws its new rows.
    """

    size: Int32[Array, " vocabularies"]
    evicted: Int32[Array, " vocabularies"]
    refused: Int32[Array, " vocabularies"]
    forgotten: Int32[Array, " vocabularies"]
    now: Int32[Array, " vocabularies"]
    last_update: Int32[Array, " vocabularies"]
    wanted: Int32[Array, " vocabularies"]
    hand: Int32[Array, " vocabularies"]
    seed: Int32[Array, " vocabularies"]

    @classmethod
    def of(cls, packed: Int32[Array, "*batch fields vocabularies"]) -> "Counters":
        return cls(*(packed[..., i, :] for i in range(len(cls._fields))))

    def packed(self) -> Int32[Array, "*batch fields vocabularies"]:
        return jnp.stack(self, axis=-2)


class KeyArrays(NamedTuple):
    """What the vocabularies of a `KeySpace` store.

    Attributes:
      buckets, row_keys: laid out and sharded as those stacks of the space.
      counters: `Counters`, packed.
      free: as `vocabulary.free_rows` describes. Every device has this and the counters whole.
    """

    buckets: Stored
    row_keys: Stored
    counters: Int32[Array, "fields vocabularies"]
    free: Int32[Array, "2 words"]

    @classmethod
    def specs(cls, space: KeySpace, batch_axes: int = 0) -> "KeyArrays":
        """A `PartitionSpec` for each array."""
        split: Any = space.buckets.batched_spec(batch_axes)
        whole: Any = PartitionSpec()
        return cls(split, split, whole, whole)

    def with_counters(self, **changes: Array) -> "KeyArrays":
        return self._replace(counters=Counters.of(self.counters)._replace(**changes).packed())
