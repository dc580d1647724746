"""Keeps the hosts of one save or restore in step, so that a failure on one ends it on all."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

# Hosts may finish far apart. JAX's own heartbeat ends the job if one of them dies.
_PATIENCE_MS = 24 * 3600 * 1000
_numbers: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)


def _client() -> Any:
    import orbax.checkpoint as ocp  # It is slow to import.

    return ocp.multihost.get_jax_distributed_client()


class Hosts:
    """The hosts that take part in one operation. Each must make these in the same order.

    They talk through JAX's coordination service and not through the devices, so a background
    thread may use one while training goes on.

    Args:
      processes: their process indices, in rising order. By default, all.
    """

    def __init__(self, processes: Sequence[int] | None = None) -> None:
        self._processes = tuple(range(jax.process_count()) if processes is None else processes)
        self.is_first = jax.process_index() == self._processes[0]
        group, number = hash(self._processes), next(_numbers[self._processes])
        self._name, self._steps = f"sparse_nnx/{group}/{number}", itertools.count()

    def each(self, work: Callable[[], Result]) -> Result:
        """`work()`, once it is over on every host. If it raises on one, this raises on all."""
        return self._together(work, shares=False)[0]

    def first(self, work: Callable[[], str | None]) -> str:
        """The same for work that only the first host does. All get its answer."""
        return self._together(work if self.is_first else lambda: None, shares=True)[1]

    def gather(self, text: str) -> list[str]:
        """Every host's text on the first host, and none on the others."""
        if len(self._processes) == 1:
            return [text]
        client, step = _client(), f"{self._name}/{next(self._steps)}"
        client.key_value_set(f"{step}/{jax.process_index()}", text)
        senders = self._processes if self.is_first else ()
        return [client.blocking_key_value_get(f"{step}/{i}", _PATIENCE_MS) for i in senders]

    def _together(self, work: Callable[[], Result], shares: bool) -> tuple[Result, str]:
        if len(self._processes) == 1:
            return (result := work()), str(result) if shares else ""
        client = _client()
        step = f"{self._name}/{next(self._steps)}"
        try:
            result = work()
            if shares and self.is_first:
                client.key_value_set(f"{step}/answer", str(result))
        except BaseException as error:
            message = f"host {jax.process_index()}: {type(error).__name__}: {error}"
            client.key_value_set(f"{step}/failures/{jax.process_index()}", message)
            raise
        finally:
            client.wait_at_barrier(step, _PATIENCE_MS, list(self._processes))
        if failures := client.key_value_dir_get(f"{step}/failures"):
            raise RuntimeError(f"The checkpoint failed on {failures[0][1]}")
        return result, client.blocking_key_value_get(
            f"{step}/answer", _PATIENCE_MS
        ) if shares else ""
