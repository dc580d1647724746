"""The TPU kernels, lowered to Mosaic by jaxlib. That needs no libtpu, and is less than compiling.

tpu_pins/ has, for each version of JAX, the fingerprints of the modules that the real compiler
accepted. A kernel with the same module still compiles. Of any other, nothing is known.
"""

import dataclasses
import json
import math
import pathlib
import re

import jax
import pytest

from benchmarks.tpu import cost as tpu_cost
from benchmarks.tpu import lowering as tpu_lowering
from benchmarks.tpu.count import KINDS
from sparse_nnx.storage.array import Storage
from tests.helpers import feature, init
from tests.kernels import tpu_cases
from tests.kernels.tpu_cases import COMPILED, Step, every_rule, ids_of

PINS = pathlib.Path(__file__).parent / "tpu_pins" / f"jax-{jax.__version__}.json"
LOWERED_ONLY = [*every_rule("tpu", devices=4), *every_rule("sparsecore", devices=4)]


def pytest_generate_tests(metafunc):
    if "step" in metafunc.fixturenames:
        steps = {
            test_compiled_kernels_are_unchanged: COMPILED,
            test_sharded_steps_lower: LOWERED_ONLY,
            test_vector_kernels_lower_and_fit_the_chip: tpu_cases.VECTOR,
        }
        tpu_cases.parametrize(metafunc, steps[metafunc.function])


def checked(step):
    """The lowered step, which must hold the kernels and write its tables in place.

    `None` if this JAX is too old for the backend, which must then be refused.
    """
    if not tpu_cases.is_supported(step):
        with pytest.raises(RuntimeError, match="needs jax 0.12.1 or newer"):
            step.lower()
        return None
    lowered = step.lower()
    text = lowered.as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert any(f"{step.kernel_prefix}_gather" in call for call in calls)
    updates = [call for call in calls if f"{step.kernel_prefix}_update" in call]
    assert updates and all("output_operand_alias" in call for call in updates)
    donated = len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text))
    assert donated == len(jax.tree.leaves(lowered.args_info[0][:2]))
    return lowered


def test_compiled_kernels_are_unchanged(step):
    if lowered := checked(step):
        assert PINS.exists(), (
            f"No kernels are pinned for jax {jax.__version__}, so it is not known that they "
            "compile. See 'The pinned TPU kernels' in docs/contributing.md."
        )
        pinned = json.loads(PINS.read_text())[step.id].split()
        found = set(tpu_cases.fingerprints(lowered))
        # For its long sums, a large batch calls both kernels once more, in other sizes. On a mesh,
        # the sum before the exchange calls the gather once more too.
        extra = {"many-ids": 2, "pod": 3}.get(step.name, 0)
        assert found >= set(pinned) and len(found - set(pinned)) == extra, (
            "A kernel differs from the one that the TPU compiler accepted. Undo the change, or see "
            "'The pinned TPU kernels' in docs/contributing.md."
        )


def test_sharded_steps_lower(step):
    checked(step)


def test_v5e_has_no_sparsecore():
    step = Step("none", "sparsecore", "v5e", feature(), ids_of(8))
    error = ValueError if tpu_cases.is_supported(step) else RuntimeError
    with pytest.raises(error, match="backend='sparsecore'.* needs"):
        step.lower()


def test_vector_kernels_lower_and_fit_the_chip(step):
    backend = tpu_cost.backend_for("tpu_vector", step.chip)
    assert backend.cores == tpu_lowering.DEVICES[step.chip][1]
    for module in tpu_lowering.modules(checked(step)):
        used = {"vmem": 0, "smem": 0}
        for argument in module.body.operations[0].regions[0].blocks[0].arguments:
            if found := re.match(
                r"memref<([\dx]+)x\w+, #tpu.memory_space<([vs]mem)", str(argument.type)
            ):
                *outer, lanes = map(int, found[1].split("x"))
                tiled = [*outer[:-1], -(-outer[-1] // 8) * 8] if outer else []
                used[found[2]] += 4 * math.prod(tiled) * -(-lanes // 128) * 128
        assert 0 < used["vmem"] <= backend.vmem_bytes and 0 < used["smem"] <= backend.smem_bytes


def test_before_v4_auto_gives_xla_and_a_named_backend_raises():
    step = Step("old", "auto", "v3", feature(), ids_of(8))
    assert "tpu_custom_call" not in step.lower().as_text()
    assert "tpu_custom_call" in dataclasses.replace(step, chip="v4").lower().as_text()
    for backend in ("tpu", "tpu_vector"):
        with pytest.raises(ValueError, match="needs a TPU v4 or later"):
            dataclasses.replace(step, backend=backend).lower()


def test_the_sharded_step_moves_no_single_elements():
    text = dataclasses.replace(tpu_cases.SHARDED, backend="tpu_vector").lower().as_text()
    singles = re.findall(r"gather.*slice_sizes = array<i64: 1>.*-> tensor<([\dx]+)x", text)
    assert all(math.prod(map(int, shape.split("x"))) <= 9 for shape in singles)  # One a shard.
    assert all("update_window_dims" in x for x in re.findall(r'"stablehlo.scatter".*', text))


@pytest.mark.once
@pytest.mark.parametrize(
    "batch, dmas",
    [
        ("gather, full bags of 8", 1),
        ("gather, nine tenths padding", 2),
        ("update, distinct rows", 5),
    ],
)
def test_vector_kernels_touch_no_single_row_and_skip_padding(batch, dmas):
    backend = tpu_cost.backend_for("tpu_vector", "v5p")
    loops, ids = tpu_cost.loops_of(backend, batch, Storage.of_width(32), "v5p")
    assert sum(loop[KINDS[2]] for loop in loops) == 0
    assert 0.8 * dmas < sum(loop[KINDS[0]] for loop in loops) / ids < 1.02 * dmas


def lowered_lookup(chip, tables):
    mesh = tpu_lowering.mesh_of(chip)
    return tpu_lowering.lower_for(mesh, lambda t, x: t(x), tables, {"t": ids_of(64, 4)}, donate=())


@pytest.mark.parametrize(
    "chip, dtype", [*zip(tpu_cases.CHIPS["tpu"], ["int8", "int4"] * 2, strict=True)]
)
def test_integer_tables_lower(chip, dtype):
    table = feature("t", 2**20, 48, None, dtype=getattr(jax.numpy, dtype))
    tables = jax.eval_shape(lambda: init(table, backend="tpu_vector")[0])
    assert "sparse_nnx_vector_gather" in lowered_lookup(chip, tables).as_text()


def test_what_the_pinned_kernels_do_not_serve():
    narrow = feature(dtype=jax.numpy.bfloat16)
    assert "tpu_custom_call" not in lowered_lookup("v6e", init(narrow)[0]).as_text()
    with pytest.raises(ValueError, match="serves only float32.*tpu_vector"):
        init(narrow, backend="tpu")
    tight = init(feature(width=48))[0]
    with pytest.warns(UserWarning, match=r"astype\(..., backend="):
        assert "tpu_custom_call" not in lowered_lookup("v6e", tight).as_text()
    laid_out_again = tight.astype("float32", backend="tpu")
    assert "tpu_custom_call" in lowered_lookup("v6e", laid_out_again).as_text()


@pytest.mark.once
def test_row_writes_and_a_keyed_step_lower():
    mesh = tpu_lowering.mesh_of("v6e")
    tables = jax.eval_shape(lambda: init(feature("t", 10**6, 64))[0])
    written = tpu_lowering.lower_for(
        mesh, tpu_cases.write_rows, tables, *tpu_cases.NEW_ROWS, donate=0
    )
    assert "tf.aliasing_output" in written.as_text()
    keyed = tpu_lowering.lower_for(mesh, tpu_cases.keyed_step, *tpu_cases.keyed_arguments("auto"))
    assert "sparse_nnx_update" in keyed.as_text() and "sparse_nnx_probe" not in keyed.as_text()
