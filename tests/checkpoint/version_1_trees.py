"""The trees that commit 30bfa13 saved in tests/checkpoints/, as they were before their one step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparse_nnx as snx

ROWWISE = snx.RowwiseAdagradOptimizerSpec(1.0, epsilon=0.0)
DORMANT = snx.AdamOptimizerSpec(0.5, epsilon=0.0, mode=snx.LazyAdamMode.DORMANCY_DECAY)


def two_devices():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("x",))


def numbered(rows, width):
    """Row `i` has `i + j / 128` in column `j`."""
    return np.float32(np.arange(rows)[:, None] + np.arange(width) / 128)


def with_optimizer(model, tx=None):
    return {"model": model, "optimizer": snx.Optimizer(model, tx or optax.sgd(1.0))}


def single():
    item = snx.Embed(
        5,
        2,
        optimizer=ROWWISE,
        embedding_init=snx.RowIdInitializer(),
        rngs=nnx.Rngs(0),
        mesh=two_devices(),
    )
    model = nnx.Dict(item=item, bias=nnx.Param(jnp.array([10.0])))
    return with_optimizer(model, optax.sgd(1.0, momentum=0.5)) | {"epoch": 0}


def ensemble(mesh):
    """Two members, made by `vmap`. The second starts 100 above the first."""

    @nnx.vmap
    def member(start):
        def table(optimizer):
            return snx.Embed.from_weights(start + numbered(5, 96), optimizer=optimizer, mesh=mesh)

        return nnx.Dict(rowwise=table(ROWWISE), dormant=table(DORMANT))

    return with_optimizer(member(jnp.array([0.0, 100.0])))


def collection():
    """Two tables that share a stack, and a frozen one."""

    def feature(name, table, rows, width, optimizer):
        spec = snx.TableSpec(
            name=table,
            vocabulary_size=rows,
            embedding_dim=width,
            optimizer=optimizer,
            initializer=numbered(rows, width),
        )
        return snx.FeatureSpec(name=name, table_spec=spec)

    adagrad = snx.AdagradOptimizerSpec(1.0, 3.0)
    features = [
        feature("user", "users", 3, 20, adagrad),
        feature("seen", "items", 7, 24, adagrad),
        feature("tag", "tags", 4, 3, None),
    ]
    return with_optimizer(snx.EmbedCollection(features, rngs=nnx.Rngs(0)))
