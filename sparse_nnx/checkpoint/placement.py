"""Decides on which devices each restored dense leaf goes."""

from collections.abc import Iterator, Sequence

import jax
from jax.sharding import Mesh, NamedSharding

from sparse_nnx._types import AnyMesh
from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.tables.layout import layout_of


def _concrete(
    path: Path, sharding: object, meshes: Sequence[AnyMesh | None]
) -> NamedSharding | None:
    """`eval_shape` keeps a mesh's shape and not its devices, which one of `meshes` must give."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    for mesh in (sharding.mesh, *meshes):
        if isinstance(mesh, Mesh) and mesh.shape_tuple == sharding.mesh.shape_tuple:
            return sharding.update(mesh=mesh)
    if any(sharding.spec):
        raise ValueError(
            f"{'/'.join(path)!r} is split over a mesh whose devices `like` does not name. Call "
            "snx.restore inside `with jax.set_mesh(mesh)`."
        )
    return None


def dense_shardings(items: Sequence[Item]) -> Iterator[NamedSharding | None]:
    """A sharding for each dense leaf that spans devices. Others follow the computation."""
    meshes = [jax.sharding.get_mesh(), *(layout_of(x.value).mesh for x in items if x.has_layout)]
    for item in items:
        own = layout_of(item.value).mesh if item.has_layout else None
        specs = jax.tree.leaves(item.value.partition_specs()) if own is not None else []
        for i, (path, like) in enumerate(item.dense_leaves()):
            sharding = _concrete(path, getattr(like, "sharding", None), meshes)
            yield NamedSharding(own, specs[i]) if sharding is None and own is not None else sharding
