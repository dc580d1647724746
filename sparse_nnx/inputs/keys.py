"""Raw ids as 64-bit keys, in a form that survives `jit` without x64."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import Array
from jaxtyping import Bool, Int32, Int64

from sparse_nnx._types import INVALID, PADDING, ArrayInput
from sparse_nnx.inputs import arrow, columns

_FLOATS = (
    "Raw ids are strings, bytes or integers: floats may have lost digits. Read the column as "
    "pandas' nullable 'Int64' or, if its values are small, use .fillna(-1).astype('int64')."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """An array of 64-bit keys, as `as_keys` gives. It passes through `jit` with all its bits.

    It can be indexed and reshaped, and `np.asarray` gives it as int64. `==` and `!=` compare it
    element by element with keys, integers or text, so `keys != -1` is the mask of what is not
    padding.

    Attributes:
      low: the low 32 bits of each key.
      high: the high 32 bits.

    >>> (snx.as_keys([2**40, None]) != -1).tolist()
    [True, False]
    """

    low: Int32[Array, "*n"]
    high: Int32[Array, "*n"]

    __array_priority__ = 1000  # So that NumPy leaves `array == keys` to this class.
    __hash__ = None  # type: ignore[assignment]

    @staticmethod
    def concatenate(parts: Sequence["Keys"], axis: int = 0) -> "Keys":
        """Joins `parts`, which are `Keys`, along `axis`, on the host or under `jit`."""
        on_host = all(isinstance(x, np.ndarray) for x in jax.tree.leaves(parts))
        join = np.concatenate if on_host else jnp.concatenate
        return jax.tree.map(lambda *halves: join(halves, axis), *parts)

    def __eq__(self, other: ArrayInput) -> Bool[Array, "*n"]:  # type: ignore[override]
        if isinstance(other, Array) and jnp.issubdtype(other.dtype, jnp.integer):
            wide = jnp.asarray(other)
            other = Keys(wide.astype(jnp.int32), (wide >> 31 >> 1).astype(jnp.int32))
        other = to_keys(other)
        xp: Any = (
            np
            if all(isinstance(x, np.ndarray | np.generic) for x in (self.low, other.low))
            else jnp
        )
        low, high, other_low, other_high = xp.broadcast_arrays(
            self.low, self.high, other.low, other.high
        )
        return (low == other_low) & (high == other_high)

    def __ne__(self, other: ArrayInput) -> Bool[Array, "*n"]:  # type: ignore[override]
        return ~(self == other)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of keys."""
        return self.low.shape

    @property
    def is_padding(self) -> Bool[Array, "*n"]:
        """Whether each key is -1, which stands for nothing."""
        return (self.low & self.high) == PADDING

    def reshape(self, *shape: Any) -> "Keys":
        """Returns the same keys in another `shape`."""
        return Keys(self.low.reshape(*shape), self.high.reshape(*shape))

    def __getitem__(self, index: Any) -> "Keys":
        return Keys(self.low[index], self.high[index])

    def __iter__(self) -> Iterator["Keys"]:
        return map(self.__getitem__, range(len(self)))  # JAX's arrays take any index.

    def __len__(self) -> int:
        return len(self.low)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        low, high = np.asarray(self.low).view(np.uint32), np.asarray(self.high, np.int64)
        return np.asarray(high << 32 | low, dtype)

    def __jax_array__(self) -> "_RefusesConversion":
        return _RefusesConversion()


class _RefusesConversion:
    """What JAX gets when it asks `Keys` for an array.

    `jnp.asarray` would otherwise take their int64 values, and cut them. It raises only once it is
    converted, because `array == keys` asks too, before it leaves the comparison to `Keys`.
    """

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "Keys have 64 bits, which a JAX array would cut to 32. Pass them as they are, move "
            "them with jax.device_put, or join them with snx.Keys.concatenate."
        )

    def __repr__(self) -> str:
        return "snx.Keys, which are no array: use jax.tree.map"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WideIds:
    """Integers that need more than 32 bits, inside `Bags` that JAX has cut to 32.

    Attributes:
      cut: the integers, or what JAX has left of them.
      high: the high 32 bits of each.
    """

    cut: ArrayInput
    high: ArrayInput

    __array_priority__ = 1000  # As for `Keys`.
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: ArrayInput) -> Bool[Array, "*n"]:  # type: ignore[override]
        return to_keys(self) == other

    def __ne__(self, other: ArrayInput) -> Bool[Array, "*n"]:  # type: ignore[override]
        return to_keys(self) != other

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cut.shape

    @classmethod
    def around(cls, x: ArrayInput) -> ArrayInput:
        """A 64-bit array with its high halves beside it, if it needs them. Otherwise `x`."""
        if not (_is_64_bit(x) and isinstance(x, np.ndarray | np.generic) and x.size):
            return x
        fits = x.min() >= -(2**31) and x.max() < 2**31  # type: ignore[union-attr]
        return x if fits else cls(x, (x.astype(np.int64) >> 32).astype(np.int32))

    def unless_whole(self) -> ArrayInput:
        """The integers themselves, if they still have all their bits."""
        return self.cut if _is_64_bit(self.cut) else self

    def as_ids(self) -> Int32[Array, "*n"]:
        """Those that fit int32, and an invalid id for the others."""
        low, is_signed = self.cut.astype(jnp.int32), self.cut.dtype.kind == "i"
        return jnp.where((self.high == low >> 31) & (is_signed | (low >= 0)), low, INVALID)


def _is_64_bit(x: object) -> bool:
    is_array = isinstance(x, np.ndarray | np.generic | Array)
    return is_array and x.dtype in (np.int64, np.uint64)  # type: ignore[attr-defined]


def bits_of(value: object) -> int:
    """The key of one text or integer, from 0 to 2^64 - 1."""
    if isinstance(value, str | bytes):
        return xxhash.xxh64_intdigest(value.encode() if isinstance(value, str) else value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if not -(2**63) <= int(value) < 2**64:
            raise ValueError(f"The id {value} needs more than 64 bits. Pass it as a string.")
        return int(value) % 2**64
    if isinstance(value, float | np.floating):
        raise TypeError(f"Got the float {value}. {_FLOATS}")
    raise TypeError(f"Raw ids are strings, bytes or integers, got {value!r}. Convert it with str.")


def bits_of_all(values: np.ndarray) -> np.ndarray:
    """The keys of a vector without nulls, as int64."""
    if values.dtype.kind in "iu" or not values.size:
        return values.astype(np.int64)
    if values.dtype.kind == "f":
        raise TypeError(f"Got ids of type {values.dtype}. {_FLOATS}")
    if values.dtype.kind in "mM":  # As Python's values, some of these would be integers.
        raise TypeError(f"Got ids of type {values.dtype}. Convert them to integers or strings.")
    items = values.tolist()
    kinds = set(map(type, items))
    if kinds == {str}:
        hashes = map(xxhash.xxh64_intdigest, map(str.encode, items))
        return np.fromiter(hashes, np.uint64, len(items)).view(np.int64)
    if kinds == {int} and values.min() >= -(2**63) and values.max() < 2**64:
        return (values % 2**64).astype(np.uint64).view(np.int64)  # In NumPy's loops.
    return np.fromiter(map(bits_of, items), np.uint64).view(np.int64)


def keys_of_bits(bits: Int64[np.ndarray, "*n"]) -> Keys:
    halves: list[ArrayInput] = [np.asarray(x).astype(np.int32) for x in (bits, bits >> 32)]
    return Keys(*halves)


def check_not_cut(raw: ArrayInput) -> None:
    """Raises for a JAX array of 32-bit integers, which may be what is left of 64-bit ones."""
    if isinstance(raw, Array) and raw.dtype in (np.int32, np.uint32):
        raise TypeError(
            "These ids are in a 32-bit JAX array, to which jax.device_put and jnp.asarray cut "
            "larger ids. Call snx.as_keys or snx.hash_ids first, and move the result. If the ids "
            "never had more than 32 bits, pass np.asarray(ids)."
        )


def to_keys(raw: ArrayInput) -> Keys:
    """See `as_keys`."""
    if isinstance(raw, Keys):
        return raw
    if isinstance(raw, WideIds):
        return Keys(raw.cut.astype(np.int32), raw.high)
    if isinstance(raw, jax.core.Tracer):
        raise TypeError(
            "Under jit, ids have already been cut to 32 bits. Call snx.as_keys on the host, and "
            "pass its result in. For lists, that is snx.as_keys(snx.Bags.from_lists(...)), which "
            "gives keys even if every bag is None."
        )
    check_not_cut(raw)
    stored = columns.as_arrow(raw)
    if arrow.has_keys(stored):
        return keys_of_bits(arrow.keys_of(stored))
    try:
        column = columns.read(raw)
    except columns.UnevenListsError:
        raise ValueError(
            "These lists of ids differ in length. Use snx.RaggedBags.from_arrow, or "
            "snx.Bags.from_lists([snx.as_keys(bag) for bag in bags])."
        ) from None
    return keys_of_bits(column.filled(bits_of_all(column.present), PADDING))
