"""Times the training step against its peers. Prints tables, and writes JSON and a plot.

python -m benchmarks.step --torch_python .venv-peers/bin/python
"""

import dataclasses
import json
import os
import pathlib
import re
import sys

import numpy as np
from absl import app, flags, logging

from benchmarks import properties, report
from benchmarks.worker import Worker, alternate, rival
from benchmarks.workloads import OPTIMIZERS, WORKLOADS

PEERS = ["fbgemm", "torch", "optax", "xla", "floor"]
flags.DEFINE_string("torch_python", sys.executable, "A Python that has PyTorch and FBGEMM.")
flags.DEFINE_list("peers", PEERS, "Whom to compare with. One that is not installed is left out.")
flags.DEFINE_list("workloads", list(WORKLOADS), "What to run.")
flags.DEFINE_list("optimizers", list(OPTIMIZERS), "With which rules.")
flags.DEFINE_bool("properties", True, "Also measure scaling, memory and overheads.")
flags.DEFINE_integer("rounds", 3, "How many turns each side takes.")
flags.DEFINE_float("seconds", 0.3, "The length of a turn.")
flags.DEFINE_string("output", "benchmark-results", "The directory for step.json and step.png.")
FLAGS = flags.FLAGS


def describe(facts):
    device = facts["device"]
    if facts["platform"] == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        device = f"{cores} cores of {model[1] if model else 'a CPU'}"
    return f"{device}, jax {facts['jax']}"


def measure_cell(ours, workers, workload, optimizer, platform):
    problem = (dataclasses.asdict(WORKLOADS[workload]), optimizer, platform)
    expected = np.array(ours.set_up("ours", *problem)["sample"])
    # The lookup does not depend on the optimizer.
    kinds = ["step", "lookup"] if optimizer == FLAGS.optimizers[0] else ["step"]
    peers = {}
    for peer in FLAGS.peers:
        answer = workers[peer].set_up(peer, *problem)
        if "absent" in answer:
            logging.info("Without %s: %s", peer, answer["absent"])
            continue
        if (sample := answer.pop("sample")) is not None:
            error = np.linalg.norm(sample - expected) / np.linalg.norm(expected)
            if not error < 1e-3:
                raise RuntimeError(
                    f"{peer} and ours differ by {error:.1e} on {workload}, {optimizer}."
                )
        peers[peer] = answer
        for what in kinds[:1] if peer == "floor" else kinds:
            times = alternate([ours, workers[peer]], what, FLAGS.rounds, FLAGS.seconds)
            peers[peer][what] = dict(zip(["ours_ms", "peer_ms"], times, strict=True))
        workers[peer].tear_down()
    cell = {"workload": workload, "optimizer": optimizer, "peers": peers}
    for what in kinds:
        beside = [times[what]["ours_ms"] for times in peers.values() if what in times]
        cell[what] = float(
            np.median(beside or alternate([ours], what, FLAGS.rounds, FLAGS.seconds))
        )
    logging.info("%s, %s: %.3g ms", workload, optimizer, cell["step"])
    return cell


def main(_):
    with Worker() as probe:
        facts = probe.describe()
    with (
        Worker() as ours,
        rival(ours, facts["platform"]) as other,
        Worker(FLAGS.torch_python) as torch,
    ):
        workers = {peer: torch if peer in ("fbgemm", "torch") else other for peer in FLAGS.peers}
        cells = [
            measure_cell(ours, workers, workload, optimizer, facts["platform"])
            for workload in FLAGS.workloads
            for optimizer in FLAGS.optimizers
        ]
    found = (
        properties.measure(facts["platform"], FLAGS.rounds, FLAGS.seconds)
        if FLAGS.properties
        else []
    )
    results = {"machine": describe(facts), "cells": cells, "properties": list(found)}
    print(report.text(results))
    folder = pathlib.Path(FLAGS.output)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "step.json").write_text(json.dumps(results, indent=1))
    report.plot(results, folder / "step.png")


if __name__ == "__main__":
    app.run(main)
