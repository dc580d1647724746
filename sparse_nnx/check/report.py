"""Checks and times one backend on the attached device, and says how it went."""

import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np

import sparse_nnx as snx
from sparse_nnx._types import BackendName, PyTree
from sparse_nnx.check import cases, models, timing
from sparse_nnx.kernels import cuda
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.registry import check_backend, get_backend, is_float32_only, platform_of

_case = functools.partial
CASES: dict[str, Callable[[Backend], None]] = {
    "gather, width 128": _case(cases.check_gather, width=128, bags=600, weighted=False),
    "gather, width 3, quantized": _case(cases.check_gather, width=3, bags=600, quantized=True),
    "gather, mostly padding": _case(cases.check_sparse_bags, width=32, real=0.1),
    "scatter-add, width 200": _case(cases.check_scatter_add, width=200, bags=100),
    "a NaN stays in its row": cases.check_nan_stays_in_its_row,
    "combiners, offsets and invalid ids": _case(cases.check_features, width=20, bags=300),
    "a sort of 100,000 keys": _case(cases.check_sort_pairs, bits=20, count=100_000),
    "a vocabulary's buckets": cases.check_probe,
    "long sums": _case(cases.check_long_sums, ragged=True),
    **{
        f"{rule}, width {width}": _case(
            cases.check_update, width=width, optimizer=rule, bags=600, tolerance=1e-4
        )
        for rule, width in [("adagrad", 128), ("rowwise", 48), ("dormancy", 16), ("ftrl", 32)]
    },
}
CARD_CASES: dict[str, Callable[[Backend], None]] = {
    "the known-answer test": lambda _: cuda.self_test.require_passed(),
    "long bags beside short ones": _case(cases.check_bags_of_any_length, width=8),
    "laprop, width 1,100": _case(
        cases.check_update, width=1100, optimizer="laprop", tolerance=1e-4
    ),
    "500 features": _case(cases.check_features, width=4, features=500, bags=5),
}
NARROW_CASES: dict[str, Callable[[Backend], None]] = {
    "int8 gather": _case(cases.check_narrow_gather, width=64, kind="int8", tight=False),
    "bfloat16 gather": _case(cases.check_narrow_gather, width=32, kind="bfloat16", tight=False),
    "bfloat16 update": _case(cases.check_bfloat16_update, width=128, tight=False),
}
STEP = "Adagrad on 10^6 x 64, with {bags:,} x 20 uniform ids"


def _stepper(backend: BackendName, bags: int) -> Callable[[], PyTree]:
    """A function that starts one more training step."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables: snx.EmbeddingTables, state: snx.OptimizerState, ids: PyTree) -> PyTree:
        out, pullback = tables.vjp(ids)
        return state.update(tables, pullback(out))

    table = snx.TableSpec(
        name="t", vocabulary_size=10**6, embedding_dim=64, optimizer=snx.AdagradOptimizerSpec()
    )
    features = [snx.FeatureSpec(name="f", table_spec=table)]
    tables = snx.EmbeddingTables.init(jax.random.key(0), features, backend=backend)
    model = [tables, snx.OptimizerState.init(tables)]
    ids = np.random.default_rng(0).integers(0, 10**6, (4, bags, 20), np.int32)
    batches = itertools.cycle([{"f": jax.device_put(x)} for x in ids])

    def once() -> PyTree:
        model[:] = step(*model, next(batches))
        return model

    return once


def _compared_with_xla(backend: BackendName, bags: int) -> str:
    """The median time of a step on both backends, from taking turns."""
    steppers, found = [_stepper(name, bags) for name in (backend, "xla")], []
    clocks: dict[str, Callable[..., PyTree]] = {"host": timing.host_milliseconds}
    if jax.default_backend() == "gpu":
        clocks["card"] = timing.card_milliseconds
    for name, clock in clocks.items():
        turns = [[clock(step, 8) for step in steppers] for _ in range(3)]
        if not all(map(all, turns)):
            found.append(f"the {name}'s clock could not be read")
            continue
        own, plain = np.median(turns, axis=0)
        found.append(f"{own:.3g} ms by the {name}'s clock, and xla {plain / own:.2f} times that")
    return ": " + "; ".join(found)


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

    print(f"backend={name!r}", flush=True)
    chosen = CASES if is_float32_only(name) else CASES | NARROW_CASES
    chosen = chosen | CARD_CASES if name == "cuda" else chosen
    results = [_passes(what, functools.partial(run, case)) for what, case in chosen.items()]
    if name in ("cpu", "cuda"):
        results.append(_passes("attend, row writes and top_k", _case(models.check_training, name)))
        results.append(_passes("four donated steps", _case(models.check_steps, name)))
        results.append(_passes("bfloat16 outputs", _case(models.check_bfloat16_outputs, name)))
    if name == "cuda":
        results.append(
            _passes("a table in host memory", _case(models.check_training, name, memory="host"))
        )
    if timed and all(results) and name not in ("xla", "interpret"):
        for bags in (4096, 65536)[: 1 if jax.default_backend() == "cpu" else 2]:
            compare = functools.partial(_compared_with_xla, name, bags)
            results.append(_passes(STEP.format(bags=bags), compare))
    return all(results)
