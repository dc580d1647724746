"""Compiles the embeddings of MLPerf's DLRM-DCNv2 for a TPU pod slice. Nothing here runs on a TPU.

python -m benchmarks.tpu.pod
"""

import math
import time

from benchmarks.tpu import target as tpu_target

tpu_target.prepare()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from absl import app  # noqa: E402

import sparse_nnx as snx  # noqa: E402
from benchmarks.common.report import markdown  # noqa: E402
from benchmarks.common.workloads import DLRM_BAGS, DLRM_ROWS, RATE, Workload  # noqa: E402
from benchmarks.step.jax_peers import features_of, name_of, pure_step  # noqa: E402

BATCH_PER_DEVICE = 256


def describe(name, compile_it):
    start = time.perf_counter()
    compiled = compile_it()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    exchanged = sum(
        4 * math.prod(shape) for shape in tpu_target.result_shapes(compiled, "all-to-all")
    )
    sizes = (
        memory.output_size_in_bytes,
        memory.alias_size_in_bytes,
        memory.temp_size_in_bytes,
        exchanged,
    )
    return [name, *(f"{size / 2**20:,.1f}" for size in sizes), f"{seconds:.0f}"]


def measure(topology):
    mesh = tpu_target.mesh_of(topology)
    workload = Workload(128, BATCH_PER_DEVICE * mesh.size, DLRM_BAGS, rows=DLRM_ROWS)

    def init(key):
        features = features_of(workload, snx.AdagradOptimizerSpec(RATE))
        tables = snx.EmbeddingTables.init(key, features, mesh=mesh)
        return tables, snx.OptimizerState.init(tables)

    def batch(sizes, dtype):
        split = jax.NamedSharding(mesh, jax.P("x"))
        return {
            name_of(i): jax.ShapeDtypeStruct((workload.batch, n), dtype, sharding=split)
            for i, n in enumerate(sizes)
        }

    key = tpu_target.placed(jax.eval_shape(jax.random.key, 0), mesh)
    both = [tpu_target.placed(x, mesh, x.partition_specs()) for x in jax.eval_shape(init, key)]
    args = (*both, batch(DLRM_BAGS, jnp.int32), batch([128] * len(DLRM_ROWS), jnp.float32))
    return [
        describe(f"{topology}, init", lambda: tpu_target.compile_for(mesh, init, key, donate=())),
        describe(f"{topology}, step", lambda: tpu_target.compile_for(mesh, pure_step, *args)),
    ]


def main(_):
    rows = measure("v6e:16x16") + measure("v6e:2x4")
    print(f"jax {jax.__version__}. MiB on each device, at {BATCH_PER_DEVICE} examples each:\n")
    header = [
        "program",
        "results",
        "of them in place",
        "temporaries",
        "all-to-all, a round",
        "seconds to compile",
    ]
    print(markdown(header, rows))


if __name__ == "__main__":
    app.run(main)
