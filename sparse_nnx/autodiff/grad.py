"""`grad` and `value_and_grad`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from sparse_nnx._types import Aval, PyTree
from sparse_nnx.autodiff import arguments
from sparse_nnx.autodiff.arguments import Argnums
from sparse_nnx.autodiff.interpreter import Interpreter
from sparse_nnx.autodiff.tracking import track
from sparse_nnx.autodiff.values import Value, as_sum, build
from sparse_nnx.autodiff.verdict import Verdict
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.ops import ordering
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.data import data_of, stored_arrays
from sparse_nnx.tables.grad import layout_of, make_grad, terms_of
from sparse_nnx.tables.lookups import lacks_keys
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables

_TAG = "sparse_nnx_grad"


@dataclasses.dataclass
class _Result:
    """A result of the traced gradient, in the place of its tracer."""

    aval: Aval
    stack: Stack | None = None
    value: Any = None


def _built(x: PyTree) -> PyTree:
    return build(x.value, x.aval) if isinstance(x, _Result) else x


def _terms(tables: EmbeddingTables) -> Terms:
    """The gradient, from tables whose leaves are results of the interpreter."""
    terms = Terms()
    for stack, _, _, leaf in stored_arrays(tables):
        result: PyTree = (
            leaf if isinstance(leaf, _Result) else _Result(jax.typeof(leaf), value=leaf)
        )
        total = as_sum(result.value, result.aval, stack)
        terms = terms.plus(total.terms if stack.optimizer else Terms(total.sparse))
        if stack.optimizer and total.fallbacks:
            warnings.warn(
                f"The gradient of {', '.join(repr(table.name) for table in stack.tables)} is "
                f"dense, because it passes through {' and '.join(total.fallbacks)}. That is slow, "
                "and touches every row of each table read that way. Apply the operation to the "
                "rows that a lookup returns, and not to the tables' leaves.",
                stacklevel=1,
            )
    return terms


def _batch_shape(tables: EmbeddingTables) -> tuple[int, ...]:
    weights: Any = data_of(tables).weights[0]
    return (weights.aval if isinstance(weights, _Result) else weights).shape[:-2]


def _evaluate(function: Callable[[], PyTree]) -> tuple[PyTree, Interpreter]:
    """Traces and interprets a function whose last result holds the gradients.

    Returns:
      Its results, with a `_Result` for each array that it computed, and the interpreter.
    """
    traced: list[PyTree] = []

    def tracers() -> list[jax.Array]:
        structure: PyTree
        leaves, structure = jax.tree.flatten(function())
        placeholders = (_Result(x.aval) if isinstance(x, jax.core.Tracer) else x for x in leaves)
        traced.append(structure.unflatten(placeholders))
        return [x for x in leaves if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(tracers)()
    (outputs,) = traced
    for x in jax.tree.leaves(outputs[-1], is_leaf=is_tables):
        for stack, _, _, leaf in stored_arrays(x) if isinstance(x, EmbeddingTables) else ():
            if isinstance(leaf, _Result):
                leaf.stack = stack
    results = [x for x in jax.tree.leaves(outputs) if isinstance(x, _Result)]
    interpreter = Interpreter()
    tracked = track(jaxpr, [x.stack for x in results], [True] * len(results))
    computed: list[Value] = interpreter.evaluate(tracked, [])
    for result, value in zip(results, computed, strict=True):
        result.value = value
    return outputs, interpreter


def _lacks_keys(primals: PyTree, grads: PyTree) -> list[jax.Array]:
    """Under `jit`, flags for whether a trained keyed table has never admitted a key."""
    if not any(is_tables(x) and layout_of(x).key_space for x in jax.tree.leaves(grads, is_tables)):
        return []
    sets, flags = arguments.tables_by_path(primals), []
    for path, grad in arguments.tables_by_path(grads).items():
        names = [term.table.name for term in terms_of(grad).sparse]
        flags.append(lacks_keys(data_of(sets[path]), names, refuse=False))
    return [flag for flag in flags if flag is not None]


def _finish(
    loss: jax.Array, grads: PyTree, interpreter: Interpreter, primals: PyTree
) -> tuple[PyTree, Verdict]:
    """The gradients, from a tree of the interpreter's results, and whether they are spoiled."""
    leaves: list[Any]
    leaves, structure = jax.tree.flatten(grads, is_leaf=is_tables)
    sets = {i: x for i, x in enumerate(leaves) if isinstance(x, EmbeddingTables)}
    leaves = [None if i in sets else _built(x) for i, x in enumerate(leaves)]
    trained = {i: (layout_of(x), _terms(x)) for i, x in sets.items() if not layout_of(x).is_integer}
    by_path = arguments.tables_by_path(primals)
    verdict = Verdict.of(interpreter, list(trained.values()), (loss, leaves), by_path)
    token_for = functools.cache(functools.partial(ordering.token_after, [loss, *interpreter.reads]))
    for i, (layout, terms) in trained.items():
        shape = _batch_shape(sets[i])
        token = jnp.broadcast_to(token_for(layout.backend), shape)
        leaves[i] = make_grad(layout, terms, token, verdict.findings(shape, i == min(trained)))
    return jax.tree.unflatten(structure, leaves), verdict


def value_and_grad(
    f: Callable[..., PyTree] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    **options: Any,
) -> Callable[..., PyTree]:
    """Gives a function's value and its gradients, with a `SparseGrad` for each set of tables.

    It also takes plain pytrees and Equinox models that hold `EmbeddingTables`. Like `jit`, it
    traces `f`, which therefore can't branch in Python on the values that it computes.

    If the NaN of an invalid id reaches the loss or a gradient, the loss is NaN, the update is
    skipped, and what `f` did to the model's floats, such as batch statistics, is undone.

    Args:
      f: returns a scalar loss or, with `has_aux`, `(loss, aux)`. Without it, this is a decorator.
      argnums: the arguments to differentiate by. An `nnx.DiffState` also selects variables.
      has_aux, holomorphic, allow_int, **options: as for `nnx.value_and_grad`, such as `graph`.

    Returns:
      A function with the arguments of `f` that returns `(f's result, gradients)`.

    Warns:
      UserWarning: if an operation on the tables' leaves makes their gradient dense.

    >>> embed = snx.Embed.from_weights(np.ones((3, 1)), optimizer=snx.SGDOptimizerSpec())
    >>> loss, grads = snx.value_and_grad(lambda m: m([2, 2]).sum())(embed)
    >>> loss.item(), grads["embedding"].get_value().to_dense("embedding").tolist()
    (2.0, [[0.0], [0.0], [2.0]])
    """
    options |= {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, **options)

    @functools.wraps(f)
    @nnx.update_context(_TAG)
    def wrapper(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        # NNX objects may only change at the trace level that made them. So `f` gets copies, and
        # the context carries what it does to them back to the originals.
        args, kwargs = arguments.by_position(f, argnums, args, kwargs)
        nodes, others, given = arguments.take_nodes((args, kwargs))
        with nnx.split_context(_TAG) as splitter:
            graphdef, state = splitter.split(nodes)
        static: list[PyTree] = []

        def differentiate() -> PyTree:
            with nnx.merge_context(_TAG, True) as merger:
                copies = merger.merge(graphdef, jax.tree.map(lambda x: x, state))
            value, grads = arguments.differentiate(
                f, argnums, *given.join(copies, others), **options
            )
            returned, plain, skeleton = arguments.take_nodes(value)
            with nnx.split_context(_TAG) as splitter:
                new_graphdef, new_state = splitter.split((copies, returned))
            static.extend((new_graphdef, skeleton))
            return plain, new_state, grads

        (plain, new_state, grads), interpreter = _evaluate(differentiate)
        plain, new_state = jax.tree.map(_built, (plain, new_state))
        primals = arguments.differentiated(argnums, args)
        grads, verdict = _finish(plain[0], grads, interpreter, primals)
        if 0 in new_state:  # It has the arguments' state first, and then that of any results.
            new_state[0] = verdict.undo(new_state[0], state)
        with nnx.merge_context(_TAG, False) as merger:
            _, returned = merger.merge(static[0], new_state)
        value = static[1].join(returned, plain)
        loss = value[0] if has_aux else value
        for flag in (verdict.is_spoiled, *_lacks_keys(primals, grads)):
            loss = jnp.where(flag, jnp.nan, loss)
        return (loss, value[1]) if has_aux else loss, grads

    return wrapper


def grad(
    f: Callable[..., PyTree] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    **options: Any,
) -> Callable[..., PyTree]:
    """Differentiates as `nnx.grad` does, with a `SparseGrad` for each set of tables.

    `value_and_grad` says what `f` may do, and when a gradient turns dense.

    Args:
      f: returns a scalar loss or, with `has_aux`, `(loss, aux)`. Without it, this is a decorator.
      argnums: the arguments to differentiate by. An `nnx.DiffState` also selects variables.
      has_aux, holomorphic, allow_int, **options: as for `nnx.grad`, such as `graph`.

    Returns:
      A function with the arguments of `f` that returns the gradients or, with `has_aux`,
      `(gradients, aux)`.

    >>> embed = snx.Embed(1000, 8, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0))
    >>> snx.grad(lambda m: m([3, 7]).sum())(embed)["embedding"].get_value()
    SparseGrad(embedding: 2 ids)
    """
    options |= {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    if f is None:
        return functools.partial(grad, argnums=argnums, **options)
    both = value_and_grad(f, argnums=argnums, **options)

    @functools.wraps(f)
    def wrapper(*args: Any, **kwargs: Any) -> PyTree:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapper
