"""Prepares what pickle can't take as it is: initializers, and a mesh's devices."""

import contextlib
from collections.abc import Hashable

import cloudpickle
import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from sparse_nnx._functions import fingerprint
from sparse_nnx._types import AnyMesh
from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.initializers import Unpicklable
from sparse_nnx.specs.stacking import with_fields
from sparse_nnx.storage.slots import Initializer

_MOST_INITIALIZER_BYTES = 2**16


def fingerprint_of(initializer: Initializer) -> Hashable:
    return (
        initializer.fingerprint
        if isinstance(initializer, Unpicklable)
        else fingerprint(initializer)
    )


def picklable(feature: FeatureSpec) -> FeatureSpec:
    """A user's initializer may hold anything, such as an open file or a whole table."""
    table = feature.table_spec
    with contextlib.suppress(Exception):  # Pickling runs the objects' own code.
        if len(cloudpickle.dumps(table.initializer)) <= _MOST_INITIALIZER_BYTES:
            return feature
    stand_in = Unpicklable(fingerprint_of(table.initializer))
    return with_fields(feature, table_spec=with_fields(table, initializer=stand_in))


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
