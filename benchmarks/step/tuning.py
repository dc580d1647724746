"""Times the alternatives to each setting of the cuda backend. See `benchmarks.step --tune`."""

import dataclasses

import numpy as np
from absl import app

from benchmarks.common import report
from benchmarks.step.worker import Worker
from sparse_nnx.kernels.cuda.tuning import ALTERNATIVES, VARIABLE, Tuning


def as_text(tuning):
    return ",".join(f"{name}={value}" for name, value in dataclasses.asdict(tuning).items())


def best_tuning(milliseconds):
    """Changes one setting at a time, and keeps the value with the least geometric mean time."""
    best, times = Tuning(), {}
    for name, values in ALTERNATIVES.items():
        candidates = [dataclasses.replace(best, **{name: value}) for value in values]
        times |= {x: milliseconds(x) for x in candidates if x not in times}
        best = min(candidates, key=lambda x: np.log(times[x]).mean())
    return best, times


def search(workloads, platform, rounds, machine):
    if platform != "gpu":
        raise app.UsageError("--tune needs an NVIDIA card, and JAX found none.")
    with Worker(environment={"BENCHMARK_BACKEND": "cuda"}) as worker:

        def step_time(workload):
            worker.set_up("ours", dataclasses.asdict(workload), "rowwise", platform)
            return float(np.median([worker.time("step", 0, "card") for _ in range(rounds)]))

        def milliseconds(tuning):
            worker.set_variable(VARIABLE, as_text(tuning))
            return [*map(step_time, workloads.values())]

        best, times = best_tuning(milliseconds)
    rows = [[as_text(tuning), *(f"{x:.3g}" for x in own)] for tuning, own in times.items()]
    print(machine, report.markdown(["ms a step, by the card's clock", *workloads], rows), sep="\n")
    print(f"Fastest: {VARIABLE}={as_text(best)}")
