"""LAMB and LARS against optax, row-wise Adam and `row_steps` against NumPy, and 16-bit slots."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_nnx as snx
from sparse_nnx.kernels.program import compile_rule
from sparse_nnx.kernels.rule import Rule
from tests.helpers import (
    assert_close,
    contents,
    every_backend,
    holding,
    init,
    mesh_of,
    normal,
    train,
)

TABLE = normal(6, 20) * (np.arange(6) != 1)[:, None]  # Row 1 is zero.
GRADS = [normal(6, 20, seed=i + 1) * (np.arange(6) != 2)[:, None] for i in range(4)]
TOUCHED = [[0, 1, 2, 3], [0, 2], [0, 4], [0, 1, 4]]


def trained(spec, touched, **options):
    both = init(holding(TABLE, spec), **options)
    for rows, grads in zip(touched, GRADS, strict=True):
        ids = np.where(np.isin(np.arange(6), rows), np.arange(6), -1)
        both = train(*both, {"t": ids}, {"t": np.float32(grads)})[:2]
    return both


@every_backend
@pytest.mark.parametrize(
    "spec, tx, touched",
    [
        (
            snx.LambOptimizerSpec(0.1, weight_decay=0.3),
            optax.lamb(0.1, weight_decay=0.3),
            [range(6)] * 4,
        ),
        (snx.LambOptimizerSpec(0.1, row_steps=True), optax.lamb(0.1), TOUCHED),
        (
            snx.LarsOptimizerSpec(0.5, 0.8, 0.1, 0.2),
            optax.lars(0.5, 0.1, trust_coefficient=0.2, momentum=0.8),
            TOUCHED,
        ),
        (snx.AdamWOptimizerSpec(0.1, row_steps=True), optax.adamw(0.1), TOUCHED),
    ],
)
def test_each_row_is_a_leaf_of_its_own_in_optax(backend, spec, tx, touched):
    expected = []
    for row, w in enumerate(np.float32(TABLE)):
        state = tx.init(w)
        for grads in (x for x, rows in zip(GRADS, touched, strict=True) if row in rows):
            updates, state = tx.update(np.float32(grads[row]), state, w)
            w = w + updates
        expected.append(w)
    assert_close(
        trained(spec, touched, backend=backend)[0].get_table("t"), np.array(expected), 2e-5
    )
    assert compile_rule(Rule(spec, 20), spec.get_hyperparameters(0)) is not None  # It is fused.


@every_backend
@pytest.mark.parametrize("row_steps, is_lamb", [(False, False), (True, False), (False, True)])
def test_rowwise_adam(backend, row_steps, is_lamb):
    w, m, v, counts = np.float64(TABLE), np.zeros((6, 20)), np.zeros(6), np.zeros(6)
    for step, (rows, grads) in enumerate(zip(TOUCHED, GRADS, strict=True), 1):
        for i in rows:
            counts[i] += 1
            m[i], v[i] = 0.9 * m[i] + 0.1 * grads[i], 0.999 * v[i] + 0.001 * np.mean(grads[i] ** 2)
            t = counts[i] if row_steps else step
            r = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-3) + 0.2 * w[i]
            norms = np.linalg.norm([w[i], r], axis=1)
            w[i] -= 0.1 * r * (norms[0] / norms[1] if is_lamb and norms.all() else 1)
    options = {"epsilon": 1e-3, "weight_decay": 0.2, "row_steps": row_steps}
    spec = (
        snx.LambOptimizerSpec(0.1, rowwise=True, **options)
        if is_lamb
        else snx.RowwiseAdamOptimizerSpec(0.1, **options)
    )
    slots = {"momentum": m, "velocity": v} | ({"row_steps": counts} if row_steps else {})
    assert_close(contents(*trained(spec, TOUCHED, backend=backend))[0]["t"], (w, slots), 5e-5)


@pytest.mark.parametrize(
    "make", [snx.AdamOptimizerSpec, snx.LaPropOptimizerSpec, snx.SparseAdamConfig]
)
def test_with_row_steps_a_late_row_starts_as_an_early_one(make):
    tables, state = trained(make(0.1, row_steps=True), [[0]] * 3 + [[5]])
    early = train(
        *init(holding(TABLE, make(0.1))), {"t": np.arange(6)}, {"t": np.float32(GRADS[3])}
    )[0]
    assert_close(tables.get_table("t")[5], early.get_table("t")[5])
    state = state.reset_rows(tables, "t", [5], jax.random.key(0))[1]
    assert state.get_slots("t")["row_steps"].tolist() == [3, 0, 0, 0, 0, 0]


def shrinking(g, w, first, second, rate):
    return 0.999 * w, 0.999 * first, 0.999 * second


def shrunk(steps, *others, **options):
    rule = snx.CustomOptimizerSpec(0.1, shrinking, None, (snx.SlotSpec(1.0),) * 2)
    types = {"dtype": jnp.bfloat16, "slot_dtype": jnp.bfloat16}
    both = init(*(holding(np.ones((3, 128)), rule, x, **types) for x in (*others, "t")), **options)
    batch = {"t": np.arange(3)}, {"t": np.zeros((3, 128), np.float32)}
    both = jax.lax.fori_loop(0, steps, lambda _, x: train(*x, *batch)[:2], both)
    return np.float32(jax.tree.leaves(contents(*both)[0]["t"]))


@every_backend
def test_a_16_bit_slot_decays_with_noise_of_its_own(backend):
    steps = 1000
    found = shrunk(steps, backend=backend)
    assert found.mean(axis=(1, 2)) == pytest.approx([0.999**steps] * 3, rel=0.02)
    assert abs(np.corrcoef(found[:, 0]) - np.eye(3)).max() < 0.3
    assert_close(
        found, shrunk(steps, "other", mesh=None if steps > 30 else mesh_of(2), backend="xla"), 0
    )


def test_warm_starts_convert_slots_and_turn_row_steps_on(tmp_path):
    snx.save(tmp_path, old := trained(snx.AdamOptimizerSpec(0.1), TOUCHED))
    like = init(holding(TABLE, snx.AdamOptimizerSpec(0.1, row_steps=True), slot_dtype=jnp.bfloat16))
    with pytest.raises(ValueError, match="row_steps=False.*strict=False"):
        snx.restore(tmp_path, like)
    new = snx.restore(tmp_path, like, strict=False)
    slots = new[1].get_slots("t")
    assert slots.pop("row_steps").tolist() == [4, 4, 0, 4, 4, 0]
    assert_close(slots, jax.tree.map(lambda x: x.astype(jnp.bfloat16), old[1].get_slots("t")), 0)
    snx.save(tmp_path, new)
    batch = {"t": np.arange(6)}, {"t": np.float32(GRADS[0])}
    resumed = train(*snx.restore(tmp_path, like), *batch)[:2]
    assert_close(contents(*resumed), contents(*train(*new, *batch)[:2]), 0)


def test_pinned_kernels_refuse_16_bit_slots():
    with pytest.raises(ValueError, match="only float32 tables and slots"):
        init(holding(TABLE, snx.AdamOptimizerSpec(), slot_dtype=jnp.bfloat16), backend="tpu")
