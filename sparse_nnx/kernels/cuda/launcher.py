"""Registers src/launcher.cc with XLA, and calls it."""

import functools
import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from sparse_nnx.kernels import native

_INTERFACE = 1  # Equals kInterface in src/launcher.cc.
_TARGET = "sparse_nnx_cuda_launch"


@functools.cache
def problem() -> str | None:
    """Why kernels can't be launched, or `None` once they can."""
    if isinstance(library := native.load("cuda", _INTERFACE), str):
        return library
    stages = {"initialize": library.SparseNnxLoad, "execute": library.SparseNnxLaunch}
    handlers = {stage: jax.ffi.pycapsule(function) for stage, function in stages.items()}
    jax.ffi.register_ffi_target(_TARGET, handlers, platform="CUDA")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.SparseNnxLaunchOnHost), "cpu")
    return None


def launch(
    name: str,
    image: bytes,
    teams: int,
    lanes: int,
    operands: Sequence[Array],
    result: jax.ShapeDtypeStruct | None,
    updated: Sequence[Array],
) -> Sequence[Array]:
    """Runs a compiled kernel on `teams` teams of lanes. It gives `result`, or writes `updated`."""
    call = jax.ffi.ffi_call(
        _TARGET,
        [result] if result else [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in updated],
        input_output_aliases={len(operands) + i: i for i in range(len(updated))},
    )
    return call(
        *operands,
        *updated,
        key=hashlib.sha256(image).hexdigest(),
        image=image,
        name=name,
        teams=np.int64(teams),
        lanes=np.int64(lanes),
    )
