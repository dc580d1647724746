"""The training steps that are lowered for TPUs, and compiled where libtpu is installed.

Run as `python -m tests.kernels.tpu_cases`, it prints the fingerprints of their kernels.
"""

import dataclasses
import itertools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from benchmarks.tpu import lowering as tpu_lowering
from benchmarks.tpu import target as tpu_target
from sparse_nnx.check.cases import busy
from tests.helpers import ADAGRAD, ADAM, OPTIMIZERS, feature, init, train

WIDTHS = [1, 8, 16, 48, 64, 128, 200, 512]
CHIPS = {
    "tpu": ["v5e", "v5p", "v6e", "tpu7x"],
    "tpu_vector": ["v5e", "v5p", "v6e", "tpu7x"],
    "sparsecore": ["v5p", "v6e", "tpu7x"],
}
QUANTIZED = snx.QuantizationConfig(min_value=-1, max_value=1, num_buckets=256)


@dataclasses.dataclass(frozen=True)
class Step:
    """A step on one table, sharded if there are several devices.

    Attributes:
      routine: whether it runs without --all-chips.
    """

    name: str
    backend: str
    chip: str
    table: snx.FeatureSpec
    ids: Any
    devices: int = 1
    routine: bool = True

    @property
    def id(self):
        return f"{self.backend}-{self.chip}x{self.devices}-{self.name}"

    @property
    def kernel_prefix(self):
        suffixes = {"sparsecore": "_sparsecore", "tpu_vector": "_vector"}
        return "sparse_nnx" + suffixes.get(self.backend, "")

    def arguments(self, mesh):
        """Abstract tables, state, ids and gradients, placed on the mesh."""
        sharded, ragged = self.devices > 1, isinstance(self.ids, snx.RaggedBags)
        options = {"mesh": mesh if sharded else None, "backend": self.backend}
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Rows are laid out for a TPU.
            both = jax.eval_shape(lambda: init(self.table, **options))
        both = [tpu_target.placed(x, mesh, x.partition_specs()) for x in both]
        bags = len(self.ids.offsets) - 1 if ragged else len(self.ids)
        d_out = jax.ShapeDtypeStruct((bags, self.table.table_spec.embedding_dim), np.float32)
        batch = {"t": self.ids}, {"t": d_out}
        specs = jax.tree.map(lambda _: jax.P("x"), batch) if sharded and not ragged else None
        return *both, *tpu_target.placed(batch, mesh, specs)

    def lower(self):
        mesh = tpu_lowering.mesh_of(self.chip, self.devices)
        return tpu_lowering.lower_for(mesh, train, *self.arguments(mesh))


def ids_of(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def every_rule(backend, devices=1):
    """Each rule on each chip. The routine ones give a rule one chip, and cover every width."""
    chips = CHIPS[backend]
    ids = snx.RaggedBags(ids_of(300), ids_of(65), jax.ShapeDtypeStruct((300,), np.float32))
    options = {"combiner": "mean", "quantization_config": QUANTIZED, "weight_bounds": (-2, 2)}
    for (i, rule), (j, chip) in itertools.product(enumerate(OPTIMIZERS), enumerate(chips)):
        width = WIDTHS[(i + 3 * (j - i % len(chips))) % 8]
        table = feature("t", min(2**26, 2**28 // width), width, OPTIMIZERS[rule][0], **options)
        routine = i % len(chips) == j and (devices == 1 or i < 2)
        yield Step(f"{rule}-{width}", backend, chip, table, ids, devices, routine)


def auto(chip, width, rows):
    table = feature("t", rows, width, ADAGRAD)
    routine = (rows, chip) == (2**21, "v6e")
    return Step(f"{rows}x{width}", "auto", chip, table, ids_of(64, 4), routine=routine)


def pod(devices):
    table = feature("t", 2**21 * devices, 128, ADAGRAD)
    ids = ids_of(256 * devices, 8)
    return Step("pod", "auto", "v6e", table, ids, devices, routine=devices == 8)


def _all_that_sparsecore_fuses(g, w, rate):
    x = jnp.exp(-g) + jnp.log(jnp.abs(w)) * jnp.tanh(g) + jnp.sign(w) / jnp.sqrt(g)
    keep = ((g < w) & (g >= 0)) | (w > 1) | (w <= -1) | (g == 2) | (g != 3)
    return jnp.where(keep, jnp.clip(x, -rate, rate), w - jax.lax.rsqrt(g))


BUSY = snx.CustomOptimizerSpec(0.1, lambda g, w, a, _: busy(jnp, g, w, a), None, (snx.SlotSpec(),))
_FUSED = snx.CustomOptimizerSpec(0.1, _all_that_sparsecore_fuses)

USER_RULES = [
    Step("user-rule", "auto", "v5e", feature("t", 2**22, 20, BUSY), ids_of(8, 2)),
    Step("user-rule", "sparsecore", "v6e", feature("t", 2**22, 32, _FUSED), ids_of(8)),
]
MANY_IDS = Step("many-ids", "auto", "v6e", feature("t", 2**24, 128, ADAGRAD), ids_of(2**16, 64))
SHARDED = Step("sharded", "auto", "v6e", feature("t", 2**26, 64, ADAGRAD), ids_of(512, 4), 8)

_BFLOAT16 = feature("t", 2**24, 96, OPTIMIZERS["rowwise"][0], dtype=jnp.bfloat16)
VECTOR = [
    *every_rule("tpu_vector"),
    Step("padded", "tpu_vector", "v6e", feature("t", 2**24, 32, ADAGRAD), ids_of(4096, 20)),
    Step("wide", "tpu_vector", "v5p", feature("t", 2**18, 1024, ADAM), ids_of(4096, 20)),
    *(
        Step("bfloat16", "tpu_vector", chip, _BFLOAT16, ids_of(64, 4), routine=chip == "v6e")
        for chip in CHIPS["tpu_vector"]
    ),
    dataclasses.replace(USER_RULES[0], backend="tpu_vector"),
    dataclasses.replace(MANY_IDS, backend="tpu_vector", routine=False),
    dataclasses.replace(SHARDED, backend="tpu_vector"),
]

# The steps that the real compiler accepted at commit 30bfa13.
COMPILED = [
    *every_rule("tpu"),
    *every_rule("sparsecore"),
    *itertools.starmap(auto, itertools.product(CHIPS["tpu"], [16, 64, 128], [2**21, 2**23])),
    *USER_RULES,
    MANY_IDS,
    SHARDED,
    pod(8),
    pod(256),
]


def parametrize(metafunc, steps):
    """Runs a test on each of the steps. Under the oldest JAX, CI takes those for one chip."""
    chosen = [x for x in steps if x.routine or metafunc.config.getoption("--all-chips")]
    once = [pytest.mark.once]
    cases = [pytest.param(x, id=x.id, marks=once * (x.chip != "v6e")) for x in chosen]
    metafunc.parametrize("step", cases)


def is_supported(step):
    return step.backend != "sparsecore" or jax.__version_info__ >= (0, 12, 1)


def fingerprints(lowered):
    return [tpu_lowering.fingerprint(module) for module in tpu_lowering.modules(lowered)]


NEW_ROWS = ids_of(10_000), jax.ShapeDtypeStruct((10_000, 64), "float32")


def write_rows(tables, ids, rows):
    return tables.set_rows("t", ids, rows)


def keyed_arguments(backend):
    def make():
        options = {"optimizer": snx.AdagradOptimizerSpec(), "combiner": "sum", "backend": backend}
        embed = snx.KeyedEmbed(10**7, 64, rngs=nnx.Rngs(0), **options)
        return embed, snx.Optimizer(embed, optax.sgd(0.1)), snx.as_keys(np.zeros((4096, 20), int))

    return jax.eval_shape(make)


def keyed_step(embed, optimizer, keys):
    optimizer.admit(embed, keys)
    optimizer.update(embed, snx.grad(lambda m: (m(keys) ** 2).sum())(embed))
    return embed, optimizer


if __name__ == "__main__":
    found = {
        step.id: " ".join(fingerprints(step.lower())) for step in filter(is_supported, COMPILED)
    }
    print(json.dumps(found, indent=1))
