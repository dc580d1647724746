"""Runs an operation on several stacks as one primitive, so that they share their collectives."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, PyTree
from sparse_nnx.exchange.context import Context
from sparse_nnx.ops.operation import BatchDims, Operation, Tangent
from sparse_nnx.storage.stack import Stack


def _sharing_key(stack: Stack, operands: Sequence[PyTree]) -> Hashable | None:
    """Equal for the calls that can share an exchange, and `None` for one that has none."""
    first = jax.tree.leaves(operands)[0]
    mesh = _meshes.mesh_of(operands) if stack.mesh is None else stack.mesh
    if mesh.size <= 1 or stack.storage.batch_shape(first):
        return None
    # Frozen stacks stay apart: a lookup's ids then travel with just those of its update.
    split = _meshes.varying(first), _meshes.varying(operands[1])
    return stack.mesh, stack.axes, stack.optimizer is None, split


def for_one_stack(lower: Callable[..., Sequence[PyTree]]) -> Callable[..., PyTree]:
    """Adapts a lowering that takes several stacks into one that takes a single stack."""
    return lambda context, *operands, **static: lower([context], [operands], **static)[0]


class JointOperation:
    """Called as `joint(stacks, operands of each, **static)`, it gives the results of each.

    Args:
      single: the operation on one stack. Its second operand must hold the ids. Under `vmap`, and
        for derivatives, each stack goes through this by itself.
      lower: `(contexts, operands of each, **static) -> results of each`.
    """

    def __init__(self, single: Operation, lower: Callable[..., Sequence[PyTree]]) -> None:
        def types(
            _: Stack, *each: Sequence[PyTree], stacks: Sequence[Stack], **static: Any
        ) -> list[Aval]:
            return [
                x
                for stack, own in zip(stacks, each, strict=True)
                for x in single.types(stack, *own, **static)
            ]

        def lower_all(
            context: Context, *each: Sequence[PyTree], stacks: Sequence[Stack], **static: Any
        ) -> PyTree:
            contexts = [*map(context.for_stack, stacks)]
            results: dict[int, PyTree] = {}
            for has_fixed_shapes in (False, True):  # Those kernels have an exchange of their own.
                if group := [
                    i
                    for i, x in enumerate(contexts)
                    if x.backend.has_fixed_shapes == has_fixed_shapes
                ]:
                    found = lower([contexts[i] for i in group], [each[i] for i in group], **static)
                    results |= dict(zip(group, found, strict=True))
            return results

        self._single, self._joint = single, Operation(f"joint_{single.name}", types, lower_all)
        self.primitive = self._joint.primitive
        batching.primitive_batchers[self.primitive] = self._batch
        ad.primitive_jvps[self.primitive] = self._jvp

    def __call__(
        self, stacks: Sequence[Stack], each: Sequence[Sequence[PyTree]], **static: Any
    ) -> list[list[Array]]:
        groups: dict[Hashable, list[int]] = {}
        for i, key in enumerate(map(_sharing_key, stacks, each)):
            groups.setdefault(i if key is None else key, []).append(i)
        results = {}
        for group in groups.values():
            own, operands = tuple(stacks[i] for i in group), [each[i] for i in group]
            with jax.named_scope(f"{self._single.name}[{'+'.join(stack.label for stack in own)}]"):
                if len(group) == 1:
                    results[group[0]] = self._single(own[0], *operands[0], **static)
                    continue
                flat = iter(self._joint(own[0], *operands, stacks=own, **static))
            for i in group:
                types = self._single.types(stacks[i], *jax.tree.map(jax.typeof, each[i]), **static)
                results[i] = [next(flat) for _ in types]
        return [results[i] for i in range(len(stacks))]

    def calls_in(self, eqn: core.JaxprEqn) -> list[tuple[Stack, Sequence[PyTree]]]:
        """Each stack that an equation runs this operation on, with its operands' variables."""
        if eqn.primitive not in (self.primitive, self._single.primitive):
            return []
        operands = eqn.params["tree"].unflatten(eqn.invars)
        if eqn.primitive is self.primitive:
            return list(zip(eqn.params["stacks"], operands, strict=True))
        return [(eqn.params["stack"], operands)]

    def _batch(
        self,
        flat: Sequence[Array],
        dims: BatchDims,
        stack: Stack,
        stacks: Sequence[Stack],
        tree: PyTreeDef,
        **static: Any,
    ) -> tuple[list[Array], BatchDims]:
        def apart(*flat: Array) -> list[Array]:
            pairs = zip(stacks, tree.unflatten(flat), strict=True)
            return [x for stack, own in pairs for x in self._single(stack, *own, **static)]

        results = jax.vmap(apart, tuple(dims))(*flat)
        return results, [0] * len(results)

    def _jvp(
        self,
        primals: Sequence[Array],
        tangents: Sequence[Tangent],
        stack: Stack,
        stacks: Sequence[Stack],
        tree: PyTreeDef,
        **static: Any,
    ) -> tuple[list[Array], list[Tangent]]:
        changes, first = [], 0
        for own, operands in zip(stacks, tree.children(), strict=True):
            part = slice(first, first := first + operands.num_leaves)
            rule = ad.primitive_jvps[self._single.primitive]
            changes += rule(primals[part], tangents[part], stack=own, tree=operands, **static)[1]
        return self.primitive.bind(
            *primals, stack=stack, stacks=stacks, tree=tree, **static
        ), changes
