"""How long batches take to make, beside a step and beside Polars, and how much memory they need.

python -m benchmarks.inputs
"""

import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np
import polars
import pyarrow
from pyarrow import parquet

import sparse_nnx as snx
from benchmarks.common.report import figures
from benchmarks.common.timing import in_turns, peak_bytes, stepping

BATCH, COLUMNS, DISTINCT = 8192, 24, 10**5


def features(count=COLUMNS):
    rule = snx.RowwiseAdagradOptimizerSpec(0.1)
    fields = {"vocabulary_size": DISTINCT, "embedding_dim": 32, "optimizer": rule, "keyed": True}
    tables = [snx.TableSpec(name=f"c{i}", **fields) for i in range(count)]
    return [snx.FeatureSpec(name=table.name, table_spec=table) for table in tables]


def click_log(rows, count=COLUMNS):
    """Columns of eight hexadecimal digits, as in Criteo's logs."""
    rng = np.random.default_rng(0)
    values = pyarrow.array([f"{x:08x}" for x in rng.integers(0, 2**32, DISTINCT)])
    return pyarrow.table(
        {f"c{i}": values.take(rng.zipf(1.05, rows) % DISTINCT) for i in range(count)}
    )


def step(both, inputs):
    tables, state = both[1].admit(both[0], inputs, jax.random.key(0))
    grads = snx.grad(lambda tables: sum((x**2).sum() for x in tables(inputs).values()))(tables)
    return state.update(tables, grads), None


def frames(table):
    return {"Arrow": table, "Polars": polars.from_arrow(table), "pandas": table.to_pandas()}


def conversion():
    log, specs = frames(click_log(BATCH)), features()
    tables = snx.EmbeddingTables.init(jax.random.key(0), specs)
    batch = jax.device_put(snx.from_columns(log["Arrow"], specs)[0])
    train = stepping(step, (tables, snx.OptimizerState.init(tables)), [(batch,)])
    convert = [lambda x=x: snx.from_columns(x, specs, batch_size=BATCH) for x in log.values()]
    a_step, theirs, *ours = in_turns(
        train, lambda: log["Polars"].select(polars.all().hash()), *convert, rounds=5
    )
    yield "a step, ms", a_step
    yield "Polars' own hash, ms", theirs
    yield from ((f"from_columns of {name}, ms", x) for name, x in zip(log, ours, strict=True))

    requests, few = frames(click_log(100, 13)), features(13)
    requests["lists"] = requests["Arrow"].to_pydict()
    times = in_turns(*(lambda x=x: snx.from_columns(x, few) for x in requests.values()), rounds=3)
    yield from ((f"a request in {name}, ms", x) for name, x in zip(requests, times, strict=True))


def read(folder, count):
    files = sorted(pathlib.Path(folder).iterdir())[: int(count)]

    def epoch(files):
        return sum(x[2].sum() for x in snx.batches(files, features(), batch_size=BATCH, seed=0))

    snx.batches(files[0], features(), batch_size=BATCH)  # Its imports.
    memory, seconds, rows = peak_bytes(lambda: epoch(files))
    print(memory / 2**20, rows / seconds / 1e6)


def reading():
    with tempfile.TemporaryDirectory() as folder:
        log = click_log(2**17)
        for i in range(40):
            parquet.write_table(log, f"{folder}/{i}.parquet", row_group_size=2**16)
        for count in 4, 40:  # Each in a process of its own, with nothing left in its allocators.
            command = [sys.executable, "-m", "benchmarks.inputs", folder, str(count)]
            memory, speed = map(float, subprocess.check_output(command).split())
            yield f"batches of {count} files, peak MiB", memory
            yield f"batches of {count} files, million rows a second", speed


if __name__ == "__main__":
    read(*sys.argv[1:]) if sys.argv[1:] else print(figures([*conversion(), *reading()]))
