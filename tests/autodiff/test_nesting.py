"""Any nesting of the documented transforms keeps the gradient sparse, and right."""

import functools
import itertools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.autodiff.tracking import equations
from tests.helpers import assert_close, count_stacks, holding, init, mesh_of, normal

ROWS = 600
WEIGHTS = {"a": normal(ROWS, 4), "b": normal(ROWS, 4, seed=1)}
DECAY = snx.SGDOptimizerSpec(0.1, weight_decay=0.5)


def scan(f):
    return lambda t, ids: jax.lax.scan(lambda c, i: (0.5 * c + f(t, i), None), 0.0, ids)[0]


def cond(f):
    def other(t, ids):
        return 2 * f(t, ids + 1)

    return lambda t, ids: jax.lax.cond(ids.sum() % 3 == 0, f, other, t, ids)


TRANSFORMS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda t, ids: jax.vmap(f, (None, 0))(t, ids).sum(),
    "scan": scan,
    "cond": cond,
}
HARD = [("vmap", "scan", "cond"), ("vmap", "cond", "remat"), ("vmap", "scan", "cond", "remat")]
HARD += [("vmap", "cond", "scan", "cond"), ("vmap", "cond", "vmap", "cond")]
THREE_DEEP = random.Random(0).sample(list(itertools.product(TRANSFORMS, repeat=3)), 125)


def pytest_generate_tests(metafunc):
    if "names" in metafunc.fixturenames:
        chosen = THREE_DEEP if metafunc.config.getoption("--exhaustive") else THREE_DEEP[:20]
        metafunc.parametrize("names", dict.fromkeys(HARD + chosen), ids="-".join)


def stacked(**options):
    tables, state = init(
        *(holding(x, DECAY, n, combiner="none") for n, x in WEIGHTS.items()), **options
    )
    assert count_stacks(tables) == 1
    return tables, state


def ours(tables, ids):
    rows = tables({"a": ids, "b": ids // 2})
    return (jnp.sin(rows["a"]) * rows["b"]).sum()


def dense(weights, ids):
    return (jnp.sin(weights["a"][ids]) * weights["b"][ids // 2]).sum()


def check(nest, ids, **options):
    """One step against dense JAX, in which a touched row is one with a gradient."""
    tables, state = stacked(**options)
    step = jax.jit(lambda t, s: s.update(t, snx.grad(nest(ours))(t, ids))[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        traced = step.trace(tables, state)
    new = traced.lower().compile()(tables, state)
    grads = jax.jit(jax.grad(nest(dense)))(WEIGHTS, ids)
    for name, old in WEIGHTS.items():
        touched, table = np.asarray(grads[name]).any(axis=1), np.asarray(new.get_table(name))
        assert_close(table[touched], (0.95 * old - 0.1 * grads[name])[touched], 1e-4)
        np.testing.assert_array_equal(table[~touched], old[~touched])
    stored = max(jax.tree.leaves(tables), key=np.size)
    made = [var.aval for eqn in equations(traced.jaxpr) for var in eqn.outvars]
    assert all(getattr(aval, "size", 0) <= stored.size for aval in made)
    assert "sparse_nnx_scatter" not in str(traced.jaxpr)


def test_nested_transforms(names):
    ids = np.random.default_rng(len("".join(names))).integers(0, ROWS - 9, (2,) * 5, np.int32)
    check(lambda f: functools.reduce(lambda f, name: TRANSFORMS[name](f), names[::-1], f), ids)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("inside", [True, False])
def test_branches_for_each_example_and_shard_map(inside, sharded):
    mesh = mesh_of(2)

    def split(f):
        def total(t, ids):
            return jax.lax.psum(f(t, ids), "x")

        def mapped(t, ids):
            specs = t.partition_specs(), jax.P("x")
            return jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=jax.P())(t, ids)

        return mapped

    def nest(f):
        if f is dense:
            return TRANSFORMS["vmap"](cond(f))
        return split(TRANSFORMS["vmap"](cond(f))) if inside else TRANSFORMS["vmap"](cond(split(f)))

    ids = np.random.default_rng(0).integers(0, ROWS - 9, (4, 2, 3), np.int32)
    check(nest, ids, mesh=mesh if sharded else None)


@pytest.mark.parametrize("wrap", [lambda f: f, scan, cond], ids=["plain", "scan", "cond"])
def test_a_dense_fallback_warns_and_spares_what_was_not_read_through_it(wrap):
    def loss(tables, ids):
        doubled = jax.tree.map(lambda x: 2 * x, tables)
        return doubled({"a": ids})["a"].sum() + tables({"b": ids})["b"].sum()

    tables, state = stacked()
    with pytest.warns(UserWarning, match="is dense, because it passes through mul, at") as caught:
        new, _ = state.update(tables, snx.grad(wrap(loss))(tables, jnp.array([[3]])))
    named = (np.arange(ROWS) == 3)[:, None]
    assert len(caught) == 1
    assert_close(new.get_table("a"), 0.95 * WEIGHTS["a"] - 0.2 * named)
    assert_close(new.get_table("b"), np.where(named, 0.95 * WEIGHTS["b"] - 0.1, WEIGHTS["b"]))


def test_stop_gradient_on_a_cotangent_is_kept():
    first_order = jax.custom_vjp(lambda x: x)
    first_order.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.stop_gradient(g),))

    def total(scale, wrap):
        grad = snx.grad(lambda t: scale * wrap(t)({"a": [1, 2]})["a"].sum())(stacked()[0])
        return grad.to_dense("a").sum()

    assert [jax.grad(total)(2.0, wrap) for wrap in (first_order, lambda x: x)] == [0, 8]


def test_a_second_derivative_touches_no_row_of_a_branch_not_taken():
    def penalty(tables):
        loss = TRANSFORMS["vmap"](cond(lambda t, ids: (t({"a": ids})["a"] ** 3).sum()))
        return snx.global_norm(snx.grad(loss)(tables, jnp.array([[3], [7]])))

    tables, state = stacked()
    new, _ = jax.jit(lambda t, s: s.update(t, snx.grad(penalty)(t)))(tables, state)
    assert np.flatnonzero((new.get_table("a") != WEIGHTS["a"]).any(axis=1)).tolist() == [3, 8]


def test_an_activation_with_the_tables_shape_keeps_its_sharding():
    split = jax.NamedSharding(mesh_of(4), jax.P("x"))
    tables, _ = init(holding(np.ones((64, 128)), combiner="none"))
    layer = jax.jit(lambda t: jnp.tanh(t({"t": np.arange(64)})["t"]), out_shardings=split)

    def loss(tables):
        return (hidden := layer(tables)).sum(), hidden

    assert jax.jit(snx.grad(loss, has_aux=True))(tables)[1].sharding.is_equivalent_to(split, 2)


def test_no_tracer_leaks():
    embed = snx.Embed.from_weights(WEIGHTS["a"], optimizer=DECAY)
    loss = TRANSFORMS["vmap"](scan(cond(lambda m, ids: m(ids).sum())))
    with jax.checking_leaks():
        grads = snx.grad(loss)(embed, jnp.array([[3]]))
    assert grads["embedding"].get_value().to_dense("embedding").sum() == 4
