"""A rule's jaxpr as a flat list of vector operations, which the fused kernels run."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from sparse_nnx import _compat
from sparse_nnx._types import Aval, Hyperparameters
from sparse_nnx.kernels.rule import Rule

_ELEMENTWISE = """
    add sub mul div max min neg abs sign sqrt rsqrt exp log log1p expm1 tanh logistic pow floor
    ceil is_finite lt le gt ge eq ne
""".split()
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _ELEMENTWISE},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
}
REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
# Under a mesh, broadcasting may add a `reshard`, which does nothing to one row.
_TRANSPARENT = {"broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient", "reshard"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_DTYPES = ("float32", "int32", "bool")


class Kind(enum.IntEnum):
    """What a value varies over."""

    SCALAR = 0  # Nothing. It is computed once, outside the kernel.
    ROW = 1
    ELEMENT = 2


class Instruction(NamedTuple):
    """`op` applied to the results of earlier instructions.

    Besides JAX's primitives there are `input` (number `value` of gradient, row and slots),
    `hyperparameter`, `constant`, `convert`, and `spread`, which repeats a value to a wider kind.
    """

    op: str
    args: tuple[int, ...]
    kind: Kind
    dtype: str
    value: float | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """Instructions, and which of them give the new row and slots."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def operands(self) -> list[int]:
        """The scalars that the kernel needs, in the order in which it takes them."""
        used = {arg for i in self.instructions if i.kind != Kind.SCALAR for arg in i.args}
        return sorted(arg for arg in used if self.instructions[arg].kind == Kind.SCALAR)

    @property
    def vector_ops(self) -> set[str]:
        """What the kernel has to support."""
        return {i.op for i in self.instructions if i.kind != Kind.SCALAR and i.args}

    @property
    def reduces(self) -> bool:
        return any(i.op in REDUCTIONS for i in self.instructions)

    def scalar_words(self, hyperparameters: Hyperparameters) -> Array:
        """The operands' bits as int32, true being all ones. Never empty."""
        values: dict[int, Array] = {}
        for index, i in enumerate(self.instructions):
            if i.op == "hyperparameter":
                values[index] = jnp.asarray(hyperparameters[cast(int, i.value)], i.dtype).reshape(
                    ()
                )
            elif i.op == "constant":
                values[index] = jnp.asarray(i.value, i.dtype)
            elif i.kind == Kind.SCALAR:
                values[index] = _apply(i, [values[arg] for arg in i.args])
        words = [
            -x.astype(jnp.int32) if x.dtype == bool else lax.bitcast_convert_type(x, jnp.int32)
            for x in (values[index] for index in self.operands)
        ]
        return jnp.stack(words or [jnp.int32(0)])

    def trace(
        self,
        inputs: Sequence[Array],
        words: Sequence[Array],
        reduce: Callable[..., Array] | None = None,
    ) -> list[Array]:
        """Runs the vector instructions on arrays that all have one shape, inside a kernel.

        `words` are the operands' bits, and per-row values are repeated along their row.
        `reduce(op, x)` folds each row with `op` and repeats the result likewise.
        """
        values: dict[int, Array] = {}
        for index, word in zip(self.operands, words, strict=False):
            dtype = self.instructions[index].dtype
            values[index] = word != 0 if dtype == "bool" else lax.bitcast_convert_type(word, dtype)
        for index, i in enumerate(self.instructions):
            if i.kind == Kind.SCALAR:
                continue
            args = [values[arg] for arg in i.args]
            if i.op == "input":
                values[index] = inputs[cast(int, i.value)]
            elif i.op in REDUCTIONS:
                assert reduce is not None
                values[index] = reduce(REDUCTIONS[i.op], *args)
            else:
                values[index] = args[0] if i.op == "spread" else _apply(i, args)
        return [values[index] for index in self.outputs]


def combine(op: str, x: Array, y: Array) -> Array:
    """One step of a reduction."""
    return _FUNCTIONS[op](x, y)


def identity(op: str) -> float:
    """The value that leaves a reduction as it is."""
    return {"add": 0.0, "max": -np.inf, "min": np.inf}[op]


def _apply(instruction: Instruction, args: Sequence[Array]) -> Array:
    if instruction.op == "convert":
        return args[0].astype(instruction.dtype)
    return _FUNCTIONS[instruction.op](*args)


class _Inexpressible(Exception):
    """The rule does something that a program can't."""


class _Translator:
    """Turns a jaxpr for one row into instructions, each distinct one once."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.instructions: list[Instruction] = []

    def emit(self, instruction: Instruction) -> int:
        if instruction.dtype not in _DTYPES:
            raise _Inexpressible
        if instruction not in self.instructions:
            self.instructions.append(instruction)
        return self.instructions.index(instruction)

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> int:
        distinct = np.unique(np.asarray(value))
        if len(distinct) != 1:
            raise _Inexpressible
        # With 64-bit types enabled, Python numbers arrive as such and are then narrowed.
        name = np.dtype(dtype).name.replace("64", "32")
        return self.emit(Instruction("constant", (), Kind.SCALAR, name, distinct.item()))

    def spread(self, arg: int, kind: Kind) -> int:
        source = self.instructions[arg]
        if source.kind == kind:
            return arg
        return self.emit(Instruction("spread", (arg,), kind, source.dtype))

    def apply(self, op: str, args: Sequence[int], dtype: str) -> int:
        kinds = [self.instructions[arg].kind for arg in args]
        kind = max(kinds)
        args = [self.spread(a, kind) if k else a for a, k in zip(args, kinds, strict=True)]
        return self.emit(Instruction(op, tuple(args), kind, dtype))

    def power(self, base: int, exponent: int, dtype: str) -> int:
        if exponent <= 0:
            one = self.constant(1, dtype)
            return (
                self.apply("div", [one, self.power(base, -exponent, dtype)], dtype)
                if exponent
                else one
            )
        if exponent == 1:
            return base
        half = self.power(base, exponent // 2, dtype)
        square = self.apply("mul", [half, half], dtype)
        return self.apply("mul", [square, base], dtype) if exponent % 2 else square

    def equation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self.jaxpr(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        out: Aval = eqn.outvars[0].aval
        if len(eqn.outvars) != 1 or not args or out.size not in (1, self.width):
            raise _Inexpressible
        dtype, first = str(out.dtype), self.instructions[args[0]]
        unreduced = name in REDUCTIONS and eqn.invars[0].aval.size == out.size  # type: ignore[attr-defined]
        if name in _TRANSPARENT or unreduced:
            return args[:1]
        if name in REDUCTIONS and dtype == "float32":
            row = self.spread(args[0], Kind.ELEMENT)
            return [self.emit(Instruction(name, (row,), Kind.ROW, dtype))]
        if name == "convert_element_type":
            return args if first.dtype == dtype else [self.apply("convert", args, dtype)]
        if name in ("integer_pow", "square"):
            return [self.power(args[0], eqn.params.get("y", 2), dtype)]
        if name == "clamp":
            return [self.apply("min", [self.apply("max", args[:2], dtype), args[2]], dtype)]
        if name == "pow" and self.instructions[args[1]].dtype != dtype:
            args[1] = self.apply("convert", args[1:], dtype)
        if name not in _FUNCTIONS or (
            name == "select_n" and (first.dtype, len(args)) != ("bool", 3)
        ):
            raise _Inexpressible
        return [self.apply(name, args, dtype)]

    def jaxpr(self, closed: core.Jaxpr | core.ClosedJaxpr, args: Sequence[int]) -> list[int]:
        jaxpr, constvars, consts = _compat.open_jaxpr(closed)
        env: dict[core.Var, int] = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(constvars, consts, strict=True):
            env[var] = self.constant(const, var.aval.dtype)

        def read(atom: core.Var | core.Literal) -> int:
            if isinstance(atom, core.Literal):
                return self.constant(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return env[atom]

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self.equation(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]


@functools.lru_cache(maxsize=512)
def _compile(rule: Rule, scalars: tuple[jax.ShapeDtypeStruct, ...]) -> Program | None:
    rows = rule.row_types()
    jaxpr = jax.make_jaxpr(rule)(rows[0], rows, scalars)
    # At width 1 there is no difference between a row's value and an element's.
    kinds = [Kind.ROW if row.size < rule.width else Kind.ELEMENT for row in rows]
    translator = _Translator(rule.width)
    try:
        if any(scalar.size != 1 for scalar in scalars):
            raise _Inexpressible
        inputs = [
            Instruction("input", (), kind, row.dtype.name, i)
            for i, (kind, row) in enumerate(zip([kinds[0], *kinds], [rows[0], *rows], strict=True))
        ] + [
            Instruction("hyperparameter", (), Kind.SCALAR, scalar.dtype.name, i)
            for i, scalar in enumerate(scalars)
        ]
        results = translator.jaxpr(jaxpr, [*map(translator.emit, inputs)])
        outputs = tuple(map(translator.spread, results, kinds))
    except _Inexpressible:
        return None
    return Program(tuple(translator.instructions), outputs)


def compile_rule(rule: Rule, hyperparameters: Hyperparameters) -> Program | None:
    """The rule as a program, or `None` if it uses more than elementwise work and row sums."""
    return _compile(rule, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in hyperparameters))
