"""The optimizers' state, and the training step."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool

from sparse_nnx import _meshes
from sparse_nnx._types import Count, Flag, Stored
from sparse_nnx.inputs.counting import MOST, saturating_add
from sparse_nnx.inputs.prepare import total_invalid
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.ops import checks, row_order
from sparse_nnx.ops.checks import refuse_integers
from sparse_nnx.ops.lookup import count_once
from sparse_nnx.ops.processor import GradientProcessor
from sparse_nnx.ops.update import Controls, update
from sparse_nnx.storage.array import BFLOAT16
from sparse_nnx.storage.rounding import seed_of
from sparse_nnx.storage.slots import slots_of
from sparse_nnx.tables import initialize
from sparse_nnx.tables.grad import (
    SparseGrad,
    check_grad,
    dense_terms,
    make_grad,
    terms_of,
    token_of,
)
from sparse_nnx.tables.layout import HasLayout, Layout, rebuilt
from sparse_nnx.tables.tables import EmbeddingTables

_Static = tuple[Layout, GradientProcessor | None]


def as_sparse(grads: SparseGrad | EmbeddingTables) -> SparseGrad:
    """A gradient of either kind as a `SparseGrad`. `jax.grad` gives `EmbeddingTables`."""
    if isinstance(grads, SparseGrad):
        return grads
    if not isinstance(grads, EmbeddingTables):
        raise TypeError(
            f"Expected a SparseGrad, got a {type(grads).__name__}. Make one from the outputs' "
            "gradients with tables.grad(ids, d_out)."
        )
    pairs = zip(grads._layout.stacks, grads._stored, strict=True)
    dense = (term for stack, x in pairs if stack.optimizer for term in dense_terms(stack, x))
    token = jnp.zeros(grads._batch_shape, jnp.uint32)
    return make_grad(grads._layout, Terms(dense=tuple(dense)), token)


def as_flag(where: Flag) -> Bool[Array, ""]:
    """`where` as a boolean scalar on which all devices agree."""
    flag = jnp.asarray(where)
    if flag.shape or flag.dtype != bool:
        raise ValueError(f"where must be one boolean, got {flag.dtype}{list(flag.shape)}.")
    if axes := sorted(_meshes.varying(flag)):
        raise ValueError(
            f"where may differ between the devices along {axes}, but all must agree. Compute it "
            "from snx.global_norm(grads), or reduce it with jax.lax.pmin."
        )
    return flag


def next_step(step: Count, taken: Bool[Array, ""]) -> Count:
    """The count stops one short of int32's limit, so that a rule's `step + 1` can't wrap."""
    return jnp.minimum(step + taken.astype(jnp.int32), MOST - 1)


def counter(layout: Layout, value: int = 0) -> Count:
    """A new int32 scalar, on every device of the layout's mesh."""
    if layout.mesh is None or _meshes.manual_axes():
        return jnp.array(value, jnp.int32)
    everywhere = jax.NamedSharding(layout.mesh, PartitionSpec())
    return jax.jit(jnp.copy, out_shardings=everywhere)(np.int32(value))


@jax.tree_util.register_pytree_with_keys_class
class OptimizerState(HasLayout):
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

    __slots__ = ("_processor", "_slots", "_step", "_invalid_ids")

    def __init__(
        self,
        layout: Layout,
        processor: GradientProcessor | None,
        slots: Sequence[dict[str, Stored]],
        step: Count,
        invalid_ids: Count,
    ) -> None:
        self._layout, self._processor, self._slots = layout, processor, tuple(slots)
        self._step, self._invalid_ids = step, invalid_ids

    @classmethod
    def init(
        cls, tables: EmbeddingTables, processor: GradientProcessor | None = None
    ) -> "OptimizerState":
        """The state before the first step.

        Args:
          tables: the tables to train. Each one's spec names its rule.
          processor: acts on each table's gradient by itself, before the rule.
        """
        if not isinstance(processor, GradientProcessor | None):
            raise TypeError(f"processor must be a GradientProcessor or None, got {processor!r}.")
        if tables._batch_shape:  # As in an ensemble, or a stack of layers.
            return jax.vmap(lambda tables: cls.init(tables, processor))(tables)
        layout = tables._layout
        slots = [
            {n: initialize.initial_slot(stack, n, x) for n, x in slots_of(stack.optimizer).items()}
            for stack in layout.stacks
        ]
        return cls(layout, processor, slots, counter(layout), counter(layout))

    @property
    def step(self) -> Count:
        """The number of updates so far."""
        return self._step

    @property
    def invalid_ids(self) -> Count:
        """How many ids in those updates were outside their table, and so acted as padding."""
        return self._invalid_ids

    def update(
        self, tables: EmbeddingTables, grads: SparseGrad | EmbeddingTables, where: Flag = True
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        """One step: sums each touched row's gradients and runs its table's rule on it once.

        It works in place under a `jit` that donates `tables` and the state.

        Args:
          tables: those that the state was made for.
          grads: their gradient. A dense one, as `jax.grad` gives, touches every row.
          where: one boolean. If it is false nothing changes, not even `step`.

        Returns:
          The new tables and the new state.

        Raises:
          ValueError: if the tables, the gradient and the state don't belong together.
        """
        if (
            isinstance(tables, EmbeddingTables)
            and tables._layout.is_integer > self._layout.is_integer
        ):
            refuse_integers("trained")
        if not isinstance(tables, EmbeddingTables) or tables._layout.stacks != self._layout.stacks:
            raise ValueError(
                f"This state was made for tables with {self._layout}. Call "
                "state.update(tables, grads) with those, or make another with OptimizerState.init."
            )
        grad = as_sparse(grads)
        check_grad(grad, self._layout)
        checks.check_vma()
        return self._stepped(tables, grad, as_flag(where))

    def get_slots(self, name: str) -> dict[str, Array]:
        """The slots of table `name` by slot name: `[V, D]` each, or `[V]` if per-row."""
        index, table = self._layout.locate(name)
        stack = self._layout.stacks[index]
        return {
            slot: row_order.read_logical(stack, table, storage, self._slots[index][slot])
            for slot, storage in stack.slot_storages.items()
        }

    def partition_specs(self) -> "OptimizerState":
        """This pytree with a `PartitionSpec` for each leaf, for `shard_map`."""
        pairs, batch_axes = (
            zip(self._layout.stacks, self._slots, strict=True),
            len(self._batch_shape),
        )
        slots = [dict.fromkeys(slots, stack.batched_spec(batch_axes)) for stack, slots in pairs]
        static = self._layout, self._processor
        return self.tree_unflatten(static, (*slots, PartitionSpec(), PartitionSpec()))

    def __reduce__(self) -> tuple[object, ...]:
        children, static = self.tree_flatten()
        return rebuilt, (type(self), static, children)

    def __repr__(self) -> str:
        pairs = zip(self._layout.stacks, self._slots, strict=True)
        slots = {stack.name: list(slots) for stack, slots in pairs}
        return f"OptimizerState(step={self.step}, invalid_ids={self.invalid_ids}, slots={slots})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return getattr(self._step, "shape", ())

    def _stepped(
        self, tables: EmbeddingTables, grad: SparseGrad, where: Bool[Array, ""]
    ) -> tuple[EmbeddingTables, "OptimizerState"]:
        processor = self._processor
        config = None if processor is None or processor == GradientProcessor() else processor.config
        stored, slots = list(tables._stored), list(self._slots)
        all_terms, token = terms_of(grad), token_of(grad)
        for i, stack in enumerate(self._layout.stacks):
            if stack.optimizer is None or not (terms := all_terms.of(stack.tables)):
                continue
            arrays = [stored[i], *(slots[i][name] for name in stack.slot_storages)]
            for storage, x in zip(
                [stack.storage, *stack.slot_storages.values()], arrays, strict=True
            ):
                checks.check_stored(stack, storage, x)
            scalars = tuple(map(jnp.asarray, stack.optimizer.get_hyperparameters(self.step)))
            seed = seed_of(self.step) if stack.dtype == BFLOAT16 else jnp.int32(0)
            terms, controls = (
                count_once(stack, stored[i], terms),
                Controls(scalars, where, token, seed),
            )
            stored[i], *new = update(stack, arrays, terms, controls, config=config)
            slots[i] = dict(zip(stack.slot_storages, new, strict=True))
        invalid = jnp.where(where, total_invalid(term.batch for term in all_terms.sparse), 0)
        return EmbeddingTables(tables._layout, tuple(stored)), OptimizerState(
            self._layout,
            processor,
            slots,
            next_step(self.step, where),
            saturating_add(self.invalid_ids, invalid),
        )

    def tree_flatten(self) -> tuple[tuple, _Static]:
        return (*self._slots, self._step, self._invalid_ids), (self._layout, self._processor)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], _Static]:
        children, static = self.tree_flatten()
        names = [*(stack.key for stack in self._layout.stacks), "step", "invalid_ids"]
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: tuple) -> "OptimizerState":
        *slots, step, invalid_ids = children
        return cls(static[0], static[1], slots, step, invalid_ids)
