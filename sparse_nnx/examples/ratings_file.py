"""Reads a text file of `user, item, rating[, timestamp]`, as spreadsheets and people save it."""

import csv
import functools
import io
import itertools
import math
import pathlib
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
from absl import logging

_DELIMITERS = {"::": "\x1f", "\t": "\t", ";": ";", ",": ",", "|": "|"}
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
_TIME = r"(?i:time$|timestamp|(?<!candi)date|(^|[_ ])ts$|[_ ]at$)|[a-z]At$"
_NAMES = {
    "user": r"(user|customer|reviewer|member|u)(id|name)?",
    "item": r"(item|movie|film|product|book|song|i)(id|name)?|isbn|asin",
    "rating": r"(book|movie|item|user)?(rating|score|stars)s?(value)?",
}
_NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL")
_DATE_TITLE = (
    r"(?i).*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.? \d\d?,(19|20)\d\d"
)
_MOST_FIELDS = 4096  # In a line.
_SAMPLE = 200  # The lines that decide the delimiter, and among which a header is looked for.


class _Problem(Exception):
    """What is wrong with a file, without its name."""


def _decode(data: bytes) -> str:
    # Latin-1 decodes anything, and ids only need to stay distinct.
    found = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    if "\0" in (text := str(found.best())):
        raise _Problem("it is not a text file. Unpack it, or export it as CSV.")
    return text.rstrip("\x1a")


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line."""
    single, start = _DELIMITERS[delimiter], 0
    read = functools.partial(csv.reader, delimiter=single, skipinitialspace=True)
    lines = [line.replace(delimiter, single) for line in lines]
    for fields in (reader := read(lines)):
        if len(fields) > _MOST_FIELDS:
            raise _Problem(
                f"line {start + 1} has {len(fields):,} fields, over the limit of {_MOST_FIELDS:,}. "
                "Give one rating a line."
            )
        if "\n" in "".join(fields):  # A line break in quotes, unless a stray quote took the line.
            try:
                next(read(lines[start : reader.line_num], strict=True))
            except csv.Error:
                raise _Problem(f"line {start + 1} opens a quote and does not close it.") from None
        if any(cells := [field.strip().replace(single, delimiter) for field in fields]):
            yield start + 1, cells
        start = reader.line_num


def _delimiter(lines: list[str]) -> str:
    """The one that splits the most lines into three fields, with a number or date among them."""

    def fits(delimiter: str) -> tuple[int, ...]:
        single = _DELIMITERS[delimiter]
        rows = csv.reader([x.replace(delimiter, single) for x in sample], delimiter=single)
        marks = [[_is_number_or_date(x.strip(' "')) for x in row] for row in rows]
        return tuple(sum(any(row[i:]) for row in marks if len(row) > 2) for i in (0, 2))

    if not (sample := [line for line in lines[: 10 * _SAMPLE] if line.strip()][:_SAMPLE]):
        raise _Problem("it is empty.")
    best, second = sorted(_DELIMITERS, key=fits, reverse=True)[:2]
    where = f"line {lines.index(sample[-1]) + 1}, {sample[-1].strip()[:80]!r},"
    if not any(fits(best)):
        raise _Problem(
            f"no line has a user, an item and a numeric rating or time; {where} for one. Give all "
            f"three, separated by commas, tabs, semicolons, '|' or '::', with times as "
            f"numbers or as 2020-12-31 23:59."
        )
    if fits(best) == fits(second):
        raise _Problem(f"{where} splits by {best!r} as well as by {second!r}. Quote the ids.")
    return best


def _cells(text: str) -> pd.DataFrame:
    """The non-empty rows and columns as stripped strings, indexed by line number."""
    lines = io.StringIO(text + "\n", newline=None).readlines()
    rows = dict(_rows(lines, _delimiter(lines)))
    # Every row is padded to the widest. So the end of an unusually wide one becomes one cell.
    most = 8 + 2 * sum(map(len, rows.values())) // max(1, len(rows))
    rows = {n: x if len(x) <= most else [*x[:most], "".join(x[most:])] for n, x in rows.items()}
    cells = pd.DataFrame(dict(enumerate(itertools.zip_longest(*rows.values(), fillvalue=""))), rows)
    return cells.loc[:, (cells != "").any(axis=0)]


def _number(text: str) -> float:
    """A cell's value in the digits of any script, or NaN."""
    text = "".join(x if x.isdigit() else unicodedata.normalize("NFKC", x) for x in text)
    return float(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else math.nan


def _is_number_or_date(text: str) -> bool:
    return not math.isnan(_number(text)) or bool(re.match(r"\d+[-/]\d+[-/]\d", text))


def _numbers(column: pd.Series) -> pd.Series:
    return column.map({text: _number(text) for text in column.unique()}).astype(float)


def _ids(column: pd.Series) -> pd.Series:
    """Exporters write whole numbers as 7.0, and not always in every row."""
    whole = column.str.fullmatch(r"\d+(\.0+)?").all()
    return column.str.replace(r"\.0+$", "", regex=True) if whole else column


def _named_columns(row: pd.Series) -> dict[str, list[int]]:
    plain = {column: re.sub(r"[^a-z]", "", cell.lower()) for column, cell in row.items()}
    return {
        role: [c for c, name in plain.items() if re.fullmatch(names, name)]
        for role, names in _NAMES.items()
    }


def _header(cells: pd.DataFrame) -> tuple[int, dict[str, int]] | None:
    """The line that names the columns, and the column for each role that it names."""
    for line, row in cells.head(_SAMPLE).iterrows():
        named = _named_columns(row)
        names = "".join(row[sum(named.values(), [])])
        if sum(map(bool, named.values())) >= 2 and not re.search(r"\d", names):
            for role, columns in named.items():
                if len(columns) > 1:
                    raise _Problem(f"line {line} has two columns for the {role}: {[*row[columns]]}")
            return line, {role: columns[0] for role, columns in named.items() if columns}
    return None


def _preamble(cells: pd.DataFrame, columns: list[Any]) -> int:
    """How many leading rows are titles or a header. A broken first rating is not among them."""
    user, item, rating = (cells[column] for column in columns)
    values = _numbers(rating)
    for row in range(len(cells)):
        familiar = any(
            x.iloc[row] and (x.iloc[row].isdigit() or (x.iloc[row + 1 :] == x.iloc[row]).any())
            for x in (user, item)
        )
        is_unrated = rating.iloc[row] in _MISSING[1:]
        # A title such as "Ratings, May 1, 2020" ends in a number too.
        is_dated = re.fullmatch(_DATE_TITLE, f"{item.iloc[row]},{rating.iloc[row]}")
        is_timed = re.match(r"\d{4}-\d\d-\d\d", rating.iloc[row])
        if familiar or is_unrated or is_timed or (np.isfinite(values.iloc[row]) and not is_dated):
            return row
    return len(cells)


def _check_unnamed_columns(titles: pd.DataFrame, cells: pd.DataFrame, used: list[Any]) -> None:
    """Raises unless four columns that no header names read as user, item, rating and time."""
    first, last = _numbers(cells[used[0]]), cells[used[3]]
    has_times = _look_like_times(last) | (last == "")
    header = titles[titles[used[3]] != ""].tail(1)
    if has_times.all() or any(re.search(_TIME, x) for x in header[used[3]]):
        return
    counts_rows = len(cells) > 2 and first.iloc[0] in (0, 1) and (first.diff()[1:] == 1).all()
    if counts_rows or len(header):
        raise _Problem(
            f"line {[*header.index, *cells.index][0]} starts four columns, of which any three "
            "could be the user, the item and the rating. Head those 'user', 'item' and 'rating'."
        )


def _check_partial_header(titles: pd.DataFrame, columns: list[Any]) -> None:
    """Raises if a header names only one role, and not in the column where that usually is."""
    for line, row in titles.tail(1).iterrows():
        if all(row[columns]) and not re.search(r"\d", "".join(row)):
            for (role, named), usual in zip(_named_columns(row).items(), columns, strict=True):
                if named and usual not in named:
                    raise _Problem(
                        f"line {line} names only the {role}: {[*row]}. Head the columns 'user', "
                        "'item', and 'rating' or 'time'."
                    )


def _fail_at(bad: pd.Series, cells: pd.DataFrame, cause: str) -> None:
    if bad.any():
        line = bad.idxmax()
        raise _Problem(f"line {line}, {[x for x in cells.loc[line] if x]}: {cause}")


def _look_like_times(column: pd.Series) -> pd.Series:
    return (_numbers(column) >= 1e8) | column.str.contains(r"\d[-/:]\d")


def _times(cells: pd.DataFrame, column: Any) -> pd.Series:
    """A column of times as numbers that sort as they do. Without one, the order of the lines."""
    if column is None:
        return cells.index.to_series()
    if (numbers := _numbers(cells[column])).notna().mean() >= 0.5:
        _fail_at(numbers.isna(), cells, "the time is missing or not a number.")
        return numbers
    dates = pd.to_datetime(cells[column], format="ISO8601", utc=True, errors="coerce")
    _fail_at(dates.isna(), cells, "the time is neither a number nor written as 2020-12-31 23:59.")
    return dates.rank(method="dense")


def _parse(text: str, for_events: bool) -> pd.DataFrame:
    """The user and the item of each line, and its rating or, `for_events`, its time."""
    cells = _cells(text)
    line, named = _header(cells) or (0, {})
    before, cells = cells.loc[:line], cells.loc[line + 1 :]
    if line:  # Joined files repeat their header.
        cells = cells[(cells != before.loc[line]).any(axis=1)]
    # A column counts if the header names it or, without one, if most rows fill it.
    used = list(cells.columns[(before.loc[line] != "") if line else (cells != "").mean() >= 0.5])
    times = [column for column in used if line and re.search(_TIME, before.loc[line, column])]
    others = iter([column for column in used if column not in (*named.values(), *times)])
    columns = [named[role] if role in named else next(others, None) for role in _NAMES]
    if for_events and len(times) > 1:
        raise _Problem(
            f"line {line} has two columns for the time: {[*before.loc[line, times]]}. Remove one."
        )
    if for_events and {"user", "item"} <= set(named):  # Other columns don't matter then.
        named = {"rating": named["item"]} | named
        columns = [named[role] for role in _NAMES]
    if line and len(named) < 3 and (spare := next(others, None)) is not None:
        role, column = next(x for x in zip(_NAMES, columns, strict=True) if x[0] not in named)
        raise _Problem(
            f"line {line} has two columns that could be the {role}: "
            f"{[*before.loc[line, [column, spare]]]}. Head the right one {role!r}."
        )
    if times and None in columns:
        role = list(_NAMES)[columns.index(None)]
        raise _Problem(f"line {line} names a time, but no {role}. Add a column headed {role!r}.")
    if cells.empty or None in columns or (len(named) < 3 and len(used) > 4):
        raise _Problem(
            f"line {line or cells.index[0]} starts {len(cells)} rows of {len(used)} columns. Give "
            "user, item, rating and at most a timestamp, or a header that names those three."
        )
    if line:
        lost = before[columns[0]].isin(cells[columns[0]]) & _numbers(before[columns[2]]).notna()
        _fail_at(lost, before, f"this rating comes before the header on line {line}.")
    else:
        skipped = _preamble(cells, columns)
        before, cells = cells.iloc[:skipped], cells.iloc[skipped:]
        _check_partial_header(before, columns)
        if len(used) == 4 and len(cells):
            _check_unnamed_columns(before, cells, used)
    for number, row in before.iterrows():
        if number != line:
            logging.warning("Skipping line %d as a title: %s", number, [x for x in row if x])
    user, item, rating = (cells[column] for column in columns)
    beyond = (cells.loc[:, cells.columns > max(used)] != "").any(axis=1)
    _fail_at(beyond, cells, "it has more fields than the others. Quote any with the delimiter.")
    _fail_at(user.isin(_MISSING) | item.isin(_MISSING), cells, "the user or the item is missing.")
    if for_events:
        unnamed = [x for x in used if x not in columns[:2] and _look_like_times(cells[x]).any()]
        if line and unnamed and not times:
            raise _Problem(
                f"line {line} names no time, but {before.loc[line, unnamed[-1]]!r} seems to hold "
                "times. Head it 'time', or remove it."
            )
        time = _times(cells, next(iter([*times, *unnamed[-1:]]), None))
        return pd.DataFrame({"user": _ids(user), "item": _ids(item), "time": time})
    unclear = rating.str.fullmatch(r"[1-9]\d{0,2},\d{3}")
    _fail_at(unclear, cells, "the rating's comma could mark decimals or thousands. Use a point.")
    values = _numbers(rating)
    if "rating" not in named and values.min() >= 1e8:
        raise _Problem(
            f"line {cells.index[0]} has {rating.iloc[0]} for its rating, in a column that seems to "
            "hold times. Add a column headed 'rating'."
        )
    _fail_at(~(values.abs() < 1e30), cells, "the rating is missing or not a number.")
    return pd.DataFrame({"user": _ids(user), "item": _ids(item), "rating": values})


def _read(path: str | pathlib.Path, for_events: bool) -> pd.DataFrame:
    try:
        return _parse(_decode(pathlib.Path(path).read_bytes()), for_events)
    except (_Problem, csv.Error) as problem:
        raise ValueError(f"{path}: {problem}") from None


def read_events(path: str | pathlib.Path) -> pd.DataFrame:
    """As `read_ratings`, with a `time` in place of the rating, which the file need not have."""
    return _read(path, for_events=True)


def read_ratings(path: str | pathlib.Path) -> pd.DataFrame:
    """A DataFrame with string columns `user` and `item`, and `rating`, indexed by line.

    Raises:
      ValueError: naming the line and the cause, if the file is bad or ambiguous.
    """
    return _read(path, for_events=False)
