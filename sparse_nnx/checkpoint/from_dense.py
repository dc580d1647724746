"""Opens the checkpoint of a model whose tables were dense arrays, as `nnx.Embed` has them."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparse_nnx.checkpoint.files import Record
from sparse_nnx.checkpoint.inventory import Item, Path
from sparse_nnx.checkpoint.plan import Reader
from sparse_nnx.storage.stack import WEIGHTS
from sparse_nnx.tables.ledger import hash_text


def _as_rows(record: Record) -> Record:
    kind = "bfloat16" if record["dtype"] == "bfloat16" else "float32"
    return {"shape": record["shape"], "dtype": kind, "dense": record}


def _records_for(
    item: Item, dense: dict[Path, Record], nonce: str, reader: Reader
) -> Iterator[Record]:
    """A record for each subtree of the checkpoint that has the item's arrays as dense leaves."""
    ((name, _, stack, table),) = item.tables()
    wanted = {WEIGHTS: item.path}
    if item.step_path is not None and stack.is_traced:
        state = (*item.step_path[:-1], "opt_state")
        slots = stack.slots_for(table).items()
        wanted = {"step": item.step_path} | {k: state + x.place for k, x in slots}  # type: ignore[attr-defined]
    elif item.kind == "state":
        return
    first = next(iter(wanted.values()))
    for root in [path[: len(path) - len(first)] for path in dense if path[-len(first) :] == first]:
        found = {key: dense.get(root + path, {}) for key, path in wanted.items()}
        step = found.pop("step", None)
        if not all("float" in x.get("dtype", "") and x["shape"] for x in found.values()):
            continue
        if item.kind == "table" and len(found[WEIGHTS]["shape"]) != 2:
            continue
        record = {
            "kind": item.kind,
            "name": name,
            "path": root + item.path,
            "rows": next((x["shape"][0] for x in found.values()), table.rows),
            "arrays": {key: _as_rows(x) for key, x in found.items()},
            "ledger": {"base": hash_text(nonce + name)},
        }
        if step is not None:
            count = step["value"] if "value" in step else reader.dense(step, (), "a step")
            record |= {"step": np.asarray(count).tolist(), "invalid_ids": 0}
        yield record


def with_dense_tables(manifest: Record, items: Sequence[Item], reader: Reader) -> Record:
    """The manifest, with table records for the dense leaves that are a table or its slots."""
    dense = {tuple(record["path"]): record for record in manifest["dense"]}
    known = {(record["kind"], record["name"]) for record in manifest["tables"]}
    found = [
        record
        for item in items
        if item.kind in ("table", "state") and len(item.names) == 1 and item.path
        if not item.batch_shape and (item.kind, item.names[0]) not in known
        for record in _records_for(item, dense, manifest["nonce"], reader)
    ]
    return manifest | {"tables": [*manifest["tables"], *found]}
