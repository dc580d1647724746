"""The description of a feature: one way of reading a table."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparse_nnx import _checks
from sparse_nnx._types import Combiner, PyTree
from sparse_nnx.specs.table import TableSpec, check_combiner


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureIdTransformation:
    """Where a feature lies in its stack, in jax-tpu-embedding's terms.

    Attributes:
      row_offset: the number of its first sample, among those of the stack's features.
      col_offset: the first id of its table, among those of the stack's tables.
      col_shift: the shard that holds its table's id 0.
    """

    row_offset: int = 0
    col_offset: int = 0
    col_shift: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """A named input that reads a table. Features that name one table share it.

    Attributes:
      input_shape: `(batch, ids_per_example)` or `(batch,)`. Without an `output_shape`, it gives
        the sample count by which `auto_stack_tables` budgets. Lookups take any batch size.
      output_shape: `(batch, ..., columns)`. It gives the sample count, keeps the leading
        `columns` of the table, and folds a flat batch of results into its middle axes.
      combiner: overrides the table's.
      dtype: the type of the output, by default float32. Kernels write `jnp.bfloat16`, and read its
        gradient, with no float32 copy. Bags are always summed in float32.

    Raises:
      ValueError, TypeError: naming the field that is wrong.

    >>> user = snx.TableSpec(name="user", vocabulary_size=100, embedding_dim=8, optimizer=None)
    >>> friends = snx.FeatureSpec(name="friends", table_spec=user, combiner="mean")
    """

    name: str
    table_spec: TableSpec
    input_shape: Sequence[int] | None = None
    output_shape: Sequence[int] | None = None
    combiner: Combiner | None = None
    dtype: DTypeLike | None = None
    _stacked_as: dataclasses.InitVar[FeatureIdTransformation | None] = None  # As in `TableSpec`.
    _id_transformation: FeatureIdTransformation | None = dataclasses.field(
        default=None, init=False, compare=False, repr=False
    )

    def __post_init__(self, _stacked_as: FeatureIdTransformation | None) -> None:
        object.__setattr__(self, "_id_transformation", _stacked_as)
        _checks.label("FeatureSpec", self.name)
        owner = f"Feature {self.name!r}"
        if not isinstance(self.table_spec, TableSpec):
            raise TypeError(f"{owner}: table_spec must be a TableSpec, got {self.table_spec!r}.")
        if self.combiner is not None:
            check_combiner(owner, self.combiner)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
            if not jnp.issubdtype(self.dtype, jnp.floating):
                raise ValueError(
                    f"{owner}: dtype must be a float type, such as jnp.bfloat16, not {self.dtype}."
                )
        for field in ("input_shape", "output_shape"):
            if (shape := getattr(self, field)) is not None:
                if not isinstance(shape, Sequence) or not shape:
                    raise ValueError(f"{owner}: {field} must be a tuple of sizes, got {shape!r}.")
                sizes = tuple(_checks.integer(owner, f"each size in {field}", n) for n in shape)
                object.__setattr__(self, field, sizes)
        if self.output_shape and self.output_shape[-1] > self.table_spec.embedding_dim:
            raise ValueError(
                f"{owner}: output_shape asks for {self.output_shape[-1]} columns, but table "
                f"{self.table_spec.name!r} has {self.table_spec.embedding_dim}."
            )

    @property
    def id_transformation(self) -> FeatureIdTransformation:
        """The feature's place in its stack."""
        if self._id_transformation is None:
            raise AssertionError(
                f"Feature {self.name!r} is not stacked. Use the features that "
                "snx.prepare_feature_specs_for_training returns, or tables.features."
            )
        return self._id_transformation


def sample_count(feature: FeatureSpec) -> int:
    """The number of bags in a global batch; 0 if the feature declares no shape."""
    if feature.output_shape:
        return math.prod(feature.output_shape[:-1])
    return feature.input_shape[0] if feature.input_shape else 0


def list_features(features: PyTree) -> list[FeatureSpec]:
    """The features of any pytree, in pytree order."""
    leaves = jax.tree.leaves(features)
    if not leaves:
        raise ValueError("No features were given. Pass a dict or list of FeatureSpec.")
    names = set()
    for leaf in leaves:
        if not isinstance(leaf, FeatureSpec):
            raise TypeError(
                f"Expected FeatureSpecs, got a {type(leaf).__name__}. Wrap a table as "
                "snx.FeatureSpec(name=..., table_spec=table)."
            )
        if leaf.name in names:
            raise ValueError(f"Two features are named {leaf.name!r}. Give each its own name.")
        names.add(leaf.name)
    return leaves


def list_tables(features: PyTree) -> dict[str, TableSpec]:
    """The tables that the features read, by name, in order of first appearance."""
    tables: dict[str, TableSpec] = {}
    for feature in list_features(features):
        table = feature.table_spec
        first = tables.setdefault(table.name, table)
        if first != table:
            fields = [
                field.name
                for field in dataclasses.fields(table)
                if field.compare and getattr(first, field.name) != getattr(table, field.name)
            ]
            raise ValueError(
                f"Two different tables are named {table.name!r}: they differ in "
                f"{', '.join(fields)}. Share one TableSpec, or rename one."
            )
        if table.is_stacked() and not first.is_stacked():
            tables[table.name] = table
    return tables
