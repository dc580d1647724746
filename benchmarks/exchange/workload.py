"""The step that is measured. Only NumPy is needed here."""

import time

import numpy as np

from benchmarks.common.workloads import DLRM_BAGS, DLRM_ROWS

WIDTH, FULL_BATCH = 128, 65536
SMALL_ROWS, SMALL_BATCH = tuple(min(rows, 500_000) for rows in DLRM_ROWS), 4096
NAMES = [f"t{i:02}" for i in range(len(DLRM_ROWS))]


def draw_ids(rows, batch, distribution, seed=0):
    """Each table's ids. Zipf's have the exponent 1.05, and the popular rows are scattered."""
    rng = np.random.default_rng(seed)

    def draw(count, shape):
        if distribution == "uniform":
            return rng.integers(count, size=shape)
        rank = (1 + rng.random(shape) * ((count + 1.0) ** -0.05 - 1)) ** -20
        return (np.minimum(rank.astype(np.int64), count) - 1) * 2654435761 % count

    triples = zip(NAMES, rows, DLRM_BAGS, strict=True)
    return {name: draw(count, (batch, length)).astype(np.int32) for name, count, length in triples}


def median_milliseconds(step, count=9):
    """Of a step that waits for its result, after two to warm up."""
    times = []
    for _ in range(2 + count):
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return float(np.median(times[2:]))
