"""Restores the leaves that are no tables, each onto its devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from sparse_nnx._types import AnyMesh
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.inventory import Path, is_key


def _sharding(path: Path, like: object, meshes: Sequence[AnyMesh | None]) -> NamedSharding | None:
    """The sharding of a leaf that spans devices. Others follow the computation.

    `eval_shape` keeps a mesh's shape and not its devices, which one of `meshes` must give.
    """
    sharding = getattr(like, "sharding", None)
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


def restore_leaf(
    path: Path,
    like: Any,
    record: Record,
    read: Callable[[Record, Sequence[slice], str], np.ndarray],
    meshes: Sequence[AnyMesh | None],
) -> Any:
    """The saved value, as the kind of thing that `like` is."""

    def box(index: Sequence[slice] | None = None) -> Any:
        if "value" in record:
            return np.asarray(record["value"], like.dtype) if on_device else record["value"]
        values = read(record, index or (), repr("/".join(path)))
        is_plain = hasattr(like, "dtype") and not is_key(like)
        return values.astype(like.dtype, copy=False) if is_plain else values

    if not (on_device := isinstance(like, jax.Array | jax.ShapeDtypeStruct)):
        return box()
    sharding = _sharding(path, like, meshes)
    if is_key(like):
        whole = box()
        data = (
            whole
            if sharding is None
            else jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        )
        return jax.random.wrap_key_data(data, dtype=like.dtype)  # type: ignore[arg-type]
    if sharding is None:
        return jnp.asarray(box())
    return jax.make_array_from_callback(like.shape, sharding, box, like.dtype)
