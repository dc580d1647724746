"""Evaluates a `scan` on symbolic arrays.

The backward pass of a loop adds each turn's gradient to a carry. Here the loop stacks each turn's
terms instead, and its axis becomes one more axis of their ids.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from sparse_nnx import _compat, _meshes
from sparse_nnx._types import Aval, PyTree
from sparse_nnx.autodiff.boundary import Evaluate, Traced, hide, nothing, reveal
from sparse_nnx.autodiff.tracking import Tracked
from sparse_nnx.autodiff.values import BroadcastTable, Carried, Outer, Sum, Value, as_sum, build
from sparse_nnx.inputs.terms import Terms


def _for_one_turn(x: Value, operands: Sequence[Value]) -> Value:
    """Prepares a symbolic operand to be scanned over: every leaf gets the loop's axis."""
    if not isinstance(x, BroadcastTable):
        return x.known() if isinstance(x, Sum) else x
    inner = dataclasses.replace(x, dims=tuple(dim - 1 for dim in x.dims if dim))
    return inner if 0 in x.dims else hide(inner, operands)


def _for_all_turns(x: Value, operands: Sequence[Value]) -> Value:
    """Rebuilds a symbolic result from the leaves that the `scan` stacked."""
    if not isinstance(x, BroadcastTable):
        return x
    own = () if isinstance(x.array, Outer) else (0,)
    return reveal(dataclasses.replace(x, dims=(*own, *(dim + 1 for dim in x.dims))), operands)


def _without_first_axis(x: jax.Array) -> Aval:
    aval = jax.typeof(x)
    sharding = aval.sharding.update(spec=jax.P(*_meshes.spec_of(aval)[1:]))
    return aval.update(shape=aval.shape[1:], sharding=sharding)


def scan(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Value], body: Tracked) -> list[Value]:
    """Evaluates a `scan`. A carry is unchanged, or only added to, or else a plain array."""
    consts, count = _compat.scan_arity(eqn.params)
    variables = body.jaxpr.invars[consts : consts + count]
    initial, types = args[consts : consts + count], [var.aval for var in variables]
    stacks = dict(enumerate(body.stacks_of(variables)))
    changing = [i for i in range(count) if body.jaxpr.outvars[i] is not variables[i]]
    sums = {i: Carried() for i in changing if stacks[i]}
    xs = [_for_one_turn(x, args) for x in args[consts + count :]]

    def turn(plain: dict[int, jax.Array], xs: list[Value]) -> PyTree:
        carry = dict(enumerate(initial)) | plain | {i: Sum(carried=(sums[i],)) for i in sums}
        results = evaluate(body, [*args[:consts], *carry.values(), *(reveal(x, args) for x in xs)])
        added = {}
        for i, carried in sums.items():
            if not isinstance(result := results[i], Sum) or result.carried != (carried,):
                raise carried
            added[i] = dataclasses.replace(result, carried=())
        ys = [y.known() if isinstance(y, Sum) else hide(y, args) for y in results[count:]]
        return {i: build(results[i], types[i]) for i in plain}, added, ys

    while True:
        plain = [i for i in changing if i not in sums]
        try:
            traced = Traced(
                turn, {i: types[i] for i in plain}, jax.tree.map(_without_first_axis, xs)
            )
            break
        except Carried as needed:
            if needed not in sums.values():  # It belongs to a loop around this one.
                raise
            sums = {i: carried for i, carried in sums.items() if carried is not needed}
            needed.__traceback__ = None  # Its frames hold the tracers of the attempt.

    def step(state: PyTree, xs: list[Value]) -> PyTree:
        carry, added, ys = traced(state[0], xs)
        dense = {i: Terms((), state[1][i]).plus(Terms((), added[i].dense)).dense for i in sums}
        return (carry, dense), (ys, {i: added[i].sparse for i in sums})

    added = traced.types[1]
    (carry, dense), (ys, sparse) = jax.lax.scan(
        step,
        (
            {i: build(initial[i], types[i]) for i in plain},
            {i: nothing(added[i].dense) for i in sums},
        ),
        xs,
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )
    for i in sums:
        aval: Aval = types[i]
        behind_batch = functools.partial(jnp.moveaxis, source=0, destination=aval.ndim - 2)
        total = added[i].with_terms(Terms(jax.tree.map(behind_batch, sparse[i]), dense[i]))
        stack = stacks[i]
        if total.terms and stack:
            carry[i] = as_sum(initial[i], aval, stack) + total
    return [
        *(carry.get(i, initial[i]) for i in range(count)),
        *(_for_all_turns(y, args) for y in ys),
    ]
