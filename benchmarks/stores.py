"""A save and a restore of 1 GiB on a local S3 server, beside obstore's plain copy of those bytes.

python -m benchmarks.stores  # It needs SeaweedFS's `weed` on the PATH.
"""

import concurrent.futures
import os
import pathlib
import tempfile

import numpy as np
from flax import nnx

import sparse_nnx as snx
from benchmarks.common.report import markdown
from benchmarks.common.timing import peak_bytes
from sparse_nnx._stores import ObjectPath
from tests.checkpoint import s3_server

PARTS, ROUNDS = 64, 3


def measure(url):
    def make():
        return snx.Embed(2**22, 64, optimizer=None, rngs=nnx.Rngs(0))

    model, like, store = make(), nnx.eval_shape(make), ObjectPath.parse(url).store
    parts = np.asarray(model.get_table()).reshape(PARTS, -1).view(np.uint8)

    def in_threads(copy):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(copy, range(PARTS)))

    work = {
        "snx.save": lambda: snx.save(url, model),
        "plain upload": lambda: in_threads(
            lambda i: store.put(f"plain/{i}", parts[i].data, use_multipart=False)
        ),
        "snx.restore": lambda: snx.restore(url, like),
        "plain download": lambda: in_threads(lambda i: store.get(f"plain/{i}").bytes()),
    }
    rounds = [[peak_bytes(x)[:2] for x in work.values()] for _ in range(ROUNDS)]
    for name, (memory, seconds) in zip(work, np.median(rounds, axis=0), strict=True):
        yield name, f"{seconds:.2f}", f"{memory / 2**20:.0f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, s3_server.server(pathlib.Path(folder)) as address:
        os.environ.update(s3_server.environment(address))
        print(markdown(["", "seconds", "more MiB"], measure(f"s3://{s3_server.BUCKET}/run")))
