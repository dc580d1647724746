"""Processes a gradient that is mostly padding a window at a time, to bound its memory.

With bags that are pooled at the owners, each of `N` shards gets every device's ids, and owns about
one in `N`. Plain XLA would hold a row of floats for each of them all.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import COMPUTE_DTYPE, Count, Rows
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.entries import SortedEntries
from sparse_nnx.kernels.update import Gradient

Carry = TypeVar("Carry")
_ROOM = 0.28  # A window's share of the ids that a shard can expect to own. Four hold them all.


def fold_in_windows(
    context: Context,
    consume: Callable[[Context, Carry, list[Batch], list[Rows]], Carry],
    carry: Carry,
    batches: Sequence[Batch],
    values: Sequence[Rows],
) -> Carry:
    """`consume`, on the summed gradients of one window of the sorted ids after another.

    It stops at the padding. A row whose ids cross a window's end is held back for the next.
    """
    stack, kernels = context.stack, context.backend
    gradient = kernels.gradient(batches, values, stack.storage.width)
    entries: SortedEntries = gradient.entries._replace(unsorted=None)
    size = math.ceil(_ROOM * len(entries.rows) / stack.shards)
    room = (round_up(len(entries.rows), size) + 1,)
    entries = jax.tree.map(lambda x: pad_to(x, room), entries)._replace(
        rows=pad_to(entries.rows, room, -1)
    )
    joined = [gradient.joined_values()]

    def one_window(state: tuple[Count, Array, Carry]) -> tuple[Count, Array, Carry]:
        start, held, carry = state
        window = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), entries)
        rows, sums = kernels.merge(Gradient(window, joined, gradient.width))
        sums, goes_on = sums.at[0].add(held), (rows == entries.rows[start + size]) & (rows >= 0)
        batch = Batch.of_rows(jnp.where(goes_on, -1, rows), stack.shard_rows, gradient.width)
        held = jnp.where(goes_on.any(), sums[goes_on.argmax()], 0)
        return start + size, held, consume(context, carry, [batch], [sums])

    start = jnp.int32(0), jnp.zeros(gradient.width, COMPUTE_DTYPE), carry
    return jax.lax.while_loop(lambda state: entries.rows[state[0]] >= 0, one_window, start)[2]
