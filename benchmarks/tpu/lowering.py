"""Lowers a program to Mosaic for a named TPU. This needs jaxlib alone, and no libtpu.

Lowering runs Pallas's checks. It can't show what the real compiler decides later, such as an
unaligned DMA, a memory overflow or a copy of a table.
"""

import base64
import hashlib
import re

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

# Each chip's device kind, and the TensorCores in one device.
DEVICES = {
    "v3": ("TPU v3", 1),
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


def mesh_of(chip: str, devices: int = 1) -> jax.sharding.AbstractMesh:
    """An abstract mesh of such chips, with one axis, "x"."""
    kind, cores = DEVICES[chip]
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")
    axis_types = (jax.sharding.AxisType.Auto,)
    return jax.sharding.AbstractMesh((devices,), ("x",), axis_types, abstract_device=device)


def lower_for(mesh, function, *args, donate=(0, 1)) -> jax.stages.Lowered:
    """Lowers `function` for abstract arguments on the mesh."""
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(function, donate_argnums=donate).trace(*args)
        return traced.lower(lowering_platforms=("tpu",))


def modules(lowered: jax.stages.Lowered) -> list[ir.Module]:
    """The Mosaic module of each kernel in a lowered program."""
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    tpu.register_dialect(context)
    bodies = re.findall(r"\\22body\\22: ?\\22([A-Za-z0-9+/=]+)", lowered.as_text())
    return [ir.Module.parse(base64.b64decode(body), context) for body in bodies]


def fingerprint(module: ir.Module) -> str:
    """A digest of a module without its source locations. It differs between versions of JAX."""
    text = module.operation.get_asm(enable_debug_info=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
