"""Cuts entries into the blocks that a kernel streams through. XLA does this, before the kernel.

Each block has a *record* for the scalar unit, with the lines to move, and *fields* for the vector
unit, with a value for each entry.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32, Shaped

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx.kernels.tpu_vector.words import planes
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

SUBLANES = 8
_TILE = 1024  # A DMA moves whole tiles of a 1-D array.
COUNT, SIZE, FARTHEST = range(3)
"""A record's header: its entries, the runs that end in it, and how far an entry must move."""
PART, WEIGHT, MOVES, ROW_VALUES = range(4)
"""The fields. `PART` is which of the fetched rows an entry is for, or -1 for padding."""

ByBlock = Int32[Array, "blocks block"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static shape of a kernel.

    Attributes:
      storage: that of the lines that are fetched for the entries.
      block: the entries in a block.
      row_values: how many values of per-row slots each entry brings.
    """

    storage: Storage
    block: int
    unroll: int
    weighted: bool
    row_values: int = 0
    quantization: QuantizationConfig | None = None

    @property
    def sum_width(self) -> int:
        """The lanes of a sum."""
        return self.storage.line_width * planes(self.storage)

    @property
    def words(self) -> int:
        """The length of a record: the source lines, the target lines and the header."""
        return round_up(2 * self.block + 3, _TILE)

    @property
    def fields(self) -> int:
        return round_up(ROW_VALUES + self.row_values, SUBLANES)


class Blocks(NamedTuple):
    """A kernel's first operands. Core `i` takes blocks `bounds[i]` up to `bounds[i + 1]`."""

    bounds: Int32[Array, " cores_and_one"]
    records: Int32[Array, " blocks_by_words"]
    fields: Int32[Array, "blocks fields block"]


def _pack(
    plan: Plan,
    bounds: Sequence[Array | int],
    lines: Sequence[ByBlock],
    header: Sequence[Shaped[Array, " blocks"]],
    fields: Sequence[Array],
) -> Blocks:
    count = len(lines[0])
    columns = [pad_to(x, (count, plan.block)) for x in lines] + [x[:, None] for x in header]
    records = pad_to(jnp.concatenate(columns, axis=1, dtype=jnp.int32), (count, plan.words))
    bits = jnp.stack([jax.lax.bitcast_convert_type(x, jnp.int32) for x in fields], axis=1)
    bits = pad_to(bits, (count, plan.fields, plan.block))
    return Blocks(jnp.array(bounds, jnp.int32), records.ravel(), bits)


def of_slabs(
    plan: Plan, cores: int, bags: int, rows: Int32[Array, "count length"], weights: Array | None
) -> Blocks:
    """Blocks of `bags` padded bags, in which id `j` of bag `b` is entry `j * bags + b`."""
    count = -(-len(rows) // bags)

    def by_block(x: Array, fill: int) -> Array:
        x = pad_to(x, (count * bags,), fill)
        return einops.rearrange(x, "(block bag) id -> block (id bag)", bag=bags)

    rows, k = by_block(rows, -1), plan.storage.row_multiple
    fields = [jnp.where(rows < 0, -1, rows % k)]
    fields += [] if weights is None else [by_block(weights, 0)]
    bounds = [-(-core * count // cores) for core in range(cores + 1)]
    lines = jnp.maximum(rows, 0) // k
    return _pack(plan, bounds, [lines, lines], [jnp.full(count, rows.shape[1], jnp.int32)], fields)


def _share(
    block: int, cores: int, targets: Array, others: Sequence[Array]
) -> tuple[list[Array | int], list[ByBlock]]:
    """Deals entries to one core or two, so that no run is split. Returns bounds, and blocks."""
    size = round_up(len(targets), block) + block * (cores - 1)
    arrays = [pad_to(targets, (size,), -1), *(pad_to(x, (size,)) for x in others)]
    end = (targets >= 0).sum(dtype=jnp.int32)
    bounds: list[Array | int] = [0]
    if cores == 2:  # The run in the middle, and all after it, move to the start of a block.
        middle = jax.lax.dynamic_index_in_dim(targets, end // 2, keepdims=False)
        split = ((targets >= 0) & (targets < middle)).sum(dtype=jnp.int32)
        gap, position = -split % block, jnp.arange(size, dtype=jnp.int32)
        arrays = [jnp.where(position < split, x, jnp.roll(x, gap)) for x in arrays]
        arrays[0] = jnp.where((position >= split) & (position < split + gap), -1, arrays[0])
        bounds, end = [0, (split + gap) // block], end + gap
    return [*bounds, -(-end // block)], [x.reshape(-1, block) for x in arrays]


def _moves(distance: ByBlock, targets: ByBlock) -> tuple[ByBlock, ByBlock]:
    """Precomputes the rolls of `runs.add_up`. Returns the field `MOVES`, and the targets."""
    moves = jnp.zeros_like(distance)
    for bit in range((distance.shape[1] - 1).bit_length()):
        moving = distance & (1 << bit)
        moves |= moving
        distance, targets = (
            jnp.maximum(
                jnp.where(moving > 0, 0, x), jnp.roll(jnp.where(moving > 0, x, 0), -(1 << bit), 1)
            )
            for x in (distance, targets)
        )
    return moves, targets


class Runs(NamedTuple):
    """Blocks of runs, and what is needed to find each entry's result among them.

    Attributes:
      ends: whether each entry is the last of its run.
      extra: the arrays that were passed along, by block.
    """

    blocks: Blocks
    targets: ByBlock
    ends: Bool[Array, "blocks block"]
    extra: list[ByBlock]

    def places(self) -> tuple[ByBlock, ByBlock]:
        """For each entry, the block in which its run ends, and its run's number there."""
        count, block = self.ends.shape
        first = block * jnp.arange(count, dtype=jnp.int32)[:, None]
        place = first + jnp.cumsum(self.ends, axis=1, dtype=jnp.int32) - 1
        place = jax.lax.cummin(jnp.where(self.ends, place, count * block - 1).ravel(), reverse=True)
        return jnp.divmod(place.reshape(count, block), block)


def of_runs(
    plan: Plan,
    cores: int,
    sources: Array,
    targets: Array,
    parts: Array,
    weights: Array | None,
    row_values: Sequence[Array] = (),
    extra: Sequence[Array] = (),
) -> Runs:
    """Blocks of entries whose `targets` rise, and then are -1. A *run* has one target."""
    others = [sources, parts, parts if weights is None else weights, *row_values, *extra]
    bounds, (targets, sources, parts, weights, *rest) = _share(plan.block, cores, targets, others)
    real = targets >= 0
    ends = real & (targets != jnp.append(targets.ravel()[1:], -1).reshape(targets.shape))
    # An entry is as far from its run's place as there are entries before it that end no run.
    distance = jnp.where(
        real, jnp.cumsum(~ends, axis=1, dtype=jnp.int32) - 1 + ends.astype(jnp.int32), 0
    )
    moves, lines = _moves(distance, jnp.maximum(targets, 0))
    header = [real.sum(axis=1), ends.sum(axis=1), distance.max(axis=1)]
    fields = [jnp.where(real, parts, -1), weights, moves, *rest[: plan.row_values]]
    blocks = _pack(plan, bounds, [sources, lines], header, fields)
    return Runs(blocks, targets, ends, rest[plan.row_values :])
