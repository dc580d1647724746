"""What the TPU compiler says about our step and its peers. Nothing here runs on a TPU.

    python -m benchmarks.tpu.report

jax-tpu-embedding is left out unless it is installed. Each compilation has a process of its own,
since libtpu reads its flags once and that peer aborts on limits that it dislikes.
"""

import dataclasses
import functools
import importlib.util
import json
import subprocess
import sys
import time

from benchmarks.tpu import target as tpu_target

tpu_target.prepare()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from absl import app, flags  # noqa: E402

import sparse_nnx as snx  # noqa: E402
from benchmarks.common.report import markdown  # noqa: E402
from benchmarks.common.workloads import RATE, WORKLOADS  # noqa: E402
from benchmarks.step.jax_peers import features_of, pure_step  # noqa: E402

flags.DEFINE_list("chips", list(tpu_target.CHIPS), "Which chips to compile for.")
flags.DEFINE_string("job", None, "Internal: one compilation, as JSON.")


def shapes(workload):
    ids = jax.ShapeDtypeStruct((workload.batch, *workload.bags), jnp.int32)
    return ids, jax.ShapeDtypeStruct((workload.batch, workload.width), jnp.float32)


def ours(workload, mesh, backend="tpu"):
    def init():
        features = features_of(workload, snx.AdagradOptimizerSpec(RATE))
        tables = snx.EmbeddingTables.init(jax.random.key(0), features, backend=backend)
        return tables, snx.OptimizerState.init(tables)

    return pure_step, (*jax.eval_shape(init), *({"t00": x} for x in shapes(workload)))


def plain_xla(workload, mesh):
    """The step that one would write without a library, on a table `[V, D]`."""

    def step(table, accumulator, ids, grads):
        out = table[ids].sum(axis=1)
        rows, order = jax.lax.sort_key_val(ids.ravel(), jnp.arange(ids.size), is_stable=False)
        number = jnp.cumsum(jnp.append(0, rows[1:] != rows[:-1]))
        g = jax.ops.segment_sum(grads[order // ids.shape[1]], number, ids.size, True)
        rows = jnp.full_like(rows, len(table)).at[number].set(rows, indices_are_sorted=True)
        total = accumulator[rows] + g * g
        options = {"mode": "drop", "indices_are_sorted": True}
        table = table.at[rows].add(-RATE * g * jax.lax.rsqrt(total), **options)
        return table, accumulator.at[rows].set(total, **options), out

    table = jax.ShapeDtypeStruct((*workload.rows, workload.width), jnp.float32)
    return step, (table, table, *shapes(workload))


def jax_tpu_embedding(workload, mesh):
    """Its limits are those that its preprocessing observes on the very batch."""
    from jax.experimental.pallas import tpu
    from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        cores = tpu.get_tpu_info().sparse_core.num_cores
    ids = workload.batches(1)[0][0][0].ids

    def preprocess(most, most_unique, buffer=None):
        table = embedding_spec.TableSpec(
            name="t",
            vocabulary_size=workload.rows[0],
            embedding_dim=workload.width,
            initializer=jax.nn.initializers.zeros,
            optimizer=embedding_spec.AdagradOptimizerSpec(RATE),
            combiner="sum",
            max_ids_per_partition=most,
            max_unique_ids_per_partition=most_unique,
            suggested_coo_buffer_size_per_device=buffer,
        )
        output_shape = (workload.batch, workload.width)
        features = [
            embedding_spec.FeatureSpec(
                name="f", table_spec=table, input_shape=ids.shape, output_shape=output_shape
            )
        ]
        embedding.prepare_feature_specs_for_training(features, 1, cores)
        return features, *embedding.preprocess_sparse_dense_matmul_input(
            [ids],
            None,
            features,
            local_device_count=1,
            global_device_count=1,
            num_sc_per_device=cores,
        )

    *_, seen = preprocess(ids.size, ids.size)
    limits = (seen.max_ids_per_partition, seen.max_unique_ids_per_partition)
    buffer = cores * int(np.max(seen.required_buffer_size_per_sc["t"]))
    features, inputs, _ = preprocess(*(int(np.max(limit["t"])) for limit in limits), buffer)
    options = {"global_device_count": 1, "num_sc_per_device": cores}

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def step(table, accumulator, inputs, grads):
        variables = {
            "t": embedding.EmbeddingVariables(
                table, embedding_spec.AdagradSlotVariables(accumulator)
            )
        }
        out = embedding.tpu_sparse_dense_matmul(inputs, variables, features, **options)
        new = embedding.tpu_sparse_dense_matmul_grad(
            [grads], inputs, variables, features, **options
        )
        return *jax.tree.leaves(new), out

    stack = features[0].table_spec.stacked_table_spec
    table = jax.ShapeDtypeStruct((stack.stack_vocab_size, stack.stack_embedding_dim), jnp.float32)
    return step, (table, table, inputs, shapes(workload)[1])


STEPS = {
    "ours": ours,
    "ours, sparsecore": functools.partial(ours, backend="sparsecore"),
    "plain XLA": plain_xla,
    "jax-tpu-embedding": jax_tpu_embedding,
}


def compile_step(name, chip, workload, parts):
    mesh, workload = tpu_target.mesh_of(chip, 1), WORKLOADS[workload]
    workload = dataclasses.replace(workload, batch=workload.batch // parts)
    step, args = STEPS[name](workload, mesh)
    args, options = tpu_target.placed(args, mesh), {}
    if name == "jax-tpu-embedding":  # It keeps tables in a layout of its own.
        from jax.experimental.layout import Format, Layout

        own = Format(Layout((0, 1), ((8,),)), args[0].sharding)
        args = (
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own) for x in args[:2]),
            *args[2:],
        )
        options = {"out_shardings": (own, own, None)}
    start = time.perf_counter()
    compiled = tpu_target.compile_for(mesh, step, *args, **options)
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    copies = tpu_target.table_copies(compiled, workload.rows[0] * workload.width)
    return f"{memory.temp_size_in_bytes / 2**20:.2f} / {copies} / {seconds:.0f}"


def in_process(*job):
    command = [sys.executable, "-m", "benchmarks.tpu.report", "--job", json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(job, done.stderr[-1500:], file=sys.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def cell(name, chip, workload):
    """A step's figures, for the largest share of the batch that compiles."""
    if chip == "v5e" and name in ("ours, sparsecore", "jax-tpu-embedding"):
        return "-"  # It has no SparseCore.
    for parts in (1, 2, 4, 8, 16):
        if figures := in_process("compile_step", name, chip, workload, parts):
            return figures if parts == 1 else f"{figures} (1/{parts} batch)"
    return "does not compile"


def main(_):
    tpu_target.require_compiler()
    if flags.FLAGS.job:
        function, *args = json.loads(flags.FLAGS.job)
        return print(json.dumps(globals()[function](*args)))
    names = list(STEPS)[: None if importlib.util.find_spec("jax_tpu_embedding") else -1]
    rows = [
        [chip, workload, *(cell(name, chip, workload) for name in names)]
        for chip in flags.FLAGS.chips
        for workload in list(WORKLOADS)[:4]
    ]
    print(f"jax {jax.__version__}. Temporary MiB / table copies / seconds to compile:\n")
    print(markdown(["chip", "workload", *names], rows))


if __name__ == "__main__":
    app.run(main)
