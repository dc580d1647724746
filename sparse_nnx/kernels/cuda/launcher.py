"""Registers src/launcher.cc with XLA, and calls it."""

import dataclasses
import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from sparse_nnx import _native

_INTERFACE = 2  # Equals kInterface in src/launcher.cc.
_TARGET = "sparse_nnx_cuda_launch"


@functools.cache
def problem() -> str | None:
    """Why kernels can't be launched, or `None` once they can."""
    if isinstance(library := _native.load("kernels/cuda", _INTERFACE), str):
        return library
    stages = {"initialize": library.SparseNnxLoad, "execute": library.SparseNnxLaunch}
    handlers = {stage: jax.ffi.pycapsule(function) for stage, function in stages.items()}
    jax.ffi.register_ffi_target(_TARGET, handlers, platform="CUDA")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.SparseNnxLaunchOnHost), "cpu")
    return None


@dataclasses.dataclass(frozen=True)
class InPlace:
    """An array that a kernel overwrites."""

    array: Array


Field: TypeAlias = int | Array | np.ndarray | InPlace | jax.ShapeDtypeStruct | None
"""A field of a kernel's struct: an `int`, or else a pointer. That is to an array that the kernel
reads or overwrites, to a new one of some shape that it writes, or null."""


def launch(
    name: str,
    images: Sequence[bytes],
    blocks: int,
    threads: int,
    fields: Sequence[Field],
    after: Sequence[Array] = (),
) -> list[Array]:
    """Runs a compiled kernel, and returns the arrays that it writes, in the order of `fields`.

    Args:
      name: the kernel's, without `sparse_nnx_`.
      images: the compiled code, for each kind of card that may run it.
      fields: those of the kernel's one parameter. They are laid out as C++ does.
      after: arrays that the launch must wait for, though the kernel does not get them.
    """
    parameter, aliases = bytearray(), {}
    operands: list[tuple[Array | np.ndarray, int]] = [(x, -1) for x in after]
    results: list[tuple[jax.ShapeDtypeStruct, int]] = []
    for field in fields:
        if isinstance(field, int):
            parameter += struct.pack("<i", field)
            continue
        parameter += bytes(len(parameter) % 8 + 8)
        word = len(parameter) // 8 - 1
        if isinstance(field, InPlace):
            aliases[len(operands)] = len(results)
            operands.append((field.array, -1))
            results.append((jax.ShapeDtypeStruct(field.array.shape, field.array.dtype), word))
        elif isinstance(field, jax.ShapeDtypeStruct):
            results.append((field, word))
        elif field is not None:
            operands.append((field, word))
    call = jax.ffi.ffi_call(_TARGET, [x for x, _ in results], input_output_aliases=aliases)
    written = call(
        *(x for x, _ in operands),
        key=hashlib.sha256(b"".join([name.encode(), *images])).hexdigest(),
        name=f"sparse_nnx_{name}",
        images=b"".join(images),
        sizes=np.array([*map(len, images)], np.int64),
        words=np.frombuffer(parameter + bytes(len(parameter) % 8), np.int64),
        places=np.array([word for _, word in (*operands, *results)], np.int64),
        blocks=np.int64(blocks),
        threads=np.int64(threads),
    )
    return list(written)
