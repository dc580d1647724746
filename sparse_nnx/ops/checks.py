"""Refuses the uses of `shard_map` and `vmap` that would give a wrong gradient."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from sparse_nnx import _meshes
from sparse_nnx._types import ArrayInput, Aval, PyTree, Stored
from sparse_nnx.inputs.terms import SparseTerm
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.stack import Stack, Table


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


def refuse_integers(use: str) -> NoReturn:
    raise TypeError(
        f"Integer tables can't be {use}: they are frozen codes. Do that to the float tables, and "
        "convert the result with astype."
    )


def refuse_whole_table(stack: Stack, use: str, fix: str) -> NoReturn:
    raise TypeError(
        f"Stack {stack.name!r} has memory='host', and {use} needs all of it on the card. {fix}."
    )


def check_accumulates(stack: Stack) -> None:
    """Raises if a gradient would be summed in an array of a narrow type, or on the host."""
    if stack.on_host:
        refuse_whole_table(
            stack,
            "a dense gradient",
            "Differentiate with snx.grad, and read the table only through lookups",
        )
    if stack.dtype != FLOAT32:
        raise TypeError(
            f"Stack {stack.name!r} is {stack.dtype}, in which JAX would sum a dense gradient: "
            "1,000 ones would give 256. Differentiate with snx.grad, and apply no operation "
            "to the tables' leaves."
        )


def check_stored(stack: Stack, storage: Storage, stored: Stored | Aval) -> None:
    """Raises unless an array has no batch axes, and is whole or, in a `shard_map`, one shard."""
    whole = storage.shape(stack.shard_rows * (1 if _meshes.manual_axes() else stack.shards))
    if stored.dtype != storage.dtype:
        if storage.bits:
            refuse_integers("averaged or cast")
        raise TypeError(
            f"Stack {stack.name!r} is stored as {storage.dtype}, but its leaf is now "
            f"{stored.dtype}. Cast the leaf back, or convert the tables with astype."
        )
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
            "over devices. Keep check_vma=True. jax.pmap can't: in its place use jax.jit, and make "
            "the tables with mesh=."
        )


def refuse_not_finite(table: Table) -> NoReturn:
    raise ValueError(
        f"Table {table.name!r} has a row that is not finite, which integers can't hold. Replace "
        "such rows first, as with jnp.nan_to_num."
    )


def check_finite(storage: Storage, table: Table, rows: ArrayInput) -> None:
    """Raises if known rows can't be stored as integers. Traced ones then read as NaN."""
    if storage.bits and not isinstance(rows, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if not (np if isinstance(rows, np.ndarray) else jnp).isfinite(rows).all():
                refuse_not_finite(table)


def check_shape(storage: Storage, table: Table, weights: ArrayInput) -> None:
    """Raises unless a user's array has a value for each of a table's rows and columns."""
    if tuple(weights.shape) != (shape := storage.decoded_shape(table.rows, table.width)):
        raise ValueError(
            f"Table {table.name!r} has shape {shape}, but the weights given have {weights.shape}."
        )


def check_values(storage: Storage, table: Table, weights: ArrayInput) -> None:
    """Raises unless the table can store those values."""
    if not (jnp.issubdtype(weights.dtype, jnp.floating) or weights.dtype.kind in "iu"):
        raise TypeError(f"Table {table.name!r}: weights must be real numbers, not {weights.dtype}.")
    check_finite(storage, table, weights)
