"""The base class of tables, their optimizer states and their gradients."""

import jax
import numpy as np
from jax.sharding import Mesh

from sparse_nnx._types import PyTree
from sparse_nnx.kernels.host_memory import HOST
from sparse_nnx.tables.layout import Layout


class HasLayout:
    """The base of tables, their optimizer states and their gradients.

    Those classes are public, so their inner attributes are private. Other packages of the library
    read them through the functions here and in `tables.access`.
    """

    __slots__ = ("_layout", "__weakref__")
    _layout: Layout

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError


def layout_of(x: HasLayout) -> Layout:
    return x._layout


def batch_shape_of(x: HasLayout) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` gave its leaves."""
    return x._batch_shape


def rebuilt(kind: PyTree, static: object, children: tuple[PyTree, ...]) -> PyTree:
    """Tables or a state of arrays that come from a file, and so are not yet in their place."""
    tree = kind.tree_unflatten(static, children)
    mesh, stacks = layout_of(tree).mesh, layout_of(tree).stacks

    def placed(x: object, spec: jax.P, on_host: bool) -> object:
        if not isinstance(x, np.ndarray | jax.Array) or isinstance(x, jax.core.Tracer):
            return x
        if isinstance(mesh, Mesh):
            return jax.device_put(
                x, jax.NamedSharding(mesh, spec, memory_kind="pinned_host" if on_host else None)
            )
        return jax.device_put(x, HOST) if on_host else x

    if not isinstance(mesh, Mesh) and not any(stack.on_host for stack in stacks):
        return tree
    # The first children are the weights of each stack, or its slots. Per-row ones have one axis.
    on_host = [stack.on_host for stack in stacks] + [False] * (len(children) - len(stacks))
    each = zip(children, tree.partition_specs().tree_flatten()[0], on_host, strict=True)
    return kind.tree_unflatten(
        static,
        tuple(
            jax.tree.map(
                lambda x, spec, own=own: placed(x, spec, own and np.ndim(x) == 2), child, specs
            )
            for child, specs, own in each
        ),
    )
