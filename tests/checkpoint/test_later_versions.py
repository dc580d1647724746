"""The checkpoints in tests/checkpoints/v2, v3 and v4 open whole. Never write them again.

Each holds `trained(mesh_of(2))`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.checkpoint import version_1_trees as trees
from tests.helpers import ROOT, assert_close, mesh_of

KEYS = [f"key {i}" for i in range(30)] + [2**40 + 1]
LEVELS = np.float32(np.arange(5)[:, None] + np.arange(18) % 16)  # Exact in every type.
ADAMW = snx.AdamWOptimizerSpec(0.5, epsilon=0.0, weight_decay=0.0, catch_up=True)


def untrained(mesh):
    def levels(dtype, optimizer=None, **options):
        return snx.Embed.from_weights(
            LEVELS, optimizer=optimizer, param_dtype=dtype, mesh=mesh, **options
        )

    options = {"embedding_init": nnx.initializers.ones, "mesh": mesh, "rngs": nnx.Rngs(0)}
    model = nnx.Dict(
        half=levels(jnp.bfloat16, ADAMW, track_changes=True),
        bytes=levels(jnp.int8),
        nibbles=levels(jnp.int4),
        keyed=snx.KeyedEmbed(40, 2, min_count=2, optimizer=trees.ROWWISE, **options),
        bias=nnx.Param(jnp.array([10.0])),
    )
    others = {"ensemble": trees.ensemble(mesh), "key": jax.random.key(0), "epoch": 0}
    return trees.with_optimizer(model, optax.sgd(1.0, momentum=0.5)) | others


def trained(mesh):
    tree = untrained(mesh)
    model, optimizer = tree["model"], tree["optimizer"]
    optimizer.admit(model.keyed, [*KEYS, *KEYS, "seen once"])
    loss = snx.grad(lambda m: m.half([3]).sum() + m.keyed(KEYS[-1:]).sum() + m.bias[0])
    optimizer.update(model, loss(model))
    return tree | {"key": jax.random.key(7), "epoch": 7}


@pytest.mark.parametrize("shards", [None, pytest.param(3, marks=pytest.mark.once)])
@pytest.mark.parametrize("version", ["v2", "v3", "v4"])
def test_it_opens_whole(shards, version):
    like = nnx.eval_shape(lambda: untrained(shards and mesh_of(shards)))
    tree = snx.restore(ROOT / "tests" / "checkpoints" / version, like)
    model, optimizer, touched = tree["model"], tree["optimizer"], np.eye(5)[3]
    assert_close(model.half.get_table().astype("float32"), LEVELS - 0.5 * touched[:, None], 0.01)
    ones = touched[:, None] * np.ones(18)
    slots = {"momentum": 0.1 * ones, "velocity": 0.001 * ones, "last_step": touched}
    assert_close(optimizer.get_slots("half"), slots)
    assert optimizer.changed_rows("half", since=0).tolist() == [3]
    assert_close((model.bytes.get_table(), model.nibbles.get_table()), (LEVELS, LEVELS))
    assert sorted(model.keyed.find(KEYS).tolist()) == list(range(31))
    assert_close(model.keyed(KEYS)[:, 0], [1] * 30 + [0])
    optimizer.admit(model.keyed, ["seen once"])
    assert model.keyed.find(["seen once"]) == 31
    members = nnx.vmap(snx.Embed.get_table)(tree["ensemble"]["model"].rowwise)
    assert_close(members, np.stack([trees.numbered(5, 96), 100 + trees.numbered(5, 96)]))
    assert (model.bias[0], tree["epoch"], tree["key"]) == (9, 7, jax.random.key(7))
    # The optimizer still knows its tables: no row counts as loaded, and no slot starts again.
    slots = optimizer.get_slots("keyed")
    optimizer.update(model, snx.grad(lambda m: m.half([1]).sum() + 0 * m.keyed(KEYS).sum())(model))
    assert optimizer.changed_rows("half", since=1, model=model).tolist() == [1]
    assert_close(optimizer.get_slots("keyed"), slots)
