"""What a layout takes of memory and of traffic: a readable account, and a check that it fits."""

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence

import jax

from sparse_nnx.exchange.splitting import splits_by_part
from sparse_nnx.exchange.traffic import StackBatches, count_traffic
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.registry import exchange_traits, platform_of, resolve
from sparse_nnx.specs.feature import list_features
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.slots import SlotSpec
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.layout import Layout
from sparse_nnx.vocabulary.traffic import key_traffic

_HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_HOST_PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"


def format_bytes(count: float) -> str:
    """A size with a binary prefix."""
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count:.0f} B" if power == 0 else f"{count / 1024**power:.1f} {' KMGT'[power]}iB"


def bytes_on_device(stacks: Sequence[Stack], with_slots: bool) -> int:
    """What the stacks take of one device's own memory."""
    total = 0
    for stack in stacks:
        ledger = [stack.word_storage] * (stack.keeps_marks + stack.keeps_sources)
        slots = stack.state_storages.values() if with_slots else ()
        storages = (x for x in (stack.storage, *ledger, *slots) if not x.on_host)
        total += sum(x.nbytes(stack.shard_rows) for x in storages)
    return total


def _card_bytes(device: jax.Device) -> float:
    return (
        (device.memory_stats() or {}).get("bytes_limit", math.inf)
        if device.platform == "gpu"
        else math.inf
    )


def _pinned_arrays(stacks: Sequence[Stack], with_slots: bool) -> list[int]:
    """The bytes of each array in one card's pinned memory, in the order in which they are made."""
    arrays = [(stack, stack.storage) for stack in stacks]
    if with_slots:
        arrays += [(stack, x) for stack in stacks for x in stack.slot_storages.values()]
    return [storage.nbytes(stack.shard_rows) for stack, storage in arrays if storage.on_host]


def _can_pin(arrays: Sequence[int], limit_gib: int) -> bool:
    """Whether XLA's allocator has room for them. Its limit is for each card.

    Unless it takes all at the start, it pins regions of ever larger powers of two, or what is left
    of its limit. No array can span two regions.
    """
    left, next_size = limit_gib << 30, 2 << 20
    if os.environ.get(_HOST_PREALLOCATE, "").lower() in ("1", "true"):
        return sum(arrays) <= left
    unused: list[int] = []  # Of each region.
    for size in arrays:
        if max(unused, default=0) < size:
            wanted = max(next_size, 1 << (size - 1).bit_length())
            next_size = wanted if wanted > next_size else 2 * wanted
            unused.append(min(wanted, left))
            left -= unused[-1]
        fitting = [x for x in unused if x >= size]
        if not fitting:
            return False
        unused[unused.index(min(fitting))] -= size
    return True


def check_room(layout: Layout, with_slots: bool) -> None:
    """Raises if the weights, with or without the slots, can't fit, and says what to change."""
    mesh, what = layout.mesh, "weights and slots" if with_slots else "weights"
    if isinstance(mesh, jax.sharding.AbstractMesh) or not (
        devices := jax.local_devices()[:1] if mesh is None else mesh.local_devices
    ):
        return
    needed, limit = bytes_on_device(layout.stacks, with_slots), _card_bytes(devices[0])
    needed += layout.key_space.nbytes if layout.key_space else 0
    if needed > limit:
        raise MemoryError(
            f"These tables need {format_bytes(needed)} on each card for their {what}, and JAX may "
            f'use {format_bytes(limit)}. Give the largest memory="host", shard them over more '
            "cards with mesh=, or store them in bfloat16."
        )
    limit = int(os.environ.get(_HOST_LIMIT, 64))
    if not _can_pin(_pinned_arrays(layout.stacks, with_slots), limit):
        arrays = _pinned_arrays(layout.stacks, with_slots=True)
        enough = next(x for x in itertools.count(sum(arrays) >> 30) if _can_pin(arrays, x))
        raise MemoryError(
            f"These tables need {format_bytes(sum(arrays))} of pinned host memory for each card, "
            f"in regions of a power of two, and XLA allows {limit} GiB. Set "
            f"{_HOST_LIMIT}={enough + 1} before JAX starts."
        )


def _describe(stack: Stack, copies: int) -> str:
    def size(*storages: Storage) -> str:
        return format_bytes(copies * sum(x.nbytes(stack.shard_rows) for x in storages))

    storage = stack.storage
    bits, scales = storage.bits or 8 * storage.dtype.itemsize, 64 * (storage.bits > 0)
    used = sum(table.rows * (table.width * bits + scales) for table in stack.tables) / 8
    padding = 1 - used / (storage.nbytes(stack.shard_rows) * stack.shards)
    kind = "" if storage.kind == "float32" else f"{storage.kind} "
    slot_kind = "" if stack.slot_dtype == FLOAT32 else f"{stack.slot_dtype} "
    parts = [f"{size(storage)} of {kind}weights"]
    if stack.is_traced:  # Only the optimizer knows how many slots its transform has.
        each = storage.for_slot(SlotSpec(), stack.slot_dtype)
        parts.append(f"{size(each)} for each {slot_kind}slot of optax's")
    else:
        parts.append(f"{size(*stack.slot_storages.values())} of {slot_kind}slots")
    words = stack.keeps_marks + stack.keeps_sources + stack.keeps_owners
    if stack.is_traced:  # The slots that count steps, and the owners of optax's slots.
        words += len(stack.slot_storages) + (stack.has_keys and not stack.keeps_owners)
    if words:
        parts.append(f"{size(*[stack.word_storage] * words)} of ledger")
    on_card = format_bytes(bytes_on_device([stack], with_slots=True))
    where = f", all in host memory but {on_card}" if stack.on_host else ""
    optimizer = stack.optimizer.short_name() if stack.optimizer else "frozen"
    sizes = f"{', '.join(parts[:-1])} and {parts[-1]}"
    return f"stack {stack.name} ({optimizer}): {sizes} per device{where}, {padding:.0%} padding"


def _platform(layout: Layout) -> str:
    if isinstance(layout.mesh, jax.sharding.Mesh):
        return platform_of(layout.mesh.devices.flat[0])
    return platform_of(jax.devices()[0])


def describe_exchange(layout: Layout, batches: Mapping[str, Batch]) -> str:
    """The bytes that a device sends in a step on some batches, and the route of each."""
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(batches))
    mesh = layout.mesh or next(filter(None, meshes), jax.sharding.get_abstract_mesh())
    if mesh.size <= 1:
        return "  exchange: none, on one device"
    are_shapes = any(isinstance(x.ids, jax.ShapeDtypeStruct) for x in batches.values())
    flat = functools.partial(jax.eval_shape, Batch.flat) if are_shapes else Batch.flat
    batches = {k: x if splits_by_part(x, mesh.size) else flat(x) for k, x in batches.items()}
    stacks = []
    names: list[str] = []
    for stack in layout.stacks:
        own = {name: x for name, x in batches.items() if x.table in stack.tables and not x.is_empty}
        backend = resolve(layout.backend, _platform(layout), stack)
        stacks.append(StackBatches(stack, list(own.values()), *exchange_traits(backend)))
        names += own
    routes, sent = count_traffic(stacks, mesh.size)
    amount = f"{'at most ' * are_shapes}{format_bytes(sent)} ({sent:,} bytes)"
    lines = [f"  exchange: each of {mesh.size} devices sends {amount} in a step"]
    lines += [
        f"    {name}: {x.value}" for name, x in zip(names, itertools.chain(*routes), strict=True)
    ]
    keys: int = sum(-(-x.ids.size // mesh.size) for x in batches.values() if x.is_of_keys)
    if layout.key_space is not None and keys:
        found = key_traffic(layout.key_space, keys, mesh.size)
        lines.append(
            f"  keys: each also sends {format_bytes(found.each_step)} ({found.each_step:,} bytes) "
            f"to admit and find them, and {format_bytes(found.each_round)} ({found.each_round:,} "
            f"bytes) for each round of up to {found.round_size:,} new ones"
        )
    return "\n".join(lines)


def summarize(layout: Layout, copies: int) -> str:
    """One line for the whole, one for each stack and one for each table.

    `copies` is the size of the batch axes.
    """
    backend = resolve(layout.backend, _platform(layout), layout.stacks[0])
    first = layout.stacks[0]
    where = f"{first.shards} shards over {', '.join(first.axes)}" if first.axes else "not sharded"
    lines = [
        f"EmbeddingTables: backend {backend}{' (auto)' * (backend != layout.backend)}, {where}"
    ]
    features = list_features(layout.features)
    for stack in layout.stacks:
        lines.append(f"  {_describe(stack, copies)}")
        for table in stack.tables:
            readers = ", ".join(f.name for f in features if f.table_spec.name == table.name)
            lines.append(f"    {table.name}: {table.rows:,} x {table.width}, read by {readers}")
    if layout.key_space is not None:
        lines.append(f"  vocabularies: {format_bytes(copies * layout.key_space.nbytes)} per device")
        lines += [
            f"    {x.name}: up to {x.capacity:,} keys, min_count {x.min_count}, {x.eviction}"
            for x in layout.key_space.entries
        ]
    return "\n".join(lines)
