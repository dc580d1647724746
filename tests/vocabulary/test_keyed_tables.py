"""Keyed tables in collections, against a plain Python model, and with everything done to tables."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from hypothesis import stateful, strategies

import sparse_nnx as snx
from tests.helpers import SGD, assert_close, feature, init, mesh_of

KEY, RULE, WIDE = jax.random.key(0), snx.AdagradOptimizerSpec(1.0, 0.0), 2**40 + 1
SEVENS = jax.nn.initializers.constant(7.0)


def keyed(name="t", rows=20, width=1, optimizer=RULE, **fields):
    return feature(name, rows, width, optimizer, keyed=True, **{"initializer": SEVENS} | fields)


def collection(capacity, mesh, eviction):
    """Two features of one keyed table, another keyed table in the same stack, and a plain one."""
    first = keyed("a", capacity, track_changes=True, eviction=eviction)
    second = snx.FeatureSpec(name="b", table_spec=first.table_spec)
    return init(keyed("other", 9, track_changes=True), first, second, feature("plain"), mesh=mesh)


@jax.jit
def admit(tables, state, inputs):
    return state.admit(tables, inputs, KEY)


@jax.jit
def update(tables, state, inputs):
    return state.update(
        tables, snx.grad(lambda t: sum(x.sum() for x in t(inputs).values()))(tables)
    )


@jax.jit
def update_twice(tables, state, first, second, trains):
    """One update from two micro-batches. A plain id outside its table makes every gradient NaN."""

    def loss(tables, inputs):
        out = tables(inputs)
        return sum(x.sum() for x in out.values()) * (1 + 0 * out["plain"].sum())

    grads = snx.sum_grads([snx.grad(loss)(tables, x) for x in (first, second)])
    return state.update(tables, grads, {"a": trains})


@pytest.mark.parametrize(
    "shards, eviction",
    [(None, "lfu"), *(pytest.param(x, "lru", marks=pytest.mark.once) for x in (None, 3))],
)
def test_any_sequence_of_operations_matches_a_dict(shards, eviction, tmp_path):
    mesh, reached = shards and mesh_of(shards), set()
    batches = strategies.lists(strategies.integers(-1, 60), min_size=8, max_size=8)
    fresh = {capacity: collection(capacity, mesh, eviction) for capacity in (6, 13)}

    def inputs_of(numbers, plain=1):
        raw = np.where(np.array(numbers) < 0, -1, np.array(numbers) * WIDE)
        keys = snx.as_keys(raw)
        return raw, {"a": keys[:5], "b": keys[5:], "other": keys[:2], "plain": np.array([0, plain])}

    class Machine(stateful.RuleBasedStateMachine):
        """`owners` has each key's row, weight and accumulator, and `seen` when it last came."""

        def __init__(self):
            super().__init__()
            self.both, self.capacity, self.owners, self.seen = fresh[6], 6, {}, {}
            self.now = self.last_update = 0

        def rows(self):
            keys = self.both[0].keys_of("a", np.arange(self.capacity)).tolist()
            return {key: row for row, key in enumerate(keys) if key != -1}

        @stateful.rule(numbers=batches)
        def admit(self, numbers):
            raw, inputs = inputs_of(numbers)
            before = self.both[0].vocabulary("a")
            self.both, self.now = admit(*self.both, inputs), self.now + 1
            after, rows, batch = self.both[0].vocabulary("a"), self.rows(), set(raw.tolist()) - {-1}
            self.seen |= dict.fromkeys(batch, self.now)
            refused = batch - set(rows)
            assert set(self.owners) <= set(rows) <= set(self.owners) | batch
            assert not refused or len(rows) == self.capacity
            assert (after.evicted, after.refused) == (before.evicted, before.refused + len(refused))
            if refused:
                reached.add("refused")
            self.owners = {key: self.owners.get(key, (row, 7.0, 0.0)) for key, row in rows.items()}

        @stateful.rule(
            first=batches,
            second=batches,
            kind=strategies.sampled_from(["applied", "applied", "skipped", "frozen"]),
        )
        def train(self, first, second, kind):
            self.admit([0, *first[1:]])
            self.admit(second)
            (one, first), (two, second) = (
                inputs_of(first),
                inputs_of(second, 99 if kind == "skipped" else 1),
            )
            before, step = self.both[0].vocabulary("a").evicted, self.both[1].step
            self.both = update_twice(*self.both, first, second, kind != "frozen")
            raw, lost = np.r_[one, two], set(self.owners) - set(self.rows())
            assert self.both[0].vocabulary("a").evicted - before == len(lost)
            assert self.both[1].step == step + (kind != "skipped")
            assert not lost or kind == "applied"
            assert all(self.seen[key] <= self.last_update for key in lost)
            freed = {self.owners.pop(key)[0] for key in lost}
            assert freed <= set(self.both[1].changed_rows("a", since=step).tolist())
            reached.update({kind, "evicted"} if lost else {kind})
            if kind != "skipped":
                self.last_update = self.now
            for key in set(raw.tolist()) & set(self.owners) if kind == "applied" else ():
                (row, weight, total), g = self.owners[key], (raw == key).sum()
                self.owners[key] = row, weight - g / np.sqrt(total + g * g), total + g * g

        @stateful.rule(age=strategies.integers(0, 3))
        def evict(self, age):
            *self.both, keys = self.both[1].evict(self.both[0], "a", older_than=age)
            assert sorted(keys) == sorted(x for x in self.owners if self.seen[x] <= self.now - age)
            rows = {self.owners.pop(key)[0] for key in keys.tolist()}
            assert rows <= set(self.both[1].changed_rows("a", since=self.both[1].step).tolist())

        @stateful.rule(capacity=strategies.sampled_from(list(fresh)))
        def save_and_restore(self, capacity):
            snx.save(tmp_path, self.both)
            self.both = snx.restore(tmp_path, fresh[capacity], strict=capacity == self.capacity)
            self.capacity, old = capacity, self.owners
            rows = self.rows()
            assert len(rows) == min(len(old), capacity)
            if dropped := set(old) - set(rows):
                oldest = min(self.seen[x] for x in rows)
                assert eviction == "lfu" or max(self.seen[x] for x in dropped) <= oldest
                reached.add("shrunk")
            assert all(rows[key] == old[key][0] for key in rows if old[key][0] < capacity)
            self.owners = {key: (row, *old[key][1:]) for key, row in rows.items()}

        @stateful.invariant()
        def agrees(self):
            tables, state = self.both
            weights, totals = np.asarray(
                [tables.get_table("a"), state.get_slots("a")["accumulator"]]
            )[..., 0]
            assert_close(
                {k: (row, weights[row], totals[row]) for k, row in self.rows().items()}, self.owners
            )
            everyone = np.arange(61) * WIDE
            expected = [self.owners.get(key, (-1,))[0] for key in everyone.tolist()]
            assert tables.find("a", everyone).tolist() == expected
            assert tables.vocabulary("a").size == len(self.owners)

    settings = hypothesis.settings(max_examples=6, stateful_step_count=30)
    stateful.run_state_machine_as_test(Machine, settings=settings)
    assert reached == {"evicted", "refused", "shrunk", "applied", "skipped", "frozen"}


@pytest.mark.once
def test_rows_and_values_depend_on_no_mesh_backend_or_neighbour():
    keys = snx.as_keys(np.random.default_rng(0).integers(3000, size=(3, 1200)))
    own = keyed("t", 1500, 5, initializer=None, min_count=2)

    def run(*others, **options):
        both = init(*others, own, **options)
        for batch in keys:
            both = update(*admit(*both, {f.name: batch for f in (*others, own)}), {"t": batch})
        return both[0].get_table("t"), both[0].find("t", keys)

    expected = run()
    assert_close(run(keyed("a", 99, 5), mesh=mesh_of(2, 2), axis_name="x"), expected, 1e-6)
    assert_close(run(backend="xla"), expected, 1e-6)


@pytest.mark.parametrize(
    "initializer, deviation", [(None, 0.25), (jax.nn.initializers.lecun_normal(), 0.01)]
)
def test_new_rows_have_the_scale_of_the_table(initializer, deviation):
    keys = {"t": snx.as_keys(np.arange(250))}
    rows = np.asarray(
        admit(*init(keyed("t", 10_000, 16, initializer=initializer)), keys)[0](keys)["t"]
    )
    assert rows.std() == pytest.approx(deviation, rel=0.05) and abs(rows.mean()) < deviation / 20
    assert abs(np.corrcoef(rows.T) - np.eye(16)).max() < 0.3 and len(np.unique(rows)) > 3990


@pytest.mark.once
@pytest.mark.parametrize("shards", [None, 2])
def test_twenty_tables_take_the_loops_and_collectives_of_two(shards):
    def counts(tables):
        features = [keyed(f"t{i}", 500 + i, 4, initializer=None) for i in range(tables)]
        both = jax.eval_shape(lambda: init(*features, mesh=shards and mesh_of(shards)))
        inputs = {f.name: snx.as_keys(np.zeros(400 // tables, int)) for f in features}
        text = jax.jit(lambda t, s, x: update(*admit(t, s, x), x)).lower(*both, inputs).as_text()
        return len(re.findall(r"stablehlo\.while", text)), len(re.findall(r"stablehlo\.all_", text))

    (loops, collectives), (loops_of_two, collectives_of_two) = counts(20), counts(2)
    assert loops <= loops_of_two and collectives == collectives_of_two


def trained(seed=0, **options):
    model = snx.KeyedEmbed(
        16, 2, optimizer=RULE, embedding_init=SEVENS, rngs=nnx.Rngs(seed), **options
    )
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    optimizer.admit(model, [snx.as_keys(["tea"]), snx.as_keys(snx.Bags([["milk", None]]))])
    optimizer.update(model, snx.grad(lambda m: m(["tea"]).sum())(model))
    return model, optimizer


def new(seed=1):
    return snx.KeyedEmbed(16, 2, optimizer=RULE, embedding_init=SEVENS, rngs=nnx.Rngs(seed))


def updated(model):
    nnx.update(copy := new(), nnx.state(model, nnx.Param))
    return copy


def serialized(model):
    copy = new()
    copy.embedding.set_value(
        serialization.from_bytes(copy.tables, serialization.to_bytes(model.tables))
    )
    return copy


def tied(model):
    (copy := new()).embedding = model.embedding
    return copy


@pytest.mark.parametrize(
    "copy", [updated, serialized, tied, lambda x: x.astype(jnp.bfloat16, backend="xla")]
)
def test_keys_go_wherever_their_table_goes(copy):
    assert_close(copy(trained()[0])(["tea", "milk", "coffee"])[:, 0], [6, 7, 0])


def test_an_average_takes_the_keys_and_forgets_a_rows_last_owner():
    model, optimizer = trained()
    average = nnx.EMA(model, decay=0.5)
    optimizer.update(model, snx.grad(lambda m: m(["milk"]).sum())(model))
    model.assign(model.find(["tea"]), ["coffee"])
    model.set_rows(model.find(["coffee"]), np.full((1, 2), 3.0))
    average.update(model)
    assert_close(average.apply_to(model)(["tea", "milk", "coffee"])[:, 0], [0, 6.5, 3])
    with pytest.raises(TypeError, match="destroys its keys"):
        jax.tree.map(lambda x: 0.5 * x, model)(["tea"])


def test_a_dense_gradient():
    model, optimizer = trained()
    optimizer.update(model, nnx.grad(lambda m: m(["milk"]).sum(), allow_int=True)(model))
    assert_close(model(["tea", "milk"])[:, 0], [6, 6])


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit])
def test_another_modules_keys_leave_the_slots_alone(jit):
    _, optimizer = trained()
    before, target = optimizer.get_slots("embedding"), new(0)
    jit(lambda o, m, keys: o.admit(m, keys))(optimizer, target, snx.as_keys(["a", "b"]))
    assert_close((optimizer.get_slots("embedding"), target.vocabulary.size), (before, 2))


def test_training_without_admit_raises():
    both, keys = init(keyed("a"), keyed("b")), dict.fromkeys("ab", snx.as_keys([1, 2]))
    with pytest.raises(ValueError, match="'a' has never admitted.*admit"):
        update.__wrapped__(*both, keys)
    for admitted in both, admit(*both, {"a": keys["a"]}):
        assert update(*admitted, keys)[1].step == 0
    assert update(*admit(*both, keys), keys)[1].step == 1


def test_an_erased_key_leaves_nothing():
    model, _ = trained()
    model.assign(row := model.find(["tea"]), [None])
    assert not model.get_rows(row).any() and model.vocabulary.size == 1
    model.assign(row, ["coffee"])
    assert not model(["coffee", "tea"]).any()


def test_exclude_and_sample_speak_of_keys():
    model = new()
    model.assign([0, 1, 2, 9], [2, 1, 0, 30])
    model.set_rows([0, 1, 2, 9], np.outer([4, 3, 2, 1], [1, 1]))
    for exclude in ([[2, 30]], snx.Bags.from_lists([snx.as_keys([2, 30])])):
        assert model.keys_of(model.top_k(np.ones((1, 2)), 3, exclude=exclude)[1]).tolist() == [
            [1, 0, -1]
        ]
    keys, counts = np.unique(
        np.asarray(jax.jit(lambda m: m.sample(KEY, (4000,)))(model)), return_counts=True
    )
    assert keys.tolist() == [0, 1, 2, 30] and counts.min() > 900
    assert (np.asarray(new().sample(KEY, (2,))) == -1).all()
    assert np.asarray(jax.jit(lambda m: m.keys_of([9, 3]))(model)).tolist() == [30, -1]


def test_rows_that_a_warm_start_adds_have_changed(tmp_path):
    both = admit(*init(keyed(track_changes=True)), {"t": snx.as_keys([5, 6])})
    snx.save(tmp_path, both)
    _, state = snx.restore(tmp_path, init(keyed(rows=200, track_changes=True)), strict=False)
    assert state.changed_rows("t").tolist() == [0, 1, *range(20, 200)]


def test_an_ensemble_grows(tmp_path):
    def make(rows):
        return jax.vmap(lambda key: snx.EmbeddingTables.init(key, [keyed(rows=rows)]))(
            jax.random.split(KEY)
        )

    tables, keys = make(5), snx.as_keys([[1, 2], [3, 1]])
    snx.save(tmp_path, jax.vmap(admit)(tables, snx.OptimizerState.init(tables), {"t": keys})[0])
    grown = snx.restore(tmp_path, make(40), strict=False)
    assert jax.vmap(lambda t: t.find("t", [1, 3]))(grown).tolist() == [[0, -1], [0, 1]]


def test_linen():
    embed, keys = snx.linen.Embed(9, 1, SGD, keyed=True, embedding_init=SEVENS), snx.as_keys(["a"])
    state = snx.linen.TrainState.create(
        apply_fn=None, params=embed.init(KEY, keys), tx=optax.sgd(1.0)
    )
    state = state.admit({"embedding": keys})
    state = state.apply_gradients(
        grads=snx.grad(lambda p: embed.apply(p, keys).sum())(state.params)
    )
    assert_close(embed.apply(state.params, keys), [[6.9]])
    state, evicted = state.evict("embedding", older_than=0)
    assert evicted == np.asarray(keys) and not embed.apply(state.params, keys).any()


def test_a_strict_restore_does_not_drop_the_keys(tmp_path):
    snx.save(tmp_path, snx.KeyedEmbed(9, 2, optimizer=None, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="saved with keys.*Make it keyed"):
        snx.restore(tmp_path, snx.Embed(9, 2, optimizer=None, rngs=nnx.Rngs(0)))


def test_a_linen_module_finds_and_draws_keys():
    embed, keys = snx.linen.Embed(9, 2, snx.SGDOptimizerSpec(), keyed=True), snx.as_keys([2**40])
    params = embed.init(jax.random.key(0), keys)["params"]
    state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1))
    state = state.admit({"embedding": keys})
    bound = embed.bind({"params": state.params})
    assert bound.keys_of(bound.find(keys)).tolist() == [2**40] and state.invalid_ids == 0
    assert (bound.sample(jax.random.key(0), (3,)) == 2**40).all()


def test_padding_unknown_keys_and_rows_without_keys_never_win():
    model, query = trained()[0], -np.ones((1, 2), np.float32)
    keys = snx.as_keys(["coffee", None, "milk", "tea"])
    for candidates in keys, keys[None]:
        assert_close(model.attend(query, candidates), [[-1e9, -1e9, -14, -12]])
    assert_close(jax.nn.softmax(model.attend(query))[0, model.find(["milk", "tea"])].sum(), 1)


def test_stats_count_unknown_keys():
    model, keys = trained()[0], snx.as_keys(["tea", "coffee", None, "coffee", "water"])
    bags = snx.RaggedBags(keys, np.array([0, 2, 4]))

    def loss(m):
        return (
            m(keys).sum()
            + m(bags, combiner="max").sum()
            + m.attend(np.ones((1, 2)), keys[None]).max()
        )

    value, grads = nnx.jit(snx.value_and_grad(loss))(model)
    found = snx.stats(grads)["embedding"]
    assert (value, found["ids"], found["unknown_keys"], found["invalid_ids"]) == (36, 3, 8, 0)


def test_summary_has_all_the_bytes():
    both = jax.eval_shape(lambda: init(keyed(rows=10**6, track_changes=True, eviction="lfu")))
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(both)) / 2**20
    told = sum(map(float, re.findall(r"([\d.]+) MiB", both[0].summary())))
    assert told == pytest.approx(held, abs=0.3)


def test_too_many_keys_and_rows_are_refused_at_once():
    half, (model, optimizer) = np.broadcast_to(np.int32(0), (2**30 + 1,)), trained()
    for call in model, model.find, lambda x: optimizer.admit(model, x):
        with pytest.raises(ValueError, match="over the limit"):
            call(snx.Keys(half, half))
    with pytest.raises(ValueError, match="more than int32 can address"):
        jax.eval_shape(lambda: init(feature(rows=2**31 - 255, width=1)))
    with pytest.raises(ValueError, match="lone surrogate"):
        feature("\udc80")
