"""Evaluates calls, branches and `shard_map` on symbolic arrays."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, AxisSpec, PyTree
from sparse_nnx.autodiff import values
from sparse_nnx.autodiff.boundary import Evaluate, Traced, hide, nothing, reveal
from sparse_nnx.autodiff.tracking import Tracked
from sparse_nnx.autodiff.values import (
    ZERO,
    BroadcastTable,
    Outer,
    StandIn,
    Sum,
    UniformArray,
    Value,
    build,
)
from sparse_nnx.inputs.terms import DenseTerm, Terms
from sparse_nnx.ops.lookup import count_once


def _placed(xs: Sequence[Value], shardings: Sequence[object] | None) -> list[Value]:
    """Applies the shardings that an inlined `jit` stated for its operands or results."""

    def place(x: Value, sharding: PyTree) -> Value:
        if isinstance(x, StandIn) or not isinstance(sharding, jax.sharding.Sharding):
            return x
        return jax.jit(lambda x: x, out_shardings=sharding)(x)

    return list(xs) if shardings is None else [*map(place, xs, shardings)]


def _behind_barrier(args: list[Value]) -> list[Value]:
    """The operands of a recomputation, behind the barrier that keeps XLA from undoing it."""
    held: dict[object, dict[int, Value]] = {}
    for i, x in enumerate(args):
        if isinstance(x, jax.core.Tracer):
            # A barrier would give all its results the manual axes of any operand.
            held.setdefault(jax.typeof(x).manual_axis_type, {})[i] = x
    after = {
        i: x for alike in held.values() for i, x in jax.lax.optimization_barrier(alike).items()
    }
    return [after.get(i, x) for i, x in enumerate(args)]


def call(evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Value], body: Tracked) -> list[Value]:
    """Inlines a `jit` or a `remat`."""
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"] is not False:
        args = _behind_barrier(args)
    results = evaluate(body, _placed(args, eqn.params.get("in_shardings")))
    return _placed(results, eqn.params.get("out_shardings"))


def cond(
    evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Value], *branches: Tracked
) -> list[Value]:
    """Evaluates a `cond`. Each branch's gradient is padded with empty terms to a common structure.

    For a gradient, each branch returns the terms of all: its own, and padding for the others'.
    """
    index, *operands = args
    avals: list[Aval] = [var.aval for var in eqn.outvars]
    stacks = branches[0].stacks_of(branches[0].jaxpr.outvars)

    def run(branch: Tracked) -> list[Value]:
        return [hide(x, operands) for x in evaluate(branch, operands)]

    traced = [Traced(functools.partial(run, branch)) for branch in branches]
    columns = list(zip(*(each.types for each in traced), strict=True))

    def unify(x: Value, j: int) -> Value:
        cases, aval = columns[j], avals[j]
        kind = values.common_kind(cases)
        stack = next(
            (case.stack for case in cases if isinstance(case, Sum) and case.stack), stacks[j]
        )
        if kind == "sum":
            if len({case.carried if isinstance(case, Sum) else () for case in cases}) > 1:
                raise next(case.carried[0] for case in cases if getattr(case, "carried", ()))
            return x if stack is None else values.as_sum(reveal(x, operands), aval, stack)
        if kind == "filled":
            x = values.as_filled(x, aval)
        elif kind == "whole" and any(isinstance(getattr(y, "array", 0), Outer) for y in cases):
            x = values.as_whole(x, aval, cases)
        else:
            return build(reveal(x, operands), aval)
        return jax.tree.map(lambda y: _meshes.varying_like(y, aval), x)

    def unified(branch: Traced) -> list[Value]:
        return [unify(x, j) for j, x in enumerate(branch())]

    traced = [Traced(functools.partial(unified, each)) for each in traced]

    def take(taken: int) -> list[PyTree]:
        return [
            [x if b == taken else nothing(each.types[j]) for b, each in enumerate(traced)]
            if isinstance(x, Sum)
            else x
            for j, x in enumerate(traced[taken]())
        ]

    def joined(x: PyTree) -> Value:
        if not isinstance(x, list):
            return reveal(x, operands)
        return dataclasses.replace(sum(x, ZERO), carried=x[0].carried)

    results = jax.lax.switch(index, [functools.partial(take, b) for b in range(len(branches))])
    return [*map(joined, results)]


def _full(spec: jax.P, aval: Aval) -> AxisSpec:
    return (*spec, *[None] * aval.ndim)[: aval.ndim]


def _named(spec: AxisSpec) -> set[str]:
    return set(jax.tree.leaves(list(spec)))


def _array_spec(x: BroadcastTable, spec: AxisSpec) -> jax.P:
    return jax.P(*(spec[dim] for dim in x.dims), *spec[-2:])


def _entering(x: Value, spec: jax.P, aval: Aval) -> tuple[Value, PyTree]:
    """An operand of a `shard_map`, and the specs of its leaves."""
    if not isinstance(x, UniformArray | BroadcastTable):
        return (x, spec) if values.is_zero(x) else (build(x, aval), spec)
    full = _full(spec, aval)
    specs = jax.tree.map(lambda _: jax.P(*full[:-2]), x)
    return x, dataclasses.replace(specs, array=_array_spec(x, full)) if isinstance(
        x, BroadcastTable
    ) else specs


def _leaving_sum(x: Sum, spec: AxisSpec, aval: Aval, axes: set[str]) -> PyTree | None:
    """Sparse terms leave with one more axis of ids, which has an entry for each device."""
    if x.stack is None or _named(spec[-2:]) - set(x.stack.axes):
        return None
    sparse = count_once(x.stack, aval, Terms(x.sparse), axes).sparse
    if not all(_meshes.varying(term) >= axes for term in sparse):
        return None
    touched = (DenseTerm(None, _meshes.on_any(t.touched, axes), t.table) for t in x.dense)  # type: ignore[arg-type]
    return (
        [term.values for term in x.dense],
        x.known().with_terms(Terms((), tuple(touched))),
        jax.tree.map(lambda y: jnp.expand_dims(y, aval.ndim - 2), sparse),
    )


def shard_map(
    evaluate: Evaluate, eqn: core.JaxprEqn, args: list[Value], body: Tracked
) -> list[Value]:
    """Evaluates a `shard_map`.

    Each output becomes dense arrays, metadata and sparse terms, each with its own spec.
    """
    params, axes = eqn.params, eqn.params["newly_manual_axes"]
    inner: list[Aval] = [var.aval for var in body.jaxpr.outvars]
    specs = [*map(_full, params["out_specs"], inner)]
    entering = [*map(_entering, args, params["in_specs"], (var.aval for var in eqn.invars))]
    operands, in_specs = [x for x, _ in entering], [spec for _, spec in entering]

    def leaving(x: Value, spec: AxisSpec, aval: Aval, operands: Sequence[Value]) -> PyTree:
        if isinstance(x, Sum) and not values.is_zero(x):
            parts = _leaving_sum(x, spec, aval, axes - _named(spec[:-2]))
            return parts or (build(x, aval), None, None)
        small = hide(x, operands)
        if isinstance(small, BroadcastTable):
            given = in_specs[small.array.operand] if isinstance(small.array, Outer) else None
            fits = isinstance(given, BroadcastTable) and given.array == _array_spec(small, spec)
        else:
            fits = isinstance(small, StandIn)
        if fits and _meshes.varying(small) <= _named(spec[:-2]):
            return None, small, None
        return build(x, aval), None, None

    def per_device(*operands: Value) -> list[PyTree]:
        results = zip(evaluate(body, operands), specs, inner, strict=True)
        return [leaving(*each, operands) for each in results]

    def part_specs(given: jax.P, spec: AxisSpec) -> PyTree:
        devices = tuple(a for a in params["mesh"].axis_names if a in axes - _named(spec[:-2]))
        return given, jax.P(*spec[:-2]), jax.P(*spec[:-2], devices)

    def joined(arrays: PyTree, small: Value | None, sparse: PyTree) -> Value:
        if small is None:
            return arrays
        if not isinstance(small, Sum) or sparse is None:
            return reveal(small, operands)
        dense = (dataclasses.replace(x, values=y) for x, y in zip(small.dense, arrays, strict=True))
        return small.with_terms(Terms(sparse, tuple(dense)))

    results = jax.shard_map(
        per_device,
        mesh=params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=[*map(part_specs, params["out_specs"], specs)],
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*operands)
    return [joined(*parts) for parts in results]
