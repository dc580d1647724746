"""A server that gets only deltas, against its trainer."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.checkpoint import applying, files
from tests.helpers import (
    ADAGRAD,
    ADAM,
    ROOT,
    SGD,
    assert_close,
    feature,
    holding,
    init,
    mesh_of,
    normal,
)


def make(rule=ADAGRAD, capacity=60, **options):
    tracked = {"optimizer": rule, "track_changes": True}
    features = [
        feature("user", capacity, 4, keyed=True, **tracked),
        feature("item", 300, 4, **tracked),
        feature("frozen", 9, 3, None, track_changes=True),
    ]
    return nnx.Dict(
        tables=snx.EmbedCollection(features, rngs=nnx.Rngs(0), **options),
        head=nnx.Linear(4, 1, rngs=nnx.Rngs(0)),
    )


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, inputs, where):
    optimizer.admit(model.tables, inputs)
    loss = snx.grad(lambda m: sum(m.head(x).sum() for x in m.tables(inputs).values()))
    optimizer.update(model, loss(model), where)


def seen_by_users(model, keys):
    tables = model.tables
    rows = [tables.get_table("item"), tables.get_table("frozen"), tables({"user": keys})["user"]]
    return jax.device_get((rows, tables.find("user", keys), model.head.kernel[...]))


@pytest.mark.once
def test_thirty_days(tmp_path):
    rng, everyone = np.random.default_rng(0), snx.as_keys(np.arange(400) * 2**35)
    model = make(mesh=mesh_of(2))
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    snx.save(tmp_path / "start", model)
    same, since = snx.restore(tmp_path / "start", nnx.eval_shape(make)), 0
    small = snx.restore(tmp_path / "start", make())
    small.tables = small.tables.astype(jnp.int8)
    for day in range(30):
        for _ in range(day % 3):
            inputs = {
                "user": everyone[rng.integers(8 * day, 8 * day + 50, 16)],
                "item": rng.integers(-1, 300, 16),
            }
            step(model, optimizer, inputs, rng.random() < 0.8)
        if day % 4 == 1:
            optimizer.evict(model, "user", older_than=2)
        if day % 5 == 2:
            model.tables.set_rows("item", [day], normal(1, 4, seed=day))
            model.tables.set_rows("frozen", [day % 9], normal(1, 3, seed=day))
            model.tables.assign("user", [day, day + 1], [(399 - day) * 2**35, -1])
        if day == 20:  # A warm start, with another rule and a smaller capacity.
            snx.save(tmp_path / "day", (model, optimizer))
            like = make(ADAM, 30, mesh=mesh_of(2))
            model, optimizer = snx.restore(
                tmp_path / "day", (like, snx.Optimizer(like, optax.sgd(0.1))), strict=False
            )
        reached = snx.save_delta(path := tmp_path / str(day), model, optimizer, since=since)
        (same, at), (small, _) = (snx.apply_delta(path, x, at=since) for x in (same, small))
        assert at == reached == optimizer.step[...]
        since, expected = reached, seen_by_users(model, everyone)
        jax.tree.map(np.testing.assert_array_equal, seen_by_users(same, everyone), expected)
        for found, rows in zip(seen_by_users(small, everyone)[0], expected[0], strict=True):
            assert (np.abs(found - rows) <= np.ptp(rows, axis=1)[:, None] / 509.9).all()


def trained(ids, rows=20_000, offset=0):
    tables, state = init(
        feature(
            "t",
            rows,
            4,
            snx.SGDOptimizerSpec(1.0),
            track_changes=True,
            initializer=snx.RowIdInitializer(offset),
        )
    )
    return state.update(tables, tables.grad({"t": ids}, {"t": np.ones((len(ids), 4))}))


def test_a_delta_costs_what_changed_and_compiles_little(tmp_path):
    served, programs = trained(np.full(1000, -1))[0], applying._write._cache_size()
    for count in (1, 30, 255, 300, 999):
        ids = np.pad(np.arange(count), (0, 1000 - count), constant_values=-1)
        snx.save_delta(path := tmp_path / str(count), *trained(ids), since=0)
        assert sum(x.stat().st_size for x in path.glob("data-*/*")) == 20 * count + 16
        served, _ = snx.apply_delta(path, served, at=0)
        assert served.get_rows("t", [count - 1, count])[:, 0].tolist() == [count - 2, count]
    assert applying._write._cache_size() - programs <= 2


def test_a_bad_delta_leaves_the_server_as_it_was(tmp_path):
    tables, state = trained(np.array([1, 2]))
    served = trained(np.array([-1, -1]))[0].astype(jnp.int8)
    before, good = np.asarray(served.get_table("t")), tmp_path / "good"
    snx.save_delta(good, tables, state, since=0)
    snx.save_delta(tmp_path / "later", tables, state, since=1)
    snx.save_delta(tmp_path / "other", *trained(np.array([1, 2]), offset=1), since=0)
    snx.save_delta(tmp_path / "larger", *trained(np.array([1, 2]), 20_001), since=0)
    snx.save(tmp_path / "whole", tables)
    cases = [
        ("later", 0, "stands at 0. Apply the deltas before"),
        ("good", 2, "Skip it"),
        ("other", 0, "would not equal the trainer.*restore the server"),
        ("larger", 0, "20,001 x 4"),
        ("whole", 0, "not a delta"),
    ]
    for i, file in enumerate(x for x in good.rglob("*") if x.is_file()):
        data = file.read_bytes()
        for kind, damaged in (
            ("cut", data[:-3]),
            ("flipped", data[:9] + bytes([data[9] ^ 1]) + data[10:]),
        ):
            (shutil.copytree(good, tmp_path / f"{kind}{i}") / file.relative_to(good)).write_bytes(
                damaged
            )
            cases.append((f"{kind}{i}", 0, "truncated|corrupt"))
    for name, at, message in cases:
        with pytest.raises(ValueError, match=message):
            snx.apply_delta(tmp_path / name, served, at=at)
        np.testing.assert_array_equal(served.get_table("t"), before)
    with pytest.raises(ValueError, match="does not hold table 'new'.*restore the server from"):
        snx.apply_delta(good, init(feature("new"))[0], at=0)
    with pytest.raises(ValueError, match="holds a delta"):
        snx.restore(good, tables)


def test_what_save_delta_refuses(tmp_path, monkeypatch):
    both = trained(np.array([1, 2]))
    snx.save(tmp_path / "whole", both)
    with pytest.raises(FileExistsError, match="holds a checkpoint, which a delta would replace"):
        snx.save_delta(tmp_path / "whole", *both, since=0)
    with pytest.raises(ValueError, match="track_changes=True"):
        snx.save_delta(tmp_path / "d", *init(feature()), since=0)
    with pytest.raises(ValueError, match="since=2 is no step"):
        snx.save_delta(tmp_path / "d", *both, since=2)
    with pytest.raises(ValueError, match="the whole model"):
        snx.save_delta(
            tmp_path / "d", (model := make()).tables, snx.Optimizer(model, optax.sgd(0.1)), since=0
        )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "manifest_text", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        patch.setattr("sparse_nnx.checkpoint.folder._tidy", lambda *_, **__: None)  # As if killed.
        snx.save_delta(tmp_path / "d", *both, since=0)
    with pytest.raises(FileNotFoundError):
        snx.apply_delta(tmp_path / "d", both[0], at=0)
    assert snx.save_delta(tmp_path / "d", *both, since=0) == 1


def test_a_train_state_and_a_part_of_its_parameters(tmp_path):
    def params():
        return {
            "items": init(holding(np.zeros((3, 1)), track_changes=True))[0],
            "bias": jnp.zeros(()),
        }

    state = snx.linen.TrainState.create(apply_fn=None, params=params(), tx=optax.sgd(1.0))
    state = state.apply_gradients(
        grads=snx.grad(lambda p: p["items"]({"t": [2]})["t"].sum() + p["bias"])(state.params)
    )
    snx.save_delta(tmp_path, state.params, state, since=0)
    assert snx.apply_delta(tmp_path, params(), at=0)[0]["bias"] == -1
    assert_close(
        snx.apply_delta(tmp_path, params()["items"], at=0)[0].get_table("t"),
        [[0], [0], [-SGD.learning_rate]],
    )


def fixture_tables(**options):
    zeros = nnx.initializers.zeros
    return init(
        feature("k", 8, 2, keyed=True, track_changes=True, initializer=zeros),
        feature("p", 9, 2, track_changes=True, initializer=zeros, dtype=jnp.bfloat16),
        **options,
    )


@pytest.mark.parametrize("version", ["delta-v1", "delta-v2"])
def test_every_version_opens(version):
    """Two devices saved it, after giving rows 5 and 2 the keys 2^40 and 7."""
    like = {"tables": fixture_tables()[0], "scale": jnp.zeros(2)}
    served, step = snx.apply_delta(ROOT / "tests" / "checkpoints" / version, like, at=0)
    assert served["tables"]({"k": snx.as_keys([2**40, 7, 8])})["k"].tolist() == [
        [1, 2],
        [3, 4],
        [0, 0],
    ]
    assert served["tables"].get_rows("p", [8, 1, 0]).tolist() == [[0.5, -1], [2, 3], [0, 0]]
    assert (step, served["scale"].tolist()) == (0, [0.25, 4])


def tracked(rule=SGD, value=1.0, **options):
    return snx.Embed.from_weights(
        np.full((8, 2), value), optimizer=rule, track_changes=True, **options
    )


def train_row(model, optimizer, row, slope=1.0):
    optimizer.update(model, snx.grad(lambda m: slope * m([row]).sum())(model))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int8])
def test_a_trainer_that_resumed_and_went_another_way_is_found_out(tmp_path, dtype):
    both = (model := tracked()), snx.Optimizer(model, optax.sgd(0.1))
    train_row(*both, 0)
    snx.save(tmp_path / "step 1", both)
    train_row(*both, 1, 100.0)
    served = nnx.clone(model).astype(dtype)
    for row in (2, 1):  # The second run repeats the lost step.
        resumed = snx.restore(tmp_path / "step 1", both)
        train_row(*resumed, row, 100.0)
        train_row(*resumed, 3)
        for since in (1, 2):
            snx.save_delta(path := tmp_path / f"{row} {since}", *resumed, since=since)
            if row == 1:
                served, _ = snx.apply_delta(path, served, at=2)
                assert_close(served.get_table(), resumed[0].get_table())
                continue
            with pytest.raises(ValueError, match="would not equal.*resumed from an older"):
                snx.apply_delta(path, served, at=2)
            assert_close(served.get_table(), model.get_table())


def test_a_delta_that_comes_again_undoes_no_later_write(tmp_path):
    both, served = ((model := tracked()), snx.Optimizer(model, optax.sgd(0.1))), tracked()
    optimizer = both[1]
    optimizer.update(model, snx.grad(lambda m: m([0, 1, 2]).sum())(model))
    snx.save_delta(tmp_path / "a", *both, since=0)
    model.set_rows([1], np.zeros((1, 2)))
    snx.save_delta(tmp_path / "b", *both, since=1)
    for name, at in ("a", 0), ("b", 1), ("b", 1):
        served, _ = snx.apply_delta(tmp_path / name, served, at=at)
    snx.save(tmp_path / "whole", model)
    for copy in served, snx.restore(tmp_path / "whole", model):
        with pytest.raises(ValueError, match="newer than the delta"):
            snx.apply_delta(tmp_path / "a", copy, at=1)
        assert_close(copy.get_table(), model.get_table(), 0)


@pytest.mark.parametrize("how, shards", [("update", None), ("restore", 2), ("ema", None)])
def test_weights_from_elsewhere_count_as_written(tmp_path, how, shards):
    model, served = tracked(mesh=shards and mesh_of(shards)), tracked()
    optimizer, ema = snx.Optimizer(model, optax.sgd(0.1)), nnx.EMA(model, 0.5)
    snx.save(tmp_path / "best", model)
    best = jax.tree.map(jnp.copy, nnx.state(model))
    for day in range(3):
        train_row(model, optimizer, day)
        ema.update(model)
        if day == 1 and how != "ema":
            nnx.update(
                model, best if how == "update" else nnx.state(snx.restore(tmp_path / "best", model))
            )
            assert len(optimizer.changed_rows("embedding", 2, model=model)) == 8
        shipped = ema.apply_to(model) if how == "ema" else model
        snx.save_delta(tmp_path / str(day), shipped, optimizer, since=day)
        served, _ = snx.apply_delta(tmp_path / str(day), served, at=day)
        assert_close(served.get_table(), shipped.get_table(), 0)
    snx.save(tmp_path / "end", (model, optimizer))
    train_row(*(resumed := snx.restore(tmp_path / "end", (model, optimizer))), 5)
    assert resumed[1].changed_rows("embedding", 3).tolist() == [5]


def test_loaded_weights_get_no_decay_for_the_time_before():
    rule = snx.AdamWOptimizerSpec(0.1, weight_decay=0.5, catch_up=True)
    optimizer = snx.Optimizer(model := tracked(rule), optax.sgd(0.1))
    for _ in range(3):
        train_row(model, optimizer, 1)
    nnx.update(model, nnx.state(tracked(rule, 2.0)))
    train_row(model, optimizer, 2, 0.0)
    assert_close(model(2), [1.9, 1.9])


def test_values_that_are_not_finite_are_not_shipped(tmp_path):
    model = make()
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    model.tables.assign("user", [3], [2**40])
    model.tables.set_rows("user", [3], np.full((1, 4), np.inf))
    with pytest.raises(ValueError, match=f"Row 3, of key {2**40}, in table 'user' is not finite"):
        snx.save_delta(tmp_path, model, optimizer, since=0)
    optimizer.reset_rows(model, "user", [3], jax.random.key(0))
    model.head.bias[...] = jnp.full(1, jnp.nan)
    with pytest.raises(ValueError, match="'head/bias' is not finite"):
        snx.save_delta(tmp_path, model, optimizer, since=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "trainer, server",
    [("float32", "bfloat16"), ("bfloat16", "float32"), ("bfloat16", "int4"), ("int4", "int4")],
)
def test_a_frozen_table_is_proved_in_any_type(tmp_path, trainer, server):
    levels = np.arange(16.0) + np.arange(3)[:, None]  # Exact in every type.
    model = snx.Embed.from_weights(levels, optimizer=None, param_dtype=trainer)
    optimizer, served = snx.Optimizer(model, optax.sgd(0.1)), model.astype(server)
    model.set_rows([1], levels[:1] + 20)
    snx.save_delta(tmp_path / "edit", model, optimizer, since=0)
    served, _ = snx.apply_delta(tmp_path / "edit", served, at=0)
    assert_close(served.get_rows([0, 1]).astype("float32"), levels[:1] + [[0], [20]])
    optimizer.update(model, {})
    snx.save_delta(tmp_path / "idle", model, optimizer, since=1)
    assert not list((tmp_path / "idle").glob("data-*/*"))
    served.set_rows([2], levels[:1])
    with pytest.raises(ValueError, match="would not equal the trainer's"):
        snx.apply_delta(tmp_path / "idle", served, at=1)


def test_a_rounded_copy_without_its_sources_is_refused(tmp_path):
    model = snx.Embed(8, 2, optimizer=None, rngs=nnx.Rngs(0))
    snx.save_delta(tmp_path, model, snx.Optimizer(model, optax.sgd(0.1)), since=0)
    drawn = snx.Embed(8, 2, optimizer=None, param_dtype=jnp.int8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="what its rows were rounded from.*new checkpoint"):
        snx.apply_delta(tmp_path, drawn, at=0)


def test_another_optimizers_table_is_sent_whole_unless_that_one_is_given(tmp_path):
    def new():
        return nnx.Dict(a=tracked(), b=tracked())

    model = new()
    filters = [nnx.All(nnx.Param, nnx.PathContains(name)) for name in "ab"]
    optimizers = [snx.Optimizer(model, optax.sgd(0.1), wrt=wrt) for wrt in filters]
    for optimizer, wrt in zip(optimizers, filters, strict=True):
        loss = snx.grad(lambda m: (m.a([1]) + m.b([2])).sum(), argnums=nnx.DiffState(0, wrt))
        optimizer.update(model, loss(model))
    for given, rows in (optimizers[0], 1 + 8), (optimizers, 1 + 1):
        snx.save_delta(tmp_path, model, given, since=0)
        assert sum(x.stat().st_size for x in tmp_path.glob("data-*/*")) == 12 * rows + 32
        assert_close(
            snx.apply_delta(tmp_path, new(), at=0)[0].b.get_table(), model.b.get_table(), 0
        )


def test_a_first_delta_compiles_as_much_for_many_tables_as_for_one(tmp_path):
    def compilations(count):
        fields = {"keyed": True, "track_changes": True}
        features = [feature(f"t{i}", 70 + 33 * i, 3, **fields) for i in range(count)]
        (tables, state), served = init(*features), init(*features)[0]
        for i in range(count):
            tables = tables.assign(f"t{i}", [69 + 33 * i, i], [7, 8])
        snx.save_delta(tmp_path, tables, state, since=0)
        before = [x._cache_size() for x in programs]
        served, _ = snx.apply_delta(tmp_path, served, at=0)
        assert all(served.find(f"t{i}", [7, 8]).tolist() == [69 + 33 * i, i] for i in range(count))
        return [x._cache_size() - n for x, n in zip(programs, before, strict=True)]

    programs = applying._write, applying._change_of_digest
    assert compilations(3) == [1, 1]
