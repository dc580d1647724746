"""Counts the bytes of DLRM-DCNv2's exchange, and times a scaled-down step on CPU devices.

python -m benchmarks.exchange --torch_python .venv-peers/bin/python
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys

from absl import app, flags

from benchmarks.common.report import markdown

flags.DEFINE_string("torch_python", None, "A Python that has TorchRec.")
flags.DEFINE_string("release", None, "Another checkout of this package, built, to compare with.")
flags.DEFINE_list("parts", ["bytes", "devices", "processes"], "What to measure.")
flags.DEFINE_integer("rounds", 3, "How many turns each side takes.")
FLAGS, DISTRIBUTIONS = flags.FLAGS, ("uniform", "zipf")


def run(module, *jobs, python=sys.executable):
    """Runs a process for each job, all at once, and returns the first one's answer."""
    with contextlib.ExitStack() as stack:
        processes = []
        for job in jobs:
            command = [python, "-m", f"benchmarks.exchange.{module}", json.dumps(job)]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    return json.loads(outputs[0].splitlines()[-1])


def in_two(module, job, **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return run(module, *(job | {"rank": rank, "port": port} for rank in range(2)), **options)


def mebibytes(count):
    return f"{count / 2**20:,.1f}"


def count_bytes():
    rows = []
    for devices in (8, 64):
        for dtype, found in run("ours", {"what": "full_size", "devices": devices}).items():
            rows.append(
                [devices, dtype, *(mebibytes(found[x]) for x in (*DISTRIBUTIONS, "compiled"))]
            )
    print(
        markdown(
            ["devices", "exchange_dtype", "uniform, MiB", "Zipf, MiB", "compiled, at most"], rows
        )
    )
    rows = []
    for distribution in DISTRIBUTIONS:
        found = run(
            "ours", {"what": "small", "devices": 8, "distribution": distribution, "counts": True}
        )
        rows.append(
            [
                distribution,
                mebibytes(found["sent"]),
                mebibytes(found["stated"]),
                found["collectives"],
            ]
        )
    print(markdown(["scaled down, on 8", "MiB in the profile", "by summary", "collectives"], rows))


def compare(title, sides):
    """`sides` maps each name to a function of the distribution that times the step."""
    rows = []
    for distribution in DISTRIBUTIONS:
        turns = [[side(distribution)["ms"] for side in sides.values()] for _ in range(FLAGS.rounds)]
        rows.append(
            [distribution, *(f"{statistics.median(own):.0f}" for own in zip(*turns, strict=True))]
        )
    print(markdown([f"{title}, ms", *sides], rows))


def main(_):
    def job(distribution, devices, **more):
        return {"what": "small", "devices": devices, "distribution": distribution, **more}

    if "bytes" in FLAGS.parts:
        count_bytes()
    if "devices" in FLAGS.parts:
        sides = {"ours": lambda x: run("ours", job(x, 8))}
        if FLAGS.release:
            sides["release"] = lambda x: run(
                "ours", job(x, 8, checkout=os.path.abspath(FLAGS.release))
            )
        compare("8 devices", sides)
    if "processes" in FLAGS.parts:
        sides = {"ours": lambda x: in_two("ours", job(x, 1))}
        if FLAGS.torch_python:
            sides["TorchRec"] = lambda x: in_two(
                "torchrec_peer", {"distribution": x}, python=FLAGS.torch_python
            )
        compare("2 processes", sides)


if __name__ == "__main__":
    app.run(main)
