"""The results of upstream libraries, through the public interface."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from tests.helpers import assert_close, cases, every_backend, holding, init


class TorchSparseAdam(snx.OptimizerSpec):
    """A rule as a user would write it. PyTorch does not correct epsilon for bias."""

    def __init__(self, learning_rate, beta_1, beta_2, epsilon):
        super().__init__(learning_rate)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def slot_variables_initializers(self):
        return snx.AdamOptimizerSpec().slot_variables_initializers()

    def get_hyperparameters(self, step=None):
        t = step + 1.0
        return (self.get_learning_rate(step) * jnp.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t),)

    def update_row(self, g, w, m, v, rate):
        m, v = self.beta_1 * m + (1 - self.beta_1) * g, self.beta_2 * v + (1 - self.beta_2) * g**2
        return w - rate * m / (jnp.sqrt(v) + self.epsilon), m, v


RULES = {
    "sgd": snx.SGDOptimizerSpec,
    "adagrad": snx.AdagradOptimizerSpec,
    "adagrad_momentum": snx.AdagradMomentumOptimizerSpec,
    "adam": snx.AdamOptimizerSpec,
    "ftrl": snx.FTRLOptimizerSpec,
    "laprop": snx.LaPropOptimizerSpec,
    "f2a": snx.F2AOptimizerSpec,
    "rowwise_adagrad": snx.RowwiseAdagradOptimizerSpec,
    "torch_adagrad": snx.AdagradOptimizerSpec,
    "torch_sparse_adam": TorchSparseAdam,
    "optirs_sparse_sgd": snx.SGDOptimizerSpec,
    "optirs_sparse_adam": lambda learning_rate, mode, **others: snx.SparseAdamConfig(
        learning_rate, mode=snx.LazyAdamMode(mode), **others
    ),
}


def exempt(parameters, is_exempt):
    return [p for p in parameters if not is_exempt(p.values[0])]


@every_backend
@pytest.mark.parametrize("case", cases("opt_*"))
def test_optimizer(case, backend):
    settings = dict(case["hyperparameters"])
    bounds = settings.pop("min_value", None), settings.pop("max_value", None)
    if settings["learning_rate"] is None:
        settings["learning_rate"] = lambda s: jnp.array(
            [x["learning_rate"] for x in case["steps"]]
        )[s]
    feature = holding(case["initial_table"], RULES[case["rule"]](**settings), weight_bounds=bounds)
    tables, state = init(feature, backend=backend)
    assert_close(state.get_slots("t"), case["initial_slots"])
    step = jax.jit(lambda t, s, *rows: s.update(t, snx.SparseGrad.from_rows(t, {"t": rows})))
    for expected in case["steps"]:
        ids, grads = np.full(16, -1), np.zeros((16, 4), np.float32)
        count = len(expected["ids"])
        ids[:count], grads[:count] = expected["ids"], np.reshape(expected["grads"], (-1, 4))
        tables, state = step(tables, state, ids, grads)
        assert_close(
            (tables.get_table("t"), state.get_slots("t")), (expected["table"], expected["slots"])
        )


def both_forms(bags, weights):
    offsets = np.cumsum([0, *map(len, bags)])
    flat = [list(itertools.chain(*x)) if x else None for x in (bags, weights)]
    return snx.Bags.from_lists(bags, weights), snx.RaggedBags(flat[0], offsets, flat[1])


@every_backend
# There is no `max` pooling: its gradient depends on the table, so it is not a linear lookup.
@pytest.mark.parametrize("case", exempt(cases("lookup_*"), lambda case: case["combiner"] == "max"))
def test_lookup(case, backend):
    tables, _ = init(holding(case["table"], combiner=case["combiner"]), backend=backend)
    bags = [[-1 if i == case["padding_idx"] else i for i in bag] for bag in case["bags"]]
    for ids in both_forms(bags, case["weights"]):
        out, pullback = tables.vjp({"t": ids})
        grad = pullback({"t": np.array(case["output_grad"])})
        assert_close((out["t"], grad.to_dense("t")), (case["output"], case["table_grad"]))


@every_backend
@pytest.mark.parametrize("case", cases("gather_*"))
def test_gather(case, backend):
    tables, _ = init(holding(case["table"], combiner="none"), backend=backend)
    ids, d_out = np.array(case["ids"]), {"t": jnp.array(case["output_grad"])}
    out, pullback = jax.vjp(lambda tables: tables({"t": ids}), tables)
    assert_close(
        (out["t"], pullback(d_out)[0].get_table("t")), (case["output"], case["table_grad"])
    )
    without_zero = tables.grad({"t": np.where(ids == 0, -1, ids)}, d_out)
    assert_close(without_zero.to_dense("t"), case["table_grad_padding_idx_0"])


@every_backend
@pytest.mark.parametrize("case", cases("preprocessing_*"))
def test_gains(case, backend):
    """No id is dropped here and no buffer is sized, so only the surviving gains are compared."""
    limits = {k: v for k, v in case.items() if k.startswith(("max_", "suggested"))}
    identity = np.eye(case["vocabulary_size"])
    tables, _ = init(holding(identity, combiner=case["combiner"], **limits), backend=backend)
    gains = np.asarray(tables({"t": snx.Bags.from_lists(case["bags"], case["weights"], 10)})["t"])
    samples, ids, expected = np.transpose(case["expected"]["entries"])
    assert_close(gains[samples.astype(int), ids.astype(int)], expected)
    assert np.count_nonzero(gains) == sum(len(set(bag)) for bag in case["bags"])


# OptiRS ignores a bound that is set alone; here it applies.
PROCESSOR_CASES = exempt(
    cases("gradient_*"), lambda case: case["name"].endswith("alone_is_ignored")
)


@pytest.mark.parametrize("case", PROCESSOR_CASES)
def test_processor(case):
    if "error" in case:
        with pytest.raises(ValueError, match="norm must be above 0"):
            snx.GradientClipConfig(**case["config"])
        return
    processor = snx.GradientProcessor.with_config(snx.GradientClipConfig(**case["config"]))
    with jax.enable_x64():
        assert_close(processor.process(np.array(case["input"])), case["output"], 1e-12)
    transform = processor.as_optax()
    updates, _ = transform.update({"w": jnp.array(case["input"])}, transform.init(None))
    assert_close(updates["w"], case["output"])


@every_backend
@pytest.mark.parametrize("case", exempt(PROCESSOR_CASES, lambda case: "error" in case))
def test_processor_in_update(case, backend):
    processor = snx.GradientProcessor.with_config(snx.GradientClipConfig(**case["config"]))
    x = np.array(case["input"], np.float32).reshape(-1, np.shape(case["input"])[-1])
    zeros = np.zeros((len(x) + 2, x.shape[1]))
    tables, state = init(
        holding(zeros, snx.SGDOptimizerSpec(1.0)), processor=processor, backend=backend
    )
    halves = (np.tile(np.arange(1, len(x) + 1), 2), np.tile(x / 2, (2, 1)))
    tables, _ = state.update(tables, snx.SparseGrad.from_rows(tables, {"t": halves}))
    assert_close(
        -tables.get_table("t"), np.pad(np.reshape(case["output"], x.shape), ((1, 1), (0, 0)))
    )


@pytest.mark.parametrize("case", cases("row_id_*"))
def test_row_id_initializer(case):
    with jax.enable_x64():
        rows = snx.RowIdInitializer(case["offset"])(jax.random.key(0), case["shape"], case["dtype"])
    assert rows.dtype == case["dtype"] and rows.tolist() == case["output"]


@pytest.mark.parametrize("case", cases("optimizer_specs_*"))
def test_optimizer_spec(case):
    cls = getattr(snx, case["cls"])
    positional = [p for p in inspect.signature(cls).parameters.values() if p.kind != p.KEYWORD_ONLY]
    assert [[p.name, p.default] for p in positional] == case["signature"]
    spec = cls(**case["arguments"])
    assert (spec.short_name(), spec.slot_variables_count()) == (
        case["short_name"],
        case["slot_variables_count"],
    )
    slots = spec.slot_variables_initializers()
    assert list(slots._fields) == [name for name, _ in case["slots"]]
    for initializer, (_, value) in zip(slots, case["slots"], strict=True):
        assert_close(initializer(jax.random.key(0), (2, 3)), np.full((2, 3), value))
    for expected in case["get_hyperparameters"]:
        assert_close(spec.get_hyperparameters(expected["step"]), tuple(expected["values"]))
    for expected in case.get("get_decay_rate", []):
        assert_close(spec.get_decay_rate(expected["step"]), expected["value"])
