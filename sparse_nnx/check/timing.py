"""Times calls that do not wait for their results: by the host's clock, and by the card's."""

import pathlib
import tempfile
import time
from collections.abc import Callable, Iterable

import jax


def host_milliseconds(call: Callable[[], object], count: int) -> float:
    """The time for each of `count` calls in a row, waiting only for the result of the last."""
    jax.block_until_ready(call())
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return 1e3 * (time.perf_counter() - start) / count


def busy_time(intervals: Iterable[tuple[float, float]]) -> float:
    """The time that at least one of some `(start, duration)` intervals covers."""
    total, covered_to = 0.0, -float("inf")
    for start, duration in sorted(intervals):
        total += max(0.0, start + duration - max(start, covered_to))
        covered_to = max(covered_to, start + duration)
    return total


def card_milliseconds(call: Callable[[], object], count: int) -> float | None:
    """How long the first GPU is busy for each call, from a profile. `None` without a GPU."""
    jax.block_until_ready(call())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(count - 1):
                call()
            jax.block_until_ready(call())
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    cards = [plane for plane in profile.planes if plane.name.startswith("/device:GPU:")]
    # Other lines repeat the kernels under the names of their operations, gaps included.
    streams = [line for card in cards[:1] for line in card.lines if line.name.startswith("Stream")]
    busy = busy_time((x.start_ns, x.duration_ns) for line in streams for x in line.events)
    return busy / 1e6 / count if busy else None
