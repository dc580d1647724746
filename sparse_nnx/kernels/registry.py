"""The backends by name. A new one is a folder, and an entry in `_REGISTRY` and `BackendName`."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable

import jax

from sparse_nnx import _compat
from sparse_nnx._types import AnyMesh, BackendName
from sparse_nnx.kernels import cpu, cuda
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.xla import XlaBackend
from sparse_nnx.storage.array import FLOAT32
from sparse_nnx.storage.stack import Stack


@dataclasses.dataclass(frozen=True)
class _Registration:
    """One backend.

    Attributes:
      create: makes its kernels for a platform, while a program is being lowered for it.
      platform: the only platform that it serves, or `None` for any.
      float32_only: whether it serves no other type of table.
      automatic: whether `"auto"` picks it on that platform.
      unserved: why it can't serve the device that is being compiled for, if it can't.
      problem: why it can't be used in this installation, if it can't.
      lacks: what else `"auto"` needs before it picks this one, if that is missing.
      check: raises unless the kernels work here. `"auto"` calls it before it uses them.
      instead: what to suggest to whoever asks for it on another platform.
    """

    create: Callable[[str], Backend]
    platform: str | None = None
    float32_only: bool = False
    automatic: bool = False
    problem: Callable[[], str | None] = lambda: None
    unserved: Callable[[], str | None] = lambda: None
    lacks: Callable[[], str | None] = lambda: None
    check: Callable[[], None] = lambda: None
    instead: str = "'auto'"


def _pallas(module: str, factory: str) -> Callable[[str], Backend]:
    """Pallas takes a while to import, so only its users wait for it."""
    return lambda _: getattr(importlib.import_module(f"sparse_nnx.kernels.{module}"), factory)()


def _sparsecore_problem() -> str | None:
    if _compat.supports_sparsecore():
        return None
    version = ".".join(map(str, _compat.SPARSECORE_MINIMUM_JAX))
    return f"It needs jax {version} or newer. Upgrade JAX."


def _old_tpu() -> str | None:
    return importlib.import_module("sparse_nnx.kernels.pallas.launch").too_old()


def _no_sparsecore() -> str | None:
    tpu = importlib.import_module("jax.experimental.pallas.tpu")
    lacks = tpu.is_tpu_device() and not tpu.get_tpu_info().sparse_core
    return "needs a chip with SparseCores: v5p, v6e or TPU7x" if lacks else None


_ON_HOST = "'auto', or 'interpret' to run the TPU kernels on the host"
_REGISTRY: dict[BackendName, _Registration] = {
    "xla": _Registration(XlaBackend.for_platform),
    "cpu": _Registration(lambda _: cpu.CpuBackend(), "cpu", automatic=True, problem=cpu.problem),
    "cuda": _Registration(
        lambda _: cuda.CudaBackend(),
        "cuda",
        automatic=True,
        problem=cuda.problem,
        lacks=cuda.nvrtc.problem,
        check=cuda.self_test.require_passed,
    ),
    "tpu": _Registration(
        _pallas("tpu", "for_current_chip"),
        "tpu",
        float32_only=True,
        automatic=True,
        unserved=_old_tpu,
        instead=_ON_HOST,
    ),
    "tpu_vector": _Registration(
        _pallas("tpu_vector", "for_current_chip"), "tpu", unserved=_old_tpu, instead=_ON_HOST
    ),
    "sparsecore": _Registration(
        _pallas("sparsecore", "for_current_chip"),
        "tpu",
        float32_only=True,
        problem=_sparsecore_problem,
        unserved=_no_sparsecore,
    ),
    "interpret": _Registration(_pallas("tpu_vector", "on_host")),
}
_DEVICES: dict[str | None, str] = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}
BACKENDS: tuple[BackendName, ...] = ("auto", *_REGISTRY)


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Using the slower 'xla' backend.", RuntimeWarning, stacklevel=2)


def check_backend(name: BackendName) -> None:
    """Raises if the backend could not serve on any platform."""
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {BACKENDS}.")
    if name != "auto" and (problem := _REGISTRY[name].problem()):
        raise RuntimeError(f"backend={name!r} is unavailable. {problem} Or pass backend='xla'.")


def is_float32_only(name: BackendName) -> bool:
    return name != "auto" and _REGISTRY[name].float32_only


def exchange_traits(name: BackendName) -> tuple[bool, bool]:
    """`skips_padding` and `has_fixed_shapes` of a backend, whose device need not be attached."""
    kinds: dict[str, type[Backend]] = {"cpu": cpu.CpuBackend, "cuda": cuda.CudaBackend}
    return kinds.get(name, Backend).skips_padding, is_float32_only(name)


def _narrow_kind(stack: Stack) -> str | None:
    """The type of the stack's weights or of its wide slots, unless all are float32."""
    wide = (x for x in (stack.storage, *stack.slot_storages.values()) if not x.per_row)
    return next((x.kind for x in wide if x.dtype != FLOAT32), None)


def check_storage(name: BackendName, stack: Stack) -> None:
    """Raises if a named backend does not serve tables that are stored like that."""
    if is_float32_only(name) and (kind := _narrow_kind(stack)):
        raise ValueError(
            f"backend={name!r} serves only float32 tables and slots. For {kind} on a TPU, pass "
            "backend='tpu_vector', 'xla' or 'auto'."
        )


def platform_for(name: BackendName, mesh: AnyMesh | None) -> str:
    """The platform that tables are laid out for: their backend's, their mesh's, or the default."""
    if name == "interpret":
        return "tpu"
    if name != "auto" and (platform := _REGISTRY[name].platform):
        return platform
    if isinstance(mesh, jax.sharding.Mesh):
        return mesh.devices.flat[0].platform
    device = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).abstract_device
    if device is None:
        return jax.default_backend()
    return "tpu" if device.device_kind.startswith("TPU") else getattr(device, "platform", "cpu")


def has_host_memory(name: BackendName, mesh: AnyMesh | None) -> bool:
    """Whether `memory="host"` means anything: not on a CPU. It raises if it can't be served."""
    if name == "cuda":
        return True
    if name == "interpret" or (platform := platform_for(name, mesh)) == "cpu":
        return False
    if name != "auto" or platform == "tpu":
        raise ValueError(
            f"Only backend='cuda', on an NVIDIA card, can read a table with memory='host', and not "
            f"backend={name!r} on a {platform}. Pass that backend, or keep the table in device "
            f"memory and shard it with mesh=."
        )
    check_backend("cuda")
    return True


def resolve(name: BackendName, platform: str, stack: Stack | None = None) -> BackendName:
    """The backend that `name` stands for when compiling a stack for `platform`."""
    if platform == "tpu" and stack is not None and not stack.storage.suits_tpu:
        warnings.warn(
            f"Tables of width {stack.storage.width} were laid out for another platform, so a TPU "
            f"copies them on every step. Lay them out again with astype(..., "
            f"backend='tpu_vector'), or 'tpu' for float32.",
            stacklevel=1,
        )
        return "xla" if name == "auto" else name
    if name != "auto":
        return name
    if stack is not None and stack.on_host:
        return "cuda"
    is_float32 = stack is None or not _narrow_kind(stack)
    for candidate, registration in _REGISTRY.items():
        if registration.automatic and registration.platform == platform:
            if registration.unserved() or (registration.float32_only and not is_float32):
                continue
            problem = registration.problem() or registration.lacks()
            if not problem:
                return candidate
            _warn_once(problem)
    return "xla"


def get_backend(name: BackendName, platform: str, stack: Stack | None = None) -> Backend:
    """The kernels to compile for `platform`. A named backend never gives way to another."""
    registration = _REGISTRY[resolve(name, platform, stack)]
    if registration.platform not in (None, platform):
        raise ValueError(
            f"backend={name!r} needs {_DEVICES[registration.platform]}, but this program is "
            f"being compiled for {platform}. Pass backend={registration.instead}."
        )
    if reason := registration.unserved():
        raise ValueError(f"backend={name!r} {reason}. Pass backend='auto' or 'xla'.")
    check_backend(name)  # This registers its kernels, which unpickled tables have not yet done.
    if name == "auto":
        registration.check()
    return registration.create(platform)


def platform_of(device: jax.Device) -> str:
    """The platform that programs for a device are lowered for. JAX calls any card a "gpu"."""
    is_card = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_card else device.platform


def serving(device: jax.Device) -> list[BackendName]:
    """The backends that are meant for an attached device, working or not."""
    platform = platform_of(device)
    own = [name for name, x in _REGISTRY.items() if x.platform == platform and not x.unserved()]
    return ["xla", *own]
