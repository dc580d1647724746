"""One table behind `nnx.Embed`'s interface: what the NNX and the Linen module share."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from sparse_nnx import _meshes
from sparse_nnx._types import PADDING, AnyMesh, AxisNames, BackendName, Combiner, Key
from sparse_nnx.inputs.bags import Ids, RaggedBags
from sparse_nnx.serving.attend import attend_all, attend_some, lowest_unless
from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.table import TableSpec
from sparse_nnx.storage.array import kernel_dtype
from sparse_nnx.tables import lookups
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.tables import EmbeddingTables

_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")
_MESH_KEYS = ("mesh", "sharding_rules")


def make_table(
    key: Key,
    param_dtype: DTypeLike,
    mesh: AnyMesh | None,
    axis_name: AxisNames,
    backend: BackendName,
    **spec: Any,
) -> EmbeddingTables:
    """Tables that hold one table, read by one feature of the same name."""
    features = [FeatureSpec(name=spec["name"], table_spec=TableSpec(dtype=param_dtype, **spec))]
    return EmbeddingTables.init(key, features, mesh=mesh, axis_name=axis_name, backend=backend)


def take_sharding(
    mesh: AnyMesh | None, axis_name: AxisNames, metadata: Mapping[str, Any]
) -> tuple[AnyMesh | None, AxisNames, Mapping[str, Any]]:
    """Turns Flax's sharding metadata into a mesh and its axes, and returns the other metadata.

    Rows are split over every mesh axis that the metadata names, also for the columns: each device
    then holds as much of the table as was asked for. Left to Flax, the stored array would be split,
    and every step would gather it whole.
    """
    given = next((metadata[key] for key in _SHARDING_KEYS if key in metadata), None)
    rest = {key: x for key, x in metadata.items() if key not in (*_SHARDING_KEYS, *_MESH_KEYS)}
    if given is None or mesh is not None:
        return mesh, axis_name, rest
    spec = jax.P(*getattr(given, "spec", given))
    rules = {key: metadata[key] for key in ("sharding_rules",) if key in metadata}
    carrier = nnx.Param(np.zeros((1, 1)), out_sharding=tuple(spec), eager_sharding=False, **rules)
    axes = tuple(jax.tree.leaves(tuple(nnx.get_partition_spec(carrier).get_value())))
    if not axes:
        return None, axis_name, rest
    current = getattr(given, "mesh", metadata.get("mesh", jax.sharding.get_abstract_mesh()))
    if current.empty:
        raise ValueError(
            f"embedding_metadata splits the table as {spec}, but no mesh is set. Make the module "
            "under jax.set_mesh(mesh), or pass mesh= and axis_name=."
        )
    has_devices = isinstance(current, jax.sharding.Mesh)
    return current if has_devices or not _meshes.is_eager() else jax.sharding.get_mesh(), axes, rest


def table_name(tables: EmbeddingTables) -> str:
    return tables.features[0].name


def look_up(
    tables: EmbeddingTables, ids: Ids, combiner: Combiner | None, dtype: DTypeLike | None
) -> jax.Array:
    """The pooled rows, in bfloat16 if that is `dtype`, and otherwise in float32."""
    data, name = data_of(tables), table_name(tables)
    batch = lookups.batches_of(data, {name: ids}, combiner)[name]
    return lookups.look_up(data, {name: batch.replace(dtype=kernel_dtype(dtype))})[name]


def attend(tables: EmbeddingTables, query: jax.Array, ids: Ids) -> jax.Array:
    """See `Embed.attend`. The scores have the query's type."""
    data, name = data_of(tables), table_name(tables)
    stack, table, stored = data.find(name)
    if query.shape[-1:] != (table.width,):
        raise ValueError(f"attend needs queries of width {table.width}, got shape {query.shape}.")
    if isinstance(ids, jax.P | jax.sharding.Sharding):
        raise TypeError("attend's second argument is ids. Pass a sharding as out_sharding=.")
    if ids is None:
        scores = attend_all(stack, table, stored, query)
        if not data.layout.is_keyed(name):
            return scores
        keys, index = data.vocabulary(name)
        return lowest_unless(keys.owned_rows(index), scores)
    if isinstance(ids, RaggedBags):
        raise TypeError(
            "attend takes as many ids for each query. Pad them with -1, as snx.Bags.from_lists "
            "does."
        )
    batch = lookups.batches_of(data, {name: ids}, "none")[name]
    scores = attend_some(stack, data.weights[0], batch, query)
    ids = batch.without_unknown().ids[..., 0]
    return lowest_unless(
        batch.valid()[..., 0] if table.invalid_ids == "pad" else ids != PADDING, scores
    )
