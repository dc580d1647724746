"""Tells, while a step is being traced, which vocabularies have never admitted a key.

That is a matter of values, which a trace does not see. But `jit` flattens its real arguments just
before it traces, and unflattens tracers with the same static data. So that data points to the real
counters, without taking part in its comparisons. Where the trail is lost, nothing is known.
"""

import weakref
from typing import cast

import jax
import numpy as np
from jax import Array

from sparse_nnx.vocabulary.space import Counters

_by_tracer: dict[int, frozenset[int]] = {}


class Origin:
    """Static pytree data that links a vocabulary's tracers to its real counters. All are equal."""

    __slots__ = ("_counters",)

    def __init__(self, counters: object = None) -> None:
        is_real = isinstance(counters, jax.Array) and not isinstance(counters, jax.core.Tracer)
        self._counters = weakref.ref(counters) if is_real else None

    def pass_on(self, counters: object) -> None:
        """If `counters` is a tracer, records for it which vocabularies never admitted a key.

        The answer is read from the concrete counters that this object refers to.
        """
        if self._counters is not None and isinstance(counters, jax.core.Tracer):
            remember(counters, never_admitted(self._counters()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Origin()"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Origin, ()


def remember(counters: object, indices: frozenset[int]) -> None:
    """Notes which vocabularies have never admitted a key, for counters that are a tracer."""
    if indices and isinstance(counters, jax.core.Tracer):
        _by_tracer[id(counters)] = indices
        weakref.finalize(counters, _by_tracer.pop, id(counters), None)


def never_admitted(counters: object) -> frozenset[int]:
    """The indices of the vocabularies known to be empty and never to have had `admit` called."""
    if isinstance(counters, jax.core.Tracer):
        return _by_tracer.get(id(counters), frozenset())
    if not isinstance(counters, jax.Array) or counters.is_deleted() or counters.ndim != 2:
        return frozenset()
    values = Counters.of(cast(Array, np.asarray(counters.addressable_data(0))))
    return frozenset(np.flatnonzero((values.now == 0) & (values.size == 0)).tolist())
