"""`grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparse_nnx.autodiff.interpreter import Interpreter
from sparse_nnx.autodiff.values import as_sum, build
from sparse_nnx.core import opaque
from sparse_nnx.core.batch import Block, Part
from sparse_nnx.core.grad import SparseGrad, dense_blocks
from sparse_nnx.core.tables import EmbeddingTables
from sparse_nnx.core.trees import is_tables

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Variable | nnx.Pytree)


def _is_number(x: Any) -> bool:
    return _is_node(x) or isinstance(x, jax.Array | np.ndarray | np.number | float | complex)


def _sparse_grad(tables: EmbeddingTables, mark: jax.Array) -> SparseGrad:
    """The gradient from tables whose leaves are what the interpreter gave."""
    parts: list[Part] = []
    blocks: list[Block] = []
    for stack, lines in zip(tables._layout.stacks, tables._lines, strict=True):
        terms = as_sum(lines, getattr(lines, "aval", None))
        if terms.stack not in (None, stack):
            terms = as_sum(build(terms), terms.aval)
        parts += terms.parts
        if stack.optimizer is not None:
            blocks += [
                *terms.blocks,
                *(b for x in terms.rest for b in dense_blocks(stack, build(x))),
            ]
    batch = terms.aval.shape[:-2]
    return SparseGrad._of(tables._layout, parts, blocks, jnp.broadcast_to(mark, batch))


def _differentiate(
    f: Callable[..., Any], argnums: Argnums, args: Any, kwargs: Any, **options: Any
) -> Any:
    """`nnx.value_and_grad`, with `None` for leaves that are no numbers, as Equinox models have."""
    chosen: Sequence[Any] = argnums if isinstance(argnums, Sequence) else [argnums]
    args, fixed = list(args), {}
    for i in (getattr(argnum, "argnum", argnum) for argnum in chosen):
        if not -len(args) <= i < len(args):
            raise TypeError(
                f"argnums={argnums} needs more than the {len(args)} positional arguments given."
            )
        tree: Any
        leaves, tree = jax.tree.flatten(args[i], is_leaf=_is_node)
        if tree.num_nodes > 1 and not all(map(_is_number, leaves)):
            fixed[i] = (leaves, tree)
            args[i] = tree.unflatten([x if _is_number(x) else None for x in leaves])

    def whole(*args: Any) -> Any:
        full = list(args)
        for i, (leaves, tree) in fixed.items():
            numbers = iter(jax.tree.leaves(full[i], is_leaf=_is_node))
            full[i] = tree.unflatten([next(numbers) if _is_number(x) else x for x in leaves])
        return f(*full[:-1], **full[-1])

    return nnx.value_and_grad(whole, argnums=argnums, **options)(*args, kwargs)


def value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """As `nnx.value_and_grad`, with a `SparseGrad` in place of each set of tables.

    It also takes plain pytrees and Equinox models that hold `EmbeddingTables`. Like `jit`, it
    traces `f`, which therefore can't branch in Python on the values that it computes.
    """
    options: dict[str, Any] = {
        "has_aux": has_aux,
        "holomorphic": holomorphic,
        "allow_int": allow_int,
    }
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, **options)

    @functools.wraps(f)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # NNX state may only change at the trace level that made it, so `f` gets a copy.
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_node)
        nodes = [x for x in leaves if _is_node(x)]
        graphdef, state = nnx.split(nodes)
        results: list[Any] = []

        def differentiate() -> list[Any]:
            copies = nnx.merge(graphdef, state, copy=True)
            remaining = iter(copies)
            inner_args, inner_kwargs = tree.unflatten(
                [next(remaining) if _is_node(x) else x for x in leaves]
            )
            value, grads = _differentiate(f, argnums, inner_args, inner_kwargs, **options)
            flat, structure = jax.tree.flatten((value, nnx.state(copies), grads))
            results.extend((flat, structure, grads))
            return [x for x in flat if isinstance(x, jax.core.Tracer)]

        jaxpr = jax.make_jaxpr(differentiate)()
        flat, structure, traced_grads = results
        tables = [x for x in jax.tree.leaves(traced_grads, is_leaf=is_tables) if is_tables(x)]
        interpreter = Interpreter(
            {
                s.packing.shape(n * s.shard_rows)
                for x in tables
                for s in x._layout.stacks
                for n in (1, s.shards)
            }
        )
        computed = iter(interpreter.evaluate(jaxpr, []))
        value, new_state, grads = structure.unflatten(
            [next(computed) if isinstance(x, jax.core.Tracer) else x for x in flat]
        )
        value, new_state = jax.tree.map(build, (value, new_state))
        nnx.update(nodes, new_state)
        mark = opaque.mark([value[0] if has_aux else value, *interpreter.reads])

        def finish(x: Any) -> Any:
            return _sparse_grad(x, mark) if isinstance(x, EmbeddingTables) else build(x)

        return value, jax.tree.map(finish, grads, is_leaf=is_tables)

    return wrapper


def grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """As `nnx.grad`, with a `SparseGrad` in place of each set of tables. See `value_and_grad`."""
    options: dict[str, Any] = {
        "has_aux": has_aux,
        "holomorphic": holomorphic,
        "allow_int": allow_int,
    }
    if f is None:
        return functools.partial(grad, argnums=argnums, **options)
    both = value_and_grad(f, argnums=argnums, **options)

    @functools.wraps(f)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapper
