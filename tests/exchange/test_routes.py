"""What travels between devices, and that every route gives what one device does."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import sparse_nnx as snx
from benchmarks.common.collectives import collectives_run
from benchmarks.common.workloads import DLRM_BAGS, DLRM_ROWS
from tests.helpers import (
    ADAGRAD,
    OPTIMIZERS,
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

PROCESSOR = snx.GradientProcessor().set_max_value(1.5).set_max_norm(3.0).enable_centralization()
PATTERNS = {
    "uniform": lambda rng, rows, shape, _: rng.integers(-1, rows, shape),
    "zipf": lambda rng, rows, shape, _: np.minimum(rng.zipf(1.2, shape), rows) - 1,
    "equal": lambda rng, rows, shape, _: np.full(shape, rows - 1),
    "one shard": lambda rng, rows, shape, n: rng.integers(0, -(-rows // n), shape) * n,
    "padding": lambda rng, rows, shape, _: np.full(shape, -1),
}


def routes_in(summary):
    return dict(re.findall(r"(?m)^    (\w+): ([a-z ]+)$", summary))


def bytes_in(summary):
    return int(re.search(r"\(([\d,]+) bytes\)", summary)[1].replace(",", ""))


def mixed_features(rule, combiner, capacity=None):
    """Short and long bags of one table, so that both routes reach a row, and a second width."""
    wide = feature("short", 5003, 24, rule, combiner=combiner)
    more = [
        snx.FeatureSpec(name=x, table_spec=wide.table_spec)
        for x in ("long", "ragged", "long_ragged")
    ]
    return [
        wide,
        *more,
        feature("narrow", 3001, 3, rule, combiner=combiner, max_unique_ids_per_partition=capacity),
        feature("tiny", 5, 2, rule, initializer=jax.nn.initializers.lecun_normal()),
    ]


def mixed_batch(pattern, seed, shards, devices):
    """With 8 examples, and a ragged buffer, for each device."""
    rng, count = np.random.default_rng(seed), 8 * devices

    def ids(rows, *shape):
        return PATTERNS[pattern](rng, rows, shape, shards).astype(np.int32)

    def ragged(length):
        offsets = np.sort(rng.integers(0, 8 * length + 1, (devices, 9)), axis=1).astype(np.int32)
        return snx.RaggedBags(
            ids(5003, devices, 8 * length),
            offsets,
            1 + rng.random((devices, 8 * length), np.float32),
        )

    return {
        "short": ids(5003, count, 1),
        "long": snx.Bags(ids(5003, count, 40), 1 + rng.random((count, 40), np.float32)),
        "ragged": ragged(2),
        "long_ragged": ragged(40),
        "narrow": ids(3001, count, 4),
        "tiny": ids(5, count, 2),
    }


def with_global_buffers(batch):
    """Each device's buffer of ragged bags, joined into one."""

    def joined(bags):
        inside = [slice(own[0], own[-1]) for own in bags.offsets]
        values, weights = (
            np.concatenate([x[i] for x, i in zip(xs, inside, strict=True)])
            for xs in (bags.values, bags.weights)
        )
        spare = bags.values.size - len(values)
        offsets = np.cumsum(np.append(0, np.diff(bags.offsets)), dtype=np.int32)
        return snx.RaggedBags(np.pad(values, (0, spare)), offsets, np.pad(weights, (0, spare)))

    return {name: joined(x) if "ragged" in name else x for name, x in batch.items()}


@pytest.mark.parametrize(
    "shape, axes, how, backend, rule, combiner, processor",
    [
        ((4,), "x", "jit", "cpu", "adam", "mean", None),
        ((4,), "x", "parts", "xla", "adagrad", "mean", None),
        ((3,), "x", "explicit, crowded", "xla", "dormancy", "mean", PROCESSOR),
        *(
            pytest.param(*case, marks=pytest.mark.once)
            for case in [
                ((2, 2), "data", "crowded", "cpu", "ftrl", "sqrtn", PROCESSOR),
                ((2, 2), "x", "explicit, crowded, parts", "cpu", "adam", "sqrtn", PROCESSOR),
                ((2, 4), "x", "shard_map", "cpu", "rowwise", "sum", None),
                ((4,), "x", "shard_map", "xla", "nesterov", "mean", PROCESSOR),
                ((4,), (), "explicit", "cpu", "laprop", "sum", None),
            ]
        ),
    ],
)
def test_every_route_gives_what_one_device_does(
    shape, axes, how, backend, rule, combiner, processor
):
    """In a crowded exchange, a round has room for only a few of the narrow table's rows."""
    mesh, inside = mesh_of(*shape, explicit="explicit" in how), how == "shard_map"
    features = mixed_features(OPTIMIZERS[rule][0], combiner, 1 if "crowded" in how else None)
    alone = init(*features, processor=processor)
    sharded = init(*features, processor=processor, mesh=mesh, axis_name=axes, backend=backend)
    shards, split = mesh.shape.get(axes, 1), jax.P(mesh.axis_names)
    specs = tuple(x.partition_specs() for x in sharded)
    routes = routes_in(
        sharded[0].summary(with_global_buffers(mixed_batch("equal", 0, 1, mesh.size)))
    )
    expected = (
        {"fetch", "pool at the owners"} if shards > 1 else {"dense gradient", "pool at the owners"}
    )
    assert set(routes.values()) >= expected
    assert shards == 1 or routes["ragged"] != routes["long"] or routes["short"] != routes["long"]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(*specs, split, split), out_specs=(*specs, split))
    def by_device(tables, state, ids, d_out):
        ids = {k: jax.tree.map(lambda x: x[0], x) if "ragged" in k else x for k, x in ids.items()}
        return train(tables, state, ids, d_out)

    @hypothesis.settings(max_examples=2)
    @hypothesis.given(strategies.permutations(list(PATTERNS)), strategies.integers(0, 99))
    def check(patterns, seed):
        expected, found = alone, sharded
        for pattern in patterns:
            batch = mixed_batch(pattern, seed, shards, mesh.size)
            ids = with_global_buffers(batch)
            d_out = {
                f.name: normal(8 * mesh.size, f.table_spec.embedding_dim, seed=seed)
                for f in features
            }
            *expected, wanted = train(*expected, ids, d_out)
            given = batch if inside or "parts" in how else ids
            *found, out = (by_device if inside else train)(*found, given, d_out)
            assert_close(out, wanted, 2e-4)
        assert_close(contents(*found), contents(*expected), 2e-4)

    check()


def traffic(features, ids, devices=4, **options):
    """The collectives that a step runs, and what `summary` says that they send."""
    mesh = mesh_of(devices)
    both = init(*features, mesh=mesh, **options)
    d_out = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(lambda: both[0](ids)))
    batch = jax.device_put((ids, d_out), jax.NamedSharding(mesh, jax.P("x")))
    ran, _ = collectives_run(train.lower(*both, *batch).compile(), devices, *both, *batch)
    return ran, bytes_in(both[0].summary(ids))


def sent_by(ran):
    return sum(x.sent for x in ran)


@pytest.mark.parametrize("pattern", ["uniform", "zipf", "one shard"])
def test_bytes_follow_the_distinct_rows(pattern):
    ids = PATTERNS[pattern](np.random.default_rng(0), 10**5, (4096, 2), 4).astype(np.int32)
    ran, stated = traffic([feature("t", 10**5, 64, ADAGRAD)], {"t": ids})
    assert sent_by(ran) == pytest.approx(stated, abs=500)  # A few counts travel too.
    assert any(x.is_in_loop for x in ran) == (pattern == "one shard")
    if pattern != "one shard":
        distinct = np.mean([len(np.unique(own)) for own in np.split(ids, 4)])
        assert sent_by(ran) < 1.35 * distinct * 3 / 4 * (4 + 2 * 256)
        assert sum(x.kind == "all-to-all" for x in ran) == 5  # Ids once, and two parts each way.


@every_backend
@pytest.mark.parametrize("length", [2, 30])
def test_ragged_bags_in_parts_send_what_padded_ones_do(backend, length):
    ids = np.random.default_rng(0).integers(0, 10**5, (1024, length), np.int32)
    ragged = snx.RaggedBags(
        ids.reshape(4, -1), np.tile(np.arange(257, dtype=np.int32) * length, (4, 1))
    )
    features = [feature("t", 10**5, 64, ADAGRAD)]
    (padded, _), (ran, stated) = (
        traffic(features, {"t": x}, backend=backend) for x in (ids, ragged)
    )
    assert sent_by(ran) == pytest.approx(stated, abs=500) and sent_by(ran) < 1.02 * sent_by(padded)


@pytest.mark.once
def test_summary_counts_the_traffic_of_keys():
    mesh, keys = (
        mesh_of(4),
        {"t": snx.as_keys(np.where(np.arange(2**15) % 64, -1, np.arange(2**15)))},
    )
    both = init(feature("t", 10**5, keyed=True, eviction="lfu"), mesh=mesh)

    @jax.jit
    def step(tables, state, keys):
        tables, state = state.admit(tables, keys, jax.random.key(0))
        return tables, state, tables.find("t", keys["t"])

    keys = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("x")))
    ran, _ = collectives_run(step.lower(*both, keys).compile(), 4, *both, keys)
    _, each_step, each_round = re.findall(r"\(([\d,]+) bytes", both[0].summary(keys))
    stated = sum(int(x.replace(",", "")) for x in (each_step, each_round))
    assert sent_by(ran) == pytest.approx(stated, abs=500)


@pytest.mark.once
@pytest.mark.parametrize(
    "fields, length, expected",
    [
        ({}, 30, 3 * 256 * (4 * 30 + 2 * 256)),
        ({"exchange_dtype": jnp.bfloat16}, 30, 3 * 256 * (4 * 30 + 256)),
        ({"exchange_dtype": jnp.bfloat16}, 1, 3 * 64 * (4 + 256)),
        ({"dtype": jnp.bfloat16}, 1, 3 * 64 * (4 + 128 + 256)),
        ({"dtype": jnp.int8, "optimizer": None}, 1, 3 * 64 * (4 + 72)),
    ],
)
def test_what_each_type_sends(fields, length, expected):
    mesh, ids = mesh_of(4), {"t": np.arange(1024 * length, dtype=np.int32).reshape(1024, length)}
    features = [feature("t", 10**5, 64, **fields)]
    tables = init(*features, mesh=mesh)[0]
    lookup = jax.jit(lambda tables, ids: tables(ids)).lower(tables, ids).compile()
    ran, out = collectives_run(lookup, 4, tables, ids)
    is_rounded = "exchange_dtype" in fields
    assert_close(out, init(*features)[0](ids), 2e-2 if is_rounded else 1e-6)
    if fields.get("optimizer", ADAGRAD):
        ran, _ = traffic(features, ids)
    assert expected <= sent_by(ran) < 1.2 * expected
    assert sent_by(ran) == pytest.approx(bytes_in(tables.summary(ids)), abs=500)


@pytest.mark.once
def test_stacks_share_their_collectives():
    def count(widths):
        features = [feature(f"t{width}", 10**4, width, ADAGRAD) for width in widths]
        ids = {
            f.name: np.random.default_rng(0).integers(0, 10**4, (512, 2), np.int32)
            for f in features
        }
        ran, stated = traffic(features, ids)
        assert sent_by(ran) == pytest.approx(stated, abs=500)
        return len(ran)

    assert count([8, 32, 64]) == count([64])


def test_a_joint_lookup_under_transforms():
    features, ids = [feature("a", 20, 4), feature("b", 20, 16)], np.arange(16).reshape(2, 4, 2)

    def loss(tables):
        out = jax.vmap(lambda x: tables({"a": x, "b": x}))(ids), tables({"a": ids[0], "b": ids[1]})
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(out))

    found, expected = (
        jax.jit(snx.grad(loss))(init(*features, mesh=x)[0]) for x in (mesh_of(2), None)
    )
    assert repr(found) == repr(expected)
    assert_close(*({x: own.to_dense(x) for x in "ab"} for own in (found, expected)))


def test_the_routes_of_dlrm():
    features = [feature(f"t{i}", rows, 128, ADAGRAD) for i, rows in enumerate(DLRM_ROWS)]
    tables = jax.eval_shape(lambda: init(*features, mesh=mesh_of(8))[0])
    shapes = {f"t{i}": jax.ShapeDtypeStruct((65536, n), np.int32) for i, n in enumerate(DLRM_BAGS)}
    routes = routes_in(summary := tables.summary(shapes))
    assert {name for name, x in routes.items() if x != "fetch"} == {"t19", "t20", "t21"}
    assert "at most" in summary and bytes_in(summary) < 600 * 2**20


def exchanges_of_ids(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    found = re.findall(r"= \(?s32.*\b(?:all-to-all|all-gather)\(.*", text)
    return sum("while" not in line for line in found)


@every_backend
@pytest.mark.parametrize("clips", [False, True])
def test_ids_travel_once_with_flags_and_rates_by_table(backend, clips):
    rng, lengths = np.random.default_rng(0), {"off": 1, "slow": 1, "pooled": 9, "plain": 1}
    features = [holding(np.zeros((3000, 8)), snx.SGDOptimizerSpec(1.0), x) for x in lengths]
    processor = snx.GradientProcessor(snx.GradientClipConfig(max_norm=1e6)) if clips else None
    both = init(*features, mesh=mesh_of(2), backend=backend, processor=processor)
    ids = {x: rng.integers(0, 3000, (64, n), np.int32) for x, n in lengths.items()}
    d_out = dict.fromkeys(ids, np.ones((64, 8), np.float32)) | {"off": np.full((64, 8), np.nan)}

    def step(tables, state, ids, flag):
        out, pullback = tables.vjp(ids)
        where, scale = {"off": ~flag, "pooled": flag}, {"slow": 0.5 * flag, "pooled": 2.0}
        return state.update(tables, pullback(d_out), where, rate_scale=scale)[0], out

    arguments = *both, ids, np.True_
    assert exchanges_of_ids(step, *arguments) == exchanges_of_ids(lambda t, x: t(x), both[0], ids)
    tables, _ = jax.jit(step)(*arguments)
    for name, rate in {"off": 0, "slow": 0.5, "pooled": 2, "plain": 1}.items():
        expected = -rate * np.bincount(ids[name].ravel(), minlength=3000)
        np.testing.assert_array_equal(tables.get_table(name)[:, 0], expected)


@pytest.mark.parametrize("in_shard_map", [False, True])
def test_messages_large_enough_for_huge_pages_and_collectives_of_their_own(in_shard_map):
    rng, lengths = np.random.default_rng(0), {"a": 12, "b": 12, "fetched": 1}
    weights = rng.integers(0, 9, (20_000, 512)).astype(np.float32)
    features = [holding(weights, snx.SGDOptimizerSpec(1.0), x) for x in lengths]
    mesh, step = mesh_of(2), train
    both = init(*features, mesh=mesh, backend="cpu")
    if in_shard_map:
        specs, split = [x.partition_specs() for x in both], jax.P(mesh.axis_names)
        in_specs, out_specs = (*specs, split, split), (*specs, split)
        step = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
    ids = {x: rng.integers(0, 20_000, (3000, n), np.int32) for x, n in lengths.items()}
    d_out = dict.fromkeys(ids, np.ones((3000, 512), np.float32))
    step = step.lower(*both, ids, d_out).compile()
    assert step.as_text().count('"sparse_nnx_reserve"') == 1
    tables, _, out = step(*both, ids, d_out)
    for name, own in ids.items():
        np.testing.assert_array_equal(out[name], weights[own].sum(axis=1))
        counts = np.bincount(own.ravel(), minlength=20_000)
        np.testing.assert_array_equal(tables.get_table(name), weights - counts[:, None])
