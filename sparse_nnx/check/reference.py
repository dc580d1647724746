"""The specification again, in float64 NumPy, with nothing taken from the library."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
Slots: TypeAlias = dict[str, Array]
RowRule: TypeAlias = Callable[[Array, Array, Slots, int], tuple[Array, Slots]]
"""Maps the touched rows' gradients, weights and slots, and the step from 1, to new ones."""


def factors(ids: Array, weights: Array | None, combiner: str, rows: int) -> tuple[Array, Array]:
    """What each id's row is multiplied by, and whether the id is valid."""
    valid = (ids >= 0) & (ids < rows)
    x = np.where(valid, 1.0 if weights is None else np.asarray(weights, np.float64), 0.0)
    divisor = {
        "sum": np.ones(1),
        "mean": x.sum(-1, keepdims=True),
        "sqrtn": np.sqrt((x * x).sum(-1, keepdims=True)),
    }[combiner]
    return np.where(divisor == 0, 0.0, x / np.where(divisor == 0, 1.0, divisor)), valid


def lookup(table: Array, ids: Array, weights: Array | None = None, combiner: str = "sum") -> Array:
    factor, valid = factors(ids, weights, combiner, len(table))
    return (np.asarray(table, np.float64)[np.where(valid, ids, 0)] * factor[..., None]).sum(-2)


def gradient(
    shape: tuple[int, ...],
    ids: Array,
    d_out: Array,
    weights: Array | None = None,
    combiner: str = "sum",
) -> tuple[Array, Array]:
    """The dense gradient, and which rows are touched."""
    factor, valid = factors(ids, weights, combiner, shape[0])
    dense = np.zeros(shape)
    np.add.at(dense, ids[valid], (factor[..., None] * np.asarray(d_out)[..., None, :])[valid])
    return dense, np.isin(np.arange(shape[0]), ids[valid])


def quantize(x: Array, low: float, high: float, buckets: int) -> Array:
    step = (high - low) / (buckets - 1)
    return low + step * np.floor((np.clip(x, low, high) - low) / step + 0.5)


def sgd(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    return w - 0.1 * g, {}


def nesterov(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    d = g + 0.01 * w
    m = 0.9 * slots["momentum"] + d
    return w - 0.1 * (d + 0.9 * m), {"momentum": m}


def adagrad(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    a = slots["accumulator"] + g * g
    return w - 0.1 * g / np.sqrt(a), {"accumulator": a}


def rowwise(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    a = slots["accumulator"] + (g * g).mean(1)
    return w - 0.1 * g / (np.sqrt(a)[:, None] + 1e-3), {"accumulator": a}


def adagrad_momentum(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    a = 0.9 * slots["accumulator"] + 0.1 * g * g
    m = 0.9 * slots["momentum"] + g * (a + 1e-10) ** (-1 / 3)
    return w - 0.1 * m, {"accumulator": a, "momentum": m}


def adam(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    k = (t - slots["last_step"])[:, None] if "last_step" in slots else 1
    m = 0.9**k * slots["momentum"] + 0.1 * g
    v = 0.99**k * slots["velocity"] + 0.01 * g * g
    new = {"momentum": m, "velocity": v, "last_step": np.full(len(w), np.ravel(t))}
    return w - 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.99**t)) + 1e-2), new


def ftrl(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    a = slots["accumulator"] + g * g
    z = slots["linear"] + g - (np.sqrt(a) - np.sqrt(slots["accumulator"])) * w / 0.1
    return (np.clip(z, -0.1, 0.1) - z) / (np.sqrt(a) / 0.1 + 0.4), {"accumulator": a, "linear": z}


def laprop(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    decay = 0.95 * (1 - 0.95 ** (t - 1)) / (1 - 0.95**t)
    nu = decay * slots["nu"] + (1 - decay) * (g * g + 1e-3)
    u = g / np.sqrt(nu)
    u = u / np.maximum(1, np.sqrt((u * u).mean(1, keepdims=True)) / 0.7)
    mu = 0.9 * slots["mu"] + np.sqrt(1 - 0.81) * u
    return w - 0.1 * mu, {"mu": mu, "nu": nu}


def f2a(g: Array, w: Array, slots: Slots, t: int) -> tuple[Array, Slots]:
    n, a = slots["local_step"] + 1, slots["accumulator"] + g * g
    step = np.sqrt(max(t - 1, 1) / n) * g / np.sqrt(a) + 0.01 * np.sign(w)
    return w - 0.1 * step, {"accumulator": a, "local_step": n}


def step(
    rule: RowRule, table: Array, slots: Slots, dense: Array, touched: Array, t: int
) -> tuple[Array, Slots]:
    """The table and slots after step `t`, counted from 1."""
    table = np.array(table, np.float64)
    slots = {k: np.array(v, np.float64) for k, v in slots.items()}
    table[touched], new = rule(
        dense[touched], table[touched], {k: v[touched] for k, v in slots.items()}, t
    )
    for name, slot in slots.items():
        slot[touched] = new[name]
    return table, slots


def round_stochastically(new: Array, old: Array, seed: int) -> Array:
    """`new` in the type of `old`, which is bfloat16."""
    noise = old.view(np.uint16).astype(np.uint64) * 2**16 ^ np.arange(old.shape[1], dtype=np.uint64)
    noise = (noise ^ seed) * 0x85EBCA6B % 2**32
    noise = (noise ^ noise // 2**16) * 0xC2B2AE35 % 2**32 // 2**16
    bits = (new.astype(np.float32).view(np.uint32) + noise) // 2**16
    return np.where(np.isnan(new), 0x7FC0, bits).astype(np.uint16).view(old.dtype)
