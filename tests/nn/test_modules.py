"""The Flax modules, in the models and training loops that people have."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    ADAGRAD,
    ADAM,
    OPTIMIZERS,
    SGD,
    assert_close,
    feature,
    mesh_of,
    normal,
    random_ids,
)

RATE = snx.AdamOptimizerSpec(0.05)


def fit(model, loss, *batch, steps=60):
    """The first and last loss."""
    optimizer = snx.Optimizer(model, optax.adam(0.02))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, *batch):
        value, grads = snx.value_and_grad(loss)(model, *batch)
        optimizer.update(model, snx.clip_by_global_norm(grads, 10.0))
        return value

    losses = [step(model, optimizer, *batch) for _ in range(steps)]
    assert optimizer.step[...] == steps and optimizer.invalid_ids == 0
    return losses[0], losses[-1]


def test_two_towers_with_sampled_negatives():
    class TwoTowers(nnx.Module):
        def __init__(self, rngs):
            self.user = snx.Embed(32, 16, optimizer=RATE, rngs=rngs)
            self.item = snx.Embed(200, 16, optimizer=RATE, rngs=rngs)
            self.rngs = rngs

    def loss(model, users, items):
        negatives = jax.random.randint(model.rngs.sample(), (len(users), 30), 0, 200)
        scores = model.item.attend(
            model.user(users), jnp.concatenate([items[:, None], negatives], 1)
        )
        return -jax.nn.log_softmax(scores)[:, 0].mean()

    model, users = TwoTowers(nnx.Rngs(0, sample=1)), np.arange(32)
    fit(model, loss, users, users * 5)
    assert model.rngs.sample.count[...] == 60
    assert (model.item.attend(model.user(users)).argmax(1) == users * 5).mean() > 0.9


def test_one_table_unpooled_pooled_and_tied():
    class Sequence(nnx.Module):
        def __init__(self, rngs):
            self.tokens = snx.Embed(20, 16, optimizer=RATE, rngs=rngs)
            self.mix = nnx.Linear(16, 16, rngs=rngs)

    def loss(model, x, y):
        hidden = model.mix(model.tokens(x) + model.tokens.embed(x, "mean")[:, None])
        return optax.softmax_cross_entropy_with_integer_labels(
            model.tokens.attend(hidden), y
        ).mean()

    x = np.random.default_rng(0).integers(0, 20, (16, 5))
    first, last = fit(Sequence(nnx.Rngs(0)), loss, x, (x + 1) % 20)
    assert first > 2.5 and last < 0.1


def test_a_frozen_table_beside_a_trained_one():
    pretrained = normal(10, 4)

    class Both(nnx.Module):
        def __init__(self, rngs):
            self.frozen = snx.Embed.from_weights(pretrained, optimizer=None)
            self.trained = snx.EmbedCollection([feature("a", 10, 4, RATE)], rngs=rngs)

    model = Both(nnx.Rngs(0))
    _, last = fit(
        model,
        lambda m, ids: ((m.frozen(ids) - m.trained({"a": ids})["a"]) ** 2).mean(),
        np.arange(10),
        steps=150,
    )
    assert last < 1e-3
    assert_close(model.frozen.get_table(), pretrained, 0)
    assert_close(model.trained.get_table("a"), pretrained, 0.1)


class Small(nnx.Module):
    def __init__(self, optimizer, **options):
        self.embed = snx.Embed(
            12, 4, optimizer=optimizer, combiner="sum", rngs=nnx.Rngs(0), **options
        )
        self.head = nnx.Linear(4, 1, rngs=nnx.Rngs(1))

    def __call__(self, ids):
        return jnp.sin(self.head(self.embed(ids))).sum()


def snapshot(*nodes):
    return tuple(map(np.array, jax.tree.leaves(nnx.state(nodes))))


@pytest.mark.parametrize("spec", [ADAGRAD, ADAM])
def test_micro_batches_equal_the_joined_batch(spec):
    def is_sparse(x):
        return isinstance(x, snx.SparseGrad)

    def joined(model, ids):
        return snx.grad(Small.__call__)(model, ids.reshape(-1, 3))

    def added(model, ids):
        each = [snx.grad(lambda m, x: 1024 * m(x))(model, x) for x in ids]
        return jax.tree.map(lambda *g: sum(g) / 1024, *each, is_leaf=is_sparse)

    def scanned(model, ids):
        return snx.sum_grads(
            nnx.scan(snx.grad(Small.__call__), in_axes=(None, 0), out_axes=0)(model, ids)
        )

    results = []
    for accumulate in (joined, added, scanned):
        model = Small(spec)
        optimizer = snx.Optimizer(model, optax.adagrad(0.1))
        step = nnx.jit(lambda m, o, ids, f=accumulate: o.update(m, f(m, ids)))
        for seed in range(2):
            step(model, optimizer, random_ids(12, 4, 5, 3, seed=seed))
        results.append(snapshot(model, optimizer))
    assert_close((results[1], results[2]), (results[0], results[0]))


def test_a_skipped_step_leaves_every_bit():
    model = Small(ADAM)
    optimizer = snx.Optimizer(
        model, optax.adam(0.1), processor=snx.GradientProcessor().set_max_norm(1.0)
    )

    @nnx.jit
    def step(model, optimizer, scale):
        grads = snx.grad(lambda m: scale * m(jnp.array([[1, 2]]) + jnp.isnan(scale)))(model)
        optimizer.update(model, grads, where=jnp.isfinite(snx.global_norm(grads)))

    step(model, optimizer, 1.0)
    before = snapshot(model, optimizer)
    step(model, optimizer, np.nan)
    assert optimizer.step[...] == 1
    assert [x.tobytes() for x in snapshot(model, optimizer)] == [x.tobytes() for x in before]


def test_wrt_and_missing_gradients():
    model, ids = Small(SGD), np.array([[1, 2]])
    head, before = nnx.PathContains("head"), model.embed.get_table()
    grads = snx.grad(Small.__call__, argnums=nnx.DiffState(0, head))(model, ids)
    snx.Optimizer(model, optax.sgd(0.1), wrt=head).update(model, grads)
    assert_close(model.embed.get_table(), before, 0)
    with pytest.raises(ValueError, match="nothing for the table at 'embed/embedding'"):
        snx.Optimizer(model, optax.sgd(0.1)).update(model, grads)


def test_layers_made_by_vmap_and_run_by_scan():
    layers = nnx.vmap(lambda key: snx.Embed(6, 4, optimizer=SGD, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    tables = nnx.vmap(snx.Embed.get_table)
    before, optimizer = tables(layers), snx.Optimizer(layers, optax.sgd(0.1))
    run = nnx.scan(lambda layer, i: layer(i).sum(), in_axes=(0, 0), out_axes=0)
    for grad in (nnx.grad, snx.grad):
        grads = grad(lambda layers: run(layers, jnp.zeros(3, int)).sum())(layers)
        assert_close(snx.global_norm(grads), np.sqrt(3 * 4))  # Each layer's row 0 counts by itself.
    grads = snx.grad(lambda layers: run(layers, jnp.arange(3)).sum())(layers)
    grads["embedding"].set_value(sum([grads["embedding"].get_value()] * 2))
    optimizer.update(layers, grads)
    assert_close(tables(layers), before - 0.2 * np.eye(3, 6)[..., None])


def test_a_frozen_table_needs_no_gradient():
    model = nnx.Dict(
        trained=snx.Embed.from_weights(np.zeros((2, 1)), optimizer=SGD),
        frozen=snx.Embed.from_weights(np.ones((2, 1)), optimizer=None),
    )
    only = nnx.DiffState(0, nnx.PathContains("trained"))
    grads = snx.grad(lambda m: (m.trained([1]) * m.frozen([1])).sum(), argnums=only)(model)
    snx.Optimizer(model, optax.sgd(0.1)).update(model, grads)
    assert_close(model.trained.get_table(), [[0], [-0.1]])


def test_slips_in_converting_a_model():
    model = Small(SGD)
    with pytest.raises(TypeError, match="must be an optax transform"):
        snx.Optimizer(model, ADAM)
    with pytest.raises(TypeError, match="get_table"):
        model.embed.embedding[...]
    with pytest.raises(TypeError, match="pass it as embedding_init"):
        snx.linen.Embed(2, 2, SGD).apply({"params": {"embedding": jnp.ones((2, 2))}}, [0])


def test_graph_operations(capsys):
    model, ids = Small(ADAM), np.array([[1, 2]])
    assert isinstance(model.embed.embedding, nnx.Param)
    clone, expected = nnx.clone(model), model(ids)
    clone.embed.set_table(np.zeros((12, 4)))
    assert nnx.merge(*nnx.split(model))(ids) == expected != clone(ids)
    abstract = nnx.eval_shape(lambda: Small(ADAM))
    assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(nnx.state(model))
    nnx.display(model, abstract, snx.Optimizer(model, optax.sgd(0.1)))
    assert "12 x 4" in capsys.readouterr().out


def test_dtypes():
    embed = snx.Embed.from_weights(normal(500, 4), optimizer=SGD, dtype=jnp.bfloat16)
    assert (
        embed(np.arange(3)).dtype
        == embed.attend(np.ones((2, 4)), np.arange(3)).dtype
        == jnp.bfloat16
    )
    assert embed.get_table().dtype == jnp.float32
    grad = snx.grad(lambda m: m(np.zeros(1000, int)).sum().astype(jnp.float32))(embed)
    assert grad["embedding"].get_value().to_dense("embedding")[0, 0] == 1000  # Summed in float32.
    with pytest.raises(ValueError, match="float32, bfloat16, int8 or int4"):
        snx.Embed(5, 4, optimizer=SGD, param_dtype=jnp.float16, rngs=nnx.Rngs(0))


def test_attend():
    table, query = normal(9, 4), normal(2, 4, seed=1)
    embed = snx.Embed.from_weights(table, optimizer=SGD, combiner="mean")
    scores = query @ table.T
    assert_close(
        (embed.attend(query), embed.attend(query, [5, 0, 5])), (scores, scores[:, [5, 0, 5]])
    )
    assert_close(embed.attend(query, [[1], [8]]), [[scores[0, 1]], [scores[1, 8]]])
    with pytest.raises(ValueError, match="attend takes ids"):
        embed.attend(query, np.zeros((3, 2), int))


def test_export_holds_no_slots_and_no_custom_calls():
    model = Small(ADAM, backend="xla")
    leaves, tree = jax.tree.flatten(model.embed)
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), jnp.int32)
    serve = jax.jit(lambda leaves, ids: tree.unflatten(leaves)(ids))
    exported = jax.export.export(serve, platforms=["cpu", "cuda", "tpu"])(leaves, ids)
    assert (
        sum(x.size > 99 for x in leaves) == 1 and "sparse_nnx_gather" not in exported.mlir_module()
    )
    ids = random_ids(12, 7, 3)
    assert_close(exported.call(leaves, ids), reference.lookup(model.embed.get_table(), ids))


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, ids):
            tags = snx.linen.Embed(4000, 4, ADAGRAD, combiner="mean", name="tags")
            return linen.Dense(1)(tags(ids)).sum() + tags.attend(jnp.ones(4), jnp.array([7]))[0]

    ids = random_ids(4000, 5, 3)
    params = Net().init(jax.random.key(0), ids)["params"]
    table = np.array(params["tags"]["embedding"].get_table("tags"))
    kernel = np.array(params["Dense_0"]["kernel"])
    state = snx.linen.TrainState.create(apply_fn=Net().apply, params=params, tx=optax.sgd(0.1))

    def step(state, ids):
        return state.apply_gradients(
            grads=snx.grad(lambda p: state.apply_fn({"params": p}, ids))(state.params)
        )

    step = jax.jit(step, donate_argnums=0)
    snx.assert_in_place(step, state, ids)
    params = step(state, ids).params
    dense, _ = reference.gradient(table.shape, ids, np.tile(kernel.T, (5, 1)), None, "mean")
    dense[7] += 1
    assert_close(
        params["tags"]["embedding"].get_table("tags"),
        reference.adagrad(dense, table, {"accumulator": 0.1}, 1)[0],
    )
    assert_close(
        params["Dense_0"]["kernel"],
        kernel - 0.1 * reference.lookup(table, ids, None, "mean").sum(0)[:, None],
    )


def with_bias():
    embed = snx.Embed.from_weights(np.zeros((2, 1)), optimizer=snx.SGDOptimizerSpec(1.0))
    return nnx.Dict(embed=embed, bias=nnx.Param(jnp.zeros((1, 1))))


def by_path(on_table, elsewhere):
    def label(path, _):
        return on_table if "embed" in jax.tree_util.keystr(path) else elsewhere

    return lambda params: jax.tree.map_with_path(label, params)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("graph", [None, False])
def test_flax_arguments_and_results(graph):
    model = with_bias()
    tx = optax.chain(optax.masked(optax.scale(2.0), by_path(True, True)), optax.sgd(0.25))
    optimizer = snx.Optimizer(model, tx, graph=graph)
    grads = snx.grad(lambda m: (m.embed([1]) + m.bias[...]).sum(), graph=graph)(m=model)
    assert_close(optimizer.update(model, grads)["bias"], [[-0.5]])
    assert_close(model.embed.get_table(), [[0], [-2]])
    with pytest.raises(TypeError, match="out_sharding="):
        model.embed.attend(np.ones(1), jax.P())
    halved = snx.linen.Embed(
        2, 1, None, embedding_init=np.ones((2, 1)), promote_dtype=lambda x, **_: [x / 2]
    )
    assert halved.init_with_output(jax.random.key(0), jnp.array([0]))[0] == 0.5


def test_nnx_optimizer_fails_with_the_name_of_ours():
    model = with_bias()
    grads = snx.grad(lambda m: m.embed([1]).sum())(model)
    with pytest.raises(TypeError, match="snx.Optimizer"):
        nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param).update(model, grads)


def test_sharding_metadata_shards_the_rows():
    def make(spec):
        options = {"optimizer": SGD, "embedding_metadata": {"out_sharding": spec}}
        return snx.Embed.from_weights(normal(64, 4), **options)

    with jax.set_mesh(mesh_of(2)):
        with nnx.logical_axis_rules([("items", "x")]):
            by_rule = make(("items", None))
        traced = nnx.jit(lambda: make(("x", None)))()
        for embed in (make(("x", None)), make((None, "x")), by_rule, traced):
            assert "2 shards over x" in embed.embedding.get_value().summary()
            assert_close(embed(jnp.array([5])), normal(64, 4)[5:6])
    with pytest.raises(ValueError, match="mesh= and axis_name="):
        make(("x", None))


@pytest.mark.parametrize("backend, shards", [("cpu", None), ("xla", None), ("cpu", 2)])
def test_an_ensemble_trains_in_place(backend, shards):
    rule, table = OPTIMIZERS["rowwise"], normal(2, 5000, 8)
    options = {"optimizer": rule[0], "backend": backend, "mesh": shards and mesh_of(shards)}
    model = nnx.vmap(lambda x: snx.Embed.from_weights(x, **options))(jnp.asarray(table))
    optimizer, ids = snx.Optimizer(model, optax.sgd(1.0)), random_ids(5000, 2, 6)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        squares = nnx.vmap(lambda m, ids: (m(ids) ** 2).sum() / 2)
        optimizer.update(model, snx.grad(lambda m: squares(m, ids).sum())(model))

    snx.assert_in_place(step, model, optimizer)
    assert step.lower(model, optimizer).compile().memory_analysis().temp_size_in_bytes < 20_000
    step(model, optimizer)
    for old, own, new in zip(table, ids, model.get_table(), strict=True):
        grads = reference.gradient(old.shape, own[:, None], old[own])
        assert_close(
            new, reference.step(rule[1], old, {"accumulator": np.zeros(5000)}, *grads, 1)[0]
        )
    with pytest.raises(ValueError, match="batch axes"):
        model.set_table(table[0])


def test_changed_rows_of_an_ensemble_names_the_fix():
    def make(key):
        embed = snx.Embed(4, 2, optimizer=SGD, track_changes=True, rngs=nnx.Rngs(key))
        return snx.Optimizer(embed, optax.sgd(0.1))

    optimizer = nnx.vmap(make)(jax.random.split(jax.random.key(0), 2))
    with pytest.raises(ValueError, match=r"batch axes \(2,\).*x\[0\]"):
        optimizer.changed_rows("embedding", 0)
    assert jax.tree.map(lambda x: x[0], optimizer).changed_rows("embedding", 0).tolist() == []
