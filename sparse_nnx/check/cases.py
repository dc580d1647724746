"""The checks that every backend's kernels pass, against NumPy."""

import functools
import types
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np

import sparse_nnx as snx
from sparse_nnx._types import PyTree, Stored
from sparse_nnx.check import reference
from sparse_nnx.check.reference import Array, RowRule
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels import buckets
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.update import Update
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.row_optimizer import slot_specs
from sparse_nnx.storage.stack import Table

ROWS = 256
Padded: TypeAlias = tuple[Array, Array | None]
"""Bags as ids and weights."""

_ADAM: dict[str, Any] = {"learning_rate": 0.1, "beta_2": 0.99, "epsilon": 1e-2}
# Each spec, with the function in `reference` that has the same hyperparameters written in.
OPTIMIZERS: dict[str, tuple[snx.OptimizerSpec, RowRule]] = {
    "sgd": (snx.SGDOptimizerSpec(0.1), reference.sgd),
    "nesterov": (
        snx.SGDOptimizerSpec(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        reference.nesterov,
    ),
    "adagrad": (snx.AdagradOptimizerSpec(0.1), reference.adagrad),
    "rowwise": (snx.RowwiseAdagradOptimizerSpec(0.1, epsilon=1e-3), reference.rowwise),
    "adagrad_momentum": (
        snx.AdagradMomentumOptimizerSpec(0.1, beta2=0.9, exponent=3.0),
        reference.adagrad_momentum,
    ),
    "adam": (snx.AdamOptimizerSpec(**_ADAM), reference.adam),
    "dormancy": (
        snx.AdamOptimizerSpec(**_ADAM, mode=snx.LazyAdamMode.DORMANCY_DECAY),
        reference.adam,
    ),
    "ftrl": (snx.FTRLOptimizerSpec(0.1, -0.5, 0.1, 0.2), reference.ftrl),
    "laprop": (snx.LaPropOptimizerSpec(0.1, eps=1e-3, rms_clip_threshold=0.7), reference.laprop),
    "f2a": (snx.F2AOptimizerSpec(0.1, l1_regularization_strength=0.01), reference.f2a),
}


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_ids(rows: int, *shape: int, seed: int = 0) -> Array:
    """Ids with repeats and about a fifth padding."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.2, -1, rng.integers(0, rows, shape)).astype(np.int32)


def assert_close(actual: PyTree, expected: PyTree, tolerance: float = 1e-5) -> None:
    def as_arrays(tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: np.asarray(x, np.float64), tree, is_leaf=lambda x: isinstance(x, list)
        )

    actual, expected = as_arrays(actual), as_arrays(expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def stored(values: Array) -> Stored:
    """Rows as the kernels keep them, with 7s in the padding columns."""
    if values.ndim == 1:
        return jnp.asarray(values)
    storage = Storage.of_width(values.shape[1])
    padded = np.pad(values, ((0, 0), (0, storage.stride - storage.width)), constant_values=7)
    return jnp.asarray(padded.reshape(storage.shape(len(values))), jnp.float32)


def batch_of(
    ids: PyTree, width: int, weights: PyTree = None, offsets: PyTree = None, rows: int = ROWS
) -> Batch:
    """Flat bags of the rows of one array."""
    return Batch(ids, weights, offsets, Table.of_array(rows, width))


def problem(
    bags: int, width: int, weighted: bool = True, rows: int = ROWS, seed: int = 0
) -> tuple[list[Batch], list[Padded]]:
    """Three batches, also as padded `(ids, weights)`: padded, one id a bag, and ragged.

    The first has two rows of one line, the table's last row, and a run of one row.
    """
    ids: PyTree = [random_ids(rows, bags, length, seed=seed + length) for length in (3, 1, 4)]
    ids[0][0], ids[0][1:, 0], ids[2][1] = (2, 3, rows - 1), 5, -1
    weights: PyTree = [
        normal(*x.shape, seed=seed) if weighted and i != 1 else None for i, x in enumerate(ids)
    ]
    batches = [batch_of(x, width, w, rows=rows) for x, w in zip(ids[:2], weights, strict=False)]
    kept = ids[2] >= 0
    offsets = np.cumsum([0, *kept.sum(axis=1)], dtype=np.int32)
    ragged = batch_of(ids[2][kept], width, weights[2][kept] if weighted else None, offsets, rows)
    return [*batches, ragged], list(zip(ids, weights, strict=True))


def scatter_add(
    backend: Backend, table: Stored, storage: Storage, batches: list[Batch], values: PyTree
) -> Stored:
    return backend.scatter_add(table, storage, backend.gradient(batches, values, storage.width))


def update(
    backend: Backend,
    arrays: Sequence[Stored],
    storage: Storage,
    batches: list[Batch],
    values: PyTree,
    spec: snx.OptimizerSpec,
    step: int = 0,
    seed: int = 0,
) -> Sequence[Stored]:
    """Sorts the batches, and takes one step of a rule."""
    gradient, rule = backend.gradient(batches, values, storage.width), Rule(spec, storage.width)
    scalars = spec.get_hyperparameters(step)
    return backend.update(arrays, Update(storage, gradient, rule, scalars, seed=seed))


def busy(xp: types.ModuleType, g: Any, w: Any, a: Any) -> tuple[Any, Any]:
    """Uses most of what a program can hold."""
    peak, low = xp.max(xp.abs(g), axis=-1, keepdims=True), xp.min(w, axis=-1, keepdims=True)
    x = xp.tanh(g) + xp.exp(-a) * xp.log(a) + xp.log1p(a) - g**2 + a**-2 + a**1.5
    x = x + xp.floor(a) - xp.ceil(w) + xp.clip(g, -0.5, 0.5) + xp.sign(w) * (g > 0) + low
    keep = ((g <= w) | (a >= 2)) & ~(w < -1) & xp.isfinite(g) & (g != 0)
    return xp.where(keep, x, w) / (1 + peak), xp.minimum(a, peak)


def summed(shape: tuple[int, ...], padded: Sequence[Padded], values: Sequence[Array]) -> PyTree:
    terms = [
        reference.gradient(shape, ids, d, w) for (ids, w), d in zip(padded, values, strict=True)
    ]
    return sum(dense for dense, _ in terms), np.any([touched for _, touched in terms], axis=0)


def check_gather(
    backend: Backend, width: int, bags: int = 9, weighted: bool = True, quantized: bool = False
) -> None:
    table, (groups, padded) = normal(ROWS, width), problem(bags, width, weighted)
    config = (
        snx.QuantizationConfig(min_value=-1, max_value=1.5, num_buckets=7) if quantized else None
    )
    found = jax.jit(lambda t, g: backend.gather(t, Storage.of_width(width), g, config))(
        stored(table), groups
    )
    table = reference.quantize(table, -1, 1.5, 7) if quantized else table
    assert_close(tuple(found), tuple(reference.lookup(table, *each) for each in padded))


def check_scatter_add(backend: Backend, width: int, bags: int = 9) -> None:
    table, (groups, padded) = normal(ROWS, width), problem(bags, width)
    values = [normal(bags, width, seed=i) for i in range(3)]
    add = jax.jit(lambda t, g, v: scatter_add(backend, t, Storage.of_width(width), g, v))
    expected = table + summed(table.shape, padded, values)[0]
    assert_close(add(stored(table), groups, values), stored(expected))


def check_update(
    backend: Backend,
    width: int,
    optimizer: str | tuple[snx.OptimizerSpec, RowRule],
    bags: int = 9,
    weighted: bool = True,
    tolerance: float = 1e-5,
) -> None:
    """`optimizer` is a name in `OPTIMIZERS`, or such a pair."""
    spec, expected_rule = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
    table, (groups, padded) = normal(ROWS, width), problem(bags, width, weighted)
    values = [normal(bags, width, seed=i) for i in range(3)]
    slots = {
        name: (0.5 + np.abs(normal(*(ROWS, width)[: 2 - form.per_row], seed=9))).astype(form.dtype)
        for name, form in slot_specs(spec).items()
    }

    def step(arrays: PyTree, groups: PyTree, values: PyTree) -> PyTree:
        return update(backend, arrays, Storage.of_width(width), groups, values, spec, 6)

    before = [stored(x) for x in (table, *slots.values())]
    after = jax.jit(step)(before, groups, values)
    dense, touched = summed(table.shape, padded, values)
    table, slots = reference.step(expected_rule, table, slots, dense, touched, 7)
    assert_close(tuple(after), tuple(stored(x) for x in (table, *slots.values())), tolerance)
    for old, new in zip(before, after, strict=True):
        old_rows, new_rows = (np.reshape(x, (ROWS, -1))[~touched] for x in (old, new))
        np.testing.assert_array_equal(new_rows, old_rows)


def check_nan_stays_in_its_row(backend: Backend) -> None:
    table, values = normal(256, 8), cast(PyTree, normal(3, 8))
    table[[0, 5]], values[[0, 2]] = np.nan, np.inf
    groups = [batch_of(jnp.array([[-1], [4], [6]], np.int32), 8)]
    (found,) = jax.jit(lambda t: backend.gather(t, Storage.of_width(8), groups))(stored(table))
    assert_close(found, np.stack([0 * table[4], table[4], table[6]]))
    added = jax.jit(lambda t: scatter_add(backend, t, Storage.of_width(8), groups, [values]))(
        stored(table)
    )
    table[[4, 6]] += values[1:]
    np.testing.assert_allclose(added, stored(table), rtol=1e-6)


def check_long_sums(backend: Backend, ragged: bool) -> None:
    """Adding 0.1 in float32, 6,000 times in a row, is 6e-5 off."""
    count, storage = 6000, Storage.of_width(2)
    lengths = np.array([3, 700, count, 1500, 0, 1]) if ragged else np.array([count])
    bags = jnp.asarray(np.repeat(np.arange(len(lengths)), lengths), jnp.int32)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    group = batch_of(bags, 2, offsets=offsets) if ragged else batch_of(bags[None], 2)
    tenths: PyTree = np.full((256, 2), 0.1, np.float32)

    @jax.jit
    def both(group: Batch) -> PyTree:
        added = scatter_add(backend, jnp.zeros((4, 128)), storage, [group], [tenths[: group.count]])
        return backend.gather(stored(tenths), storage, [group])[0], storage.decode(added)

    for sums in both(group):
        np.testing.assert_allclose(sums[: len(lengths), 0], 0.1 * lengths, rtol=1.5e-5)


def check_bags_of_any_length(backend: Backend, width: int) -> None:
    """Short bags beside long ones, padded and ragged, and with an invalid id in a long one."""
    table, lengths = normal(ROWS, width), np.array([0, 1, 2100, 3, 40, *[2] * 300, 1100])
    ids: PyTree = np.where(np.arange(2100)[None] < lengths[:, None], random_ids(ROWS, 1, 2100), -1)
    is_in_bag, weights = np.arange(2100)[None] < lengths[:, None], 1 + normal(*ids.shape) ** 2
    offsets, own = np.cumsum([0, *lengths], dtype=np.int32), Table.of_array(ROWS, width, "nan")
    full: PyTree = np.abs(ids[2:3, :900].reshape(9, 100))
    ids[-1, 700] = ROWS
    batches = [
        Batch(ids[is_in_bag], None, cast(PyTree, offsets), own),
        Batch(ids[[2, 4, -1]], cast(PyTree, weights[[2, 4, -1]]), None, own, "mean"),
        Batch(full, None, None, own, "sqrtn"),
    ]
    found = jax.jit(lambda t, x: backend.gather(t, Storage.of_width(width), x))(
        stored(table), batches
    )
    expected = (
        reference.lookup(table, ids[:-1]),
        reference.lookup(table, ids[[2, 4]], weights[[2, 4]], "mean"),
        reference.lookup(table, full, None, "sqrtn"),
    )
    assert_close((found[0][:-1], found[1][:-1], found[2]), expected, 1e-4)
    assert np.isnan(found[0][-1]).all() and np.isnan(found[1][-1]).all()


def check_sparse_bags(backend: Backend, width: int, real: float) -> None:
    """Bags of which only a share is not padding. The pads' weights, and row 0, are NaN."""
    rng, table = np.random.default_rng(0), normal(ROWS, width)
    ids = np.where(rng.random((200, 7)) < real, rng.integers(1, ROWS, (200, 7)), -1)
    weights = np.where(ids < 0, np.nan, normal(200, 7))
    expected, table[0] = reference.lookup(table, ids, weights), np.nan
    groups = [batch_of(jnp.asarray(ids, jnp.int32), width, jnp.asarray(weights, jnp.float32))]
    gather = jax.jit(lambda t, g: backend.gather(t, Storage.of_width(width), g)[0])
    assert_close(gather(stored(table), groups), expected)


def check_narrow_gather(backend: Backend, width: int, kind: str, tight: bool) -> None:
    """A gather from bfloat16, int8 or int4 rows, which NumPy lays out here."""
    storage, rng = Storage.of_width(width, getattr(jnp, kind), tight), np.random.default_rng(0)
    if not storage.bits:
        packed = normal(ROWS, storage.stride).astype(storage.dtype)
        table = packed[:, :width].astype(np.float64)
    else:
        packed = rng.integers(0, 2**32, (ROWS, storage.stride), np.uint32)
        words = storage.code_words
        scale, offset = normal(2, ROWS, 1) * np.array([[[2.0**-storage.bits]], [[1]]], np.float32)
        packed[:, words : words + 2] = np.hstack([scale, offset]).view(np.uint32)
        codes = packed.view(np.uint8)
        if storage.bits == 4:
            codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(ROWS, -1)
        table = codes[:, :width] * scale + offset
    groups, padded = problem(40, width)
    found = jax.jit(lambda t, g: backend.gather(t, storage, g))(
        packed.reshape(storage.shape(ROWS)), groups
    )
    assert_close(tuple(found), tuple(reference.lookup(table, *each) for each in padded))


def check_bfloat16_update(backend: Backend, width: int, tight: bool, fused: bool = True) -> None:
    """Rounding has NumPy's bits, the slot stays float32, and untouched rows keep their bits."""
    storage, seed = Storage.of_width(width, jnp.bfloat16, tight), 12345
    spec = snx.CustomOptimizerSpec(
        0.0, lambda g, w, a, _: (w + (g if fused else g[:, ::-1]), a + g), None, (snx.SlotSpec(),)
    )
    rng, (groups, padded) = np.random.default_rng(0), problem(40, width, weighted=False)
    # Sums of these are exact in float32, in any order.
    table = (rng.integers(-255, 256, (ROWS, storage.stride)) / 64).astype(storage.dtype)
    values = [(rng.integers(-999, 999, (40, width)) / 2**14).astype(np.float32) for _ in range(3)]
    dense, touched = summed((ROWS, width), padded, values)
    table[5, 0], table[2, 0], table[3, 0] = np.nan, np.inf, -np.inf
    table.view(np.uint16)[np.argmin(touched), 0] = 0x7FC1

    def step(*arrays: Stored) -> PyTree:
        return update(backend, arrays, storage, groups, values, spec, seed=seed)

    shape = storage.shape(ROWS)
    new, slot = jax.device_get(jax.jit(step)(table.reshape(shape), np.zeros(shape, np.float32)))
    old = table[touched, :width]
    exact = old.astype(np.float32) + (dense if fused else dense[:, ::-1])[touched]
    table[touched, :width] = reference.round_stochastically(exact, old, seed)
    new = np.reshape(new, table.shape)
    # Where a NaN was computed, any will do: a card's has other bits than a CPU's.
    is_nan = (
        np.isnan(new.astype(np.float32)) & np.isnan(table.astype(np.float32)) & touched[:, None]
    )
    np.testing.assert_array_equal(new.view(np.uint16)[~is_nan], table.view(np.uint16)[~is_nan])
    assert_close(np.reshape(slot, (ROWS, -1))[:, :width], dense)


def check_features(backend: Backend, width: int, features: int = 6, bags: int = 11) -> None:
    """Features as users give them, each of a table of its own in one array.

    They vary in combiner, weights, raggedness and width. Some have invalid ids, which read as NaN
    or as padding, and one has offsets that decrease.
    """
    rng, table, storage = np.random.default_rng(0), normal(ROWS, width), Storage.of_width(width)
    batches, values, outputs, total, counts = [], [], [], np.zeros(table.shape), np.zeros(2)
    for i in range(features):
        combiner, policy = ("sum", "mean", "sqrtn")[i % 3], "nan" if i % 5 < 3 else "pad"
        own = Table("t", 40, max(1, width - i % 3), 37 * (i % 6), 40, 0, None, cast(PyTree, policy))
        ids = rng.integers(-1, 40, (bags, 1 + (i + 2) % 5), np.int32)
        ids[1, 0], ids[2], ids[4, -1] = 40, -1, -7
        weights = rng.uniform(0.5, 2, ids.shape).astype(np.float32) if i % 4 < 2 else None
        batch = Batch(cast(PyTree, ids), cast(PyTree, weights), None, own, cast(PyTree, combiner))
        if i % 2:  # Ragged, with two ids before the first bag and two after the last.
            kept = ids != -1
            batch = jax.tree.map(lambda x: np.pad(x[kept], 2, constant_values=99), batch)  # noqa: B023
            offsets = np.cumsum([2, *kept.sum(axis=1)], dtype=np.int32)
            batch = batch.replace(offsets=cast(PyTree, offsets[::-1] if i == 5 else offsets))
        ids = np.full_like(ids, -2) if i == 5 else ids
        is_invalid, rows = (ids < -1) | (ids >= 40), slice(own.offset, own.offset + 40)
        pooled = reference.lookup(table[rows, : own.width], ids, weights, combiner)
        pooled[is_invalid.any(axis=1) & (policy == "nan")] = np.nan
        d_out = normal(bags, own.width, seed=i)
        dense, _ = reference.gradient((40, own.width), ids, d_out, weights, combiner)
        total[rows, : own.width] += dense
        counts[0] += ((ids >= 0) & ~is_invalid).sum()
        counts[1] += batch.ids.size if i == 5 else is_invalid.sum()
        batches.append(batch)
        values.append(d_out)
        outputs.append(pooled)

    @jax.jit
    def run(array: Stored, batches: list[Batch], values: PyTree) -> PyTree:
        gradient = backend.gradient(batches, values, width)
        added = backend.scatter_add(array, storage, gradient)
        norms = backend.norms(gradient, [0, 100])
        return backend.gather(array, storage, batches), added, backend.count(batches), norms

    found, added, counted, (squares, rows) = run(stored(table), batches, values)
    for actual, expected in zip(found, outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    assert_close((added, counted), (stored(table + total), counts), 1e-4)
    halves = np.split(total, [100])
    np.testing.assert_allclose(squares, [np.square(x).sum() for x in halves], rtol=1e-4)
    np.testing.assert_array_equal(rows, [x.any(axis=1).sum() for x in halves])


def check_sort_pairs(backend: Backend, bits: int, count: int) -> None:
    keys: PyTree = np.random.default_rng(0).integers(0, 2**bits, count, np.uint32)
    (found,), order, _ = jax.jit(lambda x: backend.sort_pairs([x], [bits], ()))(keys)
    np.testing.assert_array_equal(np.sort(order), np.arange(count))
    np.testing.assert_array_equal([found, keys[order]], [np.sort(keys)] * 2)


def check_probe(backend: Backend) -> None:
    """Keys in their first bucket, in their second, and in neither. Low halves repeat."""
    rng = np.random.default_rng(0)
    content = np.zeros((8, 4, buckets.CELLS), np.int32)  # Low, high, state and time.
    content[:, 0] = rng.integers(0, 3, content[:, 0].shape)
    content[:, 1] = rng.permutation(content[:, 1].size).reshape(8, -1)
    content[:, 2] = rng.integers(-2, 9, content[:, 2].shape)
    bucket, slot = rng.integers(0, 8, 90), rng.integers(0, buckets.CELLS, 90)
    other = (bucket + 1) % 8
    rows = np.choose(np.arange(90) % 3, [[bucket, other], [other, bucket], [other, other * 0 - 1]])
    low, high, states, _ = content[bucket, :, slot].T
    states = np.where(np.arange(90) % 3 < 2, states, 0)
    cells = np.where(states != 0, slot + buckets.CELLS * (np.arange(90) % 3), -1)
    probe = jax.jit(functools.partial(backend.probe, now=jnp.full(90, 7, jnp.int32)))
    stamped, found = probe(content.reshape(2, -1).copy(), rows.T.astype(np.int32), Keys(low, high))
    content[bucket[states != 0], 3, slot[states != 0]] = 7
    assert_close((*found, stamped), (states, cells, content.reshape(2, -1)), 0)
