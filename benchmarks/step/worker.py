"""One contestant in a process of its own, which answers JSON requests on standard input.

A contestant has `step(ids, grads)` and `lookup(ids)`, which start work, `prepare(ids, grads)`,
which converts a batch beforehand, and `rows(output)`, which converts back. One whose work goes on
after a call has `wait(result)`, and one that can use a GPU has `card_milliseconds(call, count)`.
"""

import collections
import gc
import importlib
import itertools
import json
import os
import pathlib
import resource
import subprocess
import sys
import time

import numpy as np

from benchmarks.common.workloads import Workload

CALLS_IN_A_ROW = 50
CONTESTANTS = {
    "ours": ("jax_peers", "Ours"),
    "xla": ("jax_peers", "OursOnXla"),
    "release": ("jax_peers", "OursReleased"),
    "copy": ("jax_peers", "Copy"),
    "custom": ("jax_peers", "OursWithOwnRule"),
    "nnx": ("jax_peers", "OursInNnx"),
    "optax": ("jax_peers", "DenseOptax"),
    "fbgemm": ("torch_peers", "fbgemm"),
    "torch": ("torch_peers", "EmbeddingBag"),
    "find": ("jax_peers", "Find"),
    "zch": ("torch_peers", "ZeroCollisionHash"),
    "floor": ("floor", "Floor"),
}


class Server:
    def set_up(self, name, workload, optimizer, platform):
        """Builds the contestant and trains one batch twice. Returns a sample of its rows then."""
        self.tear_down()
        module, class_name = CONTESTANTS[name]
        workload = Workload(**workload)
        try:
            cls = getattr(importlib.import_module(f"benchmarks.step.{module}"), class_name)
            self.contestant = cls(workload, optimizer, platform)
        except (ImportError, NotImplementedError) as reason:
            return {"absent": str(reason)}
        batches = workload.batches()
        self.batches = itertools.cycle([self.contestant.prepare(*batch) for batch in batches])
        ids, grads = self.contestant.prepare(*batches[0])
        if workload.dtype != "int8":
            self.contestant.step(ids, grads)
            self.contestant.step(ids, self.contestant.prepare(*batches[1])[1])
        rows = self.contestant.rows(self.contestant.lookup(ids))
        facts = getattr(self.contestant, "facts", {})
        return facts | {"sample": None if rows is None else rows[:: len(rows) // 16].tolist()}

    def _wait(self, result):
        getattr(self.contestant, "wait", lambda _: None)(result)

    def time(self, what, seconds, clock="each"):
        """Milliseconds for calls in about `seconds`, after one to warm up.

        Args:
          clock: "each" waits after every call. "host" waits after 50, as a training loop would.
            "card" adds up the kernels of those 50, from a profile.
        """

        def call():
            return getattr(self.contestant, what)(*next(self.batches)[: 2 if what == "step" else 1])

        if clock == "card":
            return [self.contestant.card_milliseconds(call, CALLS_IN_A_ROW)]
        count = 1 if clock == "each" else CALLS_IN_A_ROW
        times, end = [], time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            for _ in range(count - 1):
                call()
            self._wait(call())
            times.append(1e3 * (time.perf_counter() - start) / count)
        return times[1:]

    def excess(self, first, second, seconds):
        """The median milliseconds by which a call of `second` exceeds the `first` beside it."""
        differences, end = [], time.perf_counter() + seconds
        while len(differences) < 100 or time.perf_counter() < end:
            times = []
            for what in (first, second):
                batch, start = next(self.batches), time.perf_counter()
                self._wait(getattr(self.contestant, what)(*batch))
                times.append(time.perf_counter() - start)
            differences.append(1e3 * (times[1] - times[0]))
        return float(np.median(differences))

    def set_variable(self, name, value):
        """Sets an environment variable, and forgets the programs that were compiled without it."""
        import jax

        os.environ[name] = value
        jax.clear_caches()

    def peak_bytes(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )

    def describe(self):
        import jax

        return {
            "platform": jax.default_backend(),
            "device": jax.devices()[0].device_kind,
            "jax": jax.__version__,
        }

    def tear_down(self):
        vars(self).clear()
        gc.collect()


class Worker:
    """The other end: `worker.time(...)` calls `Server.time` in a new process.

    With `beside`, it shares that worker's process instead, since only one can hold a TPU.
    With `checkout`, it imports the package from there.
    """

    def __init__(self, python=sys.executable, beside=None, checkout="", environment=()):
        self._owns_process = beside is None
        self._process = (
            beside._process
            if beside is not None
            else subprocess.Popen(
                [python, "-m", "benchmarks.step.worker", checkout],
                cwd=pathlib.Path(__file__).resolve().parents[2],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def __getattr__(self, method):
        def call(*args):
            print(json.dumps([id(self), method, args]), file=self._process.stdin, flush=True)
            if not (answer := self._process.stdout.readline()):
                raise RuntimeError(f"A benchmark process died in {method}{args}.")
            return json.loads(answer)

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._owns_process:
            self._process.stdin.close()
            self._process.wait()


def rival(worker, platform):
    """A worker for a second JAX contestant."""
    return Worker(beside=worker if platform == "tpu" else None)


def alternate(workers, what, rounds, seconds, clock="each"):
    """Each worker's median milliseconds, from taking turns."""
    times = [[] for _ in workers]
    for _, (worker, own) in itertools.product(
        range(rounds), list(zip(workers, times, strict=True))
    ):
        own += worker.time(what, seconds, clock)
        time.sleep(0.05)  # Lets OpenMP's threads stop spinning.
    return [float(np.median(own)) for own in times]


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    answers, servers = os.fdopen(os.dup(1), "w"), collections.defaultdict(Server)
    os.dup2(2, 1)  # Libraries may print.
    for request in sys.stdin:
        caller, method, args = json.loads(request)
        print(json.dumps(getattr(servers[caller], method)(*args)), file=answers, flush=True)
