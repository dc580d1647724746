"""Turns the columns of a data frame into a batch of fixed shapes."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from sparse_nnx._types import ArrayInput, PyTree
from sparse_nnx.data.decoding import IdColumn, decode
from sparse_nnx.data.packing import Features, MaxIds, Split, pack
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.columns import check_collected


def _select(frame: Any, wanted: list[str]) -> dict[str, ArrayInput]:
    """Some columns of a frame, which must all be as long."""
    check_collected(frame)
    names = list(getattr(frame, "column_names", None) or getattr(frame, "columns", frame))
    for name in wanted:
        if name not in names:
            raise ValueError(
                f"No column is named {name!r}; there are {names}. Rename one, or leave that "
                "feature out."
            )
    columns = {name: frame[name] for name in wanted}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}.")
    return columns


def _check_room(name: str, parts: list[IdColumn], limit: int, split: Split) -> None:
    most = max(len(part.ids) for part in parts)
    if most <= split.share(limit):
        return
    whose = "" if split.mesh is None else " for one device"
    share = "" if split.mesh is None else "its share of "
    raise ValueError(
        f"Column {name!r} has {most:,} ids{whose}, more than {share}max_ids={limit}. Raise that "
        f"to {most * split.parts}, or use snx.batches, which ends such a batch early."
    )


def from_columns(
    columns: Any,
    features: PyTree,
    *,
    batch_size: int | None = None,
    max_ids: MaxIds = None,
    weights: Mapping[str, str] | None = None,
    mesh: Mesh | None = None,
) -> tuple[dict[str, Ids], ArrayInput]:
    """Makes the inputs of a collection from a data frame, on the host.

    A column of lists becomes `RaggedBags`, and the column of a keyed table becomes keys. A map, or
    a list of (id, weight) structs, brings its own weights. Nulls are padding. With `batch_size` and
    `max_ids`, every batch has the same shapes, so a step compiles once.

    Args:
      columns: a pandas, Polars or Arrow table, or a dict of columns. Each feature reads the column
        with its name, and other columns are ignored.
      features: a list or dict of `FeatureSpec`, as the collection was made from.
      batch_size: a batch with fewer examples is padded to this many.
      max_ids: the size of the buffer of each column of lists, or a dict of them by feature. Without
        `batch_size` it may be left out, and each buffer then just holds its ids.
      weights: for some features, the name of the column that has a weight for each of their ids.
      mesh: the batch is split by example over its devices, and each gets an equal share of
        `max_ids`. Each host passes its own examples, and the sizes are those of all together.

    Returns:
      The inputs by feature, and a mask `[batch_size]` that is true for the real examples.

    Raises:
      ValueError: for a missing column, columns of different lengths, more examples or ids than
        there is room for, or an id outside its table.
      TypeError: if a plain table's column does not hold integers.

    >>> table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=4, optimizer=None)
    >>> seen = snx.FeatureSpec(name="seen", table_spec=table)
    >>> inputs, mask = snx.from_columns({"seen": [[4, 2], None]}, [seen], batch_size=3, max_ids=4)
    >>> inputs["seen"].values.tolist(), inputs["seen"].offsets.tolist(), mask.tolist()
    ([4, 2, -1, -1], [0, 2, 2, 2], [True, True, False])
    """
    wanted, split = Features.of("from_columns", features, weights, max_ids), Split(mesh)
    given = _select(columns, [*wanted.tables, *wanted.weights.values()])
    count = len(next(iter(given.values())))
    if batch_size is not None:
        examples = split.examples("from_columns", batch_size)
    elif split.own_parts == split.parts:
        examples = split.share(count)
    else:
        raise ValueError("from_columns: give batch_size, so that all hosts make the same shapes.")
    if count > examples * split.own_parts:
        share = "" if split.own_parts == split.parts else "this host's share of "
        raise ValueError(
            f"There are {count:,} examples, more than {share}batch_size={batch_size}. Take fewer "
            "at a time."
        )
    bounds = [min(i * examples, count) for i in range(split.own_parts + 1)]

    def convert(name: str) -> Ids:
        # One limit for all features does not say which of them have lists.
        holds_lists = name in wanted.max_ids if isinstance(max_ids, Mapping | None) else None
        own_weights = given[wanted.weights[name]] if name in wanted.weights else None
        column = decode(name, wanted.tables[name], given[name], own_weights, holds_lists)
        parts = [column[start:end] for start, end in itertools.pairwise(bounds)]
        room = max(len(part.ids) for part in parts)
        if column.offsets is not None and (batch_size is not None or name in wanted.max_ids):
            _check_room(name, parts, wanted.limit(name), split)
            room = split.share(wanted.limit(name))
        return pack([[part] for part in parts], split, examples, room)

    mask = np.arange(examples * split.own_parts) < count
    return split.place(({name: convert(name) for name in wanted.tables}, mask))
