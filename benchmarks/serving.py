"""Measures retrieval beside Faiss, mapped tables and deltas on a CPU. Faiss is `faiss-cpu`.

python -m benchmarks.serving [--parts top_k,mapped,deltas] [--folder DIR]

The mapped table takes 16 GB of disk for a while, and the loaded one beside it 8 GB of memory.
"""

import functools
import itertools
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

import sparse_nnx as snx
from benchmarks.common import report
from benchmarks.common.timing import in_turns, seconds, status_bytes

flags.DEFINE_list("parts", ["top_k", "mapped", "deltas"], "What to measure.")
flags.DEFINE_string("folder", None, "Where to put temporary files.")
WIDTH, K, MAPPED_ROWS = 128, 100, 2**24


def top_k(_):
    import faiss

    rng, rows = np.random.default_rng(0), []
    table = rng.standard_normal((10**6, WIDTH), np.float32)
    kinds, product = faiss.ScalarQuantizer, faiss.METRIC_INNER_PRODUCT
    search = jax.jit(lambda embed, query: embed.top_k(query, K))
    for dtype, kind in (
        ("float32", None),
        ("bfloat16", kinds.QT_bf16),
        ("int8", kinds.QT_8bit),
        ("int4", kinds.QT_4bit),
    ):
        embed = snx.Embed.from_weights(table, optimizer=None, param_dtype=getattr(jnp, dtype))
        index = (
            faiss.IndexFlatIP(WIDTH)
            if kind is None
            else faiss.IndexScalarQuantizer(WIDTH, kind, product)
        )
        index.train(table)
        index.add(table)
        rows.append([dtype])
        for count in (1, 32, 256):
            query = rng.standard_normal((count, WIDTH), np.float32)
            both = (
                functools.partial(search, embed, query),
                functools.partial(index.search, query, K),
            )
            assert kind is not None or (np.asarray(both[0]()[1]) == both[1]()[1]).mean() > 0.99
            ours, theirs = in_turns(*both, rounds=3)
            rows[-1].append(f"{ours:.3g} ({theirs / ours:.1f}x)")
    return report.markdown(
        ["top 100 of 10^6 x 128: ms (Faiss / ours)", "1 query", "32", "256"], rows
    )


def _like():
    return nnx.eval_shape(
        lambda: snx.Embed(MAPPED_ROWS, WIDTH, optimizer=None, combiner="sum", rngs=nnx.Rngs(0))
    )


def start_server(folder):
    """In a new process: prints the seconds until the first answer, and the memory that it owns."""
    ids = np.random.default_rng(0).integers(MAPPED_ROWS, size=(50, 4096, 20), dtype=np.int32)
    look_up = jax.jit(lambda embed, ids: embed(ids))

    def start():
        embed = snx.restore(f"{folder}/saved", _like(), mapped=f"{folder}/cache")
        return embed, look_up(embed, ids[0])

    taken, (embed, _) = seconds(start)
    for batch in ids:
        look_up(embed, batch).block_until_ready()
    print(taken, status_bytes("RssAnon"))


def mapped(folder):
    rows = []
    options = {"optimizer": None, "embedding_init": snx.RowIdInitializer(), "combiner": "sum"}
    snx.save(folder / "saved", loaded := snx.Embed(MAPPED_ROWS, WIDTH, rngs=nnx.Rngs(0), **options))
    for which in ("first", "second"):
        code = "import sys, benchmarks.serving as s; s.start_server(sys.argv[1])"
        taken, own = map(
            float, subprocess.check_output([sys.executable, "-c", code, folder]).split()
        )
        rows += [
            (f"Seconds to an answer from 8 GiB, mapped, at the {which} start", taken),
            ("GB of its own that this process has", own / 1e9),
        ]
    served = snx.restore(folder / "saved", _like(), mapped=folder / "cache")
    batches = itertools.cycle(
        jnp.asarray(np.random.default_rng(0).integers(MAPPED_ROWS, size=(64, 4096, 20)))
    )
    look_up = jax.jit(lambda embed, ids: embed(ids))
    served.top_k(np.ones(WIDTH), 1)[0].block_until_ready()  # Reads every page.
    times = in_turns(*(lambda x=x: look_up(x, next(batches)) for x in (served, loaded)))
    return report.figures(
        [*rows, ("A lookup of 4096 x 20 ids: mapped / loaded", times[0] / times[1])]
    )


def deltas(folder):
    rows = []
    for size, changed in (10**6, 10**4), (10**7, 10**4), (10**7, 10**6):
        rule, ids = snx.SGDOptimizerSpec(), np.random.default_rng(0).permutation(size)[:changed]
        tables = snx.Embed(
            size,
            64,
            optimizer=rule,
            track_changes=True,
            name="t",
            embedding_init=snx.RowIdInitializer(),
            rngs=nnx.Rngs(0),
        ).tables
        served, state = tables.astype(jnp.int8), snx.OptimizerState.init(tables)
        tables, state = state.update(tables, tables.grad({"t": ids}, {"t": np.ones((changed, 64))}))
        path, times = folder / f"delta-{size}-{changed}", []
        for _ in range(4):
            saving = seconds(functools.partial(snx.save_delta, path, tables, state, since=0))[0]
            applying, (served, _) = seconds(functools.partial(snx.apply_delta, path, served, at=0))
            times.append((saving, applying))
        written = sum(x.stat().st_size for x in path.rglob("*") if x.is_file())
        rows.append(
            [
                f"{changed:,} of {size:,} x 64",
                f"{written / 1e6:.1f}",
                *(f"{x:.3f}" for x in np.median(times[1:], 0)),
            ]
        )
    return report.markdown(["changed rows", "MB", "seconds to save", "to apply in int8"], rows)


def main(_):
    for part in flags.FLAGS.parts:
        with tempfile.TemporaryDirectory(dir=flags.FLAGS.folder) as folder:
            print(
                {"top_k": top_k, "mapped": mapped, "deltas": deltas}[part](pathlib.Path(folder)),
                end="\n\n",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
