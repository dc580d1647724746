"""Prepares entries for the CUDA kernels. src/sums.cuh describes their operands."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import pad_to
from sparse_nnx._types import COMPUTE_DTYPE, Arrays, Flag, Rows, Stored
from sparse_nnx.kernels.backend import Backend, Groups, Values
from sparse_nnx.kernels.cuda import launcher, nvrtc, source
from sparse_nnx.kernels.cuda.source import Shape
from sparse_nnx.kernels.entries import join, only_if, sort_by_key, split
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.quantization import QuantizationConfig

_CHUNK = 64  # Equals kChunk in src/sums.cuh.
_CHUNKS_FOR_A_LEVEL = 4  # Fewer are not worth a launch.


def _bag_starts(groups: Groups) -> Array:
    """Where each bag of `join(groups)` starts, and then where the last ends."""
    *firsts, size = itertools.accumulate((group.rows.size for group in groups), initial=0)
    starts = []
    for group, first in zip(groups, firsts, strict=True):
        bags = jnp.arange(group.count, dtype=jnp.int32)
        if group.bags is None:
            starts.append(first + bags * group.rows.shape[1])
        else:
            starts.append(first + jnp.searchsorted(group.bags, bags, method="scan_unrolled"))
    return jnp.concatenate([*starts, jnp.array([size])], dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class CudaBackend(Backend):
    """Each operation is one kernel, after those that sum long runs, whatever the number of groups.

    Attributes:
      compile: turns a kernel's text into what the driver loads.
    """

    compile: Callable[[str], bytes] = nvrtc.for_attached_cards

    ignores_shapes = True

    def _launch(
        self,
        kernel: str,
        shape: Shape,
        teams: int,
        levels: int,
        operands: Sequence[Array],
        updated: Sequence[Stored] = (),
        rule: str = "",
    ) -> Sequence[Array]:
        """Without arrays to update, the result is a row for each team."""
        result = None if updated else jax.ShapeDtypeStruct((teams, shape.padded), COMPUTE_DTYPE)
        text = shape.text(kernel, len(operands) + (2 * len(updated) or 1), levels, rule)
        name, image = f"sparse_nnx_{kernel}", self.compile(text)
        return launcher.launch(name, image, teams, shape.lanes, operands, result, updated)

    def _partials(self, shape: Shape, operands: Sequence[Array], longest: int) -> list[Array]:
        """The levels of partial sums that runs of up to `longest` entries need."""
        levels: list[Array] = []
        while longest >= _CHUNKS_FOR_A_LEVEL * (span := _CHUNK ** (len(levels) + 1)):
            chunks = len(operands[1]) // span
            levels += self._launch("partials", shape, chunks, len(levels), [*operands, *levels])
        return levels

    def gather(
        self,
        stored: Stored,
        storage: Storage,
        groups: Groups,
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        entries, longest = join(groups), max(group.rows.shape[-1] for group in groups)
        rows, weights = entries.rows, entries.weights
        shape = Shape(storage, storage.width, True, weights is not None, False, quantization)
        # An operand that a kernel does not read is one that exists anyway.
        keys = entries.bag_of_entry() if longest >= _CHUNKS_FOR_A_LEVEL * _CHUNK else rows
        operands = [stored, keys, rows, rows if weights is None else weights, rows]
        partials = self._partials(shape, operands, longest)
        operands += [*partials, _bag_starts(groups)]
        (pooled,) = self._launch("gather", shape, entries.count, len(partials), operands)
        return split(pooled[:, : storage.width], groups)

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return source.can_express(program)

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
        entries, gradients = join(groups), jnp.concatenate(values)
        size, bags, weights = len(entries.rows), entries.bag_of_entry(), entries.weights
        shape = Shape(storage, rule.width, False, weights is not None, weights is not None)
        # XLA uses CUB's radix sort for one payload only, so weights are reached by position.
        payload = bags if weights is None else jnp.arange(size, dtype=jnp.int32)
        rows, moved = sort_by_key(entries.rows, [payload], stable=True)
        operands = [pad_to(gradients, (len(gradients), shape.padded)), only_if(enabled, rows)]
        operands += [moved] * 3 if weights is None else [bags, weights, moved]
        partials = self._partials(shape, operands, size)
        code = source.rule_code(program, rule, storage)
        operands += [*partials, words]
        return tuple(self._launch("update", shape, size, len(partials), operands, arrays, code))
