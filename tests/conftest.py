"""Sets the environment before JAX is imported: eight CPU devices, and libtpu kept offline."""

import collections
import gc
import importlib.metadata
import os
import zlib

import pytest

from tests.kernels import stand_in

# Each case compiles a kernel's interpreter, which takes seconds.
EMULATED = ["interpret", "tpu_on_host", "sparsecore_on_host", "xla_by_line"]


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="use the attached GPU or TPU")
    parser.addoption("--stand-in", action="store_true", help="only the tests for a stand-in card")
    parser.addoption("--tpu-compiler", action="store_true", help="also compile with libtpu")
    parser.addoption("--cuda-compiler", action="store_true", help="also compile for NVIDIA cards")
    parser.addoption("--s3", action="store_true", help="also start an S3 server, from `weed`")
    parser.addoption("--notebooks", action="store_true", help="also run the notebooks")
    parser.addoption("--slow", action="store_true", help="also run every test marked `once`")
    parser.addoption("--exhaustive", action="store_true", help="every case, not a seeded sample")
    parser.addoption("--half", action="store_true", help="half of the cases of each test")
    parser.addoption("--all-chips", action="store_true", help="take every rule to every TPU")


def pytest_report_header(config):
    if not config.getoption("--tpu-compiler"):
        return "TPU kernels are lowered and interpreted. To compile them too, pass --tpu-compiler."


def _beyond_the_sample(items):
    """Of a test's cases on an emulated backend, all but every fourth. Backends take turns."""
    seen = collections.Counter()
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        if (backend := params.get("backend")) in EMULATED and len(params) > 1:
            seen[item.function, backend] += 1
            if seen[item.function, backend] % 4 != 1 + EMULATED.index(backend) % 2:
                yield item


def _half_of_the_cases(items):
    """Half of each test's cases, rounded down. A hash of their names picks them."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        yield from sorted(own, key=lambda item: zlib.crc32(item.nodeid.encode()))[: len(own) // 2]


def pytest_collection_modifyitems(config, items):
    """Tests that need a flag are reported as deselected without it."""
    left_out = set()
    if not config.getoption("--exhaustive"):
        sampled = (item for item in items if item.get_closest_marker("sampled"))
        left_out = {*_beyond_the_sample(items), *_half_of_the_cases(sampled)}
    if not (config.getoption("--slow") or config.getoption("--exhaustive")):
        slow = (item for item in items if item.get_closest_marker("once"))
        left_out |= {item for item in slow if item.path.parent.name != "kernels"}
    for marker in ("tpu_compiler", "cuda_compiler", "notebooks", "s3"):
        if not config.getoption(marker):
            left_out |= {item for item in items if item.get_closest_marker(marker)}
    for item in items:
        is_for_card = any(item.get_closest_marker(x) for x in ("card", "stand_in"))
        if config.getoption("--stand-in"):
            (left_out.discard if is_for_card else left_out.add)(item)
        elif is_for_card and not (
            config.getoption("--accelerator") and item.get_closest_marker("card")
        ):
            left_out.add(item)
    if config.getoption("--half"):
        left_out |= set(_half_of_the_cases(item for item in items if item not in left_out))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    on_stand_in = config.getoption("--stand-in")
    if on_stand_in:  # This must come before JAX is imported.
        stand_in.install()
    from benchmarks.tpu import target as tpu_target

    if config.getoption("--tpu-compiler"):
        try:
            tpu_target.require_compiler()
        except ModuleNotFoundError as error:
            raise pytest.UsageError(f"--tpu-compiler was given. {error}") from error
    if not (config.getoption("--accelerator") or on_stand_in):
        tpu_target.prepare()
        # The tests' programs are tiny, so their time goes to compiling them.
        os.environ["XLA_FLAGS"] = (
            "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
            "--xla_cpu_parallel_codegen_split_count=1"
        )
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack the flag.
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    gc.set_threshold(100_000)  # Tracing makes many short-lived objects.
    import hypothesis
    import jax

    # Many tests compile the same small programs.
    jax.config.update(
        "jax_compilation_cache_dir", str(config.cache.mkdir("stand_in" if on_stand_in else "jax"))
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They take long to lower.
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_default_matmul_precision", "highest")
    if config.getoption("--accelerator") and jax.default_backend() == "cpu":
        raise pytest.UsageError("--accelerator was given, but JAX found no GPU or TPU.")
    hypothesis.settings.register_profile(
        "quick", derandomize=True, deadline=None, database=None, max_examples=25
    )
    hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of executables would exhaust the process's memory mappings."""
    yield
    import jax

    jax.clear_caches()
