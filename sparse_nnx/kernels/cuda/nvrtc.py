"""Compiles CUDA C++ with NVRTC, through NVIDIA's `cuda-bindings`. That needs no card or driver."""

import ctypes
import functools
import pathlib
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
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        major, minor = nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"The CUDA kernels need NVRTC ({str(error).splitlines()[0]}). Install sparse-nnx with "
            "its `cuda` extra or, beside jax[cuda12], its `cuda12` extra. Or pass backend='xla'."
        ) from error
    # NVRTC opens this by name, and that of some wheels does not look in its own directory.
    builtins = pathlib.Path(library or "nvrtc").with_name(f"libnvrtc-builtins.so.{major}.{minor}")
    if builtins.exists():
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return nvrtc


def _call(name: str, *args: object) -> Any:
    status, *results = getattr(_nvrtc(), name)(*args)
    if status:
        raise RuntimeError(f"{name} failed: {status!r}. Pass backend='xla', and report this.")
    return results[0] if results else None


def architectures(capabilities: Collection[int]) -> list[str]:
    """What to compile for cards of these compute capabilities, such as 90 for an H100.

    Each kind of card gets machine code, newest first, since a card runs that of its generation's
    older cards too. PTX needs a driver as new as NVRTC, so it serves only a generation that NVRTC
    does not know, or a machine without cards.
    """
    # The kernels' parameters are `__grid_constant__`, which older cards lack.
    known = [x for x in _call("nvrtcGetSupportedArchs") if x >= 70]
    if (oldest := min(capabilities, default=min(known))) < min(known):
        raise RuntimeError(
            f"backend='cuda' needs a card of compute capability {min(known) / 10} or more with "
            f"this NVRTC, and one here has {oldest / 10}. Pass backend='xla'."
        )
    targets = [] if capabilities else [f"compute_{oldest}"]
    for card in sorted(capabilities, reverse=True):
        nearest = max(x for x in known if x <= card)
        targets.append(f"sm_{nearest}" if nearest // 10 == card // 10 else f"compute_{nearest}")
    return sorted(dict.fromkeys(targets), key=lambda target: target.startswith("compute"))


def attached_cards() -> list[jax.Device]:
    """This process's NVIDIA cards. There are none when compiling ahead of time elsewhere."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def multiprocessors() -> int:
    """Those of the largest card, or of an H100 if none is attached."""
    return max((card.core_count for card in attached_cards()), default=132)


def _targets() -> list[str]:
    return architectures([round(10 * float(x.compute_capability)) for x in attached_cards()])


@functools.cache
def problem() -> str | None:
    """Why kernels can't be compiled for the attached cards, if they can't."""
    try:
        _targets()
    except RuntimeError as error:
        return str(error)
    return None


def output(program: object, what: str) -> bytes:
    """What a compilation has made: its `"CUBIN"`, `"PTX"` or `"ProgramLog"`."""
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


@functools.cache
def compile_for(target: str, source: str) -> Compiled:
    """Compiles for one of `architectures`."""
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    program = _call("nvrtcCreateProgram", source.encode(), b"sparse_nnx.cu", 0, [], [])

    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = output(program, "ProgramLog").rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC failed. Pass backend='xla', and report this:\n{log}")
        return Compiled(output(program, "CUBIN" if target.startswith("sm") else "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def for_attached_cards(source: str) -> list[bytes]:
    return [compile_for(target, source).image for target in _targets()]
