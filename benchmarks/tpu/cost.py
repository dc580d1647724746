"""Estimates the instruction bundles for each id in the TPU kernels. It needs no libtpu.

python -m benchmarks.tpu.cost

The estimate is linear in four counts, and is fitted to loops whose bundles the real compiler
reported for v6e. It knows nothing of memory latency.
"""

import collections
import dataclasses
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import sparse_nnx as snx
from benchmarks.common.report import markdown
from benchmarks.common.workloads import WORKLOADS
from benchmarks.tpu import count as tpu_count
from benchmarks.tpu import lowering as tpu_lowering
from benchmarks.tpu.count import KINDS
from sparse_nnx.kernels.entries import Entries, SortedEntries, join, sort_by_row
from sparse_nnx.kernels.pallas.launch import Launcher
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.update import Gradient, Update
from sparse_nnx.storage.array import Storage

ROWS, ADAGRAD = 2**20, snx.AdagradOptimizerSpec()
_FULL = np.random.default_rng(0).permutation(ROWS)[:8192].astype(np.int32).reshape(1024, 8)
_PADDED = np.where(np.arange(8) < 4 + np.arange(1024)[:, None] % 5, _FULL, -1)
_BAGS = np.sort(np.random.default_rng(0).integers(0, 1024, 8192, np.int32))
STORAGES = [Storage.of_width(n, dtype) for dtype in (np.float32, jnp.bfloat16) for n in (128, 32)]
BATCHES = {
    "gather, full bags of 8": Entries(_FULL, None, None, 1024),
    "gather, a quarter padding": Entries(_PADDED, None, None, 1024),
    "gather, nine tenths padding": Entries(np.where(_FULL % 10, -1, _FULL), None, None, 1024),
    "gather, ragged": Entries(_FULL.ravel(), None, _BAGS, 1024),
    "update, distinct rows": Entries(_FULL, None, None, 1024),
    "update, 4096 x 20 Zipf": Entries(
        WORKLOADS["64x4096x20-zipf"].batches(1)[0][0][0].ids, None, None, 4096
    ),
}


def _operation(name, backend, storage, table, entries):
    if name.startswith("gather"):
        return backend.pool_groups(table, storage, [entries])
    slot = jnp.zeros(table.shape, jnp.float32)
    values, scalars = [jnp.zeros((entries.count, storage.width))], ADAGRAD.get_hyperparameters()
    rule = Rule(ADAGRAD, storage.width)
    joined = join([entries])
    gradient = Gradient(SortedEntries(*sort_by_row(joined), joined), values, storage.width)
    return backend.update([table, slot], Update(storage, gradient, rule, scalars))


def _module(chip, call, operands):
    abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    mesh = tpu_lowering.mesh_of(chip)
    return tpu_lowering.modules(tpu_lowering.lower_for(mesh, call, *abstract, donate=()))[0]


def backend_for(name, chip="v6e"):
    with jax.sharding.use_abstract_mesh(tpu_lowering.mesh_of(chip)):
        return get_backend(name, "tpu")


def loops_of(backend, batch, storage, chip="v6e", entries=None):
    """The counts of each loop in the kernels of one operation, and the ids that are not padding.

    The XLA operations run on the host. Each kernel is lowered and counted, and returns zeros.
    """
    calls, launch = [], Launcher.launch

    def counted(self, kernel, name, scalars, inputs, aliased, extra, scratch, cost, cores=None):
        def call(*flat):
            arrays = jax.tree.unflatten(structure, flat)
            return launch(self, kernel, name, *arrays, extra, scratch, cost, cores)

        flat, structure = jax.tree.flatten((scalars, inputs, aliased))
        jax.debug.callback(lambda *values: calls.append((call, values, cores)), *flat)
        return [*aliased, *(jnp.zeros(x.shape, x.dtype) for x in extra)]

    entries = entries or BATCHES[batch]
    table = jnp.zeros(storage.shape(4096), storage.dtype)  # No row is read, so any size serves.
    with mock.patch.object(Launcher, "launch", counted):
        jax.jit(functools.partial(_operation, batch, backend, storage))(table, entries)
    jax.effects_barrier()
    loops = [
        loop
        for call, values, cores in calls
        for loop in tpu_count.count(_module(chip, call, values), values, cores).values()
    ]
    return loops, int((entries.rows >= 0).sum())


def xla_operations(backend, batch, storage):
    """The costly XLA operations around the kernels, in all branches."""
    table = jax.ShapeDtypeStruct(storage.shape(ROWS), storage.dtype)
    operation = functools.partial(_operation, batch, backend, storage)
    mesh = tpu_lowering.mesh_of("v6e")
    text = tpu_lowering.lower_for(mesh, operation, table, BATCHES[batch], donate=()).as_text()
    names = collections.Counter(re.findall(r"stablehlo\.(\w+)", text))
    costly = {name: names.pop(name, 0) for name in ("sort", "gather", "scatter", "reduce_window")}
    others = names.total() - sum(names[name] for name in ("constant", "return", "custom_call"))
    return ", ".join([*(f"{n} {name}" for name, n in costly.items() if n), f"{others} others"])


def _scan_counts():
    """A segmented scan of 512 lines, which the compiler also measured."""

    def kernel(x, distance, out):
        x, distance = x[...], jnp.broadcast_to(distance[...], x.shape)
        for shift in (1 << bit for bit in range(9)):
            x += jnp.where(distance >= shift, pltpu.roll(x, shift, 0), 0.0)
        out[...] = x

    x = np.zeros((512, 128), np.float32)
    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))
    operands = [x, np.zeros((512, 1), np.int32)]
    return tpu_count.count(_module("v6e", call, operands), operands, None)[None]


def _vector(counts, ids):
    return np.array([counts[kind] for kind in KINDS]) / ids


def calibration():
    """`(loop, counts for each id, measured bundles)`, for the pinned kernels on 1024 bags of 8."""
    measured = {
        128: {"gather": (4.4, 7.4, 4.4), "gaps": 8.1, "update": (5.3, 7.4, 6.9, 6.8)},
        32: {"gather": (4.9, 12.6, 4.4), "gaps": 8.1, "update": (6.3, 12.5, 6.9, 6.8)},
    }
    # One block of the plain stream, without the second pass that keeps long sums accurate.
    pinned = dataclasses.replace(backend_for("tpu"), block=1024, unroll=1)
    entries = Entries(_FULL[:128], None, None, 128)
    gapped = entries.with_rows(jnp.asarray(entries.rows).at[0, 0].set(-1))
    rows = [("segmented scan", _vector(_scan_counts(), 512), 1.2)]
    for width, bundles in measured.items():
        storage = Storage.of_width(width)

        def over_entries(batch, entries, storage=storage):
            loops = loops_of(pinned, batch, storage, entries=entries)[0]
            return [x for x in loops if x[KINDS[1]] > 30 and (x[KINDS[2]] or not x[KINDS[3]])]

        fetch, add, write = over_entries("gather", entries)[-3:]
        gaps = max(over_entries("gather", gapped), key=lambda x: x[KINDS[1]] * (not x[KINDS[2]]))
        loops = {"gather: start DMAs": fetch, "gather: add": add, "gather: write": write}
        names = ("update: fetch", "update: add", "update: read", "update: write")
        loops |= dict(zip(names, over_entries("update", entries)[-4:], strict=True))
        loops["gather: close gaps"] = gaps
        figures = (*bundles["gather"], *bundles["update"], bundles["gaps"])
        for (name, counts), figure in zip(loops.items(), figures, strict=True):
            trips = counts[KINDS[0]] if name == "gather: write" else 1024
            rows.append((f"{name}, width {width}", _vector(counts, trips), figure))
    return rows


def fit(rows):
    """The bundles for each of `KINDS`, with the least relative error."""
    relative = np.array([counts / measured for _, counts, measured in rows])
    return scipy.optimize.nnls(relative, np.ones(len(rows)))[0]


def estimate(costs, backend, batch, storage, chip="v6e"):
    """The counts for each id, and each loop's estimated bundles for each id."""
    loops, ids = loops_of(backend, batch, storage, chip)
    vectors = [_vector(counts, ids) for counts in loops]
    return sum(vectors), [(x, float(x @ costs)) for x in vectors]


def main():
    rows = calibration()
    costs = fit(rows)
    print(
        "Bundles:", ", ".join(f"{x:.2f} for {k}" for x, k in zip(costs, KINDS, strict=True)), "\n"
    )
    table = [
        [name, *x.round(2), figure, f"{x @ costs:.1f}", f"{x @ costs / figure - 1:+.0%}"]
        for name, x, figure in rows
    ]
    print(markdown(["loop", *KINDS, "measured", "estimate", "error"], table), "\n")
    table = []
    for batch in BATCHES:
        for storage in STORAGES:
            pinned = "-"
            if storage.dtype == np.float32:
                pinned = f"{estimate(costs, backend_for('tpu'), batch, storage)[0] @ costs:.1f}"
            backend = backend_for("tpu_vector")
            counts, loops = estimate(costs, backend, batch, storage)
            parts = " + ".join(f"{x:.1f}" for _, x in loops if x >= 0.05)
            around = xla_operations(backend, batch, storage)
            table.append([batch, storage.width, storage.dtype, pinned, f"{counts @ costs:.1f}"])
            table[-1] += [parts, *counts.round(2), around]
    header = ["batch", "width", "type", "`tpu`", "`tpu_vector`", "by loop", *KINDS, "around it"]
    print(markdown(header, table))


if __name__ == "__main__":
    main()
