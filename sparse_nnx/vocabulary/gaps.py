"""The rows below `next_row` that have no key. Only `assign` leaves any, and `admit` fills them.

They are the bits of some words that follow a vocabulary's counters. The lowest are filled first,
so the counters tell how many are left, and only `assign` has to write the bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._arrays import pad_to
from sparse_nnx.vocabulary.placing import Counters

_COUNTERS = len(Counters._fields)


def length(capacity: int) -> int:
    """That of the array which holds the counters and the bits."""
    return _COUNTERS + -(-capacity // 32)


def counters_in(numbers: Array) -> Counters:
    return Counters(*(numbers[..., i] for i in range(_COUNTERS)))


def with_counters(numbers: Array, counters: Counters) -> Array:
    return numbers.at[:_COUNTERS].set(jnp.stack(counters))


def with_gaps(numbers: Array, owned: Bool[Array, " capacity"]) -> Array:
    """The counters, followed by the bits for those owners."""
    is_gap = ~owned & (jnp.arange(len(owned)) < counters_in(numbers).next_row)
    bits = pad_to(is_gap, (32 * (length(len(owned)) - _COUNTERS),)).reshape(-1, 32)
    words = (bits.astype(np.uint32) << np.arange(32, dtype=np.uint32)[None]).sum(1, dtype=np.uint32)
    return jnp.concatenate([numbers[:_COUNTERS], words.view(np.int32)])


def free_rows(numbers: Array, count: int) -> Int32[Array, " count"]:
    """The rows to give out next, in order. They may run past the capacity."""
    counters, index = counters_in(numbers), jnp.arange(count, dtype=jnp.int32)
    left = counters.next_row - counters.size

    def among_gaps() -> Array:
        words = numbers[_COUNTERS:].view(np.uint32)
        totals = jnp.cumsum(jax.lax.population_count(words), dtype=jnp.int32)
        wanted = totals[-1] - left + index
        word = jnp.minimum(jnp.searchsorted(totals, wanted, side="right"), len(words) - 1)
        # The gap is the highest bit from which on the word has `rank` set.
        rank, bit = totals[word] - wanted, jnp.zeros(count, np.uint32)
        for step in (16, 8, 4, 2, 1):
            found = jax.lax.population_count(words[word] >> bit + step).astype(jnp.int32)
            bit = jnp.where(found >= rank, bit + step, bit)
        gap = (32 * word + bit.astype(jnp.int32)).astype(jnp.int32)
        return jnp.where(index < left, gap, counters.size + index)

    return jax.lax.cond(left > 0, among_gaps, lambda: counters.size + index)
