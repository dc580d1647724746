"""The Pallas kernels in the interpreter that models DMAs, semaphores and uninitialized memory."""

import pytest
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx.check import cases
from sparse_nnx.kernels.sparsecore import SparseCoreBackend
from sparse_nnx.kernels.sparsecore.launch import OnHost
from sparse_nnx.kernels.tpu import TpuBackend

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
    groups, _ = cases.problem(6)
    real = sum((group.rows >= 0).sum() for group in groups)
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
