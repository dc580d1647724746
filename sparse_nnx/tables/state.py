"""The optimizers' state, and the training step."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from sparse_nnx.ops import logical
from sparse_nnx.ops.lookup import split_alike
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.ops.update import update
from sparse_nnx.optim.base import slots_of
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Layout
from sparse_nnx.tables import initialize
from sparse_nnx.tables.grad import SparseGrad, dense_terms
from sparse_nnx.tables.tables import EmbeddingTables, total_invalid

_MOST = np.iinfo(np.int32).max


def as_sparse(grads: Any) -> SparseGrad:
    """A gradient of either kind as a `SparseGrad`. `jax.grad` gives `EmbeddingTables`."""
    if isinstance(grads, SparseGrad):
        return grads
    if not isinstance(grads, EmbeddingTables):
        raise TypeError(
            f"Expected a SparseGrad, got a {type(grads).__name__}. Make one from the outputs' "
            "gradients with tables.grad(ids, d_out)."
        )
    pairs = zip(grads._layout.stacks, grads._stored, strict=True)
    dense = [term for stack, x in pairs if stack.optimizer for term in dense_terms(stack, x)]
    return SparseGrad._of(
        grads._layout, [], dense, jnp.zeros(grads._stored[0].shape[:-2], jnp.uint32)
    )


def as_flag(where: Any) -> jax.Array:
    """`where` as a boolean scalar."""
    flag = jnp.asarray(where)
    if flag.shape or flag.dtype != bool:
        raise ValueError(f"where must be one boolean, got {flag.dtype}{list(flag.shape)}.")
    if axes := sorted(meshes.varying(flag)):
        raise ValueError(
            f"where may differ between the devices along {axes}, but all must agree. Compute it "
            "from snx.global_norm(grads), or reduce it with jax.lax.pmin."
        )
    return flag


def counter(layout: Layout, value: int = 0) -> jax.Array:
    """A new int32 scalar, on every device of the layout's mesh."""
    if layout.mesh is None or meshes.manual_axes():
        return jnp.array(value, jnp.int32)
    everywhere = jax.NamedSharding(layout.mesh, PartitionSpec())
    return jax.jit(jnp.copy, out_shardings=everywhere)(np.int32(value))


@jax.tree_util.register_pytree_with_keys_class
class OptimizerState:
    """The slots of every trained table, the step and the count of invalid ids.

    >>> table = snx.TableSpec(name="t", vocabulary_size=3, embedding_dim=1,
    ...                       optimizer=snx.SGDOptimizerSpec(0.5), initializer=np.ones((3, 1)))
    >>> tables = snx.EmbeddingTables.init(
    ...     jax.random.key(0), [snx.FeatureSpec(name="f", table_spec=table)])
    >>> state = snx.OptimizerState.init(tables)
    >>> tables, state = state.update(tables, tables.grad({"f": [2, 2]}, {"f": np.ones((2, 1))}))
    >>> tables.get_table("t").tolist(), int(state.step)
    ([[1.0], [1.0], [0.0]], 1)
    """

    __slots__ = ("_layout", "_processor", "_slots", "_step", "_invalid_ids", "__weakref__")

    def __init__(
        self,
        layout: Layout,
        processor: GradientProcessor | None,
        slots: Sequence[dict[str, Any]],
        step: Any,
        invalid_ids: Any,
    ) -> None:
        self._layout, self._processor, self._slots = layout, processor, tuple(slots)
        self._step, self._invalid_ids = step, invalid_ids

    @classmethod
    def init(
        cls, tables: EmbeddingTables, processor: GradientProcessor | None = None
    ) -> "OptimizerState":
        """The state before the first step. `processor` acts on each table's gradient by itself."""
        if not isinstance(processor, GradientProcessor | None):
            raise TypeError(f"processor must be a GradientProcessor or None, got {processor!r}.")
        layout = tables._layout
        slots = [
            {
                name: initialize.initial_slot(stack, x)
                for name, x in slots_of(stack.optimizer).items()
            }
            for stack in layout.stacks
        ]
        return cls(layout, processor, slots, counter(layout), counter(layout))

    @property
    def step(self) -> jax.Array:
        """The number of updates so far."""
        return self._step

    @property
    def invalid_ids(self) -> jax.Array:
        """How many ids in those updates were outside their table, and so acted as padding."""
        return self._invalid_ids

    def update(
        self, tables: EmbeddingTables, grads: SparseGrad | EmbeddingTables, where: Any = True
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """One step: sums each touched row's gradients and runs its table's rule on it once.

        It works in place under a `jit` that donates `tables` and the state. A dense gradient, as
        `jax.grad` gives, touches every row. If `where` is false nothing changes, not even `step`.
        """
        if not isinstance(tables, EmbeddingTables) or tables._layout.stacks != self._layout.stacks:
            raise ValueError(
                f"This state was made for tables with {self._layout}. Call "
                "state.update(tables, grads) with those, or make another with OptimizerState.init."
            )
        grad = as_sparse(grads)
        grad._check(self._layout)
        meshes.check_typed()
        return _step(self, tables, grad, as_flag(where))

    def get_slots(self, name: str) -> dict[str, jax.Array]:
        """The slots of table `name` by slot name: `[V, D]` each, or `[V]` if per-row."""
        index, table = self._layout.locate(name)
        stack, slots = self._layout.stacks[index], self._slots[index]
        return {n: logical.get_logical(stack, table, slots[n]) for n in slots_of(stack.optimizer)}

    def partition_specs(self) -> "OptimizerState":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        pairs = zip(self._layout.stacks, self._slots, strict=True)
        batch_axes = getattr(self._step, "ndim", 0)
        slots = [dict.fromkeys(slots, stack.batched_spec(batch_axes)) for stack, slots in pairs]
        return type(self)(self._layout, self._processor, slots, PartitionSpec(), PartitionSpec())

    def __repr__(self) -> str:
        pairs = zip(self._layout.stacks, self._slots, strict=True)
        slots = {stack.name: list(slots) for stack, slots in pairs}
        return f"OptimizerState(step={self.step}, invalid_ids={self.invalid_ids}, slots={slots})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (*self._slots, self._step, self._invalid_ids), (self._layout, self._processor)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = self.tree_flatten()
        names = [*(stack.key for stack in self._layout.stacks), "step", "invalid_ids"]
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "OptimizerState":
        *slots, step, invalid_ids = children
        return cls(static[0], static[1], slots, step, invalid_ids)


def _step(
    state: OptimizerState, tables: EmbeddingTables, grads: SparseGrad, where: jax.Array
) -> tuple[EmbeddingTables, OptimizerState]:
    processor = state._processor
    config = None if processor is None or processor == GradientProcessor() else processor.config
    lines, slots, batches, token = list(tables._stored), list(state._slots), [], grads._open_token()
    for i, stack in enumerate(state._layout.stacks):
        sparse, dense = grads._terms(stack)
        batches += [term.batch for term in sparse]
        if stack.optimizer is None or not (sparse or dense):
            continue
        names = list(slots_of(stack.optimizer))
        arrays = [lines[i], *(slots[i][name] for name in names)]
        for array in arrays:
            meshes.check_stored(stack, array)
        hyperparameters = tuple(map(jnp.asarray, stack.optimizer.get_hyperparameters(state.step)))
        scalars = (hyperparameters, where, token)
        sparse = split_alike(stack, lines[i], sparse)
        lines[i], *new = update(stack, arrays, sparse, dense, scalars, config=config)
        slots[i] = dict(zip(names, new, strict=True))
    invalid = jnp.where(where, total_invalid(batches), 0)
    return EmbeddingTables(tables._layout, tuple(lines)), OptimizerState(
        state._layout,
        processor,
        slots,
        state.step + where.astype(jnp.int32),
        jnp.minimum(state.invalid_ids, _MOST - invalid) + invalid,
    )
