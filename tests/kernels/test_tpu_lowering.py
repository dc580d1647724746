"""The TPU kernels, lowered to Mosaic by jaxlib. That needs no libtpu, and is less than compiling.

tpu_pins/ has, for each version of JAX, the fingerprints of the modules that the real compiler
accepted. A kernel with the same module still compiles. Of any other, nothing is known.
"""

import json
import pathlib
import re

import jax
import pytest

from tests.helpers import feature
from tests.kernels import tpu_cases
from tests.kernels.tpu_cases import COMPILED, Step, every_rule, ids_of

PINS = pathlib.Path(__file__).parent / "tpu_pins" / f"jax-{jax.__version__}.json"
LOWERED_ONLY = [*every_rule("tpu", devices=4), *every_rule("sparsecore", devices=4)]


def pytest_generate_tests(metafunc):
    if "step" in metafunc.fixturenames:
        pinned = metafunc.function is test_compiled_kernels_are_unchanged
        tpu_cases.parametrize(metafunc, COMPILED if pinned else LOWERED_ONLY)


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
        # A large batch calls both kernels once more, in other sizes, for its long sums.
        extra = 2 if step.name in ("many-ids", "pod") else 0
        assert found >= set(pinned) and len(found - set(pinned)) <= extra, (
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
