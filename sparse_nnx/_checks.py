"""Argument checks shared by every spec."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np


def number(
    owner: str,
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> float:
    """Returns `value` as a float, or raises if it is no real number within the limits."""
    is_scalar_array = getattr(value, "shape", None) == ()
    if isinstance(value, bool | np.bool_) or not (
        isinstance(value, numbers.Real) or is_scalar_array
    ):
        raise TypeError(f"{owner}: {name} must be a number, got {value!r}.")
    x = float(value)
    limits = {
        "finite" if finite else "a number": math.isfinite(x) if finite else not math.isnan(x),
        f"at least {at_least}": at_least is None or x >= at_least,
        f"above {above}": above is None or x > above,
        f"at most {at_most}": at_most is None or x <= at_most,
        f"below {below}": below is None or x < below,
    }
    for limit, holds in limits.items():
        if not holds:
            raise ValueError(f"{owner}: {name} must be {limit}, got {value!r}.")
    return x


def integer(owner: str, name: str, value: object, *, at_least: int = 1) -> int:
    """Returns `value` as an int, or raises if it is no integer or too small."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{owner}: {name} must be an integer, got {value!r}.")
    if int(value) < at_least:
        raise ValueError(f"{owner}: {name} must be at least {at_least}, got {value}.")
    return int(value)


def label(owner: str, value: object) -> None:
    """Raises unless `value` can serve as a name."""
    if not isinstance(value, str) or not value:
        raise ValueError(f"{owner}: name must be a non-empty string, got {value!r}.")
    if any("\ud800" <= letter <= "\udfff" for letter in value):
        raise ValueError(
            f"{owner}: the name {value!r} has a lone surrogate, which UTF-8 can't encode. Decode "
            "the text that it came from with the right encoding."
        )


def accepts(function: Callable[..., object], count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*[0] * count)
    except TypeError:
        return False
    except ValueError:  # A builtin without a signature.
        return count == 1
    return True
