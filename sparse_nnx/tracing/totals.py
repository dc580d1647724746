"""The totals over tables' gradients that a traced transform asks for, a stack at a time."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sparse_nnx._arrays import over_members
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.ops.norms import reduce_rows, squares_and_rows
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tracing.rows import RowFunction


class SetGradient(NamedTuple):
    """The gradient of a set of tables, whose members along the batch axes count as more rows."""

    stacks: Sequence[Stack]
    terms: Terms
    batch_axes: int = 0


class GradientTotals:
    """The `Totals` of some sets by their path. A table's key is that path and its name."""

    def __init__(self, sets: Mapping[str, SetGradient]) -> None:
        self._sets = sets
        self._squares: dict[str, dict[Stack, Array]] = {}
        self._reduced: list[tuple[Hashable, Sequence[Array], list[Array]]] = []

    def _find(self, key: Any) -> tuple[SetGradient, Stack, Table]:
        own = self._sets[key[0]]
        return next((own, s, t) for s in own.stacks for t in s.tables if t.name == key[1])

    def squares(self, table: Any) -> Array:
        own, stack, found = self._find(table)
        if not own.terms.of([found]):
            return jnp.float32(0)
        if table[0] not in self._squares:
            stacks = [x for x in own.stacks if x.optimizer and own.terms.of(x.tables)]
            compute = over_members(functools.partial(squares_and_rows, stacks), own.batch_axes)
            totals = compute([own.terms.of(x.tables) for x in stacks])
            self._squares[table[0]] = {x: y[0] for x, y in zip(stacks, totals, strict=True)}
        by_table = self._squares[table[0]].get(stack)
        return (
            jnp.float32(0) if by_table is None else by_table[..., stack.tables.index(found)].sum()
        )

    def reduce(
        self, table: Any, op: str, function: RowFunction, scalars: Sequence[Array]
    ) -> tuple[Array, Array]:
        own, stack, found = self._find(table)
        if not own.terms.of([found]) or stack.optimizer is None:
            return jnp.float32({"sum": 0, "max": -jnp.inf, "min": jnp.inf}[op]), jnp.int32(0)
        static: dict[str, Any] = {"function": function, "op": op, "width": found.width}
        key = table[0], stack, *static.values()
        for known_key, known_scalars, results in self._reduced:  # noqa: B007
            if known_key == key and all(
                a is b for a, b in zip(scalars, known_scalars, strict=True)
            ):
                break
        else:
            compute = functools.partial(
                reduce_rows, stack, scalars=[*map(jnp.asarray, scalars)], **static
            )
            alike = own.terms.of(x for x in stack.tables if x.width == found.width)
            results = over_members(compute, own.batch_axes)(alike)
            self._reduced.append((key, scalars, results))
        totals, rows = (x[..., stack.tables.index(found)] for x in results)
        return getattr(jnp, op)(totals), rows.sum()
