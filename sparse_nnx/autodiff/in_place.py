"""Checks that a training step costs what its batch touches."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any, cast

import jax
from jax.extend import core

from sparse_nnx._types import PyTree
from sparse_nnx.autodiff.tracking import equations
from sparse_nnx.autodiff.trainable import is_array
from sparse_nnx.ops.by_id import set_by_id
from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.ops.update import update
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.access import WEIGHTS, Holder, StoredArray, stored_arrays
from sparse_nnx.vocabulary.operations import admit, assign
from sparse_nnx.vocabulary.vocabulary import BUCKETS, Vocabulary, stored_buckets

_XLA_TYPES = {"float32": "f32", "bfloat16": "bf16", "int32": "s32", "uint32": "u32"}


def _name(stack: Stack) -> str:
    tables = ", ".join(f"{t.name!r} ({t.rows:,} x {t.width})" for t in stack.tables)
    return f"table {tables}"


def _what(array: StoredArray) -> str:
    if array.name == BUCKETS and array.stack.optimizer is None:
        return "a vocabulary"
    return _name(array.stack) if array.name == WEIGHTS else f"the slots of {_name(array.stack)}"


def _stored(tree: PyTree) -> Iterator[StoredArray]:
    for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Holder | Vocabulary)):
        if isinstance(x, Holder | Vocabulary):
            yield from stored_arrays(x) if isinstance(x, Holder) else [stored_buckets(x)]


def _filtered(step: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> jax.stages.Traced:
    """Traces a step that takes leaves which are no arrays, as `eqx.filter_jit` makes."""
    structure: PyTree
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = structure.unflatten([x if is_array(x) else None for x in leaves])

    def on_arrays(arrays: PyTree) -> PyTree:
        given = iter(jax.tree.leaves(arrays))
        args, kwargs = structure.unflatten([next(given) if is_array(x) else x for x in leaves])
        return [*filter(is_array, jax.tree.leaves(step(*args, **kwargs)))]

    jaxpr = jax.make_jaxpr(on_arrays)(arrays).jaxpr
    if [eqn.primitive.name for eqn in jaxpr.eqns] != ["jit"]:
        raise TypeError(
            "assert_in_place needs a step that jax.jit, nnx.jit or eqx.filter_jit made."
        )
    donated = set(itertools.compress(jaxpr.eqns[0].invars, jaxpr.eqns[0].params["donated_invars"]))
    tree: PyTree = jax.tree.structure(arrays)
    pairs = list(zip(jax.tree.leaves(arrays), jaxpr.invars, strict=True))
    kept, given = (
        tree.unflatten([x if (var in donated) == wanted else None for x, var in pairs])
        for wanted in (False, True)
    )

    def joined(kept: PyTree, given: PyTree) -> PyTree:
        sources = iter(jax.tree.leaves(kept)), iter(jax.tree.leaves(given))
        return on_arrays([next(sources[var in donated]) for _, var in pairs])

    return jax.jit(joined, donate_argnums=1).trace(kept, given)


def _dense_gradients(eqns: Sequence[core.JaxprEqn], allowed: Container[str]) -> Iterator[str]:
    for eqn in eqns:
        if eqn.primitive is scatter.primitive:
            if any(table.name not in allowed for table in eqn.params["stack"].tables):
                yield (
                    f"The gradient of {_name(eqn.params['stack'])} is dense. Differentiate with "
                    "snx.grad, not nnx.grad or jax.grad, and apply no operation to tables' leaves."
                )
            continue
        tables = []
        if eqn.primitive is write_rows.primitive and eqn.params["add"]:
            tables = [eqn.params["table"]]
        elif eqn.primitive is update.primitive:
            tables = [term.table for term in eqn.params["tree"].unflatten(eqn.invars)[1].dense]
        for table in tables:
            if table.name not in allowed:
                yield (
                    f"The gradient of table {table.name!r} has a dense part, as attend without "
                    "ids, get_table and any other use of the whole table give it. Use sampled ids "
                    "or, if that is on purpose, pass allow_dense=True."
                )


def _copies_by_vmap(eqns: Sequence[core.JaxprEqn], arrays: Sequence[StoredArray]) -> Iterator[str]:
    for eqn in eqns:
        if eqn.primitive is lookup.primitive:
            stack, aval = eqn.params["stack"], eqn.invars[0].aval
            held = [math.prod(x.storage.batch_shape(x.value)) for x in arrays if x.stack == stack]
            if math.prod(stack.storage.batch_shape(aval)) > max(held, default=1):
                yield f"A vmap makes a copy of {_name(stack)} an example. Move its lookup out."


def _is_copied(array: StoredArray, copies: set[tuple[str, tuple[int, ...]]]) -> bool:
    """Whether one device's part of the array is copied, in any shape that kernels view it in."""
    storage, rows = array.storage, array.stack.shard_rows
    batch, kind = storage.batch_shape(array.value), _XLA_TYPES[storage.dtype.name]
    views = [storage.shape(rows), storage.decoded_shape(rows, storage.stride)]
    shapes = [batch + view for view in views] + [
        (math.prod(batch) * n, *rest) for n, *rest in views
    ]
    return any((kind, shape) in copies for shape in shapes)


def assert_in_place(
    jitted_step: Callable[..., PyTree],
    *args: Any,
    allow_dense: bool | Collection[str] = False,
    **kwargs: Any,
) -> None:
    """Compiles a step, and raises if it copies a table or builds a table-sized gradient.

    The step is not run, so nothing is donated or changed.

    Args:
      jitted_step: the result of `jax.jit`, `nnx.jit` or `eqx.filter_jit`.
      *args, **kwargs: what it would be called with.
      allow_dense: the names of the tables whose gradient is dense on purpose, or `True` for all.

    Raises:
      AssertionError: naming the cause and its fix.

    >>> embed = snx.Embed(1000, 8, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0))
    >>> @nnx.jit(donate_argnums=(0, 1))
    ... def step(model, optimizer, ids):
    ...     optimizer.update(model, snx.grad(lambda m: m(ids).sum())(model))
    >>> snx.assert_in_place(step, embed, snx.Optimizer(embed, optax.sgd(0.1)), jnp.arange(4))
    """
    if hasattr(jitted_step, "trace"):
        traced = jitted_step.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # NNX wraps JAX's own.
    else:
        traced = _filtered(jitted_step, args, kwargs)
    lowered, eqns = traced.lower(), list(equations(traced.jaxpr))
    arrays = [x for x in _stored(lowered.args_info) if x.value is not None]
    if not arrays:
        raise AssertionError(
            "No argument of the step holds tables, so none can be updated in place. Pass them in "
            "and donate them, instead of closing over them."
        )
    writers = [x.primitive for x in (update, scatter, write_rows, set_by_id, admit, assign)]
    stacks = {eqn.params["stack"] for eqn in eqns if eqn.primitive in writers}
    written = [x for x in arrays if x.stack in stacks]
    problems = [
        f"The step does not donate {_what(x)}, so every call copies it whole. Add that argument to "
        "donate_argnums."
        for x in written
        if not cast(jax.stages.ArgInfo, x.value).donated
    ]
    names = {table.name for x in arrays for table in x.stack.tables}
    allowed = names if allow_dense is True else set(allow_dense or ())
    if isinstance(allow_dense, str) or not allowed <= names:
        raise ValueError(
            f"allow_dense must be a list of names among {sorted(names)}, or a boolean."
        )
    problems += [*_dense_gradients(eqns, allowed), *_copies_by_vmap(eqns, arrays)]
    if not problems:
        found = re.findall(r"= (\w+)\[([\d,]+)\]\S* copy\(", lowered.compile().as_text() or "")
        copies = {(kind, tuple(map(int, shape.split(",")))) for kind, shape in found}
        problems = [
            f"The compiled step copies {_what(x)}: the old values are still needed when it is "
            "updated. Return only the new tables, skip steps with where= and not jnp.where, and "
            "look up through tables.vjp or inside snx.grad, which order reads before the update."
            for x in written
            if _is_copied(x, copies)
        ]
    if problems:
        raise AssertionError("\n".join(dict.fromkeys(problems)))
