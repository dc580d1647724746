"""What a new row starts with: its weights, as the initializer would draw them, and its slots."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._arrays import once_if
from sparse_nnx._functions import fingerprint
from sparse_nnx._types import COMPUTE_DTYPE, Count, Key, PyTree, Rows, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.specs.initializers import RowInitializer, ScaledNormal, name_words, table_key
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.hashes import mix
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.row_optimizer import slots_of
from sparse_nnx.storage.slots import Initializer, SlotSpec
from sparse_nnx.storage.stack import WEIGHTS, Stack, Table
from sparse_nnx.tables.initialize import draw
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.slots_by_id import value_of_new_rows
from sparse_nnx.vocabulary import placing
from sparse_nnx.vocabulary.placing import GivenRows
from sparse_nnx.vocabulary.space import Counters, KeySpace

_MOST_VALUES_DRAWN_WHOLE = 2**24


def _traced(initializer: Initializer, key: Key, rows: int, width: int) -> core.ClosedJaxpr:
    make = functools.partial(draw, initializer, shape=(rows, width))
    return jax.make_jaxpr(lambda key: jnp.asarray(make(key), COMPUTE_DTYPE))(key)


def _tells_rows_apart(jaxpr: core.Jaxpr, rows: int) -> bool:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in ("qr", "dynamic_update_slice") or name.startswith("scatter"):
            return True
        if name in ("iota", "concatenate"):
            aval: Any = eqn.outvars[0].aval
            if aval.shape[eqn.params["dimension"]] == rows:
                return True
        if any(_tells_rows_apart(x, rows) for x in core.jaxprs_in_params(eqn.params)):
            return True
    return False


def needs_whole_table(initializer: Initializer, table: Table) -> bool:
    """Whether a row's values depend on its number or on other rows, as with `orthogonal`."""
    rows = table.width + 1  # So that no axis of columns has this size.
    return not isinstance(initializer, RowInitializer) and _tells_rows_apart(
        _traced(initializer, jax.random.key(0), rows, table.width).jaxpr, rows
    )


def rows_of_whole_draw(initializer: Initializer, table: Table, ids: Array, key: Key) -> Rows:
    """Some rows of a new draw of the whole table, unless that is too large."""
    if table.rows * table.width > _MOST_VALUES_DRAWN_WHOLE:
        raise ValueError(
            f"The initializer of table {table.name!r} makes each row depend on its place among all "
            f"{table.rows:,}, so it can't draw a few new ones. Give the table one that draws rows "
            f"independently, such as jax.nn.initializers.normal, or pass initializer= to "
            f"reset_rows."
        )
    return jnp.asarray(draw(initializer, key, (table.rows, table.width)), COMPUTE_DTYPE)[ids]


def _with_numbers_of(small: core.ClosedJaxpr, whole: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Copies the literals of the whole table's jaxpr, such as its scale, into that for few rows."""
    pairs = list(zip(small.eqns, whole.eqns, strict=False))
    if len(small.eqns) != len(whole.eqns) or any(a.primitive is not b.primitive for a, b in pairs):
        return small

    def pick(own: core.Var | core.Literal, other: core.Var | core.Literal) -> Any:
        are_numbers = isinstance(own, core.Literal) and isinstance(other, core.Literal)
        return other if are_numbers and own.aval == other.aval else own

    eqns = [a.replace(invars=[*map(pick, a.invars, b.invars)]) for a, b in pairs]
    return core.ClosedJaxpr(small.jaxpr.replace(eqns=eqns), small.consts)


def draw_rows(initializer: Initializer, table: Table, ids: Int32[Array, " n"], key: Key) -> Rows:
    """New values for some rows, from the distribution that the table's initializer gave them.

    Fan-based initializers take their scale from the shape that they are called with. So this traces
    one for the whole table too, and runs the small draw with the scale that it found there.
    """
    if isinstance(initializer, RowInitializer):
        return jax.vmap(lambda index: initializer.row(key, index, table.width))(ids)

    if needs_whole_table(initializer, table):
        return rows_of_whole_draw(initializer, table, ids, key)

    small = _traced(initializer, key, len(ids), table.width)
    if small.out_avals[0].shape != (len(ids), table.width):  # It returns pretrained weights.
        return draw_rows(ScaledNormal(), table, ids, key)
    if not any(np.ndim(x) for x in small.consts):  # Otherwise tracing would build the whole table.
        small = _with_numbers_of(small, _traced(initializer, key, table.rows, table.width))
    return core.jaxpr_as_fun(small)(key)[0]


class ResetScalars(NamedTuple):
    """What a reset needs besides the arrays.

    Attributes:
      keys: the data of a random key for each vocabulary.
      step: the optimizer's.
      resets_slots: whether the slots that were given are those of these tables.
    """

    keys: UInt32[Array, "vocabularies 2"]
    step: Count
    resets_slots: Bool[Array, " vocabularies"]


def _draw_by_row(
    initializer: Initializer, table: Table, ids: Array, keys: UInt32[Array, "n 2"]
) -> Rows:
    """Each row from a key of its own, so that it does not depend on the rows around it."""
    if initializer == ScaledNormal():
        return hashed_normal(keys, table.width) / table.width**0.5

    if needs_whole_table(initializer, table):
        key = table_key(jax.random.key(0), name_words(table.name))
        return rows_of_whole_draw(initializer, table, ids, key)

    def one(row: Array, data: Array) -> Array:
        return draw_rows(
            initializer, table, row[None], jax.random.wrap_key_data(data, impl="threefry2x32")
        )[0]

    return jax.vmap(one)(ids, keys)


def hashed_normal(keys: UInt32[Array, "n 2"], width: int) -> Rows:
    """Standard normal values, from a hash that costs a fraction of `jax.random`'s."""
    bits = mix(
        mix(keys[:, :1] + np.arange(width, dtype=np.uint32)[None] * np.uint32(0x9E3779B9))
        ^ keys[:, 1:]
    )
    uniform = ((bits >> 9).astype(COMPUTE_DTYPE) + 0.5) / 2**22 - 1
    return 2**0.5 * jax.lax.erf_inv(uniform)


@dataclasses.dataclass(frozen=True)
class TableReset:
    """The `RowReset` of a set of tables. Its `stored` are the arrays of each of `stacks`, by name.

    Attributes:
      names: the tables that are being given keys.
    """

    layout: Layout
    names: frozenset[str]

    @property
    def stacks(self) -> list[Stack]:
        return [
            x for x in self.layout.stacks if any(table.name in self.names for table in x.tables)
        ]

    def __call__(
        self,
        context: Context,
        space: KeySpace,
        stored: PyTree,
        scalars: ResetScalars,
        counters: Counters,
        given: GivenRows,
    ) -> PyTree:
        def reset(size: int, part: Count, stored: PyTree) -> PyTree:
            index, ids = (jax.lax.dynamic_slice_in_dim(x, part * size, size) for x in given[1:])
            # A row's values depend on its table's key, on the time and on its number.
            words = scalars.keys[index] ^ mix(counters.now.view(np.uint32) + 1)[index][:, None]
            first = mix(words[:, 0] + ids.view(np.uint32))
            keys = jnp.stack([first, mix(words[:, 1] ^ first)], axis=1)
            return [
                self._reset_stack(
                    context.for_stack(stack), space, arrays, scalars, index, ids, keys
                )
                for stack, arrays in zip(self.stacks, stored, strict=True)
            ]

        # A row that two parts share gets the same values twice. Quarters keep the buffers small.
        *_, larger, smallest = [len(given.rows), *placing.tiers(len(given.rows))]
        is_few = (given.length <= smallest) & (smallest < larger)
        parts = jnp.where(is_few, 0, -(-given.length // larger))
        stored = jax.lax.fori_loop(jnp.int32(0), parts, functools.partial(reset, larger), stored)
        if smallest < larger:
            is_due = is_few & (given.length > 0)
            stored = once_if(is_due, functools.partial(reset, smallest, jnp.int32(0)), stored)
        return stored

    def _reset_stack(
        self,
        context: Context,
        space: KeySpace,
        arrays: dict[str, Stored],
        scalars: ResetScalars,
        index: Array,
        ids: Array,
        keys: Array,
    ) -> dict[str, Stored]:
        stack, kernels = context.stack, context.kernels
        positions = {
            table.name: i for i, table in enumerate(stack.tables) if table.name in self.names
        }
        position = jnp.array([positions.get(entry.name, -1) for entry in space.entries], jnp.int32)[
            index
        ]
        rows = stack.placements(position).rows_in(
            context.index(stack.axes), jnp.where(position < 0, -1, ids)
        )
        tables = [table for table in stack.tables if table.name in self.names]

        def drawn(
            initializer_of: Callable[[Table], Initializer], keys: Array, storage: Storage
        ) -> Array:
            """The packed rows. Tables that draw alike do so together."""
            alike = collections.defaultdict(list)
            for table in tables:
                own = initializer_of(table)
                size = (
                    None if isinstance(own, RowInitializer) else table.rows
                )  # It may set the scale.
                alike[fingerprint(own), table.width, table.bounds, size].append(table)
            packed = None
            for first, *others in alike.values():
                values = _draw_by_row(initializer_of(first), first, ids, keys)
                own_rows = storage.pack(keep_in_bounds(values, first.bounds, storage.dtype))
                is_own = jnp.isin(position, np.array([positions[x.name] for x in (first, *others)]))
                packed = (
                    own_rows if packed is None else jnp.where(is_own[:, None], own_rows, packed)
                )
            return cast(Array, packed)

        weights = drawn(lambda table: self.layout.initializer(table.name), keys, stack.storage)
        new = {WEIGHTS: kernels.assign(arrays[WEIGHTS], stack.storage, rows, weights)}
        rows = jnp.where(scalars.resets_slots[index], rows, -1)
        for i, (name, slot) in enumerate(slots_of(stack.rule).items()):
            storage = stack.slot_storages[name]
            if isinstance(slot, SlotSpec):
                values = jnp.full(
                    storage.decoded_shape(len(ids), storage.stride),
                    value_of_new_rows(name, slot, scalars.step),
                    storage.dtype,
                )
            else:
                values = drawn(lambda _, slot=slot: slot, mix(keys + np.uint32(i + 1)), storage)  # type: ignore[misc]
            new[name] = kernels.assign(arrays[name], storage, rows, values)
        return new
