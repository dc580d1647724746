"""Jagged lookups, outputs in bfloat16, and `attend` for a few candidates, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import assert_close, holding, init, mesh_of, normal, random_ids, train

SGD = snx.SGDOptimizerSpec(1.0)
SETUPS = [
    ("cpu", None),
    ("xla", None),
    pytest.param("cuda", None, marks=pytest.mark.card),
    ("cpu", 2),
]
setups = pytest.mark.parametrize("backend, shards", SETUPS)
CUDA = pytest.param("cuda", marks=pytest.mark.card)


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)


def rows_of(table, ids):
    return np.where(ids[..., None] >= 0, table[ids], 0)


def scattered(table, ids, values):
    total = np.zeros(table.shape)
    np.add.at(total, ids[ids >= 0], values[ids >= 0])
    return total


@setups
def test_a_jagged_lookup_gives_a_row_for_each_value(backend, shards):
    table, d_out, weights = normal(9, 5), normal(8, 5, seed=1), normal(8, seed=2)
    bags = snx.RaggedBags(np.array([99, 3, 3, -1, 8, 0, 99, 4]), np.array([1, 3, 3, 6]), weights)
    both = init(
        holding(table, SGD, combiner="none"), backend=backend, mesh=shards and mesh_of(shards)
    )
    tables, state, out = train(*both, {"t": bags}, {"t": d_out})
    ids = np.array([-1, 3, 3, -1, 8, 0, -1, -1])
    assert_close(out["t"], rows_of(table, ids) * weights[:, None])
    assert_close(tables.get_table("t"), table - scattered(table, ids, d_out * weights[:, None]))
    assert state.invalid_ids == 0


def test_bad_offsets_make_a_jagged_lookup_nan():
    embed = snx.Embed.from_weights(normal(9, 2), optimizer=None)
    assert np.isnan(
        jax.jit(lambda x: embed(x))(snx.RaggedBags(np.arange(4), np.array([3, 1])))
    ).all()


@setups
@pytest.mark.parametrize("width", [5, 32])
def test_bfloat16_outputs_are_sums_rounded_once(backend, shards, width):
    """Eighths add up exactly, in any order."""
    table, ids = np.round(normal(40, width) * 512) / 8, random_ids(40, 6, 20)
    pooled = dataclasses.replace(holding(table, SGD), dtype=jnp.bfloat16)
    each = dataclasses.replace(pooled, name="each", combiner="none")
    both = init(pooled, each, backend=backend, mesh=shards and mesh_of(shards))
    d_out = {"t": rounded(normal(6, width)), "each": rounded(normal(6, 20, width))}
    halves = {name: x.astype(jnp.bfloat16) for name, x in d_out.items()}
    tables, _, out = train(*both, {"t": ids, "each": ids}, halves)
    assert out["t"].dtype == out["each"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(rounded(out["t"]), rounded(rows_of(table, ids).sum(axis=1)))
    np.testing.assert_array_equal(rounded(out["each"]), rounded(rows_of(table, ids)))
    total = scattered(table, ids, d_out["t"][:, None] + d_out["each"])
    assert_close(tables.get_table("t"), table - total)


def test_features_of_one_table_may_differ_in_type():
    table, ids = normal(9, 4), random_ids(9, 3, 2)
    types = {"t": jnp.bfloat16, "half": jnp.float16, "full": None}
    first = holding(table, SGD)
    tables, state = init(*(dataclasses.replace(first, name=k, dtype=x) for k, x in types.items()))
    inputs = dict.fromkeys(types, ids)
    assert [str(x.dtype) for x in tables(inputs).values()] == ["bfloat16", "float16", "float32"]
    grad = snx.grad(lambda t: sum(x.astype(float).sum() for x in t(inputs).values()))(tables)
    expected = table - scattered(table, ids, np.full((3, 2, 4), 3))
    assert_close(state.update(tables, grad)[0].get_table("t"), expected)
    with pytest.raises(ValueError, match="dtype must be a float type"):
        dataclasses.replace(first, dtype=jnp.int8)


def temporary_bytes(step, *args):
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_a_bfloat16_step_makes_no_float32_copy():
    both = init(dataclasses.replace(holding(normal(64, 512), combiner="none"), dtype=jnp.bfloat16))
    bags = snx.RaggedBags(np.zeros(4096, int), np.arange(3))
    d_out = jnp.ones((4096, 512), jnp.bfloat16)
    step = jax.jit(train, donate_argnums=(0, 1))
    assert temporary_bytes(step, *both, {"t": bags}, {"t": d_out}) < d_out.nbytes / 16


@pytest.mark.parametrize("backend", ["cpu", "xla", CUDA])
def test_attend_and_its_gradients(backend):
    table, query, d_out = normal(30, 20), normal(2, 3, 20, seed=1), normal(2, 3, 11, seed=2)
    embed = snx.Embed.from_weights(table, optimizer=SGD, backend=backend)
    ids = random_ids(30, 2, 3, 11)

    def loss(embed, query):
        scores = embed.attend(query, ids)
        return (scores * d_out).sum(), scores

    (grads, d_query), scores = jax.jit(snx.grad(loss, argnums=(0, 1), has_aux=True))(embed, query)
    rows = rows_of(table, ids)
    assert_close(scores, np.where(ids < 0, -1e9, np.einsum("abd,abkd->abk", query, rows)))
    assert_close(d_query, np.einsum("abk,abkd->abd", d_out, rows))
    expected = scattered(table, ids, d_out[..., None] * query[..., None, :])
    assert_close(grads["embedding"].get_value().to_dense("embedding"), expected)
    assert_close(jax.vmap(lambda *xs: embed.attend(*xs))(query, ids), scores)


@pytest.mark.parametrize("backend", ["cpu", CUDA])
def test_attend_on_integers_and_invalid_ids(backend):
    embed = snx.Embed.from_weights(normal(30, 20), optimizer=None, backend=backend).astype(jnp.int8)
    query, ids = normal(1, 20), np.array([[4, -1, 30]])
    scores = jax.jit(lambda e, ids: e.attend(query, ids))(embed, ids)[0]
    assert_close(scores[:2], [embed.get_table()[4] @ query[0], -1e9])
    assert np.isnan(scores[2])
    with pytest.raises(TypeError, match="as many ids for each query"):
        embed.attend(query, snx.RaggedBags([1], [0, 1]))


def test_attend_builds_no_array_of_rows():
    embed = snx.Embed(1000, 128, optimizer=SGD, rngs=nnx.Rngs(0))
    state, ids = snx.OptimizerState.init(embed.tables), random_ids(1000, 256, 64)

    def step(embed, state, query):
        grads, d_query = snx.grad(lambda e, q: (e.attend(q, ids) ** 2).sum(), argnums=(0, 1))(
            embed, query
        )
        return *state.update(embed.tables, grads["embedding"].get_value()), d_query

    size = temporary_bytes(jax.jit(step, donate_argnums=(0, 1)), embed, state, normal(256, 128))
    assert size < ids.size * 128 * 4 / 10


def test_attend_on_explicit_axes():
    table, ids, query = normal(9, 4), random_ids(9, 4, 3), normal(4, 4, seed=1)
    with jax.set_mesh(mesh := mesh_of(2, explicit=True)):
        embed = snx.Embed.from_weights(table, optimizer=None, mesh=mesh)
        scores = jax.jit(lambda m, x: m.attend(x, ids))(embed, jax.device_put(query, jax.P("x")))
    assert jax.typeof(scores).sharding.spec == jax.P("x", None)
    assert_close(scores, np.where(ids < 0, -1e9, np.einsum("bd,bkd->bk", query, table[ids])))
