"""What only the C++ kernels need: index checks, threads, instruction sets and their absence."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx import _native
from sparse_nnx.check import cases, reference
from sparse_nnx.kernels import cpu
from sparse_nnx.storage.array import Storage
from tests.helpers import OPTIMIZERS, ROOT, assert_close, holding, init, normal, train


@pytest.fixture
def backend():
    assert cpu.problem() is None
    return cpu.CpuBackend()


def test_a_table_that_is_larger_than_its_array_is_refused(backend):
    lines, storage = jnp.ones((16, 128)), Storage.of_width(8)
    groups = [cases.batch_of(jnp.array([[0], [256]]), 8, rows=257)]
    for call in (
        lambda: backend.gather(lines, storage, groups),
        lambda: cases.scatter_add(backend, lines, storage, groups, [jnp.ones((2, 8))]),
    ):
        with pytest.raises(Exception, match="outside the table"):
            jax.block_until_ready(jax.jit(call)())


@pytest.mark.parametrize("width", [1, 24, 64, 320])
def test_batches_large_enough_for_threads(backend, width):
    cases.check_gather(backend, width, bags=3000)
    cases.check_update(backend, width, "laprop", bags=3000, tolerance=1e-4)


@pytest.mark.parametrize(
    "rows, count", [(5, 30_000), (3000, 30_000), (2**24, 30_000), (2**31 - 1, 100)]
)
def test_merge_sorts_any_range_of_rows(backend, rows, count):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(count) < 0.3, rows - 1, rng.integers(-1, rows, count))
    batch = cases.batch_of(jnp.int32(ids)[:, None], 1, rows=rows)
    unique, sums = backend.merge(backend.gradient([batch], [jnp.ones((count, 1))], 1))
    expected, counts = np.unique(ids[ids >= 0], return_counts=True)
    spare = (0, count - len(expected))
    np.testing.assert_array_equal(unique, np.pad(expected, spare, constant_values=-1))
    np.testing.assert_array_equal(sums[:, 0], np.pad(counts, spare))


def test_roots_at_the_edges():
    x = np.array([[0, np.inf, 1e-30, 3e38, 2, -1, np.nan, 1]], np.float32)
    spec = snx.CustomOptimizerSpec(
        0.0, lambda g, w, a, _: (jnp.sqrt(g), jax.lax.rsqrt(g)), None, (snx.SlotSpec(),)
    )
    tables, state, _ = train(
        *init(holding(np.ones((1, 8)), spec), backend="cpu"), {"t": np.zeros(1, int)}, {"t": x}
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tables.get_table("t"), np.sqrt(x), rtol=3e-7)
        np.testing.assert_allclose(state.get_slots("t")["slot_0"], 1 / np.sqrt(x), rtol=3e-7)


def large_step():
    """One row-wise step on skewed ids, checked against NumPy. Returns the result's bytes."""
    (spec, rule), table, d_out = OPTIMIZERS["rowwise"], normal(5000, 48), normal(4000, 48)
    ids = np.minimum(np.random.default_rng(0).zipf(1.1, (4000, 8)), 5000) - 1
    tables, _, out = train(*init(holding(table, spec), backend="cpu"), {"t": ids}, {"t": d_out})
    grads = reference.gradient(table.shape, ids, d_out)
    expected = reference.step(rule, table, {"accumulator": np.zeros(5000)}, *grads, 1)[0]
    assert_close((tables.get_table("t"), out["t"]), (expected, reference.lookup(table, ids)), 1e-4)
    return np.asarray(tables.get_table("t")).tobytes() + np.asarray(out["t"]).tobytes()


def python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.once
def test_the_same_bits_from_run_to_run_and_on_one_core(tmp_path):
    assert len({large_step() for _ in range(5)}) == 1
    python(
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from tests.kernels.test_cpu import large_step\n"
        f"open({str(tmp_path / 'bits')!r}, 'wb').write(large_step())"
    )
    assert (tmp_path / "bits").read_bytes() == large_step()


@pytest.mark.once
@pytest.mark.parametrize("lanes", ["4", "8"])
def test_narrower_instruction_sets(lanes):
    code = """
from sparse_nnx.check import cases
from tests.kernels import test_backends, test_cpu
backend = test_backends.KERNELS["cpu"]
test_cpu.large_step()
cases.check_update(backend, 2, "dormancy")
test_backends.test_user_rules(backend, cases.busy, True)
"""
    python(code, SPARSE_NNX_CPU_LANES=lanes)


@pytest.mark.once
def test_without_the_library_auto_warns_once_and_cpu_raises():
    code = """
import pytest, warnings
from tests.helpers import *
warnings.simplefilter("always")
for width in (2, 4):
    assert_close(init(holding(np.ones((3, width))))[0]({"t": [1]})["t"], np.ones((1, width)))
with pytest.raises(RuntimeError, match="C.. kernels"):
    init(feature(), backend="cpu")
"""
    assert python(code, SPARSE_NNX_CPU_LIBRARY="absent.so").stderr.count("slower 'xla'") == 1


def test_a_library_from_a_newer_jaxlib_is_not_loaded(monkeypatch):
    monkeypatch.setattr(_native, "_ffi_version", lambda: 0)
    assert "built under a newer jaxlib" in _native.load.__wrapped__(
        "kernels/cpu", cpu.library._INTERFACE
    )


@pytest.mark.parametrize("count", [1, 300, 9000])
def test_operations_on_indices(backend, count):
    rng = np.random.default_rng(count)
    keys = [rng.integers(0, top, count, np.uint32) for top in (5, 1, 2**32)]
    keys[2][::3] = keys[2][0]
    found, order, _ = backend.sort_pairs([*map(jnp.asarray, keys)], [3, 32, 32], ())
    np.testing.assert_array_equal(order, np.lexsort(keys[::-1]))
    np.testing.assert_array_equal(found, np.array(keys)[:, order])

    flags, numbers = keys[0] < 2, keys[2].view(np.int32)
    length, positions = backend.positions_of(jnp.asarray(flags))
    np.testing.assert_array_equal(positions[:length], np.flatnonzero(flags))
    sums = backend.running_sums(jnp.asarray(numbers))
    np.testing.assert_array_equal(sums, np.cumsum(numbers, dtype=np.int32))
    for rising in np.sort(numbers[: count // 2]), np.sort(numbers):
        counts = backend.count_up_to(jnp.asarray(rising), jnp.asarray(numbers))
        np.testing.assert_array_equal(counts, np.searchsorted(rising, numbers, "right"))


@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_a_sort_of_empty_long_and_padded_bags(combiner):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 0, 0, 1, 2, 255, 256, 257, 700], 200)
    offsets = 3 + np.append(0, lengths.cumsum())
    ids, weights = rng.integers(-1, 3, offsets[-1] + 5), 1 + rng.random(offsets[-1] + 5)
    d_out, expected = normal(200, 2), np.zeros((3, 2))
    for bag, own in enumerate(map(slice, offsets, offsets[1:])):
        rows, factors = ids[own][ids[own] >= 0], weights[own][ids[own] >= 0]
        factors = factors / factors.sum() if combiner == "mean" else factors
        np.subtract.at(expected, rows, factors[:, None] * d_out[bag])
    rule, bags = snx.SGDOptimizerSpec(1.0), snx.RaggedBags(ids, offsets, weights)
    both = init(holding(np.zeros((3, 2)), rule, combiner=combiner), backend="cpu")
    assert_close(train(*both, {"t": bags}, {"t": d_out})[0].get_table("t"), expected, 1e-4)
