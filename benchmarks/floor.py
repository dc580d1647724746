"""The floor: touching the distinct rows and their slots in random order, with nothing else to do.

It gets huge pages, prefetching and every core, and no lookup, gradient, sort or dispatch.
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
            self._touch = ctypes.CDLL(f"{folder}/floor.so").touch
        width = workload.width
        slots = {"sgd": [], "adagrad": [width], "rowwise": [1], "adam": [width, width]}[optimizer]
        self._widths = np.array([width, *slots], np.int64)
        self._arrays = [_aligned(sum(workload.rows) * n) for n in self._widths]
        self._pointers = np.array([x.ctypes.data for x in self._arrays], np.uintp)
        self._offsets = np.cumsum([0, *workload.rows[:-1]])

    def prepare(self, ids, grads):
        rows = [np.unique(x) + offset for x, offset in zip(ids, self._offsets, strict=True)]
        return np.random.default_rng(0).permutation(np.concatenate(rows)).astype(np.int64), None

    def step(self, rows, _):
        self._touch(
            self._pointers.ctypes,
            self._widths.ctypes,
            len(self._widths),
            rows.ctypes,
            ctypes.c_int64(len(rows)),
        )

    def lookup(self, rows):
        return None

    def rows(self, output):
        return None
