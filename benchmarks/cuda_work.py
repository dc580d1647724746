"""Counts the work of the CUDA kernels on the stand-in card. These are PTX instructions, not times.

python -m tests.kernels.stand_in benchmarks.cuda_work
"""

import os

import jax
import numpy as np

from benchmarks.common.report import markdown
from sparse_nnx.check import cases
from sparse_nnx.kernels.cuda.source import RowShape
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.storage.array import Storage
from tests.kernels import stand_in

ROWS = 2**18
# The width, the features, and each one's bags and ids in a bag. Then the kernels to report.
CASES = {
    "Long bags, narrow rows": ((8, 1, 256, 1000), ["gather", "move_entries"]),
    "One feature": ((128, 1, 26 * 16, 20), ["gather", "update"]),
    "26 features": ((128, 26, 16, 20), ["gather", "update"]),
    "Narrow rows": ((16, 1, 4096, 16), ["gather", "update"]),
    "One id a bag": ((64, 1, 8192, 1), ["gather"]),
}


def run(width, features, bags, length):
    backend, storage = get_backend("cuda", "cuda"), Storage.of_width(width)
    ids = np.random.default_rng(0).integers(0, ROWS, (features, bags, length), np.int32)

    def step(table, batches):
        pooled = backend.gather(table, storage, batches)
        return cases.scatter_add(backend, table, storage, batches, pooled)

    batches = [cases.batch_of(x, width, rows=ROWS) for x in ids]
    table = jax.device_put(np.zeros(storage.shape(ROWS), np.float32))
    stand_in.reset_counts()
    jax.block_until_ready(jax.jit(step, donate_argnums=0)(table, batches))


def figures(kernel, width, ids):
    def count(what):
        return stand_in.count(f"sparse_nnx_{kernel} {what}")

    shape, launches = RowShape(Storage.of_width(width), width, 128, 1), count("launches")
    lanes = 1 if kernel == "move_entries" else shape.lanes
    return [
        f"{count('instructions') / (launches * ids * lanes):.1f}",
        count("busiest thread"),
        count("blocks") // launches,
        *(f"{32 * count(f'sectors {x}') / count(f'bytes {x}'):.2f}" for x in ("read", "written")),
    ]


if __name__ == "__main__":
    os.environ["STAND_IN_COUNT_SECTORS"] = "1"
    rows = []
    for name, (sizes, kernels) in CASES.items():
        run(*sizes)
        shape = " x ".join(map(str, sizes))
        rows += [[name, shape, x, *figures(x, sizes[0], np.prod(sizes[1:]))] for x in kernels]
    titles = ["Instructions an id and lane", "Busiest thread", "Blocks"]
    titles += [f"Sectors {x}, over the fewest" for x in ("read", "written")]
    print(markdown(["Case", "Width x features x bags x ids", "Kernel", *titles], rows))
