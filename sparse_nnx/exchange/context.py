"""What an operation on a stack knows once it is lowered: its kernels, mesh and collectives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Shaped

from sparse_nnx._types import Count, PyTree
from sparse_nnx.kernels.backend import Backend
from sparse_nnx.storage.stack import Stack, count_shards

Result = TypeVar("Result")

# Inside a user's shard_map, a collective's result is typed as varying, which every loop and kernel
# after it would then have to declare. The stack's primitives state their own types, so their
# lowerings drop these.
_untyped_p = core.Primitive("sparse_nnx_untyped")
_untyped_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_untyped_p, lambda _, x: [x])


@dataclasses.dataclass(frozen=True)
class Context:
    """The stack that an operation is being lowered for, and the devices that will run it.

    Attributes:
      kernels: the backend for the platform being compiled for.
      replicas: the mesh axes over which the batch is split and the table is not.
      batch_axes: how many the stored arrays have. `kernels` then work on one member of them.
    """

    stack: Stack
    kernels: Backend
    mesh: AbstractMesh
    replicas: tuple[str, ...]
    batch_axes: int = 0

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
        """`collective(x, axes)`, which must do nothing where there is only one device."""
        axes = tuple(axis for axis in axes if self.mesh.shape[axis] > 1)
        return jax.tree.map(_untyped_p.bind, collective(x, axes, **options)) if axes else x

    def swap(self, x: Shaped[Array, "shards ..."]) -> Shaped[Array, "shards ..."]:
        """Sends `x[i]` to shard `i`, and returns what each shard sent here."""
        return self.over(jax.lax.all_to_all, x, self.stack.axes, split_axis=0, concat_axis=0)
