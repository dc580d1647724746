"""Tables that are not float32, which the kernels move as 32-bit words and decode in registers.

A word of a bfloat16 table holds the same lane of two lines, the even one in its low half. A word
of an integer table holds several codes of one row. The first code of every word gives one *plane*
of a line's width, the second another, and the planes lie side by side.
"""

import einops
import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import Rows, Stored
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.storage.array import BFLOAT16, Storage

_HIGH_HALF = -(1 << 16)


def planes(storage: Storage) -> int:
    return 32 // storage.bits if storage.bits else 1


def as_words(table: Ref) -> Ref:
    """A view that DMA can address. A TPU can't move a single 16-bit line."""
    return table if table.dtype.itemsize == 4 else table.bitcast(jnp.uint32)


def paired(table: Stored) -> Array:
    """That view as a copy, for the interpreters, which can't take it."""
    pairs = einops.rearrange(table, "(word half) lane -> word lane half", half=2)
    return jax.lax.bitcast_convert_type(pairs, jnp.uint32)


def unpaired(words: Array) -> Stored:
    pairs = jax.lax.bitcast_convert_type(words, BFLOAT16)
    return einops.rearrange(pairs, "word lane half -> (word half) lane")


def _float(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def half_of(words: Array, is_high: Array | bool) -> Array:
    """One of the two bfloat16 numbers in each word, as float32."""
    bits = jax.lax.bitcast_convert_type(words, jnp.int32)
    return _float(jnp.where(is_high, bits & _HIGH_HALF, bits << 16))


def with_half(words: Array, is_high: bool, rounded: Array) -> Array:
    """The words with one half replaced by float32 values that bfloat16 can hold."""
    old, new = (jax.lax.bitcast_convert_type(x, jnp.int32) for x in (words, rounded))
    bits = (old & 0xFFFF) | new if is_high else (old & _HIGH_HALF) | ((new >> 16) & 0xFFFF)
    return jax.lax.bitcast_convert_type(bits, words.dtype)


def decode(storage: Storage, lines: Array, part: Array) -> list[Array]:
    """The planes of fetched lines. `part`, `[entries, 1]`, is the row that each entry wants."""
    if storage.dtype == BFLOAT16:
        return [half_of(lines, jnp.broadcast_to(part, lines.shape) >= storage.rows_per_line)]
    if not storage.bits:
        return [lines]
    bits = jax.lax.bitcast_convert_type(lines, jnp.int32)
    lane = jax.lax.broadcasted_iota(jnp.int32, lines.shape, 1) - part * storage.stride
    scale, offset = (
        jnp.where(lane == storage.code_words + i, _float(bits), 0.0).sum(axis=1, keepdims=True)
        for i in (0, 1)
    )
    codes = ((bits >> shift) & (2**storage.bits - 1) for shift in range(0, 32, storage.bits))
    return [x.astype(jnp.float32) * scale + offset for x in codes]


def columns(storage: Storage, pooled: Array) -> Rows:
    """The columns of each bag, from a kernel's planes."""
    by_plane = pooled.reshape(len(pooled), planes(storage), -1)
    if storage.bits:
        by_plane = by_plane[..., : storage.code_words]
    return einops.rearrange(by_plane, "bag plane word -> bag (word plane)")[:, : storage.width]
