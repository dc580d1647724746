"""A data frame becomes a batch of fixed shapes, however it was read."""

import numpy as np
import pandas
import polars
import pyarrow
import pytest
from pyarrow import parquet

import sparse_nnx as snx
from tests.helpers import feature

FEATURES = [
    feature("age"),
    feature("seen"),
    feature("user", keyed=True),
    feature("tags", keyed=True),
]
DATA = {
    "age": [3, None, 5],
    "seen": [[1, None, 2], None, []],
    "user": ["ann", None, "bo"],
    "tags": [None, [2**40], [7, 8]],
    "unused": [0.5, 1.5, 2.5],
}


@pytest.mark.parametrize(
    "read",
    [
        parquet.read_table,
        pandas.read_parquet,
        lambda path: pandas.read_parquet(path, dtype_backend="pyarrow"),
        polars.read_parquet,
        lambda _: DATA,
    ],
)
def test_a_parquet_file(read, tmp_path):
    parquet.write_table(pyarrow.table(DATA), path := tmp_path / "day.parquet", row_group_size=2)
    inputs, mask = snx.from_columns(
        read(path), FEATURES, batch_size=4, max_ids={"seen": 4, "tags": 5}
    )
    assert mask.tolist() == [True, True, True, False] and inputs["age"].tolist() == [3, -1, 5, -1]
    assert (inputs["user"] == snx.as_keys(["ann", None, "bo", None])).all()
    seen, tags = inputs["seen"], inputs["tags"]
    assert (seen.values.tolist(), seen.offsets.tolist()) == ([1, -1, 2, -1], [0, 3, 3, 3, 3])
    assert np.asarray(tags.values).tolist() == [2**40, 7, 8, -1, -1]
    assert isinstance(tags.values, snx.Keys) and tags.offsets.tolist() == [0, 0, 1, 3, 3]


@pytest.mark.parametrize("count", [0, 1])
def test_shapes_do_not_depend_on_the_data(count):
    frame = pandas.DataFrame({name: [None] * count for name in DATA}, dtype=object)
    inputs, _ = snx.from_columns(frame, FEATURES, batch_size=2, max_ids={"seen": 4, "tags": 5})
    assert (inputs["user"].shape, inputs["seen"].values.shape, inputs["tags"].values.shape) == (
        (2,),
        (4,),
        (5,),
    )


@pytest.mark.parametrize(
    "changes, options, error, message",
    [
        ({}, {"batch_size": 2}, ValueError, "more than batch_size=2"),
        ({}, {"batch_size": 3}, ValueError, "needs max_ids"),
        ({}, {"max_ids": 2}, ValueError, "'seen' has 3 ids, more than max_ids=2"),
        ({}, {"max_ids": {"sen": 2}}, ValueError, "unknown feature 'sen'"),
        ({"age": [1]}, {}, ValueError, "differ in length"),
        ({"age": [1, 2, 2**32]}, {}, ValueError, "outside table 'age'"),
        ({"age": ["a", "b", "c"]}, {}, TypeError, "hash_ids"),
        ({"user": np.array([2.0**60, 1, np.nan])}, {}, TypeError, "lost digits"),
    ],
)
def test_what_does_not_fit_raises(changes, options, error, message):
    with pytest.raises(error, match=message):
        snx.from_columns(DATA | changes, FEATURES, **options)
