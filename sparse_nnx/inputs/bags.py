"""The forms in which users give ids."""

import dataclasses
from collections.abc import Sequence, Sized
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np

from sparse_nnx import _checks
from sparse_nnx._types import PADDING, ArrayInput
from sparse_nnx.inputs import arrow, columns
from sparse_nnx.inputs.batch import check_count
from sparse_nnx.inputs.keys import Keys, WideIds, to_keys

MISSING_IDS = (
    "Write -1 for a missing id, as in column.fillna(-1).astype('int64'): a bare cast can turn NaN "
    "into row 0. Map strings with snx.hash_ids."
)


def _as_leaves(x: ArrayInput, fill: int) -> ArrayInput:
    """A field of some bags, in a form from which `jit` takes nothing that matters.

    `jit` refuses masks. It also cuts 64-bit integers to 32 bits without a word, which would give
    the id 2^32 + 3 row 3, so their high halves travel beside them.
    """
    if isinstance(x, list | tuple):
        return type(x)(_as_leaves(item, fill) for item in x)
    if isinstance(x, np.ma.MaskedArray) and x.dtype.kind in "iuf":
        is_unsigned = x.dtype.kind == "u" and np.ma.is_masked(x)  # It can't hold -1.
        x = np.ma.filled(
            x.astype(np.int64) if is_unsigned else x, fill if np.ma.is_masked(x) else 0
        )
    return WideIds.around(x)


def _from_leaves(x: ArrayInput) -> ArrayInput:
    if type(x) in (list, tuple):
        return type(x)(map(_from_leaves, x))
    return x.unless_whole() if isinstance(x, WideIds) else x


Form = TypeVar("Form")


def _register(form: type[Form]) -> type[Form]:
    """Makes a dataclass of ids, offsets and weights a pytree, whose values survive `jit`."""
    names = [field.name for field in dataclasses.fields(cast(Any, form))]
    same_fields = form.__eq__

    def flatten(x: Any) -> tuple[list[tuple[object, ArrayInput]], None]:
        leaves = [_as_leaves(getattr(x, name), PADDING * (name != "weights")) for name in names]
        return [*zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=True)], None

    def equals(x: Any, other: object) -> bool:
        if isinstance(other, int | np.integer | np.ndarray | jax.Array):
            raise TypeError(f"Compare the ids inside, as in bags.{names[0]} != -1.")
        return same_fields(x, other)  # type: ignore[call-arg]

    form.__eq__ = equals  # type: ignore[method-assign, assignment]
    jax.tree_util.register_pytree_with_keys(
        form, flatten, lambda _, xs: form(*map(_from_leaves, xs))
    )
    return form


@_register
@dataclasses.dataclass(frozen=True)
class Bags:
    """Bags of ids along the last axis, padded with -1, with an optional weight for each id.

    Attributes:
      ids: integers `[..., L]`. What a masked array masks is padding too.
      weights: numbers of the same shape, or `None` for ones.

    >>> embed = snx.Embed.from_weights(np.array([[1.0], [10.0]]), optimizer=None, combiner="sum")
    >>> embed(snx.Bags([[0, 1], [1, -1]], [[2.0, 3.0], [0.5, 0.0]])).tolist()
    [[32.0], [5.0]]
    """

    ids: ArrayInput
    weights: ArrayInput = None

    @classmethod
    def from_lists(
        cls,
        lists: Sequence[Sequence[int | None] | None],
        weights: Sequence[Sequence[float] | None] | None = None,
        width: int | None = None,
        truncate: bool = False,
    ) -> "Bags":
        """Pads lists of ids.

        Args:
          lists: a list of ids for each bag. A bag that is `None` is empty, and such an id padding.
            For a `KeyedEmbed`, each bag is the result of `as_keys`.
          weights: a number for each id, in lists of the same lengths.
          width: the length to pad to, by default the longest. Fix it to avoid recompiling.
          truncate: keep the first `width` ids of a longer bag, instead of raising.

        Raises:
          TypeError: if the ids are not integers.
          ValueError: if a bag is longer than `width`, or an id does not fit in int32.

        >>> snx.Bags.from_lists([[4, 2], None, [7]]).ids.tolist()
        [[4, 2], [-1, -1], [7, -1]]
        """
        lists, weights = (x.to_pylist() if hasattr(x, "to_pylist") else x for x in (lists, weights))  # type: ignore[assignment, union-attr]
        bags = [items_of(bag) for bag in lists]
        lengths = np.array([len(bag) for bag in bags], int)
        longest = int(lengths.max(initial=0))
        width = max(longest, 1) if width is None else width
        check_count(
            "from_lists", len(bags) * _checks.integer("from_lists", "width", width, at_least=0)
        )
        if longest > width and not truncate:
            raise ValueError(
                f"Bag {lengths.argmax()} has {longest} ids, more than width={width}. Raise the "
                "width, pass truncate=True, or use snx.RaggedBags."
            )
        filled = np.arange(width) < lengths[:, None]
        has_keys = any(isinstance(bag, Keys) for bag in bags)
        ids = np.full(filled.shape, PADDING, np.int64 if has_keys else np.int32)
        if has_keys:
            ids[filled] = np.concatenate([np.asarray(to_keys(bag[:width])) for bag in bags])
        else:
            ids[filled] = _as_int32([i for bag in bags for i in bag[:width]])
        if weights is None:
            return cls(to_keys(ids) if has_keys else ids)
        factors = [items_of(bag) for bag in weights]
        if [len(bag) for bag in factors] != lengths.tolist():
            raise ValueError(
                "weights must hold one number for each id, in lists as long as theirs."
            )
        padded = np.zeros(filled.shape, np.float32)
        padded[filled] = columns.numbers([x for bag in factors for x in bag[:width]], 0)
        return cls(to_keys(ids) if has_keys else ids, padded)


def _as_int32(ids: Sequence[object]) -> np.ndarray:
    flat = columns.numbers(ids, PADDING)
    if flat.size and flat.dtype.kind not in "iu":
        raise TypeError(f"Ids must be integers, got {flat.dtype}. {MISSING_IDS}")
    if flat.size and (wide := flat[flat != flat.astype(np.int32)]).size:
        raise ValueError(
            f"Id {wide[0]} does not fit in int32. Map it with snx.hash_ids, or pass each bag "
            "through snx.as_keys."
        )
    return flat


def items_of(bag: ArrayInput) -> Sequence[Any]:
    """A bag's items, with `None` for missing ones. A missing bag has none."""
    if isinstance(bag, Keys | np.ndarray) and not bag.shape and np.asarray(bag) == PADDING:
        return cast(Sequence[Any], bag.reshape(1)[:0])  # What `as_keys` or `hash_ids` made of None.
    if columns.is_null(bag):
        return ()
    if not isinstance(bag, Sized) or getattr(bag, "shape", None) == ():
        raise TypeError(f"Each bag must be a list, or None if it is missing; got {bag!r}.")
    if isinstance(bag, np.ma.MaskedArray):
        return bag.tolist()
    return cast(Sequence[Any], bag) if isinstance(bag, Keys | np.ndarray) else [*cast(Any, bag)]


@_register
@dataclasses.dataclass(frozen=True)
class RaggedBags:
    """Bags of very different lengths in one buffer: bag `i` is `values[offsets[i]:offsets[i+1]]`.

    What lies outside every bag is ignored, so one buffer size can serve all batches.

    On a mesh, give each device a buffer of its own, along a first axis, as `from_columns` and
    `batches` do. The bags of those parts then follow one another in a lookup's result.

    Attributes:
      values: ids `[n]` or `[parts, n]`.
      offsets: `[bags + 1]` or `[parts, bags + 1]`, non-decreasing and between 0 and `n`.
      weights: a number for each id, or `None` for ones.

    >>> embed = snx.Embed.from_weights(np.array([[1.0], [10.0]]), optimizer=None, combiner="sum")
    >>> embed(snx.RaggedBags([0, 1, 1, 0], [0, 2, 2, 3])).tolist()
    [[11.0], [0.0], [10.0]]
    """

    values: ArrayInput
    offsets: ArrayInput
    weights: ArrayInput = None

    @classmethod
    def from_arrow(cls, column: Any, size: int) -> "RaggedBags":
        """The bags of an Arrow, Polars or pandas list column, which may be sliced or chunked.

        Args:
          column: a null list is an empty bag, and a null in a list is padding. Integers stay whole,
            for `as_keys`. Strings and bytes become keys.
          size: the length of the buffer. Fix it to avoid recompiling.

        Raises:
          TypeError: unless the column holds lists of integers, strings or bytes.
          ValueError: if it has more than `size` ids.

        >>> import pyarrow
        >>> bags = snx.RaggedBags.from_arrow(pyarrow.array([[4, None], None, [7]]), 4)
        >>> bags.values.tolist(), bags.offsets.tolist()
        ([4, -1, 7, -1], [0, 2, 2, 3])
        """
        if not columns.is_arrow_lists(column := columns.to_arrow(column)):
            raise TypeError(
                "from_arrow takes a PyArrow column of lists, as pyarrow.array(lists) gives; got "
                f"{getattr(column, 'type', type(column).__name__)}."
            )
        items, lengths = columns.arrow_lists(column)
        check_count("from_arrow", _checks.integer("from_arrow", "size", size))
        if len(items) > size:
            raise ValueError(
                f"The column has {len(items):,} ids, more than size={size}. Raise the size, or "
                "take fewer rows."
            )
        if (keys := np.asarray(to_keys(items))).ndim > 1:
            raise TypeError(f"from_arrow takes lists of ids, and not {column.type}.")
        values = np.pad(keys, (0, size - len(items)), constant_values=PADDING)
        offsets = np.cumsum(np.pad(lengths, (1, 0)), dtype=np.int32)
        return cls(to_keys(values) if arrow.is_text(items.type) else values, offsets)


Ids: TypeAlias = Bags | RaggedBags | ArrayInput
"""A feature's ids, in any form."""


def _register_for_export(form: type, empty: object) -> None:
    """Lets `jax.export` serialize a function that takes or gives ids in this form."""
    static = cast(Any, jax.tree.structure(empty)).node_data()[1]
    jax.export.register_pytree_node_serialization(
        form,
        serialized_name=f"sparse_nnx.{form.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: static,
    )


for _empty in (Bags(0), RaggedBags(0, 0), Keys(*[np.int32(0)] * 2), WideIds(0, 0)):  # type: ignore[arg-type]
    _register_for_export(type(_empty), _empty)
