"""What the library promises XLA about indices is true of the indices that XLA gets."""

import jax
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.check import cases
from sparse_nnx.kernels.xla import XlaBackend, XlaOnTpuBackend
from sparse_nnx.storage.array import Storage
from tests.helpers import OPTIMIZERS, feature, init, mesh_of, normal, random_ids, train

IN_BOUNDS = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS


@pytest.fixture
def verdicts(monkeypatch):
    """Checks each gather and scatter as it runs, after JAX has cast and wrapped its indices."""
    found = []

    def watch(primitive):
        bind = primitive.bind

        def checked(operand, indices, *rest, **params):
            numbers = params["dimension_numbers"]
            axes = getattr(numbers, "start_index_map", None) or numbers.scatter_dims_to_operand_dims
            limits = np.array([operand.shape[axis] for axis in axes])

            def check(indices):
                indices = np.asarray(indices)
                rows = [*map(tuple, np.reshape(indices, (-1, len(axes))).tolist())]
                if params["indices_are_sorted"]:
                    found.append(("sorted", rows == sorted(rows)))
                if params["unique_indices"]:
                    found.append(("unique", len(set(rows)) == len(rows)))
                if params["mode"] == IN_BOUNDS:
                    found.append(("in bounds", ((indices >= 0) & (indices < limits)).all()))

            if not numbers.operand_batching_dims:
                jax.debug.callback(check, indices)
            return bind(operand, indices, *rest, **params)

        monkeypatch.setattr(primitive, "bind", checked)

    jax.clear_caches()
    for primitive in (jax.lax.gather_p, jax.lax.scatter_p, jax.lax.scatter_add_p):
        watch(primitive)
    yield found
    jax.clear_caches()


def assert_kept(verdicts):
    jax.effects_barrier()
    assert set(verdicts) == {("sorted", True), ("unique", True), ("in bounds", True)}


@pytest.mark.parametrize("backend", [XlaBackend(), XlaOnTpuBackend()])
def test_the_kernels(verdicts, backend):
    groups = [cases.batch_of(random_ids(32, 200, 3), 8, normal(200, 3), rows=32)]
    storage = Storage.of_width(8)
    jax.jit(lambda x: cases.scatter_add(backend, x, storage, groups, [normal(200, 8)]))(
        normal(2, 128)
    )
    assert_kept(verdicts)


@pytest.mark.parametrize("shards", [None, 2])
def test_a_step(verdicts, shards):
    table = feature(optimizer=OPTIMIZERS["rowwise"][0], combiner="mean")
    options = {"backend": "xla", "processor": snx.GradientProcessor().set_max_norm(1.0)}
    tables, state = init(table, mesh=shards and mesh_of(shards), **options)
    bags = snx.RaggedBags(random_ids(20, 30), np.array([2, 2, 9, 25]))
    jax.block_until_ready(train(tables, state, {"t": bags}, {"t": normal(3, 4)}))
    assert_kept(verdicts)
