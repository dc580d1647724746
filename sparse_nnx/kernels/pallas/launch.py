"""Describes a TensorCore, and launches a kernel on it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from sparse_nnx._types import PyTree

_MIB = 2**20
UNLOWERED = frozenset({"expm1"})
"""The operations of a rule's program that Mosaic lacks."""


def result_type(shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result, complete enough for use inside `shard_map`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


def too_old() -> str | None:
    """Why the chip that is being compiled for can't run the kernels, if it can't."""
    if pltpu.is_tpu_device() and (generation := pltpu.get_tpu_info().generation) < 4:
        return f"needs a TPU v4 or later, since a v{generation} can't DMA a single line"
    return None


def too_wide(width: int) -> ValueError:
    return ValueError(
        f"Rows of {width} columns are too wide for this TPU's vector memory. Split the table by "
        "columns, or pass backend='xla'."
    )


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Launches kernels within one chip's memory. The defaults suit the chip with the least.

    Attributes:
      vmem_bytes, smem_bytes: what a kernel may use on each core.
      unroll: the steps in one iteration of a loop over entries.
      interpret: `True` or `InterpretParams` runs the kernels on the host.
    """

    vmem_bytes: int = 16 * _MIB
    smem_bytes: int = _MIB
    unroll: int = 16
    interpret: bool | pltpu.InterpretParams = False

    @staticmethod
    def memory_of_current_chip() -> dict[str, Any]:
        """The memory limits of the chip being compiled for, or the defaults if none is named."""
        if not pltpu.is_tpu_device():
            return {}
        chip = pltpu.get_tpu_info()
        # XLA keeps its own operands in VMEM too, so the kernels claim a quarter.
        return {"vmem_bytes": chip.vmem_capacity_bytes // 4, "smem_bytes": chip.smem_capacity_bytes}

    def launch(
        self,
        kernel: Callable[..., None],
        name: str,
        scalars: Sequence[Array],
        inputs: Sequence[Array],
        aliased: Sequence[Array],
        extra: Sequence[jax.ShapeDtypeStruct],
        scratch: PyTree,
        cost: pl.CostEstimate,
        cores: int | None = None,
    ) -> list[Array]:
        """Runs a kernel once, or once on each of `cores`.

        `scalars` are put in SMEM, and all other operands stay in HBM. `aliased` are updated in
        place, and `extra` are further results.
        """
        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        results = [*(result_type(x.shape, x.dtype) for x in aliased), *extra]
        first = len(scalars) + len(inputs)
        with jax.enable_x64(False):  # Mosaic has no 64-bit types.
            return pl.pallas_call(
                kernel,
                name=name,
                grid=(cores,) if cores else (),
                out_shape=results,
                in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)] * len(scalars)
                + [in_hbm] * (len(inputs) + len(aliased)),
                out_specs=[in_hbm] * len(results),
                scratch_shapes=scratch,
                input_output_aliases={first + i: i for i in range(len(aliased))},
                # Every row was checked against its table before it became an entry.
                compiler_params=pltpu.CompilerParams(
                    dimension_semantics=("parallel",) if cores else None,
                    disable_bounds_checks=True,
                    vmem_limit_bytes=self.vmem_bytes,
                ),
                cost_estimate=cost,
                interpret=self.interpret,
            )(*scalars, *inputs, *aliased)
