"""Every form of ids, and what is wrong with them."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xxhash
from hypothesis import strategies

import sparse_nnx as snx
from sparse_nnx.check import reference
from sparse_nnx.inputs.counting import saturating_sum
from tests.helpers import (
    BACKENDS,
    assert_close,
    every_backend,
    feature,
    holding,
    init,
    normal,
    random_ids,
    train,
)

TABLE = normal(20, 4)
COMBINERS = ["sum", "mean", "sqrtn"]


@pytest.fixture(scope="module")
def tables():
    return init(holding(TABLE))[0]


def ragged(ids, weights):
    """The same bags in one buffer, with junk before and after them."""
    kept = ids >= 0
    offsets = 1 + np.cumsum([0, *kept.sum(1)])
    return snx.RaggedBags(
        np.r_[3, ids[kept], 999, 4], offsets, jnp.pad(weights[kept], (1, 2), constant_values=np.nan)
    )


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_unpooled(tables, shape):
    ids = random_ids(20, *shape)
    assert_close(tables({"t": ids}, combiner="none")["t"], reference.lookup(TABLE, ids[..., None]))


def test_the_last_axis_is_a_bag_unless_it_is_the_batch(tables):
    ids = random_ids(20, 2, 3, 4)
    assert_close(
        tables({"t": ids}, combiner={"t": "mean"})["t"], reference.lookup(TABLE, ids, None, "mean")
    )
    assert_close(tables({"t": [3, -1]}, combiner="sqrtn")["t"], TABLE[[3, 0]] * [[1], [0]])


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("form", [snx.Bags, ragged])
def test_weights_and_their_gradients(tables, combiner, form):
    ids, weights, d_out = random_ids(20, 5, 3), 2 + normal(5, 3) / 2, normal(5, 4)
    ids[1] = -1

    def loss(tables, weights):
        return (tables({"t": form(ids, weights)}, combiner=combiner)["t"] * d_out).sum()

    def expected(weights):
        return (reference.lookup(TABLE, ids, weights, combiner) * d_out).sum()

    value, (grad, d_weights) = jax.jit(snx.value_and_grad(loss, argnums=(0, 1)))(tables, weights)
    nudges = 1e-6 * np.eye(15).reshape(15, 5, 3)
    slopes = [(expected(weights + h) - expected(weights - h)) / 2e-6 for h in nudges]
    assert_close((value, d_weights), (expected(weights), np.reshape(slopes, (5, 3))))
    assert_close(
        grad.to_dense("t"), reference.gradient(TABLE.shape, ids, d_out, weights, combiner)[0]
    )


@every_backend
@pytest.mark.parametrize("combiner", COMBINERS)
def test_empty_bags_and_batches(backend, combiner):
    tables, state = init(holding(TABLE, combiner=combiner), backend=backend)
    nothing = np.zeros(0, int)
    for ids, count in [
        (np.full((5, 2), -1), 5),
        (np.zeros((0, 2), int), 0),
        (np.zeros((3, 0), int), 3),
        (snx.RaggedBags(nothing, np.zeros(3, int)), 2),
        (snx.RaggedBags(np.ones(2, int), np.zeros(1, int)), 0),
    ]:
        new, _, out = train(tables, state, {"t": ids}, {"t": np.ones((count, 4))})
        assert_close((out["t"], new.get_table("t")), (np.zeros((count, 4)), TABLE), 0)


def test_features_share_a_table_and_shape_their_outputs():
    whole = holding(TABLE)
    folded = dataclasses.replace(
        whole, name="f", input_shape=(12, 2), output_shape=(4, 3, 2), combiner="mean"
    )
    tables = snx.EmbeddingTables.init(jax.random.key(0), {"key": folded, "t": whole})
    ids, d_out = random_ids(20, 6, 2), normal(2, 3, 2)
    out, pullback = tables.vjp({"key": ids})
    assert_close(out, {"key": reference.lookup(TABLE, ids, None, "mean")[:, :2].reshape(2, 3, 2)})
    padded = np.pad(d_out.reshape(6, 2), ((0, 0), (0, 2)))
    assert_close(
        pullback({"key": d_out}).to_dense("t"),
        reference.gradient((20, 4), ids, padded, None, "mean")[0],
    )
    assert list(tables({"t": [1], "f": ids})) == ["t", "f"]


@pytest.mark.parametrize(
    "ids, message",
    [
        ([20], "id 20 is outside table 't'"),
        (jnp.array([-2]), "id -2 is outside"),
        (np.array([2**32 + 3, 3]), "id 4294967299 is outside"),
        (np.array([2**32 - 1], np.uint32), "id 4294967295 is outside"),
        ([1.0], "must be integers"),
        ([True], "must be integers.*multi-hot mask"),
        (["a"], "hash_ids"),
        ([[1], [2, 3]], "Bags.from_lists"),
        (snx.Bags([[1, 2]], [1.0, 1.0]), "one weight for each id"),
        (snx.RaggedBags([1, 2], [0, 2, 1]), "must not decrease"),
        (snx.RaggedBags([1, 2], [0, 3]), "between 0 and the 2 values"),
        (snx.RaggedBags([1, 25], [0, 2]), "id 25 is outside"),
        (snx.RaggedBags([[1]], [0, 1]), r"values \[n\]"),
    ],
)
def test_bad_ids_name_the_feature(tables, ids, message):
    with pytest.raises((ValueError, TypeError), match=f"Feature 't'.*{message}"):
        tables({"t": ids})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda t: t({"u": [1]}), r"Unknown feature 'u'. Use one of \['t'\]"),
        (lambda t: t({"t": [1]}, combiner="min"), "unknown combiner"),
        (lambda t: t(np.array([1])), "dict by feature"),
        (lambda t: t.get_table("u"), "Unknown table"),
        (lambda t: t.set_table("t", np.ones((20, 5))), r"\(20, 5\)"),
        (lambda t: t.grad({"t": [1]}, {"t": np.ones((2, 4))}), "d_out has shape"),
        (lambda t: t.grad({"t": [1]}, {}), "d_out must be a dict"),
        (lambda t: snx.Bags.from_lists([[1, 2]], width=1), "more than width=1"),
        (lambda t: snx.Bags.from_lists([[2**32 + 3]]), "does not fit"),
        (lambda t: snx.Bags.from_lists([[1.5]]), "integers"),
        (lambda t: snx.Bags.from_lists([[1], [2, 3]], [[1, 1], [1]]), "one number for each id"),
        (lambda t: snx.hash_ids([1.5], 10), "strings, bytes or integers"),
        (lambda t: jax.jit(lambda x: snx.hash_ids(x, 10))(1), "on the host"),
    ],
)
def test_bad_calls(tables, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(tables)


def test_traced_invalid_ids_can_act_as_padding_and_are_counted():
    tables, state = init(
        holding(TABLE, combiner="mean", invalid_ids="pad"),
        feature("frozen", optimizer=None, invalid_ids="pad"),
    )
    ids = {"t": np.array([[3, 20, -7, -1]]), "frozen": np.array([2**32 - 1, 5], np.uint32)}
    assert tables.count_invalid(ids) == 3

    @jax.jit
    def step(tables, state, ids):
        value, grad = snx.value_and_grad(lambda t: sum(x.sum() for x in t(ids).values()))(tables)
        return value, *state.update(tables, grad)

    value, new, state = step(tables, state, ids)
    assert state.invalid_ids == 3
    assert_close(value, TABLE[3].sum() + tables.get_table("frozen")[5].sum())
    assert_close(new.get_table("t"), TABLE - 0.1 * (np.arange(20) == 3)[:, None])


def test_traced_bad_offsets_are_counted(tables):
    bags = {"t": snx.RaggedBags(np.array([1, 2, 3]), np.array([0, 2, 1]))}
    assert jax.jit(tables.count_invalid)(bags) == 3


def test_narrow_id_types_are_widened_before_the_offset():
    tables, _ = init(*[feature(name, 250, initializer=snx.RowIdInitializer()) for name in "ab"])
    assert jax.jit(tables)({"b": np.array([249], np.uint8)})["b"][0, 0] == 249


def test_quantization_has_a_straight_through_gradient():
    config = snx.QuantizationConfig(min_value=-1, max_value=1, num_buckets=5)
    tables, _ = init(holding(TABLE, quantization_config=config))
    ids, weights = random_ids(20, 5, 3), normal(5, 3)
    loss = snx.value_and_grad(lambda t, w: t({"t": snx.Bags(ids, w)})["t"].sum(), argnums=(0, 1))
    value, (grad, d_weights) = loss(tables, weights)
    rounded = reference.quantize(TABLE, -1, 1, 5)
    assert_close(value, reference.lookup(rounded, ids, weights).sum())
    assert_close(grad.to_dense("t"), reference.gradient((20, 4), ids, np.ones((5, 4)), weights)[0])
    assert_close(d_weights, reference.lookup(rounded, ids[..., None]).sum(-1))


def test_hashes_are_pinned():
    """These must never change: users' checkpoints depend on them."""
    buckets = 2**31 - 1
    assert (
        snx.hash_ids([""], buckets)[0] == 0xEF46DB3751D8E999 % buckets
    )  # XXH64's published value.
    assert snx.hash_ids(["tea", "thé", b"tea"], buckets).tolist() == [
        1201878976,
        907176594,
        1201878976,
    ]
    assert snx.hash_ids(np.array([3, 2**32 + 3, -2, -1]), buckets).tolist() == [
        928806174,
        1434804853,
        1724664315,
        -1,
    ]


@hypothesis.given(
    strategies.lists(strategies.integers(-(2**63), 2**63 - 1).filter(lambda x: x != -1))
)
def test_integers_hash_as_their_bytes(values):
    expected = [xxhash.xxh64_intdigest(x.to_bytes(8, "little", signed=True)) % 1009 for x in values]
    for given in (values, np.array(values, np.int64)):
        assert snx.hash_ids(given, 1009).tolist() == expected


def test_hashing_bags_of_different_lengths():
    bags = [["tea", "coffee"], ["tea"]]
    with pytest.raises(ValueError, match="differ in length"):
        snx.hash_ids(bags, 1000)
    padded = snx.Bags.from_lists([snx.hash_ids(bag, 1000) for bag in bags])
    assert padded.ids.tolist() == [[641, 588], [641, -1]]


MASKED = np.ma.array([[1, 2]], mask=[[False, True]])


@pytest.mark.parametrize(
    "ids",
    [
        MASKED,
        MASKED.astype(np.uint8),
        [MASKED[0]],
        snx.Bags(MASKED),
        snx.Bags([[1, 2]], MASKED),
        snx.RaggedBags(MASKED[0], [0, 2]),
        snx.Bags.from_lists([[1, None]]),
        snx.Bags.from_lists(MASKED),
    ],
)
def test_missing_ids_are_padding(ids):
    tables, _ = init(holding([[10], [11], [12]]))
    assert_close(tables({"t": ids})["t"], [[11]])
    if isinstance(ids, snx.Bags):
        assert_close(jax.jit(lambda ids: tables({"t": ids}))(ids)["t"], [[11]])


def test_missing_bags_are_empty_and_masks_survive_hashing():
    assert snx.Bags.from_lists([None, [3], np.nan], [None, [2], None]).ids.tolist() == [
        [-1],
        [3],
        [-1],
    ]
    assert snx.hash_ids(np.ma.array(["tea", "x"], mask=[0, 1]), 1000).tolist() == [641, -1]


@pytest.mark.parametrize(
    "ids, error",
    [(np.array([1, np.nan]), TypeError), ([[1], None], ValueError)],
)
def test_the_advice_for_missing_ids_is_to_write_minus_one(tables, ids, error):
    with pytest.raises(error, match="-1"):
        tables({"t": ids})


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "ids, invalid",
    [
        (snx.Bags(np.array([[2**32 + 1]])), 1),
        (snx.Bags(np.array([[2**64 - 1]], np.uint64)), 1),
        (snx.RaggedBags(np.array([-(2**32) + 1]), np.array([0, 1])), 1),
        (snx.RaggedBags(np.array([1, 1]), np.array([0, 2**32 + 1])), 2),
    ],
)
def test_wide_integers_do_not_wrap_under_jit(tables, ids, invalid, x64):
    with jax.enable_x64(x64):
        out, count = jax.jit(lambda x: (tables({"t": x}), tables.count_invalid({"t": x})))(ids)
    assert count == invalid and np.isnan(out["t"]).all()


def test_counts_stop_at_the_limit_and_large_steps_are_refused(tables):
    assert saturating_sum([jnp.array([2**30] * 5), jnp.int32(1)]) == 2**31 - 1
    assert saturating_sum([jnp.array([2**30, 2**30 - 9]), jnp.int32(1)]) == 2**31 - 8
    state = jax.tree.map(lambda x: x + (2**31 - 2), snx.OptimizerState.init(tables))
    _, state, _ = train(tables, state, {"t": np.array([99, 99])}, {"t": np.ones((2, 4))})
    assert (state.step, state.invalid_ids) == (2**31 - 2, 2**31 - 1)
    with pytest.raises(ValueError, match="Split the batch"):
        jax.jit(lambda x: tables({"t": x})).lower(jax.ShapeDtypeStruct((2**16, 2**15), np.int32))
    with pytest.raises(ValueError, match="int32 can't hold"):
        snx.SlotSpec(2**31, per_row=True, dtype=np.int32)


def test_the_mean_of_a_long_bag():
    ids = np.arange(10**6) % 10
    for backend in BACKENDS:
        tables, _ = init(holding(np.full((10, 1), 0.1), combiner="mean"), backend=backend)
        for bags in (ids[None], snx.RaggedBags(ids, [0, 10**6], np.full(10**6, 0.3))):
            np.testing.assert_allclose(tables({"t": bags})["t"], 0.1, rtol=1e-5)
