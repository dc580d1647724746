"""Finds the files of a source, and reads them with Arrow, a bounded block at a time.

A source is cut into *pieces* that can each be read alone: the row groups of a Parquet file, a whole
CSV file, or slices of a frame.
"""

import abc
import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import pyarrow
from pyarrow import csv, dataset, fs, parquet

from sparse_nnx._stores import ObjectPath, is_url
from sparse_nnx.inputs.columns import check_collected

Source: TypeAlias = Any
"""A path, a list of paths, an Arrow dataset or a frame."""

_FRAME_ROWS = 2**17  # In a piece of a frame.
_CSV_BLOCK_BYTES = 2**22
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

Open: TypeAlias = Callable[[], pyarrow.NativeFile]


class File(abc.ABC):
    """A file, or a frame in memory. Between reads it holds nothing that grows with its size.

    Attributes:
      name: what errors call it.
      rows: the rows of each of its pieces, or `None` for a piece that must be read to tell.
      size: a number that changes with its contents, to tell it from another file of its name.
    """

    name: str
    rows: Sequence[int | None]
    size: int
    is_untyped = False
    """Whether every column is text, as in a CSV file."""

    @abc.abstractmethod
    def schema(self) -> pyarrow.Schema: ...

    @abc.abstractmethod
    def blocks(self, piece: int, columns: Sequence[str]) -> Iterator[pyarrow.Table]:
        """Some columns of a piece, in blocks that are the same whenever it is read."""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(f"{self.name} can't be read. {self._advice} ({error})") from None
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.name}: {error}") from None

    _advice = "It may be damaged."


class _Parquet(File):
    _advice = (
        "It is damaged, or not Parquet: write it again or leave it out. The name of a CSV file "
        "must end in .csv or .tsv."
    )

    def __init__(self, name: str, open_file: Open, constants: pyarrow.Table | None = None) -> None:
        """`constants` has one row, with the columns that the file's folders are named after."""
        self.name, self._open, self._constants = name, open_file, constants
        with self.named_in_errors(), open_file() as file:
            footer = parquet.read_metadata(file)
            self.rows = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
            self.size = file.size()

    def schema(self) -> pyarrow.Schema:
        with self._open() as file:
            own = parquet.read_schema(file)
        added = () if self._constants is None else self._constants.schema
        return pyarrow.schema([*own, *(x for x in added if x.name not in own.names)])

    def blocks(self, piece: int, columns: Sequence[str]) -> Iterator[pyarrow.Table]:
        with self._open() as file:
            if file.size() != self.size:
                raise ValueError("it has changed since snx.batches was called. Call that again.")
            reader = parquet.ParquetFile(file, page_checksum_verification=True)
            stored = [name for name in columns if name in reader.schema_arrow.names]
            table = reader.read_row_group(piece, stored)
        for name in set(columns) - set(stored):
            assert self._constants is not None
            table = table.append_column(name, pyarrow.repeat(self._constants[name][0], len(table)))
        yield table


class _Csv(File):
    is_untyped = True
    _advice = (
        "Save it as UTF-8, with a header, and as many fields in each row. For another delimiter, "
        "pass a pyarrow.dataset with a CsvFileFormat."
    )

    def __init__(
        self, name: str, open_file: Open, parsing: csv.ParseOptions, reading: csv.ReadOptions
    ) -> None:
        self.name, self._open = name, open_file
        self._parsing, self._reading = copy.copy(parsing), copy.copy(reading)
        self._parsing.newlines_in_values = True
        self._reading.block_size, self._reading.use_threads = _CSV_BLOCK_BYTES, False
        with open_file() as file:
            self.size = file.size()
        self.rows = [None] if self.size else []

    def _reader(self, file: pyarrow.NativeFile, **options: object) -> csv.CSVStreamingReader:
        compression = _COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())
        stream = pyarrow.input_stream(file, compression=compression)
        return csv.open_csv(stream, self._reading, self._parsing, csv.ConvertOptions(**options))

    def schema(self) -> pyarrow.Schema:
        with self._open() as file, self._reader(file) as reader:
            return pyarrow.schema(dict.fromkeys(reader.schema.names, pyarrow.string()).items())

    def blocks(self, piece: int, columns: Sequence[str]) -> Iterator[pyarrow.Table]:
        # Arrow would guess types from the first block, and take an id such as "NA" for a null.
        options = {
            "include_columns": columns,
            "column_types": dict.fromkeys(columns, pyarrow.string()),
            "null_values": [""],
            "strings_can_be_null": True,
        }
        with self._open() as file, self._reader(file, **options) as reader:
            yield from (pyarrow.Table.from_batches([batch]) for batch in reader)


class _Frame(File):
    name = "The frame"

    def __init__(self, table: pyarrow.Table) -> None:
        self._table, self.size = table, len(table)
        self.rows = [min(_FRAME_ROWS, len(table) - i) for i in range(0, len(table), _FRAME_ROWS)]

    def schema(self) -> pyarrow.Schema:
        return self._table.schema

    def blocks(self, piece: int, columns: Sequence[str]) -> Iterator[pyarrow.Table]:
        yield self._table.select(columns).slice(piece * _FRAME_ROWS, _FRAME_ROWS)


class _Scan(File):
    """An Arrow dataset that can only be read from its start, such as a filtered one."""

    name = "The dataset"
    rows = (None,)

    def __init__(self, source: dataset.Dataset) -> None:
        self._source, self.size = source, 0

    def schema(self) -> pyarrow.Schema:
        return self._source.schema

    def blocks(self, piece: int, columns: Sequence[str]) -> Iterator[pyarrow.Table]:
        batches = self._source.to_batches(columns=columns, batch_readahead=1, fragment_readahead=1)
        return (pyarrow.Table.from_batches([batch]) for batch in batches)


def _file(name: str, open_file: Open) -> File:
    stem, suffix = os.path.splitext(name.lower())
    suffix = os.path.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix
    if suffix in _DELIMITERS:
        return _Csv(
            name, open_file, csv.ParseOptions(delimiter=_DELIMITERS[suffix]), csv.ReadOptions()
        )
    return _Parquet(name, open_file)


def _is_hidden(relative_path: str) -> bool:
    """Such as `_SUCCESS`, `.part-0.crc`, and all in `_temporary/`."""
    return any(part.startswith((".", "_")) for part in relative_path.split("/"))


def _objects_at(path: ObjectPath) -> list[File]:
    def open_object(path: ObjectPath) -> pyarrow.NativeFile:
        return pyarrow.PythonFile(path.open(), mode="r")

    below = sorted(x.name for x in path.descendants() if not _is_hidden(x.name))
    # An object that has others below it is a folder's placeholder.
    folders = {name[:i] for name in below for i, letter in enumerate(name) if letter == "/"}
    paths = [path / name for name in below if name not in folders]
    if not (paths or path.exists()):
        raise FileNotFoundError(f"There are no files at {path}. Give a file, or a folder of them.")
    return [_file(str(x), functools.partial(open_object, x)) for x in paths or [path]]


def _files_at(path: str) -> list[File]:
    if is_url(path):
        return _objects_at(ObjectPath.parse(path))
    disk, path = fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    paths = [path]
    if os.path.isdir(path):
        listed = disk.get_file_info(fs.FileSelector(path, recursive=True))
        paths = sorted(
            x.path for x in listed if x.is_file and not _is_hidden(os.path.relpath(x.path, path))
        )
    if not (paths and os.path.exists(path)):
        raise FileNotFoundError(f"There are no files at {path}. Give a file, or a folder of them.")
    return [_file(x, functools.partial(disk.open_input_file, x)) for x in paths]


def _files_of_dataset(source: dataset.Dataset) -> list[File]:
    kind = getattr(source, "format", None)
    try:
        fragments = list(source.get_fragments())
    except ValueError:  # It has a filter, which only a scan applies.
        return [_Scan(source)]
    files: list[File] = []
    for fragment in fragments:
        keys = dataset.get_partition_keys(fragment.partition_expression)
        if isinstance(kind, dataset.CsvFileFormat) and not keys:
            reading = kind.default_fragment_scan_options.read_options
            files.append(_Csv(fragment.path, fragment.open, kind.parse_options, reading))
        elif isinstance(kind, dataset.ParquetFileFormat):
            constants = pyarrow.table({name: [value] for name, value in keys.items()})
            files.append(_Parquet(fragment.path, fragment.open, constants))
        else:
            return [_Scan(source)]
    return files


def _table(frame: Any, columns: Collection[str]) -> pyarrow.Table:
    """A frame as an Arrow table. Of a pandas frame, only the wanted columns are converted."""
    check_collected(frame)
    if type(frame).__module__.startswith("pandas") and set(columns) <= set(frame.columns):
        frame = frame[list(columns)]
    try:
        return pyarrow.table(frame)
    except pyarrow.ArrowException as error:
        raise TypeError(f"Each column of the frame must have one type: {error.args}") from None


def find_files(source: Source, columns: Collection[str]) -> list[File]:
    """The files of a source, in the order given, and by name within a folder."""
    if isinstance(source, str | os.PathLike):
        return _files_at(os.fspath(source))
    if isinstance(source, dataset.Dataset):
        return _files_of_dataset(source)
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("snx.batches got an empty list. Give at least one file.")
        return list(itertools.chain.from_iterable(find_files(x, columns) for x in source))
    if isinstance(source, Iterator | set):  # As from Path.glob, in an order that may change.
        raise TypeError("snx.batches needs its files in a fixed order. Pass sorted(files).")
    return [_Frame(_table(source, columns))]
