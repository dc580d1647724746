"""Names for the types that recur throughout the package."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32, PRNGKeyArray, Shaped, UInt32

PADDING = -1
"""The id, and the key, that stands for nothing."""

INVALID = -2
"""What an id that is outside its table becomes, where it can't raise."""

UNKNOWN = -3
"""What a key without a row becomes in a `Batch`. It reads as padding, but `stats` can count it."""

COMPUTE_DTYPE = jnp.float32
"""The type of lookups' results, of gradients and of rules, however a table is stored."""

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn", "max", "none"]
InvalidIds: TypeAlias = Literal["nan", "pad"]
Eviction: TypeAlias = Literal["lru", "lfu"]
Memory: TypeAlias = Literal["device", "host"]
BackendName: TypeAlias = Literal[
    "auto", "xla", "cpu", "cuda", "tpu", "tpu_vector", "sparsecore", "interpret"
]
Bounds: TypeAlias = tuple[float | None, float | None]
"""The least and the greatest value of a weight. `None` is no limit."""

AnyMesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh
OutSharding: TypeAlias = jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None
AxisNames: TypeAlias = str | Sequence[str] | None
AxisSpec: TypeAlias = Sequence[str | tuple[str, ...] | None]
"""For each axis of an array, the mesh axes that split it."""

PyTree: TypeAlias = Any
ArrayInput: TypeAlias = Any
"""What a user may give for an array: a JAX or NumPy array, nested lists, a pandas column."""

Aval: TypeAlias = Any
"""JAX's abstract value of an array: its shape, type, sharding and manual axes."""

Key: TypeAlias = PRNGKeyArray
Flag: TypeAlias = Bool[Array, ""] | bool
Count: TypeAlias = Int32[Array, ""]
Scalar: TypeAlias = Float32[Array, ""]
Hyperparameters: TypeAlias = Sequence[Shaped[Array, ""]]
Token: TypeAlias = UInt32[Array, "*batch"]
"""A value that depends on some lookups, so that an update can wait for them: see `ops.ordering`."""

Stored: TypeAlias = Shaped[Array, "..."]
"""A stack's weights or one of its slots, in the layout that a `Storage` describes."""

Packed: TypeAlias = Shaped[Array, "..."]
"""Rows as their stored elements: `[rows, stride]`, or `[rows]` for a per-row array."""

Rows: TypeAlias = Float32[Array, "rows width"]
RowIndices: TypeAlias = Int32[Array, " rows"]
"""Rows of one shard, with -1 for padding."""

Arrays: TypeAlias = tuple[Array, ...]
