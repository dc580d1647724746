"""Packs decoded columns into a batch of fixed shapes, with a part for each device of a mesh."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sparse_nnx import _checks
from sparse_nnx._types import PADDING, PyTree
from sparse_nnx.data.decoding import IdColumn
from sparse_nnx.inputs.bags import Bags, Ids, RaggedBags
from sparse_nnx.inputs.batch import check_count
from sparse_nnx.inputs.keys import keys_of_bits
from sparse_nnx.specs.feature import list_features
from sparse_nnx.specs.table import TableSpec

MaxIds: TypeAlias = int | Mapping[str, int] | None


@dataclasses.dataclass(frozen=True)
class Features:
    """What the arguments of `from_columns` or `batches` say of each feature, by its name.

    Attributes:
      weights: the name of the column with a feature's weights, for those that have one.
      max_ids: the most ids of a whole batch, for those that have a limit.
    """

    tables: dict[str, TableSpec]
    weights: dict[str, str]
    max_ids: dict[str, int]

    @classmethod
    def of(
        cls, owner: str, features: PyTree, weights: Mapping[str, str] | None, max_ids: MaxIds
    ) -> "Features":
        tables = {feature.name: feature.table_spec for feature in list_features(features)}
        if not isinstance(weights, Mapping | None):
            raise TypeError(f"{owner}: weights is a dict, as in {{feature: its weights' column}}.")
        if not isinstance(max_ids, Mapping):
            max_ids = {} if max_ids is None else dict.fromkeys(tables, max_ids)
        for argument, names in ("max_ids", max_ids), ("weights", weights or {}):
            unknown = [name for name in names if name not in tables]
            if unknown:
                raise ValueError(
                    f"{argument}: unknown feature {unknown[0]!r}. Use some of {list(tables)}."
                )
        for limit in set(max_ids.values()):
            check_count(owner, _checks.integer(owner, "max_ids", limit))
        return cls(tables, dict(weights or {}), dict(max_ids))

    def limit(self, name: str) -> int:
        """`max_ids` for a feature that has lists."""
        if name not in self.max_ids:
            raise ValueError(
                f"Column {name!r} holds lists, so it needs max_ids: the most ids of a batch."
            )
        return self.max_ids[name]


@dataclasses.dataclass(frozen=True)
class Split:
    """How batches are split: into a part for each device, of which this host makes its own."""

    mesh: Mesh | None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh of devices, got {self.mesh!r}.")

    @property
    def parts(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def own_parts(self) -> int:
        return 1 if self.mesh is None else len(self.mesh.local_devices)

    def examples(self, owner: str, batch_size: int) -> int:
        """How many examples a part has."""
        check_count(owner, _checks.integer(owner, "batch_size", batch_size))
        if batch_size % self.parts:
            raise ValueError(
                f"{owner}: batch_size={batch_size} can't be split over {self.parts} devices. Give "
                f"a multiple of {self.parts}."
            )
        return batch_size // self.parts

    def share(self, count: int) -> int:
        """A part's share of a limit for the whole batch."""
        return -(-count // self.parts)

    def place(self, tree: PyTree) -> PyTree:
        """Moves this host's parts, which follow one another on the first axis, to its devices."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        if self.own_parts == self.parts:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def padded(parts: Sequence[Sequence[np.ndarray]], size: int, fill: int) -> np.ndarray:
    """Joins each part's pieces, pads it to `size`, and joins the parts, all on the first axis."""
    first = parts[0][0]
    result = np.empty((len(parts), size, *first.shape[1:]), first.dtype)
    for own, pieces in zip(result, parts, strict=True):
        end = 0
        for piece in pieces:
            own[end : end + len(piece)] = piece
            end += len(piece)
        own[end:] = fill
    return result.reshape(len(parts) * size, *first.shape[1:])


def _joined_offsets(pieces: Sequence[IdColumn], examples: int) -> np.ndarray:
    offsets, bags, ids = np.zeros(examples + 1, np.int32), 0, 0
    for piece in pieces:
        assert piece.offsets is not None
        offsets[bags : bags + len(piece.offsets)] = piece.offsets + ids
        bags, ids = bags + len(piece.offsets) - 1, ids + len(piece.ids)
    offsets[bags:] = ids
    return offsets


def pack(parts: Sequence[Sequence[IdColumn]], split: Split, examples: int, ids: int) -> Ids:
    """One feature's input, from the pieces of each part. A part has room for `ids` in lists."""
    first = parts[0][0]
    size = examples if first.offsets is None else ids

    def joined(field: str, fill: int) -> np.ndarray:
        values = padded([[getattr(x, field) for x in part] for part in parts], size, fill)
        has_buffers = first.offsets is not None and split.mesh is not None
        return values.reshape(len(parts), size) if has_buffers else values

    values: Ids = joined("ids", PADDING)
    if first.ids.dtype == np.int64:
        values = keys_of_bits(np.asarray(values))
    weights = None if first.weights is None else joined("weights", 0)
    if first.offsets is None:
        return values if weights is None else Bags(values, weights)
    offsets = [_joined_offsets(part, examples) for part in parts]
    return RaggedBags(values, offsets[0] if split.mesh is None else np.stack(offsets), weights)
