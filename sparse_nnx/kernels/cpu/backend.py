"""Calls the C++ kernels. src/handlers.cc describes their operands."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float32, Int32, UInt32

from sparse_nnx._types import COMPUTE_DTYPE, Arrays, Count, Packed, PyTree, RowIndices, Rows, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.backend import COMBINERS, Backend, SortedPairs
from sparse_nnx.kernels.buckets import Found, Pairs
from sparse_nnx.kernels.cells import CellRequest, Placed
from sparse_nnx.kernels.cpu.assemble import assemble
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.search import Best, Search
from sparse_nnx.kernels.update import Gradient, Update
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantization_step

_FORMATS = ("float32", "bfloat16", "int8", "int4")  # As `Format` in src/kernels.h.
_MAPPED_ANEW_BYTES = 2**25  # glibc keeps smaller blocks for the next call.


def _like(x: Array, dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)


class _Sorted(NamedTuple):
    """The results of the C++ sort.

    Attributes:
      entries: the row and the bag number of each valid id, and then anything.
      weights: the factor of each, or an empty array for ones.
      size: the number of valid ids.
    """

    entries: UInt32[Array, "n 2"]
    weights: Float32[Array, " _"]
    size: Int32[Array, ""]

    def shifted(self, first_row: Array) -> "_Sorted":
        return self._replace(entries=self.entries.at[:, 0].add(first_row.astype(jnp.uint32)))


def _operands(batches: Sequence[Batch]) -> tuple[list[Array], np.ndarray]:
    """The batches' arrays, and the `Description` of each, as src/operands.h reads them."""
    described = [
        (
            (x.weights is not None) + 2 * (x.offsets is not None),
            x.count,
            x.table.offset,
            x.table.rows,
            COMBINERS.index(x.combiner),
            x.table.invalid_ids == "nan",
        )
        for x in batches
    ]
    return jax.tree.leaves(batches), np.array(described, np.int32).ravel()


def _format(storage: Storage) -> dict[str, np.generic]:
    """The attributes that tell a kernel how the table is stored."""
    return {"stride": np.int64(storage.stride), "format": np.int32(_FORMATS.index(storage.kind))}


def _padded(queries: Rows, storage: Storage) -> Rows:
    extra = Storage.padded_width(storage.width) - queries.shape[1]
    return jnp.pad(queries, ((0, 0), (0, extra)))


def _gradient_operands(gradient: Gradient) -> tuple[list[Array], np.ndarray]:
    """The sorted entries and the values, and each batch's number of bags."""
    values = gradient.padded_values(Storage.padded_width(gradient.width))
    return [*gradient.entries, *values], np.array([len(x) for x in values], np.int32)


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    """Each operation is one call, whatever the number of batches."""

    skips_padding = True

    def as_one_shard(self, stored: Stored, batch_axes: int) -> Stored:
        return stored  # The kernels see plain memory, and XLA copies what is reshaped for them.

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        batches: Sequence[Batch],
        quantization: QuantizationConfig | None = None,
    ) -> list[Array]:
        operands, described = _operands(batches)
        types = [
            jax.ShapeDtypeStruct((x.count, Storage.padded_width(storage.width)), x.dtype)
            for x in batches
        ]
        levels = []
        if quantization is not None:
            step = quantization_step(quantization)
            levels = [quantization.min_value, quantization.max_value, step, 1 / step]
        pooled = jax.ffi.ffi_call("sparse_nnx_gather", types)(
            stored,
            *operands,
            groups=described,
            levels=np.array(levels, np.float32),
            **_format(storage),
        )
        return [x[:, : batch.table.width] for x, batch in zip(pooled, batches, strict=True)]

    def dots(self, stored: Stored, storage: Storage, batch: Batch, queries: Rows) -> Array:
        (ids,), described = _operands([batch])
        call = jax.ffi.ffi_call("sparse_nnx_dots", jax.ShapeDtypeStruct(ids.shape, COMPUTE_DTYPE))
        return call(stored, ids, _padded(queries, storage), groups=described, **_format(storage))

    def best_rows(self, stored: Stored, storage: Storage, search: Search) -> Best:
        shape = search.queries.shape[0], search.k
        types = [jax.ShapeDtypeStruct(shape, x) for x in (COMPUTE_DTYPE, jnp.int32)]
        scores, rows = jax.ffi.ffi_call("sparse_nnx_topk", types)(
            stored,
            _padded(search.queries, storage),
            jnp.stack([jnp.int32(search.table.offset), search.size]),
            search.excluded,
            jnp.zeros(0, bool) if search.allowed is None else search.allowed,
            width=np.int64(search.table.width),
            **_format(storage),
        )
        return scores, rows

    def count(self, batches: Sequence[Batch]) -> Array:
        operands, described = _operands([x.replace(weights=None) for x in batches])
        call = jax.ffi.ffi_call("sparse_nnx_count", jax.ShapeDtypeStruct((2,), jnp.int32))
        return call(*operands, groups=described)

    def sort(self, batches: Sequence[Batch]) -> _Sorted:
        (operands, described), size = _operands(batches), sum(x.ids.size for x in batches)
        has_factors = any(x.weights is not None or x.combiner != "sum" for x in batches)
        types = [
            jax.ShapeDtypeStruct((size, 2), jnp.uint32),
            jax.ShapeDtypeStruct((size * has_factors,), COMPUTE_DTYPE),
            jax.ShapeDtypeStruct((), jnp.int32),
        ]
        return _Sorted(*jax.ffi.ffi_call("sparse_nnx_sort", types)(*operands, groups=described))

    def sort_pairs(self, keys: Sequence[Array], bits: Sequence[int], values: PyTree) -> SortedPairs:
        if len(keys) == 1 and bits[0] <= 30:  # The sort of ids runs on several threads.
            batch = Batch.of_rows(keys[0].astype(jnp.int32), 2 ** bits[0], 1)
            entries = self.sort([batch]).entries
            keys, order = [entries[:, 0]], entries[:, 1].astype(jnp.int32)
        else:
            types = [*map(_like, keys), _like(keys[0], jnp.int32)]
            *keys, order = jax.ffi.ffi_call("sparse_nnx_sortkeys", types)(*keys)
        return keys, order, jax.tree.map(lambda x: x[order], values)

    def positions_of(self, flags: Array) -> tuple[Count, Array]:
        types = [jax.ShapeDtypeStruct((), jnp.int32), _like(flags, jnp.int32)]
        count, positions = jax.ffi.ffi_call("sparse_nnx_positions", types)(flags)
        return count, positions

    def running_sums(self, values: Array) -> Array:
        values = values.astype(jnp.int32)
        return jax.ffi.ffi_call("sparse_nnx_runningsums", _like(values))(values)

    def count_up_to(self, rising: Array, values: Array) -> Array:
        return jax.ffi.ffi_call("sparse_nnx_countupto", _like(values))(rising, values)

    def before_buffers(self, nbytes: int, tree: PyTree) -> PyTree:
        """Asks for huge pages for the temporary buffers that follow.

        XLA takes one block from `malloc` for each run's temporaries. A large one is mapped anew,
        and a fault for each 4 KiB of it takes longer than the work. This call has a result of
        `nbytes` that it never touches, so later buffers reuse that part of the block.
        """
        arrays, structure = jax.tree.flatten(tree)
        if nbytes < _MAPPED_ANEW_BYTES or not arrays:
            return tree
        types = [*map(_like, arrays), jax.ShapeDtypeStruct((nbytes // 4096, 4096), jnp.uint8)]
        aliases = {i: i for i in range(len(arrays))}
        call = jax.ffi.ffi_call("sparse_nnx_reserve", types, input_output_aliases=aliases)
        return jax.tree.unflatten(structure, call(*arrays)[:-1])

    def sum_runs(self, gradient: Gradient) -> Rows:
        rows, bags, weights, _ = gradient.entries
        entries = _Sorted(
            jnp.stack([rows, bags], axis=1).astype(jnp.uint32),
            jnp.zeros(0, COMPUTE_DTYPE) if weights is None else weights,
            (rows >= 0).sum(dtype=jnp.int32),
        )
        return self.merge(Gradient(entries, [gradient.joined_values()], gradient.width))[1]

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        result = jax.ShapeDtypeStruct(
            storage.decoded_shape(rows.size, storage.stride), stored.dtype
        )
        call = jax.ffi.ffi_call("sparse_nnx_copy", result, vmap_method="sequential")
        return call(stored, rows, stride=np.int64(storage.stride))

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        result = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
        call = jax.ffi.ffi_call(
            "sparse_nnx_copy", result, vmap_method="sequential", input_output_aliases={0: 0}
        )
        return call(stored, rows, new, stride=np.int64(storage.stride))

    assign = write_packed  # The rows are written in turn, so they need not be distinct.

    def hash_rows(self, stored: Stored, storage: Storage, rows: RowIndices, width: Count) -> Array:
        if storage.bits:
            return super().hash_rows(stored, storage, rows, width)
        call = jax.ffi.ffi_call("sparse_nnx_hash", jax.ShapeDtypeStruct(rows.shape, jnp.uint32))
        return call(stored, rows, jnp.int32(width), **_format(storage))

    def probe(
        self, stored: Stored, pairs: Pairs, keys: Keys, now: Array | None = None
    ) -> tuple[Stored, Found]:
        types = [jax.ShapeDtypeStruct(keys.shape, jnp.int32)] * len(Found._fields)
        operands = stored, pairs, keys.low, keys.high
        if now is None:
            return stored, Found(*jax.ffi.ffi_call("sparse_nnx_probe", types)(*operands))
        types.append(jax.ShapeDtypeStruct(stored.shape, stored.dtype))
        call = jax.ffi.ffi_call("sparse_nnx_probe", types, input_output_aliases={0: 2})
        *found, stored = call(*operands, now)
        return stored, Found(*found)

    def place(
        self, stored: Stored, pairs: Pairs, keys: Keys, request: CellRequest
    ) -> tuple[Stored, Placed]:
        types = [jax.ShapeDtypeStruct(keys.shape, jnp.int32)] * len(Placed._fields)
        types.append(jax.ShapeDtypeStruct(stored.shape, stored.dtype))
        call = jax.ffi.ffi_call("sparse_nnx_place", types, input_output_aliases={0: 3})
        *placed, stored = call(stored, pairs, keys.low, keys.high, *request)
        return stored, Placed(*placed)

    def merge(self, gradient: Gradient) -> tuple[Array, Array]:
        operands, counts = _gradient_operands(gradient)
        count, width = len(gradient.entries.entries), gradient.width
        types = [
            jax.ShapeDtypeStruct((count,), jnp.int32),
            jax.ShapeDtypeStruct((count, Storage.padded_width(width)), COMPUTE_DTYPE),
        ]
        rows, sums = jax.ffi.ffi_call("sparse_nnx_merge", types)(*operands, counts=counts)
        return rows, sums[:, :width]

    def sum_by_row(self, gradient: Gradient, storage: Storage, rows: int) -> Rows:
        operands, counts = _gradient_operands(gradient)
        result = jax.ShapeDtypeStruct((rows, Storage.padded_width(gradient.width)), COMPUTE_DTYPE)
        sums = jax.ffi.ffi_call("sparse_nnx_sumbyrow", result)(*operands, counts=counts)
        return sums[:, : gradient.width]

    def norms(self, gradient: Gradient, starts: Sequence[int]) -> tuple[Array, Array]:
        operands, counts = _gradient_operands(gradient)
        types = [jax.ShapeDtypeStruct((len(starts),), x) for x in (COMPUTE_DTYPE, jnp.int32)]
        call = jax.ffi.ffi_call("sparse_nnx_norms", types)
        squares, rows = call(*operands, counts=counts, starts=np.array(starts, np.int32))
        return squares, rows

    def update(self, arrays: Sequence[Stored], update: Update) -> Arrays:
        if (usual := update.without_own_steps()) is not None and update.has_new_rows is not True:
            # One of the two calls returns at once, and most tables never pay for the slot.
            arrays = [*super().update(arrays[:-1], usual), arrays[-1]]
            enabled = jnp.logical_and(update.enabled, update.has_new_rows)
            update = dataclasses.replace(update, enabled=enabled)
        return super().update(arrays, update)

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return assemble(program) is not None

    def run(self, arrays: Sequence[Stored], update: Update, program: Program) -> Arrays:
        code, rule = assemble(program), update.rule
        assert code is not None
        operands, counts = _gradient_operands(update.gradient)
        call = jax.ffi.ffi_call(
            "sparse_nnx_update",
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays],
            input_output_aliases={i + 2: i for i in range(len(arrays))},
        )
        updated = call(
            jnp.asarray(update.enabled),
            update.scalar_words(program),
            *arrays,
            *operands,
            counts=counts,
            stride=np.int64(update.storage.stride),
            width=np.int64(rule.width),
            per_row=np.array([spec.per_row for spec in rule.array_specs], np.int32),
            code=code.words,
            outputs=code.outputs,
            registers=np.int64(code.registers),
        )
        return tuple(updated)
