"""Keys get rows of their own, keep them, and never inherit anything."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import sparse_nnx as snx
from tests.helpers import SGD, assert_close, mesh_of

admit = jax.jit(snx.Vocabulary.admit, donate_argnums=0)
RULE = snx.AdagradOptimizerSpec(1.0, 0.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.random.default_rng(0).integers(2**63, size=n),
        np.arange,
        lambda n: np.arange(n) << 32,
        lambda n: np.char.add("user-", np.arange(n).astype(str)),
    ],
)
def test_no_key_is_turned_away_up_to_the_capacity(make):
    vocabulary, keys = snx.Vocabulary.init(2**15), snx.as_keys(make(2**15))
    for batch in keys.reshape(8, -1):
        vocabulary, _, _ = admit(vocabulary, batch)
    assert np.array_equal(np.sort(ids := vocabulary.find(keys)), np.arange(2**15))
    assert np.array_equal(vocabulary.keys_of(ids), keys)
    assert (vocabulary.size, vocabulary.evicted, vocabulary.refused) == (2**15, 0, 0)
    assert sum(x.nbytes for x in jax.tree.leaves(vocabulary)) <= 32 * 2**15


def test_a_few_new_keys_in_a_long_batch():
    vocabulary, rng = snx.Vocabulary.init(4000, min_count=2), np.random.default_rng(0)
    for new in (3000, 600, 40):  # Each takes another size of sort.
        first = int(vocabulary.size)
        raw = rng.permutation(np.r_[first + np.arange(new) // 2, -np.ones(2**14 - new, int)])
        vocabulary, ids, fresh = admit(vocabulary, snx.as_keys(raw))
        assert vocabulary.size == first + new // 2 and np.array_equal(ids, fresh)
        assert np.array_equal(vocabulary.keys_of(ids), raw)


def test_too_many_keys_are_refused_and_the_oldest_is_evicted():
    vocabulary, ids, _ = snx.Vocabulary.init(3).admit([1, 2, 3, 4, 5, 5])
    assert sorted(ids.tolist()) == [-1, -1, -1, 0, 1, 2] and vocabulary.refused == 2
    for key in (3, 1):
        vocabulary, _, fresh = vocabulary.admit([key] * 6)
        assert (fresh == -1).all()
    vocabulary, _, fresh = vocabulary.admit([9] * 6)
    assert fresh[0] == ids[1] and vocabulary.find([2]) == -1 and vocabulary.evicted == 1


def test_rare_keys_push_nothing_out():
    vocabulary = snx.Vocabulary.init(50, min_count=3)
    for _ in range(3):
        assert vocabulary.size == 0
        vocabulary, ids, _ = admit(vocabulary, snx.as_keys(np.arange(50)))
    for batch in np.arange(50, 2050).reshape(-1, 50):
        vocabulary, _, _ = admit(vocabulary, snx.as_keys(batch))
    assert np.array_equal(vocabulary.find(np.arange(50)), ids) and vocabulary.size == 50
    for _ in range(3):  # Their counts give way to those of a key that keeps coming.
        vocabulary, ids, _ = admit(vocabulary, snx.as_keys([-7] + [None] * 49))
    assert ids[0] >= 0


def make(capacity, **options):
    options = {"embedding_init": jax.nn.initializers.constant(7.0), "rngs": nnx.Rngs(0)} | options
    model = nnx.Dict(
        item=snx.KeyedEmbed(capacity, 1, optimizer=RULE, track_changes=True, **options)
    )
    return model, snx.Optimizer(model, optax.sgd(0.1))


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, keys):
    optimizer.admit(model.item, keys)
    optimizer.update(model, snx.grad(lambda m: m.item(keys).sum())(model))


def churn(run, owners, seeds):
    """Trains, and checks against `owners`: each key's row, weight and accumulator."""
    model, optimizer = run
    for seed in seeds:
        raw = np.r_[0, np.random.default_rng(seed).integers(-1, 200, 15)] * (2**40 + 1)
        raw[raw < 0] = -1
        step(model, optimizer, snx.as_keys(raw))
        keys = model.item.keys_of(np.arange(model.item.capacity)).tolist()
        rows = {key: row for row, key in enumerate(keys) if key != -1}
        assert len(rows) == len(keys) - keys.count(-1) == model.item.vocabulary.size
        assert model.item.find(raw).tolist() == [rows.get(key, -1) for key in raw]
        assert 0 in rows and not set(raw) & (set(owners) - set(rows))
        owners = {key: owners.get(key, (row, 7.0, 0.0)) for key, row in rows.items()}
        for key in set(raw) & set(rows):
            (row, weight, total), g = owners[key], (raw == key).sum()
            owners[key] = row, weight - g / np.sqrt(total + g * g), total + g * g
        found = model.item.get_table(), optimizer.get_slots("item")["accumulator"]
        weights, totals = np.asarray(found)[..., 0]
        assert_close({key: (row, weights[row], totals[row]) for key, row in rows.items()}, owners)
    return owners


def test_churn_matches_a_dict_on_any_mesh_and_across_growth(tmp_path):
    one, three = make(40), make(40, mesh=mesh_of(3), backend="xla")
    owners = churn(one, {}, range(25))
    assert churn(three, {}, range(25)) == owners and one[0].item.vocabulary.evicted > 100
    snx.save(tmp_path, three)
    with pytest.raises(ValueError, match="strict=False"):
        snx.restore(tmp_path, make(90))
    assert churn(snx.restore(tmp_path, one), owners, [25]) == churn(one, owners, [25])
    larger = snx.restore(tmp_path, make(90), strict=False)
    assert churn(larger, owners, [25]).keys() >= owners.keys()


def test_a_serving_copy_follows_evictions():
    model, optimizer = make(40)
    copy = model.item.astype(jnp.int8)
    assert copy.top_k(np.ones(1), 2)[1].tolist() == [-1, -1]
    for seeds in np.arange(12).reshape(3, 4):
        since = int(optimizer.step[...])
        for seed in seeds:
            step(model, optimizer, snx.as_keys(np.random.default_rng(seed).integers(200, size=16)))
        ids = optimizer.changed_rows("item", since=since)
        copy.set_rows(ids, model.item.get_rows(ids))
        copy.assign(ids, model.item.keys_of(ids))
        assert_close(copy(np.arange(200)), model.item(np.arange(200)))
    best = copy.keys_of(copy.top_k(np.ones(1), 2)[1])
    assert copy.keys_of(copy.top_k(np.ones(1), 1, exclude=snx.as_keys(best[:1]))[1]) == best[1]


def test_assign_leaves_no_earlier_owner():
    embed = make(9)[0].item
    embed.assign([5, 2, 7, 7, -1], ["a", "b", "c", "d", "e"])
    embed.assign([2, 3, 7], [None, "a", "d"])
    assert embed.find(list("abcde")).tolist() == [3, -1, -1, 7, -1] and embed.vocabulary.size == 2
    assert embed.top_k(np.ones(1), 3)[1].tolist() == [3, 7, -1]


def test_bags_and_twins():
    def twin(seed, rows=9):
        ones = jax.nn.initializers.ones
        return snx.KeyedEmbed(
            rows, 1, optimizer=RULE, combiner="sum", embedding_init=ones, rngs=nnx.Rngs(seed)
        )

    model = nnx.Dict(a=twin(0), b=twin(1))
    optimizer = snx.Optimizer(model, optax.sgd(0.1))
    for name in "ab":
        optimizer.set_slots(name, {"accumulator": np.ones((9, 1))})
    bags = snx.as_keys(snx.RaggedBags(["unused", "x", "y", "x"], np.array([1, 3, 4])))
    nnx.jit(lambda model, optimizer, bags: optimizer.admit(model.b, bags))(model, optimizer, bags)
    assert_close((model.b(bags), model.a(bags)), ([[2], [1]], [[0], [0]]))
    assert [optimizer.get_slots(name)["accumulator"].sum() for name in "ab"] == [9, 7]
    assert_close(model.b(snx.as_keys(snx.Bags([["x", "z"]], [[3.0, 5.0]]))), [[3]])
    with pytest.raises(ValueError, match="none is like this KeyedEmbed's"):
        optimizer.admit(twin(0, rows=10), bags)


@pytest.mark.parametrize("explicit", [False, True])
def test_keys_that_are_split_over_a_mesh(explicit):
    mesh, keys = mesh_of(2, 2, explicit=explicit), snx.as_keys([4, 9, 4, 6, 7, 7, None, 9])
    expected = snx.Vocabulary.init(30, min_count=2).admit(keys)[1]
    model, optimizer = make(30, min_count=2, mesh=mesh, axis_name="x")
    vocabulary, spec = model.item.vocabulary.get_value(), jax.P(("data", "x"))
    keys, specs = jax.device_put(keys, jax.NamedSharding(mesh, spec)), vocabulary.partition_specs()
    mapped = jax.shard_map(
        snx.Vocabulary.admit, mesh=mesh, in_specs=(specs, spec), out_specs=(specs, spec, spec)
    )
    assert np.array_equal(jax.jit(mapped)(vocabulary, keys)[1], expected)
    with jax.set_mesh(mesh):
        step(model, optimizer, keys)
        assert_close(model.item(keys)[:, 0], np.where(np.asarray(expected) < 0, 0, 6))


@pytest.mark.parametrize("backend, capacity", [("cpu", 10**5), ("xla", 10**5), ("cpu", 64)])
def test_the_step_is_in_place(backend, capacity):
    snx.assert_in_place(step, *make(capacity, backend=backend), snx.as_keys(np.arange(16)))
    with pytest.raises(AssertionError, match="does not donate a vocabulary"):
        snx.assert_in_place(jax.jit(snx.Vocabulary.admit), snx.Vocabulary.init(9), snx.as_keys([1]))


def test_a_state_moves_without_its_settings():
    def new(min_count):
        return snx.KeyedEmbed(9, 2, min_count=min_count, optimizer=SGD, rngs=nnx.Rngs(min_count))

    source = new(1)
    snx.Optimizer(source, optax.sgd(0.1)).admit(source, ["a"])
    state, updated = nnx.state(source), new(2)
    nnx.update(updated, pickle.loads(pickle.dumps(state)))
    for embed in (updated, nnx.merge(nnx.graphdef(new(2)), state, copy=True)):
        snx.Optimizer(embed, optax.sgd(0.1)).admit(embed, ["b"])
        assert embed.find(["a", "b"]).tolist() == [0, -1]
    data = serialization.to_bytes(source.vocabulary.get_value())
    assert serialization.from_bytes(snx.Vocabulary.init(9), data).find(["a"]) == 0


def test_rows_that_assign_left_free_are_given_out(tmp_path):
    taken = np.r_[0, 5, 31, 32, 33, 90, 199]
    snx.save(tmp_path, snx.Vocabulary.init(200).assign(taken, -2 - taken))
    vocabulary = snx.restore(tmp_path, snx.Vocabulary.init(210), strict=False)
    for batch in np.arange(203).reshape(7, -1):
        vocabulary, _, _ = admit(vocabulary, snx.as_keys(batch))
    assert sorted(vocabulary.find(np.r_[np.arange(203), -2 - taken]).tolist()) == [*range(210)]
    vocabulary, ids, _ = vocabulary.assign([77], [None]).admit(np.full(29, 999))
    assert ids[0] == 77 and vocabulary.evicted == 0


def named(*names):
    options = {"optimizer": RULE, "rngs": nnx.Rngs(0)}
    return nnx.List([snx.KeyedEmbed(9, 1, name=name, **options) for name in names])


def test_keys_go_with_their_table(tmp_path):
    user, item = old = named("user", "item")
    user.assign([0], ["alice"])
    item.assign([0], ["tea"])
    snx.save(tmp_path, old)
    new = snx.restore(tmp_path, named("item", "other", "user"), strict=False)
    assert [x.find(["alice", "tea"]).tolist() for x in new] == [[-1, 0], [-1, -1], [0, -1]]
    assert_close(new[2](["alice"]), user(["alice"]), 0)
