"""What only the CUDA kernels need, on the host: orders of lanes, planted bugs, meshes, errors."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from sparse_nnx.check import cases, reference
from sparse_nnx.kernels import cuda, registry
from tests.helpers import OPTIMIZERS, ROOT, assert_close, holding, init, mesh_of, normal, train
from tests.kernels import cuda_host


@pytest.fixture
def _cuda_on_the_host(monkeypatch):
    on_host = {"create": lambda _: cuda_host.BACKEND, "platform": "cpu"}
    registration = dataclasses.replace(registry._REGISTRY["cuda"], **on_host)
    monkeypatch.setitem(registry._REGISTRY, "cuda", registration)


@pytest.mark.parametrize("shards, count", [(None, 20_000), (2, 40)])
def test_skewed_ids_give_the_same_bits_in_either_order(_cuda_on_the_host, shards, count):
    """Nine ids in ten are equal, so a large batch has two levels of partial sums."""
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


BUGS = {
    "overrun": (
        "Column(i) >= kPadded) continue;\n    Pack",
        "false) continue;\n    Pack",
    ),  # Of a row.
    "misaligned load": (
        "const Pack<T>*>(start + Column(i))",
        "const Pack<T>*>(start + Column(i) + 1)",
    ),
    "wrong mask": ("<< (threadIdx.x % 32 - Lane())", ""),
    "two writers": ("(from > 0 && keys[from - 1] == row)", "false"),
}


def check_with(bug):
    def planted(text):
        return cuda_host.compile_for_host(text.replace(*BUGS[bug]))

    cases.check_update(cuda.CudaBackend(planted), 48, "rowwise")


@pytest.mark.parametrize(
    "bug, error, message",
    [
        ("overrun", AssertionError, "[Nn]ot equal"),
        ("wrong mask", jax.errors.JaxRuntimeError, "lanes disagree about a mask"),
        ("two writers", AssertionError, "[Nn]ot equal"),
    ],
)
def test_a_planted_bug_is_caught(bug, error, message):
    with pytest.raises(error, match=message):
        check_with(bug)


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


def test_an_image_that_does_not_fit_the_card_names_the_fix():
    cuda_host.driver()
    with pytest.raises(jax.errors.JaxRuntimeError, match="Compile on the machine with this card"):
        cases.check_gather(cuda.CudaBackend(lambda _: b"no image"), 4)


@pytest.mark.once
def test_a_missing_driver_or_compiler_names_the_fix():
    code = """
import pytest, sys
from sparse_nnx.check import cases
from sparse_nnx.kernels import cuda
assert cuda.problem() is None
with pytest.raises(Exception, match="can't open the NVIDIA driver.*Install one"):
    cases.check_gather(cuda.CudaBackend(lambda _: b"image"), 4)
sys.modules["cuda.bindings"] = None
with pytest.raises(RuntimeError, match="needs NVRTC.*`cuda` extra"):
    cases.check_gather(cuda.CudaBackend(), 4)
"""
    done = python(code, SPARSE_NNX_CUDA_DRIVER="absent.so")
    assert done.returncode == 0, done.stderr
