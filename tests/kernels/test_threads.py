"""The CPU kernels beside other threads. threads.cc has the checks that need a pool of their own."""

import concurrent.futures
import threading

import jax
import numpy as np
import pytest

from tests.helpers import ADAGRAD, feature, init, normal, train


def trained(seed, steps, stop):
    """A step is large enough to use helpers."""
    tables, state = init(feature(rows=2000, width=128, optimizer=ADAGRAD), backend="cpu")
    step, d_out = jax.jit(train, donate_argnums=(0, 1)), jax.device_put(normal(128, 128, seed=seed))
    for ids in np.random.default_rng(seed).integers(0, 2000, (steps, 128, 8), np.int32):
        if stop.is_set():
            break
        tables, state, _ = jax.block_until_ready(step(tables, state, {"t": ids}, {"t": d_out}))
    return np.asarray(tables.get_table("t")).tobytes()


@pytest.mark.once
def test_eight_threads_get_the_bits_that_they_get_alone(request):
    steps, stop = 2000 if request.config.getoption("--exhaustive") else 200, threading.Event()
    alone = [trained(seed, steps, stop) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        try:
            together = list(pool.map(trained, range(8), [steps] * 8, [stop] * 8, timeout=300))
        finally:
            stop.set()
    assert together == alone and len(set(alone)) == 8
