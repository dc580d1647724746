"""`jax.export` of all that a server does, for any batch size, through serialization."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import SGD, assert_close, mesh_of, normal, random_ids

B, N = jax.export.symbolic_shape("b, n")


def spec(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def keys_spec(*shape):
    return snx.Keys(spec(*shape), spec(*shape))


def queries(size):
    return normal(size, 6)


def keys(*shape):
    return snx.as_keys(random_ids(30, *shape).astype(np.int64) * 2**33)


def offsets(size):
    return np.arange(size + 1, dtype=np.int32) * 2


def retrieve(embed, query, seen):
    scores, rows = embed.top_k(query, 4, exclude=seen, allowed=np.arange(40) % 5 > 0)
    return scores, embed.keys_of(rows)


QUERY = spec(B, 6, dtype=np.float32)
CASES = {
    "keys": (lambda m, x: m(x), [keys_spec(B)], lambda b: [keys(b)]),
    "bags": (
        lambda m, x: m(x, combiner="mean"),
        [snx.Bags(keys_spec(B, N), spec(B, N, dtype=np.float32))],
        lambda b: [snx.Bags(keys(b, 3), normal(b, 3) ** 2)],
    ),
    "maxima": (lambda m, x: m(x, combiner="max"), [keys_spec(B, 3)], lambda b: [keys(b, 3)]),
    "ragged": (
        lambda m, x: (m(x, combiner="sqrtn"), m(x)),
        [snx.RaggedBags(keys_spec(N), spec(B + 1))],
        lambda b: [snx.RaggedBags(keys(3 * b), offsets(b))],
    ),
    "rows": (
        lambda m, x: (m.get_rows(x), m.keys_of(x)),
        [spec(B)],
        lambda b: [random_ids(40, b).astype(np.int32)],
    ),
    "attend": (
        lambda m, q, x, y: (m.attend(q), m.attend(q, x), m.attend(q, y)),
        [QUERY, keys_spec(B, 3), keys_spec(N)],
        lambda b: [queries(b), keys(b, 3), keys(5)],
    ),
    "top_k": (retrieve, [QUERY, keys_spec(B, N)], lambda b: [queries(b), keys(b, 9)]),
    "top_k, ragged": (
        retrieve,
        [QUERY, snx.RaggedBags(keys_spec(N), spec(B + 1))],
        lambda b: [queries(b), snx.RaggedBags(keys(3 * b), offsets(b))],
    ),
}


@pytest.fixture(scope="module")
def served():
    embed = snx.KeyedEmbed(40, 6, optimizer=SGD, rngs=nnx.Rngs(0))
    snx.Optimizer(embed, optax.sgd(0.1)).admit(embed, snx.as_keys(np.arange(25) * 2**33))
    return embed.astype(jnp.int8)


@pytest.mark.parametrize("case", CASES)
def test_any_batch_size_without_this_package(served, case):
    function, specs, make = CASES[case]
    leaves, tree = jax.tree.flatten(served)
    exported = jax.export.export(jax.jit(lambda x, *args: function(tree.unflatten(x), *args)))(
        leaves, *specs
    )
    assert "custom_call @sparse_nnx" not in exported.mlir_module()
    loaded = jax.export.deserialize(exported.serialize())
    for size in (1, 7):
        expected = jax.jit(function)(served, *make(size))  # On the C++ kernels.
        assert_close(
            tuple(jax.tree.leaves(loaded.call(leaves, *make(size)))),
            tuple(jax.tree.leaves(expected)),
        )


@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"mesh": mesh_of(2)}])
def test_what_takes_only_fixed_sizes_says_so(options):
    leaves, tree = jax.tree.flatten(snx.Embed(9, 4, optimizer=None, rngs=nnx.Rngs(0), **options))
    with pytest.raises(ValueError, match="symbolic size needs backend='auto' or 'xla' and no mesh"):
        jax.export.export(jax.jit(lambda x, ids: tree.unflatten(x)(ids)))(leaves, spec(B))
