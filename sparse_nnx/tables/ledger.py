"""The history of rows: what has happened to a table, and how much of that its optimizer has seen.

Tables and their optimizer state are separate pytrees. A user may write to the tables, or load other
weights into them, without the state. So both keep a record, for each table:

- The tables' `Ledger` has a `History`. Its `base` is a hash into which every update folds itself,
  and its `edits` one into which every write does, until the next update. `marks` name those rows.
- The state's `Bookmark` has the two hashes as it last saw them. If `base` differs, the weights were
  *replaced*, and every row may have changed. If only `edits` does, the marked rows were *edited*.

`settling` brings the slots up to date with what the bookmark has missed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Bool, Int32, Shaped, UInt32

from sparse_nnx import _meshes
from sparse_nnx._arrays import align
from sparse_nnx._types import ArrayInput, Count, PyTree, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.prepare import total_invalid
from sparse_nnx.ops import by_id, row_order
from sparse_nnx.ops.digests import digests, row_hashes
from sparse_nnx.ops.parts import Part, own_shards, padded_to_power_of_two, read_part, rows_a_part
from sparse_nnx.storage.array import FLOAT32, Storage
from sparse_nnx.storage.hashes import GOLDEN, WORD, from_stored, hash_rows, mix, to_stored
from sparse_nnx.storage.row_optimizer import LAST_CHANGE, LAST_STEP, OWN_STEP, OWNER, slots_of
from sparse_nnx.storage.slots import SlotSpec, StepSlot
from sparse_nnx.storage.stack import WEIGHTS, Stack, StoredArray, Table

Words: TypeAlias = UInt32[Array, "*batch tables"]
Numbers: TypeAlias = Int32[Array, "*batch tables"]
Flags: TypeAlias = Bool[Array, "*batch tables"]
PackedFields: TypeAlias = Shaped[Array, "*batch fields tables"]
"""A `History` or a `Bookmark` as one array, since every leaf adds to the cost of calling a step."""

MARKS, SOURCES = "written", "sources"
HIDDEN_SLOTS = (LAST_CHANGE, OWN_STEP, OWNER)
ANY_OWNER = 1
"""In the slot `OWNER`: the slots were imported, and belong to whichever key has the row."""
REFIT_ALL, REFIT_NONE = 1, -1
"""Values of `Bookmark.refit`. With 0, the rows that were written are refitted."""


class History(NamedTuple):
    """Some words for each table of a stack.

    Attributes:
      base: a hash of the initial values, and of all that has changed them but the latest writes.
      edits: a hash of the writes since the last update, or 0 if there are none.
      version: how many updates and writes there have been.
      invalid: how many ids of those latest writes lay outside the table.
      has_new_keys: whether those writes gave a row another key, or took its key away.
      is_used: whether the weights were trained, or loaded from other tables.
      has_sources: whether the ledger's `sources` hold for every row.
      proved: 0, or a hash of what the digest covers. Any change to the table sets it to 0.
      digest_low, digest_high: the digest that the last delta proved.
      time_low, time_high: when the delta or the checkpoint that the table last came from was saved,
        in microseconds, or 0.
      has_taken_delta: whether that was a delta.
    """

    base: Words
    edits: Words
    version: Words
    invalid: Words
    has_new_keys: Words
    is_used: Words
    has_sources: Words
    proved: Words
    digest_low: Words
    digest_high: Words
    time_low: Words
    time_high: Words
    has_taken_delta: Words

    @classmethod
    def of(cls, packed: PackedFields) -> "History":
        words = from_stored(packed)
        return cls(*(words[..., i, :] for i in range(len(cls._fields))))

    def packed(self, dtype: np.dtype) -> PackedFields:
        return to_stored(jnp.stack(self, axis=-2), dtype)

    def where(self, flags: Flags | bool, **changes: ArrayLike) -> "History":
        """The history with those changes, in the tables whose flag is set."""
        new = {name: jnp.asarray(x).astype(np.uint32) for name, x in changes.items()}
        return self._replace(**{k: jnp.where(flags, x, getattr(self, k)) for k, x in new.items()})


class Bookmark(NamedTuple):
    """What an optimizer knows of each table of a stack. Steps count from 1, and 0 is never.

    Attributes:
      base, edits: those of the `History` that it last saw.
      edited_at, replaced_at: the last step in which it found the table edited, or replaced.
      paused: under `catch_up`, for how many steps the table has now been frozen.
      has_new_rows: whether any row counts its own steps, in the slot `OWN_STEP`.
      refit: for a rule that replaces rows, which slots the next update fits to their weights.
      checks_keys: whether the next update compares the slot `OWNER` with the keys in any case.
    """

    base: Numbers
    edits: Numbers
    edited_at: Numbers
    replaced_at: Numbers
    paused: Numbers
    has_new_rows: Numbers
    refit: Numbers
    checks_keys: Numbers

    @classmethod
    def of(cls, packed: PackedFields) -> "Bookmark":
        return cls(*(packed[..., i, :] for i in range(len(cls._fields))))

    def packed(self) -> PackedFields:
        return jnp.stack([x.astype(np.int32) for x in self], axis=-2)

    def is_replaced(self, history: History) -> Flags:
        return history.base.astype(np.int32) != self.base

    def is_edited(self, history: History) -> Flags:
        return history.edits.astype(np.int32) != self.edits


class Ledger(NamedTuple):
    """What tables keep beside a stack's weights. All its arrays hold words, as `to_stored` gives.

    Attributes:
      history: a `History`, packed.
      marks: if the stack `keeps_marks`, whether each row was written since the last update.
      sources: if it `keeps_sources`, the hash of the values that each row was rounded from.
    """

    history: PackedFields
    marks: Stored | None
    sources: Stored | None

    @classmethod
    def blank(cls, stack: Stack) -> "Ledger":
        storage, shape = stack.word_storage, (len(History._fields), len(stack.tables))
        marks, sources = (
            row_order.constant_array(stack, storage, 0) if is_kept else None
            for is_kept in (stack.keeps_marks, stack.keeps_sources)
        )
        return cls(row_order.replicated_zeros(stack.mesh, shape, storage.dtype), marks, sources)

    @classmethod
    def of(cls, history: PackedFields, arrays: Mapping[str, Stored]) -> "Ledger":
        """The inverse of `arrays`."""
        return cls(history, arrays.get(MARKS), arrays.get(SOURCES))

    def specs(self, stack: Stack, batch_axes: int) -> "Ledger":
        """A `PartitionSpec` for each array."""
        split = jax.tree.map(lambda _: stack.batched_spec(batch_axes), self)
        return split._replace(history=PartitionSpec())

    def arrays(self, stack: Stack) -> list[StoredArray]:
        """Those with a word for each row."""
        named = {MARKS: self.marks, SOURCES: self.sources}.items()
        return [StoredArray(stack, k, stack.word_storage, x) for k, x in named if x is not None]


def fold(word: Array, *others: ArrayLike) -> Array:
    """A word that depends on all those given, and on their order. It is never 0."""
    for other in others:
        word = mix(word * GOLDEN + mix(jnp.asarray(other).astype(np.uint32)))
    return jnp.maximum(word & WORD, 1)


def hash_text(text: str) -> int:
    return xxhash.xxh32_intdigest(text.encode(errors="surrogatepass")) & int(WORD) or 1


def checksum(tree: PyTree) -> UInt32[Array, ""]:
    """A hash of some ids and values, the same on every device. It only has to tell runs apart."""
    leaves = [jnp.atleast_1d(x) for x in jax.tree.leaves(jax.lax.stop_gradient(tree))]
    total = jnp.uint32(0)
    for positions in _meshes.alike(leaves):  # Arrays of one type take one pass together.
        is_float = jnp.issubdtype(leaves[positions[0]].dtype, jnp.floating)
        x = jnp.uint32(0)
        for own in (leaves[i] for i in positions):
            bits = own.astype(FLOAT32).view(np.uint32) if is_float else own.astype(np.uint32)
            x = x * GOLDEN + bits
        if is_float and x.ndim > 1:  # Values are many, so a row is summed first.
            x = x.sum(axis=-1, dtype=np.uint32)
        salts = align(jnp.arange(len(x), dtype=np.uint32) * GOLDEN, x)
        total = total * GOLDEN + mix(x + salts).sum(dtype=np.uint32)
    axes = tuple(sorted(_meshes.varying(total)))
    return jax.lax.psum(total, axes) if axes else total


def only(stack: Stack, table: Table) -> np.ndarray:
    """Flags that pick one table of a stack."""
    return np.array([x.name == table.name for x in stack.tables])


@jax.jit
def set_fields(history: PackedFields, flags: Flags, **changes: ArrayLike) -> PackedFields:
    """A packed `History` with some fields set, in the tables whose flag is set."""
    return History.of(history).where(flags, **changes).packed(history.dtype)


@jax.jit
def set_in_bookmark(bookmark: PackedFields, flags: Flags, **changes: ArrayLike) -> PackedFields:
    """The same for a packed `Bookmark`."""
    old = Bookmark.of(bookmark)
    new = {
        name: jnp.where(flags, jnp.asarray(x, np.int32), getattr(old, name))
        for name, x in changes.items()
    }
    return old._replace(**new).packed()


# On making, writing and loading tables.


def _hashes_of_contents(stack: Stack, weights: Stored, tables: Sequence[Table]) -> Words:
    """A hash of the weights of each of those tables, if anything asks whether they were swapped."""
    if stack.optimizer is not None and not stack.keeps_marks:
        return jnp.zeros(len(stack.tables), np.uint32)
    rows = np.array([table.rows for table in stack.tables], np.int32)
    names = frozenset(table.name for table in tables)
    operands = jax.lax.stop_gradient(weights), None, rows
    return digests(stack, *operands, storage=stack.storage, key_stack=None, tables=names)[0][:, 0]


_hash_stored_rows = jax.jit(hash_rows, static_argnums=0)


@jax.jit
def _hash_values(rows: Array) -> Array:
    width = rows.shape[-1]
    return hash_rows(Storage(width, width), jax.lax.stop_gradient(rows).astype(FLOAT32), width)


def with_sources(stack: Stack, ledger: Ledger, table: Table, values: ArrayInput) -> Ledger:
    """Records the values `[V, D]` from which all of a table's rows were just written."""
    if ledger.sources is None:
        return ledger
    if isinstance(values, Array):
        hashes = _hash_values(values)
    else:  # It may be a file that is larger than memory.
        size, storage = rows_a_part(table.width), Storage(table.width, table.width)
        parts = (np.asarray(values[i : i + size], FLOAT32) for i in range(0, table.rows, size))
        hashes = np.concatenate([hash_rows(storage, x, table.width) for x in parts])
    words = to_stored(hashes, stack.word_storage.dtype)
    sources = row_order.write_logical(stack, table, stack.word_storage, ledger.sources, words)
    history = set_fields(ledger.history, only(stack, table), has_sources=1)
    return ledger._replace(history=history, sources=sources)


def start(stack: Stack, weights: Stored, seeds: Words | None) -> Ledger:
    """The ledger of new weights. `seeds` are those from which keyed tables will draw their rows."""
    ledger = Ledger.blank(stack)
    if stack.optimizer is not None and not stack.keeps_marks and seeds is None:
        return ledger
    base = _hashes_of_contents(stack, weights, stack.tables)
    base = base if seeds is None else base ^ seeds
    return ledger._replace(history=set_fields(ledger.history, True, base=base))


@jax.jit
def _edited(history: PackedFields, flags: Flags, contents: Array, invalid: Count) -> PackedFields:
    old = History.of(history)
    invalid = jnp.minimum(old.invalid + jnp.asarray(invalid).astype(np.uint32), WORD)
    edits = fold(old.edits, contents)
    new = old.where(flags, edits=edits, version=old.version + 1, invalid=invalid, proved=0)
    return new.packed(history.dtype)


@functools.partial(jax.jit, static_argnums=0)
def after_rows(
    stack: Stack,
    ledger: Ledger,
    batch: Batch,
    rows: Array | None,
    keys: PyTree = None,
    flags: Flags | None = None,
) -> Ledger:
    """Records a write to the rows in `batch`, which has a bag for each id.

    Args:
      rows: the values that were written, or `None` if there are none to round from.
      keys: any keys that the rows were given.
      flags: `only` for the table, if the batch's spans the stack.
    """
    storage, (history, marks, sources) = stack.word_storage, ledger
    contents = checksum((batch.ids, rows, keys))
    own = only(stack, batch.table) if flags is None else flags
    history = _edited(history, own, contents, total_invalid([batch]))
    if keys is not None:
        history = set_fields(history, own, has_new_keys=1)
    if marks is not None:
        ones = to_stored(jnp.ones(batch.ids.shape[:-1], np.uint32), storage.dtype)
        marks = by_id.set_rows(stack, storage, marks, batch, ones)
    if sources is not None and rows is not None:
        hashes = to_stored(_hash_values(rows), storage.dtype)
        sources = by_id.set_rows(stack, storage, sources, batch, hashes)
    return Ledger(history, marks, sources)


def after_table(stack: Stack, ledger: Ledger, table: Table, weights: Stored) -> Ledger:
    """Records a write to all of a table's rows. `weights` are the stack's new ones."""
    contents = _hashes_of_contents(stack, weights, [table])
    ledger = ledger._replace(history=_edited(ledger.history, only(stack, table), contents, 0))
    if ledger.marks is None:
        return ledger
    storage = stack.word_storage
    ones = to_stored(jnp.ones(table.rows, np.uint32), storage.dtype)
    return ledger._replace(marks=row_order.write_logical(stack, table, storage, ledger.marks, ones))


@functools.partial(jax.jit, static_argnums=1)
def as_replaced(history: PackedFields, dtype: np.dtype, *causes: ArrayLike) -> PackedFields:
    """The history of weights that were made from these by other means than marked writes."""
    old = History.of(history)
    base = fold(old.base, old.edits, *causes)
    new = old.where(True, base=base, edits=0, invalid=0, is_used=1, has_sources=0, proved=0)
    return new.packed(dtype)


def after_conversion(old: Stack, new: Stack, ledger: Ledger, weights: Stored) -> Ledger:
    """The ledger of a copy in another type or layout. The arguments are the original's."""
    _, marks, sources = Ledger.blank(new)
    history, source = (
        as_replaced(ledger.history, new.word_storage.dtype),
        History.of(ledger.history),
    )
    has_sources: ArrayLike = sources is not None
    if sources is not None and old.dtype == new.dtype:
        (sources,) = row_hashes(old, ledger.sources, sources, storage=old.word_storage)
        has_sources = source.has_sources
    elif sources is not None:
        (sources,) = row_hashes(old, jax.lax.stop_gradient(weights), sources, storage=old.storage)
    is_used = (source.is_used | source.edits) > 0
    return Ledger(
        set_fields(history, True, has_sources=has_sources, is_used=is_used), marks, sources
    )


# On a step, and on a reset. Both have the optimizer's state at hand.


@jax.jit
def first_bookmark(history: PackedFields) -> PackedFields:
    """The bookmark of a new optimizer, which has yet to learn of the latest writes."""
    own = History.of(history)
    zeros = Bookmark(*[jnp.zeros_like(own.base)] * len(Bookmark._fields))
    refit = jnp.where(own.is_used == 1, REFIT_ALL, 0)
    return zeros._replace(base=own.base, refit=refit, checks_keys=zeros.base + 1).packed()


def _after_seeing(bookmark: Bookmark, old: History, new: History, step: Count) -> Bookmark:
    return bookmark._replace(
        base=new.base,
        edits=new.edits,
        edited_at=jnp.where(bookmark.is_edited(old), step + 1, bookmark.edited_at),
        replaced_at=jnp.where(bookmark.is_replaced(old), step + 1, bookmark.replaced_at),
    )


@jax.jit
def after_watching(history: PackedFields, bookmark: PackedFields, step: Count) -> PackedFields:
    """The bookmark of an optimizer that takes a step beside tables that it does not train."""
    own = History.of(history)
    return _after_seeing(Bookmark.of(bookmark), own, own, step).packed()


@functools.partial(jax.jit, static_argnums=0)
def after_update(
    is_trained: bool,
    history: PackedFields,
    bookmark: PackedFields,
    step: Count,
    taken: Bool[Array, ""],
    contents: Array,
) -> tuple[PackedFields, PackedFields]:
    """Records an update on both sides, if it is `taken`. `contents` is a hash of its gradient."""
    old = History.of(history)
    # A frozen table keeps its hash, so that loading the same weights again is no change.
    has_changed = (old.edits != 0) | is_trained
    base = fold(old.base, old.edits, step, contents)
    new = old.where(has_changed, base=base, edits=0, invalid=0, has_new_keys=0)
    if is_trained:
        forgotten = dict.fromkeys(
            ("has_sources", "proved", "time_low", "time_high", "has_taken_delta"), 0
        )
        new = new.where(True, version=old.version + 1, is_used=1, **forgotten)
    seen = _after_seeing(Bookmark.of(bookmark), old, new, step).packed()
    return jnp.where(taken, new.packed(history.dtype), history), jnp.where(taken, seen, bookmark)


@jax.jit
def trains_these(history: PackedFields, bookmarks: Sequence[PackedFields]) -> list[Flags]:
    """For each of some states, whether it alone is the one that last updated each table."""
    matches = [~Bookmark.of(x).is_replaced(History.of(history)) for x in bookmarks]
    is_unique = sum(x.astype(np.int32) for x in matches) == 1
    return [x & is_unique for x in matches]


@jax.jit
def after_reset(
    history: PackedFields,
    bookmarks: Sequence[PackedFields],
    flags: Flags,
    step: Count,
    contents: Array,
) -> tuple[PackedFields, list[PackedFields]]:
    """Records that rows of the flagged tables were drawn anew.

    The state that `trains_these` has the rows in its slots, so its bookmark moves along. To any
    other state the weights now count as replaced.
    """
    old = History.of(history)
    base = fold(old.base, contents)
    new = old.where(flags, base=base, version=old.version + 1, has_sources=0, proved=0)
    moved = []
    for x, is_own in zip(bookmarks, trains_these(history, bookmarks), strict=True):
        x = set_in_bookmark(x, flags & is_own, base=base.astype(np.int32), edited_at=step + 1)
        moved.append(set_in_bookmark(x, flags, has_new_rows=1))
    return new.packed(history.dtype), moved


def slot_of_new_row(name: str, slot: SlotSpec, step: Any) -> Any:
    """What a constant slot holds for a row that is reset at `step`."""
    if isinstance(slot, StepSlot):
        return step + 1 if name == LAST_CHANGE else step  # A change counts towards the next step.
    return 1 if name == OWN_STEP else slot.initial_value


# Listing the changes, on the host.


def local_parts(array: StoredArray, table: Table) -> Iterator[tuple[range, np.ndarray]]:
    """The ids of a table that this host holds, and their rows in an array, a part at a time."""
    stack, _, storage, stored = array
    placement, size = stack.placement(table), rows_a_part(1)
    for shard in own_shards(jnp.asarray(stored), is_first_host=True):
        held = placement.ids_in(stack.shard_of(shard.index, storage))
        for ids in (held[start : start + size] for start in range(0, len(held), size)):
            with jax.set_mesh(None):
                rows = read_part(storage, shard.data, 0, placement.rows_of(ids), table.width)
            yield ids, rows


def _ids_above(array: StoredArray, table: Table, limit: int) -> np.ndarray:
    parts = local_parts(array, table)
    found = [ids.start + ids.step * np.flatnonzero(values > limit) for ids, values in parts]
    return _meshes.ids_of_all_hosts(np.concatenate([[], *found]).astype(np.int32), array.value)


def on_host(packed: PackedFields, stack: Stack, table: Table) -> Any:
    """One table's part of a packed `History` or `Bookmark`, for their `of`."""
    return np.asarray(packed)[..., only(stack, table)]


def changed_ids(
    stack: Stack,
    table: Table,
    ledger: Ledger | None,
    bookmark: PackedFields,
    slots: Mapping[str, Stored],
    since: int,
) -> np.ndarray:
    """The sorted ids of the rows that may have changed after step `since`, from all hosts.

    Args:
      ledger: without it, what happened after the last update is left out.
      slots: the optimizer's for the stack, or none if it only watches the stack.
    """
    seen = Bookmark.of(on_host(bookmark, stack, table))
    is_replaced, is_edited = seen.replaced_at > since, seen.edited_at > since
    found = np.zeros(0, np.int32)
    if ledger is not None:
        history = History.of(on_host(ledger.history, stack, table))
        is_replaced |= seen.is_replaced(history)
        is_edited |= seen.is_edited(history)
        if stack.tracks_changes and history.edits.any():
            found = _ids_above(ledger.arrays(stack)[0], table, 0)
    if is_replaced.any() or (is_edited.any() and not stack.tracks_changes):
        return np.arange(table.rows, dtype=np.int32)
    if LAST_CHANGE in slots:
        array = StoredArray(
            stack, LAST_CHANGE, stack.slot_storages[LAST_CHANGE], slots[LAST_CHANGE]
        )
        found = np.union1d(found, _ids_above(array, table, since))
    return found


# On a save and a restore. A record is a table's entry in a checkpoint's manifest.


def saved_fields(fields: History | Bookmark) -> dict[str, Any]:
    """One table's fields, from `on_host`, as a record holds them."""
    return {name: x[..., 0].tolist() for name, x in fields._asdict().items()}


def fields_from_counters(record: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The `History` or `Bookmark` of a record from before format 4, which has only step numbers.

    Format 3 gave tracked tables the step of their last update, modulo 2^24. Where that matches the
    state's step, or where there is none, the two sides get one `base`.
    """
    is_state, arrays = record["kind"] == "state", record["arrays"]
    step = record.get("updated_at", 0)
    if is_state and version == 3 and (LAST_CHANGE in arrays or "paused" in record):
        step = np.mod(record["step"], 2**24)
    base = (np.array(step, np.int64) + hash_text(record["name"])) & int(WORD)
    if is_state:
        counters = {name: record.get(name, 0) for name in ("paused", "has_new_rows")}
        return {"base": base, "checks_keys": 1, **counters}
    invalid = np.minimum(record.get("invalid_writes", 0), WORD)
    return {"base": base, "edits": int(MARKS in arrays), "invalid": invalid}


class Found(NamedTuple):
    """What a restore has found of one table's weights, or of its optimizer state.

    Attributes:
      record: `None` if the checkpoint lacks it. It has the saved `History` or `Bookmark` as
        `"ledger"`.
      arrays: the saved arrays that fit, by name.
      rows: how many of the table's first rows the checkpoint has. The others are new.
      has_rule: whether it is a state that was saved by the same optimizer.
      lag: for each member, by how many steps the state's count is behind its optimizer's. Before
        format 4, a table's count started again when it got a new rule.
    """

    record: Mapping[str, Any] | None
    arrays: Mapping[str, dict[str, Any]]
    rows: int = 0
    has_rule: bool = False
    lag: Any = 0


class Fill(NamedTuple):
    """Rows of a per-row array that get one value. For `ids`, `None` is those that keys moved to."""

    ids: range | None
    by_member: np.ndarray


Rewrite: TypeAlias = Callable[[Storage, Part], np.ndarray]
"""Makes the rows of a per-row array from a saved part, which is stored like that."""


def was_tracked(record: Mapping[str, Any]) -> bool:
    return LAST_CHANGE in record["arrays"]


def hidden_slots_to_restore(record: Mapping[str, Any], has_rule: bool) -> dict[str, Any]:
    """The record of changes outlives a change of the rule. The others describe the rule's slots."""
    kept = HIDDEN_SLOTS if has_rule else (LAST_CHANGE,)
    return {name: x for name, x in record["arrays"].items() if name in kept}


def _is_converted(stack: Stack, found: Found) -> bool:
    return found.arrays[WEIGHTS]["dtype"] != stack.storage.kind


def source_of(array: StoredArray, found: Found) -> tuple[str, Rewrite | None]:
    """The name of the saved array from which to restore one of ours, and what to do to its rows."""
    stack, name, storage, _ = array

    def hashed(source: Storage, part: Part) -> np.ndarray:
        hashes = _hash_stored_rows(source, padded_to_power_of_two(part.rows), source.width)
        return to_stored(np.asarray(hashes)[: len(part.ids)], storage.dtype)

    def caught_up(_: Storage, part: Part) -> np.ndarray:
        lag = np.ravel(found.lag)[part.member]
        if name == OWN_STEP:  # Rows that went by the table's count keep it as their own.
            own = np.ravel(found.record["step"])[part.member] + 1  # type: ignore[index]
            return np.where((part.rows == 0) & (lag > 0), np.int32(own), part.rows)
        return part.rows + np.int32(lag)

    if name == SOURCES and found.record and _is_converted(stack, found):
        return WEIGHTS, hashed
    if name in (MARKS, SOURCES):
        return name, lambda _, part: to_stored(from_stored(part.rows), storage.dtype)
    if name in (LAST_CHANGE, LAST_STEP, OWN_STEP) and np.any(found.lag):
        return name, caught_up
    return name, None


def fills_for(
    array: StoredArray, table: Table, found: Found, step: np.ndarray
) -> list[Fill] | None:
    """The rows of a slot that a restore at `step` sets from the history, after copying the rest.

    Rows beyond the saved size count as reset at that step. If the checkpoint lacks the slot, the
    other rows count as last touched in it.

    Returns:
      `None` for a slot that has no history, whose missing rows keep their initial values. In any
      other slot, the rows that are neither copied nor filled are 0.
    """
    stack, name = array.stack, array.name
    missing = range(0 if name in found.arrays else found.rows)
    if name == OWNER:
        is_imported = found.has_rule and stack.has_keys
        return [Fill(missing, np.full_like(step, ANY_OWNER))] if is_imported else []
    if name == OWN_STEP:  # Moments that start later than step 0 need their own bias correction.
        first_new = found.rows if found.has_rule else 0
        return [Fill(range(first_new, table.rows), np.minimum(step, 1))]
    slot = slots_of(stack.rule)[name]
    if not isinstance(slot, StepSlot):
        return None
    new = slot_of_new_row(name, slot, step)
    fills = [Fill(missing, step), Fill(range(found.rows, table.rows), new)]
    return [*fills, Fill(None, new)] if name == LAST_CHANGE else fills


def _restored(
    names: Sequence[str], table: Table, found: Found, batch: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """The saved fields. Both sides of a table of another size get the same new `base`."""
    record: Any = found.record
    fields = {name: np.full(batch, record["ledger"].get(name, 0), np.int64) for name in names}
    if record.get("rows", table.rows) != table.rows:
        fields["base"] = (fields["base"] + hash_text(str(table.rows))) & int(WORD)
    return fields


def restored_history(
    stack: Stack, table: Table, found: Found, batch: tuple[int, ...], is_keyed: bool, saved_at: int
) -> np.ndarray:
    """`[*batch, fields]`: the words of a table whose weights the checkpoint has."""
    record: Any = found.record
    own = _restored(History._fields, table, found, batch)
    is_converted, has_other_keys = _is_converted(stack, found), is_keyed != ("keys" in record)
    has_lost_marks = stack.keeps_marks and MARKS not in found.arrays and own["edits"].any()
    if is_converted or has_other_keys or has_lost_marks:
        own["base"] = (own["base"] + own["edits"] + hash_text(stack.storage.kind)) & int(WORD)
    if is_converted or has_other_keys or record.get("rows") != table.rows:
        own["proved"][...] = 0
    if is_converted or not stack.keeps_sources:
        own["has_sources"][...] = stack.keeps_sources
    if (stack.tracks_changes or stack.optimizer is None) and not own["has_taken_delta"].any():
        own["time_high"][...], own["time_low"][...] = divmod(saved_at, int(WORD) + 1)
    if stack.replaces_rows and record.get("optimizer") != stack.rule.short_name():  # type: ignore[union-attr]
        own["is_used"][...] = 1
    return np.stack(list(own.values()), axis=-1)


def restored_bookmark(stack: Stack, table: Table, found: Found, step: np.ndarray) -> np.ndarray:
    """`[*batch, fields]` for a state at `step`. One that was not saved has seen no weights."""
    found = found if found.record else found._replace(record={"ledger": {}})
    own = _restored(Bookmark._fields, table, found, step.shape)
    if not found.has_rule:
        own["paused"][...], own["refit"][...] = 0, REFIT_ALL
    if not found.has_rule or found.rows < table.rows or np.any(found.lag):
        own["has_new_rows"][...] = 1
    if stack.keeps_owners and (OWNER not in found.arrays or found.record.get("rows") != table.rows):  # type: ignore[union-attr]
        own["checks_keys"][...] = 1
    if found.rows < table.rows or found.record.get("rows", table.rows) != table.rows:  # type: ignore[union-attr]
        own["edited_at"][...] = step + 1
    own["replaced_at"] = np.maximum(own["replaced_at"], found.lag)
    return np.stack(list(own.values()), axis=-1).astype(np.int32)
