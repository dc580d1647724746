"""Whole programs on an NVIDIA card or its stand-in, with `"auto"`, against the `cpu` backend."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.check import cases, reference
from sparse_nnx.examples import data, movielens
from sparse_nnx.kernels import cuda
from sparse_nnx.kernels.cuda.tuning import Tuning
from tests.helpers import OPTIMIZERS, assert_close, holding, init, mesh_of, normal, train

pytestmark = pytest.mark.card


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def daily_job(folder, mesh=None, memory="device"):
    """A keyed, ragged model whose tables follow optax. It trains, is saved, and ships a delta."""
    fields = {"keyed": True, "eviction": "lfu", "track_changes": True, "memory": memory}
    spec = snx.TableSpec(
        name="item", vocabulary_size=150, embedding_dim=12, combiner="mean", **fields
    )
    features = [snx.FeatureSpec(name=name, table_spec=spec) for name in ("history", "target")]

    def make():
        return snx.EmbedCollection(features, rngs=nnx.Rngs(0), mesh=mesh)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, inputs):
        optimizer.admit(model, inputs)
        loss, grads = snx.value_and_grad(lambda m: jnp.sin(sum(m(inputs).values())).sum())(model)
        optimizer.update(model, grads)
        return loss

    model, rng, losses = make(), np.random.default_rng(0), []
    optimizer = snx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    for i in range(6):
        keys, offsets = (
            rng.integers(60 * i, 60 * i + 90, 96) << 33,
            np.sort(rng.integers(0, 80, 17)),
        )
        history = snx.RaggedBags(keys[:80], np.int32(offsets), 1 + normal(80) ** 2)
        inputs = {"history": snx.as_keys(history), "target": snx.as_keys(keys[80:])}
        losses.append(step(model, optimizer, inputs))
        if i == 3:
            snx.save(folder / "checkpoint", model)
    snx.save_delta(folder / "delta", model, optimizer, since=4)
    served = snx.restore(folder / "checkpoint", nnx.eval_shape(make))
    served, _ = snx.apply_delta(folder / "delta", served, at=4)
    assert model.vocabulary("item").evicted > 0
    rows = served.get_rows("item", np.arange(150)), served.keys_of("item", np.arange(150)) >> 33
    found = jnp.stack(losses), rows, served.top_k("item", normal(3, 12), 5)
    return jax.device_get(found), served.summary()


@pytest.mark.parametrize("cards, memory", [(1, "device"), (1, "host"), (2, "device")])
def test_a_daily_job_agrees_with_the_cpu(cards, memory, tmp_path):
    with on_cpu():
        expected, _ = daily_job(tmp_path / "cpu")
    mesh = mesh_of(cards, platform="cuda") if cards > 1 else None
    found, summary = daily_job(tmp_path / "card", mesh, memory)
    assert "backend cuda (auto)" in summary
    assert_close(found, expected, 1e-4)


def test_a_few_steps_of_the_example_reach_the_loss_of_the_cpu():
    ratings = data.movielens().take(np.arange(6000))
    found = movielens.train(ratings, epochs=1)
    with on_cpu():
        expected = movielens.train(ratings, epochs=1)
    assert found.rmse == pytest.approx(expected.rmse, abs=1e-5)


@pytest.mark.parametrize("shards, count", [(None, 20_000), (2, 40)])
def test_skewed_ids_give_the_same_bits_in_either_order(shards, count):
    """Nine ids in ten are equal, so in a large batch a whole block finishes their run."""
    (spec, rule), table, d_out = OPTIMIZERS["rowwise"], normal(50, 6), normal(count // 4, 6)
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(count) < 0.9, 7, rng.integers(-1, 50, count)).reshape(-1, 4)
    both = init(holding(table, spec), mesh=shards and mesh_of(shards, platform="cuda"))
    results = []
    for _ in range(2):  # The stand-in reverses every other launch of a kernel.
        tables, _, out = train(*both, {"t": ids}, {"t": d_out})
        results.append(jax.device_get((tables.get_table("t"), out["t"])))
    grads = reference.gradient(table.shape, ids, d_out)
    expected = reference.step(rule, table, {"accumulator": np.zeros(50)}, *grads, 1)[0]
    assert_close(results[0], (expected, reference.lookup(table, ids)))
    assert results[0][0].tobytes() == results[1][0].tobytes()


def tuned(**settings):
    return cuda.CudaBackend(tuning=Tuning(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"block": 64, "gather_loads": 2, "update_loads": 1, "chunk": 3},
        {"block": 256, "gather_loads": 16, "update_loads": 4, "teams": 16, "sort_blocks": 2},
    ],
)
def test_other_tunings_give_the_same_results(settings):
    cases.check_features(tuned(**settings), 20, bags=300)
    cases.check_update(tuned(**settings), 20, "rowwise", bags=600, tolerance=1e-4)


def test_a_thousand_features(monkeypatch):
    """They take three launches, and more gradients than fit one are joined."""
    monkeypatch.setattr(cuda.backend, "_GRADIENT_CAPACITIES", (224, 990))
    cases.check_features(cuda.CudaBackend(), 4, features=1000, bags=5)


def test_a_card_takes_the_first_image_that_fits_it():
    compile_all = cuda.nvrtc.for_attached_cards
    cases.check_gather(cuda.CudaBackend(lambda text: [b"other\0", *compile_all(text)]), 4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Compile on the machine with this card"):
        cases.check_gather(cuda.CudaBackend(lambda _: [b"no image\0"]), 4)
