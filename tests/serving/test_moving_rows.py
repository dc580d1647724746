"""Rows leave through `iter_rows`, and come in from other libraries' tensors."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import sparse_nnx as snx
from sparse_nnx.ops import parts
from tests.helpers import ADAGRAD, assert_close, feature, holding, init, mesh_of, normal

LEVELS = np.float32(np.arange(11)[:, None] + np.array([0, 15, 3, 4, 9]))  # Exact in every type.


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_PART_VALUES", 20)


def joined(found):
    return [np.concatenate(x) for x in zip(*found, strict=True)]


@pytest.mark.parametrize(
    "dtype, shards", [(np.float32, 3), (jnp.bfloat16, None), (jnp.int4, 2), (jnp.int8, None)]
)
def test_iter_rows(dtype, shards):
    features = [
        holding(x, None, name, dtype=dtype) for name, x in {"a": LEVELS[:2], "t": LEVELS}.items()
    ]
    tables = init(*features, mesh=shards and mesh_of(shards))[0]
    found = list(tables.iter_rows("t"))
    ids, rows = joined(found)
    assert len(found) == 3 and ids.tolist() == list(range(11))
    assert_close(np.float32(rows), LEVELS)
    if jnp.issubdtype(dtype, jnp.integer):
        _, codes, scales, offsets = joined(tables.iter_rows("t", raw=True))
        assert codes.dtype == np.uint8 and offsets.tolist() == list(range(11))
        assert_close(codes * scales[:, None] + offsets[:, None], LEVELS)
    else:
        with pytest.raises(ValueError, match="holds floats"):
            tables.iter_rows("t", raw=True)


def test_a_keyed_table_gives_its_keys_and_no_free_row():
    tables = init(feature("t", 11, 5, keyed=True))[0].set_table("t", LEVELS)
    keys, rows = joined(tables.assign("t", [9, 1], [2**40, 7]).iter_rows("t"))
    assert keys.tolist() == [7, 2**40] and rows.tolist() == LEVELS[[1, 9]].tolist()


def test_safetensors_slices(tmp_path):
    weights, squares = normal(11, 5), normal(11, 5, seed=1) ** 2
    save_file({"weights": weights, "squares": squares}, tmp_path / "model")
    tables, state = init(feature("t", 11, 5, ADAGRAD, track_changes=True), mesh=mesh_of(2))
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        embed = snx.Embed.from_weights(file.get_slice("weights"), optimizer=None)
        tables = tables.set_table("t", file.get_slice("weights"))
        state = state.set_slots("t", {"accumulator": file.get_slice("squares")})
    found = embed.get_table(), tables.get_table("t"), state.get_slots("t")["accumulator"]
    assert_close(found, (weights, weights, squares), 0)
