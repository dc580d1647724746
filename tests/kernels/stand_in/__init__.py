"""Runs JAX's real CUDA plugin on a mock driver. README.md says what that can and can't show."""

import ctypes
import functools
import os
import subprocess
import sys

from tests.kernels.stand_in import build

_XLA_FLAGS = [
    # So that ptxas is a subprocess, which can be wrapped.
    "--xla_gpu_enable_libnvjitlink=false",
    "--xla_gpu_enable_libnvptxcompiler=false",
    # So that products, sorts and top-k become XLA's own PTX, and not a library's machine code.
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_enable_cub_radix_sort=false",
    "--xla_disable_hlo_passes=cublas-gemm-rewriter,topk-specializer",
    # A graph's branches need a kernel that XLA has only as machine code. So graphs end at a branch.
    "--xla_gpu_enable_command_buffer=-CONDITIONAL",
    "--xla_gpu_graph_min_graph_size=2",
]


@functools.cache
def install():
    """Attaches the cards to this process, which must not have imported JAX yet."""
    if "jax" in sys.modules:
        raise RuntimeError("Start this with: python -m tests.kernels.stand_in <module or script>")
    folder = build.built()
    # Whoever opens a library by its name later gets the one that is already loaded.
    driver, *_ = [ctypes.CDLL(folder / x) for x in (build.DRIVER, *build.OTHER_LIBRARIES)]
    driver.StandInCount.restype = ctypes.c_uint64
    os.environ |= {
        "CUDA_ROOT": str(folder),
        "STAND_IN_PTXAS": str(build.toolkit() / "bin" / "ptxas"),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # There is no cuDNN, cuBLAS or CUPTI.
        "TF_CPP_MIN_LOG_LEVEL": "3",  # Or XLA reports that at every start.
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": " ".join(_XLA_FLAGS),
    }
    import jax
    from jax._src import hardware_utils

    from sparse_nnx.kernels.cuda import nvrtc

    jax.config.update("jax_platforms", "cuda,cpu")
    hardware_utils.has_visible_nvidia_gpu = lambda: True  # It looks for a device file.
    compiled = nvrtc.output

    def with_ptx(program, what):
        """NVRTC still makes its real cubin. It keeps the PTX too, which goes behind that."""
        ptx = b"STAND-IN PTX" + compiled(program, "PTX") if what == "CUBIN" else b""
        return compiled(program, what) + ptx

    nvrtc.output = with_ptx
    return driver


def count(name):
    """A counter of src/, such as "graph launches" or "sparse_nnx_gather instructions"."""
    return install().StandInCount(name.encode())


def reset_counts():
    install().StandInResetCounts()


def run(*arguments, **environment):
    """Runs a module or a script in a process of its own, on a new stand-in."""
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    options = {"cwd": build.HERE.parents[2], "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(command, env=os.environ | environment, **options)
