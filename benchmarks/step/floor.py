"""The floor: the memory traffic that no step can avoid, with nothing else to do.

It reads each id and each gradient once, writes the output, and touches the distinct rows and their
slots in random order. It gets huge pages, prefetching and every core, and no sort or dispatch.
"""

import ctypes
import pathlib
import subprocess
import tempfile

import numpy as np


def _aligned(size):
    """NumPy asks for huge pages by itself, but not for rows that start a cache line."""
    memory = np.ones(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :]


class Floor:
    def __init__(self, workload, optimizer, platform):
        if platform != "cpu":
            raise NotImplementedError("the floor is measured on CPUs only")
        if workload.dtype == "int8":
            raise NotImplementedError("integer tables take no step")
        if workload.form == "sequence":
            raise NotImplementedError("the floor moves outputs in float32")
        source = pathlib.Path(__file__).with_suffix(".c")
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "cc",
                "-O3",
                "-march=native",
                "-fopenmp",
                "-shared",
                "-fPIC",
                source,
                "-o",
                f"{folder}/floor.so",
            ]
            try:
                subprocess.run(command, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise NotImplementedError("the floor needs a C compiler with OpenMP") from error
            self._library = ctypes.CDLL(f"{folder}/floor.so")
        width = workload.width
        slots = {"sgd": [], "adagrad": [width], "rowwise": [1], "adam": [width, width]}[optimizer]
        self._widths = np.array([width // (1 + (workload.dtype == "bfloat16")), *slots], np.int64)
        self._arrays = [_aligned(sum(workload.rows) * n) for n in self._widths]
        self._pointers = np.array([x.ctypes.data for x in self._arrays], np.uintp)
        self._offsets = np.cumsum([0, *workload.rows[:-1]])
        self._output = _aligned(len(workload.rows) * workload.outputs * width)

    def prepare(self, lookups, grads):
        rows = [np.unique(x.ids) + start for x, start in zip(lookups, self._offsets, strict=True)]
        rows = np.random.default_rng(0).permutation(np.concatenate(rows)).astype(np.int64)
        ids = [
            y.ravel().view(np.int32) for x in lookups for y in (x.ids, x.weights) if y is not None
        ]
        return (rows, np.concatenate(ids)), np.concatenate(grads)

    def step(self, both, grads):
        def with_size(x):
            return x.ctypes, ctypes.c_int64(x.size)

        self._library.step(
            self._pointers.ctypes,
            *with_size(self._widths),
            *with_size(both[0]),
            *with_size(both[1]),
            *with_size(grads),
            self._output.ctypes,
        )

    def lookup(self, rows):
        return None

    def rows(self, output):
        return None
