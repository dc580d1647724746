"""The kernels through NVRTC, and whole steps through XLA's GPU compiler. Nothing runs."""

import re

import jax
import pytest

import sparse_nnx as snx
from benchmarks import gpu as gpu_target
from benchmarks.tpu import target as tpu_target
from sparse_nnx.check import cases
from sparse_nnx.kernels import cuda
from sparse_nnx.kernels.cuda import nvrtc
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import Storage
from tests.helpers import OPTIMIZERS, feature, init
from tests.kernels import tpu_cases
from tests.kernels.tpu_cases import BUSY, QUANTIZED, ids_of

pytestmark = pytest.mark.cuda_compiler


def compiled_kernels(card, spec, storage):
    """The gather, the check of offsets, the sort and the update, and what a norm adds."""
    found, (target,) = {}, nvrtc.architectures([gpu_target.CARDS[card]])

    def record(text):
        found[text] = nvrtc.compile_for(target, text)
        return [found[text].image]

    backend, groups = cuda.CudaBackend(record), cases.problem(40, storage.width)[0]
    storages = [storage, *map(storage.for_slot, Rule(spec, storage.width).array_specs[1:])]
    arrays = [jax.ShapeDtypeStruct(x.shape(256), x.dtype) for x in storages]

    def both(arrays):
        values = backend.gather(arrays[0], storage, groups, QUANTIZED)
        backend.norms(backend.gradient(groups, values, storage.width), [0])
        return cases.update(backend, arrays, storage, groups, values, spec)

    jax.eval_shape(both, arrays)
    assert len(found) == 6 and all(x.image.startswith(b"\x7fELF") for x in found.values())
    return found.values()


@pytest.mark.parametrize("card", gpu_target.CARDS)
@pytest.mark.parametrize("spec, width", [(BUSY, 20), (OPTIMIZERS["dormancy"][0], 1)])
def test_every_card(card, spec, width):
    compiled_kernels(card, spec, Storage.of_width(width))


@pytest.mark.parametrize("rule", OPTIMIZERS)
@pytest.mark.parametrize("width", [96, 512, 1024, 4096])
def test_no_rule_spills(rule, width):
    for kernel in compiled_kernels("H100", OPTIMIZERS[rule][0], Storage.of_width(width)):
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", kernel.log)) == {"0"}, kernel.log


def test_each_kind_of_card_gets_machine_code_if_nvrtc_knows_its_generation():
    assert nvrtc.architectures([80, 90, 80]) == ["sm_90", "sm_80"]
    assert nvrtc.architectures([99]) == ["sm_90"]
    assert nvrtc.architectures([990, 90])[1].startswith("compute_1")
    with pytest.raises(RuntimeError, match="compute capability .* or more.*has 3.5"):
        nvrtc.architectures([35])


def temporary_bytes(compiled, devices=1):
    assert not tpu_target.table_copies(compiled, 64 * 10**6 // devices)
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * 64 * 10**6 // devices
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "copies, form, most",
    [(1, {}, 23), (8, {}, 24), (1, {"ragged": True, "weighted": True, "combiner": "mean"}, 25)],
)
def test_dlrm_takes_few_launches_and_copies_nothing(copies, form, most):
    compiled = gpu_target.compiled_dlrm("cuda", copies, **form)
    assert (found := gpu_target.launches(compiled)).total() <= most and not found["CUB sort"], found
    assert compiled.memory_analysis().alias_size_in_bytes > 5 * 10**10
    assert compiled.memory_analysis().temp_size_in_bytes <= 70 * 2**20


def test_a_step_on_eight_cards():
    compiled = gpu_target.compiled_step("cuda", devices=8, optimizer=snx.AdamOptimizerSpec())
    assert temporary_bytes(compiled, 8) < 2**25 and "sparse_nnx_cuda_launch" in compiled.as_text()


def test_xla_keeps_the_radix_sort_with_weights():
    assert gpu_target.launches(gpu_target.compiled_step("xla", weighted=True))["CUB sort"] == 1


@pytest.mark.parametrize("backend", ["cuda", "xla"])
def test_a_bfloat16_step_casts_no_table(backend):
    compiled = gpu_target.compiled_step(backend, dtype=jax.numpy.bfloat16)
    assert temporary_bytes(compiled) < (8 if backend == "cuda" else 100) * 2**20


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_an_integer_lookup_copies_no_table(dtype):
    table = feature("t", 10**6, 64, None, dtype=getattr(jax.numpy, dtype))
    mesh = gpu_target.mesh_of()
    args = jax.eval_shape(lambda: init(table, backend="cuda")[0]), {"t": ids_of(4096, 20)}
    compiled = tpu_target.compile_for(
        mesh, lambda t, x: t(x), *tpu_target.placed(args, mesh), donate=()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_writing_rows_copies_no_table():
    args = (
        jax.eval_shape(lambda: init(feature("t", 10**6, 64), backend="cuda")[0]),
        *tpu_cases.NEW_ROWS,
    )
    args = tpu_target.placed(args, mesh := gpu_target.mesh_of())
    compiled = tpu_target.compile_for(mesh, tpu_cases.write_rows, *args, donate=0)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**23


@pytest.mark.parametrize("backend", ["cuda", "xla"])
def test_a_keyed_step_copies_neither_table_nor_vocabulary(backend):
    args = tpu_target.placed(tpu_cases.keyed_arguments(backend), mesh := gpu_target.mesh_of())
    memory = tpu_target.compile_for(mesh, tpu_cases.keyed_step, *args).memory_analysis()
    assert memory.alias_size_in_bytes > (2 * 256 + 23) * 10**7 and memory.temp_size_in_bytes < 10**8


def test_dlrm_on_eight_cards_takes_under_a_gibibyte():
    compiled = gpu_target.compiled_dlrm("cuda", devices=8, shrink=1)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_dense_work_overlaps_the_exchange():
    assert gpu_target.dense_work_during_exchanges(gpu_target.compiled_model("cuda")) > 0
