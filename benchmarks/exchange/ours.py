"""Our side. Each job runs in a process of its own, and prints its answer as JSON."""

import json
import re
import sys

import jax
import numpy as np

from benchmarks.common.collectives import collectives_in, collectives_run
from benchmarks.common.workloads import DLRM_ROWS, RATE
from benchmarks.exchange import workload


def step(tables, state, ids):
    out, pullback = tables.vjp(ids)
    return state.update(tables, pullback(out))


def make(rows, mesh, **fields):
    import sparse_nnx as snx  # From the checkout that the job names.

    fields |= {"embedding_dim": workload.WIDTH, "optimizer": snx.RowwiseAdagradOptimizerSpec(RATE)}
    specs = [
        snx.TableSpec(name=x, vocabulary_size=n, **fields)
        for x, n in zip(workload.NAMES, rows, strict=True)
    ]
    features = [snx.FeatureSpec(name=spec.name, table_spec=spec) for spec in specs]
    tables = snx.EmbeddingTables.init(jax.random.key(0), features, mesh=mesh)
    return tables, snx.OptimizerState.init(tables)


def mesh_of(devices):
    jax.config.update("jax_num_cpu_devices", devices)
    return jax.sharding.Mesh(np.array(jax.devices()), ("x",))


def stated_bytes(tables, ids):
    return int(re.search(r"\(([\d,]+) bytes", tables.summary(ids))[1].replace(",", ""))


def full_size(devices):
    """The bytes that `summary` gives for real ids, and what the compiled step sends at most."""
    mesh, found = mesh_of(devices), {}
    batches = {x: workload.draw_ids(DLRM_ROWS, workload.FULL_BATCH, x) for x in ("uniform", "zipf")}
    for dtype in ("float32", "bfloat16"):
        both = jax.eval_shape(lambda dtype=dtype: make(DLRM_ROWS, mesh, exchange_dtype=dtype))
        found[dtype] = {name: stated_bytes(both[0], ids) for name, ids in batches.items()}
        shardings = jax.tree.map(
            lambda x: jax.NamedSharding(mesh, x), (*(x.partition_specs() for x in both), jax.P("x"))
        )
        compiled = jax.jit(step, in_shardings=shardings).lower(*both, batches["zipf"]).compile()
        usual = [x for x in collectives_in(compiled, devices).values() if not x.is_in_loop]
        largest = sorted(x.sent for x in usual if x.is_in_branch)[-2:]  # For rows, and gradients.
        found[dtype]["compiled"] = sum(largest) + sum(x.sent for x in usual if not x.is_in_branch)
    return found


def small(devices, distribution, counts=False, rank=None, port=None):
    """The scaled-down step's milliseconds and, with `counts`, the bytes that it sent."""
    if rank is not None:
        address = f"127.0.0.1:{port}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, rank, initialization_timeout=120, **options)
    mesh = mesh_of(devices)
    held = make(workload.SMALL_ROWS, mesh)
    given = workload.draw_ids(workload.SMALL_ROWS, workload.SMALL_BATCH, distribution)
    split = jax.NamedSharding(mesh, jax.P("x"))
    ids = {k: jax.make_array_from_callback(x.shape, split, x.__getitem__) for k, x in given.items()}
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*held, ids).compile()

    def once():
        nonlocal held
        held = jax.block_until_ready(compiled(*held, ids))

    found = {"ms": workload.median_milliseconds(once)}
    if counts:
        found["stated"] = stated_bytes(held[0], given)
        ran, _ = collectives_run(compiled, devices, *held, ids)
        found |= {"sent": sum(x.sent for x in ran), "collectives": len(ran)}
    return found


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    sys.path.insert(0, job.pop("checkout", ""))
    print(json.dumps({"full_size": full_size, "small": small}[job.pop("what")](**job)))
