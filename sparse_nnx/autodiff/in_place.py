"""Checks that a training step costs what its batch touches."""

import re
from collections.abc import Iterator
from typing import Any

import jax

from sparse_nnx.autodiff.tracking import equations
from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.ops.update import update
from sparse_nnx.storage.stack import Stack
from sparse_nnx.tables.access import WEIGHTS, stored_arrays
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables


def _name(stack: Stack) -> str:
    tables = ", ".join(f"{t.name!r} ({t.rows:,} x {t.width})" for t in stack.tables)
    return f"table {tables}"


def _arguments(args_info: Any) -> Iterator[tuple[Stack, str, Any]]:
    """Each stored array among a step's arguments: its stack, what it is, and how it is passed."""
    kinds = EmbeddingTables | OptimizerState
    for x in jax.tree.leaves(args_info, is_leaf=lambda x: isinstance(x, kinds)):
        for stack, name, _, value in stored_arrays(x) if isinstance(x, kinds) else ():
            yield stack, _name(stack) if name == WEIGHTS else f"the slots of {_name(stack)}", value


def _dense_gradients(eqns: list[Any], shapes: set[Any]) -> Iterator[str]:
    scattered = {eqn.params["stack"] for eqn in eqns if eqn.primitive is scatter.primitive}
    for eqn in eqns:
        stack = eqn.params.get("stack")
        if stack in scattered:
            yield (
                f"The gradient of {_name(stack)} is dense. Differentiate with snx.grad, not "
                "nnx.grad or jax.grad, and keep lookups out of custom_vjp functions."
            )
        elif (eqn.primitive is write_rows.primitive and eqn.params["add"]) or (
            eqn.primitive is update.primitive and eqn.params["tree"].unflatten(eqn.invars)[1].dense
        ):
            yield (
                f"The gradient of {_name(stack)} has a dense part, as attend without ids, "
                "get_table and any other use of the whole table give it. Use sampled ids instead."
            )
        elif eqn.primitive is lookup.primitive:
            shape = eqn.invars[0].aval.shape
            if len(shape) > 2 and shape not in shapes:
                yield f"A vmap makes a copy of {_name(stack)} an example. Move its lookup out."


def _is_copied(stack: Stack, text: str) -> bool:
    forms = stack.storage.shape(stack.shard_rows), (stack.shard_rows, stack.storage.stride)
    return any(re.search(rf"= f32\[{rows},{width}\]\S* copy\(", text) for rows, width in forms)


def assert_in_place(jitted_step: Any, *args: Any, **kwargs: Any) -> None:
    """Compiles a step, and raises if it copies a table or builds a table-sized gradient.

    The step is not run, so nothing is donated or changed.

    Args:
      jitted_step: the result of `jax.jit` or `nnx.jit`.
      *args, **kwargs: what it would be called with.

    Raises:
      AssertionError: naming the cause and its fix.
    """
    if not hasattr(jitted_step, "trace"):
        raise TypeError("assert_in_place needs a step that jax.jit or nnx.jit has wrapped.")
    traced = jitted_step.trace(*args, **kwargs)
    traced = getattr(traced, "traced", traced)  # NNX wraps JAX's own.
    lowered, eqns = traced.lower(), list(equations(traced.jaxpr))
    arguments = list(_arguments(lowered.args_info))
    if not arguments:
        raise AssertionError(
            "No argument of the step holds tables, so none can be updated in place. Pass them in "
            "and donate them, instead of closing over them."
        )
    writers = (update.primitive, scatter.primitive, write_rows.primitive)
    written = {eqn.params["stack"] for eqn in eqns if eqn.primitive in writers}
    problems = [
        f"The step does not donate {what}, so every call copies it whole. Add that argument to "
        "donate_argnums."
        for stack, what, info in arguments
        if stack in written and not info.donated
    ]
    problems += _dense_gradients(eqns, {info.shape for *_, info in arguments})
    if not problems:
        text = lowered.compile().as_text()
        problems = [
            f"The compiled step copies {_name(stack)}: the old values are still needed when it is "
            "updated. Return only the new tables, skip steps with where= and not jnp.where, and "
            "look up through tables.vjp or inside snx.grad, which order reads before the update."
            for stack in written
            if _is_copied(stack, text)
        ]
    if problems:
        raise AssertionError("\n".join(dict.fromkeys(problems)))
