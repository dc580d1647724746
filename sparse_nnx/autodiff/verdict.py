"""Decides whether an invalid id has spoiled a gradient. `tables.faults` says what that means.

Only here are the loss, all gradients and all lookups known together, those without a gradient too.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool

from sparse_nnx._types import Count, PyTree
from sparse_nnx.autodiff.interpreter import Interpreter
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.inputs.prepare import total_invalid
from sparse_nnx.inputs.terms import Terms
from sparse_nnx.storage.stack import Table
from sparse_nnx.tables import faults
from sparse_nnx.tables.data import Facade, data_of
from sparse_nnx.tables.grad import Findings
from sparse_nnx.tables.layout import UNNAMED, Layout, name_in_model
from sparse_nnx.tables.tables import EmbeddingTables


def _name(table: Table, weights: object, sets: Mapping[str, EmbeddingTables]) -> str:
    paths = (path for path, x in sets.items() if any(y is weights for y in data_of(x).weights))
    path = next(paths, "").removesuffix("/value")  # That is the leaf of the NNX variable.
    return name_in_model(path) if table.name == UNNAMED else table.name


def _unlisted(
    interpreter: Interpreter, listed: Sequence[Batch], sets: Mapping[str, EmbeddingTables]
) -> dict[str, tuple[Array, Array]]:
    """`Findings.unlisted`, given the batches of all terms."""
    # A term usually has the very array of its lookup. Those that differ are set against each other.
    unmatched, others = list(listed), collections.defaultdict(list)
    for weights, batch in interpreter.lookups:
        same = next((i for i, x in enumerate(unmatched) if x.ids is batch.ids), None)
        if same is None:
            others[batch.table].append((weights, jax.lax.stop_gradient(batch)))
        else:
            del unmatched[same]
    found = Findings(jnp.uint32(0), {})
    for table, own in others.items():
        batches = [batch for _, batch in own]
        terms = jax.lax.stop_gradient([batch for batch in unmatched if batch.table == table])
        count = jnp.maximum(total_invalid(batches) - total_invalid(terms), 0).astype(jnp.uint32)
        more = {_name(table, own[0][0], sets): (count, faults.an_invalid_id(batches))}
        found = found.plus(Findings(jnp.uint32(0), more))
    return found.unlisted


class Verdict(NamedTuple):
    """What one call of a differentiated function came to.

    Attributes:
      may_have_nans: whether an id read as NaN, or some lookup's ids could not be checked.
      unlisted: as for `Findings`.
    """

    may_have_nans: Bool[Array, ""]
    is_spoiled: Bool[Array, ""]
    unlisted: dict[str, tuple[Array, Array]]

    @classmethod
    def of(
        cls,
        interpreter: Interpreter,
        gradients: Sequence[tuple[Layout, Terms]],
        dense: PyTree,
        sets: Mapping[str, EmbeddingTables],
    ) -> "Verdict":
        """`dense` has the loss and the other gradients, and `sets` the tables by their paths."""
        listed = [term.batch for _, terms in gradients for term in terms.sparse]
        unlisted = _unlisted(interpreter, listed, sets)
        gradients = [(layout, jax.lax.stop_gradient(terms)) for layout, terms in gradients]
        counts: list[Count] = [faults.count_invalid(*x, "nan") for x in gradients]
        counts += [count.astype(jnp.int32) for count, _ in unlisted.values()]
        may_have_nans = (saturating_sum(counts) > 0) | bool(+interpreter.hidden)
        arrays = [x for x in jax.tree.leaves(dense) if isinstance(x, Array)]
        arrays = jax.lax.stop_gradient(arrays)
        is_spoiled = faults.only_if(
            may_have_nans, lambda: faults.is_not_finite(gradients, arrays), jnp.bool(False)
        )
        return cls(may_have_nans, is_spoiled, unlisted)

    def findings(self, batch_shape: tuple[int, ...], is_first: bool) -> Findings:
        """For one of the gradients. Only the first has the counts, so that they are added once."""
        found = Findings(self.is_spoiled.astype(jnp.uint32), self.unlisted if is_first else {})
        return jax.tree.map(lambda x: jnp.broadcast_to(x, batch_shape), found)

    def undo(self, new: nnx.State, old: nnx.State) -> nnx.State:
        """The state that the function left, but for what a NaN did, as to batch statistics."""

        def is_whole(x: object) -> bool:
            return isinstance(x, Facade)

        before = dict(jax.tree.leaves_with_path(old, is_leaf=is_whole))

        def kept(path: jax.tree_util.KeyPath, x: Array) -> Array:
            if not faults.is_new_value(x, before.get(path)):
                return x
            is_lost = self.is_spoiled | (self.may_have_nans & ~jnp.isfinite(x))
            return jnp.where(is_lost, before[path], x)

        return jax.tree.map_with_path(kept, new, is_leaf=is_whole)
