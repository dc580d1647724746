"""A data frame becomes a batch of fixed shapes, however it was read."""

import jax
import numpy as np
import pandas
import polars
import pyarrow
import pytest
from pyarrow import parquet

import sparse_nnx as snx
from tests.helpers import assert_close, feature, init, mesh_of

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
PAIRS = pyarrow.array([[(1, 0.5), (2, 4.0)], None, [(3, 2.0)]], pyarrow.map_("int64", "float32"))
STRUCTS = [[{"id": 1, "w": 0.5}, {"id": 2, "w": 4.0}], None, [{"id": 3, "w": 2.0}]]
APART = {"seen": [[1, 2], None, [3]], "w": [[0.5, 4.0], [], [2.0]]}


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
        ({"user": [12, "12", None]}, {}, TypeError, "'user' mixes numbers and text"),
        ({"user": jax.numpy.arange(3)}, {}, TypeError, "32-bit JAX array"),
        ({"seen": [None] * 3}, {"max_ids": 4}, ValueError, "'seen' has only nulls.*dict"),
        ({"seen": pyarrow.array([[[1]]] * 3)}, {}, TypeError, "lists of lists"),
        ({"seen": [[{"n": 2, "id": 1}]] * 3}, {}, TypeError, "the id, and then its weight"),
        ({"seen": PAIRS}, {"weights": {"seen": "unused"}}, ValueError, "its own weights"),
        ({}, {"weights": {"seen": "unused"}}, ValueError, "one weight for each id"),
    ],
)
def test_what_does_not_fit_raises(changes, options, error, message):
    with pytest.raises(error, match=message):
        snx.from_columns(DATA | changes, FEATURES, **options)


@pytest.mark.parametrize("convert", [lambda x: x, pyarrow.Table.to_pandas, polars.from_arrow])
@pytest.mark.parametrize("data", [{"seen": PAIRS}, {"seen": STRUCTS}, APART])
def test_weights(data, convert):
    weights = {"seen": "w"} if "w" in data else None
    frame = convert(pyarrow.table(data))
    seen = snx.from_columns(frame, FEATURES[1:2], max_ids=4, weights=weights)[0]["seen"]
    assert (seen.values.tolist(), seen.offsets.tolist()) == ([1, 2, 3, -1], [0, 2, 2, 3])
    assert seen.weights.tolist() == [0.5, 4, 2, 0]


def test_a_weight_for_a_single_id():
    frame = {"age": [3, 5], "w": [2, None]}
    age = snx.from_columns(frame, FEATURES[:1], batch_size=3, weights={"age": "w"})[0]["age"]
    assert (age.ids.tolist(), age.weights.tolist()) == ([3, 5, -1], [2, 0, 0])


def test_on_a_mesh_each_device_has_its_own_buffer():
    mesh = mesh_of(2)
    inputs, mask = snx.from_columns(DATA, FEATURES, batch_size=4, max_ids=6, mesh=mesh)
    assert mask.tolist() == [True, True, True, False]
    assert inputs["seen"].values.tolist() == [[1, -1, 2], [-1, -1, -1]]
    assert inputs["tags"].offsets.tolist() == [[0, 0, 1], [0, 2, 2]]
    assert all(x.sharding.spec == jax.P("x") for x in jax.tree.leaves((inputs, mask)))
    with pytest.raises(ValueError, match="3 ids for one device.*Raise that to 6"):
        snx.from_columns(DATA, FEATURES, batch_size=4, max_ids=4, mesh=mesh)


@pytest.mark.parametrize("explicit", [False, True])
def test_keyed_bags_in_parts_train_as_one_buffer_does(explicit):
    @jax.jit
    def step(tables, state, inputs):
        tables, state = state.admit(tables, inputs, jax.random.key(0))
        loss = lambda tables: sum((x**2).sum() for x in tables(inputs).values())  # noqa: E731
        tables, _ = state.update(tables, snx.grad(loss)(tables))
        return tables(inputs), tables.top_k("seen", np.ones((4, 4)), 19, exclude=inputs["seen"])[1]

    def run(mesh):
        features = [FEATURES[1], feature("tags", keyed=True, combiner="max")]
        inputs, _ = snx.from_columns(DATA, features, batch_size=4, max_ids=8, mesh=mesh)
        return step(*init(*features, mesh=mesh), inputs)

    assert_close(run(mesh_of(2, explicit=explicit)), run(None))
