"""The one reader of users' arrays, nested lists and data frame columns, on the host.

NumPy alone would turn integers with nulls into floats, and a null in an Arrow dictionary into some
other value. So what is missing is set aside first, and only the rest is converted.
"""

from typing import Any, NamedTuple

import numpy as np

from sparse_nnx._types import ArrayInput
from sparse_nnx.inputs import arrow

_FRAME_LIBRARIES = ("pyarrow", "polars", "pandas")


class Column(NamedTuple):
    """An array of any shape, of which some elements may be missing.

    Attributes:
      present: the elements that are not missing, flattened. Python's values stay objects.
      missing: whether each element is.
    """

    present: np.ndarray
    missing: np.ndarray

    @classmethod
    def whole(cls, array: np.ndarray) -> "Column":
        return cls(array.reshape(-1), np.broadcast_to(False, array.shape))

    def filled(self, present: np.ndarray, fill: int) -> np.ndarray:
        """An array of the column's shape, with those values for the elements that are present."""
        if present.size == self.missing.size:
            return present.reshape(self.missing.shape)
        result = np.full(self.missing.shape, fill, present.dtype)
        result[~self.missing] = present
        return result


class UnevenListsError(ValueError):
    """Lists of different lengths were given for an array."""

    def __str__(self) -> str:
        return "These lists differ in length, or in depth. Give one flat list for each example."


def _library(x: object) -> str:
    return type(x).__module__.partition(".")[0]


def is_null(value: object) -> bool:
    """Whether a single value stands for a missing one. pandas writes that as NaN, too."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType")


def _of_objects(array: np.ndarray) -> Column:
    values = array.reshape(-1)
    kinds = set(map(type, values))
    if kinds <= {int, str, bytes}:
        return Column.whole(array)
    if any(hasattr(kind, "as_py") for kind in kinds):  # Arrow's scalars.
        values = np.frompyfunc(lambda x: x.as_py() if hasattr(x, "as_py") else x, 1, 1)(values)
    if any(isinstance(x, list | tuple | np.ndarray) and getattr(x, "ndim", 1) for x in values):
        raise UnevenListsError
    missing = np.fromiter(map(is_null, values), bool, len(values))
    return Column(values[~missing], missing.reshape(array.shape))


def _plain_arrow(array: Any) -> Any:
    """One Arrow array, without the encodings that hide its nulls or that lack compute kernels."""
    import pyarrow
    from pyarrow import types

    if isinstance(array, pyarrow.ExtensionArray):
        return _plain_arrow(array.storage)
    if types.is_dictionary(array.type):
        return _plain_arrow(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(array.type):
        return _plain_arrow(array.values).take(arrow.run_numbers(array))
    if types.is_string_view(array.type) or types.is_binary_view(array.type):
        return array.cast(pyarrow.large_binary())  # A text and its UTF-8 have the same hash.
    return array


def is_arrow_lists(column: Any) -> bool:
    return arrow.is_list(getattr(column, "type", None))


def _is_backed_by_arrow(pandas_type: Any) -> bool:
    if hasattr(pandas_type, "categories"):
        return _is_backed_by_arrow(pandas_type.categories.dtype)
    return getattr(pandas_type, "storage", None) == "pyarrow"


def as_arrow(column: ArrayInput) -> arrow.ArrowArray | None:
    """The Arrow array that a column of Arrow, Polars or pandas is stored as, if it is."""
    library = _library(column)
    if library not in _FRAME_LIBRARIES or hasattr(type(column), "columns"):
        return None
    if library == "pyarrow":
        return column if hasattr(column, "null_count") else None
    if library == "polars":
        kind = str(column.dtype)
        if "Int128" in kind or "Object" in kind:  # Arrow has no such types.
            return None
    elif not _is_backed_by_arrow(getattr(column, "dtype", None)):
        return None
    import pyarrow

    if library == "polars":
        return pyarrow.chunked_array(column)
    return pyarrow.array(getattr(column, "array", column))


def to_arrow(column: Any) -> Any:
    """A Polars or pandas series as an Arrow column, and anything else as it is."""
    import pyarrow

    stored = as_arrow(column)
    if stored is not None:
        return stored
    return pyarrow.array(column) if _library(column) == "pandas" else column


def check_collected(frame: object) -> None:
    if type(frame).__name__ == "LazyFrame":
        raise TypeError("A Polars LazyFrame holds no values yet. Call .collect() on it.")


def arrow_lists(column: Any) -> tuple[Any, np.ndarray]:
    """The items of an Arrow column of lists, and each list's length. A null list has none."""
    from pyarrow import compute

    return compute.list_flatten(column), np.asarray(compute.list_value_length(column).fill_null(0))


def _of_arrow(column: Any) -> Column:
    import pyarrow

    if isinstance(column.type, pyarrow.FixedShapeTensorType):
        chunks = getattr(column, "chunks", [column])
        present, missing = _of_arrow(
            pyarrow.chunked_array([x.storage for x in chunks], column.type.storage_type)
        )
        return Column(present, missing.reshape(len(column), *column.type.shape))
    if is_arrow_lists(column):
        items, lengths = arrow_lists(column)
        if (lengths != lengths.max(initial=0)).any():
            raise UnevenListsError
        present, missing = _of_arrow(items)
        return Column(
            present, missing.reshape(len(lengths), lengths.max(initial=0), *missing.shape[1:])
        )
    chunks = getattr(column, "chunks", [column]) or [column.combine_chunks()]
    plain = pyarrow.chunked_array([*map(_plain_arrow, chunks)])
    missing = plain.is_null().to_numpy()
    return Column(plain.drop_null().to_numpy() if not missing.all() else np.zeros(0, int), missing)


def _stacked(columns: list[Column], axis: int) -> Column:
    """Columns of one shape along a new axis. Those of different types become objects."""
    if len({x.missing.shape for x in columns}) > 1:
        raise UnevenListsError
    kinds = {x.present.dtype for x in columns if x.present.size}
    kind = kinds.pop() if len(kinds) == 1 else np.dtype(object)
    values = np.stack([x.filled(x.present.astype(kind), 0) for x in columns], axis)
    missing = np.stack([x.missing for x in columns], axis)
    return Column(values[~missing], missing)


def _holds_columns(raw: object) -> bool:
    """Whether nested lists have anything in them that NumPy would strip of its nulls."""
    if not isinstance(raw, list | tuple):
        is_column = isinstance(raw, np.ma.MaskedArray) or _library(raw) in _FRAME_LIBRARIES
        return is_column and hasattr(raw, "__len__") and raw is not np.ma.masked
    return not set(map(type, raw)) <= {int, float, str, bytes} and any(map(_holds_columns, raw))


def read(raw: ArrayInput) -> Column:
    """Reads an array, nested lists, or a column or table of pandas, Polars or Arrow.

    What is null or masked is missing, and so is `None` or NaN among Python's values.

    Raises:
      UnevenListsError: if it holds lists of different lengths.
    """
    check_collected(raw)
    library = _library(raw)
    if library in _FRAME_LIBRARIES and hasattr(type(raw), "columns"):
        if library == "pandas":
            columns = [x for _, x in raw.items()]
        elif library == "polars":
            columns = raw.get_columns()
        else:
            columns = raw.columns
        return _stacked([*map(read, columns)], axis=1)
    stored = as_arrow(raw)
    if stored is not None:
        return _of_arrow(stored)
    if library == "polars":
        return read(raw.to_list())
    if library == "pyarrow":  # A scalar.
        return read(raw.as_py())
    if library == "pandas" and hasattr(raw, "dropna") and raw.dtype != object:
        return Column(np.asarray(raw.dropna()), np.asarray(raw.isna()))
    if isinstance(raw, np.ma.MaskedArray):
        missing, (present, also_missing) = np.ma.getmaskarray(raw).copy(), read(raw.compressed())
        missing[~missing] = also_missing
        return Column(present, missing)
    if isinstance(raw, list | tuple) and _holds_columns(raw):
        return _stacked([*map(read, raw)], axis=0)
    try:  # NumPy would turn a list that mixes types, or very wide integers, into text or floats.
        array = np.asarray(raw) if hasattr(raw, "__array__") else np.array(raw, object)
    except ValueError as error:
        raise UnevenListsError from error
    if array.dtype.kind == "T":  # NumPy's strings of any length, which may have nulls.
        array = array.astype(object)
    return _of_objects(array) if array.dtype == object else Column.whole(array)


def numbers(raw: ArrayInput, fill: int) -> np.ndarray:
    """`read`, for ids or weights: an array with `fill` for what is missing.

    Values that are no numbers keep a type that shows it.
    """
    if type(raw) is np.ndarray and raw.dtype != object:
        return raw
    column = read(raw)
    present = (
        np.array(column.present.tolist()) if column.present.dtype == object else column.present
    )
    if not present.size:
        present = present.astype(np.int32)
    elif present.dtype.kind == "u" and present.size < column.missing.size:
        # It can't hold -1. Beyond int64, any id is as invalid as another.
        present = np.minimum(present.astype(np.uint64), 2**63 - 1).astype(np.int64)
    return column.filled(present, fill)
