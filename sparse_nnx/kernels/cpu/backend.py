"""Calls the C++ kernels. src/handlers.cc describes their operands."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, Arrays, Count, Flag, Packed, RowIndices, Stored
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.kernels.backend import Backend, Groups, Values
from sparse_nnx.kernels.cpu.assemble import assemble
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantization_step

_FORMATS = ("float32", "bfloat16", "int8", "int4")  # As `Format` in src/kernels.h.


def _operands(groups: Groups) -> tuple[list[Array], np.ndarray]:
    """The groups' arrays, and the `Description` of each, as src/operands.h reads them."""
    operands = [x for g in groups for x in (g.rows, g.weights, g.bags) if x is not None]
    described = [
        (
            (g.weights is not None) + 2 * (g.bags is not None),
            g.count,
            *((0, -1) if g.table is None else (g.table.offset, g.table.rows)),
        )
        for g in groups
    ]
    return operands, np.array(described, np.int32).ravel()


def _gradients(groups: Groups, values: Values) -> tuple[list[Array], np.ndarray]:
    """The sorted entries and the values, and each group's number of bags."""
    (operands, described), size = _operands(groups), sum(g.rows.size for g in groups)
    types = [
        jax.ShapeDtypeStruct((size, 2), jnp.uint32),
        jax.ShapeDtypeStruct((size * any(g.weights is not None for g in groups),), COMPUTE_DTYPE),
        jax.ShapeDtypeStruct((), jnp.int32),
    ]
    entries = jax.ffi.ffi_call("sparse_nnx_sort", types)(*operands, groups=described)
    padded = [pad_to(x, (len(x), Storage.padded_width(x.shape[1]))) for x in values]
    return [*entries, *padded], np.array([g.count for g in groups], np.int32)


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    """Each operation is one call, whatever the number of groups."""

    ignores_shapes = takes_ids = True

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[Array]:
        operands, described = _operands(groups)
        types = [
            jax.ShapeDtypeStruct((g.count, Storage.padded_width(storage.width)), COMPUTE_DTYPE)
            for g in groups
        ]
        levels = []
        if quantization is not None:
            step = quantization_step(quantization)
            levels = [quantization.min_value, quantization.max_value, step, 1 / step]
        pooled = jax.ffi.ffi_call("sparse_nnx_gather", types)(
            stored,
            *operands,
            groups=described,
            stride=np.int64(storage.stride),
            format=np.int32(_FORMATS.index(storage.kind)),
            levels=np.array(levels, np.float32),
        )
        return [x[:, : storage.width] for x in pooled]

    def count(self, batches: Sequence[Batch]) -> Array:
        groups = [Entries(x.ids, None, None, x.ids.size, x.table) for x in batches]
        check_size(sum(group.count for group in groups))
        (operands, described), shape = _operands(groups), (len(batches), 2)
        call = jax.ffi.ffi_call("sparse_nnx_count", jax.ShapeDtypeStruct(shape, jnp.int32))
        return call(*operands, groups=described)

    def read_packed(self, stored: Stored, storage: Storage, rows: RowIndices) -> Packed:
        result = jax.ShapeDtypeStruct(
            storage.decoded_shape(len(rows), storage.stride), stored.dtype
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

    def probe(
        self, stored: Stored, storage: Storage, rows: Array, keys: Keys, now: Count | None = None
    ) -> tuple[Stored, Array]:
        states, operands = jax.ShapeDtypeStruct(keys.shape, jnp.int32), (rows, keys.low, keys.high)
        if now is None:
            return stored, jax.ffi.ffi_call("sparse_nnx_probe", states)(stored, *operands)
        results = states, jax.ShapeDtypeStruct(stored.shape, stored.dtype)
        call = jax.ffi.ffi_call("sparse_nnx_probe", results, input_output_aliases={0: 1})
        found, stored = call(stored, *operands, now)
        return stored, found

    def merge(self, groups: Groups, values: Values) -> tuple[Array, Array]:
        operands, counts = _gradients(groups, values)
        count, width = sum(group.rows.size for group in groups), values[0].shape[1]
        types = [
            jax.ShapeDtypeStruct((count,), jnp.int32),
            jax.ShapeDtypeStruct((count, Storage.padded_width(width)), COMPUTE_DTYPE),
        ]
        rows, sums = jax.ffi.ffi_call("sparse_nnx_merge", types)(*operands, counts=counts)
        return rows, sums[:, :width]

    def norms(self, groups: Groups, values: Values, starts: Sequence[int]) -> tuple[Array, Array]:
        operands, counts = _gradients(groups, values)
        types = [jax.ShapeDtypeStruct((len(starts),), x) for x in (COMPUTE_DTYPE, jnp.int32)]
        call = jax.ffi.ffi_call("sparse_nnx_norms", types)
        squares, rows = call(*operands, counts=counts, starts=np.array(starts, np.int32))
        return squares, rows

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return assemble(program) is not None

    def run(
        self,
        arrays: Sequence[Stored],
        storage: Storage,
        groups: Groups,
        values: Values,
        rule: Rule,
        program: Program,
        words: Array,
        enabled: Flag,
    ) -> Arrays:
        code = assemble(program)
        assert code is not None
        operands, counts = _gradients(groups, values)
        call = jax.ffi.ffi_call(
            "sparse_nnx_update",
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays],
            input_output_aliases={i + 2: i for i in range(len(arrays))},
        )
        updated = call(
            jnp.asarray(enabled),
            words,
            *arrays,
            *operands,
            counts=counts,
            stride=np.int64(storage.stride),
            width=np.int64(rule.width),
            per_row=np.array([spec.per_row for spec in rule.array_specs], np.int32),
            code=code.words,
            outputs=code.outputs,
            registers=np.int64(code.registers),
        )
        return tuple(updated)
