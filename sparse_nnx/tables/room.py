"""Checks, before any array is made, that a card and its host have room for some tables."""

import math
import os
from collections.abc import Sequence

import jax

from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.layout import Layout

_HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def format_bytes(count: float) -> str:
    """A size with a binary prefix."""
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count:.0f} B" if power == 0 else f"{count / 1024**power:.1f} {' KMGT'[power]}iB"


def bytes_in_memory(stacks: Sequence[Stack], on_host: bool, with_slots: bool) -> int:
    """What the stacks take of one device's own memory, or of its host's."""
    return sum(
        storage.nbytes(stack.shard_rows)
        for stack in stacks
        for storage in (stack.storage, *[*stack.slot_storages.values()] * with_slots)
        if storage.on_host == on_host
    )


def _card_bytes(device: jax.Device) -> float:
    return (
        (device.memory_stats() or {}).get("bytes_limit", math.inf)
        if device.platform == "gpu"
        else math.inf
    )


def check_room(layout: Layout, with_slots: bool) -> None:
    """Raises if the weights, with or without the slots, can't fit, and says what to change."""
    mesh, what = layout.mesh, "weights and slots" if with_slots else "weights"
    if isinstance(mesh, jax.sharding.AbstractMesh) or not (
        devices := jax.local_devices()[:1] if mesh is None else mesh.local_devices
    ):
        return
    if (needed := bytes_in_memory(layout.stacks, False, with_slots)) > (
        limit := _card_bytes(devices[0])
    ):
        raise MemoryError(
            f"These tables need {format_bytes(needed)} on each card for their {what}, and JAX may "
            f'use {format_bytes(limit)}. Give the largest memory="host", shard them over more '
            "cards with mesh=, or store them in bfloat16."
        )
    needed = bytes_in_memory(layout.stacks, True, with_slots) * len(devices)
    if needed and needed > (limit := int(os.environ.get(_HOST_LIMIT, 64)) * 2**30):
        raise MemoryError(
            f"These tables need {format_bytes(needed)} of pinned host memory for their {what}, and "
            f"XLA allows {format_bytes(limit)}. Set "
            f"{_HOST_LIMIT}={math.ceil(1.1 * needed / 2**30)} before JAX starts."
        )
