"""Turns row values of a graph into a function of a few rows, and that into a kernel's rule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sparse_nnx._types import Flag
from sparse_nnx.storage.row_optimizer import slots_of
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tracing.graph import REDUCTIONS, Node, ancestors, on_any_shape

_REDUCERS = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}


class _Step(NamedTuple):
    """One value of a `RowFunction`, from earlier ones. What `detail` holds depends on `op`."""

    op: str
    args: tuple[int, ...]
    detail: Any = None


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A function `(rows, scalars) -> rows`, for arrays `[n, width]` or `[n, 1]`.

    It names no table and no size. So tables that a transform treats alike get equal functions, and
    share their compiled code.
    """

    steps: tuple[_Step, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(
        cls, inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> tuple["RowFunction", list[Node]]:
        """The function from some row values to others, and the nodes that are its scalars."""
        steps: list[_Step] = []
        scalars: list[Node] = []
        numbers: dict[Node, int] = {}

        def number(node: Node) -> int:
            if node not in numbers:
                step = step_for(node)
                numbers[node] = len(steps)
                steps.append(step)
            return numbers[node]

        def step_for(node: Node) -> _Step:
            if node in inputs:
                return _Step("input", (), (inputs.index(node), node.dtype))
            if node.op == "literal":
                return _Step("literal", (), (node.value.tobytes(), node.dtype))
            if not node.is_rows:
                scalars.append(node)
                return _Step("scalar", (), len(scalars) - 1)
            args = tuple(map(number, node.args))
            if node.op in REDUCTIONS or node.op == "choose":
                return _Step(node.op, args)
            if node.op in ("broadcast_in_dim", "reshape", "squeeze", "name"):
                width = math.prod(node.shape[1:])
                return _Step(
                    "spread", args, width if width > math.prod(node.args[0].shape[1:]) else 0
                )
            return _Step("primitive", args, (node.eqn.primitive, on_any_shape(node.eqn)))

        outputs = [node.uniform or node for node in outputs]
        for node in ancestors(outputs, lambda node: node.is_rows):  # In order, to recurse little.
            if node.is_rows:
                number(node)
        results = tuple(map(number, outputs))
        return cls(tuple(steps), results), scalars

    def __call__(self, rows: Sequence[Array], scalars: Sequence[ArrayLike]) -> list[Array]:
        values: list[Array] = []
        for op, numbers, detail in self.steps:
            args = jnp.broadcast_arrays(*(values[i] for i in numbers)) if numbers else []
            if op == "input":
                values.append(rows[detail[0]].astype(detail[1]))
            elif op == "literal":
                values.append(jnp.asarray(np.frombuffer(*detail)[0]))
            elif op == "scalar":
                x = jnp.asarray(scalars[detail])
                values.append(x.reshape(1, -1) if x.shape else x)
            elif op == "choose":
                values.append(jax.lax.select_n(*args))
            elif op == "spread":
                values.append(
                    jnp.broadcast_to(args[0], (len(args[0]), detail)) if detail else args[0]
                )
            elif op == "primitive":
                values.append(detail[0].bind(*args, **dict(detail[1])))
            else:
                values.append(_REDUCERS[op](args[0], axis=1, keepdims=True))  # type: ignore[operator]
        return [values[i] for i in self.outputs]


class RowStep(NamedTuple):
    """What an optax transform does to one table in one step.

    Attributes:
      function: from the gradient, the weights and `slots` to the update and the new slots. If
        `slots` is `None`, it only changes the gradient, which the table's own rule then takes.
      scalars: the function's.
      enabled: false if the transform skips the table in this step.
    """

    function: RowFunction | None = None
    scalars: tuple[Array, ...] = ()
    slots: tuple[str, ...] | None = None
    enabled: Flag = True

    def is_like(self, other: "RowStep") -> bool:
        """Whether two tables can take their steps in one launch."""
        if (self.function, self.slots) != (other.function, other.slots):
            return False
        pairs = zip((*self.scalars, self.enabled), (*other.scalars, other.enabled), strict=True)
        return all(a is b for a, b in pairs)


@dataclasses.dataclass(frozen=True)
class TracedRule:
    """A `RowStep` as the `RowOptimizer` of a stack whose own rule, or set of slots, is `base`.

    Its hyperparameters are those of `base`, and then the function's `count` scalars. For a function
    that makes the update itself, the former are just a factor for that update.
    """

    base: Any
    function: RowFunction
    slots: tuple[str, ...] | None
    count: int

    def _split(self, hyperparameters: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        own = len(hyperparameters) - self.count
        return hyperparameters[:own], hyperparameters[own:]

    def update_row(self, *args: Array) -> Sequence[Array]:
        g, w, *rest = args
        slots = dict(zip(slots_of(self.base), rest, strict=False))
        own, scalars = self._split(rest[len(slots) :])
        if self.slots is None:
            g = jnp.broadcast_to(self.function([g], scalars)[0], g.shape).astype(g.dtype)
            return self.base.update_row(g, w, *slots.values(), *own)
        update, *new = self.function([g, w, *(slots[name] for name in self.slots)], scalars)
        slots |= dict(zip(self.slots, new, strict=True))
        return w + math.prod(own, start=update).astype(w.dtype), *slots.values()

    def correct_for_row(self, hyperparameters: Sequence[Array], *steps: Array) -> Sequence[Array]:
        own, scalars = self._split(hyperparameters)
        return *self.base.correct_for_row(own, *steps), *scalars

    def get_hyperparameters(self, step: Array) -> Sequence[Array]:
        return self.base.get_hyperparameters(step)

    def short_name(self) -> str:
        return self.base.short_name()

    def slot_variables_initializers(self) -> tuple[Initializer, ...]:
        return self.base.slot_variables_initializers()
