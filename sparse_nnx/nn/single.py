"""One table behind `nnx.Embed`'s interface: what the NNX and the Linen module share."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sparse_nnx import _meshes
from sparse_nnx._types import AnyMesh, AxisNames, BackendName, Combiner, Key
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.serving.attend import attend_all
from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.table import TableSpec
from sparse_nnx.tables.tables import EmbeddingTables, find_table

UNNAMED = "embedding"
_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")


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
    """Turns Flax's metadata for splitting rows into a mesh and its axes, and returns the rest.

    Left to Flax, it would split the stored array, which every step would then gather whole.
    """
    given = next((metadata[key] for key in _SHARDING_KEYS if key in metadata), None)
    current = getattr(given, "mesh", metadata.get("mesh", jax.sharding.get_abstract_mesh()))
    spec = tuple(getattr(given, "spec", given) or ())
    if not any(spec):
        return mesh, axis_name, metadata
    rows = {spec[0]} if isinstance(spec[0], str) else set(spec[0] or ())
    if mesh is None and (any(spec[1:]) or not rows <= set(current.axis_names)):
        warnings.warn(
            f"embedding_metadata splits the table as {spec}, so every step will gather it whole. "
            "Shard its rows with mesh= and axis_name= instead.",
            stacklevel=4,
        )
        return mesh, axis_name, metadata
    if mesh is None:
        traced = isinstance(jnp.zeros(()) + 0, jax.core.Tracer)
        has_devices = isinstance(current, jax.sharding.Mesh)
        mesh, axis_name = current if has_devices or traced else jax.sharding.get_mesh(), spec[0]
    return (
        mesh,
        axis_name,
        {k: x for k, x in metadata.items() if k not in (*_SHARDING_KEYS, "mesh")},
    )


def table_name(tables: EmbeddingTables) -> str:
    return tables.features[0].name


def look_up(tables: EmbeddingTables, ids: Ids, combiner: Combiner | None) -> jax.Array:
    name = table_name(tables)
    return tables({name: ids}, combiner=combiner)[name]


def attend(tables: EmbeddingTables, query: jax.Array, ids: Ids) -> jax.Array:
    """See `Embed.attend`. The scores have the query's type."""
    stack, table, stored = find_table(tables, table_name(tables))
    if query.shape[-1:] != (table.width,):
        raise ValueError(f"attend needs queries of width {table.width}, got shape {query.shape}.")
    if isinstance(ids, jax.P | jax.sharding.Sharding):
        raise TypeError("attend's second argument is ids. Pass a sharding as out_sharding=.")
    if ids is None:
        return attend_all(stack, table, stored, query)
    rows = look_up(tables, ids, "none").astype(query.dtype)
    if rows.ndim == 2:
        spec = (*_meshes.spec_of(query)[:-1], None)
        return _meshes.automatic(lambda query, rows: query @ rows.T, spec, query, rows)
    if rows.shape[:-2] != query.shape[:-1] or rows.ndim < 2:
        raise ValueError(
            f"attend takes ids [K] for all queries or {[*query.shape[:-1], 'K']} for each, got "
            f"{list(rows.shape[:-1])}."
        )
    return jnp.einsum("...d,...kd->...k", query, rows)
