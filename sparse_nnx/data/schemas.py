"""Settles each column's form from the schemas of all files, and decodes their blocks into it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyarrow import compute, types

from sparse_nnx.data.decoding import IdColumn, decode
from sparse_nnx.data.packing import Features
from sparse_nnx.data.sources import File
from sparse_nnx.inputs import arrow, columns

_OTHER_DELIMITER = " For another delimiter, pass a pyarrow.dataset with a CsvFileFormat."

# A type for each form of ids. A file whose column has only nulls, and so no type, is given it.
_ID_TYPES = {"text": pyarrow.string(), "integers": pyarrow.int64()}
for _name, _type in list(_ID_TYPES.items()):
    _ID_TYPES[f"lists of {_name}"] = pyarrow.list_(_type)
    _ID_TYPES[f"weighted lists of {_name}"] = pyarrow.map_(_type, pyarrow.float32())


@dataclasses.dataclass(frozen=True)
class Block:
    """Some decoded examples: each feature's ids, and the columns that are passed on."""

    ids: dict[str, IdColumn]
    columns: dict[str, np.ndarray]
    size: int

    def __getitem__(self, rows: slice | np.ndarray) -> "Block":
        size = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        ids = {name: column[rows] for name, column in self.ids.items()}
        return Block(ids, {name: column[rows] for name, column in self.columns.items()}, size)


class _Numbers(NamedTuple):
    """The form of a column that is passed on. `depth` counts the lists around its numbers."""

    dtype: np.dtype
    depth: int


def _id_form(name: str, kind: Any) -> str:
    """Such as `"lists of text"`. It ends in `"nulls"` where a type does not tell."""
    kind = arrow.plain_type(kind)
    if types.is_map(kind):
        return f"weighted lists of {_id_form(name, kind.key_type)}"
    if arrow.is_list(kind) and types.is_struct(kind.value_type):
        return f"weighted lists of {_id_form(name, kind.value_type[0].type)}"
    if arrow.is_list(kind):
        return f"lists of {_id_form(name, kind.value_type)}"
    if types.is_integer(kind) or types.is_floating(kind):  # pandas writes floats around a null.
        return "integers"
    if arrow.is_text(kind) or types.is_null(kind):
        return "nulls" if types.is_null(kind) else "text"
    raise TypeError(f"Column {name!r} has the type {kind}. Ids are integers, strings or bytes.")


def _numbers_form(name: str, kind: Any) -> _Numbers | None:
    kind, depth = arrow.plain_type(kind), 0
    while arrow.is_list(kind):
        kind, depth = arrow.plain_type(kind.value_type), depth + 1
    if types.is_decimal(kind):
        return _Numbers(np.dtype(np.float64), depth)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return _Numbers(np.dtype(kind.to_pandas_dtype()), depth)
    if types.is_null(kind):
        return None
    raise TypeError(
        f"Column {name!r} has the type {kind}, and only numbers are passed on. Convert it, or "
        "make it a feature."
    )


def _parse_numbers(name: str, text: Any, prefer_integers: bool) -> Any:
    """The numbers that a CSV's column spells."""
    text = compute.utf8_lower(compute.utf8_trim_whitespace(text))
    if prefer_integers:  # pandas writes 12.0 in a column that has nulls.
        text = compute.replace_substring_regex(text, r"\.0*$", "")
    else:
        for word, number in ("true", "1"), ("false", "0"):
            text = compute.if_else(compute.equal(text, word), number, text)
    try:
        return text.cast(pyarrow.int64() if prefer_integers else pyarrow.float64())
    except pyarrow.ArrowInvalid as error:
        fix = "Give its table keyed=True to read it as text." if prefer_integers else "Correct it."
        raise ValueError(f"Column {name!r} must hold numbers. {error}. {fix}") from None


class Decoder:
    """Decodes the blocks of some files, each into the same forms and types.

    Args:
      passed: the columns that are passed on as arrays.
    """

    def __init__(self, files: Sequence[File], features: Features, passed: Sequence[str]) -> None:
        self._features, self._passed = features, passed
        self.names = list(dict.fromkeys([*features.tables, *features.weights.values(), *passed]))
        self._id_forms: dict[str, tuple[str, File]] = {}
        self._numbers: dict[str, _Numbers] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            with file.named_in_errors():
                self._add(file, file.schema())
        self._id_types = {}
        for name, (form, file) in self._id_forms.items():
            with file.named_in_errors():
                if form.count("lists") > 1:
                    raise TypeError(f"Column {name!r} holds {form}. Give one flat list a row.")
                if form == "nulls" and name in features.max_ids:
                    form = "lists of nulls"
                if "lists" in form:
                    features.limit(name)
            self._id_types[name] = _ID_TYPES[form.replace("nulls", "integers")]

    def _add(self, file: File, schema: pyarrow.Schema) -> None:
        for name in self.names:
            if schema.names.count(name) != 1:
                how_many = "more than one column is" if name in schema.names else "no column is"
                fix = _OTHER_DELIMITER if file.is_untyped and len(schema) == 1 else ""
                raise ValueError(f"{how_many} named {name!r}; there are {schema.names}.{fix}")
        for name, table in self._features.tables.items():
            is_parsed = file.is_untyped and not table.keyed
            form = "integers" if is_parsed else _id_form(name, schema.field(name).type)
            known, other = self._id_forms.setdefault(name, (form, file))
            vaguer, clearer = sorted([known, form], key=lambda x: ("nulls" not in x, len(x)))
            if vaguer != clearer and not (
                "nulls" in vaguer and vaguer.removesuffix("nulls") in clearer
            ):
                raise TypeError(
                    f"Column {name!r} holds {form}, but in {other.name} it holds {known}. Write "
                    "both with one type: 12 has another key than '12'."
                )
            self._id_forms[name] = (clearer, other if clearer == known else file)
        for name in self._passed:
            kind = pyarrow.float64() if file.is_untyped else schema.field(name).type
            own = _numbers_form(name, kind)
            if own is not None:
                dtype = np.result_type(self._numbers.get(name, own).dtype, own.dtype)
                self._numbers[name] = _Numbers(dtype, own.depth)

    @property
    def needs_first_block(self) -> bool:
        """Whether some column is passed on as lists, whose length no schema has."""
        return any(form.depth for form in self._numbers.values())

    def _ids(self, name: str, table: pyarrow.Table, is_untyped: bool) -> IdColumn:
        spec, column, kind = self._features.tables[name], table[name], self._id_types[name]
        if types.is_null(column.type):
            column = pyarrow.nulls(len(column), kind)
        elif is_untyped and not spec.keyed:
            column = _parse_numbers(name, column, prefer_integers=True)
        source = self._features.weights.get(name)
        weights = None if source is None else table[source]
        if is_untyped and source is not None:
            weights = _parse_numbers(source, weights, prefer_integers=False)
        ids = decode(name, spec, column, weights, holds_lists=False)
        if types.is_map(kind) and ids.weights is None:  # This file's lists are all empty.
            return dataclasses.replace(ids, weights=np.zeros(len(ids.ids), np.float32))
        return ids

    def _array(self, name: str, column: Any, is_untyped: bool) -> np.ndarray:
        column = _parse_numbers(name, column, prefer_integers=False) if is_untyped else column
        try:
            values, missing = columns.read(column)
        except columns.UnevenListsError:
            raise ValueError(
                f"Column {name!r} has lists of different lengths, or a null. Pad them."
            ) from None
        if missing.any() or (is_untyped and np.isnan(values).any()):  # Writers spell a null so.
            raise ValueError(f"Column {name!r} has a null. Fill it in, or drop such rows.")
        shape = self._shapes.setdefault(name, missing.shape[1:])
        if missing.shape[1:] != shape:
            raise ValueError(
                f"Column {name!r} has values of shape {missing.shape[1:]}, after some of {shape}. "
                "Pad them."
            )
        return values.astype(self._numbers[name].dtype, copy=False).reshape(missing.shape)

    def decode(self, file: File, table: pyarrow.Table) -> Block:
        """Decodes a block that has at least one row."""
        ids = {name: self._ids(name, table, file.is_untyped) for name in self._features.tables}
        passed = {name: self._array(name, table[name], file.is_untyped) for name in self._passed}
        return Block(ids, passed, len(table))

    @functools.cached_property
    def empty(self) -> Block:
        """A block of no examples, from which a batch of padding takes its forms."""
        ids = {}
        for name, spec in self._features.tables.items():
            kind = self._id_types[name]
            has_weights = types.is_map(kind) or name in self._features.weights
            ids[name] = IdColumn(
                np.zeros(0, np.int64 if spec.keyed else np.int32),
                np.zeros(0, np.float32) if has_weights else None,
                np.zeros(1, np.int64) if types.is_nested(kind) else None,
            )
        passed = {
            name: np.zeros((0, *self._shapes.get(name, ())), form.dtype)
            for name, form in self._numbers.items()
        }
        return Block(ids, passed, 0)
