"""Builds the C++ kernels. Without a compiler the install goes on without them."""

import importlib.util
import os
import pathlib
import sys

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

JAXLIB = pathlib.Path(importlib.util.find_spec("jaxlib").origin).parent


class BuildPlainLibrary(build_ext):
    """The library is loaded by ctypes and uses no Python API, so its name carries no ABI tag."""

    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + ".ffi.so"

    def get_export_symbols(self, extension):
        return []


class AnyPythonWheel(bdist_wheel):
    """For the same reason, one wheel serves every Python on its platform.

    From Python 3.15 the build takes newer FFI headers (see pyproject.toml). Older Pythons may have
    a jaxlib that can't load the result, so that wheel is for 3.15 and later.
    """

    def get_tag(self):
        return "py315" if sys.version_info >= (3, 15) else "py3", "none", super().get_tag()[2]


def library(package, **options):
    sources = pathlib.Path("sparse_nnx", *package.split("."), "src")
    return Extension(
        f"sparse_nnx.{package}.kernels",
        sources=sorted(map(str, sources.glob("*.cc"))),
        depends=sorted(map(str, [*sources.glob("*.h"), *sources.glob("*.inc")])),
        language="c++",
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno"),
            *("-fvisibility=hidden", "-Wno-psabi", "-isystem", str(JAXLIB / "include")),
        ],
        optional=True,
        **options,
    )


setup(
    ext_modules=[
        library("inputs"),
        library("kernels.cpu"),
        library("kernels.cuda", libraries=["dl"]),
    ],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": AnyPythonWheel},
)
