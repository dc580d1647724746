"""From the ids or keys that a user gives to outputs, and from their gradients to a `SparseGrad`."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from sparse_nnx._types import UNKNOWN, ArrayInput, Combiner, Token
from sparse_nnx.inputs.bags import Ids
from sparse_nnx.inputs.batch import Batch, check_size
from sparse_nnx.inputs.maximum import pool_maxima
from sparse_nnx.inputs.prepare import make_batch
from sparse_nnx.inputs.terms import SparseTerm, Terms
from sparse_nnx.ops import checks
from sparse_nnx.ops.lookup import joint_lookup, lookup
from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.table import check_combiner
from sparse_nnx.storage.array import FLOAT32, kernel_dtype
from sparse_nnx.tables.data import TablesData
from sparse_nnx.tables.grad import SparseGrad, make_grad
from sparse_nnx.tables.layout import Layout

Combiners: TypeAlias = Combiner | Mapping[str, Combiner] | None
"""One combiner for all features, or some by feature. `None` keeps those of the specs."""

Outputs: TypeAlias = dict[str, Float[Array, "... width"]]


def _output_shape(feature: FeatureSpec, batch: Batch) -> tuple[int, ...]:
    *leading, width = batch.pooled_shape
    if batch.offsets is not None:  # The bags of all its parts follow one another.
        leading = [math.prod(leading)]
    if not feature.output_shape:
        return *leading, width
    middle = tuple(feature.output_shape[1:-1])
    if middle and len(leading) == 1:
        if leading[0] % math.prod(middle):
            raise ValueError(
                f"Feature {feature.name!r}: {leading[0]} bags can't be folded into output_shape "
                f"{feature.output_shape}. Give a multiple of {math.prod(middle)}."
            )
        leading = [leading[0] // math.prod(middle), *middle]
    return *leading, feature.output_shape[-1]


def linear(batch: Batch) -> Batch:
    """What to look up for a batch. A maximum is taken afterwards, from all of a bag's rows."""
    return batch.unpooled() if batch.combiner == "max" else batch


def keyed_features(layout: Layout, inputs: Mapping[str, Ids]) -> dict[str, int]:
    """Maps each feature in `inputs` whose table is keyed to the index of its vocabulary."""
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"Ids go in a dict by feature, as in tables({{'name': ids}}); got a "
            f"{type(inputs).__name__}."
        )
    names = {feature: layout.feature(feature).table_spec.name for feature in inputs}
    return {k: layout.vocabulary_index(name) for k, name in names.items() if layout.is_keyed(name)}


def batches_of(
    tables: TablesData, ids: Mapping[str, Ids], combiner: Combiners, strict: bool = True
) -> dict[str, Batch]:
    """Checks each feature's ids, and finds the rows of keys. See `make_batch` for `strict`."""
    layout, keyed = tables.layout, keyed_features(tables.layout, ids)
    if keyed and tables.keys is not None:
        rows = tables.keys.find(list(keyed.values()), [ids[name] for name in keyed], UNKNOWN)
        ids = {**ids, **dict(zip(keyed, rows, strict=True))}
    overrides = combiner if isinstance(combiner, Mapping) else dict.fromkeys(ids, combiner)
    for name in overrides:
        layout.feature(name)  # It raises for an unknown one.
    batches = {}
    for name, given in ids.items():
        feature = layout.feature(name)
        choices = (overrides.get(name), feature.combiner, feature.table_spec.combiner)
        chosen = next(choice for choice in choices if choice is not None)
        check_combiner(f"Feature {name!r}", chosen)
        index, table = layout.locate(feature.table_spec.name)
        batch = make_batch(name, table, chosen, given, strict, is_of_keys=name in keyed)
        batches[name] = batch.replace(dtype=kernel_dtype(feature.dtype))
        checks.check_ids(layout.stacks[index], batch.ids)
    return batches


def look_up(tables: TablesData, batches: Mapping[str, Batch]) -> Outputs:
    """Each feature's output, from one primitive for all the stacks."""
    layout = tables.layout
    names_by_stack: dict[int, list[str]] = {}
    for name, batch in batches.items():
        names_by_stack.setdefault(layout.locate(batch.table.name)[0], []).append(name)
    groups, stacks, operands = sorted(names_by_stack.items()), [], []
    for index, names in groups:
        stack = layout.stacks[index]
        checks.check_stored(stack, stack.storage, tables.weights[index])
        check_size(sum(batches[name].ids.size for name in names))
        stacks.append(stack)
        operands.append((tables.weights[index], [linear(batches[name]) for name in names]))
    outputs = {}
    for (_, names), pooled in zip(groups, joint_lookup(stacks, operands, primal=True), strict=True):
        for name, x in zip(names, pooled, strict=True):
            feature, batch = layout.feature(name), batches[name]
            x = pool_maxima(batch, x) if batch.combiner == "max" else x
            x = x.astype(batch.dtype if feature.dtype is None else feature.dtype)
            shape = _output_shape(feature, batch)
            outputs[name] = x if x.shape == shape else x[..., : shape[-1]].reshape(shape)
    return {name: outputs[name] for name in batches}


def gradient(
    tables: TablesData, batches: Mapping[str, Batch], d_out: Mapping[str, ArrayInput], token: Token
) -> SparseGrad:
    """The gradient of the tables, from that of each feature's output."""
    if not isinstance(d_out, Mapping) or set(d_out) != set(batches):
        given = list(d_out) if isinstance(d_out, Mapping) else type(d_out).__name__
        raise ValueError(f"d_out must be a dict with the features {list(batches)}; got {given}.")
    sparse = []
    for name, batch in batches.items():
        shape = _output_shape(tables.layout.feature(name), batch)
        values = jnp.asarray(d_out[name])
        values = values.astype(FLOAT32 if batch.combiner == "max" else kernel_dtype(values.dtype))
        if values.shape != shape:
            raise ValueError(
                f"Feature {name!r}: d_out has shape {values.shape}, but the output has {shape}."
            )
        if shape != batch.pooled_shape:
            cut = [(0, 0)] * (len(shape) - 1) + [(0, batch.table.width - shape[-1])]
            values = jnp.pad(values, cut).reshape(batch.pooled_shape)
        if batch.combiner == "max":
            stack, _, stored = tables.find(batch.table.name)
            (rows,) = lookup(stack, stored, [linear(batch)], primal=True)
            (values,) = jax.vjp(functools.partial(pool_maxima, batch), rows)[1](values)
        sparse.append(SparseTerm(linear(batch), values))
    return make_grad(tables.layout, Terms(tuple(sparse)), token)


def lacks_keys(tables: TablesData, names: Iterable[str], refuse: bool) -> Bool[Array, ""] | None:
    """Under `jit`, whether any of those tables is trained but has never admitted a key.

    Such a table would learn nothing, without a sign. So its loss becomes NaN, and its step is
    skipped. It returns `None` where there is no need to ask at run time.

    Args:
      refuse: whether to raise for such a table outside `jit`.
    """
    layout, keys = tables.layout, tables.keys
    trained = [
        name
        for name in dict.fromkeys(names)
        if layout.is_keyed(name) and layout.stacks[layout.locate(name)[0]].optimizer
    ]
    if keys is None or not trained:
        return None
    if isinstance(keys.arrays.counters, jax.core.Tracer):
        is_wanted = np.array([entry.name in trained for entry in keys.space.entries])
        return keys.never_admitted().reshape(-1, len(is_wanted)).any(where=is_wanted[None])
    for name in trained if refuse else ():
        with jax.ensure_compile_time_eval():
            is_empty = np.asarray(keys.never_admitted())[..., layout.vocabulary_index(name)].any()
        if is_empty:
            raise ValueError(
                f"Table {name!r} has never admitted a key, so it would learn nothing. Call "
                "optimizer.admit(module, inputs), or state.admit(tables, inputs, key), before the "
                "lookup."
            )
    return None
