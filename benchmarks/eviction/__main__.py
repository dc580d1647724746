"""python -m benchmarks.eviction --torch_python .venv-peers/bin/python"""

import json
import subprocess

import jax
import numpy as np
from absl import app, flags

import sparse_nnx as snx
from benchmarks.common import report
from benchmarks.eviction import workload

flags.DEFINE_string("torch_python", None, "A Python that has TorchRec.")


def step(tables, state, keys):
    hits = (tables.find("t", keys) >= 0).mean()
    tables, state = state.admit(tables, {"t": keys}, jax.random.key(0))
    served = (tables.find("t", keys) >= 0).mean()
    out, pullback = tables.vjp({"t": keys})
    return *state.update(tables, pullback(out)), hits, served


def ours(eviction):
    """The hit rates, and the share of a full table's misses that get a row in their own step."""
    table = snx.TableSpec(
        name="t",
        vocabulary_size=workload.CAPACITY,
        embedding_dim=1,
        optimizer=snx.SGDOptimizerSpec(),
        keyed=True,
        eviction=eviction,
    )
    tables = snx.EmbeddingTables.init(
        jax.random.key(0), [snx.FeatureSpec(name="t", table_spec=table)]
    )
    both, jitted, shares = (
        (tables, snx.OptimizerState.init(tables)),
        jax.jit(step, donate_argnums=(0, 1)),
        [],
    )
    for batch in workload.batches():
        *both, hits, served = jitted(*both, snx.as_keys(batch))
        shares.append((float(hits), float(served)))
    hits, served = np.transpose(shares)
    steady = slice(*workload.WINDOWS["steady"])
    return [*workload.hit_rates(hits), 1 - (1 - served[steady]).sum() / (1 - hits[steady]).sum()]


def main(_):
    rates = {f'`"{name}"`': ours(name) for name in ("lru", "lfu")}
    if flags.FLAGS.torch_python:
        command = [flags.FLAGS.torch_python, "-m", "benchmarks.eviction.torchrec_peer"]
        rates |= json.loads(subprocess.check_output(command))
    rows = [[name, *(f"{x:.2%}" for x in own), ""][:5] for name, own in rates.items()]
    print(report.markdown(["Hits", *workload.WINDOWS, "misses admitted at once"], rows))


if __name__ == "__main__":
    app.run(main)
