"""Makes a `RowInitializer` of a JAX initializer that draws each value by itself.

JAX's default generator hashes the key with an element's position. So if an initializer only maps
those bits to values, as `normal`, `uniform` and `truncated_normal` do, any row can be drawn alone
with the same result. Tables of all sizes then share one compiled program.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from sparse_nnx import _meshes
from sparse_nnx._types import Key
from sparse_nnx.specs import threefry
from sparse_nnx.specs.initializers import RowInitializer

_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "sqrt", "exp", "log", "erf"}
    | {"erf_inv", "nextafter", "or", "shift_right_logical", "stop_gradient"}
    | {"convert_element_type", "bitcast_convert_type"}
)
_KEY, _BITS = 0, 1  # The numbers of the first two values. Those of the steps follow.


class _Constant(NamedTuple):
    dtype: np.dtype
    data: bytes


class _Step(NamedTuple):
    """An elementwise operation, whose operands are constants or the numbers of earlier values."""

    primitive: core.Primitive
    params: tuple[tuple[str, Hashable], ...]
    operands: tuple[int | _Constant, ...]


class _NotElementwiseError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Elementwise(RowInitializer):
    """An initializer's operations without their shapes."""

    steps: tuple[_Step, ...]
    result: int | _Constant

    def row(self, key: Key, index: Array, width: int) -> Array:
        values = [key, threefry.bits_of_row(key, index, width)]

        def value(x: int | _Constant) -> Any:
            return values[x] if isinstance(x, int) else np.frombuffer(x.data, x.dtype)[0]

        for step in self.steps:
            arrays = jnp.broadcast_arrays(*map(value, step.operands))
            operands = [_meshes.varying_like(x, arrays) for x in arrays]
            values.append(step.primitive.bind(*operands, **dict(step.params)))
        return jnp.broadcast_to(value(self.result), (width,))


def _constant(value: Any, aval: Any) -> _Constant:
    if aval.size != 1 or isinstance(value, jax.core.Tracer) or not isinstance(aval.dtype, np.dtype):
        raise _NotElementwiseError
    return _Constant(aval.dtype, np.asarray(value, aval.dtype).tobytes())


def _draws_all_at_once(params: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    return (params["bit_width"], params["shape"], params.get("num_streams", 1)) == (32, shape, 1)


def _add_steps(
    closed: core.ClosedJaxpr,
    arguments: Sequence[int | _Constant],
    shape: tuple[int, ...],
    steps: list[_Step],
) -> list[int | _Constant]:
    """Appends a jaxpr's equations to `steps`, with those of its calls, and gives its results."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {x: _constant(v, x.aval) for x, v in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(x: Any) -> int | _Constant:
        return _constant(x.val, x.aval) if isinstance(x, core.Literal) else known[x]

    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, tuple(map(read, eqn.invars))
        shapes = [getattr(x.aval, "shape", None) for x in eqn.outvars]
        if any(x is None or (x != shape and math.prod(x) != 1) for x in shapes):
            raise _NotElementwiseError
        if name == "jit":
            results = _add_steps(params["jaxpr"], operands, shape, steps)
        elif name == "random_bits" and _draws_all_at_once(params, shape):
            results = [_BITS]
        elif (name == "random_wrap" and operands == (_KEY,)) or (
            name == "broadcast_in_dim" and params["broadcast_dimensions"] != (1, 0)
        ):
            results = [operands[0]]
        elif name in _ELEMENTWISE and _KEY not in operands and params.get("sharding") is None:
            steps.append(_Step(eqn.primitive, tuple(params.items()), operands))
            results = [_BITS + len(steps)]
        else:
            raise _NotElementwiseError
        known |= dict(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def by_row(whole: core.ClosedJaxpr, key: Key) -> Elementwise | None:
    """The rows that `whole(key)` gives as a table, or `None` if they can't be made one by one."""
    shape, steps = whole.out_avals[0].shape, list[_Step]()
    if not threefry.is_default(key) or shape[1] > threefry.WIDEST_ROW:
        return None
    try:
        (result,) = _add_steps(whole, [_KEY], shape, steps)
    except _NotElementwiseError:
        return None
    return Elementwise(tuple(steps), result)
