"""Builds the CUDA kernels' own text for the host, so that the sanitizers can check it.

It also needs nothing from NVIDIA. All else about the kernels is tested on `tests/kernels/stand_in`.
"""

import ctypes
import functools
import hashlib
import os
import pathlib
import re
import subprocess
import tempfile

from sparse_nnx.kernels import cuda

HERE = pathlib.Path(__file__).parent
CACHE = pathlib.Path(tempfile.gettempdir(), f"sparse_nnx_cuda_host_{os.getuid()}")
# Misaligned loads always trap. .ci/sanitize adds AddressSanitizer.
FLAGS = os.environ.get("SPARSE_NNX_HOST_FLAGS", "-O0").split()


def _build(text, *flags):
    digest = hashlib.sha256(repr((text, FLAGS, flags)).encode()).hexdigest()
    library, draft = CACHE / f"{digest}.so", CACHE / f"{digest}.{os.getpid()}"
    if not library.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", *checks, *FLAGS, *flags]
        subprocess.run([*command, "-o", draft, "-xc++", "-"], input=text.encode(), check=True)
        draft.replace(library)
    return str(library)


@functools.cache
def driver():
    path = os.environ["SPARSE_NNX_CUDA_DRIVER"] = _build((HERE / "driver.cc").read_text(), "-O1")
    assert cuda.problem() is None
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def compile_for_host(text):
    driver()
    entries = [
        f"""static_assert(sizeof({job}) <= 32764);
        extern "C" void host_sparse_nnx_{name}(const {job}* job) {{ sparse_nnx_{name}(*job); }}"""
        for name, job in re.findall(r"^KERNEL\((\w+), \w+, (\w+)\)", text, re.MULTILINE)
    ]
    return [_build("\n".join([(HERE / "device.h").read_text(), text, *entries])).encode()]


BACKEND = cuda.CudaBackend(compile_for_host)
