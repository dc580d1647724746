"""Finds the compiled kernels and registers them with XLA."""

import ctypes
import functools
import os
import pathlib
import sys

import jax

_FILE = "kernels.ffi.so"
_INTERFACE = 2  # Equals kInterface in src/handlers.cc.


def _find() -> pathlib.Path | None:
    if override := os.environ.get("SPARSE_NNX_CPU_LIBRARY"):
        return pathlib.Path(override)
    # Run from the root of a clone, Python imports the sources there, not the installed package.
    installed = (pathlib.Path(entry, "sparse_nnx", "kernels", "cpu") for entry in sys.path)
    folders = (pathlib.Path(__file__).parent, *installed)
    return next((folder / _FILE for folder in folders if (folder / _FILE).is_file()), None)


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    fix = "Install a C++17 compiler and reinstall sparse-nnx with pip's --no-cache-dir."
    if (path := _find()) is None:
        return f"sparse_nnx was installed without its C++ kernels. {fix}"
    try:
        library = ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        return f"sparse_nnx can't load its C++ kernels: {error}. {fix}"
    if library.SparseNnxInterface() != _INTERFACE:
        return f"{path} was built for another version of sparse_nnx. {fix}"
    for name in ("Gather", "Update", "Merge"):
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
