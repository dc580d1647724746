"""Every container, type, chunking and pattern of nulls reads as the plain list does."""

import hypothesis
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash
from flax import nnx
from hypothesis import strategies
from pyarrow import compute

import sparse_nnx as snx
from sparse_nnx.inputs import arrow


def chunked(make):
    return lambda x, kind: pa.chunked_array([make(x[:2], kind), make(x[2:], kind)])


def encoded(nulls):
    return lambda x, kind: pa.array(x, kind).dictionary_encode(null_encoding=nulls)


def masked(x, kind):
    present = next((y for y in x if y is not None), 0)
    return np.ma.array([present if y is None else y for y in x], mask=[y is None for y in x])


def nullable(x, kind):
    return pd.Series(x, dtype={pa.string(): "string", pa.float64(): "Float64"}.get(kind, "Int64"))


def viewed(x, kind):
    return pa.array(x, pa.string_view() if kind == pa.string() else kind)


CONTAINERS = {
    "list": lambda x, _: x,
    "objects": lambda x, _: np.array(x, object),
    "masked": masked,
    "arrow": pa.array,
    "scalars": lambda x, kind: list(pa.array(x, kind)),
    "sliced": lambda x, kind: pa.array([None, *x], kind)[1:],
    "chunks": chunked(pa.array),
    "views": chunked(viewed),
    "dictionary": chunked(encoded("mask")),
    "dictionary with a null": chunked(encoded("encode")),
    "runs": chunked(lambda x, kind: compute.run_end_encode(pa.array(x, kind))),
    "pandas": nullable,
    "pandas objects": lambda x, _: pd.Series(x, dtype=object),
    "categorical": lambda *x: nullable(*x).astype("category"),
    "pandas on arrow": lambda *x: pd.Series(pd.arrays.ArrowExtensionArray(encoded("encode")(*x))),
    "polars": lambda x, kind: pl.from_arrow(pa.array(x, kind)),
    "polars dictionary": lambda x, kind: pl.from_arrow(encoded("mask")(x, kind)),
}
every_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
TABLE = np.arange(1.0, 11.0)[:, None]


def with_nulls(values):
    return strategies.lists(strategies.none() | values, min_size=5, max_size=5)


def hashed(x):
    return xxhash.xxh64_intdigest(x.encode() if isinstance(x, str) else x.to_bytes(8, "little"))


@every_container
def test_raw_ids(make):
    texts = strategies.tuples(with_nulls(strategies.text("abé1-")), strategies.just(pa.string()))
    wide = strategies.tuples(
        with_nulls(strategies.integers(0, 2**63 - 1)), strategies.just(pa.int64())
    )

    @hypothesis.given(texts | wide)
    def check(case):
        column, values = make(*case), case[0]
        keys = [2**64 - 1 if x is None else hashed(x) if isinstance(x, str) else x for x in values]
        assert np.asarray(snx.as_keys(column)).view(np.uint64).tolist() == keys
        assert snx.hash_ids(column, 997).tolist() == [
            -1 if x is None else hashed(x) % 997 for x in values
        ]

    check()


@every_container
def test_ids_weights_and_exclusions(make):
    embed = snx.Embed.from_weights(TABLE, optimizer=None)
    kinds = strategies.sampled_from([pa.int8(), pa.uint32(), pa.int64(), pa.uint64()])

    @hypothesis.settings(max_examples=8)
    @hypothesis.given(
        with_nulls(strategies.integers(0, 9)), kinds, with_nulls(strategies.just(0.5))
    )
    def check(ids, kind, weights):
        rows = [0 if x is None else x + 1 for x in ids]
        assert embed(make(ids, kind))[:, 0].tolist() == rows
        bags = snx.RaggedBags(make(ids, kind), make([0, 5], kind), make(weights, pa.float64()))
        assert embed(bags, combiner="sum").item() == np.dot(rows, [x or 0 for x in weights])
        best = embed.top_k(np.ones(1), 5, exclude=make(ids, kind))[1]
        assert best.tolist() == [x for x in range(9, -1, -1) if x not in ids][:5]

    check()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: pa.array(x, pa.list_(pa.int64(), 2)),
        lambda x: pa.table(dict(zip("ab", zip(*x, strict=True), strict=True))),
        lambda x: pl.DataFrame(x, orient="row"),
        lambda x: pd.DataFrame(x, dtype="Int64"),
        lambda x: [pa.array(row) for row in x],
        pl.Series,
    ],
)
def test_two_axes(make):
    embed, bags = snx.Embed.from_weights(TABLE, optimizer=None, combiner="sum"), [[1, None], [2, 3]]
    assert embed(make(bags)).tolist() == [[2], [7]]
    assert np.asarray(snx.as_keys(make(bags))).tolist() == [[1, -1], [2, 3]]


LISTS = [[4, None], None, [7]]


@pytest.mark.parametrize("column", [LISTS, pa.array(LISTS), pl.Series(LISTS), pd.Series(LISTS)])
def test_null_bags(column):
    assert snx.Bags.from_lists(column).ids.tolist() == [[4, -1], [-1, -1], [7, -1]]
    if not isinstance(column, list):
        assert snx.RaggedBags.from_arrow(column, 3).values.tolist() == [4, -1, 7]


def test_null_bags_of_keys_and_of_hashes():
    embed = snx.KeyedEmbed(10, 2, optimizer=None, combiner="mean", rngs=nnx.Rngs(0))
    for bags in (
        snx.Bags.from_lists([snx.as_keys(None)] * 2, width=4),
        snx.as_keys(snx.Bags.from_lists([None, None], width=4)),
    ):
        assert nnx.jit(lambda m, x: m(x))(embed, bags).tolist() == [[0, 0], [0, 0]]
    hashes = [snx.hash_ids(bag, 1000) for bag in (["tea"], None)]
    assert snx.Bags.from_lists(hashes).ids.tolist() == [[641], [-1]]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("form", [snx.Bags, lambda x: snx.RaggedBags(x, np.arange(4))])
def test_wide_ids_keep_their_bits_in_bags(form, dtype):
    ids = np.array([2**40 + 1, 2**32 - 1, 3], dtype)
    bags = form(ids)

    def keys(bags):
        found = snx.as_keys(bags)
        return np.asarray(found.ids if isinstance(found, snx.Bags) else found.values).tolist()

    assert jax.tree.leaves(bags)[0] is ids
    assert keys(jax.tree.map(lambda x: x + 1, bags)) == (ids + 1).tolist()
    for moved in (
        jax.device_put(bags),
        jax.jit(lambda x: x)(bags),
        jax.device_get(jax.device_put(bags)),
    ):
        assert keys(moved) == ids.tolist()
    assert keys(jax.tree.map(lambda x: x[:2], jax.device_put(bags))) == ids[:2].tolist()
    tables = snx.Embed.from_weights(TABLE, optimizer=None).embedding.get_value()
    assert jax.jit(lambda x: tables.count_invalid({"embedding": x}))(bags) == 2


def test_keys_compare_element_by_element():
    keys = snx.as_keys([[7, 2**32 + 7, -1, "tea"]])
    assert jax.jit(lambda x: x != -1)(keys).tolist() == [[True, True, False, True]]
    assert jax.jit(lambda x, y: y == x)(keys, 7).tolist() == [[True, False, False, False]]
    assert (np.array([7, 7, -1, 0]) == keys).tolist() == [[True, False, True, False]]
    assert (keys == "tea").tolist() == (keys == keys[0, 3]).tolist() == [[False] * 3 + [True]]
    assert np.asarray(snx.Keys.concatenate([keys[0, :1], keys[0, 1:3]])).tolist() == [
        7,
        2**32 + 7,
        -1,
    ]
    with pytest.raises(TypeError, match="bags.ids != -1"):
        assert snx.Bags(keys) != -1


def test_wide_ids_in_bags_give_a_mask_and_keys_are_never_cut():
    bags = snx.Bags(np.array([[2**40, 2**32 - 1, -1]]))
    assert jax.jit(lambda x: x.ids != -1)(bags).tolist() == [[True, True, False]]
    with pytest.raises(TypeError, match="would cut to 32"):
        jax.numpy.asarray(snx.as_keys([2**40 + 1]))


@pytest.mark.parametrize("dtype", [pl.Object, pl.Int128])
def test_polars_types_that_arrow_lacks(dtype):
    column = pl.Series([3, None, 5], dtype=dtype)
    assert np.asarray(snx.as_keys(column)).tolist() == [3, -1, 5]
    assert np.asarray(snx.as_keys(column.to_frame())).tolist() == [[3], [-1], [5]]


def test_a_null_in_a_mask_allows_nothing():
    embed = snx.Embed.from_weights(np.arange(3.0)[:, None], optimizer=None)
    assert embed.top_k([1.0], 2, allowed=pl.Series([True, False, None]))[1].tolist() == [0, -1]


TEXTS = [None, *("é" * (n // 7) + "abcdefghij"[: n % 7] * (n // 9 + 1) for n in range(100)), None]


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary", "binary_view"])
def test_arrow_text_has_the_keys_of_xxhash(kind, has_compiler, monkeypatch):
    assert arrow._native_hash() is not None
    if not has_compiler:
        monkeypatch.setattr(arrow, "_native_hash", lambda: None)
    texts = [*TEXTS, *("x" * n for n in range(70))]
    bits = [2**64 - 1 if x is None else xxhash.xxh64_intdigest(x.encode()) for x in texts]
    plain, order = pa.array(texts, kind), np.arange(len(texts))
    coded = pa.DictionaryArray.from_arrays(
        pa.array(order[::-1], mask=order == 70), pa.array(texts[::-1], kind)
    )
    for column in plain, coded, pa.RunEndEncodedArray.from_arrays(order + 1, plain):
        expected = np.array(bits, np.uint64)
        expected[70] = 2**64 - 1 if column is coded else expected[70]
        for rows in slice(None), slice(3, 99):
            assert (np.asarray(snx.as_keys(column[rows])).view(np.uint64) == expected[rows]).all()


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([5, None, 7], dtype=pl.UInt128),
        pl.Series([[5, None, 7]], dtype=pl.Array(pl.Int128, 3)),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[5, -1, 7]])),
        pa.RunEndEncodedArray.from_arrays([1, 2, 3], pa.array([5, None, 7]).dictionary_encode()),
    ],
    ids=["UInt128", "Array", "tensor", "runs"],
)
def test_rare_types_of_integers(column):
    assert np.asarray(snx.as_keys(column)).ravel().tolist() == [5, -1, 7]
    assert (snx.hash_ids(column, 99).ravel() == snx.hash_ids([5, -1, 7], 99)).all()


@pytest.mark.parametrize("convert", [snx.as_keys, lambda x: snx.hash_ids(x, 9)])
def test_what_may_have_lost_bits_or_has_no_values_is_refused(convert):
    with pytest.raises(TypeError, match="32-bit JAX array"):
        convert(jax.device_put(np.array([7, 2**32 + 7])))
    with pytest.raises(TypeError, match="collect"):
        convert(pl.LazyFrame({"a": [1]}))
