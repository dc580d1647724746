"""Saves and restores a table with its slot, beside plain Orbax on the same arrays.

python -m benchmarks.checkpoints --directory /a/disk
"""

import collections
import functools
import os
import pathlib
import shutil
import tempfile

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import sparse_nnx as snx
from benchmarks.common.report import markdown
from benchmarks.common.timing import peak_bytes, seconds
from benchmarks.common.workloads import Workload
from benchmarks.operations import init

flags.DEFINE_string("directory", None, "Where to write. It needs room for the table and its slot.")
flags.DEFINE_float("gib", 4, "The size of the table. Its slot is as large.")
flags.DEFINE_integer("rounds", 3, "How many turns each side takes.")


def uncache(folder):
    """Has a restore read from the disk."""
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder, make, size):
    """Yields `(what, seconds, tables of memory beyond the tables themselves)`."""
    like, plain = jax.eval_shape(make), ocp.Checkpointer(ocp.StandardCheckpointHandler())
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    leaves = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device) for x in jax.tree.leaves(like)
    ]
    sides = {
        "snx": (snx.save, functools.partial(snx.restore, like=like)),
        "Orbax": (
            lambda path, tree: plain.save(path, jax.tree.leaves(tree)),
            lambda path: plain.restore(path, leaves),
        ),
    }
    for name, (save, restore) in sides.items():
        tree = make()
        peak, took, _ = peak_bytes(functools.partial(save, folder / name, tree))
        yield f"{name}: save", took, peak / size
        del tree
        uncache(folder)
        peak, took = peak_bytes(functools.partial(restore, folder / name))[:2]
        yield f"{name}: restore", took, peak / size - 2
        shutil.rmtree(folder / name)
    with ocp.CheckpointManager(folder / "managed") as manager:
        args = snx.SaveArgs(make())
        peak, took, _ = peak_bytes(lambda: manager.save(0, args=args))
        yield "snx: a background save, until training goes on", took, peak / size
    shutil.rmtree(folder / "managed")


def main(_):
    size, found = int(flags.FLAGS.gib * 2**30), collections.defaultdict(list)

    def make():
        """The slot is as random as the weights, as after training, so neither compresses."""
        tables, state = init(Workload(64, 1, (1,), rows=(size // 256,)))
        (weights, _), (slot, *counters) = jax.tree.leaves(tables), jax.tree.leaves(state)
        slot = jax.jit(lambda slot, x: slot + x * x, donate_argnums=0)(slot, weights)
        return seconds(lambda: (tables, jax.tree.structure(state).unflatten([slot, *counters])))[1]

    with tempfile.TemporaryDirectory(dir=flags.FLAGS.directory) as folder:
        for _ in range(flags.FLAGS.rounds):
            for what, *figures in measure(pathlib.Path(folder), make, size):
                found[what].append(figures)
                logging.warning("%s: %s", what, figures)
    rows = [
        [what, f"{np.median(x, axis=0)[0]:.1f}", f"{np.max(x, axis=0)[1]:.2f}"]
        for what, x in found.items()
    ]
    print(markdown(["", "seconds", "more memory, in tables"], rows))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Orbax logs dozens of lines a save.
    app.run(main)
