"""Turns the manifests of formats 2 and 3, whose parts are as today's, into the current one."""

import numpy as np

from sparse_nnx.checkpoint.contents import Reader
from sparse_nnx.checkpoint.files import Record
from sparse_nnx.tables.ledger import fields_from_counters
from sparse_nnx.vocabulary.key_map import BUCKETS
from sparse_nnx.vocabulary.space import Counters


def with_keys_in_their_tables(manifest: Record, reader: Reader) -> Record:
    """Format 2 as format 3 would have written it.

    There, each vocabulary has a record of its own, with its counters in a list. A `KeyedEmbed`'s
    lies beside its table's record, as does a dense leaf with its seed.
    """
    dense, keys = {tuple(record["path"]): record for record in manifest["dense"]}, {}
    for record in (x for x in manifest["tables"] if x["kind"] == "vocabulary"):
        size, evicted, refused, _, now = np.moveaxis(np.array(record["counters"], np.int32), -1, 0)
        seed = dense.get((*record["path"][:-1], "seed"), {})
        is_seed = seed.get("dtype") == "uint32" and list(seed["shape"]) == list(record["batch"])
        seeds = reader.dense(seed, (), "a vocabulary's seed").view(np.int32) if is_seed else 0 * now
        counters = {
            "size": size,
            "evicted": evicted,
            "refused": refused,
            "now": now,
            "last_update": now,
            "seed": seeds,
        }
        keys[tuple(record["path"])] = {
            "capacity": record["capacity"],
            "counters": {name: x.tolist() for name, x in counters.items()},
            BUCKETS: record["arrays"][BUCKETS],
        }

    def upgraded(record: Record) -> Record:
        path = tuple(record["path"])
        if record["kind"] == "table" and path[-1:] == ("embedding",):
            path = (*path[:-1], "vocabulary")
        return record | {"keys": keys[path]} if path in keys else record

    return manifest | {"tables": [*map(upgraded, manifest["tables"])]}


def with_ledgers(manifest: Record) -> Record:
    """Gives the tables and states of formats 1 to 3 the ledger that their counters imply."""
    tables = [
        x
        if x["kind"] == "vocabulary"
        else x | {"ledger": fields_from_counters(x, manifest["version"])}
        for x in manifest["tables"]
    ]
    return manifest | {"tables": tables}


def with_keys_to_rehash(manifest: Record) -> Record:
    """Formats 2 and 3 store a bucket to a row, and hash keys to other buckets than today's.

    Without a policy of eviction, no vocabulary is like the saved one, so each inserts its keys.
    """

    def upgraded(keys: Record) -> Record:
        counters = dict.fromkeys(Counters._fields, 0) | keys["counters"]
        return keys | {"eviction": None, "counters": counters}

    tables = [x | {"keys": upgraded(x["keys"])} if "keys" in x else x for x in manifest["tables"]]
    return manifest | {"tables": tables}
