"""Finds the compiled kernels and registers them with XLA."""

import ctypes
import functools

import jax

from sparse_nnx import _native

_INTERFACE = 11  # Equals kInterface in src/handlers.cc.


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    if isinstance(library := _native.load("kernels/cpu", _INTERFACE), str):
        return library
    for name in (
        "Gather",
        "Count",
        "Sort",
        "Update",
        "Merge",
        "SumByRow",
        "Norms",
        "Copy",
        "Probe",
        "Place",
        "Hash",
        "Dots",
        "TopK",
        "SortKeys",
        "Positions",
        "RunningSums",
        "CountUpTo",
        "Reserve",
    ):
        handler = jax.ffi.pycapsule(getattr(library, f"SparseNnx{name}"))
        jax.ffi.register_ffi_target(f"sparse_nnx_{name.lower()}", handler, platform="cpu")
    library.SparseNnxOpcodes.restype = ctypes.c_char_p
    return library


def problem() -> str | None:
    """Why the kernels can't be used, or `None` if they can."""
    library = _load()
    return library if isinstance(library, str) else None


@functools.cache
def opcodes() -> dict[str, int]:
    """The operations that the library's rule interpreter knows."""
    library = _load()
    if isinstance(library, str):
        raise RuntimeError(library)
    return {name: i for i, name in enumerate(library.SparseNnxOpcodes().decode().split())}
