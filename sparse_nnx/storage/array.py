"""The description of a stored array. Only this file knows how rows become stored bytes."""

import dataclasses

import jax
import numpy as np
from jax import Array
from jaxtyping import Shaped

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import Aval, Stored
from sparse_nnx.storage.slots import SlotSpec

LANES = 128


@dataclasses.dataclass(frozen=True)
class Storage:
    """How the rows of a stack's weights, or of one of its slots, lie in an array.

    The array is `[*batch, lines, line_width]`, with several narrow rows side by side in a line,
    because a TPU copies any array that is narrower than 128 lanes before it can address its rows.
    A per-row array is `[*batch, rows]`. Batch axes are those that `vmap` added.

    Attributes:
      width: the columns of a row that hold values.
      stride: the columns that a row takes up.
      dtype: the type of the array.
      per_row: whether it holds one value a row, and has no axis for columns.
    """

    width: int
    stride: int
    dtype: np.dtype = np.dtype(np.float32)
    per_row: bool = False

    @classmethod
    def of_width(cls, width: int) -> "Storage":
        """Float32 rows that take up the next power of two of columns, or multiple of 128."""
        return cls(
            width, round_up(width, LANES) if width > LANES else 1 << (width - 1).bit_length()
        )

    @staticmethod
    def padded_width(width: int) -> int:
        """The columns that vector code moves for a row: a multiple of 16, or a power of two."""
        return round_up(width, 16) if width > 16 else 1 << (width - 1).bit_length()

    def for_slot(self, slot: SlotSpec) -> "Storage":
        """The storage of a slot that goes with weights stored like this."""
        if slot.per_row:
            return Storage(1, 1, np.dtype(slot.dtype), per_row=True)
        return dataclasses.replace(self, dtype=np.dtype(slot.dtype))

    @property
    def line_width(self) -> int:
        return 1 if self.per_row else max(self.stride, LANES)

    @property
    def rows_per_line(self) -> int:
        return self.line_width // self.stride

    @property
    def rank(self) -> int:
        """The number of axes after the batch axes."""
        return 1 if self.per_row else 2

    def shape(self, rows: int) -> tuple[int, ...]:
        """The shape of the array that holds `rows` rows."""
        return (-(-rows // self.rows_per_line), self.line_width)[: self.rank]

    def decoded_shape(self, rows: int, width: int) -> tuple[int, ...]:
        """The shape in which users see `rows` rows of a table of that width."""
        return (rows, width)[: self.rank]

    def nbytes(self, rows: int) -> int:
        return round_up(rows, self.rows_per_line) * self.stride * self.dtype.itemsize

    def batch_shape(self, stored: Stored | Aval) -> tuple[int, ...]:
        """The batch axes of an array. A leaf that is no array, such as a spec, has none."""
        return tuple(getattr(stored, "shape", ())[: -self.rank])

    def encode(self, rows: Shaped[Array, "rows ..."]) -> Stored:
        """Rows of at most `width` columns as stored. Zeros fill the rest of each row and line."""
        count = round_up(len(rows), self.rows_per_line)
        padded = pad_to(rows, self.decoded_shape(count, self.stride))
        return padded.reshape(self.shape(count)).astype(self.dtype)

    def decode(self, stored: Stored, width: int | None = None) -> Shaped[Array, "rows ..."]:
        """The first `width` columns, by default all that hold values, of every stored row."""
        return stored if self.per_row else self.by_row(stored)[:, : width or self.width]

    def by_row(self, stored: Stored) -> Shaped[Array, "rows stride"]:
        """The same bytes with a row to each index. A TPU copies the array to make this view."""
        return stored.reshape(len(stored) * self.rows_per_line, self.stride)

    def row_of_element(self, stored: Stored) -> Array:
        """For each element of a stored array, the number of the row that it belongs to."""
        line = jax.lax.broadcasted_iota(np.int32, stored.shape, 0)
        lane = jax.lax.broadcasted_iota(np.int32, stored.shape, self.rank - 1)
        return line if self.per_row else line * self.rows_per_line + lane // self.stride
