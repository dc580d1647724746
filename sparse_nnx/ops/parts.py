"""Copies chunks of rows, called parts, between the host and the shards of a stored array.

No device waits for another.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sparse_nnx._arrays import in_equal_parts
from sparse_nnx._types import AnyMesh, Bounds, Count, Packed, RowIndices, Stored
from sparse_nnx.inputs.batch import check_size
from sparse_nnx.kernels import cpu, host_memory
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.member import MemberBackend
from sparse_nnx.kernels.slices import filled, take_lines
from sparse_nnx.kernels.xla import XlaBackend
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.stack import Stack, StoredArray, Table

_PART_VALUES = 2**22
_FEWEST_VALUES = 2**16  # Smaller parts are padded to this, so that small tables share a program.


class Part(NamedTuple):
    """Some rows of a table on the host.

    Attributes:
      member: its position along the flattened batch axes, or 0.
      rows: one for each id, as `Storage.compact` gives them.
    """

    member: int
    ids: range
    rows: np.ndarray


def _power_of_two(count: int) -> int:
    """Rounds `count` up to a power of two, so that few distinct shapes are compiled."""
    return 1 << (count - 1).bit_length()


def padded_to_power_of_two(rows: np.ndarray, fill: int = 0, fewest: int = 0) -> np.ndarray:
    missing = _power_of_two(max(len(rows), fewest)) - len(rows)
    return (
        np.pad(rows, [(0, missing), (0, 0)][: rows.ndim], constant_values=fill) if missing else rows
    )


def as_laid_out(array: StoredArray) -> jax.Array:
    """The array with one of the stack's shards on each device, however a user split it."""
    stack, value = array.stack, jnp.asarray(array.value)
    own_shape = array.storage.batch_shape(value) + array.storage.shape(stack.shard_rows)
    if value.sharding.shard_shape(value.shape) == own_shape:
        return value
    mesh = getattr(value.sharding, "mesh", None) if stack.mesh is None else stack.mesh
    if not isinstance(mesh, jax.sharding.Mesh):
        raise ValueError(
            f"Stack {stack.name!r} is not on its mesh. Make it with a mesh of devices."
        )
    spec = stack.batched_spec(len(array.storage.batch_shape(value)))
    return jax.device_put(value, jax.NamedSharding(mesh, spec))


def own_shards(x: Array, is_first_host: bool) -> Iterator[jax.Shard]:
    """Yields the shards of `x` that this host saves, skipping replicas.

    If `x` is fully addressable, each host has its own copy, and only the first host saves it.
    """
    if is_first_host or not x.is_fully_addressable:
        yield from (shard for shard in x.addressable_shards if shard.replica_id == 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take(storage: Storage, count: int, shard: Stored, member: Count, first: Count) -> Stored:
    if not storage.batch_shape(shard):
        return take_lines(shard, storage, first, count)
    members = shard.reshape(-1, *shard.shape[-storage.rank :])
    starts, sizes = (member, first, np.int32(0)), (1, count, storage.line_width)
    return jax.lax.dynamic_slice(members, starts[: members.ndim], sizes[: members.ndim])[0]


def _where_it_is(shard: Stored) -> contextlib.AbstractContextManager[object]:
    """Keeps JAX from moving an uncommitted array to this thread's default device."""
    (device,) = shard.devices()
    return jax.default_device(device)


def read_part(storage: Storage, shard: Stored, member: int, rows: range, width: int) -> np.ndarray:
    """Consecutive rows of a single device's array, compacted."""
    per_line, lines = storage.rows_per_line, shard.shape[-storage.rank]
    first, last = rows.start // per_line, -(-rows.stop // per_line)
    fewest = _FEWEST_VALUES // storage.line_width
    count = min(_power_of_two(max(last - first - 1, fewest)) + 1, lines)
    first = min(first, lines - count)
    with _where_it_is(shard):
        packed = np.asarray(_take(storage, count, shard, np.int32(member), np.int32(first)))
    packed = packed.reshape(storage.decoded_shape(-1, storage.stride))
    return storage.compact(packed[rows.start - first * per_line :][: len(rows)], width)


def _kernels(platform: str) -> Backend:
    in_cpp = platform == "cpu" and not cpu.problem()
    return cpu.CpuBackend() if in_cpp else XlaBackend.for_platform(platform)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _take_rows(
    platform: str, storage: Storage, width: int, shard: Stored, rows: RowIndices
) -> Array:
    read = host_memory.read_rows if storage.on_host else _kernels(platform).read_packed
    return storage.compact(read(shard, storage, rows), width)


def read_scattered(storage: Storage, shard: Stored, rows: np.ndarray, width: int) -> np.ndarray:
    """Any rows of a single device's array, compacted."""
    (device,) = shard.devices()
    parts = in_equal_parts(rows, storage.rows_of(shard), rows_a_part(width))
    with _where_it_is(shard):
        found = [_take_rows(device.platform, storage, width, shard, part) for part in parts]
    return np.concatenate(jax.device_get(found))[: len(rows)]


def rows_a_part(width: int) -> int:
    """How many rows of that width to move at once: a power of two."""
    return 1 << (max(1, _PART_VALUES // width).bit_length() - 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def converted(source: Storage, target: Storage, bounds: Bounds | None, rows: Array) -> Packed:
    """Compacted rows as `target` stores them."""
    if source.kind == target.kind:
        return target.expand(rows)
    return target.pack(keep_in_bounds(source.unpack(source.expand(rows)), bounds, target.dtype))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=4)
def _put(
    platform: str,
    source: Storage,
    target: Storage,
    bounds: Bounds | None,
    shard: Stored,
    rows: Array,
    first_of_member: Count,
    where: RowIndices,
) -> Stored:
    """Writes compacted rows, converting them if their type is another."""
    packed, kernels = converted(source, target, bounds, rows), _kernels(platform)
    if target.on_host:
        return host_memory.write_rows(shard, target, where, packed)
    if batch := target.batch_shape(shard):
        return MemberBackend(kernels, batch, first_of_member).assign(shard, target, where, packed)
    return kernels.write_packed(shard, target, where, packed)


def overlap_slice(ids: range, held: range) -> slice:
    """The slice of `ids` that selects the ids also in `held`. Requires `held.start < held.step`."""
    period = held.step // math.gcd(ids.step, held.step)
    stop = len(range(ids.start, min(ids.stop, held.stop), ids.step))
    return slice(next((i for i in range(min(period, stop)) if ids[i] in held), stop), stop, period)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(storage: Storage, rows: int) -> Stored:
    return filled(storage, rows, 0)


class Builder:
    """Builds one of a stack's arrays by writing rows from the host into the local shards."""

    def __init__(
        self,
        stack: Stack,
        storage: Storage,
        batch: tuple[int, ...],
        start: Stored | None,
        consumes: bool = False,
    ) -> None:
        """Allocates the local shards as zeros, or takes them from the array `start` if given.

        `start` is copied, unless `consumes` is true, in which case its buffers are reused.
        """
        self._lay_out(stack, storage, batch)

        def zeros(device: jax.Device | None) -> Stored:
            if not storage.on_host:
                return jnp.zeros(
                    batch + storage.shape(stack.shard_rows), storage.dtype, device=device
                )
            with jax.default_device(device):
                return _zeros(storage, stack.shard_rows)

        def taken(x: Stored) -> Stored:
            if storage.on_host and not consumes:
                return jax.device_put(x, x.sharding, may_alias=False)
            return x if consumes else jnp.array(x)

        if start is None:
            self._shards = [zeros(None if stack.mesh is None else x) for x in self._devices]
        elif self._sharding is None:
            self._shards = [taken(start)]
        else:
            shards = jax.device_put(start, self._sharding).addressable_shards
            given = {x.device: x.data for x in shards}
            self._shards = [taken(given[device]) for device in self._devices]

    def _lay_out(self, stack: Stack, storage: Storage, batch: tuple[int, ...]) -> None:
        """Finds this host's devices, and the number of the shard that each holds."""
        check_size(math.prod(batch) * stack.shard_rows - 1)
        self._stack, self._storage, self._members = stack, storage, math.prod(batch)
        self._shape = batch + storage.shape(stack.shards * stack.shard_rows)
        self._sharding, self._numbers, self._devices = None, [0], jax.local_devices()[:1]
        if stack.mesh is None:
            return
        if not isinstance(stack.mesh, Mesh):
            raise ValueError(
                f"Stack {stack.name!r} has an abstract mesh. Make `like` with a mesh of devices."
            )
        self._sharding = stack.sharding_of(storage, len(batch))
        indices = self._sharding.addressable_devices_indices_map(self._shape)
        self._numbers = [stack.shard_of(index, storage) for index in indices.values()]  # type: ignore[arg-type]
        self._devices = list(indices)

    def wants(self, table: Table, ids: range) -> bool:
        """Whether this host holds any of those ids."""
        return any(
            ids[overlap_slice(ids, self._stack.placement(table).ids_in(i))]
            for i in set(self._numbers)
        )

    def write(self, table: Table, source: Storage, parts: Iterable[Part]) -> None:
        """Writes the rows that this host holds. `source` has their type and width."""
        for part in parts:
            for i, number in enumerate(self._numbers):
                own = overlap_slice(part.ids, self._stack.placement(table).ids_in(number))
                if ids := part.ids[own]:
                    own_ids = np.arange(ids.start, ids.stop, ids.step)
                    self._write(i, table, source, part.member, own_ids, part.rows[own])

    def write_at(
        self, table: Table, source: Storage, member: int, ids: np.ndarray, rows: np.ndarray
    ) -> None:
        """Like `write`, for an array of distinct ids in any order."""
        order = np.argsort(ids)
        owners = self._stack.placement(table).shard_of(ids[order])
        for i, number in enumerate(self._numbers):
            if (own := order[owners == number]).size:
                self._write(i, table, source, member, ids[own], rows[own])

    def clear(self, table: Table) -> None:
        """Fills a table with zeros."""
        size = rows_a_part(table.width)
        zeros = np.zeros(
            self._storage.compact_shape(min(size, table.rows), table.width), self._storage.dtype
        )
        for member, start in itertools.product(range(self._members), range(0, table.rows, size)):
            ids = range(start, min(start + size, table.rows))
            self.write(table, self._storage, [Part(member, ids, zeros[: len(ids)])])

    def _write(
        self, i: int, table: Table, source: Storage, member: int, ids: np.ndarray, rows: np.ndarray
    ) -> None:
        targets = self._stack.placement(table).row_of(ids).astype(np.int32)
        fewest = min(_FEWEST_VALUES // self._storage.stride, self._stack.shard_rows)
        targets = padded_to_power_of_two(targets, -1, fewest)
        where = np.int32(member * self._stack.shard_rows), targets
        rows = padded_to_power_of_two(rows, 0, fewest)
        (device,) = self._shards[i].devices()
        shard = self._shards[i].block_until_ready()  # Or parts would pile up in the device's queue.
        self._shards[i] = _put(
            device.platform, source, self._storage, table.bounds, shard, rows, *where
        )

    def finish(self) -> Stored:
        if self._sharding is None:
            return self._shards[0]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, self._shards)


def on_every_device(mesh: AnyMesh | None, value: np.ndarray) -> jax.Array:
    if not isinstance(mesh, jax.sharding.Mesh):
        return jax.numpy.array(value)
    sharding = jax.NamedSharding(mesh, jax.P())
    return jax.make_array_from_callback(value.shape, sharding, lambda _: np.array(value))
