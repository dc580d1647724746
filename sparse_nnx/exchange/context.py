"""What an operation on a stack knows once it is lowered: its kernels, mesh and collectives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Int32, Shaped

from sparse_nnx._types import BackendName, Count, PyTree
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.kernels.member import MemberBackend
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.storage.stack import Stack, count_shards

Result = TypeVar("Result")

# Inside a user's shard_map, a collective's result is typed as varying, which every loop and kernel
# after it would then have to declare. The stack's primitives state their own types, so their
# lowerings drop these.
_untyped_p = core.Primitive("sparse_nnx_untyped")
_untyped_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_untyped_p, lambda _, x: [x])


def backend_name(stack: Stack, is_exported: bool) -> BackendName:
    """The backend to ask for. In `jax.export`, `"auto"` gives plain StableHLO where it can."""
    return "xla" if is_exported and stack.backend == "auto" and not stack.on_host else stack.backend


@dataclasses.dataclass(frozen=True)
class Context:
    """The stack that an operation is being lowered for, and the devices that will run it.

    Attributes:
      platform: what is being compiled for.
      kernels: the backend for that platform.
      replicas: the mesh axes over which the batch is split and the table is not.
      batch_axes: how many the stored arrays have. `kernels` then work on one member of them.
    """

    stack: Stack
    platform: str
    kernels: Backend
    mesh: AbstractMesh
    replicas: tuple[str, ...]
    batch_axes: int = 0
    is_exported: bool = False

    def for_stack(self, stack: Stack) -> "Context":
        """The context of another stack on the same devices."""
        kernels = get_backend(backend_name(stack, self.is_exported), self.platform, stack)
        return dataclasses.replace(self, stack=stack, kernels=kernels)

    @property
    def backend(self) -> Backend:
        """The kernels themselves, also where `kernels` wraps them for a member of an ensemble."""
        return self.kernels.kernels if isinstance(self.kernels, MemberBackend) else self.kernels

    @property
    def stored_spec(self) -> PartitionSpec:
        """How the stack's arrays are split."""
        return self.stack.batched_spec(self.batch_axes)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes over which the batch is split."""
        return tuple(a for a in self.mesh.axis_names if a in self.stack.axes + self.replicas)

    @property
    def splits_batch(self) -> bool:
        """Whether operands are global arrays, which `per_device` splits."""
        return not self.mesh.manual_axes and self.mesh.size > 1

    @property
    def devices(self) -> int:
        """How many devices share the batch."""
        return count_shards(self.mesh, self.axes)

    @property
    def copies(self) -> int:
        """How many devices hold each shard."""
        return count_shards(self.mesh, self.replicas)

    @property
    def batch_spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    def per_device(
        self, function: Callable[..., Result], in_specs: PyTree, out_specs: PyTree
    ) -> Callable[..., Result]:
        """`function`, run on each device's share of the operands."""
        if self.mesh.size <= 1 or self.mesh.are_all_axes_manual:
            return function
        if not self.splits_batch:  # The user's shard_map has split them, over some of the axes.
            in_specs = out_specs = PartitionSpec()
        return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def index(self, axes: tuple[str, ...]) -> Count:
        """This device's position along `axes`."""
        if count_shards(self.mesh, axes) == 1:
            return jnp.int32(0)
        return _untyped_p.bind(jax.lax.axis_index(axes))

    def over(
        self, collective: Callable[..., Result], x: Result, axes: Sequence[str], **options: object
    ) -> Result:
        """Runs `collective(x, axes)` over those of the axes that have more than one device."""
        axes = tuple(axis for axis in axes if self.mesh.shape[axis] > 1)
        return jax.tree.map(_untyped_p.bind, collective(x, axes, **options)) if axes else x

    def swap(self, x: Shaped[Array, "shards ..."]) -> Shaped[Array, "shards ..."]:
        """Sends `x[i]` to shard `i`, and returns what each shard sent here."""
        return self.over(jax.lax.all_to_all, x, self.stack.axes, split_axis=0, concat_axis=0)

    def from_shards(self, x: Shaped[Array, "n ..."]) -> Shaped[Array, "shards*n ..."]:
        """All-gathers `x` across the shards in this replica of the stack, joined on axis 0."""
        return self.over(jax.lax.all_gather, x, self.stack.axes, tiled=True)

    def from_copies(self, x: Shaped[Array, "n ..."]) -> Shaped[Array, "copies*n ..."]:
        """All-gathers `x` across the replicas of this shard, concatenated on axis 0."""
        return self.over(jax.lax.all_gather, x, self.replicas, tiled=True)

    def batch_positions(self) -> Int32[np.ndarray, "copies shards"]:
        """Which part of the batch each device has, by its copy of the stack and its shard."""
        parts = np.arange(self.devices, dtype=np.int32).reshape(
            [self.mesh.shape[a] for a in self.axes]
        )
        order = [self.axes.index(axis) for axis in (*self.replicas, *self.stack.axes)]
        return parts.transpose(order).reshape(self.copies, self.stack.shards)
