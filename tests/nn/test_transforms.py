"""An optax transform of a whole model acts on a table as on an `nnx.Embed`, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import sparse_nnx as snx
from tests.helpers import SGD, assert_close, mesh_of, normal

sgd, clip = optax.sgd(0.1), optax.clip_by_global_norm(1.0)
IDS = np.array([1, 1, 3, 0])


def model_of(library, **options):
    start = {"embedding_init": lambda *_: jnp.asarray(normal(5, 2)), "rngs": nnx.Rngs(0)}
    rule = {"optimizer": SGD} | options if library is snx else {}
    return nnx.Dict(
        item=library.Embed(5, 2, **start, **rule), head=nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    )


def trained(library, tx, **options):
    """The table and the head after steps of several sizes, and with NaN in either alone."""
    model = model_of(library, **options)
    optimizer = library.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, both, table, head):
        def loss(m):
            rows = m.item(IDS)
            return both * m.head(rows).sum() + table * rows.sum() + head * m.head.bias.sum()

        optimizer.update(model, library.grad(loss)(model))

    is_guarded = "ApplyIfFinite" in str(tx.init({}))
    for factors in [
        (1e3, 0, 0),
        (0.01, 0, 0),
        *[(1, np.nan, 0), (1, 0, np.inf)] * is_guarded,
        (5, 1, 0),
    ]:
        step(model, optimizer, *map(np.float32, factors))
    return jax.device_get((model.item(np.arange(5)), model.head.kernel[...]))


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(clip, sgd),
        optax.named_chain(("clip", optax.chain(clip)), ("step", sgd)),
        optax.apply_if_finite(optax.chain(clip, sgd), 5),
        optax.chain(clip, optax.apply_if_finite(sgd, 5)),
    ],
)
def test_clipping_and_the_guard_cover_the_tables(tx, shards):
    assert_close(trained(snx, tx, mesh=shards and mesh_of(shards)), trained(nnx, tx))


def everywhere(params):
    return jax.tree.map(lambda _: True, params)


def by_element(function):
    return optax.stateless_with_tree_map(lambda g, _: function(g))


@pytest.mark.parametrize(
    "stage",
    [
        optax.scale(1 / 1024),
        optax.zero_nans(),
        optax.clip(1.0),
        optax.clip_by_block_rms(1.0),
        optax.masked(optax.clip(1.0), everywhere),
        optax.multi_transform({"rest": clip}, lambda p: jax.tree.map(lambda _: "rest", p)),
        optax.selective_transform(optax.identity(), freeze_mask=lambda p: decays(p, "item")),
        by_element(lambda g: jnp.clip(g, -1, 1)),
        optax.stateless(lambda x, _: optax.tree.scale(1 / optax.tree.norm(x), x)),
    ],
)
def test_a_stage_before_the_optimizer_acts_on_a_table_with_a_rule(stage):
    assert_close(trained(snx, optax.chain(stage, sgd)), trained(nnx, optax.chain(stage, sgd)))


def test_a_guard_takes_a_large_finite_gradient():
    embed = snx.Embed.from_weights(np.zeros((4, 2)), optimizer=snx.SGDOptimizerSpec(1e-20))
    optimizer = snx.Optimizer(embed, optax.apply_if_finite(sgd, 5))
    optimizer.update(embed, snx.grad(lambda m: 1e20 * m([1]).sum())(embed))
    assert_close(embed([1]), [[-1, -1]])


def test_a_train_state_clips_its_tables():
    embed = snx.linen.Embed(2, 1, SGD, embedding_init=nnx.initializers.zeros)
    params = embed.init(jax.random.key(0), IDS[:1])["params"]
    state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.chain(clip, sgd))
    grads = snx.grad(lambda p: 50 * embed.apply({"params": p}, IDS[:1]).sum())(params)
    assert_close(
        state.apply_gradients(grads=grads).params["embedding"].get_table("embedding"), [[0], [-0.1]]
    )


def labels(table):
    return lambda params: jax.tree.map_with_path(
        lambda path, _: table if "item" in str(path) else "rest", params
    )


@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(sgd, 4),
        optax.chain(optax.apply_every(2), sgd),
        optax.chain(optax.scale_by_adam(), optax.apply_if_finite(sgd, 1)),
        optax.chain(sgd, optax.clip_by_global_norm(1e3)),
        optax.chain(optax.add_decayed_weights(0.1), optax.clip(1.0), sgd),
        optax.chain(optax.adaptive_grad_clip(0.01), sgd),
        optax.chain(sgd, optax.contrib.reduce_on_plateau()),
        optax.inject_hyperparams(optax.sgd)(0.1),
        optax.noisy_sgd(0.1, key=0),
        optax.multi_transform({"own": optax.sgd(9.0), "rest": sgd}, labels("own")),
    ],
)
def test_other_transforms_of_a_whole_model_are_refused(tx):
    with pytest.raises(ValueError, match="skipped where tx.*snx.dense_only|delays updates"):
        snx.Optimizer(model_of(snx), tx)
    own = snx.Optimizer(model_of(snx), optax.chain(snx.dense_only(tx), optax.identity()))
    frozen = snx.Optimizer(model_of(snx, optimizer=None), tx)
    assert len(jax.tree.leaves(own.opt_state)) == len(jax.tree.leaves(frozen.opt_state))


def decays(params, name="kernel"):
    return jax.tree.map_with_path(lambda path, _: name in str(path), params)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 5, 50), mask=decays),
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.lion(0.1),
        optax.contrib.muon(0.1),
        optax.chain(snx.dense_only(clip), sgd),
        optax.sign_sgd(0.1),
        optax.lars(0.1),
        optax.novograd(0.1),
        optax.chain(optax.ema(0.9), sgd),
        optax.set_to_zero(),
        optax.chain(snx.GradientProcessor().set_max_norm(1.0).as_optax(), sgd),
    ],
)
def test_a_rule_for_dense_weights_leaves_the_tables_to_their_own(tx):
    optimizer = snx.Optimizer(model := model_of(snx), tx)
    optimizer.update(model, snx.grad(lambda m: 100 * m.item(IDS[2:3]).sum())(model))
    assert_close(model.item.get_rows(3), normal(5, 2)[3] - 10)


def test_the_guard_counts_for_a_model_without_dense_weights():
    def after_two_nans(library):
        optimizer = library.Optimizer(
            embed := model_of(library).item, optax.apply_if_finite(sgd, 5), wrt=nnx.Param
        )
        for factor in (np.nan, 1.0, np.nan):
            optimizer.update(embed, library.grad(lambda m, x=factor: x * m(IDS).sum())(embed))
        return embed(IDS), jax.tree.leaves(optimizer.opt_state)

    assert_close(after_two_nans(snx), after_two_nans(nnx))


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x, state, params=None, *, scale: (optax.tree.scale(scale, x), state),
        lambda x, state, params=None, *, scale=1.0: (optax.tree.scale(scale, x), state),
        lambda x, state, params=None, **extra: (optax.tree.scale(extra["scale"], x), state),
    ],
)
def test_a_rate_from_a_keyword_must_reach_the_tables_too(scaled):
    tx = optax.chain(sgd, optax.GradientTransformationExtraArgs(lambda _: (), scaled))
    optimizer = snx.Optimizer(model := model_of(snx), tx)
    grads = snx.grad(lambda m: m.item(IDS).sum())(model)
    with pytest.raises(ValueError, match="rate_scale=.*dense_only"):
        optimizer.update(model, grads, scale=0.5)
    optimizer.update(model, grads, scale=0.5, rate_scale=0.5)
    snx.Optimizer(model, optax.chain(sgd)).update(model, grads, unused=0.5)


@pytest.mark.parametrize("rule", [None, SGD])
def test_other_optimizers_are_refused(rule):
    model, tx = model_of(snx, optimizer=rule), optax.adamw(0.1, weight_decay=0.1)
    with pytest.raises(TypeError, match="snx.Optimizer"):
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(
            model, nnx.grad(lambda m: m.item(IDS).sum())(model)
        )
    assert_close(model.item.get_table(), normal(5, 2), 0)
    tables = {"tables": model.item.embedding.get_value()}
    with pytest.raises(TypeError, match="snx.linen.TrainState"):
        train_state.TrainState.create(apply_fn=None, params=tables, tx=tx).apply_gradients(
            grads=tables
        )


def test_two_tables_with_one_path_are_refused():
    model = nnx.Dict({"a/b": model_of(snx).item, "a": nnx.Dict(b=model_of(snx).item)})
    with pytest.raises(ValueError, match="Two tables have the path 'a/b/embedding'"):
        snx.Optimizer(model, sgd)


def test_a_linen_module_does_not_train_by_another_schedule():
    def table(rate):
        return snx.linen.Embed(2, 1, snx.SGDOptimizerSpec(optax.constant_schedule(rate)))

    params = table(1.0).init(jax.random.key(0), IDS[:1])
    snx.grad(lambda p: table(1.0).apply(p, IDS[:1]).sum())(params)
    with pytest.raises(ValueError, match="Init this model"):
        snx.grad(lambda p: table(0.001).apply(p, IDS[:1]).sum())(params)
