"""Compares functions by what they are made of, without calling them.

Initializers and schedules are closures that a program makes anew for each model, so `==` tells
nothing about them.
"""

import dataclasses
import enum
import functools
import numbers
import types
from collections.abc import Hashable, Mapping
from typing import Any, cast

import jax
import numpy as np

_DEEPEST = 8
_LARGEST_ARRAY = 4096  # In elements. A larger one is known by its shape.


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def fingerprint(x: Any, depth: int = 0) -> Hashable:
    """Equal for functions with the same code and the same numbers, in closures and defaults.

    Other objects that they hold count by their type.
    """

    def inside(*values: object) -> Hashable:
        return tuple(fingerprint(value, depth + 1) for value in values)

    if x is None or isinstance(x, numbers.Number | str | bytes | enum.Enum | type | np.dtype):
        return x
    if depth > _DEEPEST:
        return None
    if isinstance(x, np.ndarray | jax.Array):
        is_known = not isinstance(x, jax.core.Tracer) and jax.dtypes.issubdtype(x.dtype, np.number)
        return x.shape, np.asarray(x).tobytes() if is_known and x.size <= _LARGEST_ARRAY else None
    if isinstance(x, types.FunctionType):
        cells = map(_cell_value, x.__closure__ or ())
        return x.__code__, inside(x.__defaults__, x.__kwdefaults__, *cells)
    if isinstance(x, functools.partial):
        return inside(x.func, x.args, x.keywords)
    if isinstance(x, list | tuple):
        return inside(*x)
    if isinstance(x, Mapping):
        return inside(*x.items())
    if dataclasses.is_dataclass(x):
        return cast(Hashable, type(x)), inside(
            *(getattr(x, field.name, None) for field in dataclasses.fields(x))
        )
    return cast(Hashable, type(x))
