"""Invalid ids, written rows, new rows and frozen tables, on one device and on a mesh."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import (
    ADAM,
    SGD,
    assert_close,
    contents,
    every_backend,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    train,
)

KEY = jax.random.key(0)
CATCH_UP = snx.AdamWOptimizerSpec(0.1, weight_decay=1.0, catch_up=True)


@pytest.fixture(params=[None, 2])
def mesh(request):
    return request.param and mesh_of(request.param)


def steps(both, ids, count=1, gradient=0.0, **controls):
    @jax.jit
    def step(tables, state, controls):
        width = tables.get_table(next(iter(ids))).shape[1]
        d_out = {name: jnp.full((len(x), width), gradient) for name, x in ids.items()}
        return state.update(tables, tables.grad(ids, d_out), **controls)

    for _ in range(count):
        both = step(*both, controls)
    return both


@pytest.mark.parametrize("combiner", ["sum", "mean", "max"])
@every_backend
def test_an_invalid_id_makes_its_bag_nan(backend, mesh, combiner):
    tables = init(holding(np.ones((3, 1)), combiner=combiner), backend=backend, mesh=mesh)[0]
    look_up, nan = jax.jit(lambda t, x: t({"t": x})["t"][..., 0]), np.nan
    ids = np.array([[1, -1], [-1, 3], [-1, -1], [-2, 0]])
    np.testing.assert_array_equal(look_up(tables, ids), [1, nan, 0, nan])
    offsets = np.array([[0, 1, 4, 4], [0, 0, 3, 9]])
    expected = [[1, nan, 0], [nan] * 3]
    for own, want in zip(offsets, expected, strict=True):
        np.testing.assert_array_equal(look_up(tables, snx.RaggedBags(ids.ravel(), own)), want)
    both = jax.vmap(lambda x: look_up(tables, snx.RaggedBags(ids.ravel(), x)))(offsets)
    np.testing.assert_array_equal(both, expected)
    rows = jax.jit(lambda t, x: t.get_rows("t", x))(tables, ids[1])
    np.testing.assert_array_equal(rows, [[0], [nan]])


@pytest.mark.parametrize("guard", [False, True])
def test_a_step_with_an_invalid_id_changes_only_the_counter(mesh, guard):
    def table(rule):
        return snx.Embed(3, 2, optimizer=rule, mesh=mesh, rngs=nnx.Rngs(0))

    model = nnx.Dict(a=table(ADAM), b=table(None), head=nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    optimizer = snx.Optimizer(model, optax.adam(0.1))

    @nnx.jit
    def step(model, optimizer, a, b):
        grads = snx.grad(lambda m: m.head(m.a(a) * m.b(b)).sum())(model)
        optimizer.update(model, grads, jnp.isfinite(snx.global_norm(grads)) if guard else True)

    def everything():
        leaves = jax.tree.leaves_with_path(nnx.state((model, optimizer)))
        return tuple(np.asarray(x) for path, x in leaves if "invalid" not in str(path))

    step(model, optimizer, good := jnp.array([0, 1]), good)
    before = everything()
    step(model, optimizer, good + 2, good)
    step(model, optimizer, good, good - 3)
    assert_close(everything(), before, 0)
    assert optimizer.invalid_ids == 3


def test_writes_to_invalid_ids_are_counted(mesh):
    @jax.jit
    def write(tables, state, ids):
        slots = {"momentum": jnp.ones((3, 4))}
        return tables.set_rows("t", ids, jnp.ones((3, 4))), state.set_slots("t", slots, ids)

    tables, state = write(*init(feature(optimizer=ADAM), mesh=mesh), jnp.array([20, -1, -5]))
    assert (tables.invalid_writes, state.invalid_ids) == (2, 2)
    tables, state = steps((tables, state), {"t": np.zeros(1, int)}, 2)
    assert (tables.invalid_writes, state.invalid_ids) == (0, 4)


def test_written_rows_are_changed_rows(mesh, tmp_path):
    tracked = [feature(name, 6, 1, track_changes=True) for name in "ab"]
    tables, state = steps(init(*tracked, mesh=mesh), ids := {"a": np.array([0])})
    tables = tables.set_rows("a", [4, -1], np.ones((2, 1))).set_table("b", np.ones((6, 1)))
    assert state.changed_rows("a", 1, tables=tables).tolist() == [4]
    snx.save(tmp_path, (tables, state))
    both = snx.restore(tmp_path, jax.eval_shape(lambda: init(*tracked)))
    _, state = both = steps(steps(both, ids, where=False), ids)
    assert [state.changed_rows(x, 1).tolist() for x in "ab"] == [[0, 4], [*range(6)]]
    tables, state = steps(both, ids)
    assert state.changed_rows("a", 2, tables=tables).tolist() == [0]


@pytest.mark.parametrize("frozen", [{"where": {"a": False}}, {"rate_scale": {"a": 0.0}}])
def test_no_catch_up_for_the_time_before_a_thaw_or_a_write(mesh, frozen, tmp_path):
    features = [holding(np.ones((3, 1)), CATCH_UP, name) for name in "ab"]
    first, every = ({name: np.arange(n) for name in "ab"} for n in (1, 3))
    both = steps(steps(init(*features, mesh=mesh), first, 2), first, 5, **frozen)
    snx.save(tmp_path, both)
    tables, state = snx.restore(tmp_path, both)
    tables, _ = steps((tables.set_rows("b", [2], [[1.0]]), state), every)
    # Each step of training multiplies a row by 0.9.
    assert_close(tables.get_table("a")[:, 0], 0.9 ** np.array([3, 3, 3]))
    assert_close(tables.get_table("b")[:, 0], 0.9 ** np.array([8, 8, 1]))


@pytest.mark.parametrize(
    "rule",
    [
        ADAM,
        snx.AdamWOptimizerSpec(0.1, weight_decay=0.1, catch_up=True),
        snx.LaPropOptimizerSpec(0.1),
    ],
    ids=lambda rule: rule.short_name(),
)
@every_backend
@pytest.mark.sampled
def test_a_row_that_is_reset_or_added_trains_as_in_a_new_table(backend, mesh, rule, tmp_path):
    def new(rows):
        table = feature("t", rows, 2, rule, initializer=nnx.initializers.ones, track_changes=True)
        return init(table, backend=backend, mesh=mesh)

    def trained(both, ids):
        for seed in range(3):
            both = train(*both, {"t": np.array(ids)}, {"t": normal(1, 2, seed=seed).repeat(2, 0)})[
                :2
            ]
        return np.asarray(both[0].get_rows("t", ids))

    tables, state = old = steps(new(3), {"t": np.array([0])}, 40, 1.0)
    snx.save(tmp_path, state.reset_rows(tables, "t", [1], KEY))
    expected = trained(new(3), [1, 2])[0]
    assert_close(trained(snx.restore(tmp_path, new(4), strict=False), [1, 3]), [expected] * 2)
    found = trained(snx.restore(tmp_path, new(3)), [0, 1])
    assert_close(found, [trained(old, [0, 1])[0], expected])


def test_reset_rows_draws_as_the_table_was_drawn(mesh):
    @jax.jit
    def reset(tables, state):
        return state.reset_rows(tables, "t", jnp.arange(64), KEY)[0].get_rows("t", jnp.arange(64))

    def after(initializer, load=lambda x: x):
        return np.asarray(
            reset(*load(init(feature("t", 10_000, 16, initializer=initializer), mesh=mesh)))
        )

    assert (after(nnx.initializers.constant(2.0)) == 2).all()
    unpickled = after(nnx.initializers.normal(3.0), lambda x: pickle.loads(pickle.dumps(x)))
    assert unpickled.std() == pytest.approx(3, rel=0.1)
    assert after(snx.RowIdInitializer())[:, 0].tolist() == [*range(64)]
    assert after(nnx.initializers.lecun_normal()).std() == pytest.approx(0.01, rel=0.1)
    assert after(np.zeros((10_000, 16))).std() == pytest.approx(0.25, rel=0.1)


def test_ftrl_keeps_the_rows_that_it_does_not_train(mesh):
    both = init(holding(np.full((3, 1), 5.0), snx.FTRLOptimizerSpec(0.1)), mesh=mesh)
    still = steps(both, {"t": np.array([0])}, gradient=1.0, rate_scale=0.0)
    assert_close(contents(*still)[0], contents(*both)[0], 0)
    dense = jax.grad(lambda t: t({"t": np.array([0, 0])})["t"].sum())(both[0])
    found = both[1].update(both[0], dense)[0].get_table("t")[:, 0]
    assert found[0] != 5 and found[1:].tolist() == [5, 5]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: feature(optimizer=snx.SGDOptimizerSpec(lambda: 1.0)), "only once.*rate_scale"),
        (lambda: feature(invalid_ids="zero"), "'nan' or 'pad'"),
        (lambda: feature(width=2**20 + 1), "at most 1,048,576 columns"),
        (lambda: init(feature(rows=2**31 - 8, width=1)), "limit is 2,147,483,392"),
        (lambda: init(feature())[0]({"t": np.broadcast_to(0, 2**31)}), "over the limit"),
        (lambda: snx.Bags.from_lists([[1]], width=2**63), "over the limit"),
    ],
)
def test_what_is_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_largest_table_of_one_device_is_taken():
    table = feature(
        rows=2**31 - 256,
        width=1,
        optimizer=SGD,
        dtype=jnp.bfloat16,
        initializer=nnx.initializers.zeros,
    )
    assert "2,147,483,392 x 1" in jax.eval_shape(lambda: init(table)[0]).summary()


@pytest.mark.parametrize("keyed", [False, True])
def test_new_rows_of_an_initializer_that_tells_rows_apart(keyed):
    def new_rows(initializer, rows=2000):
        tables, state = init(feature("t", rows, 16, initializer=initializer, keyed=keyed))
        if keyed:
            return state.admit(tables, {"t": [5, 9]}, jax.random.key(1))[0].get_rows("t", [0, 1])
        return state.reset_rows(tables, "t", [1, 0], jax.random.key(1))[0].get_rows("t", [0, 1])

    def ones_but_row_0(key, shape):
        return jnp.ones(shape).at[0].set(0)

    assert 0.7 < new_rows(jax.nn.initializers.orthogonal()).std() * 2000**0.5 < 1.4
    assert new_rows(ones_but_row_0)[:, 0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="draws rows independently"):
        jax.jit(lambda: new_rows(ones_but_row_0, 2**21)).lower()
