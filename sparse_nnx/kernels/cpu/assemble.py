"""Encodes a `Program` for the interpreter in src/rule.inc."""

import collections
from typing import NamedTuple

import numpy as np

from sparse_nnx.kernels.cpu.library import opcodes
from sparse_nnx.kernels.program import Instruction, Kind, Program

_TYPE_LETTER = {"float32": "f", "int32": "i", "bool": "b"}


class Bytecode(NamedTuple):
    """A program as the kernel reads it.

    Attributes:
      words: `[opcode, kind, result, a, b, c]` for each instruction. An operand is a register, or
        `-1 - j` for scalar `j`. Register 0 starts as the gradient and `1 + i` as array `i`.
      outputs: the register that ends as each array's new value.
      registers: how many there are.
    """

    words: np.ndarray
    outputs: np.ndarray
    registers: int


def _mnemonic(program: Program, instruction: Instruction) -> str:
    op, source = instruction.op, program.instructions[instruction.args[-1]]
    if op == "spread":
        return "copy" if source.kind == Kind.SCALAR else "spread"
    if op == "convert":
        return f"convert_{_TYPE_LETTER[source.dtype]}{_TYPE_LETTER[instruction.dtype]}"
    if op in ("select_n", "and", "or", "xor", "not"):  # These work on bits, whatever the type.
        return f"{op}_bits"
    return f"{op}_{_TYPE_LETTER[source.dtype]}"


def _fuse(program: Program) -> dict[int, tuple[str, tuple[int, ...]]]:
    """The vector instructions. Products, spreads and zero tests are folded into their user."""
    code = {
        index: (_mnemonic(program, i), i.args)
        for index, i in enumerate(program.instructions)
        if i.kind != Kind.SCALAR and i.op != "input"
    }
    uses = collections.Counter(arg for _, args in code.values() for arg in args)
    uses.update(program.outputs)

    def absorb(index: int, name: str) -> tuple[int, ...] | None:
        return (
            code.pop(index)[1] if uses[index] == 1 and code.get(index, ("",))[0] == name else None
        )

    def are_rows(*indices: int) -> bool:
        return all(program.instructions[index].kind == Kind.ELEMENT for index in indices)

    def is_zero(index: int) -> bool:
        return program.instructions[index][::4] == ("constant", 0)

    for index in list(code):
        name, args = code[index]
        if name == "add_f" and (factors := absorb(args[1], "mul_f")):
            code[index] = "add_product", (args[0], *factors)
        elif name == "add_f" and (factors := absorb(args[0], "mul_f")):
            code[index] = "add_product", (args[1], *factors)
        elif name == "sub_f" and (factors := absorb(args[1], "mul_f")):
            code[index] = "sub_product", (args[0], *factors)
            for x, y in (factors, factors[::-1]):
                if are_rows(args[0], x) and x != y and (scale := absorb(y, "spread")):
                    code[index] = "sub_scaled", (args[0], x, *scale)
                    break
        elif name == "reduce_sum_f" and are_rows(*code.get(args[0], ("", ()))[1]):
            if factors := absorb(args[0], "mul_f"):
                code[index] = "sum_products", factors
        elif name == "select_n_bits" and is_zero(args[2]) and (sides := absorb(args[0], "eq_f")):
            code[index] = "zero_if_equal", (args[1], *sides)
    return code


def assemble(program: Program) -> Bytecode | None:
    """Assigns registers, reusing dead ones to stay in L1. `None` if an operation is unknown."""
    code = _fuse(program)
    if any(name not in opcodes() for name, _ in code.values()):
        return None
    where = {index: -1 - j for j, index in enumerate(program.operands)}
    inputs = (index for index, i in enumerate(program.instructions) if i.op == "input")
    where |= {index: register for register, index in enumerate(inputs)}
    last_use = {arg: index for index, (_, args) in code.items() for arg in args}
    last_use |= dict.fromkeys(program.outputs, len(program.instructions))
    registers, words = 1 + len(program.outputs), []
    free: list[int] = []
    for index, (name, args) in code.items():
        dead = [where[arg] for arg in set(args) if last_use[arg] == index and where[arg] >= 0]
        # Spreading and reducing change the layout, so they can't overwrite their operand.
        in_place = not name.startswith(("spread", "reduce", "sum_products", "sub_scaled"))
        free += dead if in_place else []
        if not free:
            free, registers = [registers], registers + 1
        where[index] = free.pop()
        free += [] if in_place else dead
        operands = [where[arg] for arg in (*args, args[0], args[0])[:3]]
        words += [opcodes()[name], program.instructions[index].kind, where[index], *operands]
    outputs = [where[index] for index in program.outputs]
    return Bytecode(np.array(words, np.int32), np.array(outputs, np.int32), registers)
