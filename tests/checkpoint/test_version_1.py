"""Checkpoints that commit 30bfa13 wrote open whole. Never write them again."""

import jax
import numpy as np
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.checkpoint import version_1_trees as trees
from tests.helpers import ROOT, assert_close


def opened(name, like):
    tree = snx.restore(ROOT / "tests" / "checkpoints" / name, like)
    states = {path: x.get_value() for path, x in tree["optimizer"].tables.items()}
    return tree, tree["model"], states


def test_a_table_beside_dense_state():
    """It was saved after one step on `2 * item([3]).sum() + bias`."""
    tree, model, states = opened("v1", trees.single())
    state, trace = states["item/embedding"], jax.tree.leaves(tree["optimizer"].opt_state)
    assert_close(model.item.get_table(), np.outer([0, 1, 2, 2, 4], [1, 1]))
    assert_close((state.get_slots("embedding"), state.step), ({"accumulator": [0, 0, 0, 4, 0]}, 1))
    assert_close((model.bias[...], tuple(trace)), ([9], ([1],)))
    assert tree["epoch"] == 7


@pytest.mark.parametrize("sharded, onto_mesh", [(False, False), (True, True), (True, False)])
def test_tables_with_batch_axes(sharded, onto_mesh):
    """The step gave a gradient of ones to row 1 of the first member, and row 4 of the second."""
    like = trees.ensemble(trees.two_devices() if onto_mesh else None)
    _, model, states = opened("v1-ensemble" + "-sharded" * sharded, like)
    start = np.stack([trees.numbered(5, 96), 100 + trees.numbered(5, 96)])
    touched = np.eye(5)[[1, 4]]
    ones = touched[..., None] * np.ones(96)
    expected = {
        "rowwise": (start - ones, {"accumulator": touched}),
        "dormant": (
            start - 0.5 * ones,
            {"momentum": 0.1 * ones, "velocity": 0.001 * ones, "last_step": touched},
        ),
    }
    for name in expected:
        state = states[f"{name}/embedding"]
        slots = jax.vmap(lambda state: state.get_slots("embedding"))(state)
        assert_close((nnx.vmap(snx.Embed.get_table)(model[name]), slots), expected[name])
        assert state.step.tolist() == [1, 1]


def test_a_collection():
    """The step gave a gradient of ones to user 2, items 0 and 6, and the frozen tag 1."""
    _, model, states = opened("v1-collection", nnx.eval_shape(trees.collection))
    for name, shape, rows in [("users", (3, 20), [2]), ("items", (7, 24), [0, 6])]:
        ones = np.isin(np.arange(shape[0]), rows)[:, None] * np.ones(shape)
        assert_close(model.get_table(name), trees.numbered(*shape) - 0.5 * ones)
        assert_close(states["embedding"].get_slots(name), {"accumulator": 3 + ones})
    assert_close(model.get_table("tags"), trees.numbered(4, 3), 0)
    assert states["embedding"].step == 1
