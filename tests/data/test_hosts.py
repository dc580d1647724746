"""Two processes share the files. Run as a script, this file is one of them."""

import itertools
import json
import pathlib
import sys

from tests.checkpoint.test_processes import finish, free_port, join_two_hosts, start


def host(rank, port, source, results):
    mesh = join_two_hosts(int(rank), port)
    import sparse_nnx as snx
    from tests.data.test_batches import FEATURES, OPTIONS, rows_of, table

    found = []
    for seed, max_ids in itertools.product([None, 1], [80, 20]):
        data = snx.batches(source, FEATURES, **OPTIONS | {"max_ids": max_ids}, seed=seed, mesh=mesh)
        first, resumed = iter(data), iter(data)
        rows = [rows_of(batch) for batch in itertools.islice(first, 5)]
        resumed.set_state(state := first.get_state())
        rest = [*map(rows_of, first)]
        assert [*map(rows_of, resumed)] == rest
        found.append({"rows": rows + rest, "state": state})

    # One row, so that a host has nothing at all.
    [batch] = snx.batches(table([5]), FEATURES, **OPTIONS, mesh=mesh)
    assert rows_of(batch) == ([5] if rank == "0" else [])
    frame = table([1 + int(rank)])
    inputs, mask = snx.from_columns(frame, FEATURES, batch_size=4, max_ids=8, mesh=mesh)
    assert inputs["seen"].values.max() == 3 and mask.sum() == 2
    pathlib.Path(results, f"_{rank}.json").write_text(json.dumps(found))


def check_two_hosts(source, results):
    port = free_port()
    finish(*(start(rank, port, source, results, module=__name__) for rank in range(2)))
    found = [json.loads((results / f"_{rank}.json").read_text()) for rank in range(2)]
    for first, second in zip(*found, strict=True):
        assert first["state"] == second["state"] and len(first["rows"]) == len(second["rows"])
        assert sorted(itertools.chain(*first["rows"], *second["rows"])) == list(range(100))


def test_every_row_reaches_one_host_and_both_give_as_many_batches(tmp_path):
    from tests.data.test_batches import write_files

    check_two_hosts(write_files(tmp_path), tmp_path)


if __name__ == "__main__":
    host(*sys.argv[1:])
