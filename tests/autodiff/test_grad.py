"""Gradients stay sparse and right under JAX's and NNX's transforms."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    ADAM,
    BACKENDS,
    SGD,
    assert_close,
    feature,
    holding,
    init,
    normal,
    random_ids,
)

ROWS, WIDTH = 30_000, 8
TABLE = normal(ROWS, WIDTH)
IDS = np.random.default_rng(0).integers(0, 12, (2, 2, 3), np.int32) * 2500


class Model(nnx.Module):
    def __init__(self, optimizer="dense", backend="auto"):
        if optimizer == "dense":
            self.embed = nnx.Embed(
                ROWS, WIDTH, embedding_init=lambda *_: jnp.array(TABLE), rngs=nnx.Rngs(0)
            )
        else:
            self.embed = snx.Embed.from_weights(TABLE, optimizer=optimizer, backend=backend)
        self.scale = nnx.Param(jnp.array(0.7))

    def __call__(self, ids):
        return jnp.sin(self.embed(ids) * self.scale[...]).sum()

    def table(self):
        return (
            self.embed.get_table()
            if isinstance(self.embed, snx.Embed)
            else self.embed.embedding[...]
        )


def scan(f):
    def body(total, model, ids):
        return 0.5 * total + f(model, ids)

    return lambda m, ids: nnx.scan(body, in_axes=(nnx.Carry, None, 0), out_axes=nnx.Carry)(
        0.0, m, ids
    )


def scan_carrying_the_model(f):
    return lambda m, ids: nnx.scan(lambda m, ids: (m, f(m, ids)))(m, ids)[1].sum()


def cond(f):
    def other(model, ids):
        return 2 * f(model, ids[..., :1] + 1)

    return lambda m, ids: nnx.cond(ids.ravel()[0] > 15_000, f, other, m, ids)


TRANSFORMS = {
    "jit": nnx.jit,
    "remat": nnx.remat,
    "vmap": lambda f: lambda m, ids: nnx.vmap(f, in_axes=(None, 0))(m, ids).sum(),
    "scan": scan,
    "cond": cond,
}
OTHERS = {
    "many_calls": lambda m, ids: sum(i * m(ids + i) for i in range(4)),
    "computed_ids": lambda m, ids: m(m.embed(ids).argmax(-1)),
    "stop_gradient": lambda m, ids: m(ids) * jax.lax.stop_gradient(m(ids + 1)),
    "carried_model": scan_carrying_the_model(Model.__call__),
    "vmap_vmap_cond": TRANSFORMS["vmap"](TRANSFORMS["vmap"](cond(Model.__call__))),
    "vmap_cond_scan": TRANSFORMS["vmap"](cond(scan(Model.__call__))),
    "input_gradient": lambda m, ids: jax.grad(lambda x: jnp.sin(x * m.embed(ids)).sum())(0.3) ** 2,
}


def make_step(loss, grad=snx.value_and_grad, donate=(0, 1)):
    @nnx.jit(donate_argnums=donate)
    def step(model, optimizer, ids):
        value, grads = grad(loss)(model, ids)
        optimizer.update(model, grads)
        return value

    return step


def with_optimizer(model):
    return model, snx.Optimizer(model, optax.sgd(0.1))


def check_against_dense(loss, sparse=True, backend="auto"):
    dense, (model, optimizer) = Model(), with_optimizer(Model(SGD, backend))
    value, grads = nnx.jit(nnx.value_and_grad(loss))(dense, IDS)
    compiled = make_step(loss).lower(model, optimizer, IDS).compile()
    if sparse:
        assert compiled.memory_analysis().temp_size_in_bytes < TABLE.nbytes / 10
    assert_close(
        (compiled(model, optimizer, IDS), model.table(), model.scale[...]),
        (value, TABLE - 0.1 * grads["embed"]["embedding"][...], 0.7 - 0.1 * grads["scale"][...]),
        1e-4,
    )
    assert not np.array_equal(model.table(), TABLE)


@pytest.mark.parametrize(
    "names", [*zip(TRANSFORMS), *itertools.product(TRANSFORMS, repeat=2)], ids="-".join
)
def test_transforms(names):
    check_against_dense(
        functools.reduce(lambda f, name: TRANSFORMS[name](f), names[::-1], Model.__call__)
    )


@pytest.mark.parametrize("name", OTHERS)
def test_other_losses(name):
    check_against_dense(OTHERS[name])


@pytest.mark.parametrize("name", ["scan", "cond", "remat"])
def test_transforms_on_the_xla_backend(name):
    check_against_dense(TRANSFORMS[name](Model.__call__), backend="xla")


def inside_custom_vjp(model, ids):
    graphdef, state = nnx.split(model)

    def plain(state):
        return nnx.merge(graphdef, state, copy=True)(IDS)

    f = jax.custom_vjp(plain)
    f.defvjp(
        lambda s: (plain(s), s),
        lambda s, ct: (jax.tree.map(lambda x: ct * x / 2, jax.grad(plain)(s)),),
    )
    return f(state)


def tied(model, ids):
    return jax.nn.logsumexp(model.embed.attend(model.embed(ids)), axis=-1).sum()


@pytest.mark.parametrize(
    "loss",
    [
        tied,
        scan(tied),
        cond(tied),
        TRANSFORMS["vmap"](cond(tied)),
        lambda m, ids: m(ids) + (m.table() ** 2).mean(),
        lambda m, ids: m(ids) + optax.tree.norm(nnx.state(m)),
        inside_custom_vjp,
    ],
)
@pytest.mark.filterwarnings("ignore:The gradient of")
def test_what_cannot_stay_sparse_is_right_and_reported(loss):
    check_against_dense(loss, sparse=False)
    with pytest.raises(AssertionError, match="dense|copy of table"):
        snx.assert_in_place(make_step(loss), *with_optimizer(Model(SGD)), IDS)


@pytest.mark.parametrize(
    "loss, touched",
    [
        (lambda m: m([1]) + jax.lax.stop_gradient(m([2])), [1]),
        (
            lambda m: scan(lambda m, i: m(i) + jax.lax.stop_gradient(m(i + 2)))(m, jnp.arange(2)),
            [0, 1],
        ),
        (
            lambda m: scan_carrying_the_model(lambda m, i: m.scale * jax.lax.stop_gradient(m(i)))(
                m, IDS
            ),
            [],
        ),
        (lambda m: cond(Model.__call__)(m, jnp.array([3, 9])), [4]),
        (
            lambda m: TRANSFORMS["vmap"](cond(Model.__call__))(m, jnp.array([[3], [20_000]])),
            [4, 20_000],
        ),
        (lambda m: nnx.cond(m.scale[...] > 1, tied, Model.__call__, m, jnp.array([5])), [5]),
        (lambda m: 0 * m([6]), [6]),
    ],
)
def test_which_rows_are_touched(loss, touched):
    """Weight decay moves just the touched rows, even where their gradient is zero."""
    model, optimizer = with_optimizer(Model(snx.SGDOptimizerSpec(0.1, weight_decay=0.5)))
    make_step(lambda m, _: loss(m))(model, optimizer, None)
    assert np.flatnonzero((model.table() != TABLE).any(axis=1)).tolist() == touched


def test_a_dense_part_touches_only_its_own_table():
    decay = snx.SGDOptimizerSpec(0.1, weight_decay=1.0)
    tables, state = init(holding(TABLE[:9], decay, "a"), holding(TABLE[:9], decay, "b"))
    grad = snx.grad(lambda t: t.get_table("a").sum() + t({"a": [1]})["a"].sum())(tables)
    tables, _ = state.update(tables, grad)
    assert_close(tables.get_table("a"), 0.9 * TABLE[:9] - 0.1 - 0.1 * (np.arange(9) == 1)[:, None])
    assert_close(tables.get_table("b"), TABLE[:9], 0)


def test_plain_gradients_are_dense_and_true():
    expected = nnx.grad(tied)(Model(), IDS)["embed"]["embedding"][...]
    model, optimizer = with_optimizer(Model(SGD))
    grads = nnx.grad(tied)(model, IDS)
    assert_close(grads["embed"]["embedding"].get_value().get_table("embedding"), expected, 1e-4)
    optimizer.update(model, grads)
    assert_close(model.table(), TABLE - 0.1 * expected, 1e-4)


def test_higher_derivatives_and_set_table():
    ids, table, weights = random_ids(6, 3, 2), normal(6, 4), normal(3, 2)
    tables, _ = init(holding(table))

    def ours(table, weights):
        return jnp.sin(tables.set_table("t", table)({"t": snx.Bags(ids, weights)})["t"]).sum()

    def plain(table, weights):
        return jnp.sin((table[ids] * (weights * (ids >= 0))[..., None]).sum(1)).sum()

    def second(f):
        return jax.jit(jax.jacrev(jax.grad(f, (0, 1)), (0, 1)))(table, weights), jax.jit(
            jax.hessian(f)
        )(table, weights)

    assert_close(second(ours), second(plain))


def test_nnx_arguments_and_state():
    class Stateful(Model):
        def __init__(self, optimizer):
            super().__init__(optimizer)
            self.norm = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def loss(x, model, label, *, ids):
        y = model.dropout(model.norm(model.embed(ids)))
        model.y = nnx.Intermediate(y)
        return (jnp.sin(y) * x).sum() * len(label), {"y": y}

    results = []
    only_embed = nnx.DiffState(1, nnx.PathContains("embed"))
    for grad, model in [(nnx.grad, Stateful("dense")), (snx.grad, Stateful(SGD))]:
        for _ in range(2):
            wrapped = grad(
                functools.partial(loss, label="ab", ids=IDS), argnums=(0, only_embed), has_aux=True
            )
            (d_x, grads), aux = wrapped(2.0, model)
        assert list(grads) == ["embed"]
        table = grads["embed"]["embedding"].get_value()
        table = table.to_dense("embedding") if grad is snx.grad else table
        results.append(
            (
                d_x,
                table,
                aux,
                model.norm.mean[...],
                model.dropout.rngs.count[...],
                model.y.get_value(),
            )
        )
    assert_close(*results, 1e-4)


def test_equinox_model():
    class Net(eqx.Module):
        tables: snx.EmbeddingTables
        mlp: eqx.nn.MLP

    net = Net(init(holding(TABLE))[0], eqx.nn.MLP(WIDTH, "scalar", 4, 1, key=jax.random.key(0)))

    def loss(net, scale):
        return scale * jax.vmap(net.mlp)(net.tables({"t": IDS[0]})["t"]).sum()

    ours = eqx.filter_jit(lambda net: snx.grad(loss)(net, scale=2))(net)
    theirs = eqx.filter_grad(loss)(net, 2)
    assert_close(ours.tables.to_dense("t"), theirs.tables.get_table("t"))
    assert_close(tuple(jax.tree.leaves(ours.mlp)), tuple(jax.tree.leaves(theirs.mlp)))


def test_gradients_for_each_example():
    tables, _ = init(holding(TABLE[:20]))
    ids = random_ids(20, 3, 2, 4)
    each = jax.vmap(snx.grad(lambda t, ids: t({"t": ids})["t"].sum()), (None, 0))(tables, ids)
    expected = np.stack([reference.gradient((20, WIDTH), x, np.ones((2, WIDTH)))[0] for x in ids])
    assert_close(
        (each.to_dense("t"), snx.sum_grads(each).to_dense("t")), (expected, expected.sum(0))
    )
    assert_close(jax.vmap(snx.global_norm)(each), np.sqrt((expected**2).sum((1, 2))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lookup_that_feeds_only_an_auxiliary_output_copies_nothing(backend):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        grads, aux = snx.grad(
            lambda m: (m.embed(ids).sum(), jnp.tanh(m.embed(ids + 1))), has_aux=True
        )(model)
        optimizer.update(model, grads, where=jnp.isfinite(snx.global_norm(grads)))
        return aux

    model, optimizer = with_optimizer(Model(ADAM, backend))
    snx.assert_in_place(step, model, optimizer, IDS)
    assert_close(step(model, optimizer, IDS), np.tanh(TABLE[IDS + 1]))


def test_assert_in_place_tells_the_causes_apart():
    args = (*with_optimizer(Model(ADAM)), IDS)
    for step, message in [
        (make_step(Model.__call__, donate=()), "^The step does not donate table 'embedding'"),
        (make_step(Model.__call__, donate=0), "^The step does not donate the slots"),
        (make_step(Model.__call__, nnx.value_and_grad), "^The gradient of table .* is dense"),
    ]:
        with pytest.raises(AssertionError, match=message):
            snx.assert_in_place(step, *args)

    def skip_by_select(tables, state, ok):
        new = state.update(tables, tables.grad({"t": [1]}, {"t": np.ones((1, 4))}))
        return jax.tree.map(lambda a, b: jnp.where(ok, a, b), new, (tables, state))

    with pytest.raises(AssertionError, match="^The compiled step copies table 't'"):
        snx.assert_in_place(
            jax.jit(skip_by_select, donate_argnums=(0, 1)), *init(feature(rows=9999)), True
        )


def test_negative_argnums():
    assert snx.grad(lambda x, y: x * x * y, argnums=-2)(3.0, 5.0) == 30
    grads = snx.grad(lambda ids, m: m(ids), argnums=nnx.DiffState(-1, nnx.Param))(IDS, Model(SGD))
    assert_close(grads["scale"][...], nnx.grad(Model.__call__)(Model(), IDS)["scale"][...])


def test_changes_to_a_model_outlive_the_call():
    model = nnx.Dict(inner=Model(SGD), seen=nnx.Intermediate(jnp.ones(2)), cache=nnx.data(None))
    model.calls = 0

    def loss(model):
        model.calls += 1
        model.cache = nnx.Cache(model.inner.embed(IDS))
        nnx.pop(model, nnx.Intermediate)
        return model.inner(IDS), model

    _, returned = snx.grad(loss, has_aux=True)(model)
    assert returned is model and model.calls == 1 and not hasattr(model, "seen")
    assert_close(model.cache[...], TABLE[IDS])


def test_an_equinox_train_state():
    class Net(eqx.Module):
        tables: snx.EmbeddingTables
        mlp: eqx.nn.MLP
        scale: float = 2.0

    def loss(net):
        return net.scale * net.mlp(net.tables({"t": 3})["t"])

    def step(state):
        return state.apply_gradients(grads=snx.grad(loss)(state.params))

    net = Net(init(holding(TABLE))[0], eqx.nn.MLP(WIDTH, "scalar", 4, 1, key=jax.random.key(0)))
    expected = eqx.apply_updates(net, jax.tree.map(lambda x: -0.1 * x, eqx.filter_grad(loss)(net)))
    state = snx.linen.TrainState.create(apply_fn=None, params=net, tx=optax.sgd(0.1))
    snx.assert_in_place(eqx.filter_jit(step, donate="all"), state)
    with pytest.raises(AssertionError, match="does not donate"):
        snx.assert_in_place(eqx.filter_jit(step), state)
    new = eqx.filter_jit(step)(state).params
    assert_close(*(eqx.filter(x, eqx.is_array) for x in (new, expected)))
    assert new.scale == 2


def test_a_dense_part_may_be_allowed():
    args = make_step(tied), *with_optimizer(Model(SGD)), IDS
    snx.assert_in_place(*args, allow_dense=True)
    snx.assert_in_place(*args, allow_dense=["embedding"])
    with pytest.raises(ValueError, match="names among"):
        snx.assert_in_place(*args, allow_dense=["other"])


@pytest.mark.parametrize("members", [(), (3,)])
def test_a_copied_per_row_slot_is_reported(members):
    def step(tables, state, ok):
        new = state.update(tables, tables.grad({"t": [1]}, {"t": np.ones((1, 4))}))
        return new[0], jax.tree.map(lambda a, b: jnp.where(ok, a, b), new[1], state)

    both = init(feature(rows=9999, optimizer=snx.RowwiseAdagradOptimizerSpec()))
    both = jax.tree.map(lambda x: jnp.broadcast_to(x, members + x.shape), both)
    step = jax.jit(jax.vmap(step, (0, 0, None)) if members else step, donate_argnums=(0, 1))
    with pytest.raises(AssertionError, match="^The compiled step copies the slots of table 't'"):
        snx.assert_in_place(step, *both, True)


@pytest.mark.parametrize("use", [lambda m: m([1, 1]) / 2, lambda m: m.get_table()[1]])
def test_the_norm_has_a_derivative_and_the_update_says_that_it_has_none(use):
    """The loss is w**3 at w = 2, so its gradient's norm is 3 w**2, with derivative 12."""
    model = snx.Embed.from_weights(np.array([[1.0], [2.0]]), optimizer=SGD)
    inner = snx.grad(lambda m: use(m).sum() ** 3)
    grads = snx.grad(lambda m: snx.global_norm(inner(m)))(model)
    assert_close(grads["embedding"].get_value().to_dense("embedding"), [[0], [12]])
    tables, state = init(feature())
    with pytest.raises(NotImplementedError, match="update has no derivative"):
        jax.grad(lambda t: state.update(t, t)[0].get_table("t").sum())(tables)
