"""The pure training step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    ADAGRAD,
    ADAM,
    BACKENDS,
    OPTIMIZERS,
    SGD,
    assert_close,
    contents,
    every_backend,
    feature,
    holding,
    init,
    normal,
    random_ids,
    train,
)

TABLE = normal(12, 5)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(a), jax.tree.leaves(b))


@every_backend
def test_a_row_is_updated_once_with_its_whole_gradient(backend):
    first = holding(TABLE, ADAGRAD)
    tables, state = init(first, dataclasses.replace(first, name="u"), backend=backend)
    ones = np.ones((1, 5))
    two_features = tables.grad({"t": [3], "u": [3]}, {"t": ones, "u": ones})
    for grad in (two_features, sum(tables.grad({"t": [3]}, {"t": ones}) for _ in range(2))):
        assert_close(state.update(tables, grad)[1].get_slots("t")["accumulator"][3], [4.1] * 5)


@every_backend
def test_padding_and_where_change_nothing(backend):
    tables, state = init(holding(TABLE, ADAM), backend=backend)
    tables, state, _ = train(tables, state, {"t": np.arange(12)}, {"t": TABLE})
    padded = train(tables, state, {"t": np.full(12, -1)}, {"t": TABLE})
    assert_same(contents(*padded[:2])[0], contents(tables, state)[0])
    assert padded[1].step == 2
    skipped = train(tables, state, {"t": np.arange(12)}, {"t": TABLE * np.nan}, False)
    assert_same(skipped[:2], (tables, state))


@pytest.mark.parametrize("mode", snx.LazyAdamMode)
def test_adam_against_optax(mode):
    """Lazy Adam is Adam if every row is touched. Dormancy gives Adam's moments at each touch."""
    lazy, tx = mode is snx.LazyAdamMode.LAZY, optax.adam(0.05)
    tables, state = init(holding(TABLE, snx.AdamOptimizerSpec(0.05, mode=mode)))
    expected, dense_state = TABLE, tx.init(TABLE)
    for step in range(8):
        ids = np.arange(12) if lazy else random_ids(12, 4, seed=step)
        d_out = normal(len(ids), 5, seed=step)
        tables, state, _ = train(tables, state, {"t": ids}, {"t": d_out})
        grad, touched = reference.gradient(TABLE.shape, ids[:, None], d_out)
        updates, dense_state = tx.update(jnp.float32(grad), dense_state)
        slots = state.get_slots("t")
        assert_close(slots["momentum"][touched], dense_state[0].mu[touched])
        np.testing.assert_allclose(
            slots["velocity"][touched], dense_state[0].nu[touched], rtol=3e-5
        )
        # Adam's step, for the touched rows only.
        expected = np.where(touched[:, None], expected + updates, expected)
        assert_close(tables.get_table("t"), expected)


def test_a_schedule_compiles_once():
    tables, state = init(
        holding(np.zeros((2, 1)), snx.SGDOptimizerSpec(optax.linear_schedule(3.0, 0.0, 3)))
    )
    traces = []

    @jax.jit
    def step(tables, state):
        traces.append(None)
        return state.update(tables, tables.grad({"t": [0]}, {"t": [[1.0]]}))

    for _ in range(4):
        tables, state = step(tables, state)
    assert len(traces) == 1
    assert_close(tables.get_table("t"), [[-6], [0]])


@pytest.mark.parametrize(
    "optimizer",
    [
        snx.AdagradOptimizerSpec(0.1, 0.0),
        snx.F2AOptimizerSpec(initial_accumulator_value=0.0),
        snx.RowwiseAdagradOptimizerSpec(0.1, epsilon=0.0),
        snx.AdamOptimizerSpec(epsilon=0.0),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_over_zero_is_no_step(optimizer, backend):
    tables, *_ = train(
        *init(holding(TABLE, optimizer), backend=backend), {"t": np.arange(12)}, {"t": 0 * TABLE}
    )
    assert_close(tables.get_table("t"), TABLE, 0)


def test_ftrl_survives_a_rate_of_zero():
    tables, state = init(holding(TABLE, snx.FTRLOptimizerSpec(optax.linear_schedule(0.0, 0.1, 1))))
    for _ in range(2):
        tables, state, _ = train(tables, state, {"t": np.arange(12)}, {"t": TABLE})
    root = np.sqrt(0.1 + TABLE**2)  # Only the second step counts.
    expected = ((root - np.sqrt(0.1)) * TABLE - 0.1 * TABLE) / root
    assert_close(tables.get_table("t"), expected)


def test_frozen_tables():
    tables, state = init(holding(TABLE, None), feature("other", optimizer=ADAM))
    assert state.get_slots("t") == {}
    new, *_ = train(tables, state, {"t": np.arange(12)}, {"t": TABLE})
    assert_close(new.get_table("t"), TABLE, 0)
    dense = jax.grad(lambda t: t({"t": [1]})["t"].sum() + t.get_table("t").sum())(tables)
    assert not dense.get_table("t").any()


@pytest.mark.parametrize("name", ["adam", "rowwise"])
@every_backend
def test_optimizer_primitive(name, backend):
    spec, rule = OPTIMIZERS[name]
    slots = init(holding(TABLE, spec))[1].get_slots("t")
    ids, grads = random_ids(12, 9), normal(9, 5)
    table, new = spec.get_optimizer_primitive()(
        ids, TABLE, list(slots.values()), grads, spec.get_hyperparameters(3), backend=backend
    )
    expected = reference.step(
        rule, TABLE, slots, *reference.gradient(TABLE.shape, ids[:, None], grads), 4
    )
    assert_close((table, dict(zip(slots, new, strict=True))), expected)


def test_custom_rule_with_plain_initializers():
    def rule(g, w, total, lr):
        total = total + jnp.sum(g**2)  # The sum covers one row.
        return w - lr * g / total, total

    spec = snx.CustomOptimizerSpec(0.5, rule, None, (jax.nn.initializers.constant(2.0),))
    tables, state, _ = train(*init(holding(TABLE, spec)), {"t": np.arange(12)}, {"t": TABLE})
    total = 2 + (TABLE**2).sum(1, keepdims=True) + 0 * TABLE
    assert_close(
        (tables.get_table("t"), state.get_slots("t")),
        (TABLE - 0.5 * TABLE / total, {"slot_0": total}),
    )


@pytest.mark.parametrize(
    "rule, message",
    [(lambda g, w, lr: (w, w), "returned 2 arrays"), (lambda g, w, lr: w[:, :2], "shape")],
)
def test_bad_rules(rule, message):
    with pytest.raises(ValueError, match=message):
        train(
            *init(holding(TABLE, snx.CustomOptimizerSpec(0.1, rule))),
            {"t": np.arange(12)},
            {"t": TABLE},
        )


def test_a_dense_gradient_touches_every_row():
    spec, rule = OPTIMIZERS["nesterov"]
    tables, state = init(holding(TABLE, spec))
    new, _ = state.update(tables, jax.grad(lambda t: t({"t": [2]})["t"].sum())(tables))
    dense = np.outer(np.arange(12) == 2, np.ones(5))
    assert_close(new.get_table("t"), rule(dense, TABLE, {"momentum": 0}, 1)[0])


def test_gradient_arithmetic_and_norms():
    tables, _ = init(holding(TABLE))
    ids, d_out = random_ids(12, 8, 3), normal(8, 5)
    grad = tables.grad({"t": ids}, {"t": d_out})
    dense = reference.gradient(TABLE.shape, ids, d_out)[0]
    penalty = snx.grad(lambda t: (t.get_table("t") ** 2).sum() / 2)(tables)
    assert_close((np.float32(3) * grad - grad / 2 + penalty).to_dense("t"), 2.5 * dense + TABLE)
    tree = {"sparse": grad + penalty, "dense": jnp.array([3.0, 4.0], jnp.bfloat16)}
    norm = np.sqrt(((dense + TABLE) ** 2).sum() + 25)
    assert_close(snx.global_norm(tree), norm)
    clipped = snx.clip_by_global_norm(tree, norm / 4)
    assert_close(clipped["sparse"].to_dense("t"), (dense + TABLE) / 4)
    assert clipped["dense"].dtype == jnp.bfloat16 and clipped["dense"].tolist() == [0.75, 1.0]
    assert_close(snx.clip_by_global_norm(grad, 1e6).to_dense("t"), dense)


def test_scaling_only_the_float_leaves_scales_once():
    tables, _ = init(holding(TABLE))
    grad = tables.grad({"t": snx.Bags([[1]], [[3.0]])}, {"t": np.ones((1, 5))})
    scaled = jax.tree.map(lambda x: 2 * x if jnp.issubdtype(x.dtype, jnp.floating) else x, grad)
    assert_close(scaled.to_dense("t")[1], [6] * 5)


@pytest.mark.parametrize(
    "misuse, error, message",
    [
        (lambda g: jax.tree.map(lambda x: x * 2, g), TypeError, "SparseGrad ids"),
        (lambda g: jax.tree.map(jnp.add, g, g), TypeError, "SparseGrad ids"),
        (lambda g: optax.clip_by_global_norm(1.0).update(g, ()), NotImplementedError, "real"),
        (
            lambda g: jax.vmap(lambda _: jax.lax.pmean(g, "i"), axis_name="i")(jnp.ones(2)),
            TypeError,
            "SparseGrad ids",
        ),
        (lambda g: g * g, TypeError, "scaled by a scalar"),
    ],
)
def test_arithmetic_on_ids_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(init(holding(TABLE))[0].grad({"t": [1]}, {"t": np.ones((1, 5))}))


def test_mismatches_raise():
    (tables, state), (other, _) = init(feature()), init(feature(rows=21))
    grad = tables.grad({"t": [1]}, {"t": np.ones((1, 4))})
    for call, message in [
        (lambda: state.update(other, grad), "made for tables"),
        (lambda: state.update(tables, other.grad({}, {})), "belongs to other tables"),
        (lambda: state.update(tables, {"t": np.ones((1, 4))}), "Expected a SparseGrad"),
        (lambda: state.update(tables, grad, where=np.ones(2, bool)), "one boolean"),
        (lambda: state.update(tables, jax.vmap(lambda _: grad)(jnp.ones(2))), "sum_grads"),
        (lambda: snx.sum_grads(grad), "stacked"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@every_backend
@pytest.mark.parametrize("setting", [jax.enable_x64, lambda: jax.numpy_dtype_promotion("strict")])
def test_other_jax_settings(backend, setting):
    spec, rule = OPTIMIZERS["dormancy"]
    ids, d_out = random_ids(12, 4, 3), normal(4, 5)
    with setting():
        tables, state = init(feature("t", 12, 5, spec, combiner="mean"), backend=backend)
        table, slots = contents(tables, state)[0]["t"]
        tables, state, _ = train(tables, state, {"t": ids.astype(np.int64)}, {"t": d_out})
        result = contents(tables, state)[0]["t"]
    assert_close(
        result,
        reference.step(
            rule, table, slots, *reference.gradient((12, 5), ids, d_out, None, "mean"), 1
        ),
    )


@pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=[pytest.mark.card] if x == "cuda" else []) for x in BACKENDS]
)
@pytest.mark.parametrize(
    "name, width", list(zip(OPTIMIZERS, [1, 16, 64, 128, 17] * 2, strict=True))
)
def test_in_place_with_the_same_temporaries_at_any_size(backend, name, width):
    temporaries = []
    for rows in (3 * 10**5, 10**7):  # A card sorts both in three passes. Fewer take a buffer less.
        shapes = jax.eval_shape(
            lambda n=rows: init(feature("t", n, width, OPTIMIZERS[name][0]), backend=backend)
        )
        step = jax.jit(train, donate_argnums=(0, 1))
        memory = (
            step.lower(*shapes, {"t": random_ids(99, 16, 4)}, {"t": normal(16, width)})
            .compile()
            .memory_analysis()
        )
        assert memory.alias_size_in_bytes >= sum(4 * x.size for x in jax.tree.leaves(shapes))
        temporaries.append(memory.temp_size_in_bytes)
    assert temporaries[1] <= temporaries[0]


@pytest.mark.large
def test_the_last_row_of_more_than_two_billion_elements():
    rows, lines = 2**24 + 8, None
    for count, backend in enumerate(BACKENDS, 1):
        shapes, state = jax.eval_shape(
            lambda b=backend: init(feature("t", rows, 128, SGD), backend=b)
        )
        lines = lines or [jnp.zeros((rows, 128))]
        tables = jax.tree.structure(shapes).unflatten(lines)
        state = jax.tree.map(jnp.zeros_like, state)
        step = jax.jit(train, donate_argnums=0)
        tables, *_ = step(tables, state, {"t": np.array([rows - 1])}, {"t": np.ones((1, 128))})
        assert_close(tables({"t": [rows - 1, 7]})["t"], np.outer([-0.1 * count, 0], np.ones(128)))
        lines = jax.tree.leaves(tables)


def test_a_named_backend_never_falls_back():
    tables, _ = init(feature(), backend="tpu" if jax.default_backend() != "tpu" else "cpu")
    with pytest.raises(ValueError, match="being compiled for"):
        tables({"t": [1]})
