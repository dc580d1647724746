"""Tables in 16, 8 and 4 bits, and tight rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    OPTIMIZERS,
    assert_close,
    every_backend,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    random_ids,
    train,
)

HALF = jnp.bfloat16


@every_backend
def test_small_steps_add_up(backend):
    both = init(holding(np.ones((2, 256)), snx.SGDOptimizerSpec(1e-4), dtype=HALF), backend=backend)

    def step(_, both):
        return both[1].update(both[0], both[0].grad({"t": [0]}, {"t": -np.ones((1, 256))}))

    table = jax.jit(lambda both: jax.lax.fori_loop(0, 1000, step, both))(both)[0].get_table("t")
    assert table.dtype == HALF and (table[1] == 1).all()
    assert abs(np.asarray(table[0], np.float64).mean() - 1.1) < 0.005


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_rule_is_within_a_rounding(optimizer):
    (spec, rule), table = OPTIMIZERS[optimizer], normal(9, 20).astype(HALF).astype(np.float32)
    ids, d_out = random_ids(9, 4, 2), normal(4, 20)
    tables, state = init(holding(table, spec, dtype=HALF))
    grads = reference.gradient(table.shape, ids, d_out)
    expected, slots = reference.step(rule, table, state.get_slots("t"), *grads, 1)
    tables, state, out = train(tables, state, {"t": ids}, {"t": d_out})
    assert out["t"].dtype == np.float32
    assert_close((out["t"], state.get_slots("t")), (reference.lookup(table, ids), slots))
    np.testing.assert_allclose(np.float32(tables.get_table("t")), expected, 2**-7, 1e-6)


def test_rounding_ignores_stacking_and_the_mesh():
    table, ids, d_out = normal(30, 8), np.arange(6) * 5, normal(6, 8) / 100
    results = set()
    for others, mesh in [([], None), ([feature("a", 11, 5, dtype=HALF)], mesh_of(3))]:
        both = init(*others, holding(table, dtype=HALF), mesh=mesh)
        results.add(np.asarray(train(*both, {"t": ids}, {"t": d_out})[0].get_table("t")).tobytes())
    assert len(results) == 1 and results != {table.astype(HALF).tobytes()}


def test_gradients_stay_float32_or_are_refused():
    model = snx.Embed(5000, 2, optimizer=snx.SGDOptimizerSpec(), param_dtype=HALF, rngs=nnx.Rngs(0))

    def loss(model):
        return model(np.zeros(999, int)).sum() + model.attend(np.ones(2))[0]

    grad = snx.grad(loss)(model)["embedding"].get_value()
    assert grad.to_dense("embedding")[0].tolist() == [1000, 1000]
    for dense_loss in (loss, lambda m: m.get_table().sum()):
        with pytest.raises(TypeError, match="Differentiate with snx.grad"):
            nnx.grad(dense_loss)(model)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, snx.grad(lambda m: m([1]).sum())(model))

    compiled = step.lower(model, snx.Optimizer(model, optax.sgd(1.0))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5000


@pytest.mark.parametrize(
    "backend, dtype, size",
    [
        ("auto", "float32", "320.0 KiB"),
        ("tpu", "float32", "512.0 KiB"),
        ("cpu", "int8", "88.0 KiB"),
    ],
)
def test_rows_are_tight_off_the_tpu(backend, dtype, size):
    tables = jax.eval_shape(
        lambda: init(feature("t", 1024, 65, None, dtype=dtype), backend=backend)
    )
    assert size in tables[0].summary()


@pytest.mark.parametrize("dtype, shards", [(jnp.int8, None), (jnp.int4, 3)])
def test_integers_are_within_half_a_level_of_each_row(dtype, shards):
    """The stack spans several parts of the conversion, and its narrow table has no zeros."""
    weights = {"a": normal(150_000, 8) * 3, "b": normal(7, 5) + 10}
    weights["b"][0] = 2.5
    tables = init(
        *(holding(x, name=k) for k, x in weights.items()), mesh=shards and mesh_of(shards)
    )
    small, levels = tables[0].astype(dtype), 2 ** jnp.iinfo(dtype).bits - 1
    for name, table in weights.items():
        error = np.abs(small.get_table(name) - table).max(axis=1)
        assert (error <= np.ptp(table, axis=1) / levels / 2 + 1e-5).all()
    ids = random_ids(7, 6, 3)
    assert_close(small({"b": ids})["b"], reference.lookup(small.get_table("b"), ids))
    assert_close(small.astype("float32").get_table("b"), small.get_table("b"))


def test_astype_rounds_to_nearest_and_keeps_training():
    table = normal(40_000, 40)
    tables, state = init(holding(table))
    half = tables.astype(HALF)
    np.testing.assert_array_equal(half.get_table("t"), table.astype(HALF))
    stepped = train(half, snx.OptimizerState.init(half), {"t": np.array([1])}, {"t": table[1:2]})
    assert_close(np.float32(stepped[0].get_table("t")[1]), 0.9 * table[1], 0.02)


def test_integer_tables_sit_in_a_differentiated_model():
    embed = snx.Embed.from_weights(np.array([[0.0, 255.0]]), optimizer=snx.SGDOptimizerSpec())
    model = nnx.Dict(embed=embed.astype(jnp.int8), scale=nnx.Param(jnp.ones(())))
    assert embed.param_dtype == np.float32 and model.embed.param_dtype == jnp.int8
    optimizer = snx.Optimizer(model, optax.sgd(1.0))
    for grad in (snx.grad, nnx.grad):
        optimizer.update(model, grad(lambda m: m.embed([0]).sum() * m.scale[...])(model))
    assert_close(model.scale[...], 1 - 2 * 255)
    params = {"tables": model.embed.embedding.get_value(), "scale": 1.0}
    grads = snx.grad(lambda p: p["tables"]({"embedding": [0]})["embedding"].sum() * p["scale"])(
        params
    )
    assert grads["tables"] is None and round(float(grads["scale"])) == 255


def test_what_integer_tables_refuse():
    tables, state = init(holding(normal(3, 2)))
    small, ids, d_out = tables.astype(jnp.int8), {"t": [1]}, {"t": np.ones((1, 2))}
    average = jax.tree.map(lambda a, b: (a + b) / 2, small, small)
    for use in (
        lambda: small.grad(ids, d_out),
        lambda: state.update(small, tables.grad(ids, d_out)),
        lambda: average(ids),
    ):
        with pytest.raises(TypeError, match="Integer tables can't be (trained|averaged)"):
            use()
    with pytest.raises(ValueError, match="int8 table can't be trained"):
        feature(dtype=jnp.int8)
    with pytest.raises(ValueError, match="not float16"):
        tables.astype("float16")
    bad = np.array([[0, 1], [np.inf, 1], [0, 1]])
    for use in (
        lambda: tables.set_table("t", bad).astype(jnp.int4),
        lambda: small.set_table("t", bad),
    ):
        with pytest.raises(ValueError, match="Table 't' has a row that is not finite"):
            use()
    traced = jax.jit(lambda t: t.astype(jnp.int8))(tables.set_table("t", bad)).get_table("t")
    assert np.isnan(traced).any(axis=1).tolist() == [False, True, False]


def test_an_integer_table_exports_for_any_batch_size():
    tables = init(holding([[0.0, 15.0], [30.0, 0.0]]))[0].astype(jnp.int4, backend="xla")
    leaves, structure = jax.tree.flatten(tables)
    lookup = jax.jit(lambda leaves, ids: structure.unflatten(leaves)({"t": ids})["t"])
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), np.int32)
    exported = jax.export.export(lookup)(leaves, ids)
    assert_close(exported.call(leaves, np.int32([[0, 1], [1, -1]])), [[30, 15], [30, 0]])


@pytest.mark.parametrize("ragged, shards", [(False, None), (True, None), (True, 2)])
def test_max_pooling(ragged, shards):
    table = np.array([[-1.0, 5.0], [-2.0, 5.0], [-3.0, 7.0], [9.0, 9.0]])
    tables, _ = init(holding(table, combiner="max"), mesh=shards and mesh_of(shards))
    ids = np.array([[1, 0, -1], [-1, -1, -1], [2, 2, 1]])
    ids = {"t": snx.RaggedBags(ids.ravel(), [0, 3, 3, 9]) if ragged else ids}
    d_out = {"t": np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])}
    out, pullback = tables.vjp(ids)
    assert_close(out["t"], [[-1, 5], [0, 0], [-2, 7]])
    for grad in (pullback(d_out), snx.grad(lambda t: (t(ids)["t"] * d_out["t"]).sum())(tables)):
        assert "dense" not in repr(grad)
        assert_close(grad.to_dense("t"), [[1, 0], [5, 2], [0, 6], [0, 0]])
    with pytest.raises(ValueError, match="'max' takes no weights"):
        tables({"t": snx.Bags([[0]], [[1.0]])})


@every_backend
def test_rounding_never_leaves_the_weight_bounds(backend, tmp_path):
    bounds, edge = (0.001, 0.999), np.tile([[0.001, 0.999]], (2, 32))
    exact = init(holding(edge, weight_bounds=bounds), backend=backend)[0]
    tables, state = init(
        holding(0 * edge + 0.5, dtype=jnp.bfloat16, weight_bounds=bounds), backend=backend
    )
    snx.save(tmp_path, exact)
    for found in (
        train(tables, state, {"t": np.arange(2)}, {"t": 99 * (0.5 - edge)})[0],
        tables.set_table("t", edge),
        tables.set_rows("t", [0, 1], edge),
        exact.astype(jnp.bfloat16),
        snx.restore(tmp_path, tables, strict=False),
    ):
        # These are the bfloat16 numbers next to the bounds.
        assert set(np.asarray(found.get_table("t"), float).flat) == {132 / 2**17, 255 / 256}
    with pytest.raises(ValueError, match="no bfloat16 number lies within"):
        init(feature(dtype=jnp.bfloat16, weight_bounds=(0.998, 0.999)))
