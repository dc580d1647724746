"""An invalid id under `jit`: a step that masks it trains, and one that it spoils is skipped."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sparse_nnx as snx
from tests.helpers import ADAGRAD, SGD, assert_close, feature, holding, init, mesh_of

GOOD, BAD = jnp.array([1, 2, 3, 0]), jnp.array([1, 2, 77, 0])


@pytest.mark.parametrize("shards", [None, pytest.param(2, marks=pytest.mark.once)])
def test_a_masked_id_trains_as_it_does_in_nnx(shards):
    ids, weights = jnp.array([[1, 2, 10], [3, 10, 10]]), np.linspace(-1, 1, 40).reshape(10, 4)

    def train(library, **options):
        start = {"embedding_init": lambda *_: jnp.float32(weights), "rngs": nnx.Rngs(0)}
        model = nnx.Dict(
            item=library.Embed(10, 4, **start, **options), head=nnx.Linear(4, 1, rngs=nnx.Rngs(0))
        )
        optimizer = library.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        def loss(m, ids):  # The square gives masked places a gradient of NaN, which no row gets.
            return (m.head(jnp.where(ids[..., None] < 10, m.item(ids) ** 2, 0)) ** 2).mean()

        @nnx.jit
        def step(model, optimizer, ids):
            value, grads = library.value_and_grad(loss)(model, ids)
            optimizer.update(model, grads)
            return value

        return np.array([step(model, optimizer, ids) for _ in range(3)]), optimizer

    ours, optimizer = train(snx, mesh=shards and mesh_of(shards))
    assert_close(ours, train(nnx)[0])
    assert (optimizer.invalid_ids, optimizer.last_invalid) == (9, ("item", 10, 2))


def in_a_loop(embed, ids):
    return jax.lax.map(lambda x: jax.lax.stop_gradient(embed(x)), ids.reshape(2, 2)).reshape(4, 2)


# How the model reads its second table, that table's type and rule, and whether ids are counted.
READS = {
    "trained": (lambda e, x: e(x), jnp.float32, SGD, True),
    "frozen": (lambda e, x: e(x), jnp.float32, None, True),
    "int8": (lambda e, x: e(x), jnp.int8, None, True),
    "stopped": (lambda e, x: e(GOOD + 0 * x) + jax.lax.stop_gradient(e(x)), jnp.float32, SGD, True),
    "nested": (nnx.jit(lambda e, x: jax.lax.stop_gradient(e(x))), jnp.float32, SGD, True),
    "remat": (nnx.remat(lambda e, x: e(x) ** 2), jnp.float32, SGD, True),
    "attend": (lambda e, x: e.attend(jnp.ones((4, 2)), x[:, None]), jnp.int8, None, True),
    "loop": (in_a_loop, jnp.float32, SGD, False),
}


@pytest.mark.parametrize("name", READS)
def test_a_spoiled_step_changes_no_weight_slot_or_statistic(name):
    (read, dtype, rule, is_counted), rngs = READS[name], nnx.Rngs(0)
    model = nnx.Dict(
        user=snx.Embed(5, 2, optimizer=ADAGRAD, rngs=rngs),
        text=snx.Embed(5, 2, optimizer=rule, param_dtype=dtype, rngs=rngs),
        norm=nnx.BatchNorm(2, rngs=rngs),
    )
    optimizer = snx.Optimizer(model, optax.adam(0.1))

    @nnx.jit
    def step(model, optimizer, ids):
        def loss(m):
            return (m.norm(m.user(GOOD) * read(m.text, ids)) ** 3).sum()

        value, grads = snx.value_and_grad(loss)(model)
        optimizer.update(model, snx.sum_grads([grads, grads]))
        return value

    def everything():
        leaves = jax.tree.leaves_with_path(nnx.state((model, optimizer)))
        return tuple(np.asarray(x) for path, x in leaves if "invalid" not in str(path))

    assert np.isfinite(step(model, optimizer, GOOD)) and optimizer.last_invalid is None
    before = everything()
    assert np.isnan(step(model, optimizer, BAD)) and model.norm.mean[...].any()
    assert_close(everything(), before, 0)
    assert np.isfinite(step(model, optimizer, GOOD)) and optimizer.step[...] == 2
    if is_counted:
        assert (optimizer.invalid_ids, optimizer.last_invalid) == (2, ("text", 77, 1))


@pytest.mark.parametrize("grad", [snx.grad, nnx.grad])
def test_a_step_without_a_sparse_gradient_is_skipped_too(grad):
    text = snx.Embed(5, 2, optimizer=None, param_dtype=jnp.int8, rngs=nnx.Rngs(0))
    model = nnx.Dict(text=text, head=nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    step = nnx.jit(lambda m, o, x: o.update(m, grad(lambda m: m.head(m.text(x)).sum())(m)))
    for ids in GOOD, BAD:
        step(model, optimizer, ids)
    assert optimizer.step[...] == 1 and np.isfinite(model.head.kernel[...]).all()


def test_a_nan_without_an_invalid_id_is_left_to_the_users_guard():
    model = snx.Embed(5, 2, rngs=nnx.Rngs(0))
    optimizer = snx.Optimizer(model, optax.apply_if_finite(optax.sgd(0.1), 9))
    step = nnx.jit(lambda m, o, x: o.update(m, snx.grad(lambda m: m(x).sum() * jnp.nan)(m)))
    step(model, optimizer, GOOD)
    assert optimizer.opt_state.total_notfinite[...] == 1 and optimizer.invalid_ids == 0


def test_one_spoiled_micro_batch_of_a_scan_skips_the_step():
    @jax.jit
    def step(tables, state, ids):
        grads = jax.lax.map(lambda x: snx.grad(lambda t: t({"t": x})["t"].sum())(tables), ids)
        return state.update(tables, snx.sum_grads(grads))[1]

    state = step(*init(feature()), jnp.stack([GOOD, BAD]))
    assert (state.step, state.invalid_ids, state.last_invalid) == (0, 1, ("t", 77, 0))


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.once)])
def test_a_pullback_is_judged_by_its_gradients(inside):
    def step(tables, state, ids, masks):
        out, pullback = tables.vjp({"t": ids})
        return state.update(tables, pullback({"t": jnp.where(masks, 1, out["t"])}))

    both = init(holding(np.ones((4, 1))), mesh=mesh_of(2) if inside else None)
    if inside:
        specs = tuple(x.partition_specs() for x in both)
        step = jax.shard_map(
            step, mesh=mesh_of(2), in_specs=(*specs, jax.P("x"), jax.P()), out_specs=specs
        )
    for masks in True, False:
        tables, state = jax.jit(step)(*both, jnp.array([[0, 0], [1, -5]]), masks)
        assert (state.step, state.last_invalid) == (masks, ("t", -5, 0))
        assert np.isfinite(tables.get_table("t")).all()


def test_linen_keeps_its_batch_statistics():
    class State(snx.linen.TrainState):
        batch_stats: dict

    model = linen.Sequential([snx.linen.Embed(5, 2, SGD), linen.BatchNorm(False)])
    state = State.create(apply_fn=None, tx=optax.sgd(0.1), **model.init(jax.random.key(0), GOOD))

    @jax.jit
    def step(state, ids):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            out, new = model.apply(variables, ids, mutable="batch_stats")
            return (out**3).sum(), new

        grads, new = snx.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **new)

    last = step(first := step(state, GOOD), BAD)
    assert_close(last.batch_stats, first.batch_stats, 0)
    assert first.batch_stats["layers_1"]["mean"].any() and last.last_invalid == ("layers_0", 77, 1)
