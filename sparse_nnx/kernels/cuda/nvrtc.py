"""Compiles CUDA C++ with NVRTC, through NVIDIA's `cuda-bindings`. That needs no card or driver."""

import functools
import types
from collections.abc import Collection
from typing import Any, NamedTuple

import jax


class Compiled(NamedTuple):
    """A cubin or PTX, and the compiler's account of its registers and spills."""

    image: bytes
    log: str


@functools.cache
def _nvrtc() -> types.ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The library is opened by the first call.
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"backend='cuda' needs NVRTC ({str(error).splitlines()[0]}). Install sparse-nnx with "
            "its `cuda` extra, or pass backend='xla'."
        ) from error
    return nvrtc


def _call(name: str, *args: object) -> Any:
    status, *results = getattr(_nvrtc(), name)(*args)
    if status:
        raise RuntimeError(f"{name} failed: {status!r}. Pass backend='xla', and report this.")
    return results[0] if results else None


def architecture(capabilities: Collection[int]) -> str:
    """What to compile for cards of these compute capabilities, such as 90 for an H100.

    That is machine code for one known kind of card. Otherwise it is PTX, which the driver finishes.
    """
    known = _call("nvrtcGetSupportedArchs")
    oldest = min(capabilities, default=min(known))
    if oldest < min(known):
        raise RuntimeError(
            f"backend='cuda' needs a card of compute capability {min(known) / 10} or more with "
            f"this NVRTC, and one here has {oldest / 10}. Pass backend='xla'."
        )
    if set(capabilities) == {oldest} and oldest in known:
        return f"sm_{oldest}"
    return f"compute_{max(x for x in known if x <= oldest)}"


def _attached() -> list[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Compiling ahead of time, on a machine without a card.
        return []
    return [round(10 * float(device.compute_capability)) for device in devices]


@functools.cache
def compile_for(target: str, source: str) -> Compiled:
    """Compiles for an `architecture`."""
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    program = _call("nvrtcCreateProgram", source.encode(), b"sparse_nnx.cu", 0, [], [])

    def output(what: str) -> bytes:
        buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
        _call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = output("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC failed. Pass backend='xla', and report this:\n{log}")
        return Compiled(output("CUBIN" if target.startswith("sm") else "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def for_attached_cards(source: str) -> bytes:
    return compile_for(architecture(_attached()), source).image
