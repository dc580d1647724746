"""Traces a step that `eqx.filter_jit` made, which has no `trace` method of its own."""

import itertools
from collections.abc import Callable

import jax

from sparse_nnx._types import PyTree
from sparse_nnx.autodiff.trainable import is_array


def trace_filtered(step: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> jax.stages.Traced:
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
