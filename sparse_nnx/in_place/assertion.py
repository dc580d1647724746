"""Compiles a step, and reports each table that it does not update in place."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import jax

from sparse_nnx._types import PyTree
from sparse_nnx.autodiff.tracking import equations
from sparse_nnx.in_place.causes import copies_by_vmap, dense_gradients, describe_array, is_copied
from sparse_nnx.in_place.filtered import trace_filtered
from sparse_nnx.ops.by_id import set_by_id
from sparse_nnx.ops.lookup import scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.ops.update import joint_update
from sparse_nnx.storage.stack import StoredArray
from sparse_nnx.tables.data import Facade, stored_arrays
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.operations import admit, assign, evict
from sparse_nnx.vocabulary.vocabulary import Vocabulary


def _stored(tree: PyTree) -> Iterator[StoredArray]:
    for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Facade | Vocabulary)):
        if isinstance(x, Facade | Vocabulary):
            yield from stored_arrays(x) if isinstance(x, Facade) else ()
            nodes = jax.tree.leaves(x, is_leaf=lambda x: isinstance(x, KeyMap))
            for keys in (x for x in nodes if isinstance(x, KeyMap)):
                yield from (keys.stored_buckets, keys.stored_row_keys)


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
        traced = trace_filtered(jitted_step, args, kwargs)
    lowered, eqns = traced.lower(), list(equations(traced.jaxpr))
    arrays = [x for x in _stored(lowered.args_info) if x.value is not None]
    if not arrays:
        raise AssertionError(
            "No argument of the step holds tables, so none can be updated in place. Pass them in "
            "and donate them, instead of closing over them."
        )
    writers = [x.primitive for x in (scatter, write_rows, set_by_id)]
    key_writers = [x.primitive for x in (admit, evict, assign)]
    stacks = {eqn.params["stack"] for eqn in eqns if eqn.primitive in writers}
    stacks |= {stack for eqn in eqns for stack, _ in joint_update.calls_in(eqn)}
    stacks |= {
        stack for eqn in eqns if eqn.params.get("reset") for stack in eqn.params["reset"].stacks
    }
    for space in (eqn.params["space"] for eqn in eqns if eqn.primitive in key_writers):
        stacks |= {space.buckets, space.row_keys}
    keys = {stack.without_rule for stack in stacks}
    written = [x for x in arrays if x.stack.without_rule in keys]
    problems = [
        f"The step does not donate {describe_array(x)}, so every call copies it whole. Add that "
        "argument to donate_argnums."
        for x in written
        if not cast(jax.stages.ArgInfo, x.value).donated
    ]
    names = {table.name for x in arrays for table in x.stack.tables}
    allowed = names if allow_dense is True else set(allow_dense or ())
    if isinstance(allow_dense, str) or not allowed <= names:
        raise ValueError(
            f"allow_dense must be a list of names among {sorted(names)}, or a boolean."
        )
    problems += [*dense_gradients(eqns, allowed), *copies_by_vmap(eqns, arrays)]
    if not problems:
        found = re.findall(
            r"= \(?(\w+)\[([\d,]+)\][^=\n]* copy(?:-start)?\(", lowered.compile().as_text() or ""
        )
        copies = {(kind, tuple(map(int, shape.split(",")))) for kind, shape in found}
        problems = [
            f"The compiled step copies {describe_array(x)}: the old values are still needed when "
            "it is updated. Return only the new tables, skip steps with where= and not jnp.where, "
            "and look up through tables.vjp or inside snx.grad, which order reads before the "
            "update."
            for x in written
            if is_copied(x, copies)
        ]
    if problems:
        raise AssertionError("\n".join(dict.fromkeys(problems)))
