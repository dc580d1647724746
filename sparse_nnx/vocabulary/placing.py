"""Gives keys cells in their buckets, and rows. Everything here runs on one device.

Every device has all the keys that want a cell, and makes the same decisions. Each writes the
buckets that it holds. So no row depends on the mesh, the backend or on timing.

All keys choose a cell at once. Of those that chose the same bucket the first gets its cell, and the
others choose again in the next round. So a round leaves only the rare conflicts.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import PADDING, Count, PyTree, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.counting import saturating_add
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.buckets import CELLS
from sparse_nnx.kernels.cells import COUNTED, EVICTS, CellRequest, Choice
from sparse_nnx.kernels.entries import run_starts
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import MAX_ROWS
from sparse_nnx.vocabulary import free_rows
from sparse_nnx.vocabulary.finding import buckets_of
from sparse_nnx.vocabulary.space import Counters, KeyArrays, KeySpace

_SMALLEST_TIER = 256


class Arrivals(NamedTuple):
    """Distinct keys waiting to be stored in cells, sorted by vocabulary.

    Attributes:
      length: the number of valid entries. The arrays are padded beyond it.
      vocabulary: the index of each key's vocabulary.
      state, time: the values to store in each key's cell. During `admit`, the state is minus the
        number of times that the key occurs in this batch.
    """

    length: Count
    vocabulary: Int32[Array, " n"]
    keys: Keys
    state: Int32[Array, " n"]
    time: Int32[Array, " n"]


class GivenRows(NamedTuple):
    """The rows that keys have been given, each with its vocabulary. The first `length` are real."""

    length: Count
    vocabulary: Int32[Array, " n"]
    rows: Int32[Array, " n"]


def tiers(size: int) -> list[int]:
    """Decreasing buffer sizes for up to `size` keys: `size`, then 1/4 and 1/48 of it if not tiny.

    Usually few keys in a batch are new, so a smaller buffer is enough.
    """
    return [size, *(size // share for share in (4, 48) if size // share >= _SMALLEST_TIER)]


def at_front(kernels: Backend, keep: Bool[Array, " n"], tree: PyTree) -> tuple[Count, PyTree]:
    """Moves the elements where `keep` is true to the front of each array in `tree`.

    Returns their count, and the reordered arrays.
    """
    totals, positions = jnp.cumsum(keep, dtype=jnp.int32), jnp.arange(len(keep), dtype=jnp.int32)
    order = kernels.move(positions, jnp.where(keep, totals - 1, len(keep)))
    return totals[-1], jax.tree.map(lambda x: x[order], tree)


def _write(stored: Stored, storage: Storage, rows: Array, columns: Array, values: Array) -> Stored:
    """Sets the elements at `[n, k]` columns of `[n]` rows. A row of -1 is skipped."""
    lines = jnp.where(rows < 0, len(stored), rows // storage.rows_per_line)[:, None]
    lanes = (rows % storage.rows_per_line * storage.stride)[:, None] + columns
    return stored.at[lines, lanes].set(values, mode="drop")


def _write_row_keys(
    context: Context, space: KeySpace, row_keys: Stored, index: Array, rows: Array, keys: Keys
) -> Stored:
    own = space.row_keys.placements(index).rows_in(context.index(space.axes), rows)
    columns = jnp.arange(2, dtype=np.int32)[None]
    return _write(
        row_keys, space.row_keys.storage, own, columns, ~jnp.stack([keys.low, keys.high], axis=1)
    )


class _CandidateBuckets(NamedTuple):
    """The two candidate buckets of each key, and the cell chosen for the key.

    Attributes:
      numbers: the bucket indices, counted across all vocabularies.
      rows: the buckets' rows in this shard, or -1 where another shard holds them.
    """

    numbers: Int32[Array, "2 n"]
    rows: Int32[Array, "2 n"]
    choice: Choice

    @classmethod
    def of(
        cls, context: Context, stored: Stored, index: Array, keys: Keys, request: CellRequest
    ) -> "_CandidateBuckets":
        stack, kernels, storage = context.stack, context.kernels, context.stack.storage
        numbers = buckets_of(stack.placements(index).rows, keys)
        rows = stack.placements(index[None]).rows_in(context.index(stack.axes), numbers)
        pairs = rows.T
        if stack.shards > 1:  # Every device gets the buckets, as a small table.
            held = kernels.finished(
                rows, lambda: kernels.read_packed(stored, storage, pairs.ravel())
            )
            held = context.over(
                jax.lax.psum, jnp.where(pairs.reshape(-1, 1) < 0, 0, held), stack.axes
            )
            stored = storage.in_lines(held)
            pairs = jnp.arange(rows.size, dtype=jnp.int32).reshape(-1, 2)
        firsts = jnp.asarray(np.cumsum([0, *(t.rows for t in stack.tables)], dtype=np.int32))
        return cls(
            numbers + firsts[index][None],
            rows,
            kernels.choose_cells(stored, storage, pairs, keys, request),
        )

    def write(
        self,
        storage: Storage,
        stored: Stored,
        where: Array,
        cell: Array,
        fields: Mapping[int, Array],
    ) -> Stored:
        """Writes `fields` to the chosen `cell`, 0 to 31, of each key for which `where` is true.

        `fields` is keyed by field index: 0 and 1 are the key's halves, 2 its state, 3 its time.
        """
        rows = jnp.where(where, jnp.where(cell < CELLS, self.rows[0], self.rows[1]), -1)
        columns = (cell % CELLS)[:, None] + CELLS * np.array([*fields], np.int32)[None]
        return _write(stored, storage, rows, columns, jnp.stack([*fields.values()], axis=1))


def _is_first_for_its_bucket(
    context: Context, numbers: Array, wants: Bool[Array, " n"]
) -> Bool[Array, " n"]:
    nowhere = sum(table.rows for table in context.stack.tables)
    key = jnp.where(wants, numbers, nowhere).astype(jnp.uint32)
    (key,), order, _ = context.kernels.sort_pairs([key], [nowhere.bit_length()], ())
    return wants & (context.kernels.move(run_starts(key).astype(jnp.int32), order) > 0)


def _by_vocabulary(
    space: KeySpace, index: Array, mask: Bool[Array, " n"]
) -> Int32[Array, " vocabularies"]:
    if len(space.entries) == 1:
        return mask.sum(dtype=jnp.int32)[None]
    return jax.ops.segment_sum(mask.astype(jnp.int32), index, len(space.entries))


_Progress: TypeAlias = tuple[KeyArrays, Arrivals, GivenRows]


def _round(
    context: Context, space: KeySpace, admits: bool, size: int, progress: _Progress
) -> _Progress:
    """Places most of the waiting keys, of which there are at most `size`."""
    arrays, waiting, given = progress
    index, keys, state, time = arrivals = jax.tree.map(lambda x: x[:size], waiting[1:])
    is_waiting = jnp.arange(size, dtype=jnp.int32) < waiting.length
    counters = Counters.of(arrays.counters)
    index, storage = jnp.where(is_waiting, index, 0), context.stack.storage
    room = space.capacities - counters.size
    min_counts = [x.min_count * admits for x in space.entries]
    facts = (
        jnp.array(min_counts, jnp.int32),
        counters.now,
        counters.now - counters.last_update,
        (room <= 0).astype(jnp.int32),
    )
    keys = jax.tree.map(lambda x: jnp.where(is_waiting, x, PADDING), keys)
    candidates = _CandidateBuckets.of(
        context, arrays.buckets, index, keys, CellRequest(state, *(x[index] for x in facts))
    )
    own, cell, state, outcome = candidates.choice
    is_able, needs_row, evicts = cell >= 0, outcome != COUNTED, outcome == EVICTS

    goes = _is_first_for_its_bucket(
        context,
        jnp.where(cell < CELLS, candidates.numbers[0], candidates.numbers[1]),
        is_waiting & is_able,
    )
    is_added = goes & needs_row & ~evicts
    if admits:
        counts = _by_vocabulary(space, index, is_added)
        rank = (
            jnp.cumsum(is_added, dtype=jnp.int32)
            - 1
            - (jnp.cumsum(counts, dtype=jnp.int32) - counts)[index]
        )
        goes &= ~is_added | (rank < room[index])  # The others must evict, in the next round.
        is_added &= goes
        state = jnp.where(
            is_added,
            free_rows.nth_free_row(space, arrays.free, counters.size, index, rank) + 1,
            state,
        )

    leaves_own_cell = goes & (own >= 0) & (own != cell)
    buckets = candidates.write(storage, arrays.buckets, leaves_own_cell, own, {2: state * 0})
    buckets = candidates.write(
        storage, buckets, goes, cell, dict(enumerate([keys.low, keys.high, state, time]))
    )
    rows = jnp.where(goes & needs_row, state - 1, -1)
    counters = counters._replace(
        size=counters.size + _by_vocabulary(space, index, is_added),
        evicted=saturating_add(counters.evicted, _by_vocabulary(space, index, goes & evicts)),
        refused=saturating_add(
            counters.refused, _by_vocabulary(space, index, is_waiting & needs_row & ~is_able)
        ),
    )
    row_keys = _write_row_keys(context, space, arrays.row_keys, index, rows, keys)
    count, new = at_front(context.kernels, rows >= 0, (index, rows))
    given = GivenRows(
        given.length + count,
        *(
            jax.lax.dynamic_update_slice_in_dim(x, y, given.length, 0)
            for x, y in zip(given[1:], new, strict=True)
        ),
    )
    count, left = at_front(context.kernels, is_waiting & is_able & ~goes, arrivals)
    waiting = Arrivals(count, *jax.tree.map(lambda x, y: x.at[:size].set(y), waiting[1:], left))
    return KeyArrays(buckets, row_keys, counters.packed(), arrays.free), waiting, given


def place(
    context: Context, space: KeySpace, arrays: KeyArrays, arrivals: Arrivals, admits: bool
) -> tuple[KeyArrays, GivenRows]:
    """Stores each arriving key in a cell of one of its buckets, if a cell is available.

    Args:
      admits: whether `arrivals.state` holds negated occurrence counts rather than final states.
        Counts accumulate, and a key that reaches `min_count` gets a free row or evicts another key.

    Returns:
      The updated arrays, and the rows that were given to keys.
    """
    size = len(arrivals.vocabulary)
    nothing = jnp.zeros(2 * size, jnp.int32)  # A round writes a whole tier after the last real row.
    progress = arrays, arrivals, GivenRows(jnp.int32(0), nothing, nothing)
    sizes = tiers(size) if admits else [size]
    for tier, next_tier in zip(sizes, [*sizes[1:], 0], strict=True):
        progress = jax.lax.while_loop(
            lambda x, least=next_tier: x[1].length > least,  # type: ignore[misc]
            functools.partial(_round, context, space, admits, tier),
            progress,
        )
    count, index, rows = progress[2]
    return progress[0], GivenRows(
        count, index[:size], jnp.where(jnp.arange(size) < count, rows[:size], -1)
    )


def remove(
    context: Context, space: KeySpace, arrays: KeyArrays, index: int, keys: Keys
) -> tuple[KeyArrays, Array]:
    """Forgets distinct keys of one vocabulary. Returns the rows that they had, or -1 for each."""
    indices = jnp.full(keys.shape, index, jnp.int32)
    zeros = jnp.zeros_like(indices)  # A key that came 0 times is told its own cell and state.
    candidates = _CandidateBuckets.of(
        context,
        arrays.buckets,
        indices,
        keys,
        CellRequest(zeros, zeros + MAX_ROWS, zeros, zeros, zeros),
    )
    cell = jnp.where(keys.is_padding, -1, candidates.choice.own)
    rows = jnp.where(cell < 0, -1, jnp.maximum(candidates.choice.state, 0) - 1)
    cleared = dict.fromkeys(range(4), jnp.zeros_like(rows))
    buckets = candidates.write(context.stack.storage, arrays.buckets, cell >= 0, cell, cleared)
    none = jnp.full_like(rows, PADDING)
    row_keys = _write_row_keys(context, space, arrays.row_keys, indices, rows, Keys(none, none))
    counters = Counters.of(arrays.counters)
    counters = counters._replace(
        size=counters.size.at[index].add(-(rows >= 0).sum(dtype=jnp.int32))
    )
    return KeyArrays(buckets, row_keys, counters.packed(), arrays.free), rows
