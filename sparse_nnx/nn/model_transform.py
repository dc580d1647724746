"""Shows a whole model to an optax transform, with its tables as the arrays that they stand for."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_nnx._types import PyTree
from sparse_nnx.nn import shims
from sparse_nnx.optim.traced import OptaxSlot
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.data import data_of
from sparse_nnx.tables.grad import layout_of
from sparse_nnx.tables.layout import UNNAMED
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import is_tables
from sparse_nnx.tracing.step import Refusal, Step, TableLeaf
from sparse_nnx.tracing.transform import Transform


def is_trained(x: object) -> bool:
    """Whether `x` is a set of tables that are not all frozen."""
    return is_tables(x) and any(stack.optimizer for stack in layout_of(x).stacks)


def _leaf(path: str, tables: EmbeddingTables, stack: Stack, table: Table) -> TableLeaf:
    role: Any = "has rule" if stack.optimizer else "frozen"
    if stack.is_traced and stack.optimizer.tx is None:  # type: ignore[union-attr]
        role = "follows"
    name = path.rpartition("/")[0] if table.name == UNNAMED else table.name
    rows = math.prod(data_of(tables).batch_shape) * table.rows
    return TableLeaf((path, table.name), name or table.name, (rows, table.width), role)


def _as_arrays(with_frozen: bool, path: str, tables: EmbeddingTables) -> PyTree:
    """A set as `nnx.Embed` has its table, or as a dict by name if it has several."""
    layout = layout_of(tables)
    stacks = [stack for stack in layout.stacks if stack.optimizer or with_frozen]
    leaves = {t.name: _leaf(path, tables, stack, t) for stack in stacks for t in stack.tables}
    return next(iter(leaves.values()), None) if path and len(layout.table_names) == 1 else leaves


def _as_stored(path: str, tables: EmbeddingTables) -> PyTree:
    """A set in the structure of its own leaves, which a mask that was made from them has."""
    stacks = layout_of(tables).stacks
    weights = tuple({t.name: _leaf(path, tables, x, t) for t in x.tables} for x in stacks)
    return EmbeddingTables(jax.tree.map(lambda _: None, data_of(tables)).replace(weights=weights))


_VIEWS: tuple[Callable, ...] = (
    functools.partial(_as_arrays, False),
    functools.partial(_as_arrays, True),
    _as_stored,
)


def _cannot_trace(error: Exception) -> ValueError:
    return ValueError(
        "tx can't be traced with the tables among its parameters, so there is no telling what it "
        f"would do to them: {type(error).__name__}: {str(error)[:300]}. A mask or a tree of labels "
        "needs an entry for each table. Wrap a stage that is for the dense weights alone in "
        "snx.dense_only."
    )


class ModelTransform:
    """The `tx` of an optimizer, for a model that has tables.

    Args:
      params: the dense weights and the sets of tables.
      dense: the same without the tables, as `dense_only` shows it to its transform.
    """

    def __init__(self, tx: optax.GradientTransformation, params: PyTree, dense: PyTree) -> None:
        units, self._structure = jax.tree.flatten_with_path(params, is_leaf=is_tables)
        self._dense: Any = jax.tree.structure(dense)
        self._is_set = [is_tables(x) for _, x in units]
        paths = [jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in units]
        errors = []
        for view in _VIEWS:  # A mask that is a tree fits only one of them.
            shown = (
                view(k, x) if is_tables(x) else x for k, (_, x) in zip(paths, units, strict=True)
            )
            try:
                with shims.tables_split_by(self._split):
                    self._transform = Transform(tx, jax.tree.unflatten(self._structure, shown))
                return
            except Refusal:
                raise
            except Exception as error:  # It runs a user's code.
                errors.append(error)
        raise _cannot_trace(errors[0]) from errors[0]

    def _split(self, tree: PyTree) -> tuple[PyTree, Callable[[PyTree, Callable], PyTree]]:
        structure: Any = self._structure
        units = list(zip(structure.flatten_up_to(tree), self._is_set, strict=True))

        def join(dense: PyTree, change: Callable) -> PyTree:
            new = iter(self._dense.flatten_up_to(dense))
            return structure.unflatten(
                jax.tree.map(change, x) if is_set else next(new) for x, is_set in units
            )

        return self._dense.unflatten(x for x, is_set in units if not is_set), join

    def slots_at(self, path: str) -> dict[str, dict[str, OptaxSlot]]:
        """The slots of each table of a set that follows the transform."""
        slots: Any = self._transform.slots
        return {name: own for (at, name), own in slots.items() if at == path}

    def trace(self, grads: PyTree, state: PyTree, extra: Mapping[str, Any]) -> Step:
        """Traces an update of the dense gradients and the stored state, which may be `None`."""
        leaves = None if state is None else jax.tree.leaves(state)
        try:
            with shims.tables_split_by(self._split):
                return self._transform.trace(self._dense.flatten_up_to(grads), leaves, extra)
        except Refusal:
            raise
        except Exception as error:  # It runs a user's code.
            raise _cannot_trace(error) from error

    def initial_state(self, dense: PyTree, slot: Callable[[], Any]) -> optax.OptState:
        """The stored state, once it is checked that the transform can run on rows.

        One that needs keyword arguments other than the loss is checked in its first update.
        """
        for extra in ({}, {"value": jnp.zeros(())}):
            try:
                self.trace(dense, None, extra)
                break
            except ValueError as error:
                if not _lacks_argument(error.__cause__):
                    raise
        state = self._transform.initial_state(slot)

        def without_tables(x: PyTree) -> PyTree:
            return list(data_of(x).weights) if isinstance(x, EmbeddingTables) else x

        return jax.tree.map(without_tables, state, is_leaf=is_tables)


def _lacks_argument(error: BaseException | None) -> bool:
    """Whether an error says that `tx.update` takes other keywords than it was given."""
    # JAX's errors about tracers derive from TypeError, and speak of arguments too.
    return isinstance(error, KeyError) or (type(error) is TypeError and "argument" in str(error))


def transform_for(
    tx: optax.GradientTransformation, params: PyTree, dense: PyTree
) -> ModelTransform | None:
    """`None` if there is no table to train, and `tx` takes the dense weights by themselves."""
    if not hasattr(tx, "init"):
        raise TypeError(
            f"tx must be an optax transform, got a {type(tx).__name__}. A table gets a spec when "
            f"it is made, as in snx.Embed(..., optimizer=...)."
        )
    sets = [x for x in jax.tree.leaves(params, is_leaf=is_tables) if is_tables(x)]
    if sets and not any(map(is_trained, sets)):
        try:
            jax.eval_shape(tx.init, dense)
        except (TypeError, ValueError):  # Its mask has entries for the frozen tables.
            return ModelTransform(tx, params, dense)
    return ModelTransform(tx, params, dense) if any(map(is_trained, sets)) else None
