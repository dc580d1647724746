"""The kernels through the real TPU compiler. That shows that they compile, and no more."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from benchmarks import tpu_target
from sparse_nnx import _compat
from tests.helpers import ADAGRAD, OPTIMIZERS, feature, init, train

WIDTHS = [1, 8, 16, 48, 64, 128, 200, 512]
CHIPS = list(tpu_target.CHIPS)
QUANTIZED = snx.QuantizationConfig(min_value=-1, max_value=1, num_buckets=256)


def on(chip, *values):
    """A case for `chip`. Under the oldest JAX, CI compiles for one chip."""
    return pytest.param(*values, marks=[pytest.mark.once] * (chip != "v6e"))


def pytest_generate_tests(metafunc):
    """By default each rule gets one chip a backend, so that all chips and widths are covered."""
    if "rule" not in metafunc.fixturenames:
        return
    cases = []
    for backend, chips in [("tpu", CHIPS), ("sparsecore", CHIPS[1:])]:
        for (i, rule), (j, chip) in itertools.product(enumerate(OPTIMIZERS), enumerate(chips)):
            if metafunc.config.getoption("--all-chips") or i % len(chips) == j:
                width = WIDTHS[(i + 3 * (j - i % len(chips))) % 8]
                cases.append(on(chip, backend, chip, rule, width))
    metafunc.parametrize("backend, chip, rule, width", cases)


def refused_if_too_old(backend="sparsecore"):
    if backend == "sparsecore" and not _compat.supports_sparsecore():
        return pytest.raises(RuntimeError, match="needs jax 0.12.1 or newer")
    return contextlib.nullcontext()


def compile_step(mesh, table, ids, bags, sharded=False, **options):
    """Checks that a step holds the kernels and copies nothing. Returns its temporary bytes."""
    spec = table.table_spec
    both = jax.eval_shape(lambda: init(table, mesh=mesh if sharded else None, **options))
    both = [tpu_target.placed(x, mesh, x.partition_specs()) for x in both]
    batch = {"t": ids}, {"t": jax.ShapeDtypeStruct((bags, spec.embedding_dim), np.float32)}
    specs = jax.tree.map(lambda _: jax.P("x"), batch) if sharded else None
    compiled = tpu_target.compile_for(mesh, train, *both, *tpu_target.placed(batch, mesh, specs))
    memory, text = compiled.memory_analysis(), compiled.as_text()
    prefix = "sparse_nnx_sparsecore" if options.get("backend") == "sparsecore" else "sparse_nnx"
    assert f"{prefix}_gather" in text and f"{prefix}_update" in text
    assert memory.alias_size_in_bytes >= sum(4 * x.size for x in jax.tree.leaves(both)) / mesh.size
    assert not tpu_target.table_copies(compiled, spec.vocabulary_size // mesh.size)
    return memory.temp_size_in_bytes


@pytest.mark.parametrize("chip", [on(chip, chip) for chip in CHIPS])
@pytest.mark.parametrize("width", [16, 64, 128])
def test_auto_gives_pallas_with_temporaries_that_ignore_the_vocabulary(chip, width):
    mesh, ids = tpu_target.mesh_of(chip, 1), np.zeros((64, 4), np.int32)
    small, large = (
        compile_step(mesh, feature("t", rows, width, ADAGRAD), ids, 64) for rows in (2**21, 2**23)
    )
    assert large <= small + 2**17 < 2**21  # Buffers are aligned a little differently.


def test_every_rule(backend, chip, rule, width):
    rows = min(2**26, 2**28 // width)
    table = feature(
        "t",
        rows,
        width,
        OPTIMIZERS[rule][0],
        combiner="mean",
        quantization_config=QUANTIZED,
        weight_bounds=(-2, 2),
    )
    ids = snx.RaggedBags(np.zeros(300, np.int32), np.zeros(65, np.int32), np.ones(300, np.float32))
    with refused_if_too_old(backend):
        assert compile_step(tpu_target.mesh_of(chip, 1), table, ids, 64, backend=backend) < 2**24


def test_every_operation_of_a_user_rule_lowers():
    from tests.kernels.test_backends import busy

    spec = snx.CustomOptimizerSpec(
        0.1, lambda g, w, a, _: busy(jnp, g, w, a), None, (snx.SlotSpec(),)
    )
    compile_step(
        tpu_target.mesh_of("v5e", 1), feature("t", 2**22, 20, spec), np.zeros((8, 2), np.int32), 8
    )


@pytest.mark.once
def test_every_operation_that_sparsecore_fuses_lowers():
    def rule(g, w, rate):
        x = jnp.exp(-g) + jnp.log(jnp.abs(w)) * jnp.tanh(g) + jnp.sign(w) / jnp.sqrt(g)
        keep = ((g < w) & (g >= 0)) | (w > 1) | (w <= -1) | (g == 2) | (g != 3)
        return jnp.where(keep, jnp.clip(x, -rate, rate), w - jax.lax.rsqrt(g))

    table = feature("t", 2**22, 32, snx.CustomOptimizerSpec(0.1, rule))
    with refused_if_too_old():
        compile_step(
            tpu_target.mesh_of("v6e", 1), table, np.zeros(8, np.int32), 8, backend="sparsecore"
        )


def test_v5e_has_no_sparsecore():
    with pytest.raises((ValueError, RuntimeError), match="backend='sparsecore' needs"):
        compile_step(
            tpu_target.mesh_of("v5e", 1), feature(), np.zeros(8, np.int32), 8, backend="sparsecore"
        )


@pytest.mark.once
def test_four_million_ids_build_no_array_of_rows():
    ids = jax.ShapeDtypeStruct((2**16, 64), np.int32)
    temporaries = compile_step(
        tpu_target.mesh_of("v6e", 1), feature("t", 2**24, 128, ADAGRAD), ids, 2**16
    )
    assert temporaries < ids.size * 128 * 4 / 10


def test_a_sharded_step():
    table = feature("t", 2**26, 64, ADAGRAD)
    assert (
        compile_step(tpu_target.mesh_of("v6e:2x4"), table, np.zeros((512, 4), np.int32), 512, True)
        < 2**24
    )


@pytest.mark.once
def test_temporaries_do_not_grow_with_the_pod():
    few, many = (
        compile_step(
            mesh,
            feature("t", 2**21 * mesh.size, 128, ADAGRAD),
            np.zeros((256 * mesh.size, 8), np.int32),
            256 * mesh.size,
            True,
        )
        for mesh in map(tpu_target.mesh_of, ["v6e:2x4", "v6e:16x16"])
    )
    assert many <= 2 * few
