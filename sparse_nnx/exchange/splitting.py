"""Splits a global batch evenly over the devices, whatever its size.

A ragged buffer is split by id, so a bag's ids may lie on other devices than its result. A ring
passes one device's worth of results along at a time, and no device holds them all.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import pad_to, round_up, sum_segments
from sparse_nnx._types import PADDING, Count, Rows
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms

Staying = TypeVar("Staying")


def _pad(context: Context, x: Array, fill: int = 0) -> Array:
    return pad_to(x, (round_up(len(x), context.devices),), fill) if context.splits_batch else x


def even_batch(context: Context, batch: Batch) -> Batch:
    """The batch, flat, and padded so that the devices can share it."""
    flat = batch.flat()
    return flat.replace(
        ids=_pad(context, flat.ids, PADDING),
        weights=None if flat.weights is None else _pad(context, flat.weights),
        bags=None if flat.bags is None else _pad(context, flat.bags, flat.count - 1),
    )


def even_terms(context: Context, terms: Terms) -> Terms:
    """The same for a gradient. Terms without ids are left out."""
    sparse = (
        SparseTerm(even_batch(context, x.batch), _pad(context, x.values.reshape(-1, x.table.width)))
        for x in terms.sparse
        if not x.batch.is_empty
    )
    return Terms(tuple(sparse), terms.dense)


def terms_spec(context: Context, terms: Terms) -> Terms:
    """How `even_terms` are split: sparse ones as the batch is, and dense ones as the table is."""
    specs: tuple = (context.batch_spec, context.stack.spec, jax.P())
    return Terms(specs[0], tuple(DenseTerm(specs[1], specs[2], x.table) for x in terms.dense))


def _needs_ring(context: Context, batch: Batch) -> bool:
    return context.splits_batch and batch.bags is not None


def _ring(
    context: Context,
    batch: Batch,
    visit: Callable[[Rows, Staying, Array, Array], tuple[Rows, Staying]],
    moving: Rows,
    staying: Staying,
) -> tuple[Rows, Staying]:
    """Passes `moving`, a row for each bag of one device's share, once around all devices.

    At each stop it calls `visit(moving, staying, bag, due)`. For each of this device's ids, `due`
    says whether its bag is in the visiting share, and `bag`, which never decreases, where in it.
    """
    assert batch.bags is not None
    n, share, bags = context.devices, -(-batch.count // context.devices), batch.bags
    onward = [(i, (i + 1) % n) for i in range(n)]

    def stop(i: Count, state: tuple[Rows, Staying]) -> tuple[Rows, Staying]:
        moving = context.over(jax.lax.ppermute, state[0], context.axes, perm=onward)
        owner = (context.index(context.axes) - i - 1) % n
        return visit(
            moving,
            state[1],
            jnp.clip(bags - owner * share, 0, share - 1),
            (bags // share == owner)[:, None],
        )

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(n), stop, (moving, staying))


def local_batch(context: Context, batch: Batch) -> Batch:
    """What a device looks up of its share."""
    return batch.unpooled() if _needs_ring(context, batch) else batch


def local_result(context: Context, batch: Batch, found: Rows) -> Rows:
    """A device's share of the result, from what it found for `local_batch`."""
    if not _needs_ring(context, batch):
        return found

    def add(total: Rows, _: None, bag: Array, due: Array) -> tuple[Rows, None]:
        return total + sum_segments(jnp.where(due, found, 0.0), bag, len(total)), None

    zeros = jnp.zeros((-(-batch.count // context.devices), found.shape[1]), found.dtype)
    return _ring(context, batch, add, zeros, None)[0]


def _local_term(context: Context, term: SparseTerm) -> SparseTerm:
    def pick(values: Rows, picked: Rows, bag: Array, due: Array) -> tuple[Rows, Rows]:
        return values, jnp.where(due, values[bag], picked)

    if not _needs_ring(context, term.batch):
        return term
    zeros = jnp.zeros((len(term.batch.ids), term.values.shape[1]), term.values.dtype)
    _, picked = _ring(context, term.batch, pick, term.values, zeros)
    return SparseTerm(term.batch.unpooled(), picked)


def local_terms(context: Context, terms: Terms) -> Terms:
    """A device's share of a gradient, with the values that its ids need."""
    return Terms(tuple(_local_term(context, term) for term in terms.sparse), terms.dense)
