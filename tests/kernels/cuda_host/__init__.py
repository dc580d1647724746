"""Runs the CUDA kernels' own text on the host, through the real launcher and a stand-in driver."""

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


def _build(text):
    digest = hashlib.sha256(repr((text, FLAGS)).encode()).hexdigest()
    library, draft = CACHE / f"{digest}.so", CACHE / f"{digest}.{os.getpid()}"
    if not library.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", *checks, *FLAGS, "-o", draft]
        subprocess.run([*command, "-xc++", "-"], input=text.encode(), check=True)
        draft.replace(library)
    return str(library)


@functools.cache
def driver():
    path = os.environ["SPARSE_NNX_CUDA_DRIVER"] = _build((HERE / "driver.cc").read_text())
    assert cuda.problem() is None
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def compile_for_host(text):
    driver()
    (name,) = re.findall(r"^KERNEL (\w+)", text, re.MULTILINE)
    synchronizes = "= Fold(" in text or "__syncwarp" in text
    entry = f"""
        static void Run(const void* launch) {{ {name}(*static_cast<const Launch*>(launch)); }}
        struct HostKernel {{ void (*run)(const void*); bool synchronizes; }};
        HostKernel host_kernel = {{Run, {int(synchronizes)}}};"""
    return _build((HERE / "device.h").read_text() + text + entry).encode()


BACKEND = cuda.CudaBackend(compile_for_host)
