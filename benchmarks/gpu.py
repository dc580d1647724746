"""Compiles for an NVIDIA card that is not there. It needs the `cuda-compiler` extra.

python -m benchmarks.gpu

That lists the launches and the temporary memory of DLRM's step on `cuda` and on `xla`, for an H100.
"""

import collections
import functools
import itertools
import re

import jax
import numpy as np
import optax
from flax import nnx
from jax.experimental import topologies

import sparse_nnx as snx
from benchmarks.common.report import markdown
from benchmarks.common.workloads import DLRM_BAGS, DLRM_ROWS
from benchmarks.tpu import target as tpu_target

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
    calls = re.findall(
        r' (fusion|sort|copy|conditional|while)\(|custom_call_target="([^"]+)"', entry
    )
    names = {"sparse_nnx_cuda_launch": "ours"}
    return collections.Counter(
        kind or ("CUB sort" if "cub" in target.lower() else names.get(target, target))
        for kind, target in calls
    )


def step(tables, state, ids, d_out):
    out, pullback = tables.vjp(ids)
    return *state.update(tables, pullback(d_out)), out


def keyed_step(tables, state, ids, d_out):
    return step(*state.admit(tables, ids, jax.random.key(0)), ids, d_out)


def compiled_step(
    backend,
    weighted=False,
    devices=1,
    *,
    ragged=False,
    rows=(10**6,),
    lengths=(20,),
    batch=4096,
    width=64,
    **fields,
):
    """A donated step, by default of Adagrad on 10^6 x 64, with 4096 x 20 ids."""
    mesh, fields = mesh_of(devices), {"optimizer": snx.AdagradOptimizerSpec(), **fields}
    is_keyed = fields.get("keyed", False)
    tables = [
        snx.TableSpec(name=f"t{i:04}", vocabulary_size=count, embedding_dim=width, **fields)
        for i, count in enumerate(rows)
    ]

    def init():
        options = {"backend": backend, "mesh": mesh if devices > 1 else None}
        features = [snx.FeatureSpec(name=table.name, table_spec=table) for table in tables]
        made = snx.EmbeddingTables.init(jax.random.key(0), features, **options)
        return made, snx.OptimizerState.init(made)

    def split(shape, dtype, spec=("x",)):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def bags(length):
        shape = (batch * length,) if ragged else (batch, length)
        ids, weights = split(shape, np.int32), split(shape, np.float32) if weighted else None
        ids = snx.Keys(ids, ids) if is_keyed else ids
        offsets = split((batch + 1,), np.int32, ())
        return snx.RaggedBags(ids, offsets, weights) if ragged else snx.Bags(ids, weights)

    both = [tpu_target.placed(x, mesh, x.partition_specs()) for x in jax.eval_shape(init)]
    ids = {table.name: bags(length) for table, length in zip(tables, lengths, strict=True)}
    d_out = {table.name: split((batch, width), np.float32) for table in tables}
    return tpu_target.compile_for(mesh, keyed_step if is_keyed else step, *both, ids, d_out)


def compiled_dlrm(backend, copies=1, devices=1, shrink=2, **options):
    """DLRM-DCNv2's 26 tables, or several smaller copies, with 8,192 examples for each card.

    The tables have half their rows, since all of them would not fit one card.
    """
    return compiled_step(
        backend,
        devices=devices,
        rows=[-(-rows // (copies * shrink)) for rows in DLRM_ROWS] * copies,
        lengths=DLRM_BAGS * copies,
        batch=8192 * devices // copies,
        width=128,
        optimizer=snx.RowwiseAdagradOptimizerSpec(),
        **options,
    )


def compiled_model(backend, devices=8):
    """A step of DLRM with its two stacks of dense layers, on a quarter of its tables."""
    mesh, rule = mesh_of(devices), snx.RowwiseAdagradOptimizerSpec()
    sizes = {
        f"t{i}": own for i, own in enumerate(zip(DLRM_ROWS, DLRM_BAGS, strict=True)) if i % 4 == 0
    }

    def layers(*widths):
        each = (
            (nnx.Linear(*pair, rngs=nnx.Rngs(0)), nnx.relu) for pair in itertools.pairwise(widths)
        )
        return nnx.Sequential(*itertools.chain.from_iterable(each))

    def make():
        tables = [
            snx.TableSpec(name=x, vocabulary_size=rows, embedding_dim=128, optimizer=rule)
            for x, (rows, _) in sizes.items()
        ]
        features = [snx.FeatureSpec(name=table.name, table_spec=table) for table in tables]
        model = nnx.Dict(
            tables=snx.EmbedCollection(features, rngs=nnx.Rngs(0), mesh=mesh, backend=backend),
            bottom=layers(13, 512, 256, 128),
            top=layers(128 * (len(sizes) + 1), 1024, 1024, 512, 256, 1),
        )
        return model, snx.Optimizer(model, optax.sgd(0.1))

    def step(model, optimizer, ids, dense):
        def loss(model):
            return model.top(
                jax.numpy.concatenate([model.bottom(dense), *model.tables(ids).values()], 1)
            ).mean()

        optimizer.update(model, snx.grad(loss)(model))
        return model, optimizer

    def placed(x):
        specs = x.partition_specs() if hasattr(x, "partition_specs") else None
        return tpu_target.placed(x, mesh, specs)

    both = jax.tree.map(
        placed, jax.eval_shape(make), is_leaf=lambda x: hasattr(type(x), "partition_specs")
    )
    batch, split = 8192 * devices, jax.NamedSharding(mesh, jax.P("x"))
    ids = {
        x: jax.ShapeDtypeStruct((batch, n), np.int32, sharding=split) for x, (_, n) in sizes.items()
    }
    dense = jax.ShapeDtypeStruct((batch, 13), np.float32, sharding=split)
    return tpu_target.compile_for(mesh, step, *both, ids, dense)


def stand_in_mesh(devices: int) -> jax.sharding.Mesh:
    """CPUs in place of the cards. A card that is not there has no host memory to name."""
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), ("x",))


def with_host_memory(both, mesh):
    """Abstract tables and their state, with the arrays of whole rows in pinned host memory."""

    def place(x, spec):
        holds_rows = x.ndim == 2 and x.dtype != np.int32 and x.size > 2**20  # Not a ledger.
        kind = "pinned_host" if holds_rows else "device"
        sharding = jax.NamedSharding(mesh, spec, memory_kind=kind)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return [jax.tree.map(place, x, x.partition_specs()) for x in both]


def memory_with_host(devices, function, *args, donate=()):
    """The memory of a program, lowered on the `stand_in_mesh` and compiled for the cards."""
    from jax._src import compiler
    from jax._src.lib import xla_client

    cards = tuple(mesh_of(devices).devices.flat)
    traced = jax.jit(function, donate_argnums=donate).trace(*args)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    options = compiler.get_compile_options(1, devices, np.arange(devices)[None])
    options.executable_build_options.use_spmd_partitioning = devices > 1
    program = cards[0].client.compile(module, xla_client.DeviceList(cards), options)
    return program.get_compiled_memory_stats()


def dense_work_during_exchanges(compiled) -> int:
    """How many matrix products the schedule has between the start and the end of an exchange."""
    running = products = 0
    for line in compiled.as_text().split("\nENTRY")[1].splitlines():
        if found := re.search(r" all-(?:to-all|gather)-(start|done)\(", line):
            running += 1 if found[1] == "start" else -1
        products += running > 0 and bool(re.search(r"cublas|%gemm_fusion\S* = ", line))
    return products


if __name__ == "__main__":
    rows = []
    forms = {
        "padded": {},
        "ragged, weighted, mean": {"ragged": True, "weighted": True, "combiner": "mean"},
    }
    cases = [(backend, 1, form) for backend in ("cuda", "xla") for form in forms]
    for backend, copies, form in [*cases, ("cuda", 8, "padded"), ("cuda", 40, "padded")]:
        found = launches(compiled := compiled_dlrm(backend, copies, **forms[form]))
        kinds = ", ".join(f"{n} {kind}" for kind, n in found.items())
        temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
        rows.append(
            [backend, str(26 * copies), form, f"{found.total()}: {kinds}", f"{temporary:.1f}"]
        )
    print(markdown(["backend", "features", "bags", "launches", "temporary MiB"], rows))
    rows = []
    for backend in ("cuda", "xla"):
        found = launches(compiled := compiled_dlrm(backend, devices=8, shrink=1))
        temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
        overlapped = dense_work_during_exchanges(compiled_model(backend))
        rows.append([backend, found.total(), f"{temporary:.0f}", overlapped])
    print(
        markdown(["on 8 cards", "launches", "temporary MiB", "products during an exchange"], rows)
    )
    rows = []
    for devices in (8, 64):
        steps = (compiled_dlrm("cuda", devices=devices, shrink=1, keyed=x) for x in (False, True))
        rows.append(
            [devices, *(f"{x.memory_analysis().temp_size_in_bytes / 2**20:.0f}" for x in steps)]
        )
    print(markdown(["cards", "temporary MiB, plain", "keyed"], rows))
