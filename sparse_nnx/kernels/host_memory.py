"""Makes, reads and writes arrays in pinned host memory, outside a stack's primitives.

JAX types such an array as being on the host, and XLA would copy all of it to the card for any
operation of its own. So only the CUDA kernels touch it, behind primitives that keep that type.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, Count, Packed, RowIndices, Stored
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.storage.array import Storage

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def is_on_host(x: Array | Aval) -> bool:
    return _meshes.type_of(x).memory_space == HOST


def refuse_batch_axes(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "A table with memory='host' can't have batch axes, as vmap or scan over tables gives it. "
        "Make a table for each member, or use memory='device'."
    )


def _primitive(
    name: str, result_type: Callable[..., Aval], run: Callable[..., Array]
) -> core.Primitive:
    """A primitive that is lowered as `run(kernels, *operands, **static)`."""
    primitive = core.Primitive(f"sparse_nnx_{name}")
    primitive.def_abstract_eval(result_type)
    batching.primitive_batchers[primitive] = refuse_batch_axes

    def lower(
        ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **static: Any
    ) -> Sequence[mlir.ir.Value]:
        kernels = get_backend("cuda", ctx.module_context.platforms[0])
        function = mlir.lower_fun(functools.partial(run, kernels, **static), multiple_results=False)
        return function(_meshes.without_placement(ctx), *operands)

    mlir.register_lowering(primitive, lower)
    return primitive


def _lines_type(stored: Aval, first: Aval, storage: Storage, count: int) -> Aval:
    return stored.update(shape=(count, storage.line_width), memory_space=DEVICE)


def _read_lines(
    kernels: Backend, stored: Stored, first: Count, storage: Storage, count: int
) -> Stored:
    return kernels.read_lines(stored, storage, first, count)


def _write_rows(
    kernels: Backend, stored: Stored, rows: RowIndices, new: Packed, storage: Storage
) -> Stored:
    return kernels.write_packed(stored, storage, rows, new)


_read_lines_p = _primitive("read_host_lines", _lines_type, _read_lines)
_read_rows_p = _primitive(
    "read_host_rows",
    lambda stored, rows, storage: stored.update(
        shape=(*rows.shape, storage.stride), memory_space=DEVICE
    ),
    lambda kernels, stored, rows, storage: kernels.read_packed(stored, storage, rows),
)
_write_rows_p = _primitive("write_host_rows", lambda stored, *_, storage: stored, _write_rows)
_FILLED_TOGETHER = 2**22  # In elements.


def read_lines(stored: Stored, storage: Storage, first: Count | int, count: int) -> Stored:
    """Under `jit`, `stored[first : first + count]` on the device."""
    return _read_lines_p.bind(stored, jnp.int32(first), storage=storage, count=count)


def read_rows(stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
    """Under `jit`, some rows as they are stored, on the device."""
    return _read_rows_p.bind(stored, rows, storage=storage)


def write_rows(stored: Stored, storage: Storage, rows: RowIndices, new: Packed) -> Stored:
    """Under `jit`, the array with some distinct rows replaced. -1 is skipped."""
    if storage.batch_shape(stored):
        refuse_batch_axes()
    return _write_rows_p.bind(stored, rows, new, storage=storage)


def full(storage: Storage, rows: int, value: float) -> Stored:
    """Under `jit`, a new array for that many rows of one device, filled with a value."""
    lines, width = shape = storage.shape(rows)
    step = min(lines, max(1, _FILLED_TOGETHER // width))

    def fill(stored: Stored, part: Count) -> tuple[Stored, None]:
        where = jnp.minimum(part * step, lines - step) + jnp.arange(step, dtype=jnp.int32)
        return write_rows(
            stored, storage.by_line, where, jnp.full((step, width), value, storage.dtype)
        ), None

    empty = jax.device_put(jax.lax.empty(shape, storage.dtype), HOST)
    return jax.lax.scan(fill, empty, jnp.arange(-(-lines // step), dtype=jnp.int32))[0]
