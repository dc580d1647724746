"""Checks that go through the public interface, for what takes more than one kernel."""

import jax
import jax.numpy as jnp
import numpy as np

import sparse_nnx as snx
from sparse_nnx._types import BackendName, PyTree
from sparse_nnx.check import reference
from sparse_nnx.check.cases import OPTIMIZERS, ROWS, assert_close, normal, random_ids

_WIDTH = 48


def check_training(backend: BackendName, **options: PyTree) -> None:
    """A pooled lookup and `attend` take a step of SGD, and rows are written and searched."""
    table, query, ids = normal(ROWS, _WIDTH), normal(40, _WIDTH, seed=1), random_ids(ROWS, 40, 5)
    embed = snx.Embed.from_weights(
        table, optimizer=snx.SGDOptimizerSpec(0.5), backend=backend, **options
    )

    @jax.jit(donate_argnums=(0, 1))
    def step(embed: snx.Embed, state: snx.OptimizerState) -> PyTree:
        def loss(embed: snx.Embed) -> PyTree:
            found = embed(ids, combiner="sum"), embed.attend(query, ids)
            return found[0].sum() + found[1].sum(), found

        grads, found = snx.grad(loss, has_aux=True)(embed)
        tables, state = state.update(embed.tables, grads["embedding"].get_value())
        return tables.set_rows("embedding", [7], query[:1]), state, found

    tables, _, found = step(embed, snx.OptimizerState.init(embed.tables))
    scores = (reference.lookup(table, ids[..., None]) * query[:, None]).sum(axis=-1)
    assert_close(found, (reference.lookup(table, ids), np.where(ids < 0, -1e9, scores)), 1e-4)
    table = table - 0.5 * reference.gradient(table.shape, ids, 1 + query)[0]
    table[7] = query[0]
    assert_close(tables.get_rows("embedding", np.arange(ROWS)), table, 1e-4)
    assert_close(tables.top_k("embedding", query, 3)[0], -np.sort(-query @ table.T)[:, :3], 1e-4)
    kinds = {x.sharding.memory_kind for x in jax.tree.leaves(tables)}
    assert ("pinned_host" in kinds) == (options.get("memory") == "host"), f"Its memory is {kinds}."


def check_steps(backend: BackendName) -> None:
    """Only after a program's first runs does XLA put it into a CUDA graph, and move its buffers."""
    (spec, rule), table = OPTIMIZERS["adagrad"], normal(ROWS, _WIDTH)
    tables = snx.Embed.from_weights(table, optimizer=spec, combiner="mean", backend=backend).tables
    state, slots = snx.OptimizerState.init(tables), {"accumulator": np.full(table.shape, 0.1)}

    @jax.jit(donate_argnums=(0, 1))
    def step(tables: snx.EmbeddingTables, state: snx.OptimizerState, ids: PyTree) -> PyTree:
        out, pullback = tables.vjp({"embedding": ids})
        return state.update(tables, pullback(out))

    batches = [random_ids(ROWS, 40, 5, seed=seed) for seed in range(4)]
    for ids, on_device in zip(batches, jax.device_put(batches), strict=True):
        tables, state = step(tables, state, on_device)
        out = reference.lookup(table, ids, None, "mean")
        grads = reference.gradient(table.shape, ids, out, None, "mean")
        table, slots = reference.step(rule, table, slots, *grads, 1)
    assert_close(tables.get_table("embedding"), table, 1e-4)


def check_bfloat16_outputs(backend: BackendName) -> None:
    """Rows are rounded to the nearest on the way out, and a 16-bit gradient is read exactly."""
    table, ids = normal(ROWS, _WIDTH), random_ids(ROWS, 90)
    d_out = normal(90, _WIDTH, seed=1).astype(jnp.bfloat16)
    embed = snx.Embed.from_weights(
        table, optimizer=snx.SGDOptimizerSpec(), backend=backend, dtype=jnp.bfloat16
    )
    assert_close(
        embed(ids), reference.lookup(table, ids[:, None]).astype(np.float32).astype(jnp.bfloat16), 0
    )
    gradient = embed.tables.grad({"embedding": ids}, {"embedding": d_out}).to_dense("embedding")
    assert_close(
        gradient, reference.gradient(table.shape, ids[:, None], d_out.astype(np.float32))[0]
    )
