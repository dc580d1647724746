"""Hands a function's arguments to `nnx.value_and_grad`, whatever they hold."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from flax import nnx

from sparse_nnx._types import PyTree
from sparse_nnx.autodiff.trainable import trainable
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables

Argnum: TypeAlias = int | nnx.DiffState
Argnums: TypeAlias = Argnum | Sequence[Argnum]
_NODE = nnx.Variable | nnx.Pytree


def _is_node(x: object) -> bool:
    return isinstance(x, _NODE)


def _each(argnums: Argnums) -> Sequence[Argnum]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def _position(argnum: Argnum) -> int:
    return argnum.argnum if isinstance(argnum, nnx.DiffState) else argnum


def _from_start(argnum: Argnum, count: int) -> Argnum:
    """`argnum` among `count` arguments, made positive, since one more will follow them."""
    if not -count <= (position := _position(argnum)) < count:
        raise TypeError(
            f"argnums={position} needs more than the {count} positional arguments given."
        )
    is_plain = not isinstance(argnum, nnx.DiffState)
    return position % count if is_plain else nnx.DiffState(position % count, argnum.filter)  # type: ignore[union-attr]


def by_position(
    f: Callable[..., PyTree], argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with those that `argnums` names made positional if they came by keyword."""
    if not kwargs or all(_position(argnum) < len(args) for argnum in _each(argnums)):
        return args, kwargs
    bound = inspect.signature(f).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


class Skeleton(NamedTuple):
    """A pytree without its leaves, and which of those are NNX objects."""

    structure: jax.tree_util.PyTreeDef
    is_node: list[bool]

    def join(self, nodes: Sequence[object], others: Sequence[object]) -> PyTree:
        sources = iter(others), iter(nodes)
        return self.structure.unflatten([next(sources[kind]) for kind in self.is_node])


def take_nodes(tree: PyTree) -> tuple[list[object], list[object], Skeleton]:
    """Splits a tree into its NNX objects, its other leaves, and a `Skeleton` to rejoin them."""
    structure: PyTree
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_node)
    nodes, others = [x for x in leaves if _is_node(x)], [x for x in leaves if not _is_node(x)]
    return nodes, others, Skeleton(structure, [*map(_is_node, leaves)])


def _has_integers(x: object) -> bool:
    if not isinstance(x, EmbeddingTables) or layout_of(x).is_integer:
        return False
    return any(stack.word_storage.kind == "int32" for stack in layout_of(x).stacks)


def tables_by_path(tree: PyTree) -> dict[str, Any]:
    """The sets of tables in some arguments, or their gradients, under paths that the two share."""

    def as_state(x: object) -> object:
        return nnx.state(x) if isinstance(x, nnx.Pytree) else x

    leaves = jax.tree.leaves_with_path(jax.tree.map(as_state, tree, is_leaf=_is_node), is_tables)
    return {
        jax.tree_util.keystr(k, simple=True, separator="/"): x for k, x in leaves if is_tables(x)
    }


def differentiated(argnums: Argnums, args: Sequence[PyTree]) -> PyTree:
    """The arguments that `argnums` names, in the form that their gradients have."""
    chosen = tuple(args[_position(argnum)] for argnum in _each(argnums))
    return chosen if isinstance(argnums, Sequence) else chosen[0]


def differentiate(
    f: Callable[..., PyTree],
    argnums: Argnums,
    args: Sequence[PyTree],
    kwargs: dict[str, Any],
    **options: Any,
) -> tuple[PyTree, PyTree]:
    """`nnx.value_and_grad`, with `None` for leaves that are no numbers, as Equinox models have."""
    chosen = tuple(_from_start(argnum, len(args)) for argnum in _each(argnums))
    args, fixed = list(args), {}
    for i in map(_position, chosen):
        tree: PyTree
        leaves, tree = jax.tree.flatten(args[i], is_leaf=_is_node)
        marked = list(zip(leaves, trainable(args[i], _NODE), strict=True))
        if tree.num_nodes > 1 and not all(is_number for _, is_number in marked):
            fixed[i] = (marked, tree)
            args[i] = tree.unflatten([x if is_number else None for x, is_number in marked])

    def whole(*args: PyTree) -> PyTree:
        full = list(args)
        for i, (marked, tree) in fixed.items():
            numbers = iter(jax.tree.leaves(full[i], is_leaf=_is_node))
            full[i] = tree.unflatten([next(numbers) if is_number else x for x, is_number in marked])
        return f(*full[:-1], **full[-1])

    # Keys and most ledgers are integers, inside tables that are differentiated as a whole.
    if any(map(_has_integers, jax.tree.leaves(args, is_leaf=is_tables))):
        options["allow_int"] = True
    argnums = chosen if isinstance(argnums, Sequence) else chosen[0]
    return nnx.value_and_grad(whole, argnums=argnums, **options)(*args, kwargs)
