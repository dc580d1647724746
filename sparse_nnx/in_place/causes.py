"""Finds the causes of table-sized work in a traced or compiled step, and words them."""

import math
from collections.abc import Container, Iterator, Sequence

from jax.extend import core

from sparse_nnx.ops.lookup import lookup, scatter
from sparse_nnx.ops.rows import write_rows
from sparse_nnx.ops.update import joint_update
from sparse_nnx.storage.stack import WEIGHTS, Stack, StoredArray
from sparse_nnx.vocabulary.key_map import BUCKETS, ROW_KEYS

_XLA_TYPES = {"float32": "f32", "bfloat16": "bf16", "int32": "s32", "uint32": "u32"}


def _name(stack: Stack) -> str:
    tables = ", ".join(f"{t.name!r} ({t.rows:,} x {t.width})" for t in stack.tables)
    return f"table {tables}"


def describe_array(array: StoredArray) -> str:
    if array.name in (BUCKETS, ROW_KEYS) and array.stack.optimizer is None:
        return "a vocabulary"
    return _name(array.stack) if array.name == WEIGHTS else f"the slots of {_name(array.stack)}"


def dense_gradients(eqns: Sequence[core.JaxprEqn], allowed: Container[str]) -> Iterator[str]:
    for eqn in eqns:
        if eqn.primitive is scatter.primitive:
            if any(table.name not in allowed for table in eqn.params["stack"].tables):
                yield (
                    f"The gradient of {_name(eqn.params['stack'])} is dense. Differentiate with "
                    "snx.grad, not nnx.grad or jax.grad, and apply no operation to tables' leaves."
                )
            continue
        tables = [term.table for _, own in joint_update.calls_in(eqn) for term in own[1].dense]
        if eqn.primitive is write_rows.primitive and eqn.params["add"]:
            tables = [eqn.params["table"]]
        for table in tables:
            if table.name not in allowed:
                yield (
                    f"The gradient of table {table.name!r} has a dense part, as attend without "
                    "ids, get_table and any other use of the whole table give it. Use sampled ids "
                    "or, if that is on purpose, pass allow_dense=True."
                )


def copies_by_vmap(eqns: Sequence[core.JaxprEqn], arrays: Sequence[StoredArray]) -> Iterator[str]:
    for eqn in eqns:
        if eqn.primitive is lookup.primitive:
            stack, aval = eqn.params["stack"], eqn.invars[0].aval
            held = [math.prod(x.storage.batch_shape(x.value)) for x in arrays if x.stack == stack]
            if math.prod(stack.storage.batch_shape(aval)) > max(held, default=1):
                yield f"A vmap makes a copy of {_name(stack)} an example. Move its lookup out."


def is_copied(array: StoredArray, copies: set[tuple[str, tuple[int, ...]]]) -> bool:
    """Whether one device's part of the array is copied, in any shape that kernels view it in."""
    storage, rows = array.storage, array.stack.shard_rows
    if rows == 1:  # A read of its one row, such as a small vocabulary's only group, is a copy.
        return False
    batch, kind = storage.batch_shape(array.value), _XLA_TYPES[storage.dtype.name]
    views = [storage.shape(rows), storage.decoded_shape(rows, storage.stride)]
    shapes = [batch + view for view in views] + [
        (math.prod(batch) * n, *rest) for n, *rest in views
    ]
    return any((kind, shape) in copies for shape in shapes)
