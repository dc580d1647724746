"""The Pallas kernels in the interpreter that models DMAs, semaphores and uninitialized memory."""

import contextlib
import sys

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx.check import cases
from sparse_nnx.kernels.pallas import dma
from sparse_nnx.kernels.sparsecore import SparseCoreBackend
from sparse_nnx.kernels.sparsecore.launch import OnHost
from sparse_nnx.kernels.tpu import TpuBackend
from sparse_nnx.kernels.tpu_vector import TpuVectorBackend

CHECKS = {
    "gather": lambda backend: cases.check_gather(backend, 32, bags=6),
    "scatter_add": lambda backend: cases.check_scatter_add(backend, 128, bags=6),
    "update": lambda backend: cases.check_update(backend, 32, "dormancy", bags=6),
}


@pytest.fixture(autouse=True)
def _no_races(capfd):
    """Some versions of JAX raise on a race, and others only print."""
    yield
    pltpu.reset_tpu_interpret_mode_state()
    printed = "".join(capfd.readouterr()).lower()
    assert "race detected" not in printed and "non-zero count" not in printed


def strict(**options):
    return pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan", **options)


@pytest.mark.parametrize("mode", ["eager", "on_wait"])
@pytest.mark.parametrize("kernel", CHECKS)
def test_tensorcore(kernel, mode):
    groups, _ = cases.problem(6, 32)
    real = sum((group.ids >= 0).sum() for group in groups)
    assert real > 3 * 8 and real % 8, "The ids must fill several blocks, and the last in part."
    CHECKS[kernel](TpuBackend(block=8, unroll=2, interpret=strict(dma_execution_mode=mode)))


@pytest.mark.once
@pytest.mark.parametrize("kernel", ["gather", "update"])
def test_sparsecore(kernel):
    backend = SparseCoreBackend(OnHost(2, 16, 2**12, strict(num_cores_or_threads=2)))
    if kernel == "gather":
        cases.check_gather(backend, 16, bags=6)
    else:
        cases.check_update(backend, 16, "adagrad", bags=6)


VECTOR_CHECKS = {
    "gather": lambda backend: cases.check_gather(backend, 32, bags=12),
    "update": lambda backend: cases.check_update(backend, 32, "dormancy", bags=8),
    "bfloat16": lambda backend: cases.check_bfloat16_update(backend, 64, tight=False),
}


def vector(mode, cores):
    interpret = strict(dma_execution_mode=mode, num_cores_or_threads=cores)
    return TpuVectorBackend(block=8, unroll=2, cores=cores, interpret=interpret)


@pytest.mark.parametrize("mode, cores", [("eager", 2), ("on_wait", 1)])
@pytest.mark.parametrize("kernel", VECTOR_CHECKS)
def test_whole_registers(kernel, mode, cores):
    VECTOR_CHECKS[kernel](vector(mode, cores))


# Each wait in the kernels, by the function of theirs that is or calls its caller.
WAITS = [
    ("gather", "Pipeline._fetch", None),
    ("gather", "Pipeline._arrive", None),
    ("gather", "Pipeline._arrive", "wait_lines"),
    ("gather", "SlabGather.wait_for_writes", None),
    ("gather", "RunGather.wait_for_writes", "wait_lines"),
    ("update", "_Update.consume", "wait_lines"),
    ("update", "_Update.wait_for_writes", "wait_lines"),
]


@pytest.mark.once
@pytest.mark.parametrize("backend", ["interpret"])
@pytest.mark.parametrize("kernel, caller, through", WAITS)
def test_every_wait_is_needed(kernel, caller, through, backend, monkeypatch, capfd):
    owner = dma if through else pltpu.make_async_copy.__globals__["AsyncCopyDescriptor"]
    wait, skipped = getattr(owner, through or "wait"), []

    def maybe(*args):
        frame = sys._getframe(1)
        if frame.f_code.co_qualname == "_Update._wait":
            frame = frame.f_back
        if frame.f_code.co_qualname == caller:
            return skipped.append(caller)
        return wait(*args)

    monkeypatch.setattr(owner, through or "wait", maybe)
    failed = True
    with contextlib.suppress(AssertionError, ValueError, jax.errors.JaxRuntimeError):
        VECTOR_CHECKS[kernel](vector("on_wait", 1))
        failed = False
    capfd.readouterr()
    assert skipped and failed
