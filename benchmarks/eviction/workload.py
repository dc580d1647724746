"""Zipf keys, ten times as many as the table has rows. Halfway, other keys become popular."""

import numpy as np

KEYS, CAPACITY, BATCH, STEPS = 10**6, 10**5, 4096, 3000
WINDOWS = {
    "steady": (STEPS // 2 - 250, STEPS // 2),
    "just after the change": (STEPS // 2, STEPS // 2 + 250),
    "long after": (STEPS - 250, STEPS),
}


def batches(exponent=1.05):
    rng = np.random.default_rng(0)
    cumulative = np.cumsum(np.arange(1, KEYS + 1) ** -exponent)
    keys = rng.integers(2**62, size=KEYS)
    for step in range(STEPS):
        if step == STEPS // 2:
            keys = rng.permutation(keys)
        yield keys[np.searchsorted(cumulative, rng.random(BATCH) * cumulative[-1])]


def hit_rates(hits):
    """From the share of each step's keys that had a row before that step."""
    return [float(np.mean(hits[start:end])) for start, end in WINDOWS.values()]
