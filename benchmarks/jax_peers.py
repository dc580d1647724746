"""The contestants that run in JAX. Ours use only the public interface."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparse_nnx as snx
from benchmarks.workloads import EPSILON, PERIOD, RATE

SPECS = {
    "sgd": snx.SGDOptimizerSpec(RATE),
    "adagrad": snx.AdagradOptimizerSpec(RATE, 0.0, epsilon=EPSILON),
    "rowwise": snx.RowwiseAdagradOptimizerSpec(RATE, epsilon=EPSILON),
    "adam": snx.AdamOptimizerSpec(RATE, epsilon=EPSILON),
}


def name_of(index):
    return f"t{index:02}"


def features_of(workload, spec, **fields):
    tables = [
        snx.TableSpec(
            name=name_of(i),
            vocabulary_size=rows,
            embedding_dim=workload.width,
            optimizer=spec,
            **fields,
        )
        for i, rows in enumerate(workload.rows)
    ]
    return [snx.FeatureSpec(name=table.name, table_spec=table) for table in tables]


def initializer_of(workload):
    pattern = jnp.asarray(workload.pattern())
    return lambda key, shape, dtype=None: pattern[jnp.arange(shape[0]) % PERIOD]


def pure_step(tables, state, ids, grads):
    out, pullback = tables.vjp(ids)
    return *state.update(tables, pullback(grads)), out


def loss_of(out, grads):
    """A loss whose gradients for `out` are `grads`."""
    return sum(jnp.sum(out[name] * grads[name]) for name in out)


class JaxContestant:
    def prepare(self, ids, grads):
        return [{name_of(i): jnp.asarray(x) for i, x in enumerate(each)} for each in (ids, grads)]

    def rows(self, output):
        return np.concatenate([output[name] for name in sorted(output)], axis=1)


class Ours(JaxContestant):
    backend = "auto"

    def __init__(self, workload, optimizer, platform):
        # Beyond a million rows, the default initializer is part of what is measured.
        initializer = initializer_of(workload) if max(workload.rows) <= 10**6 else None
        features = features_of(workload, self.spec(optimizer), initializer=initializer)
        self.tables = snx.EmbeddingTables.init(jax.random.key(0), features, backend=self.backend)
        self.state = snx.OptimizerState.init(self.tables)
        self._step = jax.jit(pure_step, donate_argnums=(0, 1))
        self._lookup = jax.jit(lambda t, ids: t(ids))
        batch = self.prepare(*workload.batches(1)[0])
        jax.block_until_ready((self.tables, self.state))
        start = time.perf_counter()
        memory = self._step.lower(self.tables, self.state, *batch).compile().memory_analysis()
        self.facts = {
            "compile_seconds": time.perf_counter() - start,
            "temporary_bytes": memory.temp_size_in_bytes,
        }

    def spec(self, optimizer):
        return SPECS[optimizer]

    def step(self, ids, grads):
        self.tables, self.state, _ = jax.block_until_ready(
            self._step(self.tables, self.state, ids, grads)
        )

    def lookup(self, ids):
        return jax.block_until_ready(self._lookup(self.tables, ids))


class OursOnXla(Ours):
    backend = "xla"

    def __init__(self, workload, optimizer, platform):
        if platform == "gpu":
            raise NotImplementedError("it is what `auto` uses on a GPU")
        super().__init__(workload, optimizer, platform)


class OursWithOwnRule(Ours):
    def spec(self, optimizer):
        def adagrad(g, w, accumulator, rate):
            accumulator = accumulator + g**2
            return w - rate * g / (jnp.sqrt(accumulator) + EPSILON), accumulator

        return snx.CustomOptimizerSpec(RATE, adagrad, None, (snx.SlotSpec(),))


class InNnx(JaxContestant):
    """A model with an ordinary training step, which returns its loss."""

    def __init__(self, model, optimizer, value_and_grad):
        def step(model, optimizer, ids, grads):
            loss, model_grads = value_and_grad(lambda m: loss_of(m(ids), grads))(model)
            optimizer.update(model, model_grads)
            return loss

        self.model, self.optimizer, self.train = model, optimizer, step
        self._step = nnx.jit(step, donate_argnums=(0, 1))
        self._lookup = jax.jit(lambda m, ids: m(ids))

    def step(self, ids, grads):
        jax.block_until_ready(self._step(self.model, self.optimizer, ids, grads))

    def lookup(self, ids):
        return jax.block_until_ready(self._lookup(self.model, ids))


class OursInNnx(InNnx):
    """One step three ways, all on one set of tables, since placement in memory affects speed."""

    def __init__(self, workload, optimizer, platform):
        features = features_of(workload, SPECS[optimizer], initializer=initializer_of(workload))
        model = snx.EmbedCollection(features, rngs=nnx.Rngs(0))
        super().__init__(model, snx.Optimizer(model, optax.sgd(RATE)), snx.value_and_grad)

        def pure(tables, state, ids, grads):
            tables, state, out = pure_step(tables, state, ids, grads)
            return tables, state, loss_of(out, grads)

        def returning(model, optimizer, ids, grads):
            return model, optimizer, self.train(model, optimizer, ids, grads)

        self._pure, self._returning = (jax.jit(f, donate_argnums=(0, 1)) for f in (pure, returning))

    def step_pure(self, ids, grads):
        variables = self.model.embedding, self.optimizer.tables["embedding"]
        *values, loss = self._pure(*(x.get_value() for x in variables), ids, grads)
        for variable, value in zip(variables, values, strict=True):
            variable.set_value(value)
        jax.block_until_ready(loss)

    def step_under_jax_jit(self, ids, grads):
        self.model, self.optimizer, loss = self._returning(self.model, self.optimizer, ids, grads)
        jax.block_until_ready(loss)


class DenseTables(nnx.Module):
    def __init__(self, workload):
        init = initializer_of(workload)
        self.tables = nnx.List(
            [
                nnx.Embed(n, workload.width, embedding_init=init, rngs=nnx.Rngs(0))
                for n in workload.rows
            ]
        )

    def __call__(self, ids):
        return {
            name_of(i): table(ids[name_of(i)]).sum(axis=1) for i, table in enumerate(self.tables)
        }


class DenseOptax(InNnx):
    def __init__(self, workload, optimizer, platform):
        transforms = {
            "sgd": optax.sgd(RATE),
            "adagrad": optax.adagrad(RATE, 0.0, EPSILON**2),
            "adam": optax.adam(RATE, eps=EPSILON),
        }
        if optimizer not in transforms:
            raise NotImplementedError("optax has no row-wise Adagrad")
        model = DenseTables(workload)
        super().__init__(
            model, nnx.Optimizer(model, transforms[optimizer], wrt=nnx.Param), nnx.value_and_grad
        )
