"""The exchange of ids, with which both a lookup and an update begin.

It reads no table and no gradient, so XLA may overlap it with dense work. An update repeats exactly
the operations of its lookup, and XLA runs them once for both: the ids travel once.

Everything here runs on one device's share of the batch.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32, UInt32

from sparse_nnx._types import Count, Rows
from sparse_nnx.exchange import splitting
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.distinct import END, Distinct, RowHash, find_distinct, with_indices
from sparse_nnx.exchange.messages import Collective, send_together
from sparse_nnx.exchange.plan import Load, Plan, Route, plan_for
from sparse_nnx.exchange.splitting import Share, SharedRagged
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.stack import Table

_COPIES = 3
"""How many copies of a message exist at once: as it is made, as it is sent, and as it arrives."""


class Feature(NamedTuple):
    """One feature's batch on this device, with the route chosen for its exchange.

    Attributes:
      position: its index among the batches that the caller gave.
      batch: this device's bags, with the combiner `"sum"`.
      scales: what the real combiner multiplies each bag's sum by, or `None`.
      gathered_batch: if it is pooled at the owners, the bags of all the shards' devices, by device.
      is_shared: whether `gathered_batch` is instead the whole batch, which every device has.
    """

    position: int
    route: Route
    batch: Batch
    scales: Float32[Array, "bags 1"] | None
    gathered_batch: Batch | None = None
    is_shared: bool = False

    def scaled(self, by_bag: Rows) -> Rows:
        return by_bag if self.scales is None else by_bag * self.scales


@dataclasses.dataclass(frozen=True)
class Routes:
    """Where one stack's ids go.

    Attributes:
      distinct: the rows of the features that are fetched, or `None` if none is.
      requests: the rows of this shard that each device asks for in the first round, then -1s.
      longest: the most distinct rows that any device needs from any one shard.
      first_left_out: for each shard, the least hash that some device can't fit in the first round.
    """

    context: Context
    plan: Plan
    features: Sequence[Feature]
    distinct: Distinct | None = None
    requests: Int32[Array, "shards window"] | None = None
    longest: Count | None = None
    first_left_out: UInt32[Array, " shards"] | None = None

    def taking(self, route: Route) -> list[Feature]:
        return [feature for feature in self.features if feature.route is route]

    @property
    def first_cursors(self) -> Int32[Array, " shards"]:
        """For each shard, the index of the first distinct row that it owns."""
        assert self.distinct is not None
        return self.distinct.starts[:-1]

    @property
    def used_rows(self) -> Count:
        """How many rows of the first round's buffers some device fills."""
        assert self.longest is not None
        return jnp.minimum(self.longest, self.plan.window)

    def wanted(self, cursors: Int32[Array, " shards"]) -> Int32[Array, "shards window"]:
        """The rows to ask each shard for, from its cursor on."""
        assert self.distinct is not None
        hashes = self.distinct.hashes_from(cursors, self.plan.window)
        rows = RowHash.of(self.context.stack).decode(hashes)
        return jnp.where(hashes == jnp.uint32(END), -1, rows)

    def next_hashes(self, cursors: Int32[Array, " shards"]) -> UInt32[Array, " shards"]:
        """For each shard, the hash of the first row left out of a round starting at `cursors`."""
        assert self.distinct is not None
        return self.distinct.hashes_from(cursors + self.plan.window, 1)[:, 0]

    def in_buffer(self, cursors: Int32[Array, " shards"]) -> list[Batch]:
        """The `FETCH` batches, with ids that index the buffer of a round starting at `cursors`."""
        assert self.distinct is not None
        indices = self.distinct.indices_in_buffer(cursors, self.plan.window)
        indices = self.context.kernels.move(indices, self.distinct.order)
        batches = [feature.batch for feature in self.taking(Route.FETCH)]
        return with_indices(batches, indices, self.context.stack.shards * self.plan.window)


def owned_part(context: Context, batch: Batch) -> Batch:
    """Flattens a batch and maps its ids to this shard's rows. Other shards' ids become padding."""
    stack, flat = context.stack, batch.flat()
    rows = stack.placement(batch.table).rows_in(context.index(stack.axes), flat.ids)
    return flat.replace(ids=rows, table=Table.of_array(stack.shard_rows, batch.table.width))


def _planned(context: Context, shares: Sequence[Share]) -> Routes:
    # The order of a gradient's terms may differ from that of its lookup.
    local = [splitting.local_batch(context, share) for share in shares]
    order = sorted(range(len(local)), key=lambda i: (local[i].table.offset, local[i].ids.shape))
    is_shared = [isinstance(share, SharedRagged) for share in shares]
    loads = [Load.of(local[i], context.devices if is_shared[i] else 1) for i in order]
    plan, features = plan_for(context.stack, context.copies, loads), []
    for i, route in zip(order, plan.routes, strict=True):
        # Partial sums are added up later, so only whole rows may be rounded this early.
        dtype = local[i].dtype if local[i].is_unpooled and route is not Route.POOL else FLOAT32
        batch, scales = local[i].replace(combiner="sum", dtype=dtype), local[i].bag_scales()
        whole = (
            cast(SharedRagged, shares[i]).batch
            if is_shared[i]
            else jax.tree.map(lambda x: x[None], batch)
        )
        gathered_batch = (
            whole.replace(combiner="sum", dtype=dtype).without_nan()
            if route is Route.POOL
            else None
        )
        features.append(Feature(i, route, batch, scales, gathered_batch, is_shared[i]))
    routes = Routes(context, plan, features)
    if not (fetched := [feature.batch for feature in routes.taking(Route.FETCH)]):
        return routes
    return dataclasses.replace(
        routes, distinct=find_distinct(context.stack, context.kernels, fetched)
    )


def gather_pooled_ids(collective: Collective, stacks: Sequence[Routes]) -> list[Routes]:
    """Gathers the ids of `POOL` features with `collective`, into each `Feature.gathered_batch`."""
    own = [
        [None if x.is_shared else x.gathered_batch for x in routes.features] for routes in stacks
    ]
    return [
        dataclasses.replace(
            routes,
            features=[
                x._replace(gathered_batch=new or x.gathered_batch)
                for x, new in zip(routes.features, gathered, strict=True)
            ],
        )
        for routes, gathered in zip(stacks, send_together(collective, own), strict=True)
    ]


def _before_buffers(stacks: Sequence[Routes]) -> list[Routes]:
    """Tells the backend how much memory the rows and gradients on these routes will take."""

    def values(routes: Routes) -> int:
        stack, bags = routes.context.stack, sum(x.batch.count for x in routes.taking(Route.POOL))
        return stack.shards * (routes.plan.window + bags) * stack.storage.width

    ids = [(x.requests, [feature.gathered_batch for feature in x.features]) for x in stacks]
    nbytes = _COPIES * FLOAT32.itemsize * sum(map(values, stacks))
    return [
        dataclasses.replace(
            routes,
            requests=requests,
            features=[
                x._replace(gathered_batch=y) for x, y in zip(routes.features, pooled, strict=True)
            ],
        )
        for routes, (requests, pooled) in zip(
            stacks, stacks[0].context.backend.before_buffers(nbytes, ids), strict=True
        )
    ]


def find_routes(contexts: Sequence[Context], shares: Sequence[Sequence[Share]]) -> list[Routes]:
    """Plans the exchange of some stacks on one mesh, and sends their ids, in three collectives."""
    context = contexts[0]
    stacks = gather_pooled_ids(context.from_shards, [*map(_planned, contexts, shares)])
    fetching = {i: routes for i, routes in enumerate(stacks) if routes.distinct is not None}
    if not fetching:
        return _before_buffers(stacks)
    requests = send_together(context.swap, [x.wanted(x.first_cursors) for x in fetching.values()])

    def extremes(routes: Routes) -> Array:
        """The bitwise complement of each shard's first left-out hash, then the most rows needed.

        With the complements, one `pmax` finds both the smallest hashes and the largest count.
        """
        longest = jnp.diff(cast(Distinct, routes.distinct).starts).max().astype(jnp.uint32)
        return jnp.append(~routes.next_hashes(routes.first_cursors), longest)

    agreed = context.over(
        jax.lax.pmax, jnp.stack([*map(extremes, fetching.values())]), context.axes
    )
    for (i, routes), own, found in zip(fetching.items(), requests, agreed, strict=True):
        stacks[i] = dataclasses.replace(
            routes, requests=own, longest=found[-1].astype(jnp.int32), first_left_out=~found[:-1]
        )
    return _before_buffers(stacks)
