"""What several test files share."""

import json
import pathlib

import chex
import jax
import numpy as np
import pytest

import sparse_nnx as snx
from tests import reference

ROOT = pathlib.Path(__file__).parent.parent
BACKENDS = {"cpu": ["xla", "cpu", "interpret"], "tpu": ["xla", "tpu", "tpu_vector"]}.get(
    jax.default_backend(), ["xla"]
)
# Under the oldest JAX, CI leaves the backends that are slow to compile to tests/kernels.
every_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[pytest.mark.once] * (name != "cpu")) for name in BACKENDS],
)

_ADAM = {"learning_rate": 0.1, "beta_2": 0.99, "epsilon": 1e-2}
# Each spec, with the function in `reference` that has the same hyperparameters written in.
OPTIMIZERS = {
    "sgd": (snx.SGDOptimizerSpec(0.1), reference.sgd),
    "nesterov": (
        snx.SGDOptimizerSpec(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        reference.nesterov,
    ),
    "adagrad": (snx.AdagradOptimizerSpec(0.1), reference.adagrad),
    "rowwise": (snx.RowwiseAdagradOptimizerSpec(0.1, epsilon=1e-3), reference.rowwise),
    "adagrad_momentum": (
        snx.AdagradMomentumOptimizerSpec(0.1, beta2=0.9, exponent=3.0),
        reference.adagrad_momentum,
    ),
    "adam": (snx.AdamOptimizerSpec(**_ADAM), reference.adam),
    "dormancy": (
        snx.AdamOptimizerSpec(**_ADAM, mode=snx.LazyAdamMode.DORMANCY_DECAY),
        reference.adam,
    ),
    "ftrl": (snx.FTRLOptimizerSpec(0.1, -0.5, 0.1, 0.2), reference.ftrl),
    "laprop": (snx.LaPropOptimizerSpec(0.1, eps=1e-3, rms_clip_threshold=0.7), reference.laprop),
    "f2a": (snx.F2AOptimizerSpec(0.1, l1_regularization_strength=0.01), reference.f2a),
}
SGD, ADAGRAD, ADAM = (OPTIMIZERS[name][0] for name in ("sgd", "adagrad", "adam"))


def cases(pattern):
    """The reference vectors in the matching files, as pytest parameters."""
    files = sorted((ROOT / "tests" / "vectors").glob(f"{pattern}.json"))
    assert files
    return [
        pytest.param(case, id=f"{file.stem}-{case['name']}")
        for file in files
        for case in json.loads(file.read_text())["cases"]
    ]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_ids(rows, *shape, seed=0):
    """Ids with repeats and about a fifth padding."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.2, -1, rng.integers(0, rows, shape)).astype(np.int32)


def feature(name="t", rows=20, width=4, optimizer=SGD, **fields):
    """A feature and its table, both called `name`."""
    spec = snx.TableSpec(
        name=name, vocabulary_size=rows, embedding_dim=width, optimizer=optimizer, **fields
    )
    return snx.FeatureSpec(name=name, table_spec=spec)


def holding(weights, optimizer=SGD, name="t", **fields):
    weights = np.asarray(weights, np.float32)
    return feature(name, *weights.shape, optimizer, initializer=weights, **fields)


def init(*features, processor=None, **options):
    tables = snx.EmbeddingTables.init(jax.random.key(0), list(features), **options)
    return tables, snx.OptimizerState.init(tables, processor)


@jax.jit
def train(tables, state, ids, d_out, where=True):
    """One step; returns the tables, the state and the lookup."""
    out, pullback = tables.vjp(ids)
    return *state.update(tables, pullback(d_out), where), out


def contents(tables, state):
    """Everything that training changes, by logical row."""
    names = {f.table_spec.name for f in jax.tree.leaves(tables.features)}
    values = {name: (tables.get_table(name), state.get_slots(name)) for name in names}
    return jax.device_get((values, state.step, state.invalid_ids))


def assert_close(actual, expected, tolerance=1e-5):
    def as_arrays(tree):
        return jax.tree.map(
            lambda x: np.asarray(x, np.float64), tree, is_leaf=lambda x: isinstance(x, list)
        )

    actual, expected = as_arrays(actual), as_arrays(expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def mesh_of(*shape, explicit=False):
    """A mesh with axis "x", or with axes "data" and "x"."""
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("data", "x")[-len(shape) :], axis_types=(kind,) * len(shape))
