"""Questions about the mesh that an array or the running trace is on."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from sparse_nnx.storage.stack import Stack


def manual_axes() -> tuple[str, ...]:
    """The axes of the `shard_map` that is being traced, if any."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def type_of(x: Any) -> Any:
    """The abstract value of an array, or an abstract value itself."""
    return x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)


def varying(tree: Any) -> frozenset[str]:
    """The manual axes over which any leaf differs from device to device."""
    return frozenset().union(*(type_of(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in the type of any leaf, or else the current one, which may be empty."""
    meshes = (type_of(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(x: Any) -> tuple[Any, ...]:
    """For each axis of an array, the Explicit mesh axes that split it."""
    aval = type_of(x)
    return (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]


def split_evenly(size: int, axes: Any, mesh: AbstractMesh) -> Any:
    """`axes` if they split `size` evenly, else `None`."""
    for axis in (axes,) if isinstance(axes, str) else axes or ():
        size, rest = divmod(size, mesh.shape[axis])
        if rest:
            return None
    return axes


def automatic(function: Callable[..., Any], spec: Any, *args: Any, mesh: Any = None) -> Any:
    """Calls a function that leaves sharding to the compiler; Explicit axes type it as `spec`."""
    mesh = mesh_of(args) if mesh is None else mesh
    if not mesh.explicit_axes:
        return function(*args)
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(function, out_sharding=sharding)(*args)


def check_manual(stack: Stack, ids: Any) -> None:
    """Raises if a user's `shard_map` is set up so that gradients would be scaled wrongly.

    `ids` holds an array for each feature. Types say which of them differ between devices.
    """
    if not (manual := manual_axes()):
        return
    names = ", ".join(repr(table.name) for table in stack.tables)
    mesh = jax.sharding.get_abstract_mesh()
    if not set(stack.axes) <= set(manual):
        raise ValueError(
            f"Table {names} is sharded over {stack.axes}, but this shard_map covers only "
            f"{manual}. Include every axis of the table."
        )
    needed = {axis for axis in stack.axes if mesh.shape[axis] > 1}
    for x in jax.tree.leaves(ids):
        if missing := sorted(needed - varying(x)):
            raise ValueError(
                f"Table {names}: inside this shard_map the ids are replicated over {missing}, or "
                "check_vma is off, so every device would add the same gradient. Split the ids "
                f"with in_specs=P({tuple(manual)}) and keep check_vma=True."
            )


def check_stored(stack: Stack, lines: Any) -> None:
    """Raises unless lines or a per-row slot are whole or, inside a `shard_map`, one shard."""
    rows = stack.shard_rows * (1 if manual_axes() else stack.shards)
    whole = (rows,) if lines.ndim == 1 else stack.packing.shape(rows)
    if lines.shape == whole:
        return
    if lines.shape[-2:] == whole:
        fix = "These tables have batch axes, so call them under vmap or scan."
    else:
        fix = "Give shard_map the tables and their state as arguments, split by .partition_specs()."
    raise ValueError(
        f"Stack {stack.name!r} should have shape {whole} here, not {lines.shape}. {fix}"
    )


def check_typed() -> None:
    """Raises inside a `shard_map` that does not track which values differ between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    if axes and not varying(jax.lax.axis_index(axes)):
        raise ValueError(
            "Under shard_map(..., check_vma=False) there is no telling which gradients to sum "
            "over devices. Keep check_vma=True."
        )
