"""Sends records of integers to the shards that own them. Everything here runs on one device."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import Count
from sparse_nnx.exchange.context import Context
from sparse_nnx.exchange.distinct import windows
from sparse_nnx.exchange.plan import window_for

Carry = TypeVar("Carry")


class ByOwner(NamedTuple):
    """Some records' positions, sorted by owner. Those of one owner keep their order.

    Attributes:
      starts: where each owner's positions start, and then where the last one's end.
    """

    positions: Int32[Array, " n"]
    starts: Int32[Array, " shards+1"]

    @classmethod
    def of(cls, context: Context, owners: Int32[Array, " n"]) -> "ByOwner":
        """An owner of -1 marks padding."""
        shards = context.stack.shards
        key = jnp.where(owners < 0, shards, owners).astype(jnp.uint32)
        (key,), positions, _ = context.kernels.sort_pairs([key], [shards.bit_length()], ())
        before = jnp.arange(-1, shards, dtype=jnp.int32)
        return cls(positions, context.kernels.count_up_to(key.astype(jnp.int32), before))

    def window(
        self, first: Count | int, size: int
    ) -> tuple[Int32[Array, "shards size"], Bool[Array, "shards size"]]:
        """`size` positions for each owner, from its `first` on, and which of them are real."""
        cursors = self.starts[:-1] + first
        is_real = jnp.arange(size, dtype=jnp.int32)[None] < (self.starts[1:] - cursors)[:, None]
        return jnp.where(is_real, windows(self.positions, cursors, size), 0), is_real


def deliver(
    context: Context,
    owners: Int32[Array, " n"],
    records: Int32[Array, "n fields"],
    expected: int,
    consume: Callable[[Carry, Int32[Array, "m fields"]], Carry],
    carry: Carry,
) -> Carry:
    """Folds `consume` over the records that this shard owns, from all shards, in bounded rounds.

    Args:
      owners: each record's shard, or -1 for padding. Padding arrives as a record of -1s.
      expected: how many real records a device usually has. More only take more rounds.
    """
    if context.stack.shards == 1:
        return consume(carry, jnp.where(owners[:, None] < 0, -1, records))
    by_owner, size = ByOwner.of(context, owners), window_for(context.stack, expected, len(owners))
    longest = context.over(jax.lax.pmax, jnp.diff(by_owner.starts).max(), context.stack.axes)

    def one_round(i: Count, carry: Carry) -> Carry:
        positions, is_real = by_owner.window(i * size, size)
        received = context.swap(jnp.where(is_real[..., None], records[positions], -1))
        return consume(carry, received.reshape(-1, records.shape[1]))

    return jax.lax.fori_loop(jnp.int32(0), -(-longest // size), one_round, carry)
