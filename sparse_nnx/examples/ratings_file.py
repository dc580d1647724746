"""Reads a text file of `user, item, rating[, timestamp]`, as spreadsheets and people save it."""

import codecs
import csv
import io
import pathlib
import re
from typing import Any

import numpy as np
import pandas as pd
from absl import logging

_DELIMITERS = {"::": "\x1f", "\t": "\t", ";": ";", ",": ",", "|": "|"}
_NAMES = {
    "user": r"(user|customer|reviewer|member|u)(id|name)?",
    "item": r"(item|movie|film|product|book|song|i)(id|name)?|isbn|asin",
    "rating": r"(book|movie|item|user)?(rating|score|stars)s?(value)?",
}
_NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL")
_SAMPLE = 200  # The lines that decide the delimiter, and among which a header is looked for.


class _Problem(Exception):
    """What is wrong with a file, without its name."""


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise _Problem("it is not a text file. Unpack it, or export it as CSV.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")  # Ids only need to stay distinct.


def _delimiter(lines: list[str]) -> str:
    """The one that splits the most lines into two ids and a number."""

    def fits(line: str, delimiter: str) -> bool:
        single = _DELIMITERS[delimiter]
        fields = next(
            csv.reader([line.replace(delimiter, single)], delimiter=single, skipinitialspace=True)
        )
        return any(re.fullmatch(_NUMBER, field.strip()) for field in fields[2:])

    sample = [line for line in lines[: 10 * _SAMPLE] if line.strip()][:_SAMPLE]
    if not sample:
        raise _Problem("it is empty.")
    counts = {delimiter: sum(fits(line, delimiter) for line in sample) for delimiter in _DELIMITERS}
    best = [delimiter for delimiter, count in counts.items() if count == max(counts.values())]
    where = f"line {lines.index(sample[-1]) + 1}, {sample[-1][:80]!r},"
    if not counts[best[0]]:
        raise _Problem(
            f"no line has a user, an item and a numeric rating; {where} for one. Give all three, "
            "separated by commas, tabs, semicolons, '|' or '::'."
        )
    if len(best) > 1:
        raise _Problem(f"{where} splits by {best[0]!r} as well as by {best[1]!r}. Quote the ids.")
    return best[0]


def _cells(text: str) -> Any:
    """The non-empty rows and columns as stripped strings, indexed by line number."""
    lines = re.split(r"\r\n|\r|\n", text.rstrip("\x1a"))
    delimiter = _delimiter(lines)
    single = _DELIMITERS[delimiter]
    lines = [line.replace(delimiter, single) for line in lines]
    for number, line in enumerate(lines, 1):
        if line.count('"') % 2 and re.search(rf'(^|{re.escape(single)}) *"[^"]*$', line):
            raise _Problem(f"line {number} opens a quote and does not close it.")
    cells = pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=single,
        names=range(1 + max(line.count(single) for line in lines)),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).apply(lambda column: column.str.strip())
    cells.index += 1
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any(axis=0)]


def _numbers(column: Any) -> Any:
    numeric = column.where(column.str.fullmatch(_NUMBER)).str.replace(",", ".")
    return pd.to_numeric(numeric).astype(float)


def _ids(column: Any) -> Any:
    """Exporters write whole numbers as 7.0, and not always in every row."""
    whole = column.str.fullmatch(r"\d+(\.0+)?").all()
    return column.str.replace(r"\.0+$", "", regex=True) if whole else column


def _named_columns(row: Any) -> dict[str, list[Any]]:
    plain = {column: re.sub(r"[^a-z]", "", cell.lower()) for column, cell in row.items()}
    return {
        role: [c for c, name in plain.items() if re.fullmatch(names, name)]
        for role, names in _NAMES.items()
    }


def _header(cells: Any) -> tuple[Any, dict[str, Any]] | None:
    """The line that names the columns, and the column for each role that it names."""
    for line, row in cells.head(_SAMPLE).iterrows():
        named = _named_columns(row)
        if sum(map(bool, named.values())) >= 2 and not re.search(
            r"\d", "".join(row[sum(named.values(), [])])
        ):
            for role, columns in named.items():
                if len(columns) > 1:
                    raise _Problem(
                        f"line {line} has two columns for the {role}: {list(row[columns])}."
                    )
            return line, {role: columns[0] for role, columns in named.items() if columns}
    return None


def _preamble(cells: Any, columns: list[Any]) -> int:
    """How many leading rows are titles or a header. A broken first rating is not among them."""
    user, item, rating = (cells[column] for column in columns)
    values = _numbers(rating)
    for row in range(len(cells)):
        familiar = any(
            x.iloc[row] and (x.iloc[row].isdigit() or (x.iloc[row + 1 :] == x.iloc[row]).any())
            for x in (user, item)
        )
        # A title such as "Ratings, May 1, 2020" ends in a number too, but not in a likely one.
        if familiar or (
            np.isfinite(values.iloc[row])
            and not abs(values.iloc[row]) > 10 * values.iloc[row + 1 :].abs().max()
        ):
            return row
    return len(cells)


def _fail_at(bad: Any, cells: Any, cause: str) -> None:
    if bad.any():
        line = bad.idxmax()
        raise _Problem(f"line {line}, {[x for x in cells.loc[line] if x]}: {cause}")


def _parse(text: str) -> Any:
    cells = _cells(text)
    line, named = _header(cells) or (0, {})
    before, cells = cells.loc[:line], cells.loc[line + 1 :]
    if line:  # Joined files repeat their header.
        cells = cells[(cells != before.loc[line]).any(axis=1)]
    # A column counts if the header names it or, without one, if most rows fill it.
    used = list(cells.columns[(before.loc[line] != "") if line else (cells != "").mean() >= 0.5])
    others = iter([column for column in used if column not in named.values()] + [None] * 3)
    columns = [named[role] if role in named else next(others) for role in _NAMES]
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
    for number, row in before.iterrows():
        if number != line:
            logging.warning("Skipping line %d as a title: %s", number, [x for x in row if x])
    user, item, rating = (cells[column] for column in columns)
    beyond = cells.loc[:, cells.columns > max(used)]
    _fail_at(
        (beyond != "").any(axis=1),
        cells,
        "it has more fields than the others. Quote ids and ratings that hold the delimiter.",
    )
    _fail_at(user.isin(_MISSING) | item.isin(_MISSING), cells, "the user or the item is missing.")
    _fail_at(
        rating.str.fullmatch(r"[1-9]\d{0,2},\d{3}"),
        cells,
        "the comma in the rating could mark decimals or thousands. Use a point.",
    )
    values = _numbers(rating)
    if "rating" not in named:
        heading = before.loc[line, columns[2]] if line else ""
        if re.search("time(stamp)?$|date", heading.lower()) or values.min() >= 1e8:
            raise _Problem(
                f"line {cells.index[0]} has {rating.iloc[0]} for its rating, in a column that "
                "seems to hold times. Add a column headed 'rating'."
            )
    _fail_at(~(values.abs() < 1e30), cells, "the rating is missing or not a number.")
    return pd.DataFrame({"user": _ids(user), "item": _ids(item), "rating": values})


def read_ratings(path: str | pathlib.Path) -> Any:
    """A DataFrame with string columns `user` and `item`, and `rating`, indexed by line.

    Raises:
      ValueError: naming the line and the cause, if the file is bad or ambiguous.
    """
    try:
        return _parse(_decode(pathlib.Path(path).read_bytes()))
    except (_Problem, csv.Error, pd.errors.ParserError) as problem:
        raise ValueError(f"{path}: {problem}") from None
