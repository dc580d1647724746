"""Files become batches of one shape, with every row exactly once."""

import gzip
import itertools
import json
import re
import threading

import jax
import numpy as np
import pandas
import polars
import pyarrow
import pytest
import xxhash
from pyarrow import csv, dataset, parquet

import sparse_nnx as snx
from sparse_nnx.data import sources
from tests.helpers import feature

FEATURES = [feature("user", keyed=True), feature("seen", 1000)]
OPTIONS = {"batch_size": 8, "max_ids": 24, "columns": ["row"]}
ROWS = 100


def seen(row):
    return [row + i for i in range(row * 7 % 6)]


def key(text):
    return int(np.uint64(xxhash.xxh64_intdigest(text.encode())).astype(np.int64))


def table(rows):
    users, lists = [f"u{i}" for i in rows], [seen(i) for i in rows]
    return pyarrow.table({"user": users, "seen": lists, "row": list(rows)})


def write_files(folder):
    for i, (start, stop) in enumerate(itertools.pairwise([0, 37, 40, ROWS])):
        parquet.write_table(table(range(start, stop)), folder / f"{i}.parquet", row_group_size=13)
    (folder / "_SUCCESS").touch()
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("days"))


def own(x):
    """This host's part of an array."""
    shards = sorted(x.addressable_shards, key=lambda x: x.index) if isinstance(x, jax.Array) else ()
    return np.concatenate([shard.data for shard in shards]) if shards else x


def rows_of(batch):
    """The rows in a batch, once their ids are checked."""
    inputs, columns, mask = jax.tree.map(own, batch)
    values, offsets = np.atleast_2d(inputs["seen"].values), np.atleast_2d(inputs["seen"].offsets)
    bags = [
        ids[start:stop].tolist()
        for ids, bounds in zip(values, offsets, strict=True)
        for start, stop in itertools.pairwise(bounds)
    ]
    rows = [row if is_real else None for row, is_real in zip(columns["row"], mask, strict=True)]
    assert bags == [[] if row is None else seen(row) for row in rows]
    assert np.asarray(inputs["user"]).tolist() == [-1 if i is None else key(f"u{i}") for i in rows]
    return [int(row) for row in rows if row is not None]


def all_rows(batches):
    return [row for batch in batches for row in rows_of(batch)]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("devices, max_ids", [(None, 40), (None, 9), (2, 12)])
def test_every_row_comes_once_and_a_resume_is_exact(folder, seed, devices, max_ids):
    mesh = devices and jax.make_mesh((devices,), ("x",), devices=jax.devices()[:devices])
    data = snx.batches(folder, FEATURES, **OPTIONS | {"max_ids": max_ids}, seed=seed, mesh=mesh)
    iterator, batches, states = iter(data), [], []
    for batch in iterator:
        batches.append(batch)
        states.append(json.dumps(iterator.get_state()))
    rows = all_rows(batches)
    assert sorted(rows) == list(range(ROWS)) and (rows == sorted(rows)) == (seed is None)
    assert (len(batches) == 13) == (max_ids == 40) and max(map(len, states)) < 80
    assert len({str(jax.tree.map(jax.typeof, batch)) for batch in batches}) == 1
    for done in (1, 2, 5, len(batches) - 1, len(batches)):
        resumed = iter(data)
        resumed.set_state(json.loads(states[done - 1]))
        assert [*map(rows_of, resumed)] == [*map(rows_of, batches[done:])]


def test_a_resume_reads_nothing_before_its_position(tmp_path):
    data = snx.batches(write_files(tmp_path), FEATURES, **OPTIONS)
    iterator = iter(data)
    first = all_rows(itertools.islice(iterator, 7))
    snx.save(tmp_path / "_checkpoint", {"position": iterator.get_state()})
    (tmp_path / "0.parquet").unlink()
    resumed = iter(data)
    like = {"position": resumed.get_state()}
    resumed.set_state(snx.restore(tmp_path / "_checkpoint", like)["position"])
    assert first + all_rows(resumed) == list(range(ROWS))
    with pytest.raises(ValueError, match="other files, another seed"):
        iter(snx.batches(tmp_path, FEATURES, **OPTIONS)).set_state(iterator.get_state())


@pytest.mark.parametrize(
    "source",
    [
        lambda folder: sorted(folder.glob("*.parquet")),
        dataset.dataset,
        lambda folder: dataset.dataset(folder).filter(dataset.field("row") >= 0),
        lambda folder: dataset.dataset(parquet.read_table(folder)),
        parquet.read_table,
        pandas.read_parquet,
        lambda folder: polars.from_arrow(parquet.read_table(folder)),
    ],
)
def test_sources(folder, source, monkeypatch):
    monkeypatch.setattr(sources, "_FRAME_ROWS", 30)
    assert all_rows(snx.batches(source(folder), FEATURES, **OPTIONS)) == list(range(ROWS))


def test_a_partition_is_a_column(tmp_path):
    parquet.write_to_dataset(table(range(3)), tmp_path, partition_cols=["user"])
    source = dataset.dataset(tmp_path, partitioning="hive")
    assert all_rows(snx.batches(source, FEATURES, **OPTIONS)) == [0, 1, 2]


def test_schemas_that_differ_harmlessly(tmp_path):
    narrow = {"user": pyarrow.dictionary(pyarrow.int8(), pyarrow.string())}
    narrow |= {"seen": pyarrow.large_list(pyarrow.int16()), "row": pyarrow.int32()}
    tables = [
        table([0, 6]),  # Its lists are all empty, so they have no type.
        table([1, 2]).cast(pyarrow.schema(narrow)),
        table([3, 4]).select(["row", "seen", "user"]),
        table([12]).set_column(1, "seen", pyarrow.nulls(1)),
        pyarrow.table({"other": []}),
    ]
    for i, own_table in enumerate(tables):
        parquet.write_table(own_table, tmp_path / f"{i}.parquet")
    batches = list(snx.batches(tmp_path, FEATURES, **OPTIONS | {"batch_size": 1}))
    assert all_rows(batches) == [0, 6, 1, 2, 3, 4, 12]
    assert {batch[1]["row"].dtype for batch in batches} == {np.dtype(np.int64)}


def test_weights_and_vectors_are_shuffled_with_their_rows():
    frame = {
        "seen": [[i] * (i % 3) for i in range(9)],
        "counts": [[i + 0.5] * (i % 3) for i in range(9)],
        "vector": [[i, -i] for i in range(9)],
    }
    options = {"columns": ["vector"], "weights": {"seen": "counts"}, "seed": 0}
    [(inputs, columns, _)] = snx.batches(frame, FEATURES[1:], batch_size=9, max_ids=9, **options)
    order = columns["vector"][:, 0].tolist()
    assert order != sorted(order) and columns["vector"].tolist() == [[i, -i] for i in order]
    assert inputs["seen"].values.tolist() == [i for i in order for _ in range(i % 3)]
    assert (inputs["seen"].weights == inputs["seen"].values + 0.5).all()


CSV = 'user,age,click\n007,3,1\nNA,,true\n"a,\nb", 5.0,0.5\n,7,FALSE\n'
CSV_FEATURES = [feature("user", keyed=True), feature("age")]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", CSV.encode()),
        ("A.CSV", CSV.encode("utf-8-sig").rstrip()),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.tsv", re.sub(r'(?<!"a),', "\t", CSV).encode()),
    ],
    ids=["plain", "with a BOM", "gzip", "tabs"],
)
def test_csv(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "header.csv").write_text("user,age,click\n")
    [(inputs, columns, _)] = snx.batches(tmp_path, CSV_FEATURES, batch_size=4, columns=["click"])
    assert np.asarray(inputs["user"]).tolist() == [key("007"), key("NA"), key("a,\nb"), -1]
    assert inputs["age"].tolist() == [3, -1, 5, 7] and columns["click"].tolist() == [1, 1, 0.5, 0]


def test_a_long_csv_has_one_type_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_CSV_BLOCK_BYTES", 64)
    users = [*map(str, range(99)), "guest"]
    (tmp_path / "a.csv").write_text("\n".join(["user", *users]))
    data = snx.batches(tmp_path, FEATURES[:1], batch_size=50)
    first, second = iter(data), iter(data)
    batches = [next(first)]
    second.set_state(first.get_state())
    keys = np.concatenate([inputs["user"] for inputs, _, _ in [*batches, *second]])
    assert keys.tolist() == [*map(key, users)]


def test_the_advice_for_another_delimiter_works(tmp_path):
    (tmp_path / "a.csv").write_text("user;age\nZoë;1\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"a\.csv.*CsvFileFormat"):
        list(snx.batches(tmp_path, CSV_FEATURES, batch_size=1))
    dialect = dataset.CsvFileFormat(csv.ParseOptions(delimiter=";"))
    source = dataset.dataset(tmp_path, format=dialect)
    [(inputs, _, _)] = snx.batches(source, CSV_FEATURES, batch_size=1)
    assert np.asarray(inputs["user"]).tolist() == [key("Zoë")]


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"user": None}, ValueError, "no column is named 'user'"),
        ({"row": [None]}, ValueError, "'row' has a null"),
        ({"row": ["x"]}, TypeError, "'row' has the type string"),
        ({"user": [12]}, TypeError, r"'user' holds integers, but in .*0\.parquet it holds text"),
        ({"seen": [3]}, TypeError, "'seen' holds integers, but .* lists of integers"),
        ({"seen": [[1000]]}, ValueError, "'seen': id 1000 is outside"),
        ({"seen": [[1] * 25]}, ValueError, "25 ids in column 'seen', more than max_ids=24"),
        (b"PAR1 cut short", ValueError, "damaged, or not Parquet"),
    ],
)
def test_an_error_names_the_file_and_the_column(tmp_path, changes, error, message):
    parquet.write_table(table([1]), tmp_path / "0.parquet")
    if isinstance(changes, bytes):
        (tmp_path / "bad.parquet").write_bytes(changes)
    else:
        columns = {k: x for k, x in (table([2]).to_pydict() | changes).items() if x is not None}
        parquet.write_table(pyarrow.table(columns), tmp_path / "bad.parquet")
    with pytest.raises(error, match=rf"bad\.parquet.*{message}"):
        list(snx.batches(tmp_path, FEATURES, **OPTIONS))


def test_going_on_after_an_error_loses_no_row(tmp_path):
    iterator = iter(snx.batches(write_files(tmp_path), FEATURES, **OPTIONS))
    (tmp_path / "1.parquet").rename(tmp_path / "away")
    rows = []
    with pytest.raises(FileNotFoundError, match="1.parquet"):
        for batch in iterator:
            rows += rows_of(batch)
    (tmp_path / "away").rename(tmp_path / "1.parquet")
    assert rows + all_rows(iterator) == list(range(ROWS))


def test_a_device_is_not_given_cut_integers():
    mesh = jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])
    frame = table([1]).set_column(2, "row", [[2**32]])
    with pytest.raises(ValueError, match="'row' has integers that JAX would cut"):
        list(snx.batches(frame, FEATURES, **OPTIONS, mesh=mesh))


def test_an_abandoned_iterator_stops_its_threads(folder):
    before = set(threading.enumerate())
    next(iter(snx.batches(folder, FEATURES, **OPTIONS)))
    assert not [x for x in set(threading.enumerate()) - before if x.name.startswith("grain")]


@pytest.mark.parametrize("label", ["", "NaN"])
def test_a_missing_label_in_a_csv(tmp_path, label):
    (tmp_path / "a.csv").write_text(f"user,age,click\nann,3,{label}\n")
    with pytest.raises(ValueError, match=r"a\.csv.*'click' has a null"):
        list(snx.batches(tmp_path, CSV_FEATURES, batch_size=4, columns=["click"]))
