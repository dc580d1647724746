"""Splits a global batch evenly over the devices, whatever its size.

A ragged batch that comes in parts, with a buffer for each device, is split between them.

A single buffer can't be cut where its bags end, since that depends on its offsets. Where padding
costs nothing, every device gets the whole buffer, and ignores the ids outside its own bags.
Elsewhere the buffer is split by id, so a bag's ids may lie on other devices than its result. A ring
then passes one device's worth of results along at a time, and no device holds them all.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Int32

from sparse_nnx._arrays import pad_to, round_up, sum_segments
from sparse_nnx._types import PADDING, Count, Rows
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms

Staying = TypeVar("Staying")


def _pad(context: Context, x: Array, fill: int = 0) -> Array:
    return pad_to(x, (round_up(len(x), context.devices),), fill) if context.splits_batch else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitRagged:
    """A ragged batch in a form that can be cut anywhere.

    Attributes:
      each_id: a bag for each id, weighted by the id's factor.
      bags: the bag that each id belongs to, of `count`.
    """

    each_id: Batch
    bags: Int32[Array, " n"]
    count: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedRagged:
    """A ragged batch replicated on every device, each of which handles an equal range of bags.

    Its offsets are valid, and padded so that the number of devices divides the number of bags.
    """

    batch: Batch


Share: TypeAlias = Batch | SplitRagged | SharedRagged


def splits_by_part(batch: Batch, devices: int) -> bool:
    """Whether a batch is ragged, and has as many buffers for each of the devices."""
    has_parts = batch.offsets is not None and len(batch.ids.shape) > 1
    return has_parts and math.prod(batch.ids.shape[:-1]) % devices == 0


def even_batch(context: Context, batch: Batch) -> Any:
    """The batch as a `Share`, padded so that the devices can split its first axis."""
    if context.splits_batch and splits_by_part(batch, context.devices):
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), batch)
    flat = batch.flat()
    if not context.splits_batch:
        return flat
    if flat.offsets is not None and context.backend.skips_padding:
        offsets = jnp.where(flat.has_sound_offsets(), flat.offsets, 0)
        offsets = jnp.pad(offsets, (0, -flat.count % context.devices), mode="edge")
        return SharedRagged(flat.replace(offsets=offsets))
    own = flat if flat.offsets is None else flat.unpooled(flat.factors())
    weights = None if own.weights is None else _pad(context, own.weights)
    own = own.replace(ids=_pad(context, own.ids, PADDING), weights=weights)
    if flat.offsets is None:
        return own
    return SplitRagged(own, _pad(context, flat.bag_numbers(), flat.count - 1), flat.count)


def even_terms(context: Context, terms: Terms) -> Terms:
    """Applies `even_batch` to each sparse term and pads its values. Empty terms are dropped."""
    sparse = (
        SparseTerm(even_batch(context, x.batch), _pad(context, x.values.reshape(-1, x.table.width)))
        for x in terms.sparse
        if not x.batch.is_empty
    )
    return Terms(tuple(sparse), terms.dense)


def share_spec(context: Context, share: Share) -> PartitionSpec:
    """How the arrays of a share are split over the devices."""
    return PartitionSpec() if isinstance(share, SharedRagged) else context.batch_spec


def terms_spec(context: Context, terms: Terms) -> Terms:
    """How `even_terms` are split: sparse ones as the batch is, and dense ones as the table is."""
    specs: tuple = (context.batch_spec, context.stack.spec, PartitionSpec())
    return Terms(
        tuple(
            SparseTerm(cast(Batch, share_spec(context, x.batch)), specs[0]) for x in terms.sparse
        ),
        tuple(DenseTerm(specs[1], specs[2], x.table) for x in terms.dense),
    )


def _ring(
    context: Context,
    batch: SplitRagged,
    visit: Callable[[Rows, Staying, Array, Array], tuple[Rows, Staying]],
    moving: Rows,
    staying: Staying,
) -> tuple[Rows, Staying]:
    """Passes `moving`, a row for each bag of one device's share, once around all devices.

    At each stop it calls `visit(moving, staying, bag, due)`. For each of this device's ids, `due`
    says whether its bag is in the visiting share, and `bag`, which never decreases, where in it.
    """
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


def local_batch(context: Context, share: Share) -> Batch:
    """The batch that this device looks up, given its `share` of the global batch."""
    if isinstance(share, SplitRagged):
        return share.each_id
    if isinstance(share, Batch):
        return share.flat() if splits_by_part(share, 1) else share
    count, offsets = share.batch.count // context.devices, cast(Array, share.batch.offsets)
    first = context.index(context.axes) * count
    return share.batch.replace(offsets=jax.lax.dynamic_slice_in_dim(offsets, first, count + 1))


def local_result(context: Context, batch: Share, found: Rows) -> Rows:
    """A device's share of the result, from what it found for `local_batch`."""
    if not isinstance(batch, SplitRagged):
        return found

    def add(total: Rows, _: None, bag: Array, due: Array) -> tuple[Rows, None]:
        return total + sum_segments(jnp.where(due, found, 0.0), bag, len(total)), None

    zeros = jnp.zeros((-(-batch.count // context.devices), found.shape[1]), found.dtype)
    return _ring(context, batch, add, zeros, None)[0]


def _local_term(context: Context, term: SparseTerm) -> SparseTerm:
    def pick(values: Rows, picked: Rows, bag: Array, due: Array) -> tuple[Rows, Rows]:
        return values, jnp.where(due, values[bag], picked)

    batch: Share = term.batch
    if not isinstance(batch, SplitRagged):
        return term
    zeros = jnp.zeros((len(batch.bags), term.values.shape[1]), term.values.dtype)
    _, picked = _ring(context, batch, pick, term.values, zeros)
    return SparseTerm(batch.each_id, picked)


def local_terms(context: Context, terms: Terms) -> Terms:
    """A device's share of a gradient, with the values that its ids need."""
    return Terms(tuple(_local_term(context, term) for term in terms.sparse), terms.dense)
