"""The static description of some vocabularies that share their arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx._arrays import round_up
from sparse_nnx._meshes import mesh_for_pickle, unpickled_mesh
from sparse_nnx._types import AnyMesh, BackendName, Stored
from sparse_nnx.kernels.buckets import WIDTH
from sparse_nnx.storage.stack import MAX_ROWS, Stack, Table, count_shards

ROWS_A_BUCKET = 11
"""Of 16 cells. The others keep keys from being turned away, and count those not yet admitted.
Checkpoints depend on it."""


class Entry(NamedTuple):
    """One vocabulary.

    Attributes:
      capacity: the number of rows that it gives out.
      min_count: how often a key must be seen before it gets one.
      rotation: that of its table, so that a row and its key lie on one shard.
    """

    name: str
    capacity: int
    min_count: int
    rotation: int = 0


def _stack(space: "KeySpace", name: str, rows: Sequence[int], width: int) -> Stack:
    shards = count_shards(space.mesh, space.axes)
    sizes = [round_up(count, 8 * shards) // shards for count in rows]
    each = zip(space.entries, rows, itertools.accumulate(sizes, initial=0), sizes, strict=False)
    tables = tuple(
        Table(x.name, n, width, offset, size, x.rotation, None) for x, n, offset, size in each
    )
    return Stack(
        name,
        tables,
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
        """The hash buckets, as tables of integers. `kernels.buckets` describes a row of them."""
        counts = [max(2, -(-x.capacity // ROWS_A_BUCKET)) for x in self.entries]
        return _stack(self, "vocabulary", counts, WIDTH)

    @functools.cached_property
    def row_keys(self) -> Stack:
        """For each row, the two halves of its key, with every bit flipped: zeros are no key."""
        return _stack(self, "keys", [x.capacity for x in self.entries], 2)

    @functools.cached_property
    def first_words(self) -> np.ndarray:
        """Each vocabulary's first 32-bit word in the free-row bitmap, then the total word count."""
        return np.cumsum([0, *(-(-x.capacity // 32) for x in self.entries)], dtype=np.int32)

    @property
    def capacities(self) -> np.ndarray:
        return np.array([x.capacity for x in self.entries], np.int32)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.entries, mesh_for_pickle(self.mesh), self.axes, self.backend)


def _unpickle(
    entries: tuple[Entry, ...], mesh: tuple, axes: tuple[str, ...], backend: BackendName
) -> KeySpace:
    return KeySpace(entries, unpickled_mesh(*mesh), axes, backend)


class Counters(NamedTuple):
    """A number for each vocabulary.

    Attributes:
      size, evicted, refused: as for `Vocabulary`.
      now: how many calls of `admit` there have been. It may wrap, since only differences count.
      last_update: `now` at the last update. No key that was seen later is evicted.
      seed: from which a module draws its new rows.
    """

    size: Int32[Array, " vocabularies"]
    evicted: Int32[Array, " vocabularies"]
    refused: Int32[Array, " vocabularies"]
    now: Int32[Array, " vocabularies"]
    last_update: Int32[Array, " vocabularies"]
    seed: Int32[Array, " vocabularies"]

    @classmethod
    def of(cls, packed: Int32[Array, "*batch 6 vocabularies"]) -> "Counters":
        return cls(*(packed[..., i, :] for i in range(len(cls._fields))))

    def packed(self) -> Int32[Array, "*batch 6 vocabularies"]:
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
    counters: Int32[Array, "6 vocabularies"]
    free: Int32[Array, "2 words"]

    @classmethod
    def specs(cls, space: KeySpace, batch_axes: int = 0) -> "KeyArrays":
        """A `PartitionSpec` for each array."""
        split: Any = space.buckets.batched_spec(batch_axes)
        whole: Any = PartitionSpec()
        return cls(split, split, whole, whole)
