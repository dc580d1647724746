"""Runs each backend of the attached device against NumPy, and times it beside `xla`.

python -m sparse_nnx.check [--backends cpu,interpret] [--notime]

It prints a report to paste into a bug, and exits with 1 if anything failed.
"""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Sequence

import jax
from absl import app, flags

from sparse_nnx.check import report
from sparse_nnx.kernels.registry import BACKENDS, serving

_BACKENDS = flags.DEFINE_list("backends", None, "By default, all that serve the device.")
_TIME = flags.DEFINE_bool("time", True, "Also time a training step.")
_HERE = flags.DEFINE_enum("here", None, ["describe", *BACKENDS], "Do one part, in this process.")


def _describe() -> None:
    """Prints the machine, and then its backends on a line of their own."""
    names = ("sparse-nnx", "jax", "jaxlib", "libtpu", "jax-cuda", "nvidia-cuda-nvrtc")
    packages = {x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    print(", ".join(sorted(f"{k} {x}" for k, x in packages.items() if k.startswith(names))))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    device = jax.devices()[0]
    print(f"{jax.device_count()} x {device.device_kind} ({device.client.platform_version.strip()})")
    print(*serving(device), sep=",")


def main(argv: Sequence[str]) -> None:
    if unknown := [*argv[1:], *set(_BACKENDS.value or ()) - set(BACKENDS)]:
        raise app.UsageError(f"Unknown {unknown[0]!r}. Pass --backends with some of {BACKENDS}.")
    if _HERE.value == "describe":
        return _describe()
    if _HERE.value:
        sys.exit(not report.check(_HERE.value, _TIME.value))  # type: ignore[arg-type]
    # A bad kernel can take its process down, and only one process can hold a TPU. So this one
    # never touches the device, and each part runs in another.
    command = [sys.executable, "-m", "sparse_nnx.check", f"--time={_TIME.value}", "--here"]
    described = subprocess.run([*command, "describe"], stdout=subprocess.PIPE, text=True)
    if described.returncode:
        sys.exit("FAILED: JAX can't use the device, for the reason above.")
    *facts, found = described.stdout.splitlines()
    print(*facts, sep="\n", flush=True)
    names = _BACKENDS.value or found.split(",")
    codes = {name: subprocess.run([*command, name]).returncode for name in names}
    if failed := [f"{name} (exit status {code})" for name, code in codes.items() if code]:
        sys.exit(f"FAILED: {', '.join(failed)}")
    print("All passed.")


if __name__ == "__main__":
    app.run(main)
