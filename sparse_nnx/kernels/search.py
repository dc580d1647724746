"""The search for the rows of one shard that score best, and its form in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float32, Int32

from sparse_nnx._types import COMPUTE_DTYPE, Count, Rows, Stored
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Table

Best: TypeAlias = tuple[Float32[Array, "*queries k"], Int32[Array, "*queries k"]]
"""Scores, and rows or ids, best first."""

LOWEST = float(np.finfo(np.float32).min)
"""The score of a row that scores minus infinity, which must still beat having no row."""

_BLOCK_VALUES = 2**22  # Of a block's scores, and of its rows.
_USUAL_QUERIES = 256  # What to plan for if their number is a symbol, as in an exported program.


class Search(NamedTuple):
    """Asks for each query's `k` best among the first `size` rows that a shard has of a table.

    Of equal scores the first row wins, and NaN never does. If too few rows remain, the result ends
    in minus infinity and -1.

    Attributes:
      excluded: pairs of a query's number and a row that can't win for it. -1 is no row.
      allowed: whether each of the table's rows in the shard may win, or `None` if all may.
    """

    table: Table
    size: Count
    k: int
    queries: Rows
    excluded: Int32[Array, "pairs 2"]
    allowed: Bool[Array, " shard_rows"] | None


def scan(read_lines: Callable[[Count, int], Stored], storage: Storage, search: Search) -> Best:
    """Searches a block at a time. The number of blocks is static, so a GPU's host never waits.

    Args:
      read_lines: `(first, count)` gives those lines of the shard.
    """
    table, _, k, queries, excluded, allowed = search
    per_line, count = storage.rows_per_line, queries.shape[0]
    first = table.offset // per_line
    lines = storage.shape(table.offset + table.shard_rows)[0] - first
    planned = count if isinstance(count, int) else _USUAL_QUERIES
    step = min(lines, max(k, _BLOCK_VALUES // max(planned, table.width)) // per_line + 1)
    size = step * per_line

    def visit(i: Count, best: Best) -> Best:
        start = first + jnp.minimum(i * step, lines - step)  # The last overlaps the one before.
        rows = start * per_line + jnp.arange(size, dtype=jnp.int32)
        can_win = rows >= jnp.maximum((first + i * step) * per_line, table.offset)
        can_win &= rows - table.offset < search.size
        if allowed is not None:
            can_win &= allowed[rows - table.offset]
        values = storage.decode(read_lines(start, step), table.width).astype(COMPUTE_DTYPE)
        scores = jnp.einsum("qd,rd->qr", queries, values, precision="highest")
        scores = jnp.where(scores == scores, jnp.maximum(scores, LOWEST), -jnp.inf)
        # Those that can't win any more are dropped too, which makes the selection faster.
        scores = jnp.where(can_win[None] & (scores > best[0][:, -1:]), scores, -jnp.inf)
        places = jnp.where(excluded[:, 1] < rows[0], size, excluded[:, 1] - rows[0])
        scores = scores.at[excluded[:, 0], places].set(-jnp.inf, mode="drop")
        scores, places = jax.lax.top_k(scores, min(k, size))
        scores, order = jax.lax.top_k(jnp.concatenate([best[0], scores], axis=1), k)
        return scores, jnp.take_along_axis(
            jnp.concatenate([best[1], rows[0] + places], axis=1), order, 1
        )

    none = jnp.full((count, k), -jnp.inf, COMPUTE_DTYPE), jnp.full((count, k), -1, jnp.int32)
    scores, rows = jax.lax.scan(
        lambda best, i: (visit(i, best), None), none, jnp.arange(-(-lines // step), dtype=jnp.int32)
    )[0]
    return scores, jnp.where(scores == -jnp.inf, -1, rows)
