"""`top_k`, against a sort of every score."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.kernels import search
from tests.helpers import assert_close, holding, init, mesh_of, normal, random_ids


def expected(table, query, k, exclude):
    scores = query @ np.asarray(table, np.float64).T
    for own, ids in zip(scores, exclude, strict=True):
        own[ids[ids >= 0]] = -np.inf
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, best, 1), best


@pytest.mark.parametrize(
    "dtype, mesh",
    [("float32", None), (jnp.bfloat16, None), (jnp.int8, (3, False)), (jnp.int4, (2, True))],
)
def test_stack_mates_and_padding_never_win(dtype, mesh, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK_VALUES", 300)
    table, query, exclude = -np.abs(normal(301, 5)), np.abs(normal(4, 5)), random_ids(301, 4, 99)
    mates = [holding(np.full((9, 8), 50.0), name=name) for name in "az"]
    mesh = mesh and mesh_of(mesh[0], explicit=mesh[1])
    tables = init(mates[0], holding(table), mates[1], mesh=mesh)[0].astype(dtype)
    found = jax.jit(lambda t: t.top_k("t", query, 20, exclude=exclude))(tables)
    assert_close(tuple(found), expected(tables.get_table("t"), query, 20, exclude))


def test_ties_infinities_and_too_few_rows():
    tables, _ = init(holding([[1.0], [-np.inf], [2.0], [1.0], [2.0]]), mesh=mesh_of(3))
    scores, ids = tables.top_k("t", np.ones((1, 1, 1)), 6, exclude=[4, -1])
    assert ids.tolist() == [[[2, 0, 3, 1, -1, -1]]]
    assert scores.tolist() == [[[2, 1, 1, -np.inf, -np.inf, -np.inf]]]
    with pytest.raises(ValueError, match="queries of width 1"):
        tables.top_k("t", np.ones(2), 1)


def test_inside_shard_map():
    table, query, mesh = normal(50, 4), normal(6, 4, seed=1), mesh_of(2)
    tables, _ = init(holding(table), mesh=mesh)
    specs = {"in_specs": (tables.partition_specs(), *[jax.P("x")] * 2), "out_specs": jax.P("x")}
    search = jax.shard_map(lambda t, q, e: t.top_k("t", q, 3, exclude=e), mesh=mesh, **specs)
    found = jax.jit(search)(tables, query, exclude := random_ids(50, 6, 30))
    assert_close(tuple(found), expected(table, query, 3, exclude))


def test_scores_have_a_sparse_gradient():
    tables, _ = init(holding([[1.0], [3.0], [2.0]]))
    grads = snx.grad(lambda t, q: t.top_k("t", q, 2)[0].sum(), argnums=(0, 1))(
        tables, jnp.array([4.0])
    )
    assert "dense" not in repr(grads[0])
    assert_close((grads[0].to_dense("t"), grads[1]), ([[0], [4], [4]], [5]))


@pytest.mark.parametrize("shards", [None, 2])
def test_a_nan_score_never_wins(shards):
    table = np.array([[np.nan], [1.0], [np.inf], [-np.inf], [np.nan], [2.0]])
    embed = snx.Embed.from_weights(table, optimizer=None, mesh=shards and mesh_of(shards))
    ids = embed.top_k(np.array([[1.0], [0.0], [np.nan]]), 5)[1]
    assert ids.tolist() == [[2, 5, 1, 3, -1], [1, 5, -1, -1, -1], [-1] * 5]


def test_k_has_a_limit():
    with pytest.raises(ValueError, match="k must be at most 1,048,576"):
        snx.Embed.from_weights(np.ones((2, 1)), optimizer=None).top_k(np.ones(1), 2**63)


@pytest.mark.parametrize("backend, shards", [("cpu", None), ("xla", None), ("cpu", 3)])
@pytest.mark.parametrize("queries, dtype", [(2, jnp.int8), (40, jnp.float32), (9, jnp.int4)])
def test_allowed_rows_and_ragged_exclusions(backend, shards, queries, dtype):
    query, allowed = normal(queries, 20, seed=1), np.arange(700) % 3 > 0
    mesh, offsets = shards and mesh_of(shards), np.arange(queries + 1) ** 2
    embed = snx.Embed.from_weights(normal(700, 20), optimizer=None, backend=backend, mesh=mesh)
    embed, values = embed.astype(dtype), random_ids(700, offsets[-1] + 50)
    found = embed.top_k(query, 30, exclude=snx.RaggedBags(values, offsets), allowed=allowed)
    left_out = [np.r_[x, np.flatnonzero(~allowed)] for x in np.split(values, offsets[1:])[:-1]]
    assert_close(tuple(found), expected(embed.get_table(), query, 30, left_out))


def test_what_allowed_and_exclude_must_be():
    embed = snx.Embed.from_weights(normal(5, 2), optimizer=None)
    with pytest.raises(ValueError, match="a boolean for each of the 5 rows.*np.isin"):
        embed.top_k(np.ones(2), 1, allowed=np.arange(5))
    with pytest.raises(ValueError, match="2 bags for 3 queries"):
        embed.top_k(np.ones((3, 2)), 1, exclude=snx.RaggedBags([1], [0, 0, 1]))
