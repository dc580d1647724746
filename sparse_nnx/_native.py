"""Finds and loads a library that `pip install` built."""

import ctypes
import functools
import os
import pathlib
import re
import sys

import jax

_FIX = "Install a C++17 compiler and reinstall sparse-nnx with pip's --no-cache-dir."


def _find(folder: str) -> pathlib.Path | None:
    if override := os.environ.get(f"SPARSE_NNX_{folder.split('/')[-1].upper()}_LIBRARY"):
        return pathlib.Path(override)
    # Run from the root of a clone, Python imports the sources there, not the installed package.
    installed = (pathlib.Path(entry, "sparse_nnx") for entry in sys.path)
    files = (x / folder / "kernels.ffi.so" for x in (pathlib.Path(__file__).parent, *installed))
    return next((file for file in files if file.is_file()), None)


def _ffi_version() -> int:
    """That of the running jaxlib, as `SparseNnxFfiVersion` counts. XLA aborts on a newer one."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return 1000 * int(major) + int(minor)


@functools.cache
def load(folder: str, interface: int) -> ctypes.CDLL | str:
    """The library in a folder of the package, or why there is none with that interface number."""
    if (path := _find(folder)) is None:
        return f"sparse_nnx was installed without its C++ kernels. {_FIX}"
    try:
        library = ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        return f"sparse_nnx can't load its C++ kernels: {error}. {_FIX}"
    if library.SparseNnxInterface() != interface:
        return f"{path} was built for another version of sparse_nnx. {_FIX}"
    if library.SparseNnxFfiVersion() > _ffi_version():
        return (
            f"{path} was built under a newer jaxlib than this one. Upgrade JAX, or reinstall "
            "sparse-nnx with pip's --no-cache-dir, and without --no-build-isolation."
        )
    return library
