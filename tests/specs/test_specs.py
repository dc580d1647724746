"""Specs are checked when made, frozen, and compared by value."""

import dataclasses
import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_nnx as snx
from tests.helpers import SGD, assert_close, feature, init

TABLE = feature().table_spec


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: feature(rows=0), "vocabulary_size must be at least 1"),
        (lambda: feature(rows=1e3), "vocabulary_size must be an integer"),
        (lambda: feature(rows=2**31), "int32"),
        (lambda: feature(width=-2), "embedding_dim"),
        (lambda: feature(name=""), "non-empty"),
        (lambda: feature(combiner="min"), "unknown combiner 'min'"),
        (lambda: feature(optimizer=optax.sgd), "must be an OptimizerSpec"),
        (lambda: feature(weight_bounds=(1, 0)), "weight_bounds"),
        (lambda: feature(max_ids_per_partition=0), "max_ids_per_partition"),
        (lambda: feature(initializer=np.ones((3, 3))), r"weights have \(3, 3\)"),
        (
            lambda: init(feature(initializer=lambda key, shape: jnp.ones(3))),
            "initializer of table 't'",
        ),
        (lambda: snx.FeatureSpec(name="f", table_spec=TABLE, output_shape=(8, 5)), "5 columns"),
        (lambda: snx.FeatureSpec(name="f", table_spec=TABLE, input_shape=(0,)), "input_shape"),
        (lambda: snx.FeatureSpec(name="f", table_spec=TABLE, combiner="avg"), "Feature 'f'"),
        (lambda: snx.QuantizationConfig(min_value=1, max_value=1, num_buckets=4), "max_value"),
        (lambda: snx.QuantizationConfig(min_value=0, max_value=1, num_buckets=1), "num_buckets"),
        (lambda: snx.SGDOptimizerSpec(-0.1), "learning_rate must be at least 0"),
        (lambda: snx.SGDOptimizerSpec(float("nan")), "finite"),
        (lambda: snx.SGDOptimizerSpec(lambda a, b: 0.1), "takes the step or nothing"),
        (lambda: snx.SGDOptimizerSpec(momentum=1), "momentum must be below 1"),
        (lambda: snx.AdamOptimizerSpec(beta_2=1.0), "beta_2"),
        (lambda: snx.AdamOptimizerSpec(mode="lazy"), "LazyAdamMode"),
        (lambda: snx.AdagradOptimizerSpec(0.1, -1), "initial_accumulator_value"),
        (lambda: snx.FTRLOptimizerSpec(0.1, 0.5), "learning_rate_power"),
        (lambda: snx.LaPropOptimizerSpec(rms_clip_threshold=0), "rms_clip_threshold"),
        (lambda: snx.CustomOptimizerSpec(0.1, stablehlo="module {}"), "StableHLO"),
        (lambda: snx.SlotSpec(dtype=jnp.bfloat16), "dtype"),
        (lambda: snx.GradientProcessor().set_value_clip(1, 0), "above max_value"),
        (lambda: init(feature(), feature()), "Two features are named 't'"),
        (
            lambda: init(feature(), dataclasses.replace(feature(rows=9), name="f")),
            "differ in vocabulary_size",
        ),
        (lambda: init(TABLE), "Wrap a table"),
        (lambda: init(feature(), backend="gpu"), "Unknown backend"),
        (lambda: init(feature(), axis_name="x"), "needs a mesh"),
        (
            lambda: init(*snx.stack_tables([feature(n, 2**30 + 8) for n in "ab"], ["a", "b"], 1)),
            "more than int32 can address",
        ),
    ],
)
def test_bad_specs(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


class Halving(snx.OptimizerSpec):
    def __init__(self, factor):
        super().__init__(0.1)
        self.factor = factor

    def update_row(self, g, w, lr):
        return w * self.factor


@pytest.mark.parametrize(
    "spec, field",
    [
        (TABLE, "name"),
        (feature(), "name"),
        (SGD, "learning_rate"),
        (Halving(0.5), "factor"),
        (snx.SparseAdamConfig(), "epsilon"),
    ],
)
def test_frozen(spec, field):
    with pytest.raises(dataclasses.FrozenInstanceError, match=field):
        setattr(spec, field, 1)


def test_equality_is_by_class_and_fields():
    assert snx.FTRLOptimizerSpec(0.1, -1) != snx.FTRLOptimizerSpec(0.1, -2)
    assert snx.SGDOptimizerSpec(0.5) != snx.CustomOptimizerSpec(0.5, abs)
    assert len({snx.SGDOptimizerSpec(0.5), snx.SGDOptimizerSpec(jnp.array(0.5))}) == 1
    assert len({Halving(0.5), Halving(0.5), Halving(np.array([0.25]))}) == 2


def test_models_built_twice_have_one_structure():
    def make():
        return init(feature(initializer=jax.nn.initializers.normal()))

    assert jax.tree.structure(make()) == jax.tree.structure(make())


@pytest.mark.parametrize(
    "rate",
    [
        lambda: 0.5,
        lambda s, k=2: s / k / 2,
        functools.partial(lambda k, s: s / k, 4),
        jax.jit(lambda s: s / 4),
    ],
)
def test_any_callable_is_a_learning_rate(rate):
    assert snx.SGDOptimizerSpec(rate).get_learning_rate(2) == 0.5


def test_a_schedule_needs_a_step():
    with pytest.raises(ValueError, match="needs a step"):
        snx.SGDOptimizerSpec(optax.constant_schedule(1.0)).get_learning_rate()


def test_unstacked_specs():
    assert TABLE.setting_in_stack == snx.TableSettingInStack(
        stack_name="t", padded_vocab_size=20, padded_embedding_dim=4
    )
    for read in (lambda: TABLE.stacked_table_spec, lambda: feature().id_transformation):
        with pytest.raises(AssertionError, match="not stacked"):
            read()


def test_processor_setters_return_new_processors():
    plain = snx.GradientProcessor()
    x = jnp.array([-3.0, 0.5, 4.0])
    assert_close(plain.set_min_value(-1).process(x), [-1, 0.5, 4])
    assert_close(plain.set_max_value(1).process(x), [-3, 0.5, 1])
    assert_close(plain.set_l1_norm_clip(3.75).process(x), x / 2)
    assert_close(plain.set_centralization(True).process(x), x - 0.5)
    assert_close(plain.process(x), x)


def test_initial_values():
    """Normal with variance 1 / D by default, a key for each name, and the full fan for others."""
    glorot = jax.nn.initializers.glorot_uniform()
    tables, _ = init(
        feature("a", 9000, 64), feature("b", 9000, 64), feature("c", 536, 64, initializer=glorot)
    )
    a, b, c = (np.asarray(tables.get_table(name)) for name in "abc")
    assert abs(a.std() * 8 - 1) < 0.01 and abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    assert len(np.unique(a, axis=0)) == 9000
    assert 0.099 < np.abs(c).max() <= 0.1
    np.testing.assert_array_equal(init(feature("b", 100, 64))[0].get_table("b"), b[:100])


def test_summary():
    features = [
        feature("user", 2**20, 36, snx.AdamOptimizerSpec()),
        feature("bias", 2**20, 1, None),
    ]
    tables = jax.eval_shape(lambda: init(*features, backend="xla")[0])
    assert (
        repr(tables)
        == tables.summary()
        == (
            "EmbeddingTables: backend xla, not sharded\n"
            "  stack bias (frozen): 4.0 MiB of weights and 0 B of slots per device, 0% padding\n"
            "    bias: 1,048,576 x 1, read by bias\n"
            "  stack user (adam): 192.0 MiB of weights and 388.0 MiB of slots per device, "
            "25% padding\n"
            "    user: 1,048,576 x 36, read by user"
        )
    )


@pytest.mark.parametrize("rows, width", [(5, 3), (9000, 64)])
def test_initial_rows_are_jaxs_own_normals(rows, width):
    """Releases keep these values. The words are those of SHA-256 of the table's name."""
    key = jax.random.key(0)
    for word in np.frombuffer(hashlib.sha256(b"t").digest()[:8], "<u4"):
        key = jax.random.fold_in(key, word)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(rows))
    expected = jax.vmap(lambda key: jax.random.normal(key, (width,)))(keys) / width**0.5
    assert_close(init(feature("t", rows, width))[0].get_table("t"), expected, 1e-6)
