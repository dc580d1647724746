"""Turns one feature's column, of any library, into NumPy arrays of keys or checked rows."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from sparse_nnx._types import INVALID, PADDING, ArrayInput
from sparse_nnx.inputs import arrow, columns
from sparse_nnx.inputs.bags import items_of
from sparse_nnx.inputs.keys import Keys, bits_of_all, check_not_cut
from sparse_nnx.inputs.prepare import integers
from sparse_nnx.specs.table import TableSpec

_EXACT_IN_FLOAT = {2: 2**11, 4: 2**24, 8: 2**53}  # By the float's bytes.


@dataclasses.dataclass(frozen=True)
class IdColumn:
    """One feature's ids for some examples.

    Attributes:
      ids: int64 keys or int32 rows. For lists they are all the items, and otherwise the first axis
        is the example's.
      weights: one for each id, if the feature has any.
      offsets: for lists, where each example's ids start, and then where the last one's end.
    """

    ids: Int[np.ndarray, "n ..."]
    weights: Float32[np.ndarray, "n ..."] | None = None
    offsets: Int[np.ndarray, " examples+1"] | None = None

    def __getitem__(self, rows: slice | np.ndarray) -> "IdColumn":
        """The examples in a slice with a start and a stop, or at some indices."""
        items, offsets = rows, None
        if self.offsets is not None and isinstance(rows, slice):
            bounds = self.offsets[rows.start : rows.stop + 1]
            items, offsets = slice(bounds[0], bounds[-1]), bounds - bounds[0]
        elif self.offsets is not None:
            lengths = np.diff(self.offsets)[rows]
            offsets = _offsets(lengths)
            shifts = self.offsets[:-1][rows] - offsets[:-1]
            items = np.repeat(shifts, lengths) + np.arange(offsets[-1])
        weights = None if self.weights is None else self.weights[items]
        return IdColumn(self.ids[items], weights, offsets)


class _Lists(NamedTuple):
    """A column of lists: their items, each list's length, and weights if the items had any."""

    items: ArrayInput
    lengths: np.ndarray
    weights: ArrayInput = None


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _check_pair(owner: str, fields: Sequence[str]) -> None:
    """Raises unless the fields of a struct can be an id and then a weight."""
    is_reversed = len(fields) == 2 and fields[1].lower().split("_")[-1] in ("id", "key")
    if len(fields) != 2 or is_reversed:
        raise TypeError(
            f"{owner} holds lists of structs with the fields {list(fields)}. Keep two: the id, "
            "and then its weight."
        )


def _arrow_lists(owner: str, column: arrow.ArrowArray) -> _Lists | None:
    import pyarrow

    kind = column.type
    if pyarrow.types.is_map(kind):
        pairs = pyarrow.field("pairs", pyarrow.struct([kind.key_field, kind.item_field]))
        column = column.cast(pyarrow.list_(pairs))
    if not columns.is_arrow_lists(column):
        return None
    items, lengths = columns.arrow_lists(column)
    if not pyarrow.types.is_struct(items.type):
        return _Lists(items, lengths)
    _check_pair(owner, items.type.names)
    ids, weights = items.flatten()
    return _Lists(ids, lengths, weights)


def _python_lists(owner: str, column: Sequence[Any]) -> _Lists | None:
    """Each example may be a list of ids, a list of (id, weight) pairs or structs, or a dict."""
    if not any(hasattr(x, "__len__") and x not in (str, bytes) for x in set(map(type, column))):
        return None
    if not any(isinstance(x, list | tuple | Mapping) or np.ndim(x) for x in column):
        return None
    bags = [list(x.items()) if isinstance(x, Mapping) else items_of(x) for x in column]
    bags = [np.asarray(x).tolist() if isinstance(x, np.ndarray | Keys) else x for x in bags]
    items, lengths = list(itertools.chain(*bags)), np.array([len(bag) for bag in bags], int)
    if not set(map(type, items)) & {tuple, dict}:
        return _Lists(items, lengths)

    def pair(item: Any) -> Sequence[Any]:
        if isinstance(item, dict):
            _check_pair(owner, list(item))
            return list(item.values())
        if item is not None and not (isinstance(item, tuple) and len(item) == 2):
            raise TypeError(
                f"{owner} has weights, so each item must be (id, weight); got {item!r}."
            )
        return item or (None, None)

    ids, weights = zip(*map(pair, items), strict=True)
    return _Lists(list(ids), lengths, list(weights))


def _holds_objects(column: ArrayInput) -> bool:
    is_objects = isinstance(column, list | tuple) or getattr(column, "dtype", None) == "O"
    return is_objects and getattr(column, "ndim", 1) == 1


def _lists(owner: str, column: ArrayInput) -> _Lists | None:
    """What a column holds, if that is lists. A missing list is empty."""
    if columns.as_arrow(column) is not None:
        return _arrow_lists(owner, column)
    return _python_lists(owner, column) if _holds_objects(column) else None


def _stored(column: ArrayInput) -> ArrayInput:
    """A column as Arrow's array or as NumPy's, where it is stored as one."""
    stored = columns.as_arrow(column)
    if stored is not None:
        return stored
    if hasattr(column, "to_numpy") and isinstance(getattr(column, "dtype", None), np.dtype):
        return column.to_numpy()
    return column.to_list() if type(column).__module__.startswith("polars") else column


def _is_untyped(column: ArrayInput) -> bool:
    """Whether a column has only nulls, and no type that says what they stand for."""
    if _holds_objects(column):
        return all(map(columns.is_null, column))
    return str(getattr(column, "type", None)) == "null"


def _read(owner: str, raw: ArrayInput) -> columns.Column:
    """Reads ids. pandas turns integers into floats where one is null, which this takes back."""
    try:
        values, missing = columns.read(raw)
    except columns.UnevenListsError as error:
        raise ValueError(f"{owner}: {error}") from None
    if values.dtype == object:
        is_text = {issubclass(kind, str | bytes) for kind in set(map(type, values))}
        if is_text == {True, False} and any(
            not isinstance(x, str | bytes) and x != PADDING for x in values
        ):
            raise TypeError(
                f"{owner} mixes numbers and text, and 12 has another key than '12'. Read the whole "
                "column as one type, as with pandas.read_csv(..., dtype=str)."
            )
        if is_text == {False} and any(isinstance(x, float) for x in values):
            values = np.array(values.tolist())
    if values.dtype.kind != "f":
        return columns.Column(values, missing)
    known = np.nan_to_num(values, nan=PADDING, posinf=0.5, neginf=0.5)
    if (known != np.round(known)).any() or (abs(known) >= _EXACT_IN_FLOAT[values.itemsize]).any():
        raise TypeError(
            f"{owner} holds floats that are not whole, or so large that they may have lost digits. "
            f"Read it with dtype_backend='pyarrow', or as pandas' nullable 'Int64'."
        )
    return columns.Column(known.astype(np.int64), missing)


def _keys(owner: str, raw: ArrayInput) -> np.ndarray:
    if isinstance(raw, Keys):
        return np.asarray(raw)
    if arrow.has_keys(raw):
        return arrow.keys_of(raw)
    check_not_cut(raw)
    column = _read(owner, raw)
    try:
        return column.filled(bits_of_all(column.present), PADDING)
    except TypeError as error:
        raise TypeError(f"{owner}: {error}") from None


def _rows(owner: str, table: TableSpec, raw: ArrayInput) -> np.ndarray:
    if hasattr(raw, "null_count") and arrow.is_integer(raw.type) and "uint64" not in str(raw.type):
        ids = arrow.keys_of(raw)  # An integer is its own key, and a null is -1.
    elif isinstance(raw, Keys):
        ids = np.asarray(integers(owner, "ids", raw))  # It raises.
    else:
        column = _read(owner, raw)
        present = np.asarray(integers(owner, "ids", column.present))
        is_wide = present.dtype == np.uint64  # Beyond int64, any id is as invalid as another.
        present = np.minimum(present, 2**63 - 1) if is_wide else present
        ids = column.filled(present.astype(np.int64), PADDING)
    outside = (ids < PADDING) | (ids >= table.vocabulary_size)
    if not outside.any():
        return ids.astype(np.int32)
    if table.invalid_ids == "nan":
        raise ValueError(
            f"{owner}: id {ids[outside][0]} is outside table {table.name!r}, which has rows 0 to "
            f"{table.vocabulary_size - 1}. Give the table more rows or keyed=True, or use "
            f"snx.hash_ids."
        )
    return np.where(outside, np.int32(INVALID), ids.astype(np.int32))


def _weights(owner: str, raw: ArrayInput, shape: tuple[int, ...]) -> np.ndarray:
    weights = columns.numbers(raw, 0)
    if weights.dtype.kind not in "biuf":
        raise TypeError(f"{owner}: weights must be real numbers, got {weights.dtype}. Cast them.")
    if weights.shape != shape:
        raise ValueError(f"{owner} needs one weight for each id: {shape}, and not {weights.shape}.")
    return weights.astype(np.float32)


def _weights_of_lists(owner: str, lists: _Lists, weights: ArrayInput) -> ArrayInput:
    """The items of a column of weights, whose lists must be as long as those of the ids."""
    if lists.weights is not None:
        raise ValueError(f"{owner} brings its own weights. Leave it out of weights=.")
    own = _lists(owner, weights)
    if own is None and _is_untyped(weights):
        own = _Lists([], np.zeros(len(weights), int))
    if own is None or not np.array_equal(own.lengths, lists.lengths):
        raise ValueError(f"{owner} needs one weight for each id, in lists as long as theirs.")
    return own.items


def decode(
    name: str, table: TableSpec, column: ArrayInput, weights: ArrayInput, holds_lists: bool | None
) -> IdColumn:
    """Converts the column `name`, and the column of its `weights` unless that is `None`.

    Args:
      holds_lists: whether a column of nulls without a type stands for lists, if that is known.
    """
    owner, column, weights = f"Column {name!r}", _stored(column), _stored(weights)
    lists = _lists(owner, column)
    if lists is None and holds_lists is not False and _is_untyped(column):
        if holds_lists is None:
            raise ValueError(
                f"{owner} has only nulls, and no type to tell whether they stand for lists. Give "
                "max_ids as a dict, with an entry for each feature that has lists."
            )
        lists = _Lists([], np.zeros(len(column), int))
    if lists is not None:
        column = lists.items
        weights = lists.weights if weights is None else _weights_of_lists(owner, lists, weights)
    ids = _keys(owner, column) if table.keyed else _rows(owner, table, column)
    if lists is not None and ids.ndim > 1:
        raise TypeError(f"{owner} holds lists of lists. Give one flat list for each example.")
    return IdColumn(
        ids,
        None if weights is None else _weights(owner, weights, ids.shape),
        None if lists is None else _offsets(lists.lengths),
    )
