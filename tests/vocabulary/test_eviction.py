"""Which keys a full table keeps, and that new ones get in."""

import jax
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.cells import CellRequest
from sparse_nnx.kernels.registry import get_backend
from tests.helpers import ADAGRAD, assert_close, feature, init, mesh_of

CAPACITY, BATCH = 3000, 256


def table(capacity=CAPACITY, name="t", **fields):
    return feature(name, capacity, 1, ADAGRAD, keyed=True, track_changes=True, **fields)


@jax.jit
def step(tables, state, keys):
    """It also tells which keys of table "t" had a row for their lookup."""
    inputs = {f.name: keys for f in tables.features}
    tables, state = state.admit(tables, inputs, jax.random.key(0))
    out, pullback = tables.vjp(inputs)
    return *state.update(tables, pullback(out)), tables.find("t", keys) >= 0


def run(both, batches):
    served = []
    for batch in batches:
        *both, own = step(*both, snx.as_keys(batch))
        served.append(own)
    return both, np.array(served)


def kept(both, keys):
    rows = both[0].keys_of("t", np.arange(both[0].vocabulary("t").capacity))
    return np.isin(keys, rows).mean()


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_steady_stream_gets_rows_at_once(eviction):
    is_new = np.random.default_rng(0).random((300, BATCH)) < 0.2
    keys = np.where(is_new, np.cumsum(is_new).reshape(is_new.shape), -1)
    both, served = run(init(table(eviction=eviction)), keys)
    assert served[100:][is_new[100:]].mean() >= 0.99
    assert both[0].vocabulary("t").size > 0.95 * CAPACITY
    assert kept(both, keys[-20:][is_new[-20:]]) > 0.99 and kept(both, np.arange(1, 5000)) < 0.01


@pytest.mark.parametrize("eviction, share", [("lru", 0), ("lfu", 1)])
def test_favourites_outlast_a_scan_under_lfu_and_then_fade(eviction, share):
    favourites, scan = np.arange(BATCH), BATCH + np.arange(200 * BATCH).reshape(-1, BATCH)
    both, _ = run(init(table(eviction=eviction)), [*[favourites] * 8, *scan[:40]])
    assert kept(both, favourites) == pytest.approx(share, abs=0.02)
    assert kept(run(both, scan[40:])[0], favourites) < 0.02


def test_a_warm_start_keeps_the_keys_that_lfu_would_and_may_change_the_policy(tmp_path):
    favourites, scan = np.arange(BATCH), BATCH + np.arange(8 * BATCH).reshape(-1, BATCH)
    both, _ = run(init(table(eviction="lfu")), [*[favourites] * 3, *scan])
    snx.save(tmp_path, both)
    smaller = snx.restore(tmp_path, init(table(300, eviction="lfu")), strict=False)
    same = snx.restore(tmp_path, init(table()))
    assert_close(smaller[0]({"t": favourites}), both[0]({"t": favourites}), 0)
    assert np.array_equal(same[0].find("t", scan), both[0].find("t", scan))


def test_regular_keys_get_in_through_a_flood_of_others():
    both, _ = run(init(table(1000, min_count=2)), np.arange(1024).repeat(2).reshape(-1, BATCH))
    regulars = 10**6 + np.arange(128)
    for day in range(10):
        others = 2 * 10**6 + 2048 * day + np.arange(1920)
        both, _ = run(both, np.r_[regulars, others].reshape(-1, BATCH))
    assert kept(both, regulars) > 0.5 and both[0].vocabulary("t").forgotten > 17_000


def test_a_first_day_that_is_larger_than_the_table_fills_it_evenly():
    vocabulary, ids, _ = snx.Vocabulary.init(CAPACITY).admit(np.arange(20_000))
    assert np.array_equal(np.sort(ids[ids >= 0]), np.arange(CAPACITY))
    assert vocabulary.refused == 17_000
    vocabulary, ids, _ = vocabulary.admit(np.r_[20_000 + np.arange(2000), np.full(18_000, -1)])
    assert (ids[:2000] >= 0).all() and (vocabulary.evicted, vocabulary.refused) == (2000, 17_000)


@pytest.mark.once
@pytest.mark.parametrize("options", [{"mesh": mesh_of(8)}, {"backend": "xla"}])
def test_floods_and_evictions_are_the_same_on_any_mesh_and_backend(options):
    rng, features = np.random.default_rng(0), [table(eviction="lfu"), table(900, "u", min_count=2)]
    batches = [
        rng.integers(50_000, size=8000),
        *(rng.zipf(1.1, (12, 8000)) % 4000 + np.arange(12)[:, None] * 300),
    ]

    def outcome(**options):
        (tables, state), served = run(init(*features, **options), batches)
        assert tables.vocabulary("t").evicted > 1000 and tables.vocabulary("u").evicted > 100
        found = [served]
        for name, own in (("t", tables.vocabulary("t")), ("u", tables.vocabulary("u"))):
            found += [tables.keys_of(name, np.arange(own.capacity)), tables.get_table(name)]
            found += [state.changed_rows(name, 12), own.evicted, own.refused, own.forgotten]
        return tuple(found)

    assert_close(outcome(**options), outcome(), 1e-5)


@pytest.mark.once
def test_the_memory_of_a_step_does_not_grow_with_the_mesh():
    def temporary_bytes(devices):
        mesh = mesh_of(devices)

        def placed(x, spec):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

        both = jax.eval_shape(lambda: init(table(10**6), mesh=mesh))
        both = [jax.tree.map(placed, x, x.partition_specs()) for x in both]
        half = placed(jax.ShapeDtypeStruct((2**15 * devices,), np.int32), jax.P("x"))
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*both, snx.Keys(half, half))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < 1.2 * temporary_bytes(2)


def test_the_kernels_place_keys_alike():
    """Few buckets and many keys, so that cells run out."""
    rng = np.random.default_rng(0)
    places = [jax.jit(get_backend(name, "cpu").place) for name in ("cpu", "xla")]
    stored = np.zeros((2, 256), np.int32)
    for time in range(1, 12):
        low = rng.choice(400, 60, replace=False).astype(np.int32)
        pairs = np.stack([low % 8, (low % 8 + 1 + low // 8 % 7) % 8], axis=1)
        request = CellRequest(-rng.integers(1, 3, 60, np.int32), low * 0 + 3, low * 0 + time)
        ours, reference = (place(stored, pairs, Keys(low, -low), request) for place in places)
        assert_close(ours, reference, 0)
        stored = np.asarray(ours[0])
    assert ours[1].forgets.any() and (ours[1].state <= -3).any()
