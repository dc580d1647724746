"""Compares functions by what they are made of, without calling them.

Initializers and schedules are closures that a program makes anew for each model, so `==` would
call two equal ones different.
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
_LARGEST_ARRAY = 4096  # In elements. A larger array is equal only to itself.


class ByEquality:
    """Makes any object hashable. Two are equal if the objects are, by their own `==`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return hash(type(self._value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByEquality) or type(self._value) is not type(other._value):
            return False
        if self._value is other._value:
            return True
        # The `==` of an array gives another array, which says nothing about the whole.
        return not hasattr(self._value, "shape") and (self._value == other._value) is True


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _is_small_array(x: object) -> bool:
    if not isinstance(x, np.ndarray | jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    return jax.dtypes.issubdtype(x.dtype, np.number) and x.size <= _LARGEST_ARRAY


def _is_plain_object(x: object) -> bool:
    """Whether all of an object's state is in its `__dict__`, and it has no `==` of its own."""
    has_hidden_state = any(
        base.__dictoffset__ == 0 or getattr(base, "__slots__", ()) or "__new__" in vars(base)
        for base in type(x).__mro__[:-1]
    )
    return hasattr(x, "__dict__") and not has_hidden_state and type(x).__eq__ is object.__eq__


def fingerprint(x: Any, depth: int = 0) -> Hashable:
    """Equal for functions with the same code and the same values, in closures and defaults.

    Equal fingerprints let one table draw rows with another's initializer. So whatever can't be read
    in full is compared by its own `==`.
    """

    def inside(*values: object) -> Hashable:
        return tuple(fingerprint(value, depth + 1) for value in values)

    if x is None or isinstance(x, numbers.Number | str | bytes | enum.Enum | type | np.dtype):
        return x
    if depth > _DEEPEST:
        return ByEquality(x)
    if _is_small_array(x):
        return x.shape, x.dtype, np.asarray(x).tobytes()
    if isinstance(x, types.FunctionType):
        cells = map(_cell_value, x.__closure__ or ())
        return x.__code__, inside(x.__defaults__, x.__kwdefaults__, *cells)
    if isinstance(x, types.MethodType):
        return inside(x.__func__, x.__self__)
    if isinstance(x, functools.partial):
        return inside(x.func, x.args, x.keywords)
    if isinstance(x, list | tuple):
        return cast(Hashable, type(x)), inside(*x)
    if isinstance(x, Mapping):
        return inside(*x.items())
    if dataclasses.is_dataclass(x):
        fields = (getattr(x, field.name, None) for field in dataclasses.fields(x))
        return cast(Hashable, type(x)), inside(*fields)
    if _is_plain_object(x):
        return cast(Hashable, type(x)), inside(vars(x))
    return ByEquality(x)
