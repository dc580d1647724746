"""`from_fbgemm`, against FBGEMM's own results or, where only its GPU build runs, its equations."""

import numpy as np
import pytest

import sparse_nnx as snx
from tests.helpers import assert_close, cases, holding, init, normal, train


def trained(rule, weights, ids, d_out):
    both = init(holding(weights, rule))
    for own_ids, own_d_out in zip(ids, d_out, strict=True):
        *both, _ = train(*both, {"t": np.int32(own_ids)}, {"t": np.float32(own_d_out)})
    return both[0].get_table("t")


@pytest.mark.parametrize("case", cases("fbgemm"))
def test_what_its_cpu_build_runs(case):
    rule = snx.from_fbgemm(case["optimizer"], **case["settings"])
    assert_close(trained(rule, case["before"], case["ids"], case["d_out"]), np.array(case["after"]))


def norm(x):
    return np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "name", ["adam", "partial_row_wise_adam", "LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"]
)
def test_the_others(name):
    start, gradients = normal(3, 4) * [[1], [1], [0]], normal(4, 3, 4, seed=1)
    w, m, v = np.float64(start), 0, 0
    for step, g in enumerate(gradients, 1):
        if name == "LARS_SGD":
            m = 0.9 * m + 0.01 * 0.5 * norm(w) / (norm(g) + 0.1 * norm(w)) * (g + 0.1 * w)
            w = w - m
            continue
        squares = np.mean(g**2, axis=1, keepdims=True) if "ROW" in name.upper() else g**2
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * squares
        r = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8) + 0.1 * w
        w = w - 0.01 * r * (norm(w) / norm(r) if "LAMB" in name else 1)
    rule = snx.from_fbgemm(name, weight_decay=0.1, eta=0.5)
    assert_close(trained(rule, start, [np.arange(3)] * 4, gradients), w)


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("SHAMPOO", {}, "no rule for 'SHAMPOO'"),
        ("ADAM", {"lr": 0.1}, "no setting 'lr'.*learning_rate"),
        ("ADAM", {"gradient_clipping": True}, "can't match gradient_clipping"),
        ("EXACT_ROWWISE_ADAGRAD", {"max_norm": 1.0}, "can't match max_norm"),
        ("EXACT_ROWWISE_ADAGRAD", {"weight_decay_mode": "COWCLIP"}, "Use NONE, L2"),
    ],
)
def test_what_no_rule_matches_raises(name, settings, message):
    with pytest.raises(ValueError, match=message):
        snx.from_fbgemm(name, **settings)
