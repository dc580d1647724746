"""Builds the mock driver, once for each version of its sources."""

import concurrent.futures
import hashlib
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import tempfile

HERE = pathlib.Path(__file__).parent
DRIVER = "libcuda.so.1"
OTHER_LIBRARIES = ["libcudart.so.13", "libnvidia-ml.so.1", "libnccl.so.2"]


def toolkit():
    """Where NVIDIA's wheels have put the headers, ptxas and libdevice."""
    spec = importlib.util.find_spec("nvidia")
    for folder in spec.submodule_search_locations if spec else ():
        if (found := pathlib.Path(folder, "cu13")).joinpath("include", "cuda.h").exists():
            return found
    raise ModuleNotFoundError('The stand-in card needs: pip install -e ".[cuda-compiler]"')


def _run(*command, text=None):
    return subprocess.run(command, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout


def _stubs(include):
    """Weak definitions, so that a call which the sources lack says its name and fails."""
    headers = "#include <cuda.h>\n#include <cuda_runtime_api.h>\n"
    declared = _run("cc", "-E", include, "-", text=headers)
    names = sorted({*re.findall(r"\b(?:CUresult|cudaError_t) +(cu\w+)\(", declared)})
    stubs = (f'__attribute__((weak)) int {x}() {{ return StandInMissing("{x}"); }}' for x in names)
    return "\n".join(["int StandInMissing(const char*);", *stubs])


def _build(folder):
    include = f"-isystem{toolkit() / 'include'}"

    def compile_one(source):
        flags = ["-std=c++17", "-O2", "-frounding-math", "-fno-semantic-interposition", "-fPIC"]
        _run("c++", *flags, include, "-c", source, "-o", folder / f"{source.stem}.o")

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, (HERE / "src").glob("*.cc")))
    _run("cc", "-fPIC", "-c", "-xc", "-", "-o", folder / "stubs.o", text=_stubs(include))
    link = ["c++", "-shared", "-Wl,-Bsymbolic,-z,nodelete,--no-as-needed", "-pthread"]
    _run(*link, f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER, *folder.glob("*.o"))
    for name in OTHER_LIBRARIES:  # Each is empty, and depends on the driver, which has all calls.
        _run(*link, f"-Wl,-soname,{name}", "-o", folder / name, folder / DRIVER)
    (folder / "bin").mkdir()
    shutil.copy(HERE / "ptxas", folder / "bin")
    (folder / "nvvm").symlink_to(toolkit() / "nvvm")


def built():
    """The folder with the libraries. It also serves XLA as a CUDA toolkit."""
    files = sorted([*(HERE / "src").iterdir(), HERE / "ptxas", HERE / "build.py"])
    digest = hashlib.sha256(b"".join([bytes(toolkit()), *(x.read_bytes() for x in files)]))
    cache = pathlib.Path(tempfile.gettempdir(), f"sparse_nnx_stand_in_{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    if not (folder := cache / digest.hexdigest()[:16]).exists():
        with tempfile.TemporaryDirectory(dir=cache) as name:
            (draft := pathlib.Path(name, "draft")).mkdir()
            _build(draft)
            if not folder.exists():  # Another process may have been quicker.
                draft.rename(folder)
    return folder
