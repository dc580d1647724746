"""Compiles every CUDA kernel with this environment's NVRTC, which must come from its wheel alone.

python -m tests.kernels.nvrtc_wheels
"""

import pathlib
import re

import jax

from sparse_nnx.check import cases
from sparse_nnx.kernels import cuda
from sparse_nnx.kernels.cuda import nvrtc, source
from sparse_nnx.storage.array import Storage

if __name__ == "__main__":
    texts = {source.plain("probe.cu"), source.plain("token.cu"), source.sort(400)}
    backend, storage = cuda.CudaBackend(lambda x: texts.add(x) or [b""]), Storage.of_width(128)
    batches, spec = cases.problem(40, 128)[0], cases.OPTIMIZERS["sgd"][0]

    def step(table):
        values = backend.gather(table, storage, batches)
        backend.norms(backend.gradient(batches, values, 128), [0])
        return cases.update(backend, [table], storage, batches, values, spec)

    jax.eval_shape(step, jax.ShapeDtypeStruct(storage.shape(256), storage.dtype))
    for text in texts:
        assert nvrtc.compile_for("sm_90", text).image.startswith(b"\x7fELF")
    loaded = set(re.findall(r"\S*libnvrtc\S*", pathlib.Path("/proc/self/maps").read_text()))
    assert len(loaded) == 2 and all("site-packages" in path for path in loaded), loaded
    print(f"Compiled {len(texts)} files with", *sorted(pathlib.Path(x).name for x in loaded))
