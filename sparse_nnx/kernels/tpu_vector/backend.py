"""Chooses among the kernels, sizes their blocks and launches them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from sparse_nnx._arrays import pad_to, round_up
from sparse_nnx._types import COMPUTE_DTYPE, Arrays, PyTree, Rows, Stored
from sparse_nnx.kernels.adapter import TpuSuitedBackend
from sparse_nnx.kernels.backend import put_scalars, take_scalars
from sparse_nnx.kernels.entries import Entries, join, only_if, run_starts, sort_by_row, split
from sparse_nnx.kernels.pallas.launch import UNLOWERED, Launcher, result_type, too_wide
from sparse_nnx.kernels.program import Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.kernels.tpu_vector import blocks, gather, words
from sparse_nnx.kernels.tpu_vector.blocks import SUBLANES, Blocks, Plan
from sparse_nnx.kernels.tpu_vector.pipeline import RING, Buffers, ring
from sparse_nnx.kernels.tpu_vector.runs import Sums
from sparse_nnx.kernels.tpu_vector.update import UpdateBuffers, update_kernel
from sparse_nnx.kernels.update import Update
from sparse_nnx.storage.array import BFLOAT16, FLOAT32, LANES, Storage
from sparse_nnx.storage.quantization import QuantizationConfig

_SLAB_BLOCKS = 4  # A block of slabs needs no rolls, so it may be this many times as large.
_LINES_AN_ENTRY = 8  # Sources, columns, sums, and values that the compiler spills.


def _padding_last(entries: Entries) -> Entries:
    """Moves padding that lies among the ids to the end, so that it costs no DMA."""

    def sort() -> Entries:
        payload, structure = jax.tree.flatten(entries)
        key = (entries.rows < 0).astype(jnp.int32)
        return jax.tree.unflatten(structure, jax.lax.sort([key, *payload], is_stable=True)[1:])

    has_gaps = ((entries.rows[:-1] < 0) & (entries.rows[1:] >= 0)).any()
    return jax.lax.cond(has_gaps, sort, lambda: entries)


@dataclasses.dataclass(frozen=True)
class TpuVectorBackend(Launcher, TpuSuitedBackend):
    """The TensorCore kernels.

    Attributes:
      cores: 1 or 2.
      block: the entries in a block of runs, a power of two, unless memory allows only fewer.
    """

    cores: int = 1
    block: int = 256

    @classmethod
    def for_current_chip(cls) -> "TpuVectorBackend":
        cores = min(2, pltpu.get_tpu_info().num_cores) if pltpu.is_tpu_device() else 1
        return cls(**cls.memory_of_current_chip(), cores=cores)

    @classmethod
    def on_host(cls) -> "TpuVectorBackend":
        return cls(unroll=1, interpret=True, block=16)  # Small blocks compile sooner there.

    def _fitting(self, wanted: int, storage: Storage, buffers: int) -> int:
        """The largest block, up to `wanted`, whose buffers of lines fit VMEM."""
        most = self.vmem_bytes // (
            4 * storage.line_width * words.planes(storage) * (_LINES_AN_ENTRY + buffers)
        )
        if most < min(wanted, LANES):  # Only whole tiles can be transposed.
            raise too_wide(storage.width)
        return min(wanted, 1 << (most.bit_length() - 1))

    def _stream(
        self,
        kernel: Callable[..., None],
        name: str,
        plan: Plan,
        entries: Blocks,
        source: Array,
        scratch: Sequence[PyTree],
        scalars: Sequence[Array] = (),
        aliased: Sequence[Array] = (),
        extra: Sequence[jax.ShapeDtypeStruct] = (),
    ) -> list[Array]:
        elements = len(entries.fields) * plan.block * plan.storage.line_width
        moved = 4 * elements * (1 + 2 * len(aliased))
        return self.launch(
            kernel,
            f"sparse_nnx_vector_{name}",
            [*scalars, entries.bounds],
            [entries.records, entries.fields, source],
            aliased,
            extra,
            [Buffers.shapes(plan), *scratch],
            pl.CostEstimate(flops=8 * elements, transcendentals=0, bytes_accessed=moved),
            self.cores,
        )

    def _pool_slabs(self, stored: Stored, plan: Plan, entries: Entries) -> Rows:
        """`plan.block` is the most entries that a block may have."""
        length, width = entries.rows.shape[1], plan.sum_width
        fitting = plan.block // length // SUBLANES * SUBLANES
        bags = min(fitting, round_up(-(-entries.count // self.cores), SUBLANES))
        plan = dataclasses.replace(plan, block=round_up(bags * length, min(self.block, LANES)))
        (pooled,) = self._stream(
            functools.partial(gather.slab_kernel, plan, length),
            "gather_slabs",
            plan,
            blocks.of_slabs(plan, self.cores, bags, entries.rows, entries.weights),
            stored,
            [pltpu.VMEM((RING, bags, width), COMPUTE_DTYPE), pltpu.SemaphoreType.DMA((RING,))],
            extra=[result_type((round_up(entries.count, bags), width))],
        )
        return words.columns(plan.storage, pooled)

    def _pool_runs(self, stored: Stored, plan: Plan, entries: Entries) -> Rows:
        entries, storage = _padding_last(entries), plan.storage
        lines, parts = jnp.divmod(jnp.maximum(entries.rows, 0), storage.row_multiple)
        bags = jnp.where(entries.rows < 0, -1, entries.bag_of_entry())
        (pooled,) = self._stream(
            functools.partial(gather.run_kernel, plan),
            "gather_runs",
            plan,
            blocks.of_runs(plan, self.cores, lines, bags, parts, entries.weights).blocks,
            stored,
            [ring(plan), pltpu.SemaphoreType.DMA((RING,)), Sums.shapes(plan)],
            aliased=[jnp.zeros((entries.count, plan.sum_width), COMPUTE_DTYPE)],
        )
        return words.columns(storage, pooled)

    def pool_groups(
        self,
        stored: Stored,
        storage: Storage,
        groups: Sequence[Entries],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        if self.interpret and stored.dtype == BFLOAT16:
            stored = words.paired(stored)

        def plan(block: int, entries: Entries) -> Plan:
            return Plan(storage, block, self.unroll, entries.weights is not None, 0, quantization)

        def as_runs(chosen: Sequence[int]) -> dict[int, Rows]:
            if not (own := [groups[i] for i in chosen]):
                return {}
            entries, block = join(own), self._fitting(self.block, storage, RING)
            pooled = self._pool_runs(stored, plan(block, entries), entries)
            return dict(zip(chosen, split(pooled, own), strict=True))

        most = self._fitting(_SLAB_BLOCKS * self.block, storage, RING)
        alike: dict[tuple[int, bool], list[int]] = {}
        for i, group in enumerate(groups):
            if group.bags is None and SUBLANES * group.rows.shape[1] <= most:
                alike.setdefault((group.rows.shape[1], group.weights is None), []).append(i)

        def as_slabs() -> dict[int, Rows]:
            found: dict[int, Rows] = {}
            for chosen in alike.values():
                own = [groups[i] for i in chosen]
                fields = ((group.rows, group.weights) for group in own)
                rows, weights = jax.tree.map(lambda *xs: jnp.concatenate(xs), *fields)
                entries = Entries(rows, weights, None, len(rows))
                pooled = self._pool_slabs(stored, plan(most, entries), entries)
                found.update(zip(chosen, split(pooled, own), strict=True))
            return found

        padded = [i for chosen in alike.values() for i in chosen]
        if (size := sum(groups[i].rows.size for i in padded)) <= most:
            found = as_slabs()
        else:  # Slabs pay a DMA for each pad, and runs for none.
            real = sum((groups[i].rows >= 0).sum(dtype=jnp.int32) for i in padded)
            found = jax.lax.cond(real >= size // 2, as_slabs, lambda: as_runs(padded))
        found |= as_runs([i for i in range(len(groups)) if i not in found])
        return [found[i] for i in range(len(groups))]

    def fuses(self, program: Program, rule: Rule, storage: Storage) -> bool:
        return not program.vector_ops & UNLOWERED

    def run(self, arrays: Sequence[Stored], update: Update, program: Program) -> Arrays:
        storage = update.storage
        enabled = update.enabled
        gradients = update.gradient.joined_values()
        rows, bags, weights, entries = update.gradient.entries
        padded = pad_to(gradients, (len(gradients), storage.stride))
        gradients = jnp.tile(padded, (1, storage.rows_per_line))
        scalars = update.scalar_words(program)
        launch = functools.partial(
            self._update, update.storages, gradients, update.rule, program, scalars
        )
        if not update.seeds:
            return launch(None, arrays, only_if(enabled, rows), bags, weights)
        # Odd lines get the sign bit, which sorts them after the even ones and before padding.
        keys = only_if(enabled, entries.rows | (entries.rows // storage.rows_per_line << 31))
        keys, bags, weights = sort_by_row(entries.with_rows(keys))
        arrays = launch(0, arrays, jnp.maximum(keys, -1), bags, weights)
        odd = jnp.where(keys < -1, keys & (2**31 - 1), -1), bags, weights
        evens = (keys >= 0).sum(dtype=jnp.int32)
        return launch(1, arrays, *jax.tree.map(lambda x: jnp.roll(x, -evens), odd))

    def _update(
        self,
        storages: Sequence[Storage],
        gradients: Array,
        rule: Rule,
        program: Program,
        scalars: Array,
        half: int | None,
        arrays: Sequence[Stored],
        rows: Array,
        bags: Array,
        weights: Array | None,
    ) -> Arrays:
        """One launch, on sorted entries. `half` says which bfloat16 lines they are in."""
        storage = storages[0]
        are_copies = [bool(self.interpret) and x.dtype == BFLOAT16 for x in arrays]
        arrays = [
            words.paired(x) if is_copy else x for x, is_copy in zip(arrays, are_copies, strict=True)
        ]
        per_row, k = [spec.per_row for spec in rule.array_specs], storage.rows_per_line
        lines = [x for x, is_per_row in zip(arrays, per_row, strict=True) if not is_per_row]
        slots = [x for x, is_per_row in zip(arrays, per_row, strict=True) if is_per_row]
        block = self._fitting(self.block, storage, RING * len(lines) + 2 * (len(slots) + (k > 1)))
        fetched = dataclasses.replace(storage, dtype=FLOAT32)
        plan = Plan(fetched, block, self.unroll, weights is not None, len(slots))
        # The kernel sums these over each row's entries, so only the first brings its value.
        row_values = [jnp.where(run_starts(rows), take_scalars(x, rows), 0) for x in slots]
        runs = blocks.of_runs(
            plan, self.cores, bags, rows // k, rows % k, weights, row_values, [rows]
        )
        results = self._stream(
            functools.partial(update_kernel, plan, rule, program, half),
            f"update_{rule.name}",
            plan,
            runs.blocks,
            gradients,
            [UpdateBuffers.shapes(plan, [x for x in storages if not x.per_row])],
            [scalars],
            lines,
            [result_type((len(runs.ends), k, block), jnp.int32)] * len(slots),
        )
        new_lines, new_slots = iter(results), iter(results[len(lines) :])

        def updated(array: Stored, is_per_row: bool) -> Stored:
            if not is_per_row:
                return next(new_lines)
            rows, (block, run) = jnp.where(runs.targets < 0, -1, runs.extra[0]), runs.places()
            bits = next(new_slots).at[block, rows % k, run].get(mode="promise_in_bounds")
            return put_scalars(array, rows, jax.lax.bitcast_convert_type(bits, array.dtype))

        pairs = zip(map(updated, arrays, per_row), are_copies, strict=True)
        return tuple(words.unpaired(x) if is_copy else x for x, is_copy in pairs)
