"""Times tracing, compiling and initializing with many tables.

python -m benchmarks.startup
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx

import sparse_nnx as snx
from benchmarks.common.report import markdown
from benchmarks.common.timing import seconds
from benchmarks.common.workloads import Workload
from benchmarks.step.jax_peers import SPECS, features_of, loss_of, pure_step

flags.DEFINE_list("tables", ["260", "1000"], "How many tables a step has.")


def nnx_step(model, optimizer, ids, grads):
    optimizer.update(model, snx.grad(lambda m: loss_of(m(ids), grads))(model))


def many_tables(count):
    """Tables of as many sizes, read by bags of eight lengths."""
    lengths = tuple(1 + i % 8 for i in range(count))
    workload = Workload(32, 256, lengths, rows=tuple(range(1000, 1000 + count)))
    features = features_of(workload, SPECS["adagrad"])
    took, model = seconds(lambda: snx.EmbedCollection(features, rngs=nnx.Rngs(0)))
    yield f"Initialize {count} stacked tables", took
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    ids = {x.name: jnp.zeros((256, n), jnp.int32) for x, n in zip(features, lengths, strict=True)}
    grads = dict.fromkeys(ids, jnp.zeros((256, 32)))
    both = model.tables, optimizer.tables["embedding"].get_value()
    step = jax.jit(pure_step, donate_argnums=(0, 1))
    yield (
        "Trace and compile their step",
        seconds(lambda: step.lower(*both, ids, grads).compile())[0],
    )
    step = nnx.jit(nnx_step, donate_argnums=(0, 1))
    took, _ = seconds(lambda: step.lower(model, optimizer, ids, grads).compile())
    yield "The same through `snx.grad`, with a loss term for each table", took


def keyed_tables():
    """A day of 30 keyed tables of different sizes, with a JAX initializer, in a cold process."""
    workload = Workload(16, 256, (1,) * 30, rows=tuple(range(1000, 31_000, 1000)))
    fields = {"keyed": True, "track_changes": True, "initializer": nnx.initializers.normal(0.02)}
    features, rng = features_of(workload, SPECS["rowwise"], **fields), np.random.default_rng(0)
    took, model = seconds(lambda: snx.EmbedCollection(features, rngs=nnx.Rngs(0)))
    more, optimizer = seconds(lambda: snx.Optimizer(model, optax.sgd(0.1)))
    yield "Initialize 30 keyed tables of different sizes, and their optimizer", took + more
    served = nnx.clone(model, arrays=True)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, keys, grads):
        optimizer.admit(model, keys)
        nnx_step(model, optimizer, keys, grads)
        return optimizer.step[...] + 0

    keys = {x.name: snx.as_keys(rng.integers(2**40, size=256)) for x in features}
    grads = dict.fromkeys(keys, np.ones((256, 16), np.float32))
    yield "Take their first step", seconds(lambda: step(model, optimizer, keys, grads))[0]
    with tempfile.TemporaryDirectory() as folder:
        delta, checkpoint, both = f"{folder}/delta", f"{folder}/checkpoint", (model, optimizer)
        yield "Save their first delta", seconds(lambda: snx.save_delta(delta, *both, since=0))[0]
        yield "Apply it", seconds(lambda: snx.apply_delta(delta, served, at=0))[0]
        yield "Save their first checkpoint", seconds(lambda: snx.save(checkpoint, both))[0]
        yield "Restore it", seconds(lambda: snx.restore(checkpoint, both))[0]


def separate_tables():
    rows = np.linspace(0.5, 1.5, 30) * 2e9 / 30 / (4 * 64)
    rngs, spec = nnx.Rngs(0), SPECS["sgd"]
    took, _ = seconds(lambda: [snx.Embed(int(n), 64, optimizer=spec, rngs=rngs) for n in rows])
    return "Initialize 30 separate `Embed`s of different sizes, 2 GB in all", took


def main(_):
    rows = [
        *keyed_tables(),
        separate_tables(),
        *(x for n in flags.FLAGS.tables for x in many_tables(int(n))),
    ]
    print(markdown(["", "seconds"], [[what, f"{took:.1f}"] for what, took in rows]))


if __name__ == "__main__":
    app.run(main)
