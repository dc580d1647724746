"""Finds the backend for a name and a platform."""

import functools
import warnings

from sparse_nnx import _compat
from sparse_nnx.kernels import cpu
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.xla import XlaBackend

BACKENDS = ("auto", "xla", "cpu", "tpu", "sparsecore", "interpret")
_PLATFORM_NEEDED = {"cpu": "cpu", "tpu": "tpu", "sparsecore": "tpu"}


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Using the slower 'xla' backend.", RuntimeWarning, stacklevel=2)


def check_backend(name: str) -> None:
    """Raises if the backend could not serve on any platform."""
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {BACKENDS}.")
    if name == "cpu" and (problem := cpu.problem()):
        raise RuntimeError(f"backend='cpu' is unavailable. {problem} Or pass backend='xla'.")
    if name == "sparsecore" and not _compat.supports_sparsecore():
        version = ".".join(map(str, _compat.SPARSECORE_MINIMUM_JAX))
        raise RuntimeError(
            f"backend='sparsecore' needs jax {version} or newer. Upgrade, or pass backend='tpu'."
        )


def resolve(name: str, platform: str) -> str:
    """The backend that `name` stands for when compiling for `platform`."""
    if name != "auto":
        return name
    if platform == "cpu" and (problem := cpu.problem()):
        _warn_once(problem)
        return "xla"
    return platform if platform in ("cpu", "tpu") else "xla"


def get_backend(name: str, platform: str) -> Backend:
    """The kernels to compile for `platform`. A named backend never gives way to another."""
    name = resolve(name, platform)
    if _PLATFORM_NEEDED.get(name, platform) != platform:
        hint = ", or 'interpret' to run the TPU kernels on the host" if name == "tpu" else ""
        raise ValueError(
            f"backend={name!r} needs a {_PLATFORM_NEEDED[name].upper()}, but this program is "
            f"being compiled for {platform}. Pass backend='auto'{hint}."
        )
    if name == "xla":
        return XlaBackend(platform == "tpu", _compat.fuses_across_barriers(platform))
    if name == "cpu":
        return cpu.CpuBackend()
    # Pallas takes a while to import, so only its users wait for it.
    if name == "sparsecore":
        from sparse_nnx.kernels.sparsecore import SparseCoreBackend

        return SparseCoreBackend.for_current_chip()
    from sparse_nnx.kernels.tpu import TpuBackend

    return TpuBackend.on_host() if name == "interpret" else TpuBackend.for_current_chip()
