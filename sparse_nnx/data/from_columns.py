"""Turns the columns of a data frame into a batch of fixed shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparse_nnx import _checks
from sparse_nnx._types import INVALID, PADDING, ArrayInput, PyTree
from sparse_nnx.inputs import columns as reading
from sparse_nnx.inputs.bags import Ids, RaggedBags, items_of
from sparse_nnx.inputs.batch import check_count
from sparse_nnx.inputs.keys import Keys, to_keys
from sparse_nnx.inputs.prepare import integers
from sparse_nnx.specs.feature import list_features
from sparse_nnx.specs.table import TableSpec

_EXACT_IN_FLOAT = {2: 2**11, 4: 2**24, 8: 2**53}  # By the float's bytes.


def _column(columns: Any, name: str) -> ArrayInput:
    names = list(getattr(columns, "column_names", None) or getattr(columns, "columns", columns))
    if name not in names:
        raise ValueError(
            f"No column is named {name!r}; there are {names}. Rename one, or leave that feature "
            f"out."
        )
    return columns[name]


def _lists(column: ArrayInput) -> tuple[ArrayInput, np.ndarray] | None:
    """If it is a column of lists: their items, and the length of each. A missing list has none."""
    if type(column).__module__.startswith("polars") or hasattr(
        getattr(column, "dtype", None), "pyarrow_dtype"
    ):
        column = reading.to_arrow(column)
    if reading.is_arrow_lists(column):
        return reading.arrow_lists(column)
    holds_objects = isinstance(column, list | tuple) or getattr(column, "dtype", None) == np.dtype(
        object
    )
    if not holds_objects or getattr(column, "ndim", 1) != 1:
        return None
    if not any(isinstance(x, list | tuple) or np.ndim(x) for x in column):
        return None
    bags = [items_of(bag) for bag in column]
    items = [
        item for bag in bags for item in (bag.tolist() if isinstance(bag, np.ndarray) else bag)
    ]
    return items, np.array([len(bag) for bag in bags], int)


def _without_floats(owner: str, raw: ArrayInput) -> ArrayInput:
    """pandas turns integers into floats where one is null. They are taken back if that is exact."""
    column = reading.read(raw)
    values = column.present
    if values.dtype == object and any(isinstance(x, float) for x in values):
        values = (
            np.array(values.tolist()) if all(isinstance(x, int | float) for x in values) else values
        )
    if values.dtype.kind != "f":
        return raw
    known = np.nan_to_num(values, nan=PADDING, posinf=0.5, neginf=0.5)
    if (known != np.round(known)).any() or (abs(known) >= _EXACT_IN_FLOAT[values.itemsize]).any():
        raise TypeError(
            f"{owner} holds floats that are not whole, or so large that they may have lost digits. "
            f"Read it with dtype_backend='pyarrow', or as pandas' nullable 'Int64'."
        )
    return column.filled(known.astype(np.int64), PADDING)


def _ids(owner: str, table: TableSpec, raw: ArrayInput, count: int) -> ArrayInput:
    """Keys or checked rows, padded to `count` along the first axis."""
    raw = raw if isinstance(raw, Keys) else _without_floats(owner, raw)
    ids = np.asarray(to_keys(raw) if table.keyed else integers(owner, "ids", raw))
    if not table.keyed:
        if (
            outside := (ids < PADDING) | (ids >= table.vocabulary_size)
        ).any() and table.invalid_ids == "nan":
            raise ValueError(
                f"{owner}: id {ids[outside][0]} is outside table {table.name!r}, which has rows 0 "
                f"to {table.vocabulary_size - 1}. Give the table more rows or keyed=True, or use "
                f"snx.hash_ids."
            )
        ids = np.where(outside, np.int32(INVALID), ids.astype(np.int32))
    padded = np.pad(
        ids, [(0, count - len(ids))] + [(0, 0)] * (ids.ndim - 1), constant_values=PADDING
    )
    return to_keys(padded) if table.keyed else padded


def from_columns(
    columns: Any,
    features: PyTree,
    *,
    batch_size: int | None = None,
    max_ids: int | Mapping[str, int] | None = None,
) -> tuple[dict[str, Ids], np.ndarray]:
    """Makes the inputs of a collection from a data frame, on the host.

    A column of lists becomes `RaggedBags`, and the column of a keyed table becomes keys. Nulls are
    padding. With `batch_size` and `max_ids`, every batch has the same shapes, so a step compiles
    once.

    Args:
      columns: a pandas, Polars or Arrow table, or a dict of columns. Each feature reads the column
        with its name, and other columns are ignored.
      features: a list or dict of `FeatureSpec`, as the collection was made from.
      batch_size: a batch with fewer examples is padded to this many.
      max_ids: the size of the buffer of each column of lists, or a dict of them by feature. Without
        `batch_size` it may be left out, and each buffer then just holds its ids.

    Returns:
      The inputs by feature, and a mask `[batch_size]` that is true for the real examples.

    Raises:
      ValueError: for a missing column, columns of different lengths, more examples or ids than
        there is room for, or an id outside its table.
      TypeError: if a plain table's column does not hold integers.

    >>> table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=4, optimizer=None)
    >>> seen = snx.FeatureSpec(name="seen", table_spec=table)
    >>> inputs, mask = snx.from_columns({"seen": [[4, 2], None]}, [seen], batch_size=3, max_ids=4)
    >>> inputs["seen"].values.tolist(), inputs["seen"].offsets.tolist(), mask.tolist()
    ([4, 2, -1, -1], [0, 2, 2, 2], [True, True, False])
    """
    tables = {feature.name: feature.table_spec for feature in list_features(features)}
    given = {name: _column(columns, name) for name in tables}
    if len(counts := {len(column) for column in given.values()}) > 1:
        raise ValueError(
            f"The columns differ in length: { ({k: len(x) for k, x in given.items()}) }."
        )
    count = counts.pop()
    size = (
        count if batch_size is None else _checks.integer("from_columns", "batch_size", batch_size)
    )
    check_count("from_columns", size)
    if count > size:
        raise ValueError(
            f"There are {count:,} examples, more than batch_size={size}. Take fewer at a time."
        )
    limits = max_ids if isinstance(max_ids, Mapping) else dict.fromkeys(tables, max_ids)
    if unknown := [name for name in limits if name not in tables]:
        raise ValueError(f"max_ids: unknown feature {unknown[0]!r}. Use some of {list(tables)}.")

    def convert(name: str, column: ArrayInput) -> Ids:
        owner, lists = f"Column {name!r}", _lists(column)
        if (
            lists is None
            and isinstance(max_ids, Mapping)
            and name in max_ids
            and reading.read(column).missing.all()
        ):
            lists = [], np.zeros(count, int)  # Nothing else tells that these nulls are lists.
        if lists is None:
            return _ids(owner, tables[name], column, size)
        (items, lengths), limit = lists, limits.get(name)
        if limit is None and batch_size is not None:
            raise ValueError(f"{owner} holds lists, so it needs max_ids: the most ids of a batch.")
        limit = len(items) if limit is None else _checks.integer("from_columns", "max_ids", limit)
        check_count(owner, limit)
        if len(items) > limit:
            raise ValueError(
                f"{owner} has {len(items):,} ids, more than max_ids={limit}. Raise it, or take "
                f"fewer examples."
            )
        offsets = np.cumsum(np.pad(lengths, (1, size - count)), dtype=np.int32)
        return RaggedBags(_ids(owner, tables[name], items, limit), offsets)

    return {name: convert(name, column) for name, column in given.items()}, np.arange(size) < count
