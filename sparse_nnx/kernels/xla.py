"""The reference backend, in plain JAX. It runs on every platform, and is the default on GPUs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sparse_nnx import _compat
from sparse_nnx._arrays import sum_segments
from sparse_nnx._types import COMPUTE_DTYPE, Packed, RowIndices, Rows, Stored
from sparse_nnx.kernels.adapter import EntriesBackend, TpuSuitedBackend
from sparse_nnx.kernels.backend import Result
from sparse_nnx.kernels.entries import Entries
from sparse_nnx.kernels.update import Gradient
from sparse_nnx.storage.array import BFLOAT16, Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantize


def pool(rows: Array, entries: Entries) -> Array:
    """Sums `rows`, one for each entry, over each bag."""
    if entries.weights is not None:
        rows = rows * entries.weights[..., None]
    rows = jnp.where(entries.rows[..., None] >= 0, rows, 0.0)
    if entries.bags is None:
        return rows.sum(axis=1)
    return sum_segments(rows, entries.bags, entries.count)


@dataclasses.dataclass(frozen=True)
class XlaBackend(EntriesBackend):
    """Sorts, gathers and scatters.

    Attributes:
      weak_barriers: the compiler fuses across an optimization barrier, though not a conditional.
      casts_bfloat16: the compiler scatters into a bfloat16 array by casting all of it.
    """

    weak_barriers: bool = False
    casts_bfloat16: bool = False

    @classmethod
    def for_platform(cls, platform: str) -> "XlaBackend":
        if platform == "tpu":
            return XlaOnTpuBackend()
        casts = platform == "cpu" and _compat.casts_bfloat16_on_cpu()
        return cls(_compat.fuses_across_barriers(platform), casts)

    def finished(self, rows: Array, read: Callable[[], Result]) -> Result:
        if not self.weak_barriers:
            return super().finished(rows, read)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(read))
        return jax.lax.cond((rows >= 0).any(), read, lambda: nothing)

    def write_packed(
        self, stored: Stored, storage: Storage, rows: RowIndices, new: Packed
    ) -> Stored:
        if not (self.casts_bfloat16 and stored.dtype == BFLOAT16):
            return super().write_packed(stored, storage, rows, new)
        # As integers the array is copied instead of cast, which keeps the bits of every NaN.
        bits = super().write_packed(stored.view("uint16"), storage, rows, new.view("uint16"))
        return bits.view(BFLOAT16)

    def take(self, stored: Stored, storage: Storage, rows: RowIndices) -> Array:
        return storage.unpack(self.read_packed(stored, storage, rows)).astype(COMPUTE_DTYPE)

    def pool_groups(
        self,
        stored: Stored,
        storage: Storage,
        groups: Sequence[Entries],
        quantization: QuantizationConfig | None = None,
    ) -> list[Rows]:
        def read(group: Entries) -> Array:
            return pool(quantize(self.take(stored, storage, group.rows), quantization), group)

        return [self.finished(group.rows, functools.partial(read, group)) for group in groups]

    def sum_runs(self, gradient: Gradient) -> Rows:
        targets, bags, weights, _ = gradient.entries
        rows = gradient.joined_values().at[bags].get(mode="promise_in_bounds")
        count = len(targets)
        return pool(rows, Entries(targets, weights, targets % count, count))

    def scatter_add(self, stored: Stored, storage: Storage, gradient: Gradient) -> Stored:
        # On a GPU `merge` adds by atomics, so the last bits may differ from run to run.
        rows, sums = self.merge(gradient)
        return self.put(stored, storage, rows, self.take(stored, storage, rows) + sums)

    def put(self, stored: Stored, storage: Storage, rows: RowIndices, new: Rows) -> Stored:
        return self.write_packed(stored, storage, rows, new.astype(storage.dtype))


class XlaOnTpuBackend(XlaBackend, TpuSuitedBackend):
    """The same, in the operations that suit a TPU."""
