"""Loading a state gives a model values, and never another model's set-up."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import sparse_nnx as snx
from tests.helpers import assert_close, feature, init, mesh_of


def embed(value=0.0, rate=1.0, rows=2, **options):
    rule = None if rate is None else snx.SGDOptimizerSpec(rate)
    return snx.Embed.from_weights(np.full((rows, 1), value), optimizer=rule, **options)


def step(model, optimizer=None):
    """A gradient of 1 on row 1. Returns the table's column."""
    optimizer = optimizer or snx.Optimizer(model, optax.sgd(1.0))
    optimizer.update(model, snx.grad(lambda m: m(jnp.array([1])).sum())(model))
    return model.get_table()[:, 0]


def by_update(model, source):
    nnx.update(model, nnx.state(source))
    return model


def by_pure_dict(model, source):
    nnx.update(model, nnx.to_pure_dict(nnx.state(source)))
    return model


def by_set_value(model, source):
    model.embedding.set_value(source.embedding.get_value())
    return model


def by_merge(model, source):
    return nnx.merge(nnx.graphdef(model), nnx.state(source))


def by_pickle(model, source):
    return by_merge(model, pickle.loads(pickle.dumps(nnx.state(source))))


def by_msgpack(model, source):
    data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(source)))
    nnx.update(model, serialization.from_bytes(nnx.to_pure_dict(nnx.state(model)), data))
    return model


every_way = pytest.mark.parametrize(
    "load", [by_update, by_pure_dict, by_set_value, by_merge, by_pickle, by_msgpack]
)


@every_way
@pytest.mark.parametrize("rate, expected", [(0.01, 4.99), (None, 5.0)])
def test_the_receiver_keeps_its_rule_and_combiner(load, rate, expected):
    source = embed(5.0, combiner="sum")
    model = load(embed(rate=rate, combiner="mean"), source)
    assert_close(model([[0, 0]]), [[5.0]])
    assert_close(step(model), [5, expected])
    assert_close(source([[1, 1]]), [[10.0]])


@every_way
@pytest.mark.parametrize("other", [{"rows": 3}, {"mesh": 2}])
def test_other_rows_or_shards_are_refused(load, other):
    source = embed(5.0, **({"mesh": mesh_of(2)} if "mesh" in other else other))
    model = embed()
    with pytest.raises(ValueError, match="set_table.*restore"):
        load(model, source)
    assert_close(model.get_table(), np.zeros((2, 1)))


def test_other_stacks_and_arrays_of_another_shape_are_refused():
    def collection(rule):
        return snx.EmbedCollection([feature("a"), feature("b", optimizer=rule)], rngs=nnx.Rngs(0))

    with pytest.raises(ValueError, match="set_table"):
        by_update(collection(None), collection(feature().table_spec.optimizer))
    with pytest.raises(ValueError, match="plain array.*set_table"):
        by_update(embed(), nnx.Embed(3, 1, rngs=nnx.Rngs(0)))


def test_merging_keeps_tied_modules_tied():
    def tied(rate):
        model = nnx.Dict(a=embed(5.0, rate), b=embed())
        model.b.embedding = model.a.embedding
        return model

    model = by_merge(tied(0.5), tied(1.0))
    assert model.a.embedding is model.b.embedding
    assert_close(step(model.b), [5, 4.5])


@pytest.mark.parametrize("load", [by_update, by_merge, by_pickle])
def test_an_optimizer_keeps_its_rate_and_processor(load):
    def pair(rate, processor):
        rule = snx.AdagradOptimizerSpec(rate, 0.0)
        model = snx.Embed.from_weights(np.zeros((2, 1)), optimizer=rule)
        return model, snx.Optimizer(model, optax.sgd(1.0), processor=processor)

    source = pair(1.0, snx.GradientProcessor().set_max_value(0.5))
    step(*source)
    assert_close(step(*load(pair(2.0, None), source)), [0, -1 - 2 / 1.25**0.5])


def test_the_slots_of_another_rule_are_refused():
    model = snx.Embed.from_weights(np.zeros((2, 1)), optimizer=snx.AdagradOptimizerSpec())
    with pytest.raises(ValueError, match="restore the model alone"):
        by_update(snx.Optimizer(embed(), optax.sgd(1.0)), snx.Optimizer(model, optax.sgd(1.0)))


@pytest.mark.parametrize("shards", [None, 2])
def test_a_state_pickles_whatever_its_initializer_schedule_or_mesh(shards):
    model = snx.Embed(
        2,
        1,
        optimizer=snx.SGDOptimizerSpec(lambda step: 0.5),
        embedding_init=lambda key, shape: jnp.ones(shape),
        mesh=shards and mesh_of(shards),
        rngs=nnx.Rngs(0),
    )
    assert_close(step(by_pickle(model, model)), [1, 0.5])
    assert_close(step(copy.deepcopy(model)), [1, 0.5])
    state = snx.OptimizerState.init(pickle.loads(pickle.dumps(model.embedding.get_value())))
    assert pickle.loads(pickle.dumps(state)).step == 0


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_moving_average(wrap):
    model = embed()
    ema, optimizer = nnx.EMA(model, decay=0.5), snx.Optimizer(model, optax.sgd(1.0))
    for _ in range(2):
        step(model, optimizer)
        wrap(lambda ema, model: ema.update(model))(ema, model)
    assert_close(ema.apply_to(model).get_table()[:, 0], [0, -1.25])
    assert_close(model.get_table()[:, 0], [0, -2])


def test_an_error_about_two_states_shows_what_differs():
    with pytest.raises(ValueError, match=r"(?s)SGDOptimizerSpec\(learning_rate=1.0.*frozen"):
        optax.incremental_update(nnx.state(embed()), nnx.state(embed(rate=None)), 0.5)


def test_models_that_differ_in_rule_or_combiner_share_no_trace():
    look_up = nnx.jit(lambda model: model(jnp.array([[0, 1]])))
    assert [look_up(embed(1.0, combiner=x)).item() for x in ("sum", "mean")] == [2, 1]
    assert [nnx.jit(step)(embed(rate=x))[1].item() for x in (1.0, 2.0)] == [-1, -2]


def test_an_optimizer_from_a_bare_state():
    graphdef, params = nnx.split(embed())
    grads = snx.grad(lambda p: nnx.merge(graphdef, p)(jnp.array([1])).sum())(params)
    state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0))
    new = state.apply_gradients(grads=grads).params
    snx.Optimizer(params, optax.sgd(1.0)).update(params, grads)
    for each in (new, params):
        assert_close(nnx.merge(graphdef, each).get_table()[:, 0], [0, -1])


def test_linen_never_trains_by_the_rule_of_loaded_parameters():
    def module(rule, rows=2):
        return snx.linen.Embed(rows, 1, rule, embedding_init=np.full((rows, 1), 5.0))

    def train(module):
        grads = snx.grad(lambda p: module.apply(p, ids).sum())(params)
        state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0))
        return module.apply(state.apply_gradients(grads=grads).params, ids)

    ids, slower = jnp.array([1]), module(snx.SGDOptimizerSpec(0.01))
    params = module(snx.SGDOptimizerSpec(1.0)).init(jax.random.key(0), ids)
    assert train(module(None)) == slower.apply(params, ids) == 5
    for other in (slower, module(None, rows=3)):
        with pytest.raises(ValueError, match="set_table"):
            train(other)


def test_tables_are_no_array():
    tables = init(feature())[0]
    for function in (jnp.copy, jnp.sum, jnp.asarray):
        with pytest.raises(TypeError, match=r"jax.tree.map\(jnp.copy, tables\)"):
            function(tables)


def test_a_plain_array_loads_or_names_its_way_in():
    embed, ones = snx.Embed(10, 4, rngs=nnx.Rngs(0)), jnp.ones((10, 4))
    for use in lambda x: x.T, lambda x: x.shape, lambda x: ones.T @ x:
        with pytest.raises((AttributeError, TypeError), match="get_table"):
            use(embed.embedding)
    nnx.update(embed, {"embedding": ones})
    assert_close(embed.get_table(), ones, 0)
    embed.embedding = nnx.Param(ones)
    with pytest.raises(TypeError, match="set_table"):
        embed([1])


def test_a_bridged_table_is_among_the_params():
    module, ids = nnx.bridge.to_linen(snx.Embed, 10, 4), jnp.array([1])
    params = module.init(jax.random.key(0), ids)["params"]
    state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0))

    def rows(params):
        return module.apply({"params": params}, ids)

    state = state.apply_gradients(grads=snx.grad(lambda x: rows(x).sum())(params))
    assert_close(rows(state.params), rows(params) - 1)
    assert nnx.variable_type_from_name("params") is nnx.Param
