"""Figures about each table's gradient, for a dashboard."""

import collections

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from sparse_nnx._types import PyTree
from sparse_nnx.inputs.counting import saturating_sum
from sparse_nnx.nn import names
from sparse_nnx.nn.variables import UNNAMED_TABLES
from sparse_nnx.ops.counts import count_ids
from sparse_nnx.ops.norms import squares_and_rows
from sparse_nnx.tables.grad import SparseGrad, as_sparse, check_grad, layout_of, terms_of
from sparse_nnx.tables.trees import is_tables


def _of_tables(grad: SparseGrad) -> dict[str, dict[str, Array]]:
    check_grad(grad, layout := layout_of(grad))
    terms, found = jax.tree.map(jax.lax.stop_gradient, terms_of(grad)), {}
    batches = collections.defaultdict(list)
    for term in terms.sparse:
        batches[term.table.name].append(term.batch)
    totals = squares_and_rows(layout.stacks, [terms.of(stack.tables) for stack in layout.stacks])
    for stack, (squares, rows) in zip(layout.stacks, totals, strict=True):
        for i, table in enumerate(stack.tables):
            valid, invalid = count_ids(stack, batches[table.name])
            found[table.name] = {
                "ids": saturating_sum(valid),
                "rows": rows[i],
                "invalid_ids": saturating_sum(invalid),
                "norm": jnp.sqrt(squares[i]),
            }
            if layout.is_keyed(table.name):
                unknown = (batch.count_unknown() for batch in batches[table.name])
                found[table.name]["unknown_keys"] = saturating_sum(unknown)
    return found


def stats(grads: PyTree) -> dict[str, dict[str, Array]]:
    """Figures for each table. It works under `jit`, where it shares its sort with the update.

    Args:
      grads: any tree of gradients, as `snx.grad` gives. Dense weights are left out.

    Returns:
      For each table by name: `ids`, the valid ids that were looked up; `rows`, the distinct rows
      that are touched; `invalid_ids`; and `norm`, the gradient's L2 norm. A keyed table also has
      `unknown_keys`: how many looked-up keys had no row. An `Embed` without a name goes by its path
      in the model.

    Raises:
      ValueError: if two tables have one name.

    >>> model = nnx.Dict(item=snx.Embed(9, 1, optimizer=snx.SGDOptimizerSpec(), rngs=nnx.Rngs(0)))
    >>> grads = snx.grad(lambda m: m.item([5, 5, 5, 2, 2, 2, 2, -1]).sum())(model)
    >>> {name: x.item() for name, x in snx.stats(grads)["item"].items()}
    {'ids': 7, 'rows': 2, 'invalid_ids': 0, 'norm': 5.0}
    """
    holders, found = [], []
    nodes = jax.tree.leaves_with_path(grads, lambda x: is_tables(x) or isinstance(x, nnx.Variable))
    for keys, node in nodes:
        if is_tables(grad := node.get_value() if isinstance(node, nnx.Variable) else node):
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            holders.append((path, layout_of(grad), isinstance(node, UNNAMED_TABLES)))
            found.append((path, _of_tables(as_sparse(grad))))
    by_path = names.by_joined_path(found)
    return {name: by_path[path][own] for name, (path, own) in names.all_names(holders).items()}
