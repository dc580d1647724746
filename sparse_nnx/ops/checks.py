"""Refuses the uses of `shard_map` and `vmap` that would give a wrong gradient."""

from collections.abc import Sequence

import jax

from sparse_nnx import _meshes
from sparse_nnx._types import Aval, PyTree, Stored
from sparse_nnx.inputs.terms import SparseTerm
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Stack


def check_ids(stack: Stack, ids: PyTree) -> None:
    """Raises unless a user's `shard_map` splits each array of ids over all the table's axes."""
    if not (manual := _meshes.manual_axes()):
        return
    names = ", ".join(repr(table.name) for table in stack.tables)
    mesh = jax.sharding.get_abstract_mesh()
    if not set(stack.axes) <= set(manual):
        raise ValueError(
            f"Table {names} is sharded over {stack.axes}, but this shard_map covers only "
            f"{manual}. Include every axis of the table."
        )
    needed = {axis for axis in stack.axes if mesh.shape[axis] > 1}
    for x in jax.tree.leaves(ids):
        if missing := sorted(needed - _meshes.varying(x)):
            raise ValueError(
                f"Table {names}: inside this shard_map the ids are replicated over {missing}, or "
                "check_vma is off, so every device would add the same gradient. Split the ids "
                f"with in_specs=P({tuple(manual)}) and keep check_vma=True."
            )


def check_terms(stack: Stack, sparse: Sequence[SparseTerm]) -> None:
    """Raises if summing these terms over a user's `shard_map` would count one more than once."""
    check_ids(stack, [term.batch.ids for term in sparse])
    if len(splits := {_meshes.varying(term) for term in sparse}) > 1:
        raise ValueError(
            f"Stack {stack.name!r}: its features are split over different mesh axes, "
            f"{sorted(map(sorted, splits))}. Give all ids the same in_specs."
        )


def check_replicas(stack: Stack, arrays: Sequence[Aval], others: PyTree) -> None:
    """Raises if an update would give different values to copies that are typed as equal."""
    differing = _meshes.varying((arrays, others))
    if axes := sorted(set().union(*(differing - _meshes.varying(x) for x in arrays))):
        raise ValueError(
            f"Stack {stack.name!r}: its weights, slots or rates differ between the devices along "
            f"{axes}, where others of them are replicated. Update the tables and the state that "
            "shard_map gave you, not ones cast to varying. Their gradient is summed for you."
        )


def check_stored(stack: Stack, storage: Storage, stored: Stored | Aval) -> None:
    """Raises unless an array has no batch axes, and is whole or, in a `shard_map`, one shard."""
    whole = storage.shape(stack.shard_rows * (1 if _meshes.manual_axes() else stack.shards))
    if stored.shape == whole:
        return
    if stored.shape == storage.batch_shape(stored) + whole:
        fix = "These tables have batch axes, so call them under vmap or scan."
    else:
        fix = "Give shard_map the tables and their state as arguments, split by .partition_specs()."
    raise ValueError(
        f"Stack {stack.name!r} should have shape {whole} here, not {stored.shape}. {fix}"
    )


def check_vma() -> None:
    """Raises inside a `shard_map` that does not track which values differ between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    if axes and not _meshes.varying(jax.lax.axis_index(axes)):
        raise ValueError(
            "Under shard_map(..., check_vma=False) there is no telling which gradients to sum "
            "over devices. Keep check_vma=True."
        )
