"""The base class of tables, their optimizer states and their gradients."""

import jax
import numpy as np
from jax.sharding import Mesh

from sparse_nnx._types import PyTree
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
    """Tables or a state of arrays that come from a file, and so are not yet on their mesh."""
    holder = kind.tree_unflatten(static, children)
    if not isinstance(mesh := layout_of(holder).mesh, Mesh):
        return holder

    def placed(x: object, spec: jax.P) -> object:
        concrete = isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
        return jax.device_put(x, jax.NamedSharding(mesh, spec)) if concrete else x

    return jax.tree.map(placed, holder, holder.partition_specs())
