"""The lookup and a train state for Flax Linen."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, struct
from flax.linen import dtypes
from jax.typing import DTypeLike

from sparse_nnx._arrays import without_derivative
from sparse_nnx._types import (
    COMPUTE_DTYPE,
    AnyMesh,
    ArrayInput,
    AxisNames,
    BackendName,
    Combiner,
    Flag,
    PyTree,
)
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.nn import mixed, single
from sparse_nnx.nn.tx_checks import checked_init
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.serving.top_k import Best
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.tables.state import OptimizerState, as_flag, next_step
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trainable import trainable
from sparse_nnx.tables.trees import is_tables


def _settings(spec: OptimizerSpec | None) -> object:
    """A rule, but for its functions: a compact module makes its schedule anew on every call."""
    if spec is None:
        return None
    public = {name: x for name, x in vars(spec).items() if not name.startswith("_")}
    plain = {k: x for k, x in public.items() if isinstance(x, int | float | str | enum.Enum)}
    return spec.short_name(), plain


class Embed(linen.Module):
    """A replacement for `flax.linen.Embed`, with the arguments of `snx.Embed`.

    Its parameter `embedding` is `EmbeddingTables` with one table, named after the module's path.

    >>> embed, ids = snx.linen.Embed(9, 4, snx.SGDOptimizerSpec()), jnp.array([1, 2])
    >>> embed.apply(embed.init(jax.random.key(0), ids), ids).shape
    (2, 4)
    """

    num_embeddings: int
    features: int
    optimizer: OptimizerSpec | None
    combiner: Combiner = "none"
    mesh: AnyMesh | None = None
    axis_name: AxisNames = None
    backend: BackendName = "auto"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer | ArrayInput = None
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype

    def setup(self) -> None:
        def make() -> EmbeddingTables:
            return single.make_table(
                self.make_rng("params"),
                self.param_dtype,
                self.mesh,
                self.axis_name,
                self.backend,
                name="/".join(self.path) or single.UNNAMED,
                vocabulary_size=self.num_embeddings,
                embedding_dim=self.features,
                initializer=self.embedding_init,
                optimizer=self.optimizer,
                combiner=self.combiner,
            )

        # Unlike `param`, `variable` does not trace the initializer again on every call.
        self.embedding = self._as_declared(self.variable("params", "embedding", make).value)

    @linen.nowrap
    def _as_declared(self, tables: object) -> EmbeddingTables:
        """Parameters that another model made must not train this one by that model's rule."""
        if not isinstance(tables, EmbeddingTables):
            raise TypeError(
                f"The parameter 'embedding' is a {type(tables).__name__}, not the tables "
                "that init makes. To start from an array [V, D], pass it as embedding_init."
            )
        spec = tables.features[0].table_spec
        problem = (
            f"This Embed is {self.num_embeddings} x {self.features} with {self.optimizer}, but its "
            f"parameter is {spec.vocabulary_size} x {spec.embedding_dim} with {spec.optimizer}. "
            "Init this model, and load the weights with set_table or snx.restore."
        )
        if (spec.vocabulary_size, spec.embedding_dim) != (self.num_embeddings, self.features):
            raise ValueError(problem)
        if self.optimizer is None and spec.optimizer is not None:
            return jax.lax.stop_gradient(tables)
        if _settings(self.optimizer) != _settings(spec.optimizer):
            return without_derivative(tables, ValueError(problem))
        return tables

    def __call__(self, inputs: Ids, *, combiner: Combiner | None = None) -> jax.Array:
        """Looks up an array of ids, `Bags` or `RaggedBags`."""
        rows = single.look_up(self.embedding, inputs, combiner or self.combiner)
        return self.promote_dtype(rows, dtype=self.dtype or COMPUTE_DTYPE, inexact=False)[0]

    def attend(self, query: ArrayInput, ids: Ids = None) -> jax.Array:
        """As `snx.Embed.attend`."""
        (query,) = self.promote_dtype(query, dtype=self.dtype or COMPUTE_DTYPE)
        return single.attend(self.embedding, query, ids)

    def top_k(self, query: ArrayInput, k: int, *, exclude: ArrayInput = None) -> Best:
        """As `snx.Embed.top_k`."""
        return self.embedding.top_k(single.table_name(self.embedding), query, k, exclude=exclude)

    def get_table(self) -> jax.Array:
        """The table as an array `[V, D]`."""
        return self.embedding.get_table(single.table_name(self.embedding))


def _split(tree: PyTree, like: PyTree) -> tuple[dict[str, Any], PyTree]:
    """A tree's tables by path, and the tree with `None` for all but the dense weights of `like`."""
    tables, is_trained = {}, iter(trainable(like, EmbeddingTables))

    def take(path: jax.tree_util.KeyPath, original: object, x: PyTree) -> PyTree:
        if is_tables(original):
            tables[jax.tree_util.keystr(path, simple=True, separator="/")] = x
        return x if next(is_trained) and not is_tables(original) else None

    return tables, jax.tree.map_with_path(take, like, tree, is_leaf=is_tables)


class TrainState(struct.PyTreeNode):
    """As Flax's `TrainState`, for any tree of parameters that holds `EmbeddingTables`.

    `tx` sees only the dense parameters. `table_states` has an `OptimizerState` for each set of
    tables, by its path.

    >>> params = {"bias": jnp.zeros(())}
    >>> state = snx.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.5))
    >>> state.apply_gradients(grads={"bias": jnp.ones(())}).params["bias"].item()
    -0.5
    """

    step: jax.Array
    apply_fn: Callable[..., Any] = struct.field(pytree_node=False)
    params: PyTree
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    opt_state: optax.OptState
    table_states: dict[str, OptimizerState]

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any],
        params: PyTree,
        tx: optax.GradientTransformation,
        processor: GradientProcessor | None = None,
        **kwargs: Any,
    ) -> "TrainState":
        """The state before the first step. `kwargs` fill the fields that a subclass adds."""
        tables, dense = _split(params, params)
        states = {path: OptimizerState.init(x, processor) for path, x in tables.items()}
        opt_state = checked_init(tx, dense, params)
        return cls(jnp.zeros((), jnp.int32), apply_fn, params, tx, opt_state, states, **kwargs)

    def apply_gradients(self, *, grads: PyTree, where: Flag = True, **kwargs: Any) -> "TrainState":
        """The state after one step. If `where` is false, only the fields in `kwargs` change."""
        tables, dense = _split(self.params, self.params)
        table_grads, dense_grads = _split(grads, self.params)
        updated = {
            path: mixed.update_tables(
                path, self.table_states[path], x, table_grads.get(path), where
            )
            for path, x in tables.items()
        }
        _, dense, opt_state = mixed.update_dense(self.tx, dense, dense_grads, self.opt_state, where)
        new_tables = (x for x, _ in updated.values())

        def latest(old: PyTree, new: PyTree) -> PyTree:
            return next(new_tables) if is_tables(old) else old if new is None else new

        params = jax.tree.map(latest, self.params, dense, is_leaf=is_tables)
        return self.replace(
            step=next_step(self.step, as_flag(where)),
            params=params,
            opt_state=opt_state,
            table_states={path: state for path, (_, state) in updated.items()},
            **kwargs,
        )
