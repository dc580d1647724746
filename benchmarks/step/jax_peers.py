"""The contestants that run in JAX. Ours use only the public interface."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparse_nnx as snx
from benchmarks.common.workloads import EPSILON, FULL, PERIOD, RATE, key_of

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
    own = {"combiner": "none", "dtype": workload.dtype} if workload.form == "sequence" else {}
    return [snx.FeatureSpec(name=table.name, table_spec=table, **own) for table in tables]


def initializer_of(workload):
    pattern = jnp.asarray(workload.pattern())
    return lambda key, shape, dtype=None: pattern[jnp.arange(shape[0]) % PERIOD]


def pure_step(tables, state, ids, grads):
    out, pullback = tables.vjp(ids)
    return *state.update(tables, pullback(grads)), out


def loss_of(out, grads):
    """A loss whose gradients for `out` are `grads`."""
    return sum(jnp.sum(out[name] * grads[name]) for name in out)


class OnJax:
    wait = staticmethod(jax.block_until_ready)

    def card_milliseconds(self, call, count):
        from sparse_nnx.check import timing  # The checkout of `--release` may have none.

        return timing.card_milliseconds(call, count)


class JaxContestant(OnJax):
    gradient_type = np.float32

    def prepare(self, lookups, grads):
        def form(x):
            if x.ids.ndim == 1:
                return snx.RaggedBags(x.ids, x.offsets, x.weights)
            return x.ids if x.weights is None else snx.Bags(x.ids, x.weights)

        grads = [x.astype(self.gradient_type) for x in grads]
        by_name = [
            {name_of(i): x for i, x in enumerate(each)} for each in (map(form, lookups), grads)
        ]
        return jax.tree.map(jnp.asarray, by_name)

    def rows(self, output):
        return np.concatenate([output[name] for name in sorted(output)], axis=1).astype(np.float32)


class Ours(JaxContestant):
    backend = os.environ.get("BENCHMARK_BACKEND", "auto")

    def __init__(self, workload, optimizer, platform):
        # Beyond a million rows, the default initializer is part of what is measured.
        initializer = initializer_of(workload) if max(workload.rows) <= 10**6 else None
        fields = {"dtype": workload.dtype} if workload.dtype != "float32" else {}
        fields |= {"memory": "host"} if workload.memory == "host" else {}
        self.gradient_type = jnp.dtype(workload.dtype if workload.form == "sequence" else "float32")
        spec = None if workload.dtype == "int8" else self.spec(optimizer)
        features = features_of(workload, spec, initializer=initializer, **fields)
        self.tables = snx.EmbeddingTables.init(jax.random.key(0), features, backend=self.backend)
        self.state = snx.OptimizerState.init(self.tables)
        self._step = jax.jit(pure_step, donate_argnums=(0, 1))
        self._lookup = jax.jit(lambda t, ids: t(ids))
        if spec is None:
            return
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
        self.tables, self.state, out = self._step(self.tables, self.state, ids, grads)
        return self.tables, out

    def lookup(self, ids):
        return self._lookup(self.tables, ids)


class OursOnXla(Ours):
    backend = "xla"

    def __init__(self, workload, optimizer, platform):
        if workload.memory == "host":
            raise NotImplementedError("only the CUDA kernels read host memory")
        if platform == "gpu" and Ours.backend == "auto":
            raise NotImplementedError("it is what `auto` uses on a GPU")
        super().__init__(workload, optimizer, platform)


class OursReleased(Ours):
    """The same code, in a process that imports another checkout."""

    def __init__(self, workload, optimizer, platform):
        if (workload.form == "sequence" or workload.memory == "host") and not hasattr(snx, "Keys"):
            raise NotImplementedError("that checkout has neither sequences nor host memory")
        super().__init__(workload, optimizer, platform)


class Copy(OnJax):
    """A plain copy that moves as many bytes as the rows of the lookup, or those of the step.

    For a table in host memory it copies, from there to the card, as many bytes as must cross the
    bus.
    """

    def __init__(self, workload, optimizer, platform):
        if platform == "cpu":
            raise NotImplementedError("a CPU has the floor instead")
        self._row = workload.width * jnp.dtype(workload.dtype).itemsize
        slots = {"sgd": 0, "adagrad": workload.width, "rowwise": 1, "adam": 2 * workload.width}
        self._slots, self._copy = 4 * slots[optimizer], jax.jit(jnp.copy)
        self._on_host = workload.memory == "host"
        if self._on_host:
            self._slots *= optimizer != "rowwise"
            self._copy = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device))

    def prepare(self, lookups, grads):
        looked_up = sum(
            x.ids.size * self._row + y.nbytes for x, y in zip(lookups, grads, strict=True)
        )
        updated = sum(2 * len(np.unique(x.ids)) * (self._row + self._slots) for x in lookups)
        if self._on_host:
            fetched = sum(len(np.unique(x.ids)) * self._row for x in lookups)
            return [
                jax.device_put(jnp.zeros(size // 4), jax.memory.Space.Host)
                for size in (fetched, fetched + updated)
            ]
        moved = looked_up, looked_up + updated + sum(x.nbytes for x in grads)
        return [jnp.zeros(size // 8, jnp.float32) for size in moved]  # Read once, and written once.

    def step(self, _, array):
        return self.lookup(array)

    def lookup(self, array):
        return self._copy(array)

    def rows(self, output):
        return None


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
        return self._step(self.model, self.optimizer, ids, grads)

    def lookup(self, ids):
        return self._lookup(self.model, ids)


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
        return loss

    def step_under_jax_jit(self, ids, grads):
        self.model, self.optimizer, loss = self._returning(self.model, self.optimizer, ids, grads)
        return loss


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
        if (workload.form, workload.dtype, workload.memory) != ("padded", "float32", "device"):
            raise NotImplementedError("nnx.Embed takes plain ids")
        model = DenseTables(workload)
        super().__init__(
            model, nnx.Optimizer(model, transforms[optimizer], wrt=nnx.Param), nnx.value_and_grad
        )


class Find:
    """A vocabulary that knows a key for each of the workload's rows."""

    def __init__(self, workload, optimizer, platform):
        self.vocabulary = snx.Vocabulary.init(round(workload.rows[0] / FULL))
        admit = jax.jit(snx.Vocabulary.admit, donate_argnums=0)
        for keys in np.array_split(key_of(np.arange(workload.rows[0])), 100):
            self.vocabulary, _, _ = admit(self.vocabulary, snx.as_keys(keys))
        self.facts = {"bytes": sum(x.nbytes for x in jax.tree.leaves(self.vocabulary))}
        self._find = jax.jit(snx.Vocabulary.find)

    def prepare(self, lookups, grads):
        return jax.device_put(snx.as_keys(key_of(lookups[0].ids))), None

    def step(self, keys, _):
        assert (self.lookup(keys) >= 0).all()

    def lookup(self, keys):
        return self._find(self.vocabulary, keys).block_until_ready()

    def rows(self, output):
        return None
