"""Puts a kernel's text together: constants, the files in src/, and the code of a rule."""

import dataclasses
import functools
import importlib.resources
import itertools
from collections.abc import Sequence

import numpy as np

from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels import program as programs
from sparse_nnx.kernels.program import Kind, Program
from sparse_nnx.kernels.rule import Rule
from sparse_nnx.storage.array import BFLOAT16, Storage
from sparse_nnx.storage.quantization import QuantizationConfig, quantization_step

_TYPES = {"float32": "float", "int32": "int", "bool": "bool"}
_FORMATS = {
    "float32": "Float32<kStride>",
    "bfloat16": "Bfloat16",
    "int8": "Codes<8>",
    "int4": "Codes<4>",
}
_SYMBOLS = "add + sub - mul * div / lt < le <= gt > ge >= eq == ne != and & or | xor ^".split()
_EXPRESSIONS = {
    **{op: f"{{0}} {x} {{1}}" for op, x in zip(_SYMBOLS[::2], _SYMBOLS[1::2], strict=True)},
    **{op: op + "f({0})" for op in "sqrt rsqrt exp log log1p expm1 tanh floor ceil".split()},
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",  # NaN wins, as in XLA.
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "logistic": "1 / (1 + expf(-{0}))",
    "pow": "powf({0}, {1})",
    "is_finite": "fabsf({0}) <= 3.402823466e38f",
    "not": "!{0}",
    "select_n": "{0} ? {2} : {1}",
    "convert": "{0}",
    "spread": "{0}",
}
_ON_INTEGERS = {  # Overflow wraps, as in XLA.
    **{op: _EXPRESSIONS[op].format("unsigned({0})", "{1}") for op in ("add", "sub", "mul", "neg")},
    "abs": "{0} < 0 ? -unsigned({0}) : {0}",
    "not": "~{0}",
}


_MOST_LOADS, _MOST_LANES = 4, 256  # Of a row, for each lane; and for a row.
_IDS_A_LANE, _IDS_A_WARP = 8, 256  # A bag that has more is shared by more threads.


def _power_of_two_from(x: int) -> int:
    return 1 << (x - 1).bit_length()


@functools.cache
def read(name: str) -> str:
    return (importlib.resources.files(__package__) / "src" / name).read_text()


def _float(x: float) -> str:
    return f"__int_as_float({np.float32(x).view(np.int32)})"


def can_express(program: Program) -> bool:
    """C++ leaves some divisions of integers and casts of floats undefined, and XLA does not."""
    types = [i.dtype for i in program.instructions]
    return not any(
        i.kind != Kind.SCALAR
        and i.dtype == "int32"
        and (i.op == "div" or (i.op == "convert" and types[i.args[0]] == "float32"))
        for i in program.instructions
    )


def rule_code(program: Program, rule: Rule, storages: Sequence[Storage]) -> str:
    """What src/update.cu needs of a rule. Value `v3` is the result of instruction 3."""
    instructions, specs = program.instructions, rule.array_specs

    def value(index: int, column: str = "i") -> str:
        return f"v{index}[{column}]" if instructions[index].kind == Kind.ELEMENT else f"v{index}"

    body = []
    for word, index in enumerate(program.operands):
        cast = "__int_as_float" if instructions[index].dtype == "float32" else ""
        body.append(f"const {_TYPES[instructions[index].dtype]} v{index} = {cast}(words[{word}]);")
    for index, i in enumerate(instructions):
        if i.kind == Kind.SCALAR:
            continue
        if i.op in programs.REDUCTIONS:
            op = programs.REDUCTIONS[i.op]
            combine = f"[](float a, float b) {{ return {_EXPRESSIONS[op].format('a', 'b')}; }}"
            result = f"Fold(v{i.args[0]}, {_float(programs.identity(op))}, {combine})"
        elif i.op == "input":
            array = int(i.value or 0) - 1
            result = (
                "gradient[i]" if array < 0 else f"old.x{array}" + "[i]" * (not specs[array].per_row)
            )
        else:
            special = _ON_INTEGERS if i.dtype == "int32" else {}
            result = (_EXPRESSIONS | special)[i.op].format(*map(value, i.args))
        kind = _TYPES[i.dtype]
        body.append(
            f"Share<{kind}> v{index}; FOR_EACH_COLUMN(i) v{index}[i] = {result};"
            if i.kind == Kind.ELEMENT
            else f"const {kind} v{index} = {result};"
        )
    if any(spec.per_row for spec in specs):
        body.append("SyncTeam();  // Every lane has read what the first overwrites.")
    fields, loads, seed_words = [], [], itertools.count(max(1, len(program.operands)))
    for a, (spec, output) in enumerate(zip(specs, program.outputs, strict=True)):
        if spec.per_row:
            kind = _TYPES[np.dtype(spec.dtype).name]
            fields.append(f"{kind} x{a};")
            loads.append(f"static_cast<{kind}*>(arrays[{a}])[row]")
            body.append(f"if (Lane() == 0) {loads[-1]} = {value(output, '0')};")
        elif storages[a].kind == "bfloat16":
            fields.append(f"Row x{a};")
            loads.append(f"Bfloat16::Load(arrays[{a}], row)")
            seed = f"words[{next(seed_words)}]"
            body.append(f"Bfloat16::Store(arrays[{a}], row, v{output}, old.x{a}, {seed});")
        else:
            fields.append(f"Row x{a};")
            loads.append(f"Float32<kStride>::Load(arrays[{a}], row)")
            body.append(
                f"FOR_EACH_COLUMN(i) if (Column(i) < kWidth) old.x{a}[i] = {value(output)};"
            )
            body.append(f"Float32<kStride>::Store(arrays[{a}], row, old.x{a});")
    statements = "\n  ".join(body)
    return f"""
constexpr int kArrays = {len(specs)};
struct State {{ {" ".join(fields)} }};
INLINE State ReadState(void* const* arrays, Index row) {{ return {{{", ".join(loads)}}}; }}
INLINE void RunRule(const int* words, const Row& gradient, State& old,
                    void* const* arrays, Index row, Index) {{
  {statements}
}}
"""


@dataclasses.dataclass(frozen=True)
class RowShape:
    """How a kernel's threads share rows. No text depends on the number of ids.

    Attributes:
      width: the columns to work on.
      usual_block: the threads of a block, unless a team is larger than a warp.
      loads: how many loads of 16 bytes each lane should have in flight.
    """

    storage: Storage
    width: int
    usual_block: int
    loads: int

    @property
    def padded(self) -> int:
        return Storage.padded_width(self.width)

    @property
    def lanes(self) -> int:
        """The lanes that share a row: up to a warp, or more if its registers can't hold one."""
        lanes = _power_of_two_from(-(-self.padded // 4))
        return lanes if lanes <= 32 else min(max(32, lanes // _MOST_LOADS), _MOST_LANES)

    @property
    def block(self) -> int:
        return self.lanes if self.lanes > 32 else self.usual_block

    @property
    def rows_in_flight(self) -> int:
        return max(1, self.loads // _power_of_two_from(-(-self.padded // (4 * self.lanes))))

    def blocks(self, teams: int) -> int:
        return -(-teams * self.lanes // self.block)

    def span(self, batch: Batch) -> int:
        """The threads of a gather that share each of a batch's bags, or 0 if a bag is one id."""
        if batch.is_unpooled and batch.combiner == "sum":
            return 0
        length = -(-batch.ids.size // batch.count)
        if length > _IDS_A_WARP:
            return self.block
        return max(self.lanes, _power_of_two_from(-(-length // _IDS_A_LANE)))

    @property
    def constants(self) -> dict[str, int]:
        """What src/rows.cuh needs."""
        return {
            "Width": self.width,
            "Padded": self.padded,
            "Stride": self.storage.stride,
            "Team": self.lanes,
            "Block": self.block,
            "InFlight": self.rows_in_flight,
        }


def _text(*parts: str, **constants: int) -> str:
    lines = (f"constexpr int k{name} = {value};" for name, value in constants.items())
    return "\n".join([*lines, read("common.cuh"), *parts])


def _quantized(config: QuantizationConfig | None) -> str:
    """An expression for what a lookup makes of the value `x`."""
    if config is None:
        return "x"
    step = quantization_step(config)
    low, high = _float(config.min_value), _float(config.max_value)
    clipped = f"(x < {low} ? {low} : x > {high} ? {high} : x)"
    level = f"floorf(({clipped} - {low}) * {_float(1 / step)} + 0.5f)"
    return f"{low} + {_float(step)} * {level}"


def plain(file: str) -> str:
    """The text of a file whose kernels depend on no constant."""
    return _text(read(file))


def copy(unit_bytes: int) -> str:
    return _text(read("copy.cu"), UnitBytes=unit_bytes)


def bags(features: int) -> str:
    return _text(read("features.cuh"), read("bags.cu"), Features=features)


def sort(features: int) -> str:
    return _text(read("features.cuh"), read("sort.cu"), Features=features)


def _element(dtype: np.dtype) -> str:
    return f"using Element = {'unsigned short' if dtype == BFLOAT16 else 'float'};"


def _source(storage: Storage) -> str:
    return f"using Source = {_FORMATS[storage.kind]};"


def dots(shape: RowShape) -> str:
    return _text(read("rows.cuh"), _source(shape.storage), read("dots.cu"), **shape.constants)


def gather(
    shape: RowShape, features: int, quantization: QuantizationConfig | None, dtype: np.dtype
) -> str:
    return _text(
        read("features.cuh"),
        read("rows.cuh"),
        _source(shape.storage),
        _element(dtype),
        f"INLINE float Read(float x) {{ return {_quantized(quantization)}; }}",
        read("gather.cu"),
        Features=features,
        **shape.constants,
    )


def update(shape: RowShape, gradients: int, rule: str, dtype: np.dtype) -> str:
    parts = read("rows.cuh"), _element(dtype), rule, read("update.cu")
    return _text(*parts, Gradients=gradients, **shape.constants)
