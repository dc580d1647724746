"""Lists what a tree holds, under the names that a checkpoint uses."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np
from flax import nnx

from sparse_nnx._types import AnyMesh, PyTree
from sparse_nnx.nn.optimizer import Optimizer
from sparse_nnx.nn.variables import UNNAMED_TABLES, UnnamedTableState, Watch
from sparse_nnx.storage.stack import Stack, StoredArray, Table
from sparse_nnx.tables import ledger
from sparse_nnx.tables.data import Facade, data_of
from sparse_nnx.tables.grad import SparseGrad, batch_shape_of, layout_of
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.vocabulary.key_map import KeyMap
from sparse_nnx.vocabulary.vocabulary import Vocabulary, key_map_of

_SPARSE = EmbeddingTables | OptimizerState | SparseGrad | Vocabulary
Path = tuple[str, ...]


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree)


def _names(keys: jax.tree_util.KeyPath) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


@dataclasses.dataclass(frozen=True)
class Item:
    """A dense leaf, a set of tables, an optimizer state or a vocabulary.

    Attributes:
      path: where it is in the tree.
      alias: for the table of an unnamed `Embed`, that module's path within its model, which
        is empty if it is the model. A vocabulary that stands alone goes by its path.
      is_optional: whether it is a dense leaf that starts as zeros if a checkpoint lacks it.
    """

    path: Path
    value: Any
    alias: str | None = None
    is_optional: bool = False

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """The stacks whose arrays this item holds. A dense leaf has none."""
        if isinstance(self.value, Vocabulary):
            return (key_map_of(self.value)[0].space.buckets,)
        return layout_of(self.value).stacks if isinstance(self.value, Facade) else ()

    @property
    def kind(self) -> str:
        kinds = {EmbeddingTables: "table", OptimizerState: "state", Vocabulary: "vocabulary"}
        return next((kinds[cls] for cls in kinds if isinstance(self.value, cls)), "dense")

    @property
    def mesh(self) -> AnyMesh | None:
        return self.stacks[0].mesh

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if isinstance(self.value, Vocabulary):
            return key_map_of(self.value)[0].batch_shape
        return batch_shape_of(self.value)

    @property
    def names(self) -> list[str]:
        return [name for name, *_ in self.tables()]

    def tables(self) -> list[tuple[str, int, Stack, Table]]:
        """Each table's name in a checkpoint, with its stack's index, its stack and its place."""
        if isinstance(self.value, Vocabulary):  # It may be one of several that share their arrays.
            table = self.stacks[0].tables[key_map_of(self.value)[1]]
            return [(cast(str, self.alias), 0, self.stacks[0], table)]
        return [
            (self.alias or t.name, i, s, t) for i, s in enumerate(self.stacks) for t in s.tables
        ]

    def arrays(self, index: int) -> list[StoredArray]:
        """What it stores for each row of a stack: the weights and their ledger, or the slots."""
        return [] if isinstance(self.value, Vocabulary) else data_of(self.value).arrays(index)

    def vocabulary(self, table: Table) -> tuple[KeyMap, int] | None:
        """The map that holds the keys of one of its tables, if any, and their index there."""
        if isinstance(self.value, Vocabulary):
            return key_map_of(self.value)
        if self.kind == "table" and layout_of(self.value).is_keyed(table.name):
            return key_map_of(self.value.vocabulary(table.name))
        return None

    def facts(self, index: int, table: Table) -> dict[str, object]:
        """The fields of a table's record besides its arrays and keys."""
        if isinstance(self.value, Vocabulary):
            return {}
        data, stack = data_of(self.value), self.stacks[index]
        rule = {"optimizer": stack.optimizer.short_name() if stack.optimizer else None}
        if self.kind == "table":
            history = ledger.History.of(ledger.on_host(data.ledgers[index].history, stack, table))
            return rule | {"ledger": ledger.saved_fields(history)}
        bookmark = ledger.Bookmark.of(ledger.on_host(data.bookmarks[index], stack, table))
        counters = {x: np.asarray(getattr(data, x)).tolist() for x in ("step", "invalid_ids")}
        if table.name in data.optax_states:
            counters["optax"] = [np.asarray(x).tolist() for x in data.optax_states[table.name]]
        return rule | counters | {"ledger": ledger.saved_fields(bookmark)}

    @property
    def step_path(self) -> Path | None:
        """For a state in an `Optimizer` or a `TrainState`, the path of that one's step."""
        is_owned = self.kind == "state" and self.path[-2:-1] in (("tables",), ("table_states",))
        return (*self.path[:-2], "step") if is_owned else None

    def dense_leaves(self) -> list[tuple[Path, Any]]:
        """`[(path, value)]` if the item is a dense leaf and not callable, otherwise `[]`."""
        return [] if self.stacks or callable(self.value) else [(self.path, self.value)]


class Inventory:
    """The items of a pytree that may hold NNX objects, and a way to put it together again."""

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree
        self._outer: jax.tree_util.PyTreeDef
        outer, self._outer = jax.tree.flatten_with_path(tree, is_leaf=self._is_outer_leaf)
        self._is_node = [_is_node(x) for _, x in outer]
        # Splitting them together keeps what they share shared.
        self._graphdef, state = nnx.split([x for _, x in outer if _is_node(x)])
        roots = [_names(keys) for keys, x in outer if _is_node(x)]
        self._variables: list[Any] = list(nnx.to_flat_state(state))
        containers = [(roots[p[0]], tuple(map(str, p[1:])), x) for p, x in self._variables]
        containers += [((), _names(keys), x) for keys, x in outer if not _is_node(x)]
        self.items: list[Item] = []
        self._containers: list[Any] = []
        for root, path, container in containers:
            value = container.get_raw_value() if isinstance(container, nnx.Variable) else container
            leaves, structure = jax.tree.flatten_with_path(
                value, is_leaf=lambda x: isinstance(x, _SPARSE)
            )
            self._containers.append((container, structure))
            is_optional = isinstance(container, Watch)
            self.items += [
                Item(root + path + _names(k), x, _alias(container, path, x, _names(k)), is_optional)
                for k, x in leaves
            ]
        for item in self.items:
            if isinstance(item.value, SparseGrad):
                raise TypeError(f"A checkpoint can't hold the gradient at {'/'.join(item.path)!r}.")

    @staticmethod
    def _is_outer_leaf(x: object) -> bool:
        return _is_node(x) or isinstance(x, _SPARSE | nnx.Variable)

    def counted_states(self) -> list[Path]:
        """The paths of the innermost optax states that count their steps, as Adam's does."""

        def is_counted(x: Any) -> bool:
            return type(x).__module__.startswith("optax.") and "count" in getattr(x, "_fields", ())

        def below(path: Path, tree: PyTree, is_root: bool) -> Iterator[Path]:
            def is_leaf(x: object) -> bool:
                return _is_node(x) or (is_counted(x) and (is_root or x is not tree))

            for keys, x in jax.tree.leaves_with_path(tree, is_leaf):
                own = path + _names(keys)
                if is_counted(x):
                    yield from list(below(own, x, False)) or [own]
                for inner, node in nnx.iter_graph(x) if _is_node(x) else ():
                    if isinstance(node, nnx.Optimizer | Optimizer):
                        yield from below(
                            (*own, *map(str, inner), "opt_state"), node.opt_state, True
                        )

        return list(below((), self._tree, True))

    def rebuild(self, values: list[Any]) -> PyTree:
        """A new tree like the one given, with a value for each item."""
        remaining, containers = iter(values), []
        for container, structure in self._containers:
            value = structure.unflatten([next(remaining) for _ in range(structure.num_leaves)])
            containers.append(
                container.replace(value) if isinstance(container, nnx.Variable) else value
            )
        paths = [path for path, _ in self._variables]
        state = nnx.from_flat_state(zip(paths, containers, strict=False))
        nodes, others = iter(nnx.merge(self._graphdef, state)), iter(containers[len(paths) :])
        return self._outer.unflatten([next(nodes if node else others) for node in self._is_node])


def _alias(container: object, path: Path, value: object, below: Path) -> str | None:
    if isinstance(value, Vocabulary):
        return "/".join(path + below)
    if isinstance(container, UnnamedTableState):  # The optimizer keys it by its table's path.
        path = tuple(path[-1].split("/"))
    elif not isinstance(container, UNNAMED_TABLES):
        return None
    return "/".join(path[:-1])
