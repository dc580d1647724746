"""Invalid ids under `jit`: how many a step has, which they are, and whether they spoil it.

Such an id reads as NaN. If the model masks that, the step trains. If the NaN reaches the loss or a
gradient, the step is *spoiled*, and is skipped. Only the count of invalid ids is computed in every
step. All else waits behind a test of it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from sparse_nnx.inputs.terms import SparseTerm, Terms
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


@jax.jit
def _is_spoiled(term: SparseTerm, rows: Count) -> Bool[Array, ""]:
    """Whether any row gets a gradient that is not finite. A bag without a valid id reaches none."""
    batch, ids = term.batch, term.batch.effective_ids()
    valid = (ids >= 0) & (ids < rows)
    has_rows = batch.sum_bags(valid[..., None].astype(COMPUTE_DTYPE))[..., 0] > 0
    # On a CPU, XLA fuses the test into a reduction of two arrays. For `any`, it stores the flags.
    flags, axis = [jnp.isnan(term.values), jnp.isinf(term.values)], [term.values.ndim - 1]
    nans, infinities = jax.lax.reduce(
        flags, [False] * 2, lambda a, b: [a[0] | b[0], a[1] | b[1]], axis
    )
    is_spoiled = (has_rows & (nans | infinities)).any()
    if batch.weights is None:
        return is_spoiled
    return is_spoiled | (valid & ~jnp.isfinite(batch.weights)).any()


def is_not_finite(gradients: Iterable[tuple[Layout, Terms]], dense: PyTree) -> Bool[Array, ""]:
    """Whether a NaN or an infinity would reach a row of a trained table, or is in a dense array."""
    flags, arrays = [], jax.tree.leaves(dense)
    for layout, terms in gradients:
        own = terms.of(x for stack in layout.stacks if stack.optimizer for x in stack.tables)
        for term in (term for term in own.sparse if not term.batch.is_empty):
            # Features of one shape then share a trace.
            nameless = term.batch.replace(table=Table.of_array(1, term.table.width))
            flags.append(_is_spoiled(SparseTerm(nameless, term.values), np.int32(term.table.rows)))
        arrays += [term.values for term in own.dense]
    floats = (x for x in arrays if jnp.issubdtype(getattr(x, "dtype", int), jnp.inexact))
    return _on_any_device([*flags, *(~jnp.isfinite(x).all() for x in floats)])


def is_new_value(new: object, old: object) -> bool:
    """Whether two leaves are different values of one float array, such as a batch statistic."""
    if new is old or not (isinstance(new, Array) and isinstance(old, Array | np.ndarray)):
        return False
    is_alike = (new.shape, new.dtype) == (old.shape, old.dtype)
    return is_alike and jnp.issubdtype(new.dtype, jnp.floating)


def _invalid_id_of_each(batches: Sequence[Batch]) -> list[UInt32[Array, ""]]:
    """For each batch, the bits of one invalid id on any device, or 0. Every table has a row 0."""
    found = [jnp.uint32(0)] * len(batches)
    nameless = [
        x.replace(table=Table.of_array(1, 1), weights=None, combiner="sum") for x in batches
    ]
    for positions in (x for x in _meshes.alike(nameless) if not batches[x[0]].is_empty):
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *(nameless[i] for i in positions))
        ids = stacked.without_unknown().effective_ids()
        limits = align(jnp.array([batches[i].table.rows for i in positions], np.int32), ids)
        bits = jnp.where((ids < PADDING) | (ids >= limits), ids, 0).astype(np.uint32)
        bits, axes = bits.max(axis=range(1, ids.ndim)), tuple(sorted(_meshes.varying(bits)))
        for i, own in zip(positions, jax.lax.pmax(bits, axes) if axes else bits, strict=True):
            found[i] = own
    return found


def an_invalid_id(batches: Sequence[Batch]) -> UInt32[Array, ""]:
    """The bits of one invalid id of any device's batches, or 0."""
    return functools.reduce(jnp.maximum, _invalid_id_of_each(batches), jnp.uint32(0))


def record_of(ids: Sequence[tuple[str, Array]], step: Count, old: Record) -> Record:
    """The record of the first of some tables that has an invalid id. Without one, it is `old`."""
    if not ids:
        return old
    texts = [
        name.encode(errors="replace")[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0") for name, _ in ids
    ]
    names = np.frombuffer(b"".join(texts), "<u4").reshape(len(ids), -1)
    bits = jnp.stack([x for _, x in ids])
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


def by_table(terms: Terms, names: Mapping[str, str]) -> list[tuple[str, Array]]:
    """`an_invalid_id` of each table that has terms, under its entry in `names` if it has one."""
    batches, found = [term.batch for term in terms.sparse], dict[str, Array]()
    for batch, bits in zip(batches, _invalid_id_of_each(batches), strict=True):
        name = names.get(batch.table.name, batch.table.name)
        found[name] = jnp.maximum(found.get(name, bits), bits)
    return list(found.items())
