"""Whatever works around Flax or optax. Each part names the upstream change that would end it.

Only this file looks at stack frames, or keeps context variables and tables of objects.
"""

import contextlib
import contextvars
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
import yaml  # type: ignore[import-untyped]
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from sparse_nnx._types import PyTree
from sparse_nnx.ops.checks import refuse_integers
from sparse_nnx.tables.grad import Seal, layout_of
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.loading import adopt_tables
from sparse_nnx.tables.tables import EmbeddingTables, hooks
from sparse_nnx.tracing.stages import SKIPPED_OPTIMIZER, SKIPPED_STAGE

_FRAMES = 7  # Enough to pass the layers of `jax.tree.map` or `jnp.copy`.


def _is_called_by(matches: Callable[[types.FrameType], bool]) -> bool:
    frame = sys._getframe(2).f_back
    for _ in range(_FRAMES):
        if frame is None or matches(frame):
            return frame is not None
        frame = frame.f_back
    return False


# `nnx.Optimizer` and Flax's `TrainState` would train tables as dense leaves, by the wrong rule. All
# that they call of ours is the pytree protocol. A way for a pytree to refuse `optax.apply_updates`
# would end this.


def _refuse_inside_apply_updates() -> None:
    if _is_called_by(lambda frame: frame.f_code is optax.apply_updates.__code__):
        raise TypeError(
            "optax is being applied to embedding tables, which would ignore their own "
            "optimizers and move frozen ones. Train with snx.Optimizer in place of "
            "nnx.Optimizer, snx.linen.TrainState in place of Flax's, or OptimizerState.update."
        )


hooks.on_unflatten = _refuse_inside_apply_updates


# `nnx.EMA` copies a variable as `type(x)(jnp.copy(x.get_value()))`, and `jnp.copy` can only return
# one array. So tables give it an empty placeholder, on which all arithmetic raises, and the
# variable's constructor trades that for a copy. If EMA used `jax.tree.map`, this would end.

_PLACEHOLDER = Seal("sparse_nnx_tables", "EmbeddingTables: read one with get_table()")
_being_copied: contextvars.ContextVar[tuple[jax.tree_util.PyTreeDef, list[weakref.ref]]] = (
    contextvars.ContextVar("sparse_nnx_copying")
)


def _placeholder_for_ema(tables: EmbeddingTables) -> jax.Array | None:
    if not _is_called_by(lambda frame: frame.f_globals.get("__name__") == "flax.nnx.training.ema"):
        return None
    if layout_of(tables).is_integer:
        refuse_integers("averaged")
    leaves, structure = jax.tree.flatten(tables)
    _being_copied.set((structure, [weakref.ref(x) for x in leaves]))
    return _PLACEHOLDER.close(jnp.zeros(0, jnp.uint32))


hooks.as_array = _placeholder_for_ema


def redeemed(value: PyTree) -> PyTree:
    """Turns a placeholder back into a copy of its tables. Any other value is returned as it is."""
    if not _PLACEHOLDER.holds(value):
        return value
    structure, leaves = _being_copied.get()
    return jax.tree.map(jnp.copy, structure.unflatten(leaf() for leaf in leaves))


# `nnx.merge(graphdef, state)` builds a module around the state's variables, whose tables may have
# another model's rules. So a module also keeps its layout as a static attribute, which travels in
# the graphdef. Flax fills in a new module's attributes one by one and without `__setattr__`, so the
# two are descriptors, and whichever is set last makes the tables agree with the layout. A hook that
# runs after a merge would end this.

# The module that last adopted some tables, and what it made of them.
_adopters: weakref.WeakKeyDictionary[
    EmbeddingTables, tuple[weakref.ref[Any], weakref.ref[EmbeddingTables]]
] = weakref.WeakKeyDictionary()


def tables_in(variable: object) -> EmbeddingTables | None:
    """The tables in a variable, if any. A module of gradients or of specs may hold anything."""
    value = variable.get_raw_value() if isinstance(variable, nnx.Variable) else None
    return value if isinstance(value, EmbeddingTables) else None


def _adopted(module: Any, layout: Layout, source: EmbeddingTables) -> nnx.Variable:
    """A new variable, since the state's may belong to another model. Tied modules share it."""
    if source in _adopters:
        twin, tables = _adopters[source][0](), _adopters[source][1]()
        if twin and tables and tables_in(twin.embedding) is tables and layout_of(tables) == layout:
            return twin.embedding
    variable = module.embedding.copy(adopt_tables(layout, source))
    _adopters[source] = weakref.ref(module), weakref.ref(variable.get_raw_value())
    return variable


class Reconciled:
    """An attribute that lives in the module's `__dict__`, and is checked when it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, module: Any, value: object) -> None:
        attributes = vars(module)
        attributes[self._name] = value
        layout, tables = attributes.get("_layout"), tables_in(attributes.get("embedding"))
        if layout is not None and tables is not None and layout_of(tables) != layout:
            attributes["embedding"] = _adopted(module, layout, tables)

    def __delete__(self, module: Any) -> None:
        del vars(module)[self._name]


# A stage of a chain sees only a tree of arrays, and can't be told which of them are tables. So
# while a transform is traced, `dense_only` learns that from here. If optax passed keyword arguments
# to `init`, as it does to `update`, this would end.

Split: TypeAlias = Callable[[PyTree], tuple[PyTree, Callable[[PyTree, Callable], PyTree]]]
"""Takes the tables out of a tree. It also gives a function that puts them back beside new dense
leaves, after applying a function to each."""


def _without_tables(tree: PyTree) -> tuple[PyTree, Callable[[PyTree, Callable], PyTree]]:
    return tree, lambda dense, _: dense


_split = contextvars.ContextVar[Split]("sparse_nnx_split", default=_without_tables)


@contextlib.contextmanager
def tables_split_by(split: Split) -> Iterator[None]:
    token = _split.set(split)
    try:
        yield
    finally:
        _split.reset(token)


def dense_only(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Says that a transform is meant for the dense weights alone.

    Tables pass through it untouched. Without it, a transform either acts on the tables too, or is
    refused.

    Args:
      tx: a whole transform, or one stage of a chain.

    Returns:
      A transform that does the same, with the same state.

    >>> embed = snx.Embed(9, 2, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0))
    >>> optimizer = snx.Optimizer(embed, snx.dense_only(optax.MultiSteps(optax.adam(0.1), 4)))
    """

    def init(params: optax.Params) -> optax.OptState:
        dense, _ = _split.get()(params)
        with tables_split_by(_without_tables):
            return tx.init(dense)

    def update(updates: optax.Updates, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        dense, join = _split.get()(updates)
        params = None if params is None else _split.get()(params)[0]
        with tables_split_by(_without_tables):
            dense, state = optax.with_extra_args_support(tx).update(dense, state, params, **extra)
        name = SKIPPED_OPTIMIZER if jax.tree.leaves(state) else SKIPPED_STAGE
        return join(dense, functools.partial(checkpoint_name, name=name)), state

    return optax.GradientTransformationExtraArgs(init, update)


# `nnx.bridge.to_linen` names a variable's collection by its exact type, and its registry has room
# for one type under each name. A table must be in "params" to be trained, so it is registered under
# a second "params", which the registry does not take for the first. A bridge that looked at base
# classes would end this.


class _SecondName(str):
    is_registered = False

    def __eq__(self, other: object) -> bool:
        is_registering = not self.is_registered or not getattr(other, "is_registered", True)
        return self is other or (not is_registering and super().__eq__(other))

    __hash__ = str.__hash__


def put_in_params(kind: type[nnx.Variable]) -> None:
    name = _SecondName("params")
    nnx.register_variable_name(name, kind)
    name.is_registered = True


# Linen's `tabulate` prints a module's variables with `yaml.safe_dump`, which refuses a class that
# it does not know. If it printed any pytree, this would end.


def _as_yaml(dumper: yaml.SafeDumper, tables: EmbeddingTables) -> yaml.Node:
    stacks = layout_of(tables).stacks
    shapes = {t.name: f"{x.storage.kind}[{t.rows},{t.width}]" for x in stacks for t in x.tables}
    return dumper.represent_dict(shapes)


yaml.SafeDumper.add_representer(EmbeddingTables, _as_yaml)
