"""What an optimizer learns of writes, loads, erasures and another step count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import ADAGRAD, ADAM, SGD, assert_close, feature, holding, init, mesh_of

TX = optax.sgd(1.0)
FTRL = snx.FTRLOptimizerSpec(0.5, l1_regularization_strength=0.1, l2_regularization_strength=0.2)
CATCH_UP = snx.AdamWOptimizerSpec(0.1, weight_decay=1.0, catch_up=True)
FIVES = np.full((4, 2), 5.0)


@nnx.jit
def step(model, optimizer, ids, slope=1.0, rate_scale=1.0):
    loss, grads = snx.value_and_grad(lambda m: slope * m(ids).sum())(model)
    optimizer.update(model, grads, rate_scale=rate_scale)
    return loss


def with_optimizer(model):
    return model, snx.Optimizer(model, TX)


def keyed(rule, **options):
    return with_optimizer(snx.KeyedEmbed(4, 2, optimizer=rule, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize("rule, shards", [(FTRL, None), (ADAM, 2)])
def test_an_erased_key_leaves_nothing_in_the_slots(rule, shards, tmp_path):
    model, optimizer = both = keyed(rule, mesh=shards and mesh_of(shards))
    initial, keys = optimizer.get_slots("embedding", [0]), snx.as_keys([1001, 1002])
    optimizer.admit(model, keys)
    step(*both, keys)
    erased, kept = model.find(keys).reshape(2, 1)
    trained = optimizer.get_slots("embedding", kept)
    model.assign(erased, [-1])

    snx.save(tmp_path, both)
    saved = snx.restore(tmp_path, both)[1]
    assert_close(saved.get_slots("embedding", erased), initial, 0)
    assert_close(saved.get_slots("embedding", kept), trained, 0)

    model.assign(erased, [2002])
    step(*both, snx.as_keys([2002, -1]), 0.0)
    assert not model([2002]).any()
    assert_close(optimizer.get_slots("embedding", kept), trained, 0)


def test_slots_that_are_imported_with_their_keys_stay():
    model, optimizer = both = keyed(ADAGRAD)
    optimizer.set_slots("embedding", {"accumulator": FIVES})
    model.assign([0, 1, 2, 3], [10, 11, 12, 13])
    step(*both, snx.as_keys([10, -1]), 0.0)
    assert_close(optimizer.get_slots("embedding")["accumulator"], FIVES, 0)


def test_loaded_keys_get_no_other_keys_slots():
    (model, optimizer), (other, its_optimizer) = keyed(ADAGRAD), keyed(ADAGRAD)
    for each, keys in ((model, optimizer), [1, 2]), ((other, its_optimizer), [1, 3]):
        each[0].assign([0, 1], keys)
        step(*each, snx.as_keys(keys))
    nnx.update(model, nnx.state(other))
    step(model, optimizer, snx.as_keys([1, 3]), 0.0)
    assert_close(optimizer.get_slots("embedding", [0, 1])["accumulator"][:, 0], [1.1, 0.1])


@pytest.mark.parametrize("how", ["restore", "warm start", "update", "set_rows", "rate 0"])
def test_ftrl_keeps_rows_that_were_loaded(how, tmp_path):
    model, optimizer = with_optimizer(snx.Embed(4, 2, optimizer=FTRL, rngs=nnx.Rngs(0)))
    source = with_optimizer(snx.Embed.from_weights(FIVES, optimizer=ADAGRAD))
    snx.save(tmp_path, source)
    if how == "restore":
        model, optimizer = with_optimizer(snx.restore(tmp_path, model))
    elif how == "warm start":
        model, optimizer = snx.restore(tmp_path, (model, optimizer), strict=False)
    elif how == "update":
        nnx.update(model, nnx.state(source[0]))
    else:
        model.set_rows([0], FIVES[:1])
    step(model, optimizer, jnp.array([1]), 1e-6, 0.0 if how == "rate 0" else 1.0)
    step(model, optimizer, jnp.array([0]), 1e-6, 1.0)
    assert_close(model.get_rows([0]), FIVES[:1], 1e-4)


@pytest.mark.parametrize("how", ["set_step", "assignment"])
def test_imported_moments_go_on_from_their_step(how):
    """With converged moments and a constant gradient, Adam moves a weight by its rate."""
    rule = snx.AdamOptimizerSpec(0.01)
    model, optimizer = both = with_optimizer(snx.Embed.from_weights(FIVES, optimizer=rule))
    optimizer.set_slots("embedding", {"momentum": FIVES / 5, "velocity": FIVES / 5})
    if how == "set_step":
        optimizer.set_step(100_000)
    else:
        optimizer.step[...] = 100_000
    step(*both, jnp.array([0]))
    assert_close(model.get_rows([0]), FIVES[:1] - 0.01)
    assert optimizer.step[...] == optimizer.tables["embedding"].get_value().step == 100_001


@pytest.mark.parametrize("new_step", [0, 1000])
def test_no_time_passes_when_the_step_is_set(new_step):
    """Each step multiplies a row by 0.9, also one that is touched only later."""
    tables = init(holding(FIVES, CATCH_UP))[0]
    state = snx.linen.TrainState.create(apply_fn=None, params=tables, tx=TX)
    for ids in [0], [0], None, [1]:
        if ids is None:
            state = state.set_step(new_step)
        else:
            grads = state.params.grad({"t": ids}, {"t": np.zeros((1, 2))})
            state = state.apply_gradients(grads=grads)
    assert state.step == new_step + 1
    assert_close(state.params.get_rows("t", [1]), FIVES[:1] * 0.9**3)
    for bad, error in (-1, ValueError), (2**31, ValueError), (1.5, TypeError):
        with pytest.raises(error, match="set_step: step must be"):
            state.set_step(bad)


@pytest.mark.parametrize("how", ["untracked", "later", "same step", "same ids", "step 0"])
def test_weights_from_elsewhere_are_listed(how):
    def trained(steps, row=1, slope=1.0, value=5.0, track=True):
        weights = np.full((4, 2), value)
        both = with_optimizer(snx.Embed.from_weights(weights, optimizer=SGD, track_changes=track))
        for _ in range(steps):
            step(*both, jnp.array([row]), slope)
        return both

    steps = 0 if how in ("later", "step 0") else 2
    model, optimizer = trained(steps)
    nnx.update(model, nnx.state(trained(steps)[0]))
    assert not len(optimizer.changed_rows("embedding", steps, model=model))
    other = {
        "untracked": lambda: trained(2, track=False),
        "later": lambda: trained(1),
        "same step": lambda: trained(2, row=2),
        "same ids": lambda: trained(2, slope=2.0),
        "step 0": lambda: trained(0, value=6.0),
    }[how]()[0]
    nnx.update(model, nnx.state(other))
    assert len(optimizer.changed_rows("embedding", steps, model=model)) == 4
    step(model, optimizer, jnp.array([1]), 1.0)
    assert [len(optimizer.changed_rows("embedding", steps + i)) for i in (0, 1)] == [4, 0]


@pytest.mark.parametrize(
    "options", [{"optimizer": SGD, "track_changes": True}, {"optimizer": CATCH_UP}]
)
def test_the_ledger_adds_nothing_to_a_norm(options):
    model, _ = both = with_optimizer(snx.Embed.from_weights(0 * FIVES, **options))
    step(*both, jnp.array([1]), 0.0)
    model.set_rows([2], np.zeros((1, 2)))
    leaves = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert sum((x**2).sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)) == 0


def test_a_table_without_keys_gives_nan_whatever_was_compiled_before():
    keys, used, empty = snx.as_keys([1, 2]), keyed(ADAGRAD), keyed(ADAGRAD)
    used[1].admit(used[0], keys)
    assert np.isfinite(step(*used, keys)) and np.isnan(step(*empty, keys))
    assert empty[1].step[...] == 0 and not jax.jit(lambda m: m(keys))(empty[0]).any()
    tables, _ = init(feature(keyed=True))
    assert np.isnan(jax.jit(lambda x: x.vjp({"t": keys})[0]["t"])(tables)).all()


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
def test_look_alike_modules_keep_their_graphdef_and_their_own_slots(seeds):
    modules = (snx.KeyedEmbed(1, 2, optimizer=ADAGRAD, rngs=nnx.Rngs(seed)) for seed in seeds)
    model = nnx.Dict(dict(zip("ab", modules, strict=True)))
    graphdef, optimizer = nnx.graphdef(model), snx.Optimizer(model, TX)
    assert nnx.graphdef(model) == graphdef

    @nnx.jit
    def both_step(model, optimizer, a, b):
        optimizer.admit(model["a"], a)
        optimizer.admit(model["b"], b)
        optimizer.update(model, snx.grad(lambda m: (m["a"](a) + m["b"](b)).sum())(model))

    for a in 1, 1, 2, 2:  # The third step makes room for the fourth.
        both_step(model, optimizer, snx.as_keys([a]), snx.as_keys([1]))
    assert_close([optimizer.get_slots(x)["accumulator"][0, 0] for x in "ab"], [1.1, 4.1])


def test_a_warm_start_takes_no_longer_steps_than_a_new_model(tmp_path):
    def make(*names):
        tables = {
            x: snx.Embed.from_weights(FIVES, optimizer=snx.AdamOptimizerSpec(0.1)) for x in names
        }
        model = nnx.Dict(tables=nnx.Dict(tables), **{x: nnx.Param(jnp.zeros(())) for x in names})
        return model, snx.Optimizer(model, optax.adam(lambda count: 0.01 * (count >= 3000)))

    @nnx.jit
    def train(model, optimizer):
        def loss(m):
            return sum(m[x][...] + table([0]).sum() for x, table in m.tables.items())

        optimizer.update(model, snx.grad(loss)(model))

    model, optimizer = make("old")
    optimizer.set_step(3000)
    for state in optimizer.opt_state:
        state.count[...] = 3000
    snx.save(tmp_path, (model, optimizer))
    model, optimizer = snx.restore(tmp_path, make("old", "new"), strict=False)
    for _ in range(10):
        train(model, optimizer)
    assert optimizer.step[...] == 3010
    assert_close([model[x][...] for x in ("old", "new")], [-0.1, -0.1], 1e-4)
    assert_close(model.tables.new([0]), FIVES[:1] - 1, 1e-4)
