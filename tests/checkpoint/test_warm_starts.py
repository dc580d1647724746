"""Yesterday's checkpoint starts today's model, by itself or through Orbax's manager."""

import mmap
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.checkpoint import saving
from tests.helpers import (
    ADAGRAD,
    ADAM,
    assert_close,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    train,
)


def step(both, name, *ids, gradient=1.0):
    return train(*both, {name: np.array(ids)}, {name: np.full((len(ids), 1), gradient)})[:2]


def test_a_table_grows_onto_another_mesh(tmp_path, caplog):
    rule = snx.AdagradOptimizerSpec(1.0, 0.0)
    snx.save(tmp_path, step(init(holding(np.zeros((3, 1)), rule), mesh=mesh_of(2)), "t", 1))
    like = init(holding(np.full((5, 1), 9), rule), mesh=mesh_of(3))
    tables, state = step(snx.restore(tmp_path, like, strict=False), "t", 1)
    assert_close(tables.get_table("t")[:, 0], [0, -1 - 0.5**0.5, 0, 9, 9])
    assert_close(like[0].get_table("t"), np.full((5, 1), 9), 0)
    assert state.step == 2 and caplog.text.count("took the first 3") == 2
    with pytest.raises(ValueError, match="newly initialized model itself"):
        snx.restore(tmp_path, jax.eval_shape(lambda: like), strict=False)


def test_new_rows_count_as_reset(tmp_path):
    rule = snx.AdamWOptimizerSpec(1.0, weight_decay=0.1, catch_up=True)

    def ones(name, rows):
        return holding(np.ones((rows, 1)), rule, name, track_changes=True)

    both = init(ones("t", 2))
    for _ in range(3):
        both = step(both, "t", 0, gradient=0.0)
    snx.save(tmp_path, both)
    both = snx.restore(tmp_path, init(ones("t", 4), ones("new", 2)), strict=False)
    assert both[1].changed_rows("t", since=3).tolist() == [2, 3]
    assert both[1].changed_rows("new", since=3).tolist() == [0, 1]
    tables, _ = step(step(both, "t", 1, 2, gradient=0.0), "new", 0, gradient=0.0)
    assert_close(tables.get_table("t")[:, 0], [0.9**3, 0.9**4, 0.9, 1])
    assert_close(tables.get_table("new")[:, 0], [0.9**2, 1])


def test_another_optimizer_gets_the_weights_alone(tmp_path):
    snx.save(tmp_path, old := step(init(feature("t", 6, 1, ADAGRAD)), "t", 1))
    like = init(holding(np.zeros((4, 1)), ADAM, track_changes=True))
    tables, state = snx.restore(tmp_path, like, strict=False)
    assert_close(tables.get_table("t"), old[0].get_table("t")[:4], 0)
    assert state.step == 1 and not state.get_slots("t")["velocity"].any()
    with pytest.raises(ValueError, match="Keep the width"):
        snx.restore(tmp_path, init(feature("t", 6, 2))[0], strict=False)


@pytest.mark.parametrize("dtype, error", [("bfloat16", 2**-8), ("int8", 0.02)])
def test_another_type(tmp_path, dtype, error):
    snx.save(tmp_path, init(holding(table := normal(9, 20)))[0])
    small = snx.restore(tmp_path, init(feature("t", 9, 20, None, dtype=dtype))[0], strict=False)
    assert_close(small.get_table("t").astype("float32"), table, error)
    snx.save(tmp_path, small)
    back = snx.restore(tmp_path, init(feature("t", 9, 20))[0], strict=False)
    assert_close(back.get_table("t"), small.get_table("t").astype("float32"), 1e-6)


def test_integers_refuse_what_is_not_finite(tmp_path):
    snx.save(tmp_path, init(holding([[np.nan]]))[0])
    with pytest.raises(ValueError, match="not finite"):
        snx.restore(tmp_path, init(feature("t", 1, 1, None, dtype="int8"))[0], strict=False)


def test_a_model_gains_a_feature(tmp_path, caplog):
    def make(seed, *names):
        rngs = nnx.Rngs(seed)
        tables = {name: snx.Embed(5, 2, optimizer=ADAGRAD, rngs=rngs) for name in names}
        model = nnx.Dict(**tables, head=nnx.Linear(2 * len(names), 1, rngs=rngs))
        model.head.bias[...] += seed
        return {"model": model, "optimizer": snx.Optimizer(model, optax.sgd(0.1))}

    snx.save(tmp_path, old := make(1, "user"))
    like = make(2, "user", "tag")["model"]
    new = snx.restore(tmp_path, like, strict=False)
    assert_close(
        (new.user.get_table(), new.tag.get_table(), new.head.kernel[...], new.head.bias[...]),
        (old["model"].user.get_table(), like.tag.get_table(), like.head.kernel[...], [1]),
        0,
    )
    assert len(caplog.records) == 2 and "'tag'" in caplog.text and "head/kernel" in caplog.text


@pytest.mark.parametrize("in_background", [True, False])
def test_the_manager_saves_the_values_of_the_call(tmp_path, monkeypatch, in_background):
    stepped = threading.Event()

    def late(*args, write=saving.write):
        assert not in_background or stepped.wait(60)
        write(*args)

    monkeypatch.setattr(saving, "write", late)
    add_one = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    tree = {"tables": init(holding(np.zeros((3, 1))))[0], "w": jnp.zeros(2)}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=in_background)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for day in range(3):
            stepped.clear()
            data = ocp.args.JsonSave({"position": day})
            manager.save(day, args=ocp.args.Composite(model=snx.SaveArgs(tree), data=data))
            tree = jax.block_until_ready(add_one(tree))
            stepped.set()
            manager.wait_until_finished()
    with ocp.CheckpointManager(tmp_path) as manager:
        like = snx.RestoreArgs(tree | {"new": 5}, strict=False)
        found = manager.restore(2, args=ocp.args.Composite(model=like, data=ocp.args.JsonRestore()))
        assert manager.all_steps() == [1, 2] and found["data"] == {"position": 2}
    found = found["model"]
    assert_close((found["tables"].get_table("t"), found["w"], found["new"]), ([[2]] * 3, [2, 2], 5))
    assert snx.restore(tmp_path / "1" / "model", tree)["w"].tolist() == [1, 1]


def test_a_background_save_gives_its_copy_back_to_the_system(tmp_path, monkeypatch):
    mappings = []

    def watched(folder, contents, hosts, write=saving.write):
        mappings.extend(weakref.ref(fetch().base.base) for fetch in contents.parts.values())
        assert all(isinstance(x(), mmap.mmap) for x in mappings)
        write(folder, contents, hosts)

    monkeypatch.setattr(saving, "write", watched)
    rows = np.random.default_rng(0).integers(256, size=(2048, 20)).astype(np.float32)
    tree = init(holding(rows))[0], jnp.asarray(rows, jnp.bfloat16)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=snx.SaveArgs(tree))
        manager.wait_until_finished()
        assert [x() for x in mappings] == [None, None]
        tables, dense = manager.restore(0, args=snx.RestoreArgs(tree))
    assert_close((tables.get_table("t"), dense.astype(np.float32)), (rows, rows))


def test_renaming_tables(tmp_path):
    def make(**values):
        rule = snx.AdagradOptimizerSpec(initial_accumulator_value=1.0)
        model = nnx.Dict(
            {
                k: snx.Embed.from_weights(np.full((3, 2), x), optimizer=rule)
                for k, x in values.items()
            }
        )
        optimizer = snx.Optimizer(model, optax.sgd(1.0))
        for name, x in values.items():
            optimizer.set_slots(name, {"accumulator": np.full((3, 2), x)})
        return model, optimizer

    def restored(like, **options):
        model, optimizer = snx.restore(tmp_path, like, **options)
        values = {name: model[name].get_table()[0, 0] for name in model}
        assert values == {k: optimizer.get_slots(k)["accumulator"][0, 0] for k in model}
        return values

    snx.save(tmp_path, make(a=1, b=2))
    assert restored(make(a=0, b=0), rename={"a": "b", "b": "a"}) == {"a": 2, "b": 1}
    assert restored(make(a=0, c=0), rename={"b": "c"}) == {"a": 1, "c": 2}
    assert restored(make(a=0, c=7), rename={"b": None}, strict=False) == {"a": 1, "c": 7}
    with pytest.raises(ValueError, match="rename={'b': 'c'}.*rename={'b': None}"):
        restored(make(a=0, c=0), strict=False)
    for rename, message in ({"x": "a"}, "no table 'x'"), ({"b": "a"}, "two tables"):
        with pytest.raises(ValueError, match=message):
            restored(make(a=0), rename=rename)
