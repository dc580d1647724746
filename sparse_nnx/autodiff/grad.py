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
from sparse_nnx.inputs.terms import DenseTerm, SparseTerm, Terms
from sparse_nnx.ops import ordering
from sparse_nnx.tables.access import stored_arrays
from sparse_nnx.tables.grad import SparseGrad, dense_terms, make_grad
from sparse_nnx.tables.layout import layout_of
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]
_TAG = "sparse_nnx_grad"


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Variable | nnx.Pytree)


def _is_number(x: Any) -> bool:
    return _is_node(x) or isinstance(x, jax.Array | np.ndarray | np.number | float | complex)


def _sparse_grad(tables: EmbeddingTables, token: jax.Array) -> SparseGrad:
    """The gradient from tables whose leaves are what the interpreter gave."""
    sparse: list[SparseTerm] = []
    dense: list[DenseTerm] = []
    for stack, _, _, lines in stored_arrays(tables):
        terms = as_sum(lines, getattr(lines, "aval", None))
        if terms.stack not in (None, stack):
            terms = as_sum(build(terms), terms.aval)
        sparse += terms.sparse
        if stack.optimizer is not None:
            dense += [
                *terms.dense,
                *(b for x in terms.rest for b in dense_terms(stack, build(x))),
            ]
    batch = terms.aval.shape[:-2]
    return make_grad(
        layout_of(tables), Terms(tuple(sparse), tuple(dense)), jnp.broadcast_to(token, batch)
    )


def _from_start(argnum: Any, count: int) -> Any:
    """`argnum` among `count` arguments, made positive, since one more will follow them."""
    if isinstance(argnum, nnx.DiffState):
        return nnx.DiffState(_from_start(argnum.argnum, count), argnum.filter)
    if not -count <= argnum < count:
        raise TypeError(f"argnums={argnum} needs more than the {count} positional arguments given.")
    return argnum % count


def _take_nodes(tree: Any) -> tuple[list[Any], Any, Callable[[Sequence[Any], Any], Any]]:
    """A tree's NNX objects, its other leaves, and a function that joins two such lists again."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_node)
    kinds = [_is_node(x) for x in leaves]

    def join(nodes: Sequence[Any], others: Any) -> Any:
        sources = iter(others), iter(nodes)
        return structure.unflatten([next(sources[kind]) for kind in kinds])

    return [x for x in leaves if _is_node(x)], [x for x in leaves if not _is_node(x)], join


def _differentiate(
    f: Callable[..., Any], argnums: Argnums, args: Any, kwargs: Any, **options: Any
) -> Any:
    """`nnx.value_and_grad`, with `None` for leaves that are no numbers, as Equinox models have."""
    given: Sequence[Any] = argnums if isinstance(argnums, Sequence) else [argnums]
    chosen = tuple(_from_start(argnum, len(args)) for argnum in given)
    argnums = chosen if isinstance(argnums, Sequence) else chosen[0]
    args, fixed = list(args), {}
    for i in (getattr(argnum, "argnum", argnum) for argnum in chosen):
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
    @nnx.update_context(_TAG)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # NNX objects may only change at the trace level that made them. So `f` gets copies, and
        # the context carries what it does to them back to the originals.
        nodes, others, join_arguments = _take_nodes((args, kwargs))
        with nnx.split_context(_TAG) as splitter:
            graphdef, state = splitter.split(nodes)
        results: list[Any] = []

        def differentiate() -> list[Any]:
            with nnx.merge_context(_TAG, True) as merger:
                copies = merger.merge(graphdef, jax.tree.map(lambda x: x, state))
            value, grads = _differentiate(f, argnums, *join_arguments(copies, others), **options)
            returned, plain, join_value = _take_nodes(value)
            with nnx.split_context(_TAG) as splitter:
                new_graphdef, new_state = splitter.split((copies, returned))
            flat, structure = jax.tree.flatten((plain, new_state, grads))
            results.extend((flat, structure, grads, new_graphdef, join_value))
            return [x for x in flat if isinstance(x, jax.core.Tracer)]

        jaxpr = jax.make_jaxpr(differentiate)()
        flat, structure, traced_grads, new_graphdef, join_value = results
        tables = [x for x in jax.tree.leaves(traced_grads, is_leaf=is_tables) if is_tables(x)]
        interpreter = Interpreter(
            {
                s.storage.shape(n * s.shard_rows)
                for x in tables
                for s in layout_of(x).stacks
                for n in (1, s.shards)
            }
        )
        computed = iter(interpreter.evaluate(jaxpr, []))
        plain, new_state, grads = structure.unflatten(
            [next(computed) if isinstance(x, jax.core.Tracer) else x for x in flat]
        )
        plain, new_state = jax.tree.map(build, (plain, new_state))
        with nnx.merge_context(_TAG, False) as merger:
            _, returned = merger.merge(new_graphdef, new_state)
        value = join_value(returned, plain)
        token = ordering.token_after([value[0] if has_aux else value, *interpreter.reads])

        def finish(x: Any) -> Any:
            return _sparse_grad(x, token) if isinstance(x, EmbeddingTables) else build(x)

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
