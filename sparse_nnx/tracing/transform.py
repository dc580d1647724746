"""An optax transform, traced with its tables at their full shapes. Nothing of that size is made.

The trace is split three ways. What concerns the dense weights and the scalars runs as it is. What
concerns a table's rows becomes a rule for the kernels. Totals over a table's gradient are computed
from its touched rows. Whatever fits none of these is refused.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sparse_nnx._types import COMPUTE_DTYPE, PyTree
from sparse_nnx.optim.traced import OptaxSlot
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tracing.graph import Graph, Node, Source, ancestors
from sparse_nnx.tracing.step import Refusal, Step, TableLeaf, evaluate_nodes, refuse_following

_DELAYING = {"MultiStepsState": "optax.MultiSteps", "ApplyEvery": "optax.apply_every"}
_RATES = ("ReduceLROnPlateauState", "InjectHyperparamsState", "InjectStatefulHyperparamsState")
_ACCUMULATE = (
    "Take it out of tx, and update once with the mean: snx.sum_grads([snx.grad(lambda m: loss(m, "
    "batch) / len(batches))(model) for batch in batches])"
)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _abstract(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, COMPUTE_DTYPE) if isinstance(x, TableLeaf) else x


def _nodes_of(state: PyTree, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The path and the type of each named tuple in an optax state."""

    def is_named(x: object) -> bool:
        return hasattr(x, "_fields") and (x is not state or not path)

    for keys, x in jax.tree.leaves_with_path([state] if not path else state, is_named):
        if is_named(x):
            own = (*path, *_names(keys))
            yield own[1:], type(x).__name__
            yield from _nodes_of(x, own)


class Transform:
    """`tx` for some parameters, in which each table is a `TableLeaf`.

    Its *stored* state is the optax state without the tables' slots, which their stacks hold, and
    without anything of the tables that it does not train.

    Attributes:
      slots: for each table that it trains, by its key, the slots by name.
    """

    def __init__(self, tx: optax.GradientTransformation, params: PyTree) -> None:
        self._tx, self._params = tx, params
        self._leaves = jax.tree.leaves(params)
        self._tables = [x for x in self._leaves if isinstance(x, TableLeaf)]
        jaxpr, self._state = jax.make_jaxpr(tx.init, return_shape=True)(self._abstract_params)
        graph = Graph()
        self._inputs = self._add_inputs(graph, jaxpr.in_avals, Source.WEIGHTS)
        self._initial = graph.run(jaxpr, self._inputs)

        # A leaf of the state belongs to the parameter whose path ends its own.
        by_path = {_names(path): x for path, x in jax.tree.leaves_with_path(params)}
        self._paths = [_names(path) for path, _ in jax.tree.leaves_with_path(self._state)]
        self._mirrored: list[Any] = []
        self._slot_names: dict[int, str] = {}
        self.slots: dict[Hashable, dict[str, OptaxSlot]] = {
            table.key: {} for table in self._tables if table.is_trained_here
        }
        for i, path in enumerate(self._paths):
            start = next((n for n in range(len(path) + 1) if path[n:] in by_path), None)
            self._mirrored.append(None if start is None else by_path[path[start:]])
            table = self._table_of(i)
            if table and table.is_trained_here and self._initial[i].shape in _slot_shapes(table):
                self._slot_names[i] = self._add_slot(table, path, path[:start], self._initial[i])
        self._is_stored = [
            i not in self._slot_names and (table is None or table.is_trained_here)
            for i, table in enumerate(map(self._table_of, range(len(self._paths))))
        ]
        self._types = dict(_nodes_of(self._state))

    @property
    def _abstract_params(self) -> PyTree:
        return jax.tree.map(_abstract, self._params)

    @property
    def stored_fields(self) -> list[str]:
        """The last name on the path of each leaf of the stored state, such as "count"."""
        pairs = zip(self._paths, self._is_stored, strict=True)
        return [path[-1] if path else "" for path, is_stored in pairs if is_stored]

    def _table_of(self, i: int) -> TableLeaf | None:
        """The table that a leaf of the state belongs to, if any."""
        return self._mirrored[i] if isinstance(self._mirrored[i], TableLeaf) else None

    def _add_inputs(self, graph: Graph, avals: Sequence[Any], source: Source) -> list[Node]:
        return [
            graph.input(aval, source, x) if isinstance(x, TableLeaf) else graph.input(aval)
            for x, aval in zip(self._leaves, avals, strict=True)
        ]

    def _add_slot(
        self, table: TableLeaf, path: tuple[str, ...], place: Sequence[str], node: Node
    ) -> str:
        """Names a slot after the last field on the way to it, and finds its initial value."""
        own = self.slots[table.key]
        stem = next((name for name in reversed(place) if not name.isdigit()), "slot")
        name = next(
            x for x in (stem, *(f"{stem}_{n}" for n in range(2, len(own) + 2))) if x not in own
        )
        source = node
        while source.op == "convert_element_type":
            source = source.args[0]
        copies_weights, value = source.op == "input" and source.table == table, 0.0
        if not jnp.issubdtype(node.dtype, jnp.floating):
            refuse_following(table, f"keeps {name!r} as {node.dtype}, and not in floats")
        if not copies_weights:
            scalar = node.uniform
            if scalar is None or any(x.op in ("input", "constant") for x in ancestors([scalar])):
                refuse_following(table, f"computes the start of {name!r}")
            with jax.ensure_compile_time_eval():
                value = float(evaluate_nodes([scalar], {})[0])
        per_row = node.shape != table.shape
        own[name] = OptaxSlot(value, per_row, place=path, copies_weights=copies_weights)
        return name

    def initial_state(self, slot: Callable[[], Any] = lambda: None) -> optax.OptState:
        """The stored state before the first step, with `slot()` in the place of each slot."""
        for i in (i for i, is_stored in enumerate(self._is_stored) if is_stored):
            node, table = self._initial[i], self._table_of(i)
            if node.is_rows or node.problem or any(x.op == "total" for x in ancestors([node])):
                refuse_following(
                    table or self._tables[0], "computes its first state from the weights"
                )
        values = dict(zip(self._inputs, self._leaves, strict=True))
        leaves = []
        for i, (node, weight) in enumerate(zip(self._initial, self._mirrored, strict=True)):
            if not self._is_stored[i]:
                leaves.append(slot() if i in self._slot_names else None)
                continue
            # A step donates each leaf, so none may be another, or a weight.
            # Under `jax.set_mesh`, the copy also puts a count on the mesh, as a step will.
            is_shared = node in values
            x = jnp.asarray(evaluate_nodes([node], values)[0], node.dtype)
            x = jnp.copy(x) if is_shared or not x.shape else x
            is_placed = isinstance(weight, Array) and not isinstance(weight, jax.core.Tracer)
            if is_placed and weight.shape == x.shape and len(weight.devices()) > 1:
                x = jax.device_put(x, weight.sharding)
            leaves.append(x)
        return jax.tree.unflatten(jax.tree.structure(self._state), leaves)

    def trace(
        self, grads: Sequence[Any], state: Sequence[Any] | None, extra: Mapping[str, Any]
    ) -> "Step":
        """Traces an update, and raises if it can't run on rows.

        Args:
          grads, state: the leaves of the dense gradients and of the stored state, if there is one.
          extra: further keyword arguments of `tx.update`.
        """
        if state is not None and len(state) != sum(self._is_stored):
            raise Refusal(
                f"The optax state has {len(state)} leaves, but tx makes {sum(self._is_stored)} for "
                "this model. Make a new optimizer, or load the state with snx.restore."
            )
        for path, kind in self._types.items():
            inside = (i for i, own in enumerate(self._paths) if own[: len(path)] == path)
            for table in filter(None, map(self._table_of, inside if kind in _DELAYING else ())):
                if table.role != "frozen":
                    raise Refusal(
                        f"{_DELAYING[kind]} delays updates, but the last batch does not name the "
                        f"rows of table {table.name!r} that the earlier ones touched. "
                        f"{_ACCUMULATE}."
                    )
        dense, stored = iter(grads), iter(state or ())
        all_grads = [x if isinstance(x, TableLeaf) else next(dense) for x in self._leaves]
        all_state = [
            next(stored) if is_stored and state is not None else x
            for x, is_stored in zip(jax.tree.leaves(self._state), self._is_stored, strict=True)
        ]
        numbers = {k: x for k, x in extra.items() if isinstance(x, Array | np.ndarray | float)}
        structure: Any = jax.tree.structure(self._params)
        arguments = (
            structure.unflatten(map(_abstract, all_grads)),
            jax.tree.unflatten(jax.tree.structure(self._state), all_state),
            self._abstract_params,
            numbers,
        )

        def update(grads: PyTree, state: PyTree, params: PyTree, numbers: PyTree) -> list[Any]:
            updates, new_state = self._tx.update(grads, state, params, **{**extra, **numbers})
            before: Any = jax.tree.structure(state)
            if before != jax.tree.structure(new_state):
                raise TypeError("its state changes its structure in a step")
            return [structure.flatten_up_to(updates), new_state]

        jaxpr, graph = jax.make_jaxpr(update)(*arguments), Graph()
        avals, count = iter(jaxpr.in_avals), len(self._leaves)
        gradients = self._add_inputs(graph, [next(avals) for _ in range(count)], Source.GRADIENT)
        old_state = [self._state_input(graph, i, next(avals)) for i in range(len(all_state))]
        weights = self._add_inputs(graph, [next(avals) for _ in range(count)], Source.WEIGHTS)
        inputs = [*gradients, *old_state, *weights, *(graph.input(x, Source.EXTRA) for x in avals)]
        results = graph.run(jaxpr, inputs)
        updates, new_state = results[:count], results[count:]
        step = Step(
            dict(zip(inputs, jax.tree.leaves(arguments), strict=True)),
            [
                x
                for x, leaf in zip(updates, self._leaves, strict=True)
                if not isinstance(leaf, TableLeaf)
            ],
            [x for x, is_stored in zip(new_state, self._is_stored, strict=True) if is_stored],
            graph.effects,
            {
                node: self._mirrored[i]
                for i, node in enumerate(old_state)
                if not self._is_stored[i] and i not in self._slot_names
            },
        )
        has_labels = "MaskedState" in self._types.values()
        for table, gradient, weight, change in zip(
            self._leaves, gradients, weights, updates, strict=True
        ):
            if not isinstance(table, TableLeaf):
                continue
            own = [i for i in range(len(new_state)) if self._table_of(i) == table]
            if table.is_trained_here:
                slots = {
                    self._slot_names[i]: (old_state[i], new_state[i])
                    for i in own
                    if i in self._slot_names
                }
                step.add_trained(table, gradient, weight, change, slots)
            elif table.role == "has rule":
                step.add_with_rule(table, gradient, change, [new_state[i] for i in own], has_labels)
        step.check()
        return step

    def _state_input(self, graph: Graph, i: int, aval: Any) -> Node:
        table, path = self._table_of(i), self._paths[i]
        if table is not None:
            is_rows = i in self._slot_names or (
                not table.is_trained_here and aval.shape == table.shape
            )
            return graph.input(aval, Source.STATE, table if is_rows else None)
        innermost = next(
            (path[:n] for n in reversed(range(len(path))) if path[:n] in self._types), None
        )
        is_rate = innermost is not None and self._types[innermost] in _RATES
        return graph.input(
            aval, Source.RATE if is_rate or "hyperparams_states" in path else Source.NONE
        )


def own_transform(stack: Stack, table: Table) -> Transform:
    """A table's own transform. It sees that table alone, under the key `("", name)`."""
    tx = getattr(stack.optimizer, "tx", None)
    if tx is None:
        raise Refusal(
            f"Table {table.name!r} has no rule of its own, so it follows an optimizer's tx. Train "
            f"it with snx.Optimizer or snx.linen.TrainState, or give it optimizer=."
        )
    leaf = TableLeaf(("", table.name), table.name, (table.rows, table.width), "own")
    return Transform(tx, leaf)


def _slot_shapes(table: TableLeaf) -> list[tuple[int, ...]]:
    rows, width = table.shape
    return [table.shape] if rows in (1, width) else [table.shape, (rows, 1), (rows,)]
