"""Times and weighs work that runs in this process."""

import itertools
import pathlib
import re
import time

import jax
import numpy as np


def seconds(function):
    """How long one call takes, and its result."""
    start = time.perf_counter()
    jax.block_until_ready(result := function())
    return time.perf_counter() - start, result


def in_turns(*functions, rounds=9, turn=0.2):
    """Each function's median milliseconds, from taking turns."""
    times = [[] for _ in functions]
    for _, i in itertools.product(range(rounds), range(len(functions))):
        seconds(functions[i])
        end = time.perf_counter() + turn
        while time.perf_counter() < end:
            times[i].append(1e3 * seconds(functions[i])[0])
    return [float(np.median(own)) for own in times]


def stepping(step, state, batches):
    """A function that takes a donating `step(state, *batch) -> (state, result)` once more."""
    jitted, batches, held = jax.jit(step, donate_argnums=0), itertools.cycle(batches), [state]

    def once():
        held[0], result = jitted(held[0], *next(batches))
        return held[0], result

    return once


def status_bytes(field):
    return 1024 * int(
        re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]
    )


def peak_bytes(function):
    """The most memory that a call adds to the process, on Linux, and its seconds and result."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before, timed = status_bytes("VmRSS"), seconds(function)
    return status_bytes("VmHWM") - before, *timed
