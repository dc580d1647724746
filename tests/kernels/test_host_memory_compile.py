"""Every operation on a table of 10^9 x 128 in host memory, compiled for H100s. Nothing runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparse_nnx as snx
from benchmarks import gpu
from sparse_nnx.ops import parts
from sparse_nnx.tables.grad import layout_of
from tests.helpers import feature, init

pytestmark = pytest.mark.cuda_compiler
ROWS, WIDTH = 10**9, 128
TABLE = 4 * ROWS * WIDTH


def abstract(devices, **fields):
    """A function that makes the tables and their state, and what it gives."""
    mesh = gpu.stand_in_mesh(devices)
    spec = feature("t", ROWS, WIDTH, snx.AdagradOptimizerSpec(), memory="host", **fields)

    def make():
        return init(spec, backend="cuda", mesh=mesh if devices > 1 else None)

    return make, gpu.with_host_memory(jax.eval_shape(make), mesh)


def check(devices, function, *args, donate=(), aliased=0, made=0, on_card=0):
    """The tables' arrays that are written in place, and the bytes that are new, all on the host."""
    memory = gpu.memory_with_host(devices, function, *args, donate=donate)
    assert memory.host_alias_size_in_bytes == aliased * TABLE // devices
    assert memory.host_output_size_in_bytes == (aliased * TABLE + made) // devices
    assert memory.host_temp_size_in_bytes == 0
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        < 2**30 + on_card // devices
    )


def step(tables, state, ids):
    return state.update(tables, snx.grad(lambda t: (t({"t": ids})["t"] ** 2).sum())(tables))


@pytest.mark.parametrize("devices", [1, 8])
def test_training(devices):
    (_, both), ids = abstract(devices), np.zeros((8192 * devices, 20), np.int32)
    check(devices, step, *both, ids, donate=(0, 1), aliased=2)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("initializer", [None, nnx.initializers.lecun_normal()], ids=["own", "any"])
def test_init(devices, initializer):
    check(devices, abstract(devices, initializer=initializer)[0], made=2 * TABLE)


@pytest.mark.parametrize("devices", [1, 8])
def test_rows_retrieval_and_conversion(devices):
    (_, (tables, _)), ids = abstract(devices), np.zeros(4096, np.int32)
    rows = np.zeros((4096, WIDTH), np.float32)
    check(
        devices,
        lambda t, ids, x: (t.get_rows("t", ids), t.top_k("t", x[:256], 100)),
        tables,
        ids,
        rows,
    )
    check(devices, lambda t, *xs: t.set_rows("t", *xs), tables, ids, rows, donate=0, aliased=1)
    # An integer copy keeps a hash of each original row on the card, to prove deltas.
    check(devices, lambda t: t.astype(jnp.int8), tables, made=ROWS * (WIDTH + 8), on_card=4 * ROWS)


@pytest.mark.parametrize("devices", [1, 8])
def test_admit(devices):
    (_, both), keys = abstract(devices, keyed=True), snx.as_keys(np.zeros(8192 * devices, int))

    def admit(tables, state, keys):
        return state.admit(tables, {"t": keys}, jax.random.key(0))

    check(devices, admit, *both, keys, donate=(0, 1), aliased=2)


def test_the_parts_of_checkpoints_and_deltas():
    """Each device moves its own, so one card stands for any number."""
    tables = abstract(1)[1][0]
    storage = layout_of(tables).stacks[0].storage
    shard = jax.tree.leaves(tables)[0]
    zero = np.int32(0)
    rows, where = np.zeros((2**15, WIDTH), np.float32), np.zeros(2**15, np.int32)
    check(1, lambda x, i: parts._take(storage, 2**15, x, i, i), shard, zero)
    check(1, lambda x, at: parts._take_rows("gpu", storage, WIDTH, x, at), shard, where)

    def put(*args):
        return parts._put("gpu", storage.on_device, storage, None, *args)

    check(1, put, shard, rows, zero, where, donate=0, aliased=1)
