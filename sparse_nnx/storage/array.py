"""The description of a stored array. Only this file knows how rows become stored bytes."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Shaped

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import Aval, Packed, Stored
from sparse_nnx.storage.slots import SlotSpec

AnyArray = TypeVar("AnyArray", np.ndarray, Array)
LANES = 128
FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
INTEGER_BITS = {np.dtype(jnp.int8): 8, np.dtype(jnp.int4): 4}
TABLE_TYPES = (FLOAT32, BFLOAT16, *INTEGER_BITS)


@dataclasses.dataclass(frozen=True)
class Storage:
    """How the rows of a stack's weights, or of one of its slots, lie in an array.

    The array is `[*batch, lines, line_width]`, with several narrow rows side by side in a line,
    because a TPU copies any array that is narrower than 128 lanes before it can address its rows.
    A per-row array is `[*batch, rows]`. Batch axes are those that `vmap` added.

    A row of int8 or int4 is uint32 words: its codes, lowest bits first, and then the bits of a
    float32 scale and offset. A value is `code * scale + offset`.

    Attributes:
      width: the columns of a row that hold values.
      stride: the elements of the array that a row takes up.
      dtype: the type of the array.
      per_row: whether it holds one value a row, and has no axis for columns.
      bits: those of a code, or 0 if values are stored as they are.
      on_host: whether the array lies in the host's pinned memory, where only kernels may touch it.
    """

    width: int
    stride: int
    dtype: np.dtype = FLOAT32
    per_row: bool = False
    bits: int = 0
    on_host: bool = False

    @classmethod
    def of_width(cls, width: int, dtype: DTypeLike = FLOAT32, tight: bool = False) -> "Storage":
        """Rows of one of the `TABLE_TYPES`.

        Unless they are `tight`, they take the next power of two or multiple of 128, as a TPU needs.
        """
        stride, dtype = cls.padded_width(width), np.dtype(dtype)
        if bits := INTEGER_BITS.get(dtype, 0):
            stride, dtype = cls(width, 0, bits=bits).code_words + 2, np.dtype(np.uint32)
        if not tight:
            stride = round_up(stride, LANES) if stride > LANES else 1 << (stride - 1).bit_length()
        return cls(width, stride, dtype, bits=bits)

    @staticmethod
    def padded_width(width: int) -> int:
        """The columns that vector code moves for a row: a multiple of 16, or a power of two."""
        return round_up(width, 16) if width > 16 else 1 << (width - 1).bit_length()

    def for_slot(self, slot: SlotSpec, dtype: np.dtype = FLOAT32) -> "Storage":
        """The storage of a slot of weights stored like this. `dtype` is for one as wide as they."""
        if slot.per_row:
            return Storage(1, 1, np.dtype(slot.dtype), per_row=True)
        return dataclasses.replace(self, dtype=dtype)

    @property
    def on_device(self) -> "Storage":
        """The same layout, for a buffer in the device's own memory."""
        return dataclasses.replace(self, on_host=False)

    @property
    def by_line(self) -> "Storage":
        """The same array, with each of its lines taken for a row."""
        return Storage(self.line_width, self.line_width, self.dtype, on_host=self.on_host)

    @property
    def kind(self) -> str:
        """The name of the type that users asked for."""
        return f"int{self.bits}" if self.bits else self.dtype.name

    @property
    def value_dtype(self) -> np.dtype:
        """The type in which users see rows."""
        return FLOAT32 if self.bits else self.dtype

    @property
    def code_words(self) -> int:
        """The words of an integer row before its scale."""
        return max(1, self.padded_width(self.width) * self.bits // 32)

    @property
    def line_width(self) -> int:
        return self.stride if self.per_row or LANES % self.stride else LANES

    @property
    def suits_tpu(self) -> bool:
        return self.per_row or self.line_width % LANES == 0

    @property
    def row_multiple(self) -> int:
        """What a shard's rows are a multiple of. A TPU reads 16-bit lines in pairs."""
        return self.rows_per_line * (4 // self.dtype.itemsize)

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

    def rows_of(self, stored: Stored) -> int:
        """How many rows an array has room for."""
        return stored.size // self.stride

    def nbytes(self, rows: int) -> int:
        return round_up(rows, self.rows_per_line) * self.stride * self.dtype.itemsize

    def batch_shape(self, stored: Stored | Aval) -> tuple[int, ...]:
        """The batch axes of an array. A leaf that is no array, such as a spec, has none."""
        return tuple(getattr(stored, "shape", ())[: -self.rank])

    def pack(self, rows: Shaped[Array, "rows ..."], widths: Array | None = None) -> Packed:
        """Rows of at most `width` columns as their stored elements, rounded to nearest.

        Args:
          widths: for each row, how many of the columns given are its own. By default, all.
        """
        if self.bits:
            rows = self._quantize(rows.astype(FLOAT32), rows.shape[1] if widths is None else widths)
        return pad_to(rows.astype(self.dtype), self.decoded_shape(len(rows), self.stride))

    def unpack(self, packed: Packed, width: int | None = None) -> Shaped[Array, "... width"]:
        """The first `width` columns, by default all that hold values, in `value_dtype`."""
        if self.per_row:
            return packed
        if self.bits:
            words, scale, offset = jnp.split(packed, [self.code_words, self.code_words + 1], -1)
            shifts = np.arange(0, 32, self.bits, dtype=np.uint32).reshape(
                (1,) * packed.ndim + (-1,)
            )
            codes = ((words[..., None] >> shifts) & (2**self.bits - 1)).astype(FLOAT32)
            codes = codes.reshape(*words.shape[:-1], self.code_words * shifts.size)
            packed = codes * scale.view(FLOAT32) + offset[..., :1].view(FLOAT32)
        return packed[..., : width or self.width]

    def _quantize(self, rows: Array, widths: Array | int) -> Array:
        """Evenly spaced codes from each row's least value to its greatest."""
        own = np.arange(rows.shape[1])[None] < jnp.reshape(widths, (-1, 1))
        low = rows.min(axis=1, keepdims=True, where=own, initial=np.inf)
        high = rows.max(axis=1, keepdims=True, where=own, initial=-np.inf)
        top, per_word = 2**self.bits - 1, 32 // self.bits
        scale = (high - low) / top
        codes = jnp.clip(jnp.round((rows - low) / jnp.where(scale > 0, scale, 1)), 0, top)
        codes = pad_to(codes.astype(np.uint32), (len(rows), self.code_words * per_word))
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)[None, None]
        words = (codes.reshape(-1, self.code_words, per_word) << shifts).sum(-1, dtype=np.uint32)
        # Where it can't raise, a row that is not finite must not read as if it were.
        is_finite = jnp.isfinite(rows).all(axis=1, keepdims=True, where=own) & jnp.isfinite(scale)
        scale = jnp.where(is_finite, scale, np.nan)
        return jnp.concatenate([words, scale.view(np.uint32), low.view(np.uint32)], axis=1)

    def compact(self, packed: AnyArray, width: int) -> AnyArray:
        """Of packed rows, the elements that a table of that width needs.

        The result does not depend on the stride or on the stack, and is what checkpoints hold.
        """
        if self.per_row or not self.bits:
            return packed if self.per_row else packed[:, :width]
        factors = packed[:, self.code_words : self.code_words + 2]
        join: Any = np.concatenate if isinstance(packed, np.ndarray) else jnp.concatenate
        return join([packed[:, : -(-width * self.bits // 32)], factors], axis=1)

    def compact_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return self.decoded_shape(rows, -(-width * self.bits // 32) + 2 if self.bits else width)

    def expand(self, compact: Array) -> Packed:
        """The inverse of `compact`."""
        if self.bits:
            codes = pad_to(compact[:, :-2], (len(compact), self.code_words))
            compact = jnp.concatenate([codes, compact[:, -2:]], axis=1)
        return pad_to(compact, self.decoded_shape(len(compact), self.stride))

    def in_lines(self, packed: Packed) -> Stored:
        """Packed rows as stored. Zeros fill the rest of the last line."""
        count = round_up(len(packed), self.rows_per_line)
        return pad_to(packed, (count,)).reshape(self.shape(count))

    def encode(self, rows: Shaped[Array, "rows ..."]) -> Stored:
        """Rows of at most `width` columns as stored."""
        return self.in_lines(self.pack(rows))

    def decode(self, stored: Stored, width: int | None = None) -> Shaped[Array, "rows ..."]:
        """Every stored row, unpacked."""
        return self.unpack(self.by_row(stored), width)

    def by_row(self, stored: Stored) -> Packed:
        """The same bytes with a row to each index. A TPU copies the array to make this view."""
        return stored.reshape(self.decoded_shape(stored.size // self.stride, self.stride))

    def row_of_element(self, stored: Stored) -> Array:
        """For each element of a stored array, the number of the row that it belongs to."""
        line = jax.lax.broadcasted_iota(np.int32, stored.shape, 0)
        lane = jax.lax.broadcasted_iota(np.int32, stored.shape, self.rank - 1)
        return line if self.per_row else line * self.rows_per_line + lane // self.stride


def kernel_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The type in which kernels write a result, or read a gradient, that users see as `dtype`."""
    return BFLOAT16 if dtype is not None and jnp.result_type(dtype) == BFLOAT16 else FLOAT32
