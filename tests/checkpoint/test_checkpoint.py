"""Checkpoints restore whole, in any layout, or say why not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import (
    ADAGRAD,
    ADAM,
    OPTIMIZERS,
    assert_close,
    contents,
    feature,
    init,
    mesh_of,
    normal,
    random_ids,
    train,
)

DORMANCY = OPTIMIZERS["dormancy"][0]
FEATURES = [
    feature("a", 101, 5, DORMANCY, invalid_ids="pad"),
    feature("b", 37, 8, DORMANCY),
    feature("c", 9, 2, None),
]


def steps(tables, state, seeds):
    for seed in seeds:
        ids = {"a": random_ids(103, 6, 3, seed=seed), "b": random_ids(37, 5, seed=seed)}
        tables, state, _ = train(tables, state, ids, {"a": normal(6, 5), "b": normal(5, 8)})
    return tables, state


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint from eight devices, after three steps, and its contents."""
    folder = tmp_path_factory.mktemp("checkpoint")
    both = steps(*init(*FEATURES, mesh=mesh_of(8)), range(3))
    snx.save(folder, both)
    return folder, contents(*both)


def test_resuming_on_other_devices_equals_an_unbroken_run(saved):
    apart = snx.prepare_feature_specs_for_training(FEATURES, 3)
    like = jax.eval_shape(lambda: init(*apart, mesh=mesh_of(3, explicit=True), backend="xla"))
    restored = snx.restore(saved[0], like)
    assert_close(contents(*restored), saved[1], 0)
    assert_close(
        contents(*steps(*restored, range(3, 6))), contents(*steps(*init(*FEATURES), range(6)))
    )


def test_subsets(saved):
    like, _ = init(feature("b", 37, 8, ADAGRAD))
    assert_close(snx.restore(str(saved[0]), like).get_table("b"), saved[1][0]["b"][0], 0)


@pytest.mark.parametrize(
    "like, message",
    [
        (lambda: init(feature("z"))[0], r"does not hold table 'z'.*\['a', 'b', 'c'\].*=False"),
        (lambda: init(feature("a", 100, 5))[0], r"Table 'a'.*\(101, 5\).*\(100, 5\).*strict=False"),
        (lambda: init(feature("a", 101, 5, ADAGRAD)), "'a' was saved with optimizer adam.*=False"),
        (lambda: {"w": jnp.ones(2)}, "holds nothing at 'w'.*strict=False"),
        (lambda: init(feature("a", 101, 5, dtype="bfloat16"))[0], "in float32.*strict=False"),
        (lambda: [init(FEATURES[0])[0]] * 2, "table 'a' twice"),
    ],
)
def test_mismatches(saved, like, message):
    with pytest.raises(ValueError, match=message):
        snx.restore(saved[0], jax.eval_shape(like))


def test_saving_replaces_only_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for epoch in range(2):
        snx.save("run", {"epoch": epoch, "w": np.arange(3) + 2**40 * epoch})
    restored = snx.restore("run", {"epoch": 0, "w": np.arange(3)})
    assert restored["epoch"] == 1 and restored["w"].tolist() == [2**40, 2**40 + 1, 2**40 + 2]
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == ["data-2", "manifest.json"]
    with pytest.raises(FileExistsError, match="no checkpoint"):
        snx.save(tmp_path, {})


class Model(nnx.Module):
    def __init__(self, seed, **options):
        rngs = nnx.Rngs(seed)
        self.towers = nnx.List(
            [snx.Embed(9, 4, optimizer=ADAM, rngs=rngs, **options) for _ in range(2)]
        )
        self.named = snx.Embed(7, 4, optimizer=ADAGRAD, name="words", rngs=rngs, **options)
        self.head, self.dropout = nnx.Linear(4, 1, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)


def make(seed, **options):
    model = Model(seed, **options)
    return {"model": model, "optimizer": snx.Optimizer(model, TX)}


TX = optax.adam(0.1)


@nnx.jit
def model_step(model, optimizer):
    def loss(m):
        return m.head(m.dropout(m.towers[0]([1, 2]) * m.towers[1]([3, 3]) + m.named([0, 6]))).sum()

    optimizer.update(model, snx.grad(loss)(model))


def visible(model):
    return (*(x.get_table() for x in (*model.towers, model.named)), model.head.kernel[...])


def test_nnx_models(tmp_path):
    run = make(0)
    for _ in range(3):
        model_step(**run)
    snx.save(tmp_path, run)
    alone = snx.restore(tmp_path, Model(5, mesh=mesh_of(2)))
    assert_close(visible(alone), visible(run["model"]), 0)
    pure = snx.restore(tmp_path, init(feature("towers/1", 9, 4), feature("words", 7, 4))[0])
    assert_close((pure.get_table("towers/1"), pure.get_table("words")), visible(alone)[1:3], 0)
    resumed = snx.restore(tmp_path, nnx.eval_shape(lambda: make(1)))
    for _ in range(3):
        model_step(**run)
        model_step(**resumed)
    assert_close(visible(resumed["model"]), visible(run["model"]), 0)
    assert resumed["optimizer"].step[...] == 6


def test_two_models_with_the_same_table_names(tmp_path):
    models = {"student": Model(0), "teacher": Model(1)}
    snx.save(tmp_path, models)
    assert_close(
        visible(snx.restore(tmp_path, {"teacher": Model(2)})["teacher"]),
        visible(models["teacher"]),
        0,
    )
    with pytest.raises(ValueError, match="structure that was saved"):
        snx.restore(tmp_path, Model(2))


def test_raw_leaves_do_not_restore_into_another_layout(tmp_path):
    """The two layouts have leaves of one shape, so only their keys can tell them apart."""
    features = [feature("a", 64, 16), feature("b", 64, 16)]
    first, second = (
        init(*snx.stack_tables(features, order, 1, stack_name="s"))[0] for order in ("ab", "ba")
    )
    assert [x.shape for x in jax.tree.leaves(first)] == [x.shape for x in jax.tree.leaves(second)]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "raw", first)
        checkpointer.wait_until_finished()
        assert_close(
            checkpointer.restore(tmp_path / "raw", first).get_table("a"), first.get_table("a"), 0
        )
        with pytest.raises(ValueError, match="s@1x128x16"):
            checkpointer.restore(tmp_path / "raw", second)


def tower(seed, **options):
    rngs = nnx.Rngs(seed)
    embed = snx.Embed(9, 4, optimizer=ADAGRAD, rngs=rngs, **options)
    return nnx.Dict(embed=embed, head=nnx.Linear(4, 1, rngs=rngs))


def test_a_part_comes_whole_from_one_subtree(tmp_path):
    def values(tower):
        return tower.embed.get_table(), tower.head.kernel[...]

    inner = tower(1)
    snx.save(tmp_path, nnx.Dict(embed=tower(0).embed, inner=inner))
    assert_close(values(snx.restore(tmp_path, tower(9))), values(inner), 0)
    assert_close(values(snx.restore(tmp_path, {"inner": tower(9)})["inner"]), values(inner), 0)

    student, teacher = tower(0, name="student"), tower(1, name="teacher")
    snx.save(tmp_path, nnx.Dict(embed=student.embed, head=student.head, teacher=teacher))
    assert_close(values(snx.restore(tmp_path, tower(9, name="teacher"))), values(teacher), 0)

    snx.save(tmp_path, {"user": inner.embed})
    with pytest.raises(ValueError, match="not at 'item/embedding'"):
        snx.restore(tmp_path, {"item": inner.embed})
    with pytest.raises(TypeError, match="first argument is the directory"):
        snx.save(inner, tmp_path)


def test_an_abstract_model_is_restored_onto_its_devices(tmp_path):
    mesh = mesh_of(4)

    def make():
        rngs, split = nnx.Rngs(0), nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        layer = functools.partial(snx.Embed, 64, 8, optimizer=ADAGRAD, mesh=mesh)
        model = nnx.Dict(
            embed=layer(rngs=rngs),
            layers=nnx.vmap(lambda key: layer(rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3)),
            head=nnx.Linear(8, 8, kernel_init=split, rngs=rngs),
        )
        return model, snx.Optimizer(model, TX)

    def shards(tree):
        return [x.addressable_shards[0].data.shape for x in jax.tree.leaves(tree)]

    with jax.set_mesh(mesh):
        run, like = make(), nnx.eval_shape(make)
        snx.save(tmp_path, run)
        restored = snx.restore(tmp_path, like)
    assert shards(restored) == shards(run) and shards(restored).count((8, 2)) == 3
    assert_close(*(tuple(jax.tree.leaves(x)) for x in (restored, run)), 0)
    with pytest.raises(ValueError, match="inside `with jax.set_mesh"):
        snx.restore(tmp_path, [{"head": like[0].head}])


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_every_type_keeps_its_bits_in_any_stack(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("sparse_nnx.checkpoint.contents.PART_BYTES", 2**9)
    features = [feature("a", 101, 17, None, dtype=dtype), feature("b", 37, 24, None, dtype=dtype)]
    snx.save(tmp_path, tables := init(*features, mesh=mesh_of(2))[0])
    like = jax.eval_shape(lambda: init(features[0], mesh=mesh_of(3), backend="interpret")[0])
    assert_close(snx.restore(tmp_path, like).get_table("a"), tables.get_table("a"), 0)


def test_an_ensemble_moves_to_another_mesh(tmp_path):
    def make(mesh):
        def member(start):
            return init(
                feature("t", 9, 3, ADAGRAD, initializer=start + jnp.ones((9, 3))), mesh=mesh
            )

        return jax.vmap(member)(jnp.arange(2.0))

    tables, state = make(mesh_of(2))
    snx.save(tmp_path, (tables, jax.tree.map(lambda x: x + 1, state)))
    tables, state = snx.restore(tmp_path, jax.eval_shape(lambda: make(mesh_of(3))))
    assert_close(tables.get_table("t"), np.arange(1, 3)[:, None, None] * np.ones((9, 3)), 0)
    assert state.step.tolist() == [1, 1]


def test_no_leaf_loses_its_meaning(tmp_path):
    snx.save(tmp_path, {"best": 0.75, "count": 2**33})
    for name in ("best", "count"):
        with pytest.raises(ValueError, match=f"'{name}' was saved as"):
            snx.restore(tmp_path, {name: jnp.int32(0)})
    for leaf in (np.ma.array([1]), np.zeros(2, [("a", "i4")]), object()):
        with pytest.raises(TypeError, match="a plain array of numbers"):
            snx.save(tmp_path, {"x": leaf})
