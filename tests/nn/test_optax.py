"""A table that follows optax, against an `nnx.Embed` whose untouched rows are put back."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sparse_nnx as snx
from sparse_nnx.kernels import program
from tests.helpers import assert_close, every_backend, holding, init, mesh_of, normal
from tests.nn.recipes import ADAM, CLIP, SGD, SPARSE, WARM, WHOLE, by_size, matrices

ROWS, WIDTH = 109, 6
BATCHES = [np.array(x) for x in ([3, 5, 5, 108], [5, 0, 7, 7], [3, 108, 9, 1])]


def make(library, rows=ROWS, **options):
    start = {"embedding_init": lambda _, shape, *__: jnp.resize(normal(ROWS, WIDTH), shape)}
    item = library.Embed(rows, WIDTH, rngs=nnx.Rngs(0), **start, **options)
    return nnx.Dict(item=item, head=nnx.Linear(WIDTH, 3, rngs=nnx.Rngs(0)))


def loss(model, ids):
    return jnp.sin(model.head(model.item(ids))).sum()


def step_of(library, loss=loss):
    """The three names are all that differ, but that the dense twin's other rows are put back."""

    def step(model, optimizer, ids):
        before = jax.tree.map(lambda x: x, nnx.state((model, optimizer)))
        value, grads = library.value_and_grad(loss)(model, ids)
        extra = (
            {"value": value} if "Plateau" in str(jax.tree.structure(optimizer.opt_state)) else {}
        )
        optimizer.update(model, grads, **extra)
        if library is nnx:
            touched = jnp.zeros((ROWS, 1), bool).at[ids].set(True)

            def lazily(old, new):
                return jnp.where(touched, new, old) if new.shape == (ROWS, WIDTH) else new

            nnx.update(
                (model, optimizer), jax.tree.map(lazily, before, nnx.state((model, optimizer)))
            )

    return nnx.jit(step, donate_argnums=(0, 1) if library is snx else ())


def trained(library, tx, **options):
    model = make(library, **options)
    both, step = (model, library.Optimizer(model, tx, wrt=nnx.Param)), step_of(library)
    for ids in BATCHES:
        step(*both, ids)
    return both


def weights(model):
    table = (
        model.item.get_table() if isinstance(model.item, snx.Embed) else model.item.embedding[...]
    )
    return jax.device_get((table, model.head.kernel[...]))


def check(tx, **options):
    model, _ = both = trained(snx, tx, **options)
    assert_close(weights(model), weights(trained(nnx, tx)[0]), 3e-5)
    return both


@every_backend
@pytest.mark.parametrize("name", SPARSE)
def test_a_recipe_gives_what_dense_optax_does(name, backend):
    check(SPARSE[name], backend=backend)


@pytest.mark.once
@pytest.mark.sampled
@every_backend
@pytest.mark.parametrize("name", SPARSE)
def test_a_recipe_works_in_place_at_any_size(name, backend):
    temporaries = []
    for rows in (10**4, 10**6):

        def new(rows=rows):
            model = make(snx, rows, backend=backend)
            return model, snx.Optimizer(model, SPARSE[name])

        both, step = nnx.eval_shape(new), step_of(snx)
        temporaries.append(step.lower(*both, BATCHES[0]).compile().memory_analysis())
    snx.assert_in_place(step, *both, BATCHES[0])
    assert temporaries[1].temp_size_in_bytes <= temporaries[0].temp_size_in_bytes


@pytest.mark.parametrize(
    "name, where",
    [
        ("guard", "mesh"),
        *(
            pytest.param(*case, marks=pytest.mark.once)
            for case in [
                ("novograd", "mesh"),
                ("schedule free", "explicit mesh"),
                ("adamw", "interpret"),
                ("centralize", "interpret"),
            ]
        ),
    ],
)
def test_a_recipe_elsewhere(name, where):
    mesh = mesh_of(2, explicit="explicit" in where)
    check(SPARSE[name], **{"mesh": mesh} if "mesh" in where else {"backend": where})


@pytest.mark.card
@pytest.mark.parametrize("name", ["clip, schedule, mask", "guard", "lion"])
def test_a_recipe_on_a_card(name):
    check(SPARSE[name])


@pytest.mark.parametrize(
    "name", ["adam", "guard", "lion", "schedule free", "centralize", "zero nans"]
)
@pytest.mark.parametrize("shards", [None, 2])
def test_the_rule_is_fused(name, shards, monkeypatch):
    def compile_anew(*args, compile_rule=program._compile.__wrapped__):
        programs.append(compile_rule(*args))
        return programs[-1]

    programs = []
    monkeypatch.setattr(program, "_compile", compile_anew)
    model = make(snx, backend="cpu", mesh=shards and mesh_of(shards))
    text = step_of(snx).lower(model, snx.Optimizer(model, SPARSE[name]), BATCHES[0]).as_text()
    assert programs and None not in programs
    assert shards or text.count("@sparse_nnx_update(") == 1


@pytest.mark.parametrize("name", WHOLE)
def test_what_needs_the_whole_table_is_refused_and_the_advice_works(name):
    with pytest.raises(ValueError, match="'item'.*whole table.*optimizer=.*snx.dense_only"):
        snx.Optimizer(make(snx), WHOLE[name])
    model = make(snx, optimizer=snx.LambOptimizerSpec())
    optimizer = snx.Optimizer(model, snx.dense_only(WHOLE[name]))
    optimizer.update(model, snx.grad(loss)(model, BATCHES[0]))
    assert (weights(model)[0] != normal(ROWS, WIDTH)).any(axis=1).nonzero()[0].tolist() == [
        3,
        5,
        108,
    ]


@pytest.mark.parametrize(
    "delayed", [optax.MultiSteps(ADAM, 3), optax.chain(optax.apply_every(3), SGD)]
)
def test_delayed_updates_are_refused(delayed):
    with pytest.raises(ValueError, match="delays updates.*snx.sum_grads"):
        snx.Optimizer(make(snx), delayed)


def test_the_advice_for_multi_steps_gives_its_mean_and_compiles_once():
    dense, model, traces = make(nnx), make(snx), []
    twin, optimizer = (
        nnx.Optimizer(dense, optax.MultiSteps(ADAM, 3), wrt=nnx.Param),
        snx.Optimizer(model, ADAM),
    )

    @nnx.jit
    def step(model, optimizer, batches):
        traces.append(1)
        grads = [snx.grad(lambda m, x=x: loss(m, x) / len(batches))(model) for x in batches]
        optimizer.update(model, snx.sum_grads(grads))

    dense_step = nnx.jit(lambda m, o, ids: o.update(m, nnx.grad(loss)(m, ids)))
    for _ in range(2):
        step(model, optimizer, BATCHES)
        for ids in BATCHES:
            dense_step(dense, twin, ids)
    assert_close(weights(model), weights(dense), 3e-5)
    assert len(traces) == 1


def test_a_tied_language_model_converts_by_three_names():
    def tied(model, ids):
        scores = model.item.attend(jnp.tanh(model.item(ids)) * model.head.kernel[:, :1].T)
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.roll(ids, 1)).mean()

    def run(library):
        model = make(library)
        tx = optax.chain(CLIP, optax.adamw(WARM, weight_decay=0.1, mask=matrices))
        optimizer = library.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o, ids: o.update(m, library.value_and_grad(tied)(m, ids)[1]))
        for ids in BATCHES * 2:
            step(model, optimizer, ids)
        return weights(model)

    assert_close(run(snx), run(nnx), 1e-4)


@pytest.mark.parametrize("library", [snx, nnx])
def test_a_mask_may_be_a_tree_of_either_model(library):
    params = nnx.as_pure(nnx.state(make(library), nnx.Param))
    mask = jax.tree.map_with_path(lambda path, _: "item" in jax.tree_util.keystr(path), params)
    found = trained(snx, optax.adamw(0.1, weight_decay=0.5, mask=mask))[0]
    expected = optax.adamw(
        0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: len(x) > 100, p)
    )
    assert_close(weights(found), weights(trained(nnx, expected)[0]), 3e-5)


@pytest.mark.parametrize("how", ["checkpoint", "state", "state, then checkpoint"])
def test_a_dense_model_and_its_optax_state_load(how, tmp_path):
    dense, model = trained(nnx, ADAM), make(snx)
    both = model, snx.Optimizer(model, ADAM)
    if "state" in how:
        nnx.update(both, jax.tree.map(jnp.copy, nnx.state(dense)))
    if "checkpoint" in how:
        snx.save(tmp_path, both if "state" in how else dense)
        both = snx.restore(
            tmp_path, nnx.eval_shape(lambda: (m := make(snx), snx.Optimizer(m, ADAM)))
        )
    assert_close(
        both[1].get_slots("item")["nu"], dense[1].opt_state[0].nu["item"]["embedding"][...], 0
    )
    step_of(snx)(*both, BATCHES[0])
    step_of(nnx)(*dense, BATCHES[0])
    assert_close(weights(both[0]), weights(dense[0]), 3e-5)


@pytest.mark.parametrize("name", ["lion", "guard", "schedule free"])
def test_a_transform_is_a_tables_own_rule(name, tmp_path):
    tx, table = SPARSE[name], jnp.asarray(normal(ROWS, WIDTH))
    both, state = init(holding(table, tx)), tx.init(table)
    step = jax.jit(lambda t, s, *rows: s.update(t, snx.SparseGrad.from_rows(t, {"t": rows})))
    for seed in range(3):  # The same rows each time, so that only they are compared.
        values = normal(4, WIDTH, seed=seed)
        both = step(*both, BATCHES[0], values)
        updates, state = tx.update(jnp.zeros_like(table).at[BATCHES[0]].add(values), state, table)
        table = optax.apply_updates(table, updates)
        snx.save(tmp_path, pickle.loads(pickle.dumps(both)) if seed == 2 else both)
        both = snx.restore(tmp_path, jax.eval_shape(lambda: init(holding(normal(ROWS, WIDTH), tx))))
    assert_close(both[0].get_rows("t", BATCHES[0]), table[BATCHES[0]], 3e-5)


def test_a_table_without_a_rule_needs_an_optimizer():
    table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=2)
    with pytest.raises(ValueError, match="no rule of its own.*snx.Optimizer"):
        init(snx.FeatureSpec(name="t", table_spec=table))
    with pytest.raises(ValueError, match="follows tx, but snx.dense_only.*optimizer="):
        snx.Optimizer(make(snx), snx.dense_only(ADAM))
    with pytest.raises(ValueError, match="can't be traced.*Concretization"):
        snx.Optimizer(make(snx), optax.stateless_with_tree_map(lambda g, _: g * float(g.sum())))


def collection(**fields):
    ones = {"initializer": nnx.initializers.ones} | fields
    tables = [
        snx.TableSpec(name=name, vocabulary_size=rows, embedding_dim=width, **ones)
        for name, rows, width in [("a", 200, 2), ("b", 8, 3), ("c", 9, 2)]
    ]
    features = [snx.FeatureSpec(name=x.name, table_spec=x) for x in tables]
    return snx.EmbedCollection(features, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "fields",
    [{}, {"keyed": True, "dtype": jnp.bfloat16, "slot_dtype": jnp.bfloat16, "memory": "host"}],
    ids=["plain", "keyed and narrow"],
)
def test_labels_in_one_stack_with_resets_checkpoints_and_deltas(fields, tmp_path):
    """From ones and with a gradient of 1, the first step of either label is its rate."""
    tx = by_size(optax.adagrad(0.5, 3.0, eps=0), optax.adagrad(0.25, 0.0, eps=0))
    model, served = (collection(track_changes=True, **fields) for _ in range(2))
    optimizer = snx.Optimizer(model, tx)
    inputs = dict.fromkeys("abc", snx.as_keys([0]) if fields else np.array([0]))

    @nnx.jit
    def step(model, optimizer):
        optimizer.admit(model, inputs)
        grads = snx.grad(lambda m: sum(x.sum() for x in m(inputs).values()))(model)
        optimizer.update(model, grads, {"c": False}, rate_scale={"a": 2.0})

    def first_rows(model):
        return [float(model.get_rows(name, [0])[0, 0]) for name in "abc"]

    step(model, optimizer)
    assert first_rows(model) == [0.5, 0.75, 1] and model.summary().count("\n  stack ") == 1
    snx.save_delta(tmp_path / "delta", model, optimizer, since=0)
    assert first_rows(snx.apply_delta(tmp_path / "delta", served, at=0)[0]) == [0.5, 0.75, 1]
    snx.save(tmp_path / "run", (model, optimizer))
    model, optimizer = snx.restore(tmp_path / "run", (model, optimizer))
    optimizer.reset_rows(model, "b", [0], jax.random.key(0))
    assert [float(optimizer.get_slots(x)["sum_of_squares"][0, 0]) for x in "abc"] == [4, 0, 0]


def test_the_tables_of_a_stack_share_one_launch():
    model, inputs = collection(), dict.fromkeys("abc", np.array([0]))
    optimizer = snx.Optimizer(model, SPARSE["clip, schedule, mask"])
    step = nnx.jit(
        lambda m, o: o.update(m, snx.grad(lambda m: sum(x.sum() for x in m(inputs).values()))(m))
    )
    assert step.lower(model, optimizer).as_text().count("@sparse_nnx_update(") == 1
    assert list(optimizer.get_slots("b")) == ["mu", "nu"]


def test_a_linen_table_follows_its_train_state():
    class Net(linen.Module):
        library: object

        @linen.compact
        def __call__(self, ids):
            return jnp.sin(
                self.library.Embed(9, 2, embedding_init=linen.initializers.ones)(ids)
            ).sum()

    ids, model = np.array([1, 1, 4]), Net(snx.linen)
    state = snx.linen.TrainState.create(
        apply_fn=None, params=model.init(jax.random.key(0), ids), tx=ADAM
    )
    state = state.apply_gradients(grads=snx.grad(model.apply)(state.params, ids))
    params = Net(linen).init(jax.random.key(0), ids)
    updates, _ = ADAM.update(jax.grad(Net(linen).apply)(params, ids), ADAM.init(params))
    (table,) = jax.tree.leaves(optax.apply_updates(params, updates))
    assert_close(state.params["params"]["Embed_0"]["embedding"].get_table("Embed_0"), table)


def test_a_sweep_of_rates_under_vmap():
    @jax.vmap
    def moved(rate):
        model = snx.Embed.from_weights(np.zeros((2, 1)))
        snx.Optimizer(model, optax.sgd(rate)).update(model, snx.grad(lambda m: m([1]).sum())(model))
        return model.get_table()[1, 0]

    assert_close(moved(jnp.array([0.1, 0.2])), [-0.1, -0.2])
    with pytest.raises(TypeError, match="rate_scale"):
        jax.vmap(snx.SGDOptimizerSpec)(jnp.array([0.1]))


def test_both_tabulates_show_a_model_with_a_table():
    wide = {"console_kwargs": {"width": 300}}
    table = snx.linen.Embed(9, 2, name="item").tabulate(jax.random.key(0), BATCHES[1], **wide)
    assert "embedding: float32[9,2]" in table
    assert "Embed" in nnx.tabulate(make(snx).item, BATCHES[0], **wide)
