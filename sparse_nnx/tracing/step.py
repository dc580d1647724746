"""One traced update of an optax transform: what it does to each table, and running it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import jax.numpy as jnp
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE
from sparse_nnx.tracing import stages
from sparse_nnx.tracing.graph import Node, Source, ancestors
from sparse_nnx.tracing.rows import RowFunction, RowStep

_DENSE_ONLY = "If that part of tx is meant for the dense weights alone, wrap it in snx.dense_only"


class Refusal(ValueError):
    """A transform was traced, and can't run on the touched rows."""


@dataclasses.dataclass(frozen=True)
class TableLeaf:
    """Stands for a table in the parameters of a transform.

    Attributes:
      key: tells it from the other tables.
      name: for messages.
      role: whether the transform trains it, leaves it to a rule of its own, or is that rule.
    """

    key: Hashable
    name: str
    shape: tuple[int, int]
    role: Literal["follows", "has rule", "frozen", "own"]

    @property
    def is_trained_here(self) -> bool:
        return self.role in ("follows", "own")


class Totals(Protocol):
    """Reduces the gradient of a table, given its key, over the touched rows."""

    def squares(self, table: Hashable) -> Array:
        """The sum of the squares."""

    def reduce(
        self, table: Hashable, op: str, function: RowFunction, scalars: Sequence[Array]
    ) -> tuple[Array, Array]:
        """The float32 "sum", "max" or "min" of a function of each row, and the count of rows."""


class Outcome(NamedTuple):
    """One step of a transform.

    Attributes:
      updates, state: the leaves of the dense weights' updates, and those of the stored state.
      steps: what to do for each table, by its key.
      factors: for a table with a rule of its own, any scalar to multiply its gradient by first.
    """

    updates: list[Array]
    state: list[Array]
    steps: dict[Hashable, RowStep]
    factors: dict[Hashable, Array]


def refuse_following(table: TableLeaf, cause: str) -> NoReturn:
    owner = "Its optimizer" if table.role == "own" else "tx"
    fix = (
        "Give the table another rule, such as optimizer=snx.LambOptimizerSpec() or optax.adam(0.01)"
    )
    if table.role == "follows":
        fix += ", and wrap what is for the dense weights alone in snx.dense_only"
    raise Refusal(
        f"Table {table.name!r} is trained on its touched rows only. {owner} {cause}, which needs "
        f"the whole table in every step. {fix}."
    )


def _refuse_skipping(table: TableLeaf, cause: str, fix: str | None = None) -> NoReturn:
    raise Refusal(
        f"Table {table.name!r} has a rule of its own, so it would be skipped where tx {cause}. "
        f"{f'{fix}. ' if fix else ''}{_DENSE_ONLY}."
    )


def evaluate_nodes(
    nodes: Sequence[Node], values: dict[Node, Any], total: Callable[[Node], Any] | None = None
) -> list[Any]:
    """Computes nodes that are not row values. `values` has the inputs, and caches the rest."""
    for node in ancestors(nodes, lambda node: node not in values and node.op != "total"):
        if node not in values:
            if node.op == "total":
                assert total is not None
                values[node] = total(node)
            else:
                assert node.compute is not None
                values[node] = node.compute(*(values[x] for x in node.args))
    return [values[node] for node in nodes]


class _TablePlan(NamedTuple):
    """A table's `RowStep`, with nodes for values. Without `outputs`, it is frozen."""

    inputs: list[Node]
    outputs: list[Node]
    slots: tuple[str, ...] | None = None
    guards: Sequence[tuple[Node, bool]] = ()


@dataclasses.dataclass
class Step:
    """A traced update.

    Attributes:
      dropped: the inputs that belong to a table that the transform does not train, and have no
        value.
      steered: the tables with a rule of their own whose rate would follow a keyword argument.
    """

    _values: dict[Node, Any]
    _updates: list[Node]
    _state: list[Node]
    _effects: list[Node]
    dropped: dict[Node, TableLeaf]
    _plans: dict[TableLeaf, _TablePlan] = dataclasses.field(default_factory=dict)
    _replaced: set[Node] = dataclasses.field(default_factory=set)
    steered: list[TableLeaf] = dataclasses.field(default_factory=list)

    def add_trained(
        self,
        table: TableLeaf,
        gradient: Node,
        weights: Node,
        update: Node,
        slots: Mapping[str, tuple[Node, Node]],
    ) -> None:
        """Adds a table that the transform trains. `slots` has the old and the new value of each."""
        outputs = [update, *(new for _, new in slots.values())]
        for node in outputs:
            if node.problem or not (node.table == table or node.uniform):
                refuse_following(table, node.problem or "gives it values that are a whole array")
        path = stages.path_of(gradient, [update])
        marks = stages.SKIPPED_STAGE, stages.SKIPPED_OPTIMIZER
        is_skipped = any(stages.is_skipped(x, *marks) for x in path)
        if is_skipped and not any(map(stages.turns_downhill, path)):
            raise Refusal(
                f"Table {table.name!r} follows tx, but snx.dense_only keeps tx's optimizer from "
                "it. Give it a rule of its own with optimizer=."
            )
        inputs = [gradient, weights, *(old for old, _ in slots.values())]
        is_frozen = update.is_zero and not slots
        self._plans[table] = _TablePlan(inputs, [] if is_frozen else outputs, tuple(slots))

    def add_with_rule(
        self, table: TableLeaf, gradient: Node, update: Node, state: list[Node], has_labels: bool
    ) -> None:
        """Adds a table with a rule of its own. `state` is its part of the new state."""
        if update not in stages.path_of(gradient, [update]):
            # A mask or a label freezes the table, unless tx just trains no weight at all.
            is_frozen = has_labels or not all(x.is_zero for x in self._updates)
            self._plans[table] = _TablePlan([gradient], [] if is_frozen else [gradient])
            return
        try:
            found = stages.find_stages(gradient, update, state)
        except stages.CannotTell as cause:
            _refuse_skipping(table, str(cause))
        if found.later_sources & Source.RATE:
            fix = "Let the table follow tx, by leaving out its optimizer=, or pass it rate_scale="
            _refuse_skipping(table, "changes its rate from outside", fix)
        may_differ = has_labels and self._updates and found.rates
        if may_differ and set(found.rates).isdisjoint(ancestors(self._updates)):
            fix = "Let the table follow that label, by leaving out its optimizer="
            _refuse_skipping(table, "gives it a label with another rate", fix)
        self.steered += [table] if found.later_sources & Source.EXTRA else []
        self._replaced.update(found.after)
        self._plans[table] = _TablePlan([gradient], [found.cut], None, found.guards)

    def check(self) -> None:
        """Raises if the dense weights, or a guard, need of a table what can't be computed."""
        guards = [flag for plan in self._plans.values() for flag, _ in plan.guards]
        rows = [node for plan in self._plans.values() for node in plan.outputs]
        results = {*self._updates, *self._state, *guards}
        for node in ancestors([*results, *self._effects, *rows]):
            cause = node.problem
            if node.is_rows and node in results:
                cause = "keeps a copy of it"
            elif node in self._replaced:
                cause = "couples all the weights after its optimizer, as a late clip does"
            elif node in self.dropped:
                _refuse_skipping(self.dropped[node], "computes the others' step from its state")
            if cause:
                table: Any = next(x.table for x in reversed(ancestors([node])) if x.is_rows)
                if table.is_trained_here:
                    refuse_following(table, cause)
                _refuse_skipping(table, cause)

    def check_nothing_steers(self, keywords: Sequence[str]) -> None:
        """For a caller that was given no `rate_scale`, by which to steer tables' own rules too."""
        for table in self.steered:
            _refuse_skipping(table, f"is steered by {keywords}", "Pass rate_scale= too")

    def run(self, totals: Totals) -> Outcome:
        values = dict(self._values)
        flags: dict[Hashable, Any] = {}

        def evaluate(nodes: Sequence[Node]) -> list[Any]:
            return evaluate_nodes(nodes, values, total)

        def at(gradient: Node, node: Node, element: float) -> Array:
            """A row value, for a row of the gradient that is all `element`."""
            function, scalars = RowFunction.of([gradient], [node])
            row = jnp.full((1, gradient.shape[1]), element, COMPUTE_DTYPE)
            return function([row], evaluate(scalars))[0]

        def total(node: Node) -> Array:
            (operand,), kind = node.args, node.eqn.primitive.name
            gradient = next(x for x in ancestors([operand], lambda x: x.is_rows) if x.is_rows)
            table: Any = gradient.table
            root = _square_root_of(operand)
            if kind == "reduce_sum" and root and stages.is_multiple_of(root, gradient):
                factor = at(gradient, root, 1)[0, 0]
                return (factor * (factor * totals.squares(table.key))).reshape(node.shape)
            op = {"reduce_sum": "sum", "reduce_max": "max", "reduce_or": "max"}.get(kind, "min")
            function, scalars = RowFunction.of([gradient], [operand])
            touched, count = totals.reduce(table.key, op, function, evaluate(scalars))
            rest = getattr(jnp, op)(at(gradient, operand, 0).astype(COMPUTE_DTYPE))
            others = table.shape[0] - count.astype(COMPUTE_DTYPE)
            both = (
                touched + others * rest if op == "sum" else getattr(jnp, f"{op}imum")(touched, rest)
            )
            return jnp.where(others > 0, both, touched).astype(node.dtype).reshape(node.shape)

        steps, factors = {}, {}
        for table, plan in self._plans.items():
            guards = tuple(plan.guards)
            if guards not in flags:
                wanted = (evaluate([flag])[0] == value for flag, value in guards)
                flags[guards] = functools.reduce(operator.and_, wanted, True)
            step = RowStep(enabled=flags[guards] if plan.outputs else False)
            gradient = plan.inputs[0]
            if (
                plan.outputs
                and plan.slots is None
                and stages.is_multiple_of(plan.outputs[0], gradient)
            ):
                if plan.outputs[0] is not gradient:
                    factors[table.key] = at(gradient, plan.outputs[0], 1)[0, 0]
            elif plan.outputs:
                function, scalars = RowFunction.of(plan.inputs, plan.outputs)
                step = RowStep(function, tuple(evaluate(scalars)), plan.slots, step.enabled)
            steps[table.key] = step
        evaluate(self._effects)
        updates, state = (
            [jnp.asarray(x, node.dtype) for x, node in zip(evaluate(nodes), nodes, strict=True)]
            for nodes in (self._updates, self._state)
        )
        return Outcome(updates, state, steps, factors)


def _square_root_of(node: Node) -> Node | None:
    """The row value of which a node is the square, if it is one."""
    is_product = node.op == "mul" and node.args[0] is node.args[1]
    is_power = node.op == "square" or (node.op == "integer_pow" and node.eqn.params["y"] == 2)
    if not (is_product or is_power):
        return None
    return node.args[0].args[0] if node.args[0].op == "abs" else node.args[0]
