"""Raw ids as 64-bit keys, in a form that survives `jit` without x64."""

import dataclasses
from typing import Any

import jax
import numpy as np
import xxhash
from jax import Array
from jaxtyping import Bool, Int32

from sparse_nnx._types import PADDING, ArrayInput

_FLOATS = (
    "Keys are strings, bytes or integers, and floats may already have lost digits. Read the column "
    "as pandas' nullable 'Int64' or, if its values are small, use .fillna(-1).astype('int64')."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keys:
    """An array of keys, as the two halves of each. `np.asarray` gives them as int64."""

    low: Int32[Array, "*n"]
    high: Int32[Array, "*n"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def is_padding(self) -> Bool[Array, "*n"]:
        return (self.low & self.high) == PADDING

    def reshape(self, *shape: Any) -> "Keys":
        return Keys(self.low.reshape(*shape), self.high.reshape(*shape))

    def __getitem__(self, index: Any) -> "Keys":
        return Keys(self.low[index], self.high[index])

    def __len__(self) -> int:
        return len(self.low)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        low, high = np.asarray(self.low).view(np.uint32), np.asarray(self.high, np.int64)
        return np.asarray(high << 32 | low, dtype)


def _of_object(value: object) -> int:
    if isinstance(value, str | bytes):
        return xxhash.xxh64_intdigest(value.encode() if isinstance(value, str) else value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if not -(2**63) <= int(value) < 2**64:
            raise ValueError(f"The id {value} needs more than 64 bits. Pass it as a string.")
        return int(value) % 2**64
    if isinstance(value, float | np.floating):
        if not np.isnan(value):
            raise TypeError(f"Got the float {value}. {_FLOATS}")
    elif isinstance(value, list | tuple | np.ndarray):
        raise ValueError(
            "These lists of ids differ in length. Use snx.RaggedBags.from_arrow, or "
            "snx.Bags.from_lists([snx.as_keys(bag) for bag in bags])."
        )
    elif value is not None and type(value).__name__ != "NAType":  # That is pandas' null.
        raise TypeError(f"Keys are strings, bytes or integers, got {value!r}. Convert it with str.")
    return 2**64 - 1


def _of_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "iu" or not array.size:
        return array.astype(np.int64)
    if array.dtype.kind == "f":
        raise TypeError(f"Got ids of type {array.dtype}. {_FLOATS}")
    values = array.ravel().tolist()
    if array.dtype == object and set(map(type, values)) <= {int, type(None)}:
        numbers = np.where(np.equal(array, np.array(None)), PADDING, array)  # In NumPy's loops.
        if numbers.min() >= -(2**63) and numbers.max() < 2**64:
            return np.asarray(numbers % 2**64, object).astype(np.uint64).view(np.int64)
    return np.fromiter(map(_of_object, values), np.uint64).view(np.int64).reshape(array.shape)


def _bits(raw: ArrayInput) -> np.ndarray:
    """The keys as int64. NumPy would make floats of integers with nulls, so those are set aside."""
    if isinstance(raw, np.ma.MaskedArray):
        missing, present = np.ma.getmaskarray(raw), raw.compressed()
    elif hasattr(raw, "drop_null"):  # Arrow.
        missing, present = np.asarray(raw.is_null()), raw.drop_null()
    elif hasattr(raw, "columns") and hasattr(raw, "iloc"):  # A pandas DataFrame.
        return np.stack([_bits(column) for _, column in raw.items()], axis=1)
    elif hasattr(raw, "dropna"):  # Any other of pandas' containers.
        missing, present = np.asarray(raw.isna()), raw.dropna()
    else:
        return _of_array(np.asarray(raw) if hasattr(raw, "__array__") else np.array(raw, object))
    bits = np.full(missing.shape, PADDING, np.int64)
    bits[~missing] = _of_array(np.asarray(present))
    return bits


def to_keys(raw: ArrayInput) -> Keys:
    """See `as_keys`."""
    if isinstance(raw, Keys):
        return raw
    if isinstance(raw, jax.core.Tracer):
        raise TypeError(
            "Under jit, ids have already been cut to 32 bits. Call snx.as_keys on the host, and "
            "pass its result in."
        )
    bits = _bits(raw)
    halves: list[ArrayInput] = [np.asarray(x).astype(np.int32) for x in (bits, bits >> 32)]
    return Keys(*halves)
