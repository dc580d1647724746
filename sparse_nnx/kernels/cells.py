"""Chooses the cell in which a vocabulary keeps a new key. cpu/src/cells.h repeats it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._types import Packed
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.buckets import CELLS, Cells

_MOST = np.uint32(2**32 - 1)
COUNTED, ADDED, EVICTS = range(3)
"""What becomes of a key: it is only counted, it gets a free row, or it takes another key's."""


class CellRequest(NamedTuple):
    """The inputs, one per key, for choosing a cell in the key's two buckets.

    Attributes:
      state: minus how often it came, or else the state that its cell is to have.
      min_count: the count at which it needs a row, or 0 if `state` is final. It then evicts nobody.
      now: its vocabulary's time.
      protected_age: no key that was seen more recently than this may be evicted.
      is_full: 1 if its vocabulary has no free row.
    """

    state: Int32[Array, " n"]
    min_count: Int32[Array, " n"]
    now: Int32[Array, " n"]
    protected_age: Int32[Array, " n"]
    is_full: Int32[Array, " n"]


class Choice(NamedTuple):
    """Where each key goes, among the 32 cells of its buckets.

    Attributes:
      own: the cell that holds it now, or -1.
      cell: the cell that it takes, or -1 if it can have none.
      state: minus its count so far or, if it `EVICTS`, the state of that cell.
      outcome: `COUNTED`, `ADDED` or `EVICTS`.
    """

    own: Int32[Array, " n"]
    cell: Int32[Array, " n"]
    state: Int32[Array, " n"]
    outcome: Int32[Array, " n"]


def _best(scores: UInt32[Array, "n 32"]) -> tuple[Int32[Array, " n"], Bool[Array, " n"]]:
    """The first cell with the greatest score, and whether that is above zero."""
    most = scores.max(axis=1)
    numbers = jnp.arange(2 * CELLS, dtype=jnp.int32)[None]
    return jnp.where(scores == most[:, None], numbers, 2 * CELLS).min(axis=1), most > 0


def _state_at(cells: Cells, cell: Array) -> Int32[Array, " n"]:
    return jnp.take_along_axis(cells.state, cell[:, None], axis=1, mode="promise_in_bounds")[:, 0]


def _free_cell(
    cells: Cells, own: Array, age: Array, needs_row: Bool[Array, " n"]
) -> tuple[Array, Array]:
    """The best cell that takes nobody's row: the key's `own`, an empty one, or the oldest count.

    It is in the emptier bucket. A key that is only counted never displaces one of this batch.
    """
    weights = jnp.where(cells.state > 0, CELLS + 2, (cells.state < 0) * (CELLS + 1))
    weights = jnp.where(needs_row[:, None], cells.state > 0, weights)
    is_second = jnp.arange(2 * CELLS, dtype=jnp.int32)[None] >= CELLS
    in_emptier = (
        jnp.where(is_second, weights, -weights).sum(axis=1, keepdims=True) < 0
    ) == is_second
    scores = jnp.where(cells.state < 0, jnp.minimum(age, _MOST - 3) + needs_row[:, None], 0)
    scores = jnp.where(in_emptier, jnp.where(cells.state == 0, _MOST - 1, scores), 0)
    is_own = jnp.arange(2 * CELLS, dtype=jnp.int32)[None] == own[:, None]
    return _best(jnp.where(is_own & (in_emptier | ~needs_row[:, None]), _MOST, scores))


def choose(buckets: Packed, keys: Keys, request: CellRequest) -> Choice:
    """Chooses a cell for each key, and decides whether it is counted, added or evicts another.

    `buckets` is `[2n, 64]`: each key's first bucket, followed by its second.
    """
    cells = Cells.of(buckets)
    own, age = cells.cell_of(keys), (request.now[:, None] - cells.time).view(np.uint32)
    is_admitted = request.min_count > 0
    so_far = jnp.where(own < 0, 0, _state_at(cells, jnp.maximum(own, 0)))
    state = jnp.where(
        is_admitted,
        jnp.maximum(request.state, -MOST - jnp.minimum(so_far, 0)) + so_far,
        request.state,
    )
    needs_row = jnp.where(is_admitted, -state >= request.min_count, state > 0)
    cell, is_able = _free_cell(cells, own, age, needs_row)
    is_old = (cells.state > 0) & (age >= request.protected_age.view(np.uint32)[:, None])
    victim, has_victim = _best(jnp.where(is_old, age, 0))
    evicts = is_admitted & needs_row & (~is_able | (request.is_full > 0))
    return Choice(
        own,
        jnp.where(evicts, jnp.where(has_victim, victim, -1), jnp.where(is_able, cell, -1)),
        jnp.where(evicts, _state_at(cells, victim), state),
        needs_row.astype(jnp.int32) + evicts,
    )
