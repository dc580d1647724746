"""A JAX initializer that is drawn row by row gives what it gives for the whole table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import random
from jax.nn import initializers

import sparse_nnx as snx
from sparse_nnx.specs import elementwise, threefry
from sparse_nnx.specs.initializers import name_words, table_key
from tests.helpers import feature, init, mesh_of

BY_ROW = {
    "normal": initializers.normal(0.02),
    "truncated": initializers.truncated_normal(0.1),
    "fan_based": initializers.xavier_uniform(),
    "constant": initializers.constant(0.5),
    "own": lambda key, shape: 3 * jax.random.uniform(key, shape, minval=-1) + 1,
}
WHOLE = {
    "transposed": lambda key, shape: jax.random.normal(key, shape[::-1]).T,
    "normalized": lambda key, shape: (x := jax.random.uniform(key, shape)) / x.max(),
    "folded": lambda key, shape: jax.random.uniform(jax.random.fold_in(key, 1), shape),
    "one_for_all": lambda key, shape: jnp.full(shape, jax.random.uniform(key)),
    "one_row": lambda key, shape: jnp.broadcast_to(jax.random.uniform(key, shape[1:]), shape),
}


@pytest.mark.parametrize("name", [*BY_ROW, *WHOLE])
def test_tables_hold_the_bits_of_the_whole_draw(name):
    initializer, sizes = (BY_ROW | WHOLE)[name], {"a": 5, "b": 1003}
    features = [feature(k, rows, 5, initializer=initializer) for k, rows in sizes.items()]
    tables, _ = init(*features, mesh=mesh_of(4) if name == "normal" else None)
    for table, rows in sizes.items():
        whole = jax.jit(lambda key, rows=rows: initializer(key, (rows, 5)))
        key = table_key(jax.random.key(0), name_words(table))
        np.testing.assert_array_equal(tables.get_table(table), whole(key))
        is_by_row = elementwise.by_row(jax.make_jaxpr(whole)(key), key) is not None
        assert is_by_row == (name in BY_ROW)


def test_an_initializer_with_state_is_called_once():
    rng = np.random.default_rng(0)
    tables, _ = init(feature(initializer=lambda key, shape: rng.random(shape, np.float32)))
    expected = np.random.default_rng(0).random((20, 4), np.float32)
    np.testing.assert_array_equal(tables.get_table("t"), expected)


@pytest.mark.parametrize("row, width", [(2**31 - 2, 130), (33_038_209, 130), (2**31 - 2, 2**15)])
def test_positions_beyond_32_bits(row, width):
    key, positions = jax.random.key(7), row * width + np.arange(width, dtype=np.int64)
    words = np.concatenate([positions >> 32, positions]).astype(np.uint32)
    high, low = random.threefry_2x32(jax.random.key_data(key), words).reshape(2, -1)
    np.testing.assert_array_equal(threefry.bits_of_row(key, jnp.int32(row), width), high ^ low)


def test_new_rows_keep_the_scale_of_each_table():
    fields = {"keyed": True, "initializer": initializers.lecun_normal()}
    sizes = {"a": 400, "b": 6400}
    tables, state = init(*(feature(k, rows, 16, **fields) for k, rows in sizes.items()))
    keys = dict.fromkeys(sizes, snx.as_keys(np.arange(200)))
    tables, _ = state.admit(tables, keys, jax.random.key(0))
    found = {name: float(x.std()) for name, x in tables(keys).items()}
    assert found == pytest.approx({"a": 1 / 20, "b": 1 / 80}, rel=0.05)


@pytest.mark.parametrize("kind", ["by_row", "whole", "constrained"])
def test_initializers_under_an_explicit_mesh(kind):
    plain = WHOLE["normalized"] if kind == "whole" else BY_ROW["normal"]

    def initializer(key, shape):
        x = plain(key, shape)
        return jax.lax.with_sharding_constraint(x, jax.P("x")) if kind == "constrained" else x

    mesh = mesh_of(2, explicit=True)
    with jax.set_mesh(mesh):
        tables, _ = init(feature(initializer=initializer), mesh=mesh)
    key = table_key(jax.random.key(0), name_words("t"))
    np.testing.assert_array_equal(
        tables.get_table("t"), jax.jit(plain, static_argnums=1)(key, (20, 4))
    )
