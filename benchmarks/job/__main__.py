"""Times the ranking example's training beside the same model's in TorchRec.

python -m benchmarks.job --torch_python .venv-peers/bin/python
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

from absl import app, flags

from benchmarks.common.report import markdown
from sparse_nnx.examples import purchases, ranking

flags.DEFINE_string("torch_python", None, "A Python that has TorchRec and pyarrow.")
flags.DEFINE_integer("rounds", 3, "How many turns each side takes, each with another seed.")
flags.DEFINE_integer("eviction_interval", 20, "The steps between TorchRec's admissions of new ids.")
FLAGS = flags.FLAGS


def describe(weeks):
    """The example's settings, for processes that can't import it."""
    return {
        "weeks": [str(x) for x in weeks],
        "label": purchases.LABEL,
        "label_delay": purchases.LABEL_DELAY,
        "ids": purchases.IDS,
        "capacities": purchases.CAPACITIES,
        "dense": purchases.DENSE,
        "width": ranking.WIDTH,
        "batch": ranking.BATCH,
        "table_rate": ranking.RULE.learning_rate,
        "dense_rate": ranking.DENSE_RATE,
    }


def run(python, module, job):
    command = [python, "-m", f"benchmarks.job.{module}", json.dumps(job | {"started": time.time()})]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=1800)
    found = json.loads(output.stdout.splitlines()[-1])
    training = found["parts"]["later steps"] + found["parts"]["waiting for batches"]
    return {
        "Examples a second, from start to end": found["examples"] / found["seconds"],
        "Examples a second, while training": found["examples"] / training,
        "Seconds to the end of the first step": found["first_step"],
        "Peak MiB": found["peak_bytes"] / 2**20,
        "AUC": found["auc"],
        **{f"Seconds of {name}": x for name, x in found["parts"].items()},
    }


def one_round(job, cache):
    for name in ("ours, cold cache", "ours, warm cache"):
        yield name, run(sys.executable, "ours", job | {"cache": str(cache)})
    if FLAGS.torch_python:
        own = {"eviction_interval": FLAGS.eviction_interval}
        yield "TorchRec", run(FLAGS.torch_python, "torchrec_peer", job | own)


def main(_):
    os.environ["JAX_PLATFORMS"] = "cpu"  # As TorchRec's side is.
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        job = describe(purchases.weeks_in(folder))
        rounds = [
            dict(one_round(job | {"seed": seed}, folder / f"cache-{seed}"))
            for seed in range(FLAGS.rounds)
        ]

    def median(side, what):
        x = statistics.median(own[side][what] for own in rounds)
        return f"{x:.4f}" if what == "AUC" else f"{x:,.{1 if x < 100 else 0}f}"

    sides = list(rounds[0])
    rows = [[what, *(median(side, what) for side in sides)] for what in rounds[0][sides[0]]]
    print(markdown(["", *sides], rows))


if __name__ == "__main__":
    app.run(main)
