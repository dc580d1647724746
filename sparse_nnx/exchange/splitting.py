"""Splits a global batch evenly over the devices, whatever its size.

A ragged buffer is split by id, so a bag's ids may lie on other devices than its result. A ring
passes one device's worth of results along at a time, and no device holds them all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.bags import PADDING
from sparse_nnx.inputs.batch import Batch, SparseTerm
from sparse_nnx.kernels.entries import pad_to
from sparse_nnx.specs.stacking import round_up


def _pad(context: Context, x: Any, fill: Any = 0) -> Any:
    if x is None or not context.splits_batch:
        return x
    return pad_to(x, (round_up(len(x), context.devices),), fill)


def even_batch(context: Context, batch: Batch) -> Batch:
    """The batch, flat, and padded so that the devices can share it."""
    flat = batch.flat()
    return flat.replace(
        ids=_pad(context, flat.ids, PADDING),
        weights=_pad(context, flat.weights),
        bags=_pad(context, flat.bags, flat.count - 1),
    )


def even_terms(context: Context, sparse: Sequence[SparseTerm]) -> list[SparseTerm]:
    """The same for gradients. Empty ones are left out."""
    return [
        SparseTerm(
            even_batch(context, p.batch), _pad(context, p.values.reshape(-1, p.batch.table.width))
        )
        for p in sparse
        if not p.batch.is_empty
    ]


def _needs_ring(context: Context, batch: Batch) -> bool:
    return context.splits_batch and batch.bags is not None


def _ring(
    context: Context, batch: Batch, step: Callable[..., Any], moving: Any, staying: Any
) -> Any:
    """Calls `step(moving, staying, bag within the share, whether in it)` for each share."""
    n, share = context.devices, -(-batch.count // context.devices)
    onward = [(i, (i + 1) % n) for i in range(n)]
    bags: Any = batch.bags

    def body(i: jax.Array, state: Any) -> Any:
        moving = context.over(jax.lax.ppermute, state[0], context.axes, perm=onward)
        owner = (context.index(context.axes) - i - 1) % n
        return step(moving, state[1], bags % share, (bags // share == owner)[:, None])

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(n), body, (moving, staying))


def local_batch(context: Context, batch: Batch) -> Batch:
    """What a device looks up of its share."""
    return batch.unpooled() if _needs_ring(context, batch) else batch


def local_result(context: Context, batch: Batch, found: jax.Array) -> jax.Array:
    """A device's share of the result, from what it found for `local_batch`."""
    if not _needs_ring(context, batch):
        return found

    def add(total: jax.Array, _: None, bag: jax.Array, due: jax.Array) -> Any:
        return total.at[bag].add(jnp.where(due, found, 0.0)), None

    zeros = jnp.zeros((-(-batch.count // context.devices), found.shape[1]), jnp.float32)
    return _ring(context, batch, add, zeros, None)[0]


def local_term(context: Context, term: SparseTerm) -> SparseTerm:
    """A device's share of a gradient, with the values that its ids need."""
    if not _needs_ring(context, term.batch):
        return term

    def pick(values: jax.Array, picked: jax.Array, bag: jax.Array, due: jax.Array) -> Any:
        return values, jnp.where(due, values[bag], picked)

    zeros = jnp.zeros((len(term.batch.ids), term.values.shape[1]), jnp.float32)
    return SparseTerm(
        term.batch.unpooled(), _ring(context, term.batch, pick, term.values, zeros)[1]
    )
