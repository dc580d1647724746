"""Runs a kernel body on every subcore, or on the host in their place.

Pallas's interpreters can't run indirect DMA. So a body is `body(worker, launcher, *refs)`, and
moves rows through its launcher, which on the host copies them one by one.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from sparse_nnx._types import PyTree
from sparse_nnx.kernels.pallas.dma import Ref
from sparse_nnx.kernels.pallas.launch import result_type
from sparse_nnx.storage.array import LANES

Arrays = Sequence[Array]


def can_skip(width: int) -> bool:
    """Whether indirect DMA can pass over an index of -1. For rows wider than a tile it can't."""
    return width <= LANES


@dataclasses.dataclass(frozen=True)
class Launcher(abc.ABC):
    """`workers` subcores, each with vectors of `lanes` words and `memory` bytes."""

    workers: int
    lanes: int
    memory: int

    @abc.abstractmethod
    def move_rows(self, array: Ref, rows: Ref, buffer: Ref, write: bool) -> None:
        """Copies between `array[rows[i]]` and `buffer[i]`. See `can_skip` for rows of -1."""

    @abc.abstractmethod
    def __call__(
        self,
        body: Callable[..., None],
        inputs: Arrays,
        updated: Arrays,
        scratch: PyTree,
        **labels: Any,
    ) -> list[Array]:
        """Runs `body(worker, self, inputs, updated, scratch)`, and returns the updated arrays."""


@dataclasses.dataclass(frozen=True)
class OnChip(Launcher):
    """The SparseCores of the chip being compiled for."""

    def move_rows(self, array: Ref, rows: Ref, buffer: Ref, write: bool) -> None:
        indices = plsc.Indices(rows, ignored_value=-1) if can_skip(array.shape[1]) else rows
        ends = array.at[indices], buffer
        pltpu.sync_copy(ends[write], ends[not write])

    def __call__(
        self,
        body: Callable[..., None],
        inputs: Arrays,
        updated: Arrays,
        scratch: PyTree,
        **labels: Any,
    ) -> list[Array]:
        mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
        # Narrow rows are addressed in untiled memory, which is what a stack's lines amount to.
        params = pltpu.CompilerParams(use_tc_tiling_on_sc=updated[0].shape[1] >= LANES)

        def launch(refs: PyTree) -> None:
            @pl.kernel(mesh=mesh, scratch_types=[scratch], compiler_params=params, **labels)
            def kernel(scratch: PyTree) -> None:
                body(jax.lax.axis_index(("core", "subcore")), self, *refs, scratch)

            kernel()

        with jax.enable_x64(False):
            return pl.run_state(launch)((list(inputs), list(updated)))[1]


@dataclasses.dataclass(frozen=True)
class OnHost(Launcher):
    """Checks a body's indexing and arithmetic, but not a SparseCore's memory ordering."""

    interpret: bool | pltpu.InterpretParams = True

    def move_rows(self, array: Ref, rows: Ref, buffer: Ref, write: bool) -> None:
        @pl.loop(0, rows.shape[0])
        def _(i: Array) -> None:
            row = rows[i]
            ends = array.at[pl.ds(row, 1)], buffer.at[pl.ds(i, 1)]
            pl.when((row >= 0) | (not can_skip(array.shape[1])))(
                lambda: pltpu.sync_copy(ends[write], ends[not write])
            )

    def __call__(
        self,
        body: Callable[..., None],
        inputs: Arrays,
        updated: Arrays,
        scratch: PyTree,
        **labels: Any,
    ) -> list[Array]:
        def kernel(*refs: Ref) -> None:
            body(
                pl.program_id(0), self, refs[: len(inputs)], refs[-1 - len(updated) : -1], refs[-1]
            )

        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        return pl.pallas_call(
            kernel,
            grid=(self.workers,),
            out_shape=[result_type(x.shape) for x in updated],
            in_specs=[in_hbm] * (len(inputs) + len(updated)),
            out_specs=[in_hbm] * len(updated),
            scratch_shapes=[scratch],
            input_output_aliases={len(inputs) + i: i for i in range(len(updated))},
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
            interpret=self.interpret,
            **labels,
        )(*inputs, *updated)
