"""Hashes keys to their buckets, and seeks them there. Everything here runs on one device.

On a mesh each key goes only to the owners of its two buckets, so a device's work shrinks as
devices are added. Checkpoints depend on the hash.
"""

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
from sparse_nnx.kernels.entries import range_of_row, run_numbers, run_starts
from sparse_nnx.storage.hashes import mix


def buckets_of(count: int | Int32[Array, " n"], keys: Keys) -> Int32[Array, "2 n"]:
    """Two different buckets for each key, among `count`, and -1 for padding."""
    low, high, limit = keys.low.view(np.uint32), keys.high.view(np.uint32), jnp.uint32(count)
    first = mix(low ^ mix(high + np.uint32(0x9E3779B9))) % limit
    second = first + 1 + mix(high ^ mix(low + np.uint32(0x7F4A7C15))) % (limit - 1)
    both = jnp.stack([first, jnp.where(second < limit, second, second - limit)])
    return jnp.where(keys.is_padding[None], -1, both.astype(jnp.int32))


def _probe_at_owners(
    context: Context, stored: Stored, addresses: UInt32[Array, "2 n"], keys: Keys, now: Array | None
) -> tuple[Stored, Array]:
    """Looks each key up in its two buckets, by sending it to the shards that own them.

    An address is `shard * shard_rows + row`. Returns the buckets, with last-seen times updated if
    `now` is given, and each key's cell state, which is 0 if the key is absent.
    """
    stack, kernels, count = context.stack, context.kernels, addresses.size
    asked = [jnp.tile(keys.low, 2), jnp.tile(keys.high, 2)]
    bits = (stack.shards * stack.shard_rows).bit_length()
    (addresses,), order, asked = kernels.sort_pairs([addresses.ravel()], [bits], asked)
    # A popular key is asked for once, or as often as other keys of its bucket come between.
    is_first = run_starts(addresses, *asked)
    number = run_numbers(is_first)
    targets = jnp.where(is_first, number, count)
    requests = [
        kernels.move(x, targets) for x in ((addresses % stack.shard_rows).astype(jnp.int32), *asked)
    ]
    limits = np.arange(stack.shards + 1, dtype=np.uint32) * stack.shard_rows
    starts = jnp.append(number, number[-1] + 1)[
        jnp.searchsorted(addresses, limits, method="scan_unrolled")
    ]
    window = window_for(stack, count, count)
    owners = (addresses // stack.shard_rows).astype(jnp.int32)
    rounds = -(-context.over(jax.lax.pmax, jnp.diff(starts).max(), context.axes) // window)

    def one_round(i: Count, state: tuple[Stored, Array]) -> tuple[Stored, Array]:
        cursors = starts[:-1] + i * window
        is_sent = (starts[1:] - cursors)[:, None] > jnp.arange(window, dtype=jnp.int32)[None]
        sent = jnp.stack([jnp.where(is_sent, windows(x, cursors, window), -1) for x in requests], 1)
        rows, low, high = jnp.moveaxis(context.swap(sent), 1, 0).reshape(3, -1)
        times = None if now is None else now[range_of_row([t.offset for t in stack.tables], rows)]
        pairs = jnp.stack([rows, jnp.full_like(rows, -1)], axis=1)
        stored, states = kernels.probe(state[0], stack.storage, pairs, Keys(low, high), times)
        rank = number - cursors.at[owners].get(mode="clip")
        answers = (
            context.swap(states.reshape(stack.shards, window)).at[owners, rank].get(mode="clip")
        )
        is_answered = (owners < stack.shards) & (rank >= 0) & (rank < window)
        return stored, jnp.where(is_answered, answers, state[1])

    state = one_round(jnp.int32(0), (stored, jnp.zeros(count, jnp.int32)))
    if now is None:  # The buckets stay out of the loop, which could copy them.
        states = jax.lax.fori_loop(
            jnp.int32(1), rounds, lambda i, x: one_round(i, (stored, x))[1], state[1]
        )
    else:
        stored, states = jax.lax.fori_loop(jnp.int32(1), rounds, one_round, state)
    return stored, kernels.move(states, order).reshape(2, -1).sum(axis=0, dtype=jnp.int32)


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
    for index, own in zip(indices, keys, strict=True):
        placement = stack.placement(stack.tables[index])
        buckets = buckets_of(placement.rows, own)
        address = placement.shard_of(buckets) * stack.shard_rows + placement.row_of(buckets)
        addresses.append(
            jnp.where(
                buckets < 0, -1 if stack.shards == 1 else stack.shards * stack.shard_rows, address
            )
        )
    joined, address = Keys.concatenate(keys), jnp.concatenate(addresses, axis=1)
    if stack.shards > 1:
        return _probe_at_owners(context, stored, address.astype(jnp.uint32), joined, now)
    if now is not None:
        now = jnp.concatenate(
            [jnp.full(x.shape, now[i]) for i, x in zip(indices, keys, strict=True)]
        )
    return context.kernels.probe(stored, stack.storage, address.T, joined, now)
