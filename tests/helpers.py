"""What several test files share."""

import json
import pathlib

import jax
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.check.cases import OPTIMIZERS, assert_close, normal, random_ids  # noqa: F401

ROOT = pathlib.Path(__file__).parent.parent
BACKENDS = {
    "cpu": ["xla", "cpu"],
    "gpu": ["xla", "cuda"],
    "tpu": ["xla", "tpu", "tpu_vector"],
}.get(jax.default_backend(), ["xla"])
# The interpreted kernels are slow to compile, so tests/kernels has them. Under the oldest JAX, CI
# also leaves `xla` to it.
every_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[pytest.mark.once] * (name != "cpu")) for name in BACKENDS],
)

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


def count_stacks(tables):
    return tables.summary().count("\n  stack ")


def mesh_of(*shape, explicit=False, platform="cpu"):
    """A mesh with axis "x", or with axes "data" and "x"."""
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    devices = np.array(jax.devices(platform)[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("data", "x")[-len(shape) :], axis_types=(kind,) * len(shape))


def processed(x, low=None, high=None, l2=None, l1=None, center=False, threshold=None):
    """A `GradientProcessor`, in NumPy."""
    x = np.clip(x, -np.inf if low is None else low, np.inf if high is None else high)
    if l2 is not None and np.sqrt((x * x).sum()) > l2:
        x = x * l2 / np.sqrt((x * x).sum())
    if l1 is not None and np.abs(x).sum() > l1:
        x = x * l1 / np.abs(x).sum()
    x = x - x.mean() if center and x.size else x
    return x if threshold is None else np.where(np.abs(x) < threshold, 0, x)
