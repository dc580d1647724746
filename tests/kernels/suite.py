"""The checks that every backend's kernels pass, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import sparse_nnx as snx
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import Storage
from tests import reference
from tests.helpers import OPTIMIZERS, assert_close, normal, random_ids

ROWS = 256


def stored(values):
    """Rows as the kernels keep them, with 7s in the padding columns."""
    if values.ndim == 1:
        return jnp.asarray(values)
    storage = Storage.of_width(values.shape[1])
    padded = np.pad(values, ((0, 0), (0, storage.stride - storage.width)), constant_values=7)
    return jnp.asarray(padded.reshape(storage.shape(len(values))), jnp.float32)


def problem(bags, weighted=True, rows=ROWS, seed=0):
    """Three groups, as entries and as padded `(ids, weights)`: padded, one id a bag, and ragged.

    The first has two rows of one line, the table's last row, and a run of one row.
    """
    ids = [random_ids(rows, bags, length, seed=seed + length) for length in (3, 1, 4)]
    ids[0][0], ids[0][1:, 0], ids[2][1] = (2, 3, rows - 1), 5, -1
    weights = [
        normal(*x.shape, seed=seed) if weighted and i != 1 else None for i, x in enumerate(ids)
    ]
    groups = [Entries(x, w, None, bags) for x, w in zip(ids[:2], weights, strict=False)]
    kept = ids[2] >= 0
    ragged = Entries(
        ids[2][kept],
        weights[2][kept] if weighted else None,
        np.nonzero(kept)[0].astype(np.int32),
        bags,
    )
    return [*groups, ragged], list(zip(ids, weights, strict=True))


def busy(xp, g, w, a):
    """Uses most of what a program can hold."""
    peak, low = xp.max(xp.abs(g), axis=-1, keepdims=True), xp.min(w, axis=-1, keepdims=True)
    x = xp.tanh(g) + xp.exp(-a) * xp.log(a) + xp.log1p(a) - g**2 + a**-2 + a**1.5
    x = x + xp.floor(a) - xp.ceil(w) + xp.clip(g, -0.5, 0.5) + xp.sign(w) * (g > 0) + low
    keep = ((g <= w) | (a >= 2)) & ~(w < -1) & xp.isfinite(g) & (g != 0)
    return xp.where(keep, x, w) / (1 + peak), xp.minimum(a, peak)


def summed(shape, padded, values):
    terms = [
        reference.gradient(shape, ids, d, w) for (ids, w), d in zip(padded, values, strict=True)
    ]
    return sum(dense for dense, _ in terms), np.any([touched for _, touched in terms], axis=0)


def check_gather(backend, width, bags=9, weighted=True, quantized=False):
    table, (groups, padded) = normal(ROWS, width), problem(bags, weighted)
    config = (
        snx.QuantizationConfig(min_value=-1, max_value=1.5, num_buckets=7) if quantized else None
    )
    found = jax.jit(lambda t, g: backend.gather(t, Storage.of_width(width), g, config))(
        stored(table), groups
    )
    table = reference.quantize(table, -1, 1.5, 7) if quantized else table
    assert_close(tuple(found), tuple(reference.lookup(table, *each) for each in padded))


def check_scatter_add(backend, width, bags=9):
    table, (groups, padded) = normal(ROWS, width), problem(bags)
    values = [normal(bags, width, seed=i) for i in range(3)]
    add = jax.jit(lambda t, g, v: backend.scatter_add(t, Storage.of_width(width), g, v))
    expected = table + summed(table.shape, padded, values)[0]
    assert_close(add(stored(table), groups, values), stored(expected))


def check_update(backend, width, optimizer, bags=9, weighted=True, tolerance=1e-5):
    """`optimizer` is a name in `OPTIMIZERS`, or such a pair."""
    spec, expected_rule = OPTIMIZERS.get(optimizer, optimizer)
    rule, table, (groups, padded) = Rule(spec, width), normal(ROWS, width), problem(bags, weighted)
    values = [normal(bags, width, seed=i) for i in range(3)]
    initial = spec.slot_variables_initializers()
    slots = {
        name: (0.5 + np.abs(normal(*(ROWS, width)[: 2 - form.per_row], seed=9))).astype(form.dtype)
        for name, form in zip(initial._fields, initial, strict=True)
    }

    def update(arrays, groups, values):
        return backend.update(
            arrays, Storage.of_width(width), groups, values, rule, spec.get_hyperparameters(6)
        )

    before = [stored(x) for x in (table, *slots.values())]
    after = jax.jit(update)(before, groups, values)
    dense, touched = summed(table.shape, padded, values)
    table, slots = reference.step(expected_rule, table, slots, dense, touched, 7)
    assert_close(tuple(after), tuple(stored(x) for x in (table, *slots.values())), tolerance)
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(*(np.reshape(x, (ROWS, -1))[~touched] for x in (old, new)))
