"""Keeps long sums accurate on kernels that add one value at a time.

The error of such a sum grows with its length. So the entries of a long bag, or of a row with many
gradients, are taken out, pooled in short pieces by a second gather, and then summed by XLA.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._arrays import once_if, pad_to, round_up, sum_segments
from sparse_nnx._types import Arrays, Rows, Stored
from sparse_nnx.kernels.adapter import TpuSuitedBackend
from sparse_nnx.kernels.entries import Entries, distinct_rows, join, only_if, sort_by_row, split
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.update import Update
from sparse_nnx.kernels.xla import XlaOnTpuBackend
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

_PIECE = 512
Sorted = tuple[Array, Array, Array | None]
"""The rows, bags and weights of entries, as `sort_by_row` gives them."""


class _LongRuns(NamedTuple):
    """Splits long runs of equal keys into pieces that are summed separately, for accuracy.

    Entries are cut into chunks of `_PIECE`. A run is long if it contains the first entries of two
    chunks, as every run of `2 * _PIECE` entries does. So each chunk has at most two pieces: the run
    of its own first entry, and the run of the next chunk's first entry.

    Attributes:
      inside: whether each entry is in a long run.
      piece: for each entry that is, the number of its piece. It never decreases.
      keys: the key of each piece.
      used: whether each piece is part of a long run.
    """

    inside: Bool[Array, " n"]
    piece: Int32[Array, " n"]
    keys: Int32[Array, " pieces"]
    used: Bool[Array, " pieces"]

    @classmethod
    def of(cls, keys: Int32[Array, " n"]) -> "_LongRuns":
        """From keys that rise, and may end in -1s."""
        chunks = pad_to(keys, (round_up(len(keys), _PIECE),), -1).reshape(-1, _PIECE)
        own = chunks[:, 0]
        following = jnp.append(own[1:], own[-1])
        linked = (own >= 0) & jnp.append(own[:-1] == own[1:], False)
        is_long = linked | jnp.roll(linked, 1)
        next_is_long = jnp.append(is_long[1:], False)
        later = chunks != own[:, None]
        inside = jnp.where(
            later, (chunks == following[:, None]) & next_is_long[:, None], is_long[:, None]
        )
        piece = 2 * jnp.arange(len(own), dtype=jnp.int32)[:, None] + later
        return cls(
            inside.ravel()[: len(keys)],
            piece.ravel()[: len(keys)],
            jnp.stack([own, following], axis=1).ravel(),
            jnp.stack([is_long, next_is_long], axis=1).ravel(),
        )

    def pieces(self, sources: Array, weights: Array | None) -> Entries:
        """A bag for each piece."""
        return Entries(jnp.where(self.inside, sources, -1), weights, self.piece, len(self.keys))


class SequentialBackend(TpuSuitedBackend):
    """A backend whose kernels take sorted entries, and add them up one at a time."""

    has_fixed_shapes = True

    @abc.abstractmethod
    def pool(
        self,
        stored: Stored,
        storage: Storage,
        entries: Entries,
        quantization: QuantizationConfig | None,
    ) -> Rows:
        """`pool_groups` for one ragged group. The result may have spare rows at its end."""

    @abc.abstractmethod
    def run_sorted(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        entries: Sorted,
        values: Rows,
        rule: Rule,
        program: Program,
        words: Array,
    ) -> Arrays:
        """`run` for sorted entries."""

    def pool_groups(
        self,
        stored: Stored,
        storage: Storage,
        groups: Sequence[Entries],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        entries = join(groups)
        if all(group.rows.shape[-1] <= 2 * _PIECE for group in groups):
            return split(self.pool(stored, storage, entries, quantization), groups)
        runs = _LongRuns.of(entries.bag_of_entry())
        short = dataclasses.replace(entries, rows=jnp.where(runs.inside, -1, entries.rows))
        pieces = self.pool(
            stored, storage, runs.pieces(entries.rows, entries.weights), quantization
        )
        long = sum_segments(pieces[: len(runs.keys)], runs.keys, entries.count)
        return split(
            self.pool(stored, storage, short, quantization)[: entries.count] + long, groups
        )

    def update(self, arrays: Sequence[Stored], update: Update) -> Arrays:
        """Runs the backend's kernels or, once rows count their own steps after a reset, XLA."""
        if (usual := update.without_own_steps()) is None:
            return super().update(arrays, update)
        arrays = (*super().update(arrays[:-1], usual), arrays[-1])
        is_due = jnp.logical_and(update.enabled, update.has_new_rows)
        return once_if(is_due, lambda arrays: XlaOnTpuBackend().update(arrays, update), arrays)

    def run(self, arrays: Sequence[Stored], update: Update, program: Program) -> Arrays:
        storage, rule, words = update.storage, update.rule, update.scalar_words(program)
        rows, bags, weights, _ = update.gradient.entries
        gradients = update.gradient.joined_values()
        entries = (rows := only_if(update.enabled, rows)), bags, weights
        if len(rows) > 2 * _PIECE:
            runs, packing = _LongRuns.of(rows), Storage.of_width(rule.width)
            count = len(runs.keys)
            pieces = self.pool(packing.encode(gradients), packing, runs.pieces(bags, weights), None)
            distinct, number = distinct_rows(runs.keys)
            used = jax.ops.segment_max(runs.used.astype(jnp.int32), number, count) > 0
            long = sort_by_row(join([Entries.single(jnp.where(used, distinct, -1))]))
            sums = sum_segments(pieces[:count], number, count)
            arrays = self.run_sorted(arrays, storage, long, sums, rule, program, words)
            short = Entries(jnp.where(runs.inside, -1, rows), weights, bags, len(gradients))
            entries = jax.lax.cond(runs.used.any(), lambda: sort_by_row(short), lambda: entries)
        return self.run_sorted(arrays, storage, entries, gradients, rule, program, words)
