"""Checks and times one backend on the attached device, and says how it went."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import sparse_nnx as snx
from sparse_nnx._types import BackendName, PyTree
from sparse_nnx.check import cases
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.registry import check_backend, get_backend, is_float32_only, platform_of

_case = functools.partial
CASES: dict[str, Callable[[Backend], None]] = {
    "gather, width 128": _case(cases.check_gather, width=128, bags=600, weighted=False),
    "gather, width 3, quantized": _case(cases.check_gather, width=3, bags=600, quantized=True),
    "gather, mostly padding": _case(cases.check_sparse_bags, width=32, real=0.1),
    "scatter-add, width 200": _case(cases.check_scatter_add, width=200, bags=100),
    "a NaN stays in its row": cases.check_nan_stays_in_its_row,
    "long sums": _case(cases.check_long_sums, ragged=True),
    **{
        f"{rule}, width {width}": _case(
            cases.check_update, width=width, optimizer=rule, bags=600, tolerance=1e-4
        )
        for rule, width in [("adagrad", 128), ("rowwise", 48), ("dormancy", 16), ("ftrl", 32)]
    },
}
NARROW_CASES: dict[str, Callable[[Backend], None]] = {
    "int8 gather": _case(cases.check_narrow_gather, width=64, kind="int8", tight=False),
    "bfloat16 gather": _case(cases.check_narrow_gather, width=32, kind="bfloat16", tight=False),
    "bfloat16 update": _case(cases.check_bfloat16_update, width=128, tight=False),
}
STEP = "Adagrad on 10^6 x 64, with 4096 x 20 uniform ids"


def _milliseconds_a_step(backends: list[BackendName]) -> list[float]:
    """The median time of each backend, from taking turns."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables: snx.EmbeddingTables, state: snx.OptimizerState, ids: PyTree) -> PyTree:
        out, pullback = tables.vjp(ids)
        return state.update(tables, pullback(out))

    table = snx.TableSpec(
        name="t",
        vocabulary_size=10**6,
        embedding_dim=64,
        optimizer=snx.AdagradOptimizerSpec(),
        initializer=snx.RowIdInitializer(),
    )
    features, key = [snx.FeatureSpec(name="f", table_spec=table)], jax.random.key(0)
    tables = [snx.EmbeddingTables.init(key, features, backend=name) for name in backends]
    models = [(x, snx.OptimizerState.init(x)) for x in tables]
    times: list[list[float]] = [[] for _ in backends]
    for seed in range(20):
        ids = jax.device_put({"f": np.random.default_rng(seed).integers(0, 10**6, (4096, 20))})
        for i, model in enumerate(models):
            start = time.perf_counter()
            models[i] = jax.block_until_ready(step(*model, ids))
            times[i].append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def _passes(what: str, run: Callable[[], str | None]) -> bool:
    try:
        print(f"  ok      {what}{run() or ''}", flush=True)
    except Exception as error:  # Compilers raise many kinds, and each belongs in the report.
        lines = [line for line in str(error).splitlines() if line.strip()][:12]
        print(f"  FAILED  {what}: {type(error).__name__}", *lines, sep="\n          ", flush=True)
        return False
    return True


def check(name: BackendName, timed: bool) -> bool:
    """Prints a line for each case, and returns whether all passed."""

    def run(case: Callable[[Backend], None]) -> None:
        check_backend(name)
        with jax.default_matmul_precision("highest"):
            case(get_backend(name, platform_of(jax.devices()[0])))

    def timing() -> str:
        own, plain = _milliseconds_a_step([name, "xla"])
        return f": {own:.3g} ms, and xla {plain:.3g} ms ({plain / own:.2f} times as long)"

    print(f"backend={name!r}", flush=True)
    chosen = CASES if is_float32_only(name) else CASES | NARROW_CASES
    results = [_passes(what, functools.partial(run, case)) for what, case in chosen.items()]
    if timed and all(results) and name not in ("xla", "interpret"):
        results.append(_passes(STEP, timing))
    return all(results)
