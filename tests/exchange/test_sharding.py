"""Sharded tables give one device's results."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.check import reference
from tests.helpers import (
    ADAGRAD,
    ADAM,
    OPTIMIZERS,
    SGD,
    assert_close,
    contents,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    random_ids,
    train,
)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adagrad_momentum", "f2a"])
def test_a_thousand_ids_on_one_shard(name):
    spec, rule = OPTIMIZERS[name]
    table, ids, d_out = normal(4096, 2), 4 * np.arange(1024), normal(1024, 2)
    tables, state = init(holding(table, spec), mesh=mesh_of(2, 2))
    slots = state.get_slots("t")
    tables, state, out = train(tables, state, {"t": ids}, {"t": d_out})
    expected = reference.step(
        rule, table, slots, *reference.gradient(table.shape, ids[:, None], d_out), 1
    )
    assert_close((out["t"], contents(tables, state)[0]["t"]), (table[ids], expected))


def test_keys_too_wide_for_one_word():
    """Two tables whose stacked ids overflow 32 bits, with the exchange's two-key sort."""
    from sparse_nnx.exchange.distinct import RowHash, find_distinct
    from sparse_nnx.inputs.batch import Batch
    from sparse_nnx.kernels.xla import XlaOnTpuBackend

    features = [feature(name, 2**31 - 1, 1) for name in "ab"]
    (stack,) = jax.eval_shape(lambda: init(*features, mesh=mesh_of(8))[0])._data.layout.stacks
    ids = np.array([[2**31 - 2], [7], [-1], [7]], np.int32)
    routes = find_distinct(
        stack, XlaOnTpuBackend(), [Batch(jnp.array(ids), None, None, x) for x in stack.tables]
    )
    rows, starts = RowHash.of(stack).decode(routes.hashes).tolist(), routes.starts.tolist()
    found = {(shard, row) for shard in range(8) for row in rows[starts[shard] : starts[shard + 1]]}
    assert found == {(6, 2**28 - 1), (7, 0), (7, 2**29 - 1), (0, 2**28)} and starts[-1] == 4


class Model(nnx.Module):
    def __init__(self, **options):
        self.item = snx.Embed(50, 4, optimizer=ADAM, combiner="sqrtn", rngs=nnx.Rngs(0), **options)
        self.more = snx.EmbedCollection(
            [feature("m", 30, 4, ADAGRAD, max_ids_per_partition=2)], rngs=nnx.Rngs(1), **options
        )
        self.scale = nnx.Param(jnp.array(0.5))

    def __call__(self, ids, weights):
        x = self.item(snx.Bags(ids, weights * self.scale[...]), combiner="sum")
        y = nnx.cond(
            self.scale[...] > 0,
            lambda m: m({"m": ids[:, 0] // 2})["m"],
            lambda m: 2 * m({"m": ids[:, 1] // 2})["m"],
            self.more,
        )
        return jnp.sin(self.item.attend(x * y)).sum(axis=1)


def model_step(model, optimizer, ids, weights, grad=snx.grad, total=lambda x: x):
    grads = grad(lambda m: total(m(ids, weights).sum()) + (m.more.get_table("m") ** 2).sum())(model)
    optimizer.update(model, snx.clip_by_global_norm(grads, 1.0))
    return snx.global_norm(grads)


def train_model(step, place=lambda x: x, **options):
    model = Model(**options)
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    norms = [
        step(model, optimizer, place(random_ids(50, 8, 3, seed=i)), place(normal(8, 3)))
        for i in range(2)
    ]
    return tuple(norms), model.item.get_table(), model.more.get_table("m"), model.scale[...]


@pytest.fixture(scope="module")
def unsharded():
    return train_model(nnx.jit(model_step))


@pytest.mark.parametrize(
    "explicit, sharded, grad",
    [
        pytest.param(False, True, snx.grad, marks=pytest.mark.once),
        (True, True, snx.grad),
        pytest.param(True, True, nnx.grad, marks=pytest.mark.once),
        pytest.param(False, False, snx.grad, marks=pytest.mark.once),
        (True, False, snx.grad),
    ],
)
@pytest.mark.sampled
def test_a_model_under_jit(unsharded, explicit, sharded, grad):
    """Without a mesh of their own, tables are replicated and only the batch is split."""
    mesh = mesh_of(2, 2, explicit=explicit)
    place = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, jax.P(("data", "x"))))
    options = {"mesh": mesh, "axis_name": "x"} if sharded else {}
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        result = train_model(nnx.jit(functools.partial(model_step, grad=grad)), place, **options)
    assert_close(result, unsharded, 1e-4)


def specs_of(tree):
    kinds = snx.EmbeddingTables | snx.OptimizerState
    return jax.tree.map(
        lambda x: x.partition_specs() if isinstance(x, kinds) else jax.P(),
        tree,
        is_leaf=lambda x: isinstance(x, kinds),
    )


@pytest.mark.parametrize("sharded", [True, pytest.param(False, marks=pytest.mark.once)])
def test_a_model_inside_shard_map(unsharded, sharded):
    mesh, axes = mesh_of(2, 2), ("data", "x")

    @nnx.jit
    def step(model, optimizer, *batch):
        graphdef, state = nnx.split((model, optimizer))

        @jax.shard_map(
            mesh=mesh, in_specs=(specs_of(state), jax.P(axes)), out_specs=(specs_of(state), jax.P())
        )
        def per_device(state, batch):
            nodes = nnx.merge(graphdef, state)
            norm = model_step(*nodes, *batch, total=lambda x: jax.lax.psum(x, axes))
            return nnx.state(nodes), norm

        state, norm = per_device(state, batch)
        nnx.update((model, optimizer), state)
        return norm

    assert_close(
        train_model(step, **({"mesh": mesh, "axis_name": "x"} if sharded else {})), unsharded, 1e-4
    )


def test_init_and_update_inside_shard_map():
    mesh = mesh_of(4)
    features = [
        feature("t", 41, 3, ADAGRAD),
        feature("u", 9, 3, ADAGRAD, initializer=jax.nn.initializers.normal()),
    ]
    ids, d_out = {"t": random_ids(41, 8, 2)}, {"t": normal(8, 3)}
    specs = specs_of(jax.eval_shape(lambda: init(*features, mesh=mesh)))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=specs)
    def first_step(ids, d_out):
        return train(*init(*features, mesh=mesh), ids, d_out)[:2]

    assert_close(
        contents(*first_step(ids, d_out)), contents(*train(*init(*features), ids, d_out)[:2])
    )


def test_a_gradient_taken_outside_shard_map():
    mesh, table, ids = mesh_of(2, 2), normal(40, 4), random_ids(40, 8, 3)
    tables, _ = init(holding(table), mesh=mesh, axis_name="x")
    batch = jax.P(("data", "x"))
    look_up = jax.shard_map(
        lambda t, i: t({"t": i})["t"],
        mesh=mesh,
        in_specs=(tables.partition_specs(), batch),
        out_specs=batch,
    )
    grad = jax.jit(snx.grad(lambda t: (look_up(t, ids) ** 2).sum() / 2))(tables)
    assert repr(grad) == "SparseGrad(t: 24 ids)"
    assert_close(
        grad.to_dense("t"), reference.gradient((40, 4), ids, reference.lookup(table, ids))[0]
    )


@pytest.mark.parametrize(
    "sharded, table_spec, batch_spec, check_vma, message",
    [
        (True, None, jax.P(), True, "ids are replicated"),
        (True, None, jax.P("x"), False, "check_vma"),
        (False, None, jax.P("x"), False, "check_vma"),
        (True, jax.P(), jax.P("x"), True, "partition_specs"),
    ],
)
def test_set_ups_that_would_scale_gradients_raise(
    sharded, table_spec, batch_spec, check_vma, message
):
    mesh = mesh_of(4)
    both = init(feature(width=64), mesh=mesh if sharded else None)
    specs = specs_of(both) if table_spec is None else table_spec
    step = jax.shard_map(
        lambda both, batch: train(*both, *batch)[:2],
        mesh=mesh,
        in_specs=(specs, batch_spec),
        out_specs=specs,
        check_vma=check_vma,
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(step, both, ({"t": np.arange(8)}, {"t": normal(8, 64)}))


def test_eager_calls_and_closed_over_tables():
    table, ids = normal(21, 4), random_ids(21, 5, 2)
    tables, state = init(feature(rows=21), mesh=mesh_of(3))
    traced = jax.jit(tables.set_table, static_argnums=0)("t", table)
    tables = tables.set_table("t", table)
    for call in (traced, jax.jit(lambda ids: tables(ids))):
        assert_close(call({"t": ids})["t"], reference.lookup(table, ids))
    new, _ = state.update(tables, tables.grad({"t": [3]}, {"t": table[3:4]}))
    assert_close(new.get_table("t")[3], 0.9 * table[3])


@pytest.mark.parametrize("initializer", [None, jax.nn.initializers.glorot_uniform()])
def test_no_device_initializes_a_whole_table(initializer):
    rows = 4_000_003
    make = jax.jit(
        lambda: init(feature("t", rows, 64, SGD, initializer=initializer), mesh=mesh_of(8))
    )
    memory = make.lower().compile().memory_analysis()
    assert memory.output_size_in_bytes < 1.01 * rows * 256 / 8
    assert memory.temp_size_in_bytes < rows * 256 * (0.01 if initializer is None else 0.75)


def test_a_step_is_in_place_and_gathers_nothing():
    mesh = mesh_of(8)
    both = init(feature("t", 80_000, 16, ADAGRAD, initializer=snx.RowIdInitializer()), mesh=mesh)
    batch = jax.device_put(
        ({"t": random_ids(999, 256, 4)}, {"t": normal(256, 16)}),
        jax.NamedSharding(mesh, jax.P("x")),
    )
    step = jax.jit(train, donate_argnums=(0, 1))
    snx.assert_in_place(step, *both, *batch)
    text = step.lower(*both, *batch).compile().as_text()
    assert " all-to-all(" in text and " all-gather(" not in text
    assert text.count('"sparse_nnx_sort"') <= 5  # To deduplicate, then to sum and to update, twice.


@pytest.mark.parametrize("inside", [False, True])
def test_ids_that_every_device_holds_count_once(inside):
    """Data parallelism in a shard_map, with negatives that all examples share."""
    table, ids, negatives = normal(9, 4), np.arange(8), np.array([1, 8])
    tables, state = init(holding(table, combiner="none"))
    over_devices = functools.partial(
        jax.shard_map, mesh=mesh_of(4), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P()
    )

    def loss(tables, ids):
        return jax.lax.psum(
            jnp.sin(tables({"t": ids})["t"] @ tables({"t": negatives})["t"].T).sum(), "x"
        )

    def step(both, ids):
        grads = snx.grad(loss if inside else over_devices(loss))(both[0], ids)
        return both[1].update(both[0], grads)[0], snx.global_norm(grads)

    new, norm = jax.jit(over_devices(step) if inside else step)((tables, state), ids)
    dense = jax.grad(lambda table: jnp.sin(table[ids] @ table[negatives].T).sum())(table)
    assert_close((new.get_table("t"), norm), (table - 0.1 * dense, jnp.linalg.norm(dense)))


def test_in_batch_negatives_on_explicit_axes():
    table, ids = normal(9, 4), np.arange(8)
    with jax.set_mesh(mesh := mesh_of(4, explicit=True)):
        embed = snx.Embed.from_weights(table, optimizer=SGD, mesh=mesh)
        grad = jax.jit(snx.grad(lambda m, ids: jnp.sin(m.attend(m(ids), ids)).sum()))
        found = grad(embed, jax.device_put(ids, jax.P("x")))["embedding"].get_value()
        found = found.to_dense("embedding")
    assert_close(found, jax.grad(lambda table: jnp.sin(table[ids] @ table[ids].T).sum())(table))


def test_flax_partition_specs_keep_tables_split():
    with jax.set_mesh(mesh := mesh_of(4)):
        embed = snx.Embed(512, 8, optimizer=ADAGRAD, mesh=mesh, rngs=nnx.Rngs(0))
        state = nnx.state((embed, snx.Optimizer(embed, optax.sgd(0.1))))
        placed = jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))
    shards = [x.addressable_shards[0].data.size for x in jax.tree.leaves(placed) if x.size > 99]
    assert shards == [512 * 8 // 4] * 2


def test_replicas_of_a_table_that_is_cast_to_varying_stay_equal():
    weights = normal(10, 4)
    tables, state = init(holding(weights, ADAGRAD))

    def step(tables, state, scale, cast):
        local = jax.lax.pcast(tables, "x", to="varying")
        grad = snx.grad(lambda t: (t.get_table("t") * scale).sum())(local)
        return state.update(local if cast else tables, grad)[0], snx.global_norm(grad)

    def run(cast):
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P()}
        mapped = jax.shard_map(lambda *args: step(*args, cast), mesh=mesh_of(4), **specs)
        return jax.jit(mapped)(tables, state, jnp.arange(4.0).reshape(4, 1))

    new, norm = run(cast=False)
    assert (
        len({np.asarray(x.data).tobytes() for x in jax.tree.leaves(new)[0].addressable_shards}) == 1
    )
    assert_close((new.get_table("t"), norm), (weights - 0.1 * 6 / 36.1**0.5, 6 * 40**0.5))
    with pytest.raises(ValueError, match="not ones cast to varying"):
        run(cast=True)
