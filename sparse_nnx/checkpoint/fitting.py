"""Decides how much of each record fits the thing that it was matched with.

Whatever does not fit is an error in a strict restore, and a line in the log in a warm start.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.inventory import Item, Path, is_key
from sparse_nnx.checkpoint.matching import WARM_START, describe, show
from sparse_nnx.inputs.counting import MOST
from sparse_nnx.storage.row_optimizer import ROW_STEPS
from sparse_nnx.storage.stack import WEIGHTS, Stack, Table
from sparse_nnx.tables import ledger
from sparse_nnx.tables.ledger import Found


def _holds(dtype: np.dtype, value: object) -> bool:
    """Whether a saved Python value keeps its meaning in an array of that type."""
    if isinstance(value, str) or not np.issubdtype(dtype, np.integer):
        return isinstance(value, str) == np.issubdtype(dtype, np.str_)
    return isinstance(value, int) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


class FitChecker:
    """Compares saved records with the things to restore, and raises or logs where they differ."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict

    def misfit(self, problem: str, outcome: str, fix: str = "Restore into what was saved") -> None:
        if self._strict:
            raise ValueError(f"{problem}. {fix}, or {WARM_START}.")
        logging.warning("%s: %s.", problem, outcome)

    def is_there(self, item: Item, name: str, record: Record | None) -> bool:
        if record is None:
            self.misfit(
                f"The checkpoint does not hold {describe(item.kind, name)}", "it starts new"
            )
            return False
        batch = tuple(record.get("batch", ()))
        if batch != item.batch_shape:
            raise ValueError(
                f"Table {name!r} was saved with batch axes {batch}, but now has "
                f"{item.batch_shape}. Restore into the members that were saved."
            )
        return True

    def table(
        self, item: Item, name: str, stack: Stack, table: Table, record: Record | None
    ) -> Found:
        if not self.is_there(item, name, record) or record is None:
            return Found(None, {})
        if item.kind == "state":
            return self._state(name, stack, table, record)
        if "keys" in record and not item.vocabulary(table):
            problem = f"Table {name!r} was saved with keys, but is not keyed now"
            self.misfit(problem, "its rows are taken without their keys", "Make it keyed")
        saved = record["arrays"][WEIGHTS]
        shape, kind = (table.rows, table.width), stack.storage.kind
        if (tuple(saved["shape"]), saved["dtype"]) != (shape, kind):
            problem = (
                f"Table {name!r}: the checkpoint has weights of shape {tuple(saved['shape'])} in "
                f"{saved['dtype']}, but the spec asks for {shape} in {kind}"
            )
            if saved["shape"][1] != table.width:
                raise ValueError(f"{problem}. Keep the width, or give the new table another name.")
            self.misfit(problem, f"took the first {min(saved['shape'][0], table.rows):,} rows")
        return Found(record, record["arrays"], min(saved["shape"][0], table.rows))

    def _state(self, name: str, stack: Stack, table: Table, record: Record) -> Found:
        saved = {k: x for k, x in record["arrays"].items() if k not in ledger.HIDDEN_SLOTS}
        slots = stack.slots_for(table)
        rows = record.get("rows", next((x["shape"][0] for x in saved.values()), table.rows))
        optimizer = stack.optimizer.short_name() if stack.optimizer else None
        is_same_rule = record.get("optimizer", optimizer) == optimizer
        if is_same_rule and (ROW_STEPS in slots) != (ROW_STEPS in saved):
            problem = f"Table {name!r} was saved with row_steps={ROW_STEPS in saved}"
            self.misfit(problem, "its moments are kept")
            saved.pop(ROW_STEPS, None)
            slots.pop(ROW_STEPS, None)
        storages = {slot: stack.slot_storages[slot] for slot in slots}
        wanted = {slot: (x.rank, "float" in x.kind) for slot, x in storages.items()}
        offered = {slot: (len(x["shape"]), "float" in x["dtype"]) for slot, x in saved.items()}
        widths = {x["shape"][1] for x in saved.values() if len(x["shape"]) == 2} - {table.width}
        has_rule = is_same_rule and wanted == offered
        for slot in (x for x in saved if has_rule and saved[x]["dtype"] != storages[x].kind):
            kinds = f"{saved[slot]['dtype']}, not {storages[slot].kind}"
            problem = f"Table {name!r}: its {slot} was saved in {kinds}"
            self.misfit(problem, "it was converted")
        if not has_rule:
            self.misfit(
                f"Table {name!r} was saved with optimizer {record.get('optimizer')} and slots "
                f"{list(saved)}, but now has {optimizer} and {list(slots)}",
                "its slots start new",
                "Restore the weights alone",
            )
        elif widths:
            raise ValueError(
                f"Table {name!r} has width {table.width}, but its slots were saved with "
                f"{widths.pop()}. Keep the width, or give the new table another name."
            )
        elif saved and rows != table.rows:
            problem = (
                f"Table {name!r} has {table.rows:,} rows, but its slots were saved with {rows:,}"
            )
            self.misfit(problem, f"took the first {min(rows, table.rows):,}")
        if stack.tracks_changes and not ledger.was_tracked(record):
            problem = f"Table {name!r} was saved without track_changes"
            self.misfit(problem, "every row counts as changed in the last step")
        arrays = (saved if has_rule else {}) | ledger.hidden_slots_to_restore(record, has_rule)
        return Found(record, arrays, min(rows, table.rows), has_rule)

    def keys(self, item: Item, name: str, capacity: int, record: Record | None) -> Record | None:
        """The record of the keys to restore, for a keyed table or a vocabulary that was saved."""
        if record is None or not self.is_there(item, name, record):
            return None
        if "keys" not in record:
            problem = f"The checkpoint does not hold {describe('vocabulary', name)}"
            self.misfit(problem, "it starts new")
            return None
        saved = record["keys"]["capacity"]
        if saved != capacity:
            problem = f"Vocabulary {name!r} has capacity {capacity:,}, but was saved with {saved:,}"
            kept = (
                "its keys keep their rows"
                if capacity > saved
                else "the keys that it would evict last stay"
            )
            self.misfit(problem, kept)
        return record["keys"]

    def counters(self, item: Item, found: Sequence[Found]) -> tuple[np.ndarray, np.ndarray] | None:
        """A state's step and count of invalid ids, unless the checkpoint has none of its tables."""
        is_trained = [stack.optimizer is not None for _, _, stack, _ in item.tables()]
        trained = [x.record for x, flag in zip(found, is_trained, strict=True) if x.record and flag]
        kept = trained or [x.record for x in found if x.record]
        if not kept:
            return None
        steps = {record["name"]: record["step"] for record in kept}
        if trained and any(step != kept[0]["step"] for step in steps.values()):
            problem = f"These tables were saved at different steps, {steps}"
            self.misfit(problem, "their state goes on from the last", "Keep their states apart")
        invalid = {tuple(record["path"]): record["invalid_ids"] for record in kept}
        total = np.minimum(np.sum(list(invalid.values()), axis=0), MOST)
        return np.max(list(steps.values()), axis=0).astype(np.int32), total.astype(np.int32)

    def dense(self, path: Path, like: Any, record: Record | None) -> bool:
        """Whether to restore a dense leaf."""
        if record is None:
            self.misfit(f"The checkpoint holds nothing at {show(path)}", "it keeps its value")
            return False
        have, want = tuple(record.get("shape", ())), getattr(like, "shape", ())
        dtypes = record.get("dtype"), str(like.dtype) if hasattr(like, "dtype") else None
        if "value" in record and dtypes[1] and not _holds(like.dtype, record["value"]):
            dtypes = type(record["value"]).__name__, dtypes[1]
        if have == want and (dtypes[0] == dtypes[1] or not all(dtypes)):
            return True
        is_float = not is_key(like) and all("float" in (x or "") for x in dtypes)
        fits = have == want and is_float
        self.misfit(
            f"{show(path)} was saved as {dtypes[0]}{list(have)}, but `like` has "
            f"{dtypes[1]}{list(want)}",
            "it was cast" if fits else "it keeps its value",
        )
        return fits


def kept(path: Path, like: Any) -> Any:
    """A copy of a leaf of `like`, so that donating the result leaves `like` whole."""
    check_concrete(path, like)
    return jnp.copy(like) if isinstance(like, jax.Array) else like


def check_concrete(path: Path, like: object) -> None:
    if isinstance(like, jax.ShapeDtypeStruct):
        raise ValueError(
            f"The checkpoint does not fill {show(path)}, and `like` has no values for the rest: it "
            "is abstract. For a warm start, pass the newly initialized model itself."
        )
