"""The kernels through the real TPU compiler. That shows that they compile, and no more."""

import jax
import pytest

from benchmarks.tpu import target as tpu_target
from tests.helpers import train
from tests.kernels import tpu_cases
from tests.kernels.tpu_cases import CHIPS, every_rule

pytestmark = pytest.mark.tpu_compiler
PODS = {8: "v6e:2x4", 256: "v6e:16x16"}


def pytest_generate_tests(metafunc):
    if "step" in metafunc.fixturenames:
        steps = [*every_rule("tpu"), *every_rule("sparsecore"), *tpu_cases.USER_RULES]
        steps += [step for step in tpu_cases.VECTOR if step.name != "many-ids"]
        tpu_cases.parametrize(metafunc, filter(tpu_cases.is_supported, steps))


def temporary_bytes(step):
    """Compiles a step, which must hold the kernels and copy no table."""
    mesh = tpu_target.mesh_of(PODS.get(step.devices, step.chip), step.devices)
    arguments = step.arguments(mesh)
    compiled = tpu_target.compile_for(mesh, train, *arguments)
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert f"{step.kernel_prefix}_gather" in text and f"{step.kernel_prefix}_update" in text
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments[:2]))
    assert memory.alias_size_in_bytes >= stored / mesh.size
    assert not tpu_target.table_copies(compiled, step.table.table_spec.vocabulary_size // mesh.size)
    return memory.temp_size_in_bytes


@pytest.mark.parametrize("chip", CHIPS["tpu"])
@pytest.mark.parametrize("width", [16, 64, 128])
def test_auto_gives_pallas_with_temporaries_that_ignore_the_vocabulary(chip, width):
    small, large = (temporary_bytes(tpu_cases.auto(chip, width, rows)) for rows in (2**21, 2**23))
    assert large <= small + 2**17 < 2**21  # Buffers are aligned a little differently.


def test_every_rule(step):
    assert temporary_bytes(step) < 2**24


def test_four_million_ids_build_no_array_of_rows():
    assert temporary_bytes(tpu_cases.MANY_IDS) < tpu_cases.MANY_IDS.ids.size * 128 * 4 / 10


def test_a_sharded_step():
    assert temporary_bytes(tpu_cases.SHARDED) < 2**24


def test_temporaries_do_not_grow_with_the_pod():
    few, many = (temporary_bytes(tpu_cases.pod(devices)) for devices in PODS)
    assert many <= 2 * few
