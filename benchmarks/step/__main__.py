"""Times the training step against its peers. Prints tables, and writes JSON and a plot.

python -m benchmarks.step --torch_python .venv-peers/bin/python
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
from absl import app, flags, logging

from benchmarks.common import report
from benchmarks.common.workloads import LARGE, OPTIMIZERS, QUICK, WIDER, WORKLOADS
from benchmarks.step import properties, tuning
from benchmarks.step.worker import Worker, alternate, rival

PEERS = ["fbgemm", "torch", "optax", "xla", "floor", "copy", "release"]
EVERY = WORKLOADS | WIDER | LARGE
flags.DEFINE_string("torch_python", sys.executable, "A Python that has PyTorch and FBGEMM.")
flags.DEFINE_string("release", None, "Another checkout of this package, built, to compare with.")
flags.DEFINE_string("backend", "auto", "Our backend. On a GPU, pass cuda.")
flags.DEFINE_list("peers", PEERS, "Whom to compare with. One that is not installed is left out.")
flags.DEFINE_list("workloads", None, "What to run. By default, all that suit the device.")
flags.DEFINE_list("optimizers", list(OPTIMIZERS), "With which rules.")
flags.DEFINE_bool("quick", False, "For tuning: four workloads, two rules, and no slow peers.")
flags.DEFINE_bool("properties", True, "Also measure scaling, memory and overheads.")
flags.DEFINE_integer("rounds", 3, "How many turns each side takes.")
flags.DEFINE_float("seconds", 0.3, "The length of a turn.")
flags.DEFINE_string("output", "benchmark-results", "The directory for step.json and step.png.")
flags.DEFINE_bool("tune", False, "On a card, time the cuda backend's tunings instead of the peers.")
FLAGS = flags.FLAGS


def describe(facts):
    device = facts["device"]
    if facts["platform"] == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        device = f"{cores} cores of {model[1] if model else 'a CPU'}"
    return f"{device}, jax {facts['jax']}"


@contextlib.contextmanager
def neighbour(is_wanted):
    """A process that keeps one core busy, and stops by itself should this one die."""
    spin = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin if is_wanted else ""]) as process:
        try:
            yield
        finally:
            process.kill()


def cells_to_run(platform):
    """Each workload and rule, with what to time. The lookup does not depend on the rule."""
    suited = [*WORKLOADS, *WIDER, *(LARGE if platform != "cpu" else ())]
    for name in FLAGS.workloads or (QUICK if FLAGS.quick else suited):
        rules = FLAGS.optimizers
        if FLAGS.quick or name not in WORKLOADS:
            rules = [rule for rule in rules if rule in ("adagrad", "rowwise")]
        if EVERY[name].dtype == "int8":
            yield name, "sgd", ["lookup"]
        else:
            yield from ((name, x, ["step", "lookup"] if x == rules[0] else ["step"]) for x in rules)


def clocks(what, platform):
    """The clock for each table of results. A wait would hide a card's short step."""
    if platform == "gpu":
        return {what: "card", f"{what} by the host's clock": "host"}
    return {what: "each" if platform == "cpu" else "host"}


def measure_cell(ours, workers, workload, optimizer, kinds, platform):
    problem = (dataclasses.asdict(EVERY[workload]), optimizer, platform)
    expected = np.array(ours.set_up("ours", *problem)["sample"])
    tolerance = 1e-3 if EVERY[workload].dtype == "float32" else 2e-2
    peers = {}
    for peer in workers:
        if peer in ("optax", "xla") and (FLAGS.quick or workload in WIDER) and platform == "cpu":
            continue
        answer = workers[peer].set_up(peer, *problem)
        if "absent" in answer:
            logging.info("Without %s: %s", peer, answer["absent"])
            continue
        if (sample := answer.pop("sample")) is not None:
            error = np.linalg.norm(sample - expected) / np.linalg.norm(expected)
            if not error < tolerance:
                raise RuntimeError(
                    f"{peer} and ours differ by {error:.1e} on {workload}, {optimizer}."
                )
        peers[peer] = answer
        for what in kinds[:1] if peer == "floor" else kinds:
            with neighbour(EVERY[workload].busy):
                for key, clock in clocks(what, platform).items():
                    turns = [ours, workers[peer]], what, FLAGS.rounds, FLAGS.seconds, clock
                    peers[peer][key] = dict(
                        zip(["ours_ms", "peer_ms"], alternate(*turns), strict=True)
                    )
        workers[peer].tear_down()
    cell = {"workload": workload, "optimizer": optimizer, "peers": peers}
    for what in kinds:
        for key, clock in clocks(what, platform).items():
            beside = [times[key]["ours_ms"] for times in peers.values() if key in times]
            beside = beside or alternate([ours], what, FLAGS.rounds, FLAGS.seconds, clock)
            cell[key] = float(np.median(beside))
    logging.info("%s, %s: %.3g ms", workload, optimizer, cell[kinds[0]])
    return cell


def main(_):
    os.environ["BENCHMARK_BACKEND"] = FLAGS.backend
    with Worker() as probe:
        facts = probe.describe()
    platform = facts["platform"]
    if FLAGS.tune:
        names = FLAGS.workloads or ["64x4096x20-zipf", "dlrm-26-tables", *LARGE]
        return tuning.search({x: EVERY[x] for x in names}, platform, FLAGS.rounds, describe(facts))
    with (
        Worker() as ours,
        rival(ours, platform) as other,
        Worker(FLAGS.torch_python) as torch,
        Worker(checkout=os.path.abspath(FLAGS.release or ".")) as release,
    ):
        own = {"fbgemm": torch, "torch": torch, "release": release}
        workers = {x: own.get(x, other) for x in FLAGS.peers if x != "release" or FLAGS.release}
        cells = [measure_cell(ours, workers, *cell, platform) for cell in cells_to_run(platform)]
    with_properties = FLAGS.properties and not FLAGS.quick
    found = properties.measure(platform, FLAGS.rounds, FLAGS.seconds) if with_properties else []
    results = {"machine": describe(facts), "cells": cells, "properties": list(found)}
    print(report.text(results))
    folder = pathlib.Path(FLAGS.output)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "step.json").write_text(json.dumps(results, indent=1))
    report.plot(results, folder / "step.png")


if __name__ == "__main__":
    app.run(main)
