"""What a new row starts with: its weights, as the initializer would draw them, and its slots."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Bool, Int32, UInt32

from sparse_nnx._arrays import align
from sparse_nnx._functions import fingerprint
from sparse_nnx._types import COMPUTE_DTYPE, Count, Key, PyTree, Rows, Stored
from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.specs import elementwise
from sparse_nnx.specs.elementwise import Elementwise
from sparse_nnx.specs.initializers import RowInitializer, ScaledNormal, name_words, table_key
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.hashes import GOLDEN, hash_keys, mix
from sparse_nnx.storage.rounding import keep_in_bounds
from sparse_nnx.storage.row_optimizer import OWNER, slots_of
from sparse_nnx.storage.slots import Initializer, SlotSpec
from sparse_nnx.storage.stack import Stack, Table
from sparse_nnx.tables.initialize import draw
from sparse_nnx.tables.layout import Layout
from sparse_nnx.tables.ledger import slot_of_new_row
from sparse_nnx.vocabulary.admission import GivenRows
from sparse_nnx.vocabulary.space import KeySpace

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


def rows_of_whole_draw(initializer: Initializer, table: Table, ids: Array, key: Key) -> Rows:
    """Some rows of a new draw of the whole table, unless that is too large."""
    if table.rows * table.width > _MOST_VALUES_DRAWN_WHOLE:
        raise ValueError(
            f"The initializer of table {table.name!r} makes a row depend on all {table.rows:,}, "
            "or on their number in a way that can't be traced, so it can't draw a few new ones. "
            "Give the table one that draws rows independently, such as jax.nn.initializers.normal, "
            "or pass initializer= to reset_rows."
        )
    return jnp.asarray(draw(initializer, key, (table.rows, table.width)), COMPUTE_DTYPE)[ids]


def _with_numbers_of(small: core.ClosedJaxpr, whole: core.ClosedJaxpr) -> core.ClosedJaxpr | None:
    """Gives the jaxpr for a few rows the scale of that for the whole table.

    It returns `None` unless the two take the same steps, and differ only in their shapes and in
    float literals at their top level. Any other difference might hide a scale.
    """

    def steps(jaxpr: core.Jaxpr, is_top: bool) -> list[object]:
        found: list[object] = []
        for eqn in jaxpr.eqns:
            literals = [x for x in eqn.invars if isinstance(x, core.Literal)]
            fixed = [repr(x.val) for x in literals if not (is_top and _is_float_literal(x))]
            inner = [steps(x, False) for x in core.jaxprs_in_params(eqn.params)]
            found.append((eqn.primitive, len(literals), fixed, inner))
        return found

    if steps(small.jaxpr, True) != steps(whole.jaxpr, True):
        return None
    eqns = []
    for own, other in zip(small.eqns, whole.eqns, strict=True):
        pairs = zip(own.invars, other.invars, strict=True)
        eqns.append(own.replace(invars=[b if _is_float_literal(b) else a for a, b in pairs]))
    return core.ClosedJaxpr(small.jaxpr.replace(eqns=eqns), whole.consts)


def _is_float_literal(x: Any) -> bool:
    return isinstance(x, core.Literal) and jnp.issubdtype(cast(Any, x.aval).dtype, jnp.floating)


def draw_rows(initializer: Initializer, table: Table, ids: Int32[Array, " n"], key: Key) -> Rows:
    """New values for some rows, from the distribution that the table's initializer gave them.

    Fan-based initializers take their scale from the shape that they are called with. So this traces
    one for the whole table too, and runs the small draw with the scale that it found there.
    """
    if isinstance(initializer, RowInitializer):
        return jax.vmap(lambda index: initializer.row(key, index, table.width))(ids)
    small = _traced(initializer, key, len(ids), table.width)
    if small.out_avals[0].shape != (len(ids), table.width):  # It returns pretrained weights.
        return draw_rows(ScaledNormal(), table, ids, key)
    scaled = _small_draw(initializer, table, len(ids), key)
    if scaled is None:
        return rows_of_whole_draw(initializer, table, ids, key)
    return core.jaxpr_as_fun(scaled)(key)[0]


def _small_draw(
    initializer: Initializer, table: Table, count: int, key: Key
) -> core.ClosedJaxpr | None:
    """The jaxpr that draws `count` rows, or `None` if only a draw of the whole table is right."""
    rows = table.width + 1  # So that no axis of columns has this size.
    probe, longer = (_traced(initializer, key, n, table.width) for n in (rows, rows + 1))
    if _tells_rows_apart(probe.jaxpr, rows):
        return None
    # Arrays that grow with the rows, as NumPy makes them, would be built whole by the next trace.
    if [*map(np.shape, probe.consts)] != [*map(np.shape, longer.consts)]:
        return None
    small, whole = (_traced(initializer, key, n, table.width) for n in (count, table.rows))
    return _with_numbers_of(small, whole)


def slots_of_new_rows(
    stack: Stack, batch: Batch, weights: Array, key: Key, step: Count
) -> dict[str, Array]:
    """The slots that the rows of a batch start with, if they get those weights at `step`."""
    values = {}
    for i, (name, slot) in enumerate((slots_of(stack.rule) | stack.slots_for(batch.table)).items()):
        if getattr(slot, "copies_weights", False):
            values[name] = weights
        elif isinstance(slot, SlotSpec):
            shape = batch.pooled_shape[:-1] if slot.per_row else batch.pooled_shape
            values[name] = jnp.full(shape, slot_of_new_row(name, slot, step), slot.dtype)
        else:
            drawn = draw(slot, jax.random.fold_in(key, i), (batch.ids.size, batch.table.width))
            values[name] = drawn.reshape(batch.pooled_shape)
    return values


class ResetScalars(NamedTuple):
    """What a reset needs besides the arrays.

    Attributes:
      keys: the data of a random key for each vocabulary.
      step: the optimizer's.
      resets_slots: for each state that was given, whether its slots are those of each table.
    """

    keys: UInt32[Array, "vocabularies 2"]
    step: Count
    resets_slots: Sequence[Bool[Array, " vocabularies"]]


def _for_single_rows(initializer: Initializer, table: Table) -> Initializer:
    """The table's initializer, if possible in a form that is equal for tables of any size."""
    if isinstance(initializer, RowInitializer):
        return initializer
    key = jax.random.key(0)
    one_row = _small_draw(initializer, table, 1, key)
    if one_row is None or one_row.out_avals[0].shape != (1, table.width):
        return initializer
    return elementwise.by_row(one_row, key) or initializer


def _draw_by_row(
    initializer: Initializer, table: Table, ids: Array, keys: UInt32[Array, "n 2"]
) -> Rows:
    """Each row from a key of its own, so that it does not depend on the rows around it."""
    if initializer == ScaledNormal():
        return hashed_normal(keys, table.width) / table.width**0.5
    if isinstance(initializer, Elementwise):  # Each is the first row that its key gives.
        ids = jnp.zeros_like(ids)

    key = table_key(jax.random.key(0), name_words(table.name))
    if not isinstance(initializer, RowInitializer) and not _small_draw(initializer, table, 1, key):
        return rows_of_whole_draw(initializer, table, ids, key)

    def one(row: Array, data: Array) -> Array:
        return draw_rows(
            initializer, table, row[None], jax.random.wrap_key_data(data, impl="threefry2x32")
        )[0]

    return jax.vmap(one)(ids, keys)


def hashed_normal(keys: UInt32[Array, "n 2"], width: int) -> Rows:
    """Standard normal values, from a hash that costs a fraction of `jax.random`'s."""
    bits = mix(mix(keys[:, :1] + np.arange(width, dtype=np.uint32)[None] * GOLDEN) ^ keys[:, 1:])
    uniform = ((bits >> 9).astype(COMPUTE_DTYPE) + 0.5) / 2**22 - 1
    return 2**0.5 * jax.lax.erf_inv(uniform)


class NewRows(NamedTuple):
    """Some rows of a shard that start again, inside an operation on their stack.

    Attributes:
      tables: all those that the rows may belong to.
      position: each row's table, as an index into the stack's.
      ids: each row's number in its table.
      keys: the data of a random key for each row.
    """

    context: Context
    tables: Sequence[Table]
    position: Int32[Array, " n"]
    ids: Int32[Array, " n"]
    keys: UInt32[Array, "n 2"]

    def drawn(self, initializer_of: Callable[[Table], Initializer], storage: Storage) -> Array:
        """The packed rows. Tables that draw alike do so together."""
        alike, initializers = collections.defaultdict(list), {}
        for table in self.tables:
            own = initializers[table] = _for_single_rows(initializer_of(table), table)
            # Any other initializer may take its scale from the table's size.
            kind = own if isinstance(own, RowInitializer) else (fingerprint(own), table.rows)
            alike[kind, table.width, table.bounds].append(table)
        packed = None
        for group in alike.values():
            values = _draw_by_row(initializers[group[0]], group[0], self.ids, self.keys)
            rows = storage.pack(keep_in_bounds(values, group[0].bounds, storage.dtype))
            is_own = jnp.isin(
                self.position, np.array([*map(self.context.stack.tables.index, group)])
            )
            packed = rows if packed is None else jnp.where(is_own[:, None], rows, packed)
        return cast(Array, packed)

    def slots(self, weights: Array, step: Count) -> dict[str, Array]:
        """The first value of each slot, for rows that start with those weights at `step`."""
        stack, values = self.context.stack, {}
        for i, (name, slot) in enumerate(slots_of(stack.rule).items()):
            storage = stack.slot_storages[name]
            if isinstance(slot, SlotSpec):
                shape = storage.decoded_shape(len(self.ids), storage.stride)
                values[name] = jnp.full(shape, slot_of_new_row(name, slot, step), storage.dtype)
                for table in self.tables if stack.is_traced else ():  # Each may start differently.
                    own: Any = stack.slots_for(table).get(name, slot)
                    copies_weights = getattr(own, "copies_weights", False)
                    if copies_weights or own.initial_value != slot.initial_value:
                        start = weights if copies_weights else own.initial_value
                        is_own = align(self.position == stack.tables.index(table), values[name])
                        values[name] = jnp.where(is_own, start, values[name]).astype(storage.dtype)
            else:
                salted = self._replace(keys=mix(self.keys + np.uint32(i + 1)))
                values[name] = salted.drawn(lambda _, slot=slot: slot, storage)  # type: ignore[misc]
        return values


def owners_of(keys: Any) -> Any:
    """What the slot `OWNER` holds for some stored keys `[n, 2]`: 0 for no key, and never 1."""
    return ((hash_keys(keys) | 2) * (keys != 0).any(axis=1).astype(np.uint32)).view(np.int32)


def read_owners(
    context: Context, key_stack: Stack, row_keys: Stored, position: Array, rows: Array
) -> Array:
    """`owners_of` some rows of this shard, whose tables are at `position` in the stack."""
    key_rows = context.stack.rows_in(key_stack, position, rows)
    keys = context.for_stack(key_stack).kernels.read_packed(row_keys, key_stack.storage, key_rows)
    return jnp.where(key_rows < 0, 0, owners_of(keys))


def assign_slots(
    context: Context, slots: dict[str, Stored], rows: Array, new: Mapping[str, Array]
) -> dict[str, Stored]:
    """Writes packed rows to some of a stack's slots."""
    storages, assign = context.stack.state_storages, context.kernels.assign
    return slots | {name: assign(slots[name], storages[name], rows, x) for name, x in new.items()}


@dataclasses.dataclass(frozen=True)
class TableReset:
    """The `RowReset` of a set of tables.

    For each of `stacks`, its `stored` has the weights and a list of slots: those of each optimizer
    state that may be the tables' own.

    Attributes:
      states: the layouts of those states.
      names: the tables that are being given keys.
    """

    layout: Layout
    states: tuple[Layout, ...]
    names: frozenset[str]

    @property
    def stacks(self) -> list[Stack]:
        return [x for x in self.layout.stacks if any(t.name in self.names for t in x.tables)]

    def __call__(
        self,
        context: Context,
        space: KeySpace,
        scalars: ResetScalars,
        now: Array,
        stored: PyTree,
        given: GivenRows,
    ) -> PyTree:
        times, (index, ids, keys) = mix(now.view(np.uint32) + 1), given

        def reset_stack(stack: Stack, arrays: PyTree) -> PyTree:
            # A row's values depend on its table's random key, on the time and on its number.
            words = scalars.keys[index] ^ times[index][:, None]
            first = mix(words[:, 0] + ids.view(np.uint32))
            row_keys = jnp.stack([first, mix(words[:, 1] ^ first)], axis=1)
            tables = [table for table in stack.tables if table.name in self.names]
            positions = {table.name: stack.tables.index(table) for table in tables}
            by_vocabulary = [positions.get(entry.name, -1) for entry in space.entries]
            position = jnp.array(by_vocabulary, jnp.int32)[index]
            own = context.for_stack(stack)
            ids_here = jnp.where(position < 0, -1, ids)
            rows = stack.placements(position).rows_in(own.index(stack.axes), ids_here)
            new = NewRows(own, tables, position, ids, row_keys)
            weights = new.drawn(lambda table: self.layout.initializer(table.name), stack.storage)
            slots = []
            for layout, old, flags in zip(
                self.states, arrays[1], scalars.resets_slots, strict=True
            ):
                trained = own.for_stack(layout.stacks[self.layout.stacks.index(stack)])
                values = new._replace(context=trained).slots(weights, scalars.step)
                if trained.stack.keeps_owners:
                    values[OWNER] = owners_of(~jnp.stack([keys.low, keys.high], axis=1))
                slots.append(assign_slots(trained, old, jnp.where(flags[index], rows, -1), values))
            return own.kernels.assign(arrays[0], stack.storage, rows, weights), slots

        return [reset_stack(*x) for x in zip(self.stacks, stored, strict=True)]
