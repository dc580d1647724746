"""Counts the bytes that a device sends for keys, as `finding` and `admission` send them."""

from typing import NamedTuple

from sparse_nnx.exchange.plan import window_for
from sparse_nnx.vocabulary import admission
from sparse_nnx.vocabulary.space import KeySpace


class KeyTraffic(NamedTuple):
    """What a device sends, unless keys crowd onto a shard. Eviction is left out.

    Attributes:
      each_step: the bytes for `admit` and the lookup to find the keys.
      each_round: the bytes to admit up to `round_size` new keys of each device.
    """

    each_step: int
    each_round: int
    round_size: int


def key_traffic(space: KeySpace, keys: int, devices: int) -> KeyTraffic:
    """For a step in which each device has that many keys."""
    stack = space.buckets
    shards, copies = stack.shards, devices // stack.shards
    admitted = keys * copies  # The copies of a shard all admit the keys of all.
    words = 2 * keys * (copies - 1)
    # A request is a line and a key's two halves, and perhaps a count. The answer is one word.
    words += (shards - 1) * window_for(stack, keys, keys) * 4
    words += (shards - 1) * window_for(stack, admitted, admitted) * (4 + space.counts_uses)

    size = admission.round_size(admitted)
    window = admission.round_window(size, shards)
    records = (shards - 1) * (1 + window + window_for(stack, size, shards * window))
    summed = 2 * admission.turns_a_round(space, size) * (shards - 1) // shards
    return KeyTraffic(4 * words, 4 * (4 * records + summed), size)
