"""Measures a vocabulary of 10^7 rows: how it fills, `find`, and the step of a `KeyedEmbed`.

python -m benchmarks.vocabulary --torch_python .venv-peers/bin/python
"""

import dataclasses
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx

import sparse_nnx as snx
from benchmarks.common import report
from benchmarks.common.timing import in_turns, stepping
from benchmarks.common.workloads import FULL, Workload, key_of
from benchmarks.step.jax_peers import SPECS
from benchmarks.step.worker import Worker, alternate

flags.DEFINE_string("torch_python", sys.executable, "A Python that has PyTorch and FBGEMM.")
CAPACITY = 10**7
admit = jax.jit(snx.Vocabulary.admit, donate_argnums=0)


def filling():
    count = 10**6
    numbers = np.arange(count)
    kinds = {"random": key_of(numbers), "consecutive": numbers, "string": numbers.astype(str)}
    for kind, raw in kinds.items():
        vocabulary = snx.Vocabulary.init(count)
        for percent, keys in enumerate(snx.as_keys(raw).reshape(100, -1), 1):
            vocabulary, _, _ = admit(vocabulary, keys)
            if percent in (75, 90, 100):
                lost = int(vocabulary.evicted + vocabulary.refused)
                yield (f"Keys refused or evicted at {percent}% of 10^6, {kind}", lost)


def finding():
    workload = Workload(1, 4096, (20,), rows=(int(FULL * CAPACITY),))
    with Worker() as ours, Worker(flags.FLAGS.torch_python) as peer:
        problem = dataclasses.asdict(workload), "", "cpu"
        yield "Bytes a row", ours.set_up("find", *problem)["bytes"] / CAPACITY
        if "absent" not in peer.set_up("zch", *problem):
            times = alternate([ours, peer], "lookup", 9, 0.2)
            yield "Milliseconds to `find` 81,920 uniform keys", times[0]
            yield "That / FBGEMM's `zero_collision_hash`", times[0] / times[1]


def training(distribution, new, is_full, eviction="lru"):
    """The share `new` of each step's keys is new, so there are more batches than steps.

    A full table holds the known keys, and others that never come again.
    """
    known = int(FULL * CAPACITY)
    workload, rng = Workload(64, 4096, (20,), distribution, (known,)), np.random.default_rng(0)
    options = {"optimizer": SPECS["adagrad"], "combiner": "sum", "rngs": nnx.Rngs(0)}
    keyed = snx.KeyedEmbed(CAPACITY, 64, eviction=eviction, **options)
    plain, vocabulary = snx.Embed(CAPACITY, 64, **options), keyed.vocabulary.get_value()
    for numbers in np.arange(CAPACITY if is_full else known)[::-1].reshape(-1, 10**5):
        vocabulary, _, _ = admit(vocabulary, snx.as_keys(key_of(numbers)))
    keyed.vocabulary.set_value(vocabulary)
    batches = [(x[0].ids, jnp.asarray(y[0])) for x, y in workload.batches()]

    def with_new_keys(ids, grads):
        numbers = np.where(rng.random(ids.shape) < new, rng.integers(known, 2**62, ids.shape), ids)
        return jax.device_put(snx.as_keys(key_of(numbers))), grads

    def step(both, ids, grads):
        model, optimizer = both
        if isinstance(model, snx.KeyedEmbed):
            optimizer.admit(model, ids)
        loss, gradient = snx.value_and_grad(lambda m: (m(ids) * grads).sum())(model)
        optimizer.update(model, gradient)
        return both, loss

    count = 1000 if new < 0.1 else 110
    fresh = [with_new_keys(*x) for x in itertools.islice(itertools.cycle(batches), count)]
    steps = [
        stepping(step, (model, snx.Optimizer(model, optax.sgd(0.1))), own)
        for model, own in ((keyed, fresh), (plain, jax.device_put(batches)))
    ]
    # Only some steps evict, so a timing spans enough of them to include its share.
    together = 50 if new < 0.1 else 5
    runs = [lambda once=once: [once()[1] for _ in range(together)] for once in steps]
    times = in_turns(*runs, turn=1e-3)
    kind = f"{distribution}, {f'full, {eviction}' if is_full else 'with room'}"
    yield (
        f"A `KeyedEmbed` step with {new:.0%} new keys / an `Embed` step, {kind}",
        times[0] / times[1],
    )


def main(_):
    tables = [(False,), (True, "lru"), (True, "lfu")]
    cases = itertools.product(("uniform", "zipf"), (0.01, 0.2), tables)
    steps = [figure for *case, table in cases for figure in training(*case, *table)]
    print(report.figures([*filling(), *finding(), *steps]))


if __name__ == "__main__":
    app.run(main)
