"""Reads meshes and shardings from the types of arrays, and from the trace that is running.

A mesh axis is *manual* inside a `shard_map` over it, *Explicit* if types say how arrays are split
along it, and *Auto* if the compiler decides.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from sparse_nnx._types import AnyMesh, Aval, AxisNames, AxisSpec, PyTree

Result = TypeVar("Result")


def manual_axes() -> tuple[str, ...]:
    """The axes of the `shard_map` that is being traced, if any."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def type_of(x: jax.Array | Aval) -> Aval:
    """The abstract value of an array, or an abstract value itself."""
    return x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)


def varying(tree: PyTree) -> frozenset[str]:
    """The manual axes over which any leaf differs from device to device."""
    return frozenset().union(*(type_of(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def alike(trees: Iterable[PyTree]) -> list[list[int]]:
    """The positions of some pytrees, in groups of one structure and type, which can be stacked.

    XLA compiles a kernel for nearly each array that it makes, so work on many features is done on
    such groups.
    """
    groups: dict[Hashable, list[int]] = {}
    for i, (leaves, structure) in enumerate(map(jax.tree.flatten, trees)):
        groups.setdefault((structure, *map(type_of, leaves)), []).append(i)
    return list(groups.values())


def mesh_of(tree: PyTree) -> AbstractMesh:
    """The mesh in the type of any leaf, or else the current one, which may be empty."""
    meshes = (type_of(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def is_one_device(tree: PyTree) -> bool:
    """Whether the types of the leaves leave all their work to one device, with no manual axes."""
    mesh = mesh_of(tree)
    return mesh.size <= 1 and not (mesh.manual_axes or mesh.explicit_axes)


def spec_of(x: jax.Array | Aval) -> AxisSpec:
    """For each axis of an array, the Explicit mesh axes that split it."""
    aval = type_of(x)
    return (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]


def divides(axes: AxisNames, size: int, mesh: AbstractMesh) -> bool:
    """Whether the devices along `axes` can share `size` items equally."""
    for axis in (axes,) if isinstance(axes, str) else axes or ():
        size, rest = divmod(size, mesh.shape[axis])
        if rest:
            return False
    return True


def automatic(
    function: Callable[..., Result], spec: AxisSpec, *args: PyTree, mesh: AnyMesh | None = None
) -> Result:
    """Calls a function that leaves sharding to the compiler.

    On Explicit axes, where JAX would refuse it, the result is typed as split by `spec`.
    """
    mesh = mesh_of(args) if mesh is None else mesh
    if not mesh.explicit_axes:
        return function(*args)
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(function, out_sharding=sharding)(*args)


def varying_like(x: jax.Array, like: PyTree) -> jax.Array:
    """`x`, typed as differing along every manual axis that `like` differs along."""
    missing = tuple(sorted(varying(like) - varying(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def on_any(flag: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Whether a boolean is true on any device along some manual axes."""
    differing = tuple(sorted(varying(flag).intersection(axes)))
    return jax.lax.psum(flag.astype("int32"), differing) > 0 if differing else flag


def mesh_for_pickle(mesh: AnyMesh | None) -> tuple:
    """The arguments of `unpickled_mesh`. Devices can't be pickled."""
    axes = None if mesh is None else (mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    return axes, mesh.device_ids if isinstance(mesh, Mesh) else None


def unpickled_mesh(
    axes: tuple[tuple[int, ...], tuple[str, ...], tuple[AxisType, ...]] | None,
    device_ids: np.ndarray | None,
) -> AnyMesh | None:
    """On a machine without the mesh's devices, the mesh comes back abstract."""
    if axes is not None and device_ids is not None:
        devices = {device.id: device for device in jax.devices()}
        if devices.keys() >= set(device_ids.flat):
            return Mesh(np.vectorize(devices.get)(device_ids), *axes[1:])
    return None if axes is None else AbstractMesh(*axes)


def table_axes(mesh: AnyMesh | None, axis_name: AxisNames) -> tuple[str, ...]:
    if mesh is None:
        if axis_name is not None:
            raise ValueError(f"axis_name={axis_name!r} needs a mesh. Pass mesh= as well.")
        return ()
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}.")
    if axis_name is None:
        return tuple(mesh.axis_names)
    axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis_name={axis_name!r} is not among the mesh's {mesh.axis_names}.")
    return axes


def ids_of_all_hosts(ids: np.ndarray, source: jax.Array) -> np.ndarray:
    """The sorted ids that the hosts found, each in its own shards of `source`.

    They are `[n]`, or the first column of `[n, k]`.
    """
    if not getattr(source, "is_fully_addressable", True):
        most = int(multihost_utils.process_allgather(np.int32(len(ids))).max())
        padding = np.full((most + 1 - len(ids), *ids.shape[1:]), -1, ids.dtype)
        ids = multihost_utils.process_allgather(np.concatenate([ids, padding]), tiled=True)
    if ids.ndim == 1:
        return np.sort(ids[ids >= 0])
    ids = ids[ids[:, 0] >= 0]
    return ids[np.argsort(ids[:, 0])]


def without_placement(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The context of a lowering, with only the shapes and dtypes of its operands and results."""
    plain_in, plain_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in map(type_of, avals)]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    return ctx.replace(avals_in=plain_in, avals_out=plain_out)


def is_eager() -> bool:
    """Whether operations run now, and are not being traced as under `jit` or `eval_shape`."""
    return not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)
