"""Compiles for an NVIDIA card that is not there. It needs the `cuda-compiler` extra.

python -m benchmarks.gpu_target

That lists the launches and the temporary memory of a step on `cuda` and on `xla`, for an H100.
"""

import collections
import functools
import re

import jax
import numpy as np
from jax.experimental import topologies

import sparse_nnx as snx
from benchmarks import tpu_target
from benchmarks.report import markdown

CARDS = {"T4": 75, "A100": 80, "L4": 89, "H100": 90}
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "cub_version": '"3.1.2"',
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
}


@functools.cache
def mesh_of(devices: int = 1) -> jax.sharding.Mesh:
    """A 1-D mesh of H100s, with axis "x"."""
    card = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = f'gpu_device_info {{{card}}} platform_name: "CUDA" dnn_version_info {{major: 9}}'
    found = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{devices}"
    )
    return jax.sharding.Mesh(np.array(found.devices), ("x",))


def launches(compiled) -> collections.Counter:
    """The kernels in a compiled program's entry computation, by kind."""
    entry = compiled.as_text().split("\nENTRY")[1]
    calls = re.findall(r' (fusion|sort|copy)\(|custom_call_target="([^"]+)"', entry)
    names = {"sparse_nnx_cuda_launch": "ours"}
    return collections.Counter(
        kind or ("CUB sort" if "cub" in target.lower() else names.get(target, target))
        for kind, target in calls
    )


def step(tables, state, ids, d_out):
    out, pullback = tables.vjp(ids)
    return *state.update(tables, pullback(d_out)), out


def compiled_step(backend, weighted=False, devices=1, **fields):
    """A donated Adagrad step on 10^6 x 64, with 4096 x 20 ids."""
    mesh, ids = mesh_of(devices), jax.ShapeDtypeStruct((4096, 20), np.int32)
    fields = {"optimizer": snx.AdagradOptimizerSpec(), **fields}
    table = snx.TableSpec(name="t", vocabulary_size=10**6, embedding_dim=64, **fields)

    def init():
        options = {"backend": backend, "mesh": mesh if devices > 1 else None}
        features = [snx.FeatureSpec(name="t", table_spec=table)]
        tables = snx.EmbeddingTables.init(jax.random.key(0), features, **options)
        return tables, snx.OptimizerState.init(tables)

    both = [tpu_target.placed(x, mesh, x.partition_specs()) for x in jax.eval_shape(init)]
    bags = snx.Bags(ids, ids.update(dtype=np.float32) if weighted else None)
    batch = {"t": bags}, {"t": jax.ShapeDtypeStruct((4096, 64), np.float32)}
    batch = tpu_target.placed(batch, mesh, jax.tree.map(lambda _: jax.P("x"), batch))
    return tpu_target.compile_for(mesh, step, *both, *batch)


if __name__ == "__main__":
    rows = []
    for backend in ("cuda", "xla"):
        for weighted in (False, True):
            compiled = compiled_step(backend, weighted)
            kinds = ", ".join(f"{n} {kind}" for kind, n in launches(compiled).items())
            temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
            rows.append([backend, "yes" if weighted else "no", kinds, f"{temporary:.1f}"])
    print(markdown(["backend", "weights", "launches", "temporary MiB"], rows))
