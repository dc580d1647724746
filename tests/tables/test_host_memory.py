"""`memory="host"` on a card or its stand-in, against the same tables in device memory."""

import dataclasses
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.ops import parts
from sparse_nnx.tables import summary
from tests.helpers import (
    ADAGRAD,
    ADAM,
    SGD,
    assert_close,
    contents,
    feature,
    init,
    mesh_of,
    normal,
    random_ids,
)
from tests.kernels import stand_in

pytestmark = pytest.mark.card


def wide_kinds(tree):
    return {
        x.sharding.memory_kind
        for x in jax.tree.leaves(tree)
        if x.ndim == 2 and x.shape[1] == 128 and x.dtype != np.int32
    }


def embed_in(memory, rule=ADAGRAD, kind=snx.Embed, **options):
    return kind(40, 6, optimizer=rule, memory=memory, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    "shards, fields",
    [
        (None, {"optimizer": ADAM, "dtype": jnp.bfloat16, "slot_dtype": jnp.bfloat16}),
        (
            2,
            {
                "optimizer": snx.RowwiseAdagradOptimizerSpec(0.1),
                "initializer": nnx.initializers.lecun_normal(),
            },
        ),
    ],
)
def test_training_saving_and_serving(shards, fields, tmp_path):
    ids = {
        "a": snx.RaggedBags(random_ids(50, 30), np.array([2, 9, 9, 20, 28])),
        "b": random_ids(9, 4, 2),
    }

    @jax.jit(donate_argnums=(0, 1))
    def step(tables, state):
        return state.update(
            tables, snx.grad(lambda t: sum(x.sum() for x in t(ids).values()))(tables)
        )

    found = {}
    for memory in "device", "host":
        features = feature("a", 50, 6, memory=memory, **fields), feature("b", 9, 6)
        tables, state = step(*init(*features, mesh=shards and mesh_of(shards, platform="cuda")))
        tables = tables.set_rows("a", [3, -1, 3], normal(3, 6))
        snx.save(tmp_path / memory, (tables, state))
        tables, state = snx.restore(tmp_path / "device", (tables, state))
        served = tables.astype(jnp.int8)
        found[memory] = (
            contents(tables, state),
            served.get_rows("a", [3, 7]),
            served.top_k("a", normal(2, 6), 3),
        )
    assert wide_kinds(state) <= {"pinned_host"} and wide_kinds(tables) == wide_kinds(served) == {
        "pinned_host",
        "device",
    }
    assert wide_kinds(pickle.loads(pickle.dumps(tables))) == {"pinned_host", "device"}
    assert "all in host memory but" in tables.summary()
    assert_close(found["host"], found["device"])
    like = init(feature("a", 50, 6, **fields), feature("b", 9, 6))
    trained = snx.restore(tmp_path / "host", like)
    assert_close(contents(*trained), found["device"][0], 1e-2 if "dtype" in fields else 1e-5)


def test_a_keyed_module_is_changed_in_place():
    keys, found = snx.as_keys(np.arange(12).reshape(4, 3) * 2**40), {}
    for memory in ("device", "host"):
        embed = embed_in(memory, kind=snx.KeyedEmbed)
        optimizer, before = snx.Optimizer(embed, optax.sgd(0.1)), jax.tree.leaves(embed)[0]
        optimizer.admit(embed, keys)
        assert before.is_deleted() == (memory == "host")

        @nnx.jit(donate_argnums=(0, 1))
        def step(embed, optimizer):
            optimizer.admit(embed, keys[:2])
            optimizer.update(embed, snx.grad(lambda m: m.attend(normal(4, 6), keys).sum())(embed))

        step(embed, optimizer)
        assert len(optimizer.evict(embed, "embedding", older_than=1)) == 6
        found[memory] = embed(keys), embed.get_table()
    assert_close(found["host"], found["device"])


@pytest.mark.stand_in
def test_a_lookup_loads_each_distinct_row_once():
    table = feature("t", 60, 8, memory="host")
    tables, ids = (
        jax.block_until_ready(init(table, dataclasses.replace(table, name="u")))[0],
        random_ids(30, 20, 5),
    )
    stand_in.reset_counts()
    jax.block_until_ready(tables({"t": ids, "u": snx.RaggedBags([59, 0, 40, 40, 58], [1, 4])}))
    assert stand_in.count("host bytes read") == 32 * len({*ids[ids >= 0], 0, 40})


@pytest.mark.stand_in
@pytest.mark.parametrize(
    "jit, copies",
    [
        (jax.jit, False),
        (nnx.jit(graph=False), False),
        (nnx.jit(donate_argnums=0), False),
        (nnx.jit, True),
    ],
)
def test_which_jits_copy_a_table_that_they_only_read(jit, copies):
    embed = jax.block_until_ready(
        snx.Embed(1024, 128, optimizer=None, memory="host", rngs=nnx.Rngs(0))
    )
    stand_in.reset_counts()
    jax.block_until_ready((jit(lambda m, ids: m(ids))(embed, np.arange(2)), embed))
    moved = stand_in.count("bytes copied") + stand_in.count("host bytes read")
    assert (moved >= 1024 * 128 * 4) == copies


def test_what_needs_the_whole_table_raises():
    embed = embed_in("host", SGD)
    with pytest.raises(TypeError, match="memory='host', and a dense gradient.*snx.grad"):
        nnx.grad(lambda m: m([1]).sum())(embed)
    with pytest.raises(TypeError, match="attend without ids.*top_k"):
        embed.attend(np.ones(6))
    with pytest.raises(NotImplementedError, match="can't have batch axes"):
        jax.vmap(
            lambda key: snx.EmbeddingTables.init(key, [feature(memory="host")], backend="cuda")
        )(jax.random.split(jax.random.key(0)))
    with pytest.raises(ValueError, match="in device memory here.*x.sharding"):
        jax.device_put(embed, jax.memory.Space.Device)([1])
    with pytest.raises(ValueError, match="Only backend='cuda'"):
        init(feature(memory="host"), backend="tpu")
    on_cpu = init(feature(memory="host"), mesh=mesh_of(1))
    assert wide_kinds(on_cpu) == {"device"}  # There it changes nothing.


def test_tables_that_cannot_fit_are_refused(monkeypatch):
    with pytest.raises(MemoryError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=478"):
        init(feature("t", 10**9, 128, memory="host"), backend="cuda")
    monkeypatch.setattr(summary, "_card_bytes", lambda _: 2**20)
    with pytest.raises(MemoryError, match='weights and slots.*memory="host"'):
        init(feature("t", 2**11, 128, ADAGRAD))


@pytest.mark.stand_in
@pytest.mark.parametrize(
    "cards, rule, limit", [(1, "snx.AdagradOptimizerSpec()", 2), (2, "None", 1)]
)
def test_the_limit_of_pinned_memory_is_right(cards, rule, limit, tmp_path):
    """One card is told a limit that works. Two cards each have the limit to themselves."""
    (tmp_path / "make.py").write_text(f"""
import jax, numpy as np, optax, sparse_nnx as snx
from flax import nnx
mesh = jax.sharding.Mesh(np.array(jax.devices()[:{cards}]), ("x",))
options = dict(memory="host", mesh=mesh, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
embed = snx.Embed(2_500_000, 128, optimizer={rule}, **options)
jax.block_until_ready((embed, snx.Optimizer(embed, optax.sgd(0.1))))
""")

    def make(limit):
        settings = {
            "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(limit),
            "STAND_IN_SKIP_LARGE_KERNELS": "1",
        }
        return stand_in.run(tmp_path / "make.py", **settings)

    done = make(limit)
    if cards == 1:
        done = make(re.search(r"MemoryError.*LIMIT_GB=(\d+)", done.stderr)[1])
    assert done.returncode == 0, done.stderr


class OnlySlices:
    def __init__(self, array):
        self.shape, self._array, self.longest = array.shape, array, 0

    def __getitem__(self, rows):
        self.longest = max(self.longest, len(self._array[rows]))
        return self._array[rows]


@pytest.mark.parametrize("options", [{"mesh": 2}, {"memory": "host", "backend": "cuda"}])
def test_pretrained_weights_load_in_parts(options, monkeypatch):
    monkeypatch.setattr(parts, "_PART_VALUES", 100)
    weights = OnlySlices(array := normal(70, 6))
    options = {
        name: mesh_of(x, platform="cuda") if name == "mesh" else x for name, x in options.items()
    }
    embed = snx.Embed.from_weights(weights, optimizer=None, param_dtype=jnp.int8, **options)
    assert weights.longest == 16
    assert (np.abs(embed.get_table() - array) <= np.ptp(array, axis=1)[:, None] / 509).all()
    with pytest.raises(ValueError, match="not finite"):
        embed.set_table(np.where(np.arange(70)[:, None] == 69, np.nan, array * 0))
    assert_close(embed.get_table(), array, 0.02)
    embed.set_table(-array)
    assert_close(embed.get_table(), -array, 0.02)
