"""Measures 16-bit memory, row writes, tracking, statistics and optax rules on a CPU.

python -m benchmarks.operations
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparse_nnx as snx
from benchmarks.common import report
from benchmarks.common.timing import in_turns, peak_bytes, stepping
from benchmarks.common.workloads import WORKLOADS, Workload
from benchmarks.step.jax_peers import SPECS, JaxContestant, features_of, name_of

NAME = name_of(0)


def init(workload, rule="adagrad", **fields):
    features = features_of(workload, SPECS.get(rule), **fields)
    tables = snx.EmbeddingTables.init(jax.random.key(0), features)
    return tables, snx.OptimizerState.init(tables)


def training(workload, both, with_stats=False):
    def step(both, ids, grads):
        out, pullback = both[0].vjp(ids)
        grad = pullback(grads)
        return both[1].update(both[0], grad), (out, snx.stats(grad) if with_stats else None)

    return stepping(step, both, [JaxContestant().prepare(*x) for x in workload.batches()])


def memory():
    def train():
        workload = Workload(96, 4096, (20,), rows=(10**7,))
        step = training(workload, init(workload, "rowwise", dtype=jnp.bfloat16))
        return [jax.block_until_ready(step())[1] for _ in range(20)][-1]

    jnp.zeros(1).block_until_ready()
    yield ("GB to train 10^7 x 96 in bfloat16, with row-wise Adagrad", peak_bytes(train)[0] / 1e9)


def row_writes():
    def writing(rows):
        workload = Workload(64, 10_000, (1,), rows=(rows,))
        batches = [(jnp.asarray(x[0].ids[:, 0]), jnp.asarray(y[0])) for x, y in workload.batches()]
        return stepping(
            lambda x, *new: (x.set_rows(NAME, *new), None), init(workload, None)[0], batches
        )

    small, large = in_turns(writing(10**6), writing(10**7))
    yield "`set_rows` of 10,000 rows: time on 10^7 x 64 / on 10^6", large / small


def bookkeeping():
    for name in ("64x4096x20-zipf", "128x4096x20-uniform"):
        new = functools.partial(init, workload := WORKLOADS[name])
        ratios = []
        for turn in range(3):  # Where a table lies in memory affects its speed, so each goes first.
            steps = [(new,), (functools.partial(new, track_changes=True),), (new, True)]
            made = {
                i: training(workload, steps[i][0](), *steps[i][1:]) for i in np.roll(range(3), turn)
            }
            times = in_turns(*(made[i] for i in range(3)), rounds=6)
            ratios.append(np.array(times[1:]) / times[0])
        tracking, stats = np.exp(np.log(ratios).mean(axis=0))
        yield f"An Adagrad step with `track_changes` / without, {name}", tracking
        yield f"With `stats` / without, {name}", stats


def optax_rules():
    workload = WORKLOADS["64x4096x20-zipf"]
    batches = [(jnp.asarray(x[0].ids), jnp.asarray(y[0])) for x, y in workload.batches()]

    def step(both, ids, grads):
        both[1].update(both[0], snx.grad(lambda m: jnp.vdot(m(ids), grads))(both[0]))
        return both, None

    def training_by(tx, **rule):
        model = snx.Embed(10**6, 64, combiner="sum", rngs=nnx.Rngs(0), **rule)
        return stepping(step, (model, snx.Optimizer(model, tx)), batches)

    for name, spec in [
        ("adam", snx.AdamOptimizerSpec(0.01)),
        ("adamw", snx.AdamWOptimizerSpec(0.01)),
        ("adagrad", snx.AdagradOptimizerSpec(0.01)),
    ]:
        tx = getattr(optax, name)(0.01)
        # Where a table lies in memory affects its speed, so each is made first once.
        traced, own = in_turns(training_by(tx), training_by(tx, optimizer=spec), rounds=6)
        own_2, traced_2 = in_turns(training_by(tx, optimizer=spec), training_by(tx), rounds=6)
        ratio = np.sqrt(traced * traced_2 / (own * own_2))
        yield f"A step with `optax.{name}` / with the built-in rule", ratio

    def seconds_to_make():
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(8, 8, rngs=rngs) for _ in range(50)]
        model = nnx.Sequential(snx.Embed(1000, 8, rngs=rngs), *layers)
        start = time.perf_counter()
        snx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01)))
        return time.perf_counter() - start

    times = [seconds_to_make() for _ in range(5)]
    yield "Seconds to make an optimizer with a clip and AdamW, for 100 leaves: the first", times[0]
    yield "The same, for later ones", np.median(times[1:])


if __name__ == "__main__":
    print(report.figures([*memory(), *row_writes(), *bookkeeping(), *optax_rules()]))
