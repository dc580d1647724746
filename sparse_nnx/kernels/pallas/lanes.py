"""Runs a rule on lines whose lanes hold one row, or several side by side."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx.kernels import program
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.storage.array import LANES, Storage

_FOLDS: dict[str, Callable[..., Array]] = {"add": jnp.sum, "max": jnp.max, "min": jnp.min}


def lines_at_a_time(storage: Storage) -> int:
    """How many lines a rule works on at once: eight vector registers an array."""
    return max(8, 64 * LANES // pl.next_power_of_2(storage.line_width))


class RowLanes:
    """The lanes of some lines.

    Attributes:
      column: each lane's column in its row.
      real: whether that column is among the rule's `width`.
    """

    def __init__(self, shape: tuple[int, ...], stride: int, width: int) -> None:
        self._stride, self._lanes = stride, jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        self.column = self._lanes if stride >= LANES else self._lanes & (stride - 1)
        self.real = self.column < width

    def reduce(self, op: str, x: Array) -> Array:
        """Folds each row with `op`, and repeats the result along it."""
        x = jnp.where(self.real, x, program.identity(op))
        if self._stride >= LANES:
            return jnp.broadcast_to(_FOLDS[op](x, axis=1, keepdims=True), x.shape)
        for bit in range(self._stride.bit_length() - 1):  # A butterfly within each row's lanes.
            down, up = (pltpu.roll(x, shift, 1) for shift in (1 << bit, LANES - (1 << bit)))
            x = program.combine(op, x, jnp.where(self._lanes & (1 << bit) != 0, down, up))
        return x


def write_row_values(by_lane: Array, storage: Storage, buffer: Ref, out: Ref) -> None:
    """Writes `[rows in a line, lines]`, from values that are repeated along their rows' lanes."""
    for row in range(buffer.shape[0]):
        buffer[row : row + 1, :] = by_lane[row * storage.stride : row * storage.stride + 1, :]
    pltpu.sync_copy(buffer, out)
