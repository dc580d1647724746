"""A trainer does anything at all, and its deltas reach three servers in any order.

The reference is what the trainer's own tables read as when each delta was saved.
"""

import collections
import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import ADAM, SGD, feature

WIDTH, LARGEST, KEYS = 2, 24, 60
DESIGNS = [(LARGEST, ADAM), (16, ADAM), (LARGEST, snx.FTRLOptimizerSpec(0.5))]
IS_SECOND = nnx.All(nnx.Param, nnx.PathContains("second"))
FILTERS = nnx.All(nnx.Param, nnx.Not(IS_SECOND)), IS_SECOND
TX = optax.sgd(0.01)


def make(rows, rule, seed=0, dtype=jnp.float32):
    """Tables that are tracked, frozen, of another optimizer, and of none."""
    rngs, own = nnx.Rngs(seed), {"optimizer": rule, "track_changes": rule is not None}
    features = [
        feature("user", rows, WIDTH, keyed=True, dtype=dtype, **own),
        feature("item", rows, WIDTH, dtype=dtype, **own),
        feature("frozen", 8, WIDTH, None, keyed=True, dtype=dtype),
    ]
    own |= {"optimizer": rule and SGD, "param_dtype": dtype}
    return nnx.Dict(
        first=snx.EmbedCollection(features, rngs=rngs),
        second=snx.Embed(8, WIDTH, rngs=rngs, **own),
        codes=snx.Embed(8, WIDTH, optimizer=None, param_dtype=jnp.int8, rngs=rngs),
        head=nnx.Linear(WIDTH, 1, rngs=rngs),
    )


def make_run(design):
    model = make(*design)
    return model, [snx.Optimizer(model, TX, wrt=wrt) for wrt in FILTERS]


@functools.partial(nnx.jit, static_argnums=2)
def step(model, optimizer, which, inputs, where):
    def loss(m):
        rows = [*m.first(inputs).values(), m.second(inputs["item"] % 8), m.codes(jnp.arange(4))]
        return jnp.sin(m.head(sum(rows))).sum()

    if which == 0:
        optimizer.admit(model.first, inputs)
    grads = snx.grad(loss, argnums=nnx.DiffState(0, FILTERS[which]))(model)
    optimizer.update(model, grads, {"user": where} if which == 0 else where)


@jax.jit
def _read(model):
    tables = {name: model.first.get_table(name) for name in ("user", "item", "frozen")}
    keys = {x: model.first.keys_of(x, jnp.arange(len(tables[x]))).low for x in ("user", "frozen")}
    found = {x: model.first.find(x, snx.as_keys(np.arange(KEYS))) for x in keys}
    tables |= {name: model[name].get_table() for name in ("second", "codes")}
    return tables, keys, found, model.head.kernel[...]


def read(model):
    return jax.device_get(_read(model))


def assert_serves(found, wanted, is_rounded):
    for name, rows in wanted[0].items():
        error = np.ptp(rows, axis=1)[:, None] / 500 + 1e-6 if is_rounded else 0
        assert (np.abs(found[0][name][: len(rows)] - rows) <= error).all(), name
    for name, keys in wanted[1].items():
        assert found[1][name].tolist() == [*keys, *[-1] * (len(found[1][name]) - len(keys))]
    jax.tree.map(np.testing.assert_array_equal, found[2:], wanted[2:])


def is_same(a, b):
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


Delta = collections.namedtuple("Delta", "number path era contents")


@dataclasses.dataclass
class Server:
    """`next` is the number of the delta that it should get, if `era` is still the trainer's."""

    kind: str
    model: object = None
    at: int = 0
    next: int = 0
    era: int = 0
    tables: object = None


class World:
    """Each public method is one operation. A rollback starts a new *era*."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.counts = (
            folder,
            np.random.default_rng(seed),
            collections.Counter(),
        )
        self.design = DESIGNS[0]
        self.model, self.optimizers = make_run(self.design)
        self.deltas, self.saved, self.shipped, self.era = [], 0, 0, 0
        self.unstepped = (
            set()
        )  # The optimizers that took no step since servers were last sent rows.
        self.blank_runs = {design: make_run(design) for design in DESIGNS}
        self.blanks = {x: make(LARGEST, None, dtype=x) for x in (jnp.float32, jnp.int8)}
        self.servers = [Server(kind) for kind in ("float32", "int8", "mapped")]
        self.checkpoint()
        for server in self.servers:
            self._restart(server)

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _ids(self, limit):
        return self.rng.integers(-1, limit, 4)

    def _step(self):
        return min(int(x.step[...]) for x in self.optimizers)

    def _restart(self, server):
        snx.save(self.folder / "whole", self.model)
        like = self.blanks[jnp.int8 if server.kind == "int8" else jnp.float32]
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        mapped = self.folder / "cache" if server.kind == "mapped" else None
        server.model = snx.restore(self.folder / "whole", like, strict=False, mapped=mapped)
        server.at, server.next, server.era = self._step(), len(self.deltas), self.era
        server.tables, self.unstepped = read(self.model)[:3], {0, 1}

    def train(self, is_skipped=False):
        which, is_on = self._pick([0, 0, 1]), self.rng.random() < 0.8
        inputs = {name: snx.as_keys(self._ids(KEYS)) for name in ("user", "frozen")}
        inputs["item"] = np.append(self._ids(16)[1:], 99 if is_skipped and not which else 0)
        before = int(self.optimizers[which].step[...])
        step(self.model, self.optimizers[which], which, inputs, is_on and not is_skipped)
        if self.optimizers[which].step[...] > before:
            self.unstepped.discard(which)

    def skip(self):
        self.train(is_skipped=True)

    def write(self):
        name = self._pick(["user", "item", "frozen", "second", "codes"])
        rows = self.rng.normal(size=(4, WIDTH)).astype(np.float32)
        if name in self.model:
            self.model[name].set_rows(self._ids(8), rows)
        else:
            self.model.first.set_rows(name, self._ids(8), rows)

    def write_table(self):
        self.model[self._pick(["second", "codes"])].set_table(self.rng.normal(size=(8, WIDTH)))

    def assign(self):
        keys = np.where(self.rng.random(4) < 0.5, -1, self._ids(KEYS))
        self.model.first.assign(self._pick(["user", "frozen"]), self._ids(8), keys)

    def reset(self):
        name, key = self._pick(["user", "item", "frozen"]), jax.random.key(self.rng.integers(99))
        self.optimizers[0].reset_rows(self.model, name, self._ids(8), key)

    def evict(self):
        self.optimizers[0].evict(self.model, "user", older_than=int(self.rng.integers(4)))

    def checkpoint(self):
        snx.save(self.folder / "run", (self.model, self.optimizers))
        self.saved_design = self.design

    def load_weights(self):
        if self.rng.random() < 0.5:
            other = make(*self.design, seed=int(self.rng.integers(1, 2**30)))
        else:
            other = snx.restore(self.folder / "run", self.blank_runs[self.design][0], strict=False)
            # Taking back what was shipped, before any optimizer saw it, is a rollback.
            self.era += bool(self.unstepped)
        nnx.update(self.model, nnx.state(other))

    def roll_back(self):
        self.design, self.era = self.saved_design, self.era + 1
        self.model, self.optimizers = snx.restore(self.folder / "run", self.blank_runs[self.design])
        self.shipped = min(self.shipped, self._step())

    def warm_start(self):
        snx.save(self.folder / "warm", (self.model, self.optimizers))
        self.design = self._pick(DESIGNS)
        like = self.blank_runs[self.design]
        self.model, self.optimizers = snx.restore(self.folder / "warm", like, strict=False)

    def ship(self):
        path = self.folder / f"delta {len(self.deltas)}"
        self.shipped = snx.save_delta(path, self.model, self.optimizers, since=self.shipped)
        self.deltas.append(Delta(len(self.deltas), path, self.era, read(self.model)))
        self.unstepped = {0, 1}

    def _apply(self, server, delta):
        before = read(server.model)
        try:
            server.model, server.at = snx.apply_delta(delta.path, server.model, at=server.at)
        except ValueError:
            assert (delta.number, delta.era) != (server.next, server.era), "An unbroken run."
            assert is_same(read(server.model), before)
            self.counts["refused"] += 1
            return False
        assert_serves(read(server.model), delta.contents, server.kind == "int8")
        is_late = delta.number < server.next and delta.era == server.era
        assert not is_late or is_same(delta.contents[:3], server.tables), "The server went back."
        if not is_late:
            server.next, server.era, server.tables = delta.number + 1, delta.era, delta.contents[:3]
        self.counts["applied"] += 1
        return True

    def deliver_in_order(self):
        server = self._pick(self.servers)
        for delta in self.deltas[server.next :][:3]:
            if not self._apply(server, delta):
                return self._restart(server)

    def deliver_any(self):
        if self.deltas:
            self._apply(self._pick(self.servers), self._pick(self.deltas[-5:]))


SHARES = {
    "train": 24,
    "skip": 4,
    "write": 8,
    "write_table": 2,
    "assign": 5,
    "reset": 4,
    "evict": 3,
    "checkpoint": 2,
    "load_weights": 3,
    "roll_back": 1,
    "warm_start": 2,
    "ship": 13,
    "deliver_in_order": 19,
    "deliver_any": 10,
}


@pytest.mark.once
def test_no_server_differs_from_its_trainer_in_silence(tmp_path, request):
    world = World(tmp_path, seed=0)
    count = 20_000 if request.config.getoption("--exhaustive") else 300
    for name in world.rng.choice(list(SHARES), count, p=np.array([*SHARES.values()]) / 100):
        getattr(world, name)()
        world.counts[name] += 1
    print(dict(world.counts))
    assert set(world.counts) == {*SHARES, "applied", "refused"}
