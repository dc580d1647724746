"""The specification again, in float64 NumPy, with nothing taken from the library."""

import numpy as np


def gains(ids, weights, combiner, rows):
    valid = (ids >= 0) & (ids < rows)
    x = np.where(valid, 1.0 if weights is None else np.asarray(weights, np.float64), 0.0)
    divisor = {
        "sum": np.ones(1),
        "mean": x.sum(-1, keepdims=True),
        "sqrtn": np.sqrt((x * x).sum(-1, keepdims=True)),
    }[combiner]
    return np.where(divisor == 0, 0.0, x / np.where(divisor == 0, 1.0, divisor)), valid


def lookup(table, ids, weights=None, combiner="sum"):
    gain, valid = gains(ids, weights, combiner, len(table))
    return (np.asarray(table, np.float64)[np.where(valid, ids, 0)] * gain[..., None]).sum(-2)


def gradient(shape, ids, d_out, weights=None, combiner="sum"):
    """The dense gradient, and which rows are touched."""
    gain, valid = gains(ids, weights, combiner, shape[0])
    dense = np.zeros(shape)
    np.add.at(dense, ids[valid], (gain[..., None] * np.asarray(d_out)[..., None, :])[valid])
    return dense, np.isin(np.arange(shape[0]), ids[valid])


def quantize(x, low, high, buckets):
    step = (high - low) / (buckets - 1)
    return low + step * np.floor((np.clip(x, low, high) - low) / step + 0.5)


def process(x, low=None, high=None, l2=None, l1=None, center=False, threshold=None):
    x = np.clip(x, -np.inf if low is None else low, np.inf if high is None else high)
    if l2 is not None and np.sqrt((x * x).sum()) > l2:
        x = x * l2 / np.sqrt((x * x).sum())
    if l1 is not None and np.abs(x).sum() > l1:
        x = x * l1 / np.abs(x).sum()
    x = x - x.mean() if center and x.size else x
    return x if threshold is None else np.where(np.abs(x) < threshold, 0, x)


def sgd(g, w, slots, t):
    return w - 0.1 * g, {}


def nesterov(g, w, slots, t):
    d = g + 0.01 * w
    m = 0.9 * slots["momentum"] + d
    return w - 0.1 * (d + 0.9 * m), {"momentum": m}


def adagrad(g, w, slots, t):
    a = slots["accumulator"] + g * g
    return w - 0.1 * g / np.sqrt(a), {"accumulator": a}


def rowwise(g, w, slots, t):
    a = slots["accumulator"] + (g * g).mean(1)
    return w - 0.1 * g / (np.sqrt(a)[:, None] + 1e-3), {"accumulator": a}


def adagrad_momentum(g, w, slots, t):
    a = 0.9 * slots["accumulator"] + 0.1 * g * g
    m = 0.9 * slots["momentum"] + g * (a + 1e-10) ** (-1 / 3)
    return w - 0.1 * m, {"accumulator": a, "momentum": m}


def adam(g, w, slots, t):
    k = (t - slots["last_step"])[:, None] if "last_step" in slots else 1
    m = 0.9**k * slots["momentum"] + 0.1 * g
    v = 0.99**k * slots["velocity"] + 0.01 * g * g
    new = {"momentum": m, "velocity": v, "last_step": np.full(len(w), t)}
    return w - 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.99**t)) + 1e-2), new


def ftrl(g, w, slots, t):
    a = slots["accumulator"] + g * g
    z = slots["linear"] + g - (np.sqrt(a) - np.sqrt(slots["accumulator"])) * w / 0.1
    return (np.clip(z, -0.1, 0.1) - z) / (np.sqrt(a) / 0.1 + 0.4), {"accumulator": a, "linear": z}


def laprop(g, w, slots, t):
    decay = 0.95 * (1 - 0.95 ** (t - 1)) / (1 - 0.95**t)
    nu = decay * slots["nu"] + (1 - decay) * (g * g + 1e-3)
    u = g / np.sqrt(nu)
    u = u / np.maximum(1, np.sqrt((u * u).mean(1, keepdims=True)) / 0.7)
    mu = 0.9 * slots["mu"] + np.sqrt(1 - 0.81) * u
    return w - 0.1 * mu, {"mu": mu, "nu": nu}


def f2a(g, w, slots, t):
    n, a = slots["local_step"] + 1, slots["accumulator"] + g * g
    step = np.sqrt(max(t - 1, 1) / n) * g / np.sqrt(a) + 0.01 * np.sign(w)
    return w - 0.1 * step, {"accumulator": a, "local_step": n}


def step(rule, table, slots, dense, touched, t):
    """The table and slots after step `t`, counted from 1."""
    table, slots = (
        np.array(table, np.float64),
        {k: np.array(v, np.float64) for k, v in slots.items()},
    )
    table[touched], new = rule(
        dense[touched], table[touched], {k: v[touched] for k, v in slots.items()}, t
    )
    for name, slot in slots.items():
        slot[touched] = new[name]
    return table, slots
