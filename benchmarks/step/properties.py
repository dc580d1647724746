"""How our step scales and what its conveniences cost. Each figure is an Adagrad step's."""

import dataclasses

from benchmarks.common.workloads import WORKLOADS, Workload
from benchmarks.step.worker import Worker, alternate, rival

BASE = Workload(64, 4096, (20,))


def measure(platform, rounds, seconds):
    """Yields `(what, figure)`."""

    def compare(first, second):
        """The times of two `(contestant, workload)`, and what they said when set up."""
        facts = [
            worker.set_up(name, dataclasses.asdict(workload), "adagrad", platform)
            for worker, (name, workload) in zip(pair, (first, second), strict=True)
        ]
        return *alternate(pair, "step", 3 * rounds, seconds), facts

    def changed(**fields):
        return "ours", dataclasses.replace(BASE, **fields)

    with Worker() as one, rival(one, platform) as other:
        pair = one, other
        small, large, _ = compare(changed(), changed(rows=(10**7,)))
        yield "time at 10^7 rows / at 10^6", large / small
        if platform == "cpu":
            yield (
                "peak memory of the process / table and slots, 10^7 x 64",
                other.peak_bytes() / (2 * 4 * 64e7),
            )
        few, many, facts = compare(changed(), changed(batch=10 * BASE.batch))
        yield "time for 10 times the ids / for 81,920", many / few
        yield (
            "XLA's temporary bytes, likewise",
            facts[1]["temporary_bytes"] / facts[0]["temporary_bytes"],
        )
        uniform, equal, _ = compare(changed(), changed(distribution="equal"))
        yield "time for all-equal ids / uniform ones", equal / uniform
        built_in, own, _ = compare(changed(), ("custom", BASE))
        yield "time for a user's Adagrad / the built-in one", own / built_in
        for name in ("64x4096x1-uniform", "64x4096x20-zipf", "dlrm-26-tables"):
            one.set_up("nnx", dataclasses.asdict(WORKLOADS[name]), "adagrad", platform)
            for jit, method in {"nnx.jit": "step", "jax.jit": "step_under_jax_jit"}.items():
                added = one.excess("step_pure", method, 10 * rounds * seconds)
                yield f"ms that NNX adds under {jit}, {name}", added
        facts = one.set_up("ours", dataclasses.asdict(WORKLOADS[name]), "adagrad", platform)
        yield "seconds to trace and compile the 26-table step", facts["compile_seconds"]
