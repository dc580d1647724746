"""One suite for every backend. With --accelerator, it runs on the attached device."""

import collections
import dataclasses
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import sparse_nnx as snx
from sparse_nnx import _compat
from sparse_nnx.check import cases, reference
from sparse_nnx.kernels.adapter import TpuSuitedBackend
from sparse_nnx.kernels.program import compile_rule
from sparse_nnx.kernels.registry import check_backend, get_backend, platform_of
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.sparsecore import SparseCoreBackend
from sparse_nnx.kernels.sparsecore.launch import OnHost
from sparse_nnx.kernels.tpu import TpuBackend
from sparse_nnx.kernels.update import Update
from sparse_nnx.kernels.xla import XlaOnTpuBackend
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.row_optimizer import Bookkeeping
from tests.helpers import BACKENDS, OPTIMIZERS, assert_close, normal
from tests.kernels import cuda_host


def _backends():
    platform = platform_of(jax.devices()[0])
    names = [*BACKENDS, "interpret"] if platform == "cpu" else BACKENDS
    for name in names:
        check_backend(name)
    found = {name: get_backend(name, platform) for name in names}
    if platform == "cpu":
        found["interpret"] = dataclasses.replace(found["interpret"], cores=2)
        found["tpu_on_host"] = dataclasses.replace(TpuBackend.on_host(), block=16)
        found["cuda_on_host"] = cuda_host.BACKEND
        found["xla_by_line"] = XlaOnTpuBackend(**dataclasses.asdict(found["xla"]))
        found["sparsecore_on_host"] = SparseCoreBackend(OnHost(workers=3, lanes=8, memory=2**18))
    if platform == "tpu" and _compat.supports_sparsecore():
        from jax.experimental.pallas import tpu

        if tpu.get_tpu_info().sparse_core:
            found["sparsecore"] = get_backend("sparsecore", platform)
    return found


KERNELS = _backends()
WIDTHS = [1, 2, 3, 8, 17, 48, 64, 100, 128, 129]


# The interpreters are slow, so under the oldest JAX, CI leaves them to test_races.py.
def backends(names):
    marks = {"xla": [], "cpu": [], "cuda": [pytest.mark.card]}
    marked = [pytest.param(x, marks=marks.get(x, [pytest.mark.once])) for x in names]
    return pytest.mark.parametrize("backend", marked, indirect=True)


every_backend = backends(KERNELS)
narrow_backends = backends(x for x in KERNELS if not re.match("tpu$|tpu_on|sparsecore", x))


@pytest.fixture
def backend(request):
    return KERNELS[request.param]


@pytest.mark.parametrize("width", [1, 3, 16, 48, 128, 200])
@every_backend
def test_gather(backend, width):
    cases.check_gather(backend, width, bags=40, weighted=width != 16, quantized=width in (3, 48))


@pytest.mark.parametrize("width", [2, 32, 129])
@every_backend
def test_scatter_add(backend, width):
    cases.check_scatter_add(backend, width, bags=40)


@pytest.mark.parametrize(
    "optimizer, width",
    [*zip(OPTIMIZERS, WIDTHS, strict=True), ("rowwise", 1), ("rowwise", 200), ("laprop", 24)],
)
@every_backend
def test_update(backend, optimizer, width):
    cases.check_update(backend, width, optimizer, bags=40, weighted=width != 64)


@pytest.mark.parametrize("width", [3, 16, 100])
@every_backend
def test_features_as_users_give_them(backend, width):
    cases.check_features(backend, width)


@pytest.mark.parametrize("bits, count", [(1, 70), (9, 3000), (30, 100), (32, 100)])
@every_backend
def test_sort_pairs(backend, bits, count):
    cases.check_sort_pairs(backend, bits, count)


@pytest.mark.parametrize("width", [2, 24, 128, 600])
@backends(x for x in KERNELS if re.match("xla$|cpu|cuda", x))
def test_bags_of_any_length(backend, width):
    cases.check_bags_of_any_length(backend, width)


@pytest.mark.parametrize("optimizer, width", [("adam", 600), ("rowwise", 1100), ("laprop", 4096)])
@backends(x for x in KERNELS if re.match("cpu|cuda", x))
def test_wide_rows(backend, optimizer, width):
    cases.check_update(backend, width, optimizer, bags=20, tolerance=1e-4)


@every_backend
def test_probe(backend):
    cases.check_probe(backend)


def _unfusable(xp, g, w, a):
    return w - xp.cumsum(g, axis=-1) * xp.arange(g.shape[-1])[None], a + g[:, ::-1]


@pytest.mark.parametrize("function, fused", [(cases.busy, True), (_unfusable, False)])
@every_backend
def test_user_rules(backend, function, fused):
    slots = collections.namedtuple("Slots", "a")(snx.SlotSpec())
    spec = snx.CustomOptimizerSpec(0.1, lambda g, w, a, _: function(jnp, g, w, a), None, slots)

    def expected(g, w, slots, _):
        w, a = function(np, g, w, slots["a"])
        return w, {"a": a}

    assert (compile_rule(Rule(spec, 20), spec.get_hyperparameters(0)) is not None) == fused
    cases.check_update(backend, 20, (spec, expected), tolerance=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("width", [1, 64])
def test_built_in_rules_are_fused(optimizer, width):
    spec = OPTIMIZERS[optimizer][0]
    rule = Rule(spec, width, (-1.0, None))
    program = compile_rule(rule, spec.get_hyperparameters(0))
    assert program is not None
    for name in {"cpu", "cuda", "cuda_on_host", "interpret", "tpu", "tpu_vector"} & set(KERNELS):
        assert KERNELS[name].fuses(program, rule, Storage.of_width(width))


@pytest.mark.parametrize("name", KERNELS)
def test_any_pattern_of_ids(name):
    """Runs that end at, before and after a block's edge; padding anywhere; nothing at all."""
    backend, (spec, expected_rule) = KERNELS[name], OPTIMIZERS["rowwise"]
    table, storage, values = normal(256, 16), Storage.of_width(16), normal(16, 16)

    @jax.jit
    def run(ids):
        groups, arrays = [cases.batch_of(ids, 16)], [cases.stored(table), jnp.ones(256)]
        new = cases.update(backend, arrays, storage, groups, [values], spec)
        return backend.gather(arrays[0], storage, groups)[0], *new

    runs = strategies.tuples(
        strategies.integers(-1, 40), strategies.sampled_from([1, 2, 15, 16, 17])
    )

    @hypothesis.given(strategies.lists(runs, max_size=30))
    def check(pattern):
        flat = [row for row, length in pattern for _ in range(length)]
        ids = np.array((flat + [-1] * 48)[:48], np.int32).reshape(16, 3)
        grads = reference.gradient(table.shape, ids, values)
        new, slots = reference.step(expected_rule, table, {"accumulator": np.ones(256)}, *grads, 1)
        assert_close(
            run(ids), (reference.lookup(table, ids), cases.stored(new), slots["accumulator"])
        )

    check()


@every_backend
def test_a_nan_stays_in_its_row(backend):
    cases.check_nan_stays_in_its_row(backend)


@pytest.mark.parametrize("ragged", [True, False])
@every_backend
def test_long_sums_are_accurate(backend, ragged):
    cases.check_long_sums(backend, ragged)


@pytest.mark.parametrize("width, real", [(16, 0.1), (128, 0.8)])
@every_backend
def test_bags_with_much_or_little_padding(backend, width, real):
    cases.check_sparse_bags(backend, width, real)


@narrow_backends
@pytest.mark.parametrize(
    "kind, width",
    [("int4", 20), ("int8", 3), ("bfloat16", 1), ("int4", 2), ("bfloat16", 40), ("int8", 130)],
)
def test_gather_of_narrow_types(backend, kind, width):
    cases.check_narrow_gather(backend, width, kind, tight=not isinstance(backend, TpuSuitedBackend))


@narrow_backends
@pytest.mark.parametrize("width, fused", [(24, True), (2, True), (130, True), (40, False)])
def test_bfloat16_update(backend, width, fused):
    cases.check_bfloat16_update(backend, width, not isinstance(backend, TpuSuitedBackend), fused)


@pytest.mark.parametrize("has_new_rows", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_rows_that_count_their_own_steps(name, has_new_rows):
    """At step 7, even rows are at their own step 2, if there are any new rows."""
    backend, (spec, expected_rule) = KERNELS[name], OPTIMIZERS["adam"]
    rule, (batches, padded) = Rule(Bookkeeping(spec, False, True), 8), cases.problem(9, 8)
    table, values = normal(256, 8), [normal(9, 8, seed=i) for i in range(3)]
    own = np.where(np.arange(256) % 2, 0, 2 * has_new_rows).astype(np.int32)
    slots = {"momentum": table / 2, "velocity": table**2}

    @jax.jit
    def run(arrays, flag):
        gradient = backend.gradient(batches, values, 8)
        scalars = rule.optimizer.get_hyperparameters(jnp.int32(6))
        return backend.update(
            arrays, Update(Storage.of_width(8), gradient, rule, scalars, has_new_rows=flag)
        )

    found, *_, counts = run([*map(cases.stored, (table, *slots.values(), own))], has_new_rows)
    dense, touched = cases.summed(table.shape, padded, values)
    young, old = (reference.step(expected_rule, table, slots, dense, touched, t)[0] for t in (2, 7))
    assert_close(
        (found, counts),
        (cases.stored(np.where(own[:, None], young, old)), own + (touched & (own > 0))),
    )
