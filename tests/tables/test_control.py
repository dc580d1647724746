"""Operating a live table: rows and slots by id, changed rows, rates, AdamW and statistics."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import stateful, strategies

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    ADAGRAD,
    OPTIMIZERS,
    SGD,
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

KEY = jax.random.key(0)
ROWS, WIDTH = 11, 3
CATCHING_UP = snx.AdamWOptimizerSpec(
    0.1, beta_2=0.99, epsilon=1e-2, weight_decay=0.5, catch_up=True
)
set_rows = jax.jit(lambda tables, ids, rows: tables.set_rows("t", ids, rows), donate_argnums=0)


@jax.jit
def reset_to_sevens(tables, state, ids):
    return state.reset_rows(tables, "t", ids, KEY, initializer=jax.nn.initializers.constant(7.0))


def adamw(g, w, slots, t):
    """`own_step` is the number of a reset row's next update, and 0 for the others."""
    moments, own = {name: slots[name] for name in ("momentum", "velocity")}, slots["own_step"]
    decayed = 0.95 ** (t - slots["last_step"])[:, None] * w
    w, moments = reference.adam(g, decayed, moments, np.where(own > 0, own, t)[:, None])
    return w, moments | {"last_step": 0 * own + t, "own_step": own + (own > 0)}


@pytest.mark.parametrize("shards", [None, 3])
def test_any_sequence_of_operations_matches_numpy(shards, tmp_path):
    some_ids = strategies.lists(strategies.integers(-1, ROWS), min_size=4, max_size=4).map(np.int32)
    mesh, seeds = shards and mesh_of(shards), strategies.integers(0, 99)
    features = [
        holding(normal(ROWS, WIDTH), CATCHING_UP, name, track_changes=True) for name in "at"
    ]
    start = init(*features, mesh=mesh)

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.tables, self.state = jax.tree.map(jnp.copy, start)
            self.weights = np.float64(normal(ROWS, WIDTH))
            self.step = 0
            self.changed = np.zeros(ROWS)
            self.slots = {"momentum": 0 * self.weights, "velocity": 0 * self.weights}
            self.slots |= {"last_step": np.zeros(ROWS), "own_step": np.zeros(ROWS)}
            self.written = np.zeros(ROWS, bool)

        @stateful.rule(ids=some_ids, seed=seeds, where=strategies.booleans())
        def train(self, ids, seed, where):
            d_out = normal(4, WIDTH, seed=seed) * (np.nan if ROWS in ids else 1)
            self.tables, self.state, _ = train(
                self.tables, self.state, {"t": ids}, {"t": d_out}, where
            )
            if where and (ROWS not in ids or set(ids) <= {ROWS, -1}):  # Or no row gets the NaN.
                self.slots["last_step"][self.written] = self.step
                self.step += 1
                self.changed[self.written], self.written = self.step, np.zeros(ROWS, bool)
                grads = reference.gradient((ROWS, WIDTH), ids[:, None], d_out)
                self.weights, self.slots = reference.step(
                    adamw, self.weights, self.slots, *grads, self.step
                )
                self.changed[grads[1]] = self.step

        @stateful.rule(ids=some_ids, seed=seeds)
        def write(self, ids, seed):
            self.tables = set_rows(self.tables, ids, rows := normal(4, WIDTH, seed=seed))
            for i, row in zip(ids, rows, strict=True):
                self.weights[i : i + 1], self.written[i : i + 1] = row, True

        @stateful.rule(ids=some_ids)
        def reset(self, ids):
            self.tables, self.state = reset_to_sevens(self.tables, self.state, ids)
            ids = ids[(ids >= 0) & (ids < ROWS)]
            self.weights[ids], self.changed[ids] = 7, self.step + 1
            for name, slot in self.slots.items():
                slot[ids] = {"last_step": self.step, "own_step": 1}.get(name, 0)

        @stateful.rule()
        def checkpoint(self):
            snx.save(tmp_path, (self.tables, self.state))
            self.tables, self.state = snx.restore(tmp_path, start)

        @stateful.invariant()
        def agrees(self):
            found = self.tables.get_rows("t", np.arange(ROWS)), self.state.get_slots("t")
            slots = {name: self.slots[name] for name in ("momentum", "velocity", "last_step")}
            assert_close(found, (self.weights, slots), 1e-4)
            assert_close(self.tables.get_table("a"), normal(ROWS, WIDTH), 0)
            for since in {self.step // 2, self.step}:
                changed = self.state.changed_rows("t", since=since)
                assert changed.tolist() == np.flatnonzero(self.changed > since).tolist()

    settings = hypothesis.settings(max_examples=6, stateful_step_count=15)
    stateful.run_state_machine_as_test(Machine, settings=settings)


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_rows_move_bit_for_bit(backend, dtype):
    table = np.tile(np.float32([0, 255]), (70, 1))
    rows = np.float32([[1, 256], [-0.0, 255], [3, 258]])
    tables = init(holding(table, None, "a"), holding(table, None), backend=backend)[0].astype(dtype)
    before = np.asarray(tables.get_table("t"))
    tables = set_rows(tables, np.array([69, 3, 69, -1, 70]), rows[[2, 1, 0, 2, 2]])
    expected = before.copy()
    expected[[69, 3]] = rows[:2]
    assert_close((tables.get_table("t"), tables.get_table("a")), (expected, before), 1e-6)
    found = np.asarray(tables.get_rows("t", [[3, -1]]))
    assert found.dtype == before.dtype and np.signbit(found[0, 0, 0]) == (dtype != "int8")
    assert_close(found, [[[0, 255], [0, 0]]])


def test_writes_are_in_place_and_checked():
    tables, state = init(feature(rows=10**5, optimizer=ADAGRAD))
    snx.assert_in_place(set_rows, tables, np.arange(3), np.ones((3, 4)))
    for use, message in [
        (lambda: tables.set_rows("t", [10**5], np.ones((1, 4))), "outside table"),
        (lambda: tables.set_rows("t", [1], np.ones(4)), r"need values of shape \(1, 4\)"),
        (lambda: state.set_slots("t", {"momentum": 1}), "names \\['accumulator'\\]"),
        (lambda: state.changed_rows("t", since=0), "track_changes=True"),
        (lambda: state.update(tables, tables, {"x": True}), "where: unknown table 'x'"),
        (lambda: state.update(tables, tables, rate_scale={"x": 2.0}), "unknown table 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()


@pytest.mark.parametrize("explicit", [False, True])
def test_rows_and_slots_on_a_mesh(explicit):
    mesh = mesh_of(2, 2, explicit=explicit)
    tables, state = init(feature(optimizer=OPTIMIZERS["rowwise"][0]), mesh=mesh, axis_name="x")
    state = state.set_slots("t", {"accumulator": np.arange(20)})
    state = state.set_slots("t", {"accumulator": [50.0]}, [3])
    assert_close(state.get_slots("t", [3, 19, -1]), {"accumulator": [50, 19, 0]})

    def swap(tables, ids, rows):
        return tables.set_rows("t", ids, rows), tables.get_rows("t", ids)

    specs, ids = (tables.partition_specs(), jax.P(("data", "x"))), np.array([7, 2, 7, 10])
    mapped = jax.shard_map(swap, mesh=mesh, in_specs=(*specs, specs[1]), out_specs=specs)
    new, old = jax.jit(mapped)(
        tables, *jax.device_put((ids, normal(4, 4)), jax.NamedSharding(mesh, specs[1]))
    )
    assert_close(old, np.asarray(tables.get_table("t"))[ids], 0)
    assert_close(new.get_rows("t", [7, 2, 10]), normal(4, 4)[[2, 1, 3]], 0)


@pytest.mark.parametrize("optimizer", ["nesterov", "ftrl", "f2a"])
def test_a_reset_row_is_like_one_never_touched(optimizer):
    both = init(holding(np.full((3, 2), 7.0), OPTIMIZERS[optimizer][0]))
    for _ in range(3):
        both = train(*both, {"t": np.array([0, 0])}, {"t": normal(2, 2)})[:2]
    both = reset_to_sevens(*both, np.array([0]))
    tables, state, _ = train(*both, {"t": np.array([0, 1])}, {"t": np.ones((2, 2), np.float32)})
    for x in (tables.get_table("t"), *state.get_slots("t").values()):
        assert_close(x[0], x[1], 0)


def test_a_copy_follows_by_changed_rows():
    def make():
        options = {"param_dtype": jnp.bfloat16, "track_changes": True, "rngs": nnx.Rngs(0)}
        return nnx.Dict(item=snx.Embed(50, 4, optimizer=OPTIMIZERS["ftrl"][0], **options))

    model, copy = make(), make()
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    for loss, count in [
        (lambda m: m.item([4, 9]).sum() / 50, 3),
        (lambda m: m.item.get_table().sum(), 50),
    ]:
        since = optimizer.step[...]
        optimizer.reset_rows(model, "item", [20], KEY)
        optimizer.update(model, snx.grad(lambda m: m.item([30]).sum())(model), where=False)
        optimizer.update(model, snx.grad(loss)(model))
        ids = optimizer.changed_rows("item", since=since)
        copy.item.set_rows(ids, model.item.get_rows(ids))
        assert len(ids) == count
        assert (
            np.asarray(copy.item.get_table()).tobytes()
            == np.asarray(model.item.get_table()).tobytes()
        )


@every_backend
@pytest.mark.parametrize("catch_up", [True, False])
def test_adamw_on_every_row_is_optax(backend, catch_up):
    rate, table = optax.linear_schedule(0.1, 0.01, 5), normal(4, 5)
    spec = snx.AdamWOptimizerSpec(rate, weight_decay=0.3, catch_up=catch_up)
    tx = optax.adamw(rate, weight_decay=0.3)
    both, tx_state = init(holding(table, spec), backend=backend), tx.init(table)
    for seed in range(4):
        both = train(*both, {"t": np.arange(4)}, {"t": (grad := normal(4, 5, seed=seed))})[:2]
        updates, tx_state = tx.update(grad, tx_state, table)
        table = optax.apply_updates(table, updates)
    assert_close(both[0].get_table("t"), table)


@pytest.mark.parametrize("decay, steps, left", [(0.1, 10, 0.9**10), (1e-8, 10**7, np.exp(-0.1))])
def test_a_rare_row_catches_up(decay, steps, left):
    spec = snx.AdamWOptimizerSpec(1.0, weight_decay=decay, catch_up=True)
    tables, state = init(holding(np.ones((2, 1)), spec))
    state = jax.tree.map(lambda x: x if x.ndim else x + steps - 1, state)
    tables = jax.tree.map_with_path(  # The tables know the step of their last update too.
        lambda path, x: x + (steps - 1) * ("updated_at" in jax.tree_util.keystr(path)), tables
    )
    assert_close(
        train(tables, state, {"t": np.array([1])}, {"t": np.zeros((1, 1))})[0].get_table("t"),
        [[1], [left]],
    )


@pytest.mark.parametrize("rule", [snx.AdamWOptimizerSpec, snx.FTRLOptimizerSpec])
def test_a_scaled_rate_is_another_rate(rule):
    ids, d_out, found = {"t": [1]}, {"t": np.ones((1, 4))}, []
    for rate, scale in [(0.4, 0.25), (0.1, 1.0)]:
        tables, state = init(feature(optimizer=rule(rate)))
        found.append(
            state.update(tables, tables.grad(ids, d_out), rate_scale=scale)[0].get_table("t")
        )
    assert_close(*found)


def test_a_rate_that_cannot_be_scaled_raises():
    class Fixed(snx.SGDOptimizerSpec):
        def get_hyperparameters(self, step=None):
            return (jnp.float32(self.learning_rate),)

    tables, state = init(feature(optimizer=Fixed(0.1)))
    with pytest.raises(ValueError, match="call self.get_learning_rate"):
        state.update(tables, tables, rate_scale=0.5)


def test_controls_by_table_need_no_recompiling():
    zeros, traces = np.zeros((2, 1)), []
    model = nnx.Dict(
        item=snx.Embed.from_weights(zeros, optimizer=SGD),
        rest=snx.EmbedCollection([holding(zeros, name=name) for name in "ab"], rngs=nnx.Rngs(0)),
        bias=nnx.Param(jnp.zeros(())),
    )
    optimizer = snx.Optimizer(model, optax.sgd(1.0))

    def loss(m):
        return m.item([1]).sum() + sum(m.rest({"a": [1], "b": [1]}).values()).sum() + m.bias[...]

    @nnx.jit
    def step(model, optimizer, flag, scale):
        traces.append(None)
        grads = snx.grad(loss)(model)
        optimizer.update(model, grads, {"item": flag, "a": flag}, rate_scale={"a": scale})

    step(model, optimizer, True, 3.0)
    step(model, optimizer, False, 5.0)
    found = model.item.get_rows(1), model.rest.get_rows("a", 1), model.rest.get_rows("b", 1)
    assert_close((*found, model.bias[...], optimizer.step[...]), ([-0.1], [-0.3], [-0.2], -2, 2))
    assert len(traces) == 1
    with pytest.raises(ValueError, match=r"Unknown table 'embedding'.*\['item', 'a', 'b'\]"):
        optimizer.get_slots("embedding")


def test_a_train_state_has_the_same_methods():
    params = {"tables": init(holding(np.zeros((3, 1)), ADAGRAD, track_changes=True))[0]}
    state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0))
    state = state.set_slots("t", {"accumulator": [[3.0]]}, [1])
    state = state.reset_rows("t", [2], KEY, initializer=jax.nn.initializers.ones)
    grads = snx.grad(lambda p: p["tables"]({"t": [1]})["t"].sum())(state.params)
    state = state.apply_gradients(grads=grads, rate_scale={"t": 10.0})
    assert_close(state.params["tables"].get_table("t"), [[0], [-0.5], [1]])
    assert (
        state.changed_rows("t", 0).tolist() == [1, 2]
        and state.get_slots("t", 1)["accumulator"] == 4
    )


@pytest.mark.parametrize("backend, shards", [("cpu", None), ("xla", None), ("cpu", 3)])
def test_stats(backend, shards):
    features = feature("a", 300, 5), feature("b", 9, 8), feature("unused")
    tables, _ = init(*features, backend=backend, mesh=shards and mesh_of(shards))
    ids = {"a": random_ids(320, 900, 3), "b": random_ids(9, 6, 1)}
    d_out = {"a": normal(900, 5), "b": normal(6, 8)}
    found = jax.jit(lambda ids: snx.stats(tables.grad(ids, d_out)))(ids)
    assert_close(found.pop("unused"), dict.fromkeys(["ids", "rows", "invalid_ids", "norm"], 0))
    for name, shape in [("a", (300, 5)), ("b", (9, 8))]:
        dense, touched = reference.gradient(shape, ids[name], d_out[name])
        invalid = (ids[name] >= shape[0]).sum()
        counts = {
            "ids": (ids[name] >= 0).sum() - invalid,
            "rows": touched.sum(),
            "invalid_ids": invalid,
        }
        assert_close(found[name], counts | {"norm": np.linalg.norm(dense)})


@pytest.mark.parametrize("backend, sort", [("xla", " sort("), ("cpu", '"sparse_nnx_sort"')])
def test_stats_share_the_sort_and_profiles_name_the_table(backend, sort):
    def step(tables, state, ids):
        out, pullback = tables.vjp(ids)
        return state.update(tables, grad := pullback(out)), snx.stats(grad)

    both = init(feature(), backend=backend)
    text = jax.jit(step).lower(*both, {"t": random_ids(20, 9, 2)}).compile().as_text()
    assert text.count(sort) == 1 and "lookup[t:20x4]" in text and "update[t:20x4]" in text
