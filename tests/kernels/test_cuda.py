"""What the CUDA backend does without a card: its settings and its errors."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.kernels import cuda, registry
from sparse_nnx.kernels.cuda.tuning import Tuning
from tests.helpers import ROOT, holding, init


def test_the_tuning_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SPARSE_NNX_CUDA_TUNING", "block=256, chunk=32")
    assert cuda.CudaBackend().tuning == Tuning(block=256, chunk=32)
    for bad in ("block=100", "blocks=128", "block"):
        monkeypatch.setenv("SPARSE_NNX_CUDA_TUNING", bad)
        with pytest.raises(ValueError, match="Write it as block=256"):
            cuda.CudaBackend()


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_named_backend_needs_its_card():
    with pytest.raises(ValueError, match="backend='cuda' needs an NVIDIA GPU"):
        init(holding(np.ones((3, 2))), backend="cuda")[0]({"t": [1]})


def test_without_the_extra_auto_warns_once_and_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    caches = cuda.nvrtc._nvrtc, cuda.nvrtc.problem, registry._warn_once
    for cache in caches:
        cache.cache_clear()
    with pytest.warns(RuntimeWarning, match="NVRTC.*`cuda` extra.*slower 'xla'") as caught:
        assert [registry.resolve("auto", "cuda") for _ in range(2)] == ["xla", "xla"]
    for cache in caches:
        cache.cache_clear()
    assert len(caught) == 1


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
with pytest.raises(RuntimeError, match="need NVRTC.*`cuda` extra"):
    cases.check_gather(cuda.CudaBackend(), 4)
"""
    done = python(code, SPARSE_NNX_CUDA_DRIVER="absent.so")
    assert done.returncode == 0, done.stderr


@pytest.mark.once
@pytest.mark.parametrize("name", ["Embed", "KeyedEmbed"])
def test_an_unpickled_model_registers_its_backend(name):
    model = getattr(snx, name)(10, 4, optimizer=None, backend="cpu", rngs=nnx.Rngs(0))
    done = python(f"import pickle; print(pickle.loads({pickle.dumps(model)!r})([1]).shape)")
    assert done.stdout == "(1, 4)\n", done.stderr
