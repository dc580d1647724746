"""Seeks keys in their buckets. Everything here runs on one device.

On a mesh each key goes only to the owner of its group.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32, UInt32

from sparse_nnx._types import Count, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.distinct import windows
from sparse_nnx.exchange.plan import window_for
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.entries import range_of_row, run_starts
from sparse_nnx.vocabulary import groups
from sparse_nnx.vocabulary.space import BUCKETS_A_GROUP, GROUP_WIDTH


def runs_of_one_length(keys: Sequence[Keys]) -> list[list[int]]:
    """The positions of neighbouring flat arrays that are equally long. A run is one XLA kernel."""
    return [list(run) for _, run in itertools.groupby(range(len(keys)), lambda i: keys[i].shape)]


def for_each_key(values: Int32[Array, " arrays"], keys: Sequence[Keys]) -> Int32[Array, " n"]:
    """Repeats the value of each flat array for each of its keys."""
    return jnp.concatenate(
        [
            jnp.broadcast_to(
                values[run[0] : run[-1] + 1, None], (len(run), *keys[run[0]].shape)
            ).ravel()
            for run in runs_of_one_length(keys)
        ]
    )


def _counts_uses(stored: Stored, now: Array | None) -> bool:
    return now is not None and stored.shape[1] > GROUP_WIDTH


def _probe(
    context: Context,
    stored: Stored,
    lines: Array,
    keys: Keys,
    times: Array | None,
    sightings: Array | int = 1,
) -> tuple[Stored, Array]:
    """The states of keys whose groups are those lines. With `times`, the keys count as seen."""
    pairs = groups.pairs_in(stored, lines, keys)
    stored, found = context.kernels.probe(stored, pairs, keys, times)
    if _counts_uses(stored, times):
        uses = groups.Uses.of(stored, pairs, jnp.where(found.state > 0, found.cell, -1))
        stored = uses.add(context, stored, sightings)
    return stored, found.state


def _probe_at_owners(
    context: Context, stored: Stored, addresses: UInt32[Array, " n"], keys: Keys, now: Array | None
) -> tuple[Stored, Array]:
    """`_probe` for keys anywhere. A group's address is `shard * shard_rows + line`."""
    stack, kernels, count = context.stack, context.kernels, addresses.size
    # Sorted by bucket, a popular key is asked for once, or as often as others come between.
    buckets = addresses * BUCKETS_A_GROUP + groups.places_of(keys)[:, 0].view(np.uint32)
    bits = ((stack.shards * stack.shard_rows + 1) * BUCKETS_A_GROUP).bit_length()
    (buckets,), order, asked = kernels.sort_pairs([buckets], [bits], [keys.low, keys.high])
    addresses, is_first = buckets // BUCKETS_A_GROUP, run_starts(buckets, *asked)
    number = kernels.running_sums(is_first) - 1
    targets = jnp.where(is_first, number, count)
    lines = (addresses % stack.shard_rows).astype(jnp.int32)
    requests = [kernels.move(x, targets) for x in (lines, *asked)]
    if _counts_uses(stored, now):
        requests.append(jax.ops.segment_sum(jnp.ones_like(number), number, count, True))
    owners = (addresses // stack.shard_rows).astype(jnp.int32)
    firsts = kernels.count_up_to(owners, jnp.arange(-1, stack.shards, dtype=jnp.int32))
    starts = jnp.append(number, number[-1] + 1)[firsts]
    window = window_for(stack, count, count)
    rounds = -(-context.over(jax.lax.pmax, jnp.diff(starts).max(), context.axes) // window)

    def one_round(i: Count, state: tuple[Stored, Array]) -> tuple[Stored, Array]:
        cursors = starts[:-1] + i * window
        is_sent = (starts[1:] - cursors)[:, None] > jnp.arange(window, dtype=jnp.int32)[None]
        sent = jnp.stack([jnp.where(is_sent, windows(x, cursors, window), -1) for x in requests], 1)
        received = jnp.moveaxis(context.swap(sent), 1, 0).reshape(len(requests), -1)
        lines, low, high, *sightings = received
        times = None if now is None else now[range_of_row([t.offset for t in stack.tables], lines)]
        stored, states = _probe(context, state[0], lines, Keys(low, high), times, *sightings)
        rank = number - cursors.at[owners].get(mode="clip")
        answers = context.swap(states.reshape(stack.shards, window))
        is_answered = (owners < stack.shards) & (rank >= 0) & (rank < window)
        return stored, jnp.where(is_answered, answers.at[owners, rank].get(mode="clip"), state[1])

    state = one_round(jnp.int32(0), (stored, jnp.zeros(count, jnp.int32)))
    if now is None:  # The buckets stay out of the loop, which could copy them.
        states = jax.lax.fori_loop(
            jnp.int32(1), rounds, lambda i, x: one_round(i, (stored, x))[1], state[1]
        )
    else:
        stored, states = jax.lax.fori_loop(jnp.int32(1), rounds, one_round, state)
    return stored, kernels.move(states, order)


def find_states(
    context: Context,
    stored: Stored,
    indices: Sequence[int],
    keys: Sequence[Keys],
    now: Array | None = None,
) -> tuple[Stored, Int32[Array, " n"]]:
    """Looks up each flat array `keys[i]` in vocabulary `indices[i]`, and gives the cell states.

    A state is `row + 1` for a key with a row, minus its count for a key that is not yet admitted,
    and 0 for an unknown key.

    Args:
      now: if given, the time of each vocabulary, at which the keys that are found were last seen.

    Returns:
      The buckets, and the states of all the keys, one array after another.
    """
    stack, addresses = context.stack, []
    nowhere = -1 if stack.shards == 1 else stack.shards * stack.shard_rows
    for run in runs_of_one_length(keys):
        own = Keys.concatenate([keys[i] for i in run]).reshape(len(run), -1)
        placement = stack.placements(jnp.array([[indices[i]] for i in run], jnp.int32))
        group = groups.group_of(placement.rows, own)
        address = placement.shard_of(group) * stack.shard_rows + placement.row_of(group)
        addresses.append(jnp.where(group < 0, nowhere, address).ravel())
    joined, address = Keys.concatenate(keys), jnp.concatenate(addresses)
    if stack.shards > 1:
        return _probe_at_owners(context, stored, address.astype(jnp.uint32), joined, now)
    if now is not None:
        now = for_each_key(now[np.array(indices)], keys)
    return _probe(context, stored, address, joined, now)
