"""Splits a global batch evenly over the devices, whatever its size.

A ragged buffer is split by id, so a bag's ids may lie on other devices than its result. A ring
passes one device's worth of results along at a time, and no device holds them all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx.exchange.context import Site
from sparse_nnx.inputs.bags import PADDING
from sparse_nnx.inputs.batch import Batch, Part
from sparse_nnx.kernels.entries import pad_to
from sparse_nnx.specs.stacking import round_up


def _pad(site: Site, x: Any, fill: Any = 0) -> Any:
    if x is None or not site.splits_batch:
        return x
    return pad_to(x, (round_up(len(x), site.devices),), fill)


def even_batch(site: Site, batch: Batch) -> Batch:
    """The batch, flat, and padded so that the devices can share it."""
    flat = batch.flat()
    return flat.replace(
        ids=_pad(site, flat.ids, PADDING),
        gains=_pad(site, flat.gains),
        bags=_pad(site, flat.bags, flat.count - 1),
    )


def even_parts(site: Site, parts: Sequence[Part]) -> list[Part]:
    """The same for gradients. Empty ones are left out."""
    return [
        Part(even_batch(site, p.batch), _pad(site, p.values.reshape(-1, p.batch.table.width)))
        for p in parts
        if not p.batch.is_empty
    ]


def _needs_ring(site: Site, batch: Batch) -> bool:
    return site.splits_batch and batch.bags is not None


def _ring(site: Site, batch: Batch, step: Callable[..., Any], moving: Any, staying: Any) -> Any:
    """Calls `step(moving, staying, bag within the share, whether in it)` for each share."""
    n, share = site.devices, -(-batch.count // site.devices)
    onward = [(i, (i + 1) % n) for i in range(n)]
    bags: Any = batch.bags

    def body(i: jax.Array, state: Any) -> Any:
        moving = site.over(jax.lax.ppermute, state[0], site.axes, perm=onward)
        owner = (site.index(site.axes) - i - 1) % n
        return step(moving, state[1], bags % share, (bags // share == owner)[:, None])

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(n), body, (moving, staying))


def local_batch(site: Site, batch: Batch) -> Batch:
    """What a device looks up of its share."""
    return batch.unpooled() if _needs_ring(site, batch) else batch


def local_result(site: Site, batch: Batch, found: jax.Array) -> jax.Array:
    """A device's share of the result, from what it found for `local_batch`."""
    if not _needs_ring(site, batch):
        return found

    def add(total: jax.Array, _: None, bag: jax.Array, due: jax.Array) -> Any:
        return total.at[bag].add(jnp.where(due, found, 0.0)), None

    zeros = jnp.zeros((-(-batch.count // site.devices), found.shape[1]), jnp.float32)
    return _ring(site, batch, add, zeros, None)[0]


def local_part(site: Site, part: Part) -> Part:
    """A device's share of a gradient, with the values that its ids need."""
    if not _needs_ring(site, part.batch):
        return part

    def pick(values: jax.Array, picked: jax.Array, bag: jax.Array, due: jax.Array) -> Any:
        return values, jnp.where(due, values[bag], picked)

    zeros = jnp.zeros((len(part.batch.ids), part.values.shape[1]), jnp.float32)
    return Part(part.batch.unpooled(), _ring(site, part.batch, pick, part.values, zeros)[1])
