"""Stacking follows jax-tpu-embedding, drives the real layout, and never changes a result."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest

import sparse_nnx as snx
from tests.helpers import (
    ADAGRAD,
    OPTIMIZERS,
    assert_close,
    cases,
    contents,
    count_stacks,
    every_backend,
    feature,
    holding,
    init,
    mesh_of,
    normal,
    random_ids,
    train,
)


def features_of(case):
    tables = {}
    for fields in map(dict, case["tables"]):
        settings = dict(fields.pop("optimizer"))
        rule = {"sgd": snx.SGDOptimizerSpec, "adagrad": snx.AdagradOptimizerSpec}[
            settings.pop("rule")
        ]
        if fields.get("quantization_config"):
            fields["quantization_config"] = snx.QuantizationConfig(**fields["quantization_config"])
        tables[fields["name"]] = snx.TableSpec(
            **fields,
            optimizer=rule(**settings),
            initializer=snx.RowIdInitializer(1000 * len(tables) + 1),
        )
    features = [
        snx.FeatureSpec(
            table_spec=tables[f["table"]], **{k: v for k, v in f.items() if k != "table"}
        )
        for f in case["features"]
    ]
    return features if case["features_container"] == "list" else {f.name: f for f in features}


def run_calls(case, features, devices, per_device):
    for call in map(dict, case["calls"]):
        for key, value in call.items():
            if isinstance(value, dict):
                call[key] = lambda _, samples, k=value["samples_times"]: k * samples
        function = getattr(snx, call.pop("function"))
        with warnings.catch_warnings(action="ignore"):
            features = function(
                features, global_device_count=devices, num_sc_per_device=per_device, **call
            )
    return features


CAUSES = {
    "error_optimizer": "optimizer",
    "error_combiner": "combiner",
    "error_quantization": "quantization",
    "error_repeated_table": "only once",
    "error_excess_padding": "pads widths",
    "error_already_stacked": "already",
    "error_stack_name_taken": "exists already",
}


@pytest.mark.parametrize("case", cases("stacking_*"))
def test_vectors(case):
    original, expected = features_of(case), case["expected"]
    counts = case["global_device_count"], case["num_sc_per_device"]
    if "error" in expected:
        with pytest.raises(ValueError, match=CAUSES[case["name"]]):
            run_calls(case, original, *counts)
        return
    features = jax.tree.leaves(run_calls(case, original, *counts))
    assert not any(f.table_spec.is_stacked() for f in jax.tree.leaves(original))
    for f in features:
        setting, stack = f.table_spec.setting_in_stack, f.table_spec.stacked_table_spec
        assert dataclasses.asdict(setting) == expected["setting_in_stack"][f.table_spec.name]
        assert dataclasses.asdict(f.id_transformation) == expected["id_transformation"][f.name]
        for field, value in expected["stacked_table_spec"][stack.stack_name].items():
            # Upstream's default capacity of 256 is `None` here: no capacity is needed.
            default = field.startswith("max_") and value == 256 and getattr(stack, field) is None
            assert default or getattr(stack, field) == value


@pytest.mark.parametrize(
    "case", [p for p in cases("stacking_*") if "physical_row" in p.values[0]["expected"]]
)
def test_rows_lie_where_upstream_puts_them(case):
    shards = case["global_device_count"] * case["num_sc_per_device"]
    # One device stands for each SparseCore, which leaves the default rotation to be stated.
    calls = [
        c if "prepare" in c["function"] else {"rotation": case["num_sc_per_device"], **c}
        for c in case["calls"]
    ]
    features = run_calls({"calls": calls}, features_of(case), shards, 1)
    tables = snx.EmbeddingTables.init(jax.random.key(0), features, mesh=mesh_of(shards))
    for stack, lines in zip(tables._data.layout.stacks, tables._data.weights, strict=True):
        stored = np.asarray(lines).reshape(shards, -1, stack.storage.stride)[..., 0]
        for spec in {f.table_spec for f in jax.tree.leaves(tables.features)}:
            if spec.setting_in_stack.stack_name == stack.name:
                per_shard = spec.stacked_table_spec.stack_vocab_size // shards
                found = stored[np.divmod(case["expected"]["physical_row"][spec.name], per_shard)]
                np.testing.assert_array_equal(
                    found, spec.initializer.offset + np.arange(spec.vocabulary_size)
                )


@pytest.mark.parametrize(
    "backend, name",
    [
        ("xla", "laprop"),
        ("cpu", "rowwise"),
        ("cpu", "ftrl"),
    ],
)
def test_stacking_changes_nothing(backend, name):
    """Mixed widths, bounds and initializers, under a processor that sums over each table."""
    optimizer = OPTIMIZERS[name][0]
    features = [
        feature("a", 21, 3, optimizer, initializer=jax.nn.initializers.glorot_normal()),
        feature("b", 9, 7, optimizer, weight_bounds=(-0.2, 0.3)),
        feature("c", 30, 7, optimizer),
    ]
    ids = {f.name: random_ids(f.table_spec.vocabulary_size, 6, 3) for f in features}
    d_out = {f.name: normal(6, f.table_spec.embedding_dim) for f in features}
    processor = snx.GradientProcessor().set_max_norm(2.0).enable_centralization()
    results = []
    for grouped in (
        snx.stack_tables(features, ["c", "a", "b"], 4),
        snx.prepare_feature_specs_for_training(features, 1),
    ):
        tables, state = init(*grouped, processor=processor, backend=backend)
        start = contents(tables, state)
        for _ in range(2):
            tables, state, out = train(tables, state, ids, d_out)
        results.append((count_stacks(tables), start, (contents(tables, state), out)))
    assert [count for count, *_ in results] == [1, 3]
    jax.tree.map(np.testing.assert_array_equal, results[0][1], results[1][1])
    assert_close(results[0][2], results[1][2])


def test_a_stack_is_one_kernel_call_each_way():
    features = [
        feature(name, 50, width, ADAGRAD) for name, width in zip("abc", (5, 8, 8), strict=True)
    ]
    features.append(dataclasses.replace(features[0], name="again", combiner="mean"))
    ids = {f.name: random_ids(50, 4 + i, 1 + i) for i, f in enumerate(features)}
    d_out = {f.name: normal(4 + i, f.table_spec.embedding_dim) for i, f in enumerate(features)}
    text = train.lower(*init(*features, backend="cpu"), ids, d_out).as_text()
    assert text.count("@sparse_nnx_gather(") == text.count("custom_call @sparse_nnx_update(") == 1


@every_backend
def test_an_invalid_id_does_not_reach_the_next_table(backend):
    features = (feature(name, 8, 4, ADAGRAD, invalid_ids="pad") for name in "ab")
    tables, state = init(*features, backend=backend)
    assert count_stacks(tables) == 1
    new_tables, new_state, out = train(tables, state, {"a": np.array([8])}, {"a": np.ones((1, 4))})
    assert not out["a"].any() and new_state.invalid_ids == 1
    jax.tree.map(
        np.testing.assert_array_equal,
        contents(new_tables, new_state)[0],
        contents(tables, state)[0],
    )


def test_init_keeps_groups_and_lays_them_out_for_the_mesh():
    features = {name: feature(name, 100) for name in "abc"}
    stacked = snx.stack_tables(features, ["c", "a"], 2, 4, stack_name="mine")
    laid = snx.EmbeddingTables.init(jax.random.key(0), stacked, mesh=mesh_of(3)).features
    assert laid["a"].table_spec.setting_in_stack == snx.TableSettingInStack(
        stack_name="mine",
        padded_vocab_size=120,
        padded_embedding_dim=8,
        row_offset_in_shard=40,
        shard_rotation=1,
    )
    assert laid["b"].table_spec.setting_in_stack.stack_name == "b"


def test_a_users_capacity_survives_stacking():
    features = [
        feature("a", max_ids_per_partition=9),
        feature("b", suggested_coo_buffer_size_per_device=64),
    ]
    for devices, capacity in [(2, 9), (8, 64 // 8)]:
        tables, _ = init(*snx.auto_stack_tables(features, 2), mesh=mesh_of(devices))
        assert [stack.capacity for stack in tables._data.layout.stacks] == [capacity]


def test_names_of_stacks_and_tables_may_collide():
    tables, _ = init(feature("a"), feature("b"), feature("a_b", width=32))
    assert count_stacks(tables) == 2


def test_unlike_widths_warn():
    with pytest.warns(UserWarning, match="pads widths"):
        snx.stack_tables([feature("a"), feature("b", width=32)], ["a", "b"], 1)


def test_combiners_do_not_split_a_stack():
    weights, ids = normal(20, 4), np.array([[1, 2, -1]])
    tables, _ = init(*(holding(weights, name=x, combiner=x) for x in ("sum", "mean")))
    assert count_stacks(tables) == 1
    total = weights[None, 1] + weights[None, 2]
    assert_close(tables({"sum": ids, "mean": ids}), {"sum": total, "mean": total / 2})
