"""Raw ids, in the containers that people have them in."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparse_nnx as snx

WIDE = 2**62 + 1  # A float would lose its last bit.
ABC = 0x44BC2CF5AD770999  # XXH64 of "abc", from the algorithm's own tests.


@pytest.mark.parametrize(
    "raw",
    [
        [WIDE, None, 0],
        np.array([WIDE, -1, 0]),
        np.ma.array(np.uint64([WIDE, 5, 0]), mask=[0, 1, 0]),
        pd.Series([WIDE, None, 0], dtype="Int64"),
        pd.Series([WIDE, None, 0], dtype="UInt64"),
        pd.Series([WIDE, None, 0], dtype="int64[pyarrow]"),
        pd.Series([WIDE, None, 0], dtype="Int64").astype("category"),
        pa.array([9, WIDE, None, 0])[1:],
        pa.chunked_array([[WIDE], [None, 0]]),
        pa.array([WIDE, None, 0]).dictionary_encode(),
    ],
)
def test_integers_keep_every_bit_through_jit(raw):
    assert np.asarray(jax.jit(lambda x: x)(snx.as_keys(raw))).tolist() == [WIDE, -1, 0]


@pytest.mark.parametrize("box", [list, pd.Series, pd.Categorical, pa.array, np.array])
@pytest.mark.parametrize("text", ["abc", b"abc"])
def test_texts(box, text):
    assert np.asarray(snx.as_keys(box([text, None]))).tolist() == [ABC, -1]


def test_shapes_and_mixtures():
    keys = snx.as_keys([["abc", 2**64 - 2], [float("nan"), -5]])
    assert keys.shape == (2, 2) and np.asarray(keys[:, 1]).tolist() == [-2, -5]
    frame = pd.DataFrame({"a": ["abc", None], "b": [2**63, 7]})
    assert np.asarray(snx.as_keys(frame)).tolist() == [[ABC, -(2**63)], [-1, 7]]
    assert np.asarray(snx.as_keys(2**64 - 2)) == -2


@pytest.mark.parametrize(
    "use, error, message",
    [
        (lambda: snx.as_keys(pd.Series([1, None])), TypeError, "'Int64'"),
        (lambda: snx.as_keys([1.5]), TypeError, "'Int64'"),
        (lambda: snx.as_keys([True]), TypeError, "Convert it"),
        (lambda: snx.as_keys([2**64]), ValueError, "as a string"),
        (lambda: snx.as_keys([[1], [2, 3]]), ValueError, "from_arrow"),
        (lambda: jax.jit(snx.Vocabulary.init(9).find)(np.arange(3)), TypeError, "on the host"),
        (
            lambda: snx.Embed.from_weights(np.eye(2), optimizer=None)(snx.as_keys([1])),
            TypeError,
            "KeyedEmbed",
        ),
        (lambda: snx.RaggedBags.from_arrow(pa.array([[1, 2]]), 1), ValueError, "Raise the size"),
        (lambda: snx.RaggedBags.from_arrow(pa.array([1]), 1), TypeError, "column of lists"),
        (lambda: snx.RaggedBags.from_arrow(pa.array([[1.0]]), 1), TypeError, "floats"),
    ],
)
def test_errors(use, error, message):
    with pytest.raises(error, match=message):
        use()


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
def test_a_sliced_and_chunked_list_column(kind):
    column = pa.array([[9], [WIDE, None], None, [], [3]], kind(pa.int64()))
    bags = snx.RaggedBags.from_arrow(pa.chunked_array([column[1:3], column[3:]]), 4)
    assert bags.values.tolist() == [WIDE, -1, 3, -1] and bags.offsets.tolist() == [0, 2, 2, 2, 3]


def test_a_null_list_hides_what_lies_under_it():
    column = pa.ListArray.from_arrays([0, 1, 2], ["x", "abc"], mask=pa.array([True, False]))
    bags = snx.RaggedBags.from_arrow(column, 2)
    assert np.asarray(bags.values).tolist() == [ABC, -1] and bags.offsets.tolist() == [0, 0, 1]


def test_truncated_bags():
    bags = snx.Bags.from_lists([[1, 2, 3], [4]], [[5, 6, 7], [8]], width=2, truncate=True)
    assert bags.ids.tolist() == [[1, 2], [4, -1]] and bags.weights.tolist() == [[5, 6], [8, 0]]
    bags = snx.Bags.from_lists([snx.as_keys(["abc", WIDE, 3]), None], width=2, truncate=True)
    assert np.asarray(bags.ids).tolist() == [[ABC, WIDE], [-1, -1]]
