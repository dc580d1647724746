"""Counts the collectives that a step on CPU devices really ran, from a profile of it."""

import collections
import math
import pathlib
import re
import tempfile
from typing import NamedTuple

import jax

_BYTES = {"pred": 1, "8": 1, "16": 2, "32": 4, "64": 8}
_KINDS = "all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute"


class Collective(NamedTuple):
    """One instruction of a compiled program, and the bytes that a device sends when it runs."""

    kind: str
    sent: float
    is_in_loop: bool
    is_in_branch: bool


def _group_size(line, devices):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if by_shape := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(by_shape[1])
    if by_axes := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", by_axes[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", by_axes[2]))
    return devices


def collectives_in(compiled, devices):
    """Every collective of a compiled program, by its name. Each is taken to be a ring."""
    found = {}
    for line in compiled.as_text().splitlines():
        if match := re.search(rf"%(\S+) = (.*?) ({_KINDS})\(", line):
            shapes = re.findall(r"(pred|\d+)\[([\d,]*)\]", match[2])
            size = sum(
                _BYTES[t] * math.prod(map(int, filter(None, x.split(",")))) for t, x in shapes
            )
            n = _group_size(line, devices)
            share = {"all-reduce": 2 - 2 / n, "reduce-scatter": n - 1, "collective-permute": 1}
            sent = size * share.get(match[3], 1 - 1 / n)
            found[match[1]] = Collective(match[3], sent, "/while/" in line, "/cond/" in line)
    return found


def collectives_run(compiled, devices, *args):
    """The collectives that one call ran on a device, as often as each ran, and its result."""
    known, runs = collectives_in(compiled, devices), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            result = jax.block_until_ready(compiled(*args))
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
            runs.update(x.name for line in plane.lines for x in line.events if x.name in known)
    local = len(jax.local_devices()) if jax.process_count() > 1 else devices
    return [
        known[name] for name, count in runs.items() for _ in range(round(count / local))
    ], result
