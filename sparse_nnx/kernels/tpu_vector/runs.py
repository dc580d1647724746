"""Sums runs of entries that have one target, on whole registers.

Run `r` of a block should end up summed in line `r`, so each entry must move up by some distance.
It does so a bit of that distance at a time, lowest first. Distances never decrease along a block,
and grow by one line a line only within a run. So two entries meet only if they are of one run and
have the same way left to go, and they are then added. That takes `log2(block)` rolls, and sums in
pairs, which keeps long sums accurate.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from sparse_nnx._types import Count
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.tpu_vector.blocks import FARTHEST, MOVES, SIZE, SUBLANES, Plan
from sparse_nnx.kernels.tpu_vector.pipeline import Pipeline


class Sums(NamedTuple):
    """Scratch memory for one kind of value.

    Attributes:
      lines: the entries' values, and then the runs' sums.
      carry: in its first line, the sum so far of a run that goes on in the next block.
      error: what rounding has taken from that sum.
    """

    lines: Ref
    carry: Ref
    error: Ref

    @classmethod
    def shapes(cls, plan: Plan, dtype: DTypeLike = jnp.float32) -> "Sums":
        sizes = plan.block, SUBLANES, SUBLANES
        return cls(*(pltpu.VMEM((n, plan.sum_width), dtype) for n in sizes))

    def clear(self) -> None:
        self.carry[...] = self.error[...] = jnp.zeros(self.carry.shape, self.carry.dtype)


def _carry_over(sums: Sums, size: Count) -> None:
    """Carries the partial sum of a run of equal targets across the boundary between blocks.

    It adds the previous block's carry to this block's first sum, and saves the sum of the
    unfinished run, in line `size`, as the new carry.
    """
    sublane = jax.lax.broadcasted_iota(jnp.int32, sums.carry.shape, 0)
    carry, zeros = sums.carry[...], jnp.zeros_like(sums.carry[...])
    added = sums.lines[:SUBLANES, :] + sums.error[...]
    sums.lines[:SUBLANES, :] = total = carry + added
    if total.dtype == jnp.float32:  # Kahan's summation, for a run of thousands of blocks.
        goes_on = (sublane + size == 0) & (jnp.abs(total) < jnp.inf)
        sums.error[...] = jnp.where(goes_on, added - (total - carry), zeros)
    first = pl.multiple_of(jnp.minimum(size, sums.lines.shape[0] - 1) & -SUBLANES, SUBLANES)
    x = jnp.where(sublane == size - first, sums.lines[pl.ds(first, SUBLANES), :], zeros)
    for shift in (1, 2, 4):
        x += pltpu.roll(x, shift, 0)
    sums.carry[...] = jnp.where(sublane == 0, x, zeros)


def add_up(pipeline: Pipeline, block: Count, sums: Sequence[Sums], values: Sequence[Array]) -> None:
    """Leaves the sums of the runs that end in a block at the start of each `Sums.lines`."""
    for each, x in zip(sums, values, strict=True):
        each.lines[...] = x

    def move(bits: range) -> None:
        lines, size = [each.lines[...] for each in sums], pipeline.plan.block
        moves = jnp.broadcast_to(pipeline.field(MOVES), lines[0].shape)
        for bit in bits:
            moving, up = moves & (1 << bit) != 0, size - (1 << bit)
            lines = [
                jnp.where(moving, 0, x) + pltpu.roll(jnp.where(moving, x, 0), up, 0) for x in lines
            ]
        for each, x in zip(sums, lines, strict=True):
            each.lines[...] = x

    bits = range((pipeline.plan.block - 1).bit_length())
    for some in filter(None, (bits[:2], bits[2:4], bits[4:])):  # Few repeats need few rolls.
        pl.when(pipeline.header(block, FARTHEST) >> some[0] > 0)(functools.partial(move, some))

    for each in sums:
        _carry_over(each, pipeline.header(block, SIZE))
