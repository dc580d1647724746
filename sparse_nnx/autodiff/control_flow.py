"""Carries sparse gradients out of calls, loops and branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from sparse_nnx import _compat
from sparse_nnx._meshes import varying
from sparse_nnx.autodiff.values import Carried, Sum, build
from sparse_nnx.inputs.bags import PADDING
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.ops.lookup import count_once

Evaluate = Callable[[Any, Sequence[Any]], list[Any]]


class Traced:
    """A function traced once, so that its results' structure is known before it is called."""

    def __init__(self, function: Callable[..., Any], *avals: Any) -> None:
        self._tree: Any
        self._jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
        self._tree = jax.tree.structure(shapes)
        self.types = self._tree.unflatten(self._jaxpr.out_avals)

    def __call__(self, *args: Any) -> Any:
        return self._tree.unflatten(core.jaxpr_as_fun(self._jaxpr)(*jax.tree.leaves(args)))


def _nothing(types: Any) -> Any:
    """Terms of the given types that add nothing and touch no row."""

    def pad(term: Any) -> Any:
        if not isinstance(term, SparseTerm):
            return term
        return SparseTerm(term.batch.replace(ids=term.batch.ids + PADDING), term.values)

    zeros = jax.tree.map(ad.zeros_like_aval, types)
    return jax.tree.map(pad, zeros, is_leaf=lambda x: isinstance(x, SparseTerm))


def remat(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Any], is_table: Any) -> list[Any]:
    """Inlines a recomputation, behind the barrier that keeps XLA from undoing it."""
    if eqn.params["differentiated"] and eqn.params["prevent_cse"] is not False:
        held = [
            i
            for i, (x, var) in enumerate(zip(args, eqn.invars, strict=True))
            if isinstance(x, jax.core.Tracer) and not is_table(var.aval)
        ]
        # A barrier would give all its results the manual axes of any operand.
        for kind in {jax.typeof(args[i]).manual_axis_type for i in held}:
            alike = [i for i in held if jax.typeof(args[i]).manual_axis_type == kind]
            for i, x in zip(
                alike, jax.lax.optimization_barrier([args[i] for i in alike]), strict=True
            ):
                args[i] = x
    return evaluate(eqn.params["jaxpr"], args)


def scan(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """Where a loop only adds to a carried gradient, stacks the terms instead of adding them."""
    consts, carries = _compat.scan_arity(eqn.params)
    jaxpr = _compat.open_jaxpr(eqn.params["jaxpr"])[0]
    initial = args[consts : consts + carries]
    unchanged = {i for i in range(carries) if jaxpr.outvars[i] is jaxpr.invars[consts + i]}
    sums = {
        i: Carried() for i, x in enumerate(initial) if isinstance(x, Sum) and i not in unchanged
    }
    stacks: dict[int, Any] = {}

    def body(carry: dict[int, Any], xs: list[Any]) -> Any:
        carry = carry | {i: initial[i] for i in unchanged}
        carry |= {i: Sum(initial[i].aval, rest=(term,)) for i, term in sums.items()}
        results = evaluate(
            eqn.params["jaxpr"], [*args[:consts], *map(carry.get, range(carries)), *xs]
        )
        for i, term in sums.items():
            if not isinstance(results[i], Sum) or [*map(id, results[i].rest)] != [id(term)]:
                raise term
            stacks[i] = results[i].stack
        return (
            {i: build(results[i]) for i in range(carries) if i not in sums and i not in unchanged},
            [*map(build, results[carries:])],
            {i: results[i].sparse for i in sums},
            {i: results[i].dense for i in sums},
        )

    types: list[Any] = [var.aval for var in jaxpr.invars[consts:]]
    while True:
        plain = [i for i in range(carries) if i not in sums and i not in unchanged]
        try:
            traced = Traced(body, {i: types[i] for i in plain}, types[carries:])
            break
        except Carried as needed:
            if needed not in sums.values():  # It belongs to a loop around this one.
                raise
            sums = {i: term for i, term in sums.items() if term is not needed}

    def step(state: Any, xs: list[Any]) -> Any:
        carry, ys, sparse, dense = traced(state[0], xs)
        return (carry, {i: Terms((), state[1][i]).plus(Terms((), dense[i])).dense for i in sums}), (
            ys,
            sparse,
        )

    (carry, dense), (ys, sparse) = jax.lax.scan(
        step,
        ({i: build(initial[i]) for i in plain}, _nothing(traced.types[3])),
        [*map(build, args[consts + carries :])],
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )
    for i in sums:
        # The loop's axis is one more axis of each term's batch, after the tables' own.
        after = functools.partial(jnp.moveaxis, source=0, destination=types[i].ndim - 2)
        carry[i] = initial[i] + Sum(types[i], stacks[i], jax.tree.map(after, sparse[i]), dense[i])
    return [*(carry.get(i, initial[i]) for i in range(carries)), *ys]


def cond(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """Has each branch return the terms of all: its own, and padding for the others'."""
    index, *operands = args
    seen: list[list[Any]] = []

    def trace(branch: Any) -> Any:
        seen.append(results := evaluate(branch, operands))
        return [
            (x.sparse, x.dense) if isinstance(x, Sum) and not x.rest else build(x) for x in results
        ]

    branches = [Traced(functools.partial(trace, branch)) for branch in eqn.params["branches"]]
    columns = list(zip(*seen, strict=True))
    passed = {
        j: column[0]
        for j, column in enumerate(columns)
        if all(x is column[0] for x in column) and any(x is column[0] for x in operands)
    }
    additive = {
        j
        for j, column in enumerate(columns)
        if all(isinstance(x, Sum) and not x.rest for x in column)
    }

    def run(taken: int) -> dict[int, Any]:
        results = {}
        for j, own in enumerate(branches[taken]()):
            if j in passed:
                continue
            if j in additive:
                own = [own if b == taken else _nothing(x.types[j]) for b, x in enumerate(branches)]
            elif isinstance(own, tuple):
                own = build(columns[j][taken].replace(sparse=own[0], dense=own[1]))
            results[j] = own
        return results

    results = jax.lax.switch(index, [functools.partial(run, b) for b in range(len(branches))])
    for j in additive - set(passed):
        terms = zip(columns[j], results[j], strict=True)
        each = (x.replace(sparse=sparse, dense=dense) for x, (sparse, dense) in terms)
        results[j] = sum(each, Sum(eqn.outvars[j].aval))
    return [(results | passed)[j] for j in range(len(columns))]


def shard_map(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """Brings sparse out with one more batch axis, which has an entry for each device."""
    params, axes = eqn.params, eqn.params["newly_manual_axes"]
    stacks: dict[int, Any] = {}

    def per_device(*args: Any) -> Any:
        arrays, sparse = evaluate(params["jaxpr"], args), {}
        for j, x in enumerate(arrays):
            only_parts = isinstance(x, Sum) and not (x.rest or x.dense) and x.aval.ndim == 2
            if only_parts:
                own = count_once(x.stack, x.aval, Terms(x.sparse), axes).sparse if x.sparse else []
                if all(varying(term) >= axes for term in own):
                    arrays[j], stacks[j] = (), x.stack
                    sparse[j] = jax.tree.map(lambda y: y[None], tuple(own))
        return tuple(map(build, arrays)), sparse

    by_device = jax.P(tuple(axis for axis in params["mesh"].axis_names if axis in axes))
    arrays, sparse = jax.shard_map(
        per_device,
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=(params["out_specs"], by_device),
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*map(build, args))
    return [
        Sum(var.aval, stacks[j], sparse[j]) if j in sparse else arrays[j]
        for j, var in enumerate(eqn.outvars)
    ]
