"""The job that both sides run, and how it is clocked. Only NumPy is needed here."""

import collections
import contextlib
import json
import pathlib
import re
import sys
import time

import numpy as np

SCORED_WEEKS = 4


class Clock:
    """Adds up the seconds of each part of the job, from when the process was started."""

    def __init__(self, started):
        self.started, self.seconds, self.first_step = started, collections.Counter(), None

    @contextlib.contextmanager
    def part(self, name):
        start = time.time()
        yield
        self.seconds[name] += time.time() - start


def auc(labels, scores):
    """The chance that a positive example scores above a negative one. Ties count half."""
    negatives, positives = np.sort(scores[labels == 0]), scores[labels != 0]
    ranks = sum(np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return float(ranks.mean() / 2 / len(negatives))


def run(make_side):
    """Trains week by week, scores the last weeks as the example does, and prints the figures.

    A side has `batches(week, seed)`, `train(batch)`, which returns its number of examples,
    `wait()`, and `score(batch)`, which returns labels and scores.
    """
    job = json.loads(sys.argv[1])
    clock, examples, aucs = Clock(job["started"]), 0, []
    clock.seconds["imports"] = time.time() - clock.started
    with clock.part("making the model"):
        side = make_side(job)
    ahead = job["label_delay"] + 1
    for week in range(len(job["weeks"]) - ahead):
        with clock.part("waiting for batches"):
            batches = iter(side.batches(week, seed=week))
            batch = next(batches)
        while batch is not None:
            with clock.part("later steps" if clock.first_step else "the first step"):
                examples += side.train(batch)
                if not clock.first_step:
                    side.wait()
                    clock.first_step = time.time() - clock.started
            with clock.part("waiting for batches"):
                batch = next(batches, None)
        if week + ahead >= len(job["weeks"]) - SCORED_WEEKS:
            with clock.part("later steps"):
                side.wait()
            with clock.part("scoring"):
                scored = [side.score(x) for x in side.batches(week + ahead, seed=None)]
                aucs.append(auc(*map(np.concatenate, zip(*scored, strict=True))))
    status = pathlib.Path("/proc/self/status").read_text()  # `getrusage` counts the parent's peak.
    found = {
        "examples": examples,
        "seconds": time.time() - clock.started,
        "first_step": clock.first_step,
        "peak_bytes": 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]),
        "auc": float(np.mean(aucs)),
        "parts": clock.seconds,
    }
    print(json.dumps(found))
