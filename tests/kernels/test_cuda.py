"""What only the CUDA kernels need, on the host: orders of lanes, planted bugs, meshes, errors."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.check import cases, reference
from sparse_nnx.examples import data, movielens
from sparse_nnx.kernels import cuda
from sparse_nnx.kernels.cuda.tuning import Tuning
from tests.helpers import (
    OPTIMIZERS,
    ROOT,
    assert_close,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    train,
)
from tests.kernels import cuda_host


@pytest.mark.parametrize("shards, count", [(None, 20_000), (2, 40)])
def test_skewed_ids_give_the_same_bits_in_either_order(cuda_on_the_host, shards, count):
    """Nine ids in ten are equal, so in a large batch a whole block finishes their run."""
    (spec, rule), table, d_out = OPTIMIZERS["rowwise"], normal(50, 6), normal(count // 4, 6)
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(count) < 0.9, 7, rng.integers(-1, 50, count)).reshape(-1, 4)
    both = init(holding(table, spec), backend="cuda", mesh=shards and mesh_of(shards))
    results = []
    for reverse in (False, True):
        cuda_host.driver().SetReversed(reverse)
        tables, _, out = train(*both, {"t": ids}, {"t": d_out})
        results.append(jax.device_get((tables.get_table("t"), out["t"])))
    grads = reference.gradient(table.shape, ids, d_out)
    expected = reference.step(rule, table, {"accumulator": np.zeros(50)}, *grads, 1)[0]
    assert_close(results[0], (expected, reference.lookup(table, ids)))
    assert results[0][0].tobytes() == results[1][0].tobytes()


def tuned(**settings):
    return dataclasses.replace(cuda_host.BACKEND, tuning=Tuning(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"block": 64, "gather_loads": 2, "update_loads": 1, "chunk": 3, "sort_warps": 8},
        {"block": 256, "gather_loads": 16, "update_loads": 4, "teams": 16, "sort_blocks": 2},
    ],
)
def test_other_tunings_give_the_same_results(settings):
    cases.check_features(tuned(**settings), 20, bags=300)
    cases.check_update(tuned(**settings), 20, "rowwise", bags=600, tolerance=1e-4)


def test_the_tuning_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SPARSE_NNX_CUDA_TUNING", "block=256, chunk=32")
    assert cuda.CudaBackend().tuning == Tuning(block=256, chunk=32)
    for bad in ("block=100", "blocks=128", "block"):
        monkeypatch.setenv("SPARSE_NNX_CUDA_TUNING", bad)
        with pytest.raises(ValueError, match="Write it as block=256"):
            cuda.CudaBackend()


@pytest.mark.once
def test_a_thousand_features(monkeypatch):
    """They take three launches, and more gradients than fit one are joined."""
    monkeypatch.setattr(cuda.backend, "_GRADIENT_CAPACITIES", (224, 990))
    cases.check_features(cuda_host.BACKEND, 4, features=1000, bags=5)


def test_a_vocabulary_is_the_same_as_on_xla(cuda_on_the_host):
    keys = snx.as_keys(np.random.default_rng(0).integers(0, 2**62, 300))
    found = []
    for backend in ("xla", "cuda"):
        vocabulary = init(feature(rows=256, keyed=True), backend=backend)[0].vocabulary("t")
        for part in (keys[:200], keys[100:]):
            vocabulary, *_ = vocabulary.admit(part)
        found.append(jax.device_get((vocabulary.find(keys), jax.tree.leaves(vocabulary))))
    assert_close(tuple(found[1][1]), tuple(found[0][1]), 0)
    assert found[0][0].tolist() == found[1][0].tolist()
    assert len({*found[1][0][100:]} - {-1}) == 200 - vocabulary.refused > 195


BUGS = {
    "overrun": ("Column(i) >= kPadded) continue;\n    Pack", "false) continue;\n    Pack"),
    "misaligned load": ("<T>*>(start + Column(i));", "<T>*>(start + Column(i) + 1);"),
    "wrong mask": ("<< (threadIdx.x % 32 - Lane())", ""),
    "two writers": ("job.RowAt(from - 1);", "-1;"),
    "no barrier in the count": ("__syncthreads();  // The counts are complete.", ""),
    "no barrier in the move": ("__syncthreads();  // Every warp's first places are known.", ""),
    "no barrier in a long sum": ("__syncthreads();  // Every team's part is there.", ""),
    "barrier for some": ("__syncthreads();  // The long runs", "if (team) __syncthreads();  //"),
}


def check_with(bug):
    def planted(text):
        return cuda_host.compile_for_host(text.replace(*BUGS[bug]))

    for reverse in (False, True):
        cuda_host.driver().SetReversed(reverse)
        cases.check_update(cuda.CudaBackend(planted), 48, "rowwise", bags=200, tolerance=1e-4)


@pytest.mark.parametrize(
    "bug, error, message",
    [
        ("overrun", AssertionError, "[Nn]ot equal"),
        ("wrong mask", jax.errors.JaxRuntimeError, "disagree about a mask"),
        ("two writers", AssertionError, "[Nn]ot equal|non-finite"),
        ("no barrier in a long sum", AssertionError, "[Nn]ot equal|non-finite"),
        ("barrier for some", jax.errors.JaxRuntimeError, "disagree about a mask or a barrier"),
    ],
)
def test_a_planted_bug_is_caught(bug, error, message):
    with pytest.raises(error, match=message):
        check_with(bug)


@pytest.mark.once
@pytest.mark.parametrize("bug", ["no barrier in the count", "no barrier in the move"])
def test_a_missing_barrier_in_the_sort_is_caught(bug):
    """Its entries then go anywhere, so it gets a process of its own."""
    done = python(f"from tests.kernels.test_cuda import *; check_with({bug!r})")
    assert done.returncode < 0 or re.search("[Nn]ot equal|non-finite|Sanitizer", done.stderr), (
        done.stderr
    )


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.once
def test_a_misaligned_load_traps():
    done = python("from tests.kernels.test_cuda import *; check_with('misaligned load')")
    assert done.returncode < 0 or "misaligned address" in done.stderr, done.stderr


def test_a_named_backend_needs_its_card():
    with pytest.raises(ValueError, match="backend='cuda' needs an NVIDIA GPU"):
        init(holding(np.ones((3, 2))), backend="cuda")[0]({"t": [1]})


def test_a_card_takes_the_first_image_that_fits_it():
    cases.check_gather(cuda.CudaBackend(lambda x: [b"other", *cuda_host.compile_for_host(x)]), 4)


def test_an_image_that_does_not_fit_the_card_names_the_fix():
    cuda_host.driver()
    with pytest.raises(jax.errors.JaxRuntimeError, match="Compile on the machine with this card"):
        cases.check_gather(cuda.CudaBackend(lambda _: [b"no image"]), 4)


@pytest.mark.once
def test_a_missing_driver_or_compiler_names_the_fix():
    code = """
import pytest, sys
from sparse_nnx.check import cases
from sparse_nnx.kernels import cuda
assert cuda.problem() is None
with pytest.raises(Exception, match="can't open the NVIDIA driver.*Install one"):
    cases.check_gather(cuda.CudaBackend(lambda _: [b"image"]), 4)
sys.modules["cuda.bindings"] = None
with pytest.raises(RuntimeError, match="needs NVRTC.*`cuda` extra"):
    cases.check_gather(cuda.CudaBackend(), 4)
"""
    done = python(code, SPARSE_NNX_CUDA_DRIVER="absent.so")
    assert done.returncode == 0, done.stderr


@pytest.mark.once
def test_the_example_trains_to_the_loss_of_the_cpu_backend(cuda_on_the_host):
    ratings = data.movielens()
    found, expected = (movielens.train(ratings, name, epochs=1) for name in ("cuda", "cpu"))
    assert found.rmse == pytest.approx(expected.rmse, abs=1e-5) and found.rmse < 1
    assert_close(found.model.movie.get_table(), expected.model.movie.get_table(), 1e-4)


@pytest.mark.once
@pytest.mark.parametrize("name", ["Embed", "KeyedEmbed"])
def test_an_unpickled_model_registers_its_backend(name):
    model = getattr(snx, name)(10, 4, optimizer=None, backend="cpu", rngs=nnx.Rngs(0))
    done = python(f"import pickle; print(pickle.loads({pickle.dumps(model)!r})([1]).shape)")
    assert done.stdout == "(1, 4)\n", done.stderr
