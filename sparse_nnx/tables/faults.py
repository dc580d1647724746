"""Invalid ids under `jit`: how many a step has, which they are, and whether they spoil it.

Such an id reads as NaN. If the model masks that, the step trains. If the NaN reaches the loss or a
gradient, the step is *spoiled*, and is skipped. Only the count of invalid ids is computed in every
step. All else waits behind a test of it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, UInt32

from sparse_nnx import _meshes
from sparse_nnx._arrays import align
from sparse_nnx._types import COMPUTE_DTYPE, PADDING, Count, PyTree
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.ops.counts import count_ids
from sparse_nnx.storage.stack import Table
from sparse_nnx.tables.layout import Layout

Result = TypeVar("Result")
_NAME_BYTES = 248
RECORD_WORDS = 2 + _NAME_BYTES // 4
Record: TypeAlias = UInt32[Array, "*batch words"]
"""An `InvalidId` in an optimizer's state: the id or 0, the step, and the name in UTF-8.

It holds the name itself, since the table may be one that the optimizer knows nothing of.
"""


class InvalidId(NamedTuple):
    """An id that was outside its table.

    Attributes:
      table: the table's name. An `Embed` without one goes by its path in the model.
      id: the id. -2 stands for one that int32 can't hold, and for bad offsets of ragged bags.
      step: the optimizer's, before that update.
    """

    table: str
    id: int
    step: int


def only_if(flag: Bool[Array, ""], compute: Callable[[], Result], otherwise: Result) -> Result:
    """`compute()` if the flag, on which all devices agree, is true."""
    if not isinstance(flag, jax.core.Tracer):
        return compute() if flag else otherwise
    if _meshes.manual_axes():  # Branches would have to agree on the axes along which they vary.
        return jax.tree.map(functools.partial(jnp.where, flag), compute(), otherwise)
    # Without the barrier, XLA takes the branch for cheap, and runs it in every step.
    return jax.lax.cond(flag, lambda: jax.lax.optimization_barrier(compute()), lambda: otherwise)


def count_invalid(layout: Layout, terms: Terms, policy: str) -> Count:
    """The invalid ids of those tables whose `invalid_ids` is `policy`."""
    counts = []
    for stack in layout.stacks:
        own = terms.of(table for table in stack.tables if table.invalid_ids == policy)
        counts += count_ids(stack, [term.batch for term in own.sparse])[1]
    return saturating_sum(counts)


def _on_any_device(flags: Iterable[Array]) -> Bool[Array, ""]:
    return saturating_sum(flag.astype(np.int32) for flag in flags) > 0


class _Stacked(NamedTuple):
    """Batches of one form and shape along a new first axis, which share their kernels.

    Attributes:
      positions: theirs among all the batches.
      batch: its `table` is a placeholder.
      rows: those of each one's table, shaped to broadcast against the ids.
    """

    positions: list[int]
    batch: Batch
    rows: Array


def _stacked(batches: Sequence[Batch], others: Sequence[Array | None]) -> Iterator[_Stacked]:
    """Groups the batches that are not empty. Those of a group have `others` of one type too."""
    nameless = [x.replace(table=Table.of_array(1, 1), combiner="sum") for x in batches]
    for positions in _meshes.alike(zip(nameless, others, strict=True)):
        if not batches[positions[0]].is_empty:
            batch = jax.tree.map(lambda *xs: jnp.stack(xs), *(nameless[i] for i in positions))
            rows = jnp.array([batches[i].table.rows for i in positions], np.int32)
            yield _Stacked(positions, batch, align(rows, batch.ids))


@jax.jit
def _is_spoiled(batch: Batch, rows: Array, values: Sequence[Array]) -> Bool[Array, ""]:
    """Whether any row gets a gradient that is not finite. A bag without a valid id reaches none.

    Args:
      batch, rows: as in `_Stacked`.
      values: the gradient of each of those batches. They are too large to stack.
    """
    ids = batch.effective_ids()
    valid = (ids >= 0) & (ids < rows)
    has_rows = batch.sum_bags(valid[..., None].astype(COMPUTE_DTYPE)) > 0
    reaching = (jnp.where(has, abs(x), 0) for has, x in zip(has_rows, values, strict=True))
    worst = functools.reduce(jnp.maximum, reaching)  # A NaN wins.
    # On a CPU, XLA fuses all this into a reduction of two arrays. For `any`, it stores the flags.
    flags, axis = [jnp.isnan(worst), jnp.isinf(worst)], [values[0].ndim - 1]
    nans, infinities = jax.lax.reduce(
        flags, [False] * 2, lambda a, b: [a[0] | b[0], a[1] | b[1]], axis
    )
    is_spoiled = (nans | infinities).any()
    if batch.weights is None:
        return is_spoiled
    return is_spoiled | (valid & ~jnp.isfinite(batch.weights)).any()


def is_not_finite(gradients: Iterable[tuple[Layout, Terms]], dense: PyTree) -> Bool[Array, ""]:
    """Whether a NaN or an infinity would reach a row of a trained table, or is in a dense array."""
    flags, arrays = [], jax.tree.leaves(dense)
    for layout, terms in gradients:
        own = terms.of(x for stack in layout.stacks if stack.optimizer for x in stack.tables)
        values = [term.values for term in own.sparse]
        for positions, batch, rows in _stacked([term.batch for term in own.sparse], values):
            flags.append(_is_spoiled(batch, rows, [values[i] for i in positions]))
        arrays += [term.values for term in own.dense]
    floats = (x for x in arrays if jnp.issubdtype(getattr(x, "dtype", int), jnp.inexact))
    return _on_any_device([*flags, *(~jnp.isfinite(x).all() for x in floats)])


def is_new_value(new: object, old: object) -> bool:
    """Whether two leaves are different values of one float array, such as a batch statistic."""
    if new is old or not (isinstance(new, Array) and isinstance(old, Array | np.ndarray)):
        return False
    is_alike = (new.shape, new.dtype) == (old.shape, old.dtype)
    return is_alike and jnp.issubdtype(new.dtype, jnp.floating)


def _invalid_ids(batches: Sequence[Batch]) -> Iterator[tuple[list[int], UInt32[Array, " n"]]]:
    """Some batches' positions, and for each the bits of one invalid id on any device.

    0 stands for none, since every table has a row 0.
    """
    for positions, batch, rows in _stacked(batches, [None] * len(batches)):
        ids = batch.without_unknown().effective_ids()
        bits = jnp.where((ids < PADDING) | (ids >= rows), ids, 0).astype(np.uint32)
        bits, axes = bits.max(axis=range(1, ids.ndim)), tuple(sorted(_meshes.varying(bits)))
        yield positions, jax.lax.pmax(bits, axes) if axes else bits


def an_invalid_id(batches: Sequence[Batch]) -> UInt32[Array, ""]:
    """The bits of one invalid id of any device's batches, or 0."""
    return functools.reduce(jnp.maximum, (x.max() for _, x in _invalid_ids(batches)), jnp.uint32(0))


NamedIds: TypeAlias = tuple[list[str], UInt32[Array, " n"]]
"""The names of some tables, and for each the bits of an invalid id, or 0."""


def record_of(ids: Sequence[NamedIds], step: Count, old: Record) -> Record:
    """The record of one of the invalid ids. Without any, it is `old`."""
    if not ids:
        return old
    texts = [name.encode(errors="replace") for names, _ in ids for name in names]
    padded = b"".join(text[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0") for text in texts)
    names = np.frombuffer(padded, "<u4").reshape(len(texts), -1)
    bits = jnp.concatenate([x for _, x in ids])
    first = (bits != 0).argmax()
    head = jnp.stack([bits[first], step.astype(np.uint32)])
    return jnp.where(bits.any(), jnp.concatenate([head, jnp.asarray(names)[first]]), old)


def latest(records: Sequence[Record]) -> InvalidId | None:
    """On the host: the one with the highest step."""
    if any(isinstance(x, jax.core.Tracer) for x in records):
        raise TypeError("last_invalid is read on the host: use it outside jit.")
    rows = [row for x in records for row in np.reshape(np.asarray(x), (-1, RECORD_WORDS)) if row[0]]
    if not rows:
        return None
    row = max(rows, key=lambda row: row[1]).astype("<u4")
    name = row[2:].tobytes().rstrip(b"\0").decode(errors="ignore")
    return InvalidId(name, int(row[:1].view("<i4")[0]), int(row[1]))


def by_table(terms: Terms, names: Mapping[str, str]) -> list[NamedIds]:
    """An invalid id of each term, under its table's entry in `names` if it has one."""
    shown = [names.get(term.table.name, term.table.name) for term in terms.sparse]
    found = _invalid_ids([term.batch for term in terms.sparse])
    return [([shown[i] for i in positions], bits) for positions, bits in found]
