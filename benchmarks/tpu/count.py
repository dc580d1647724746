"""Counts what a Mosaic module does on given operands, by running its scalar instructions.

Loops and branches depend only on scalars, so this finds every trip count. Vectors are counted, and
never computed.
"""

import collections
import dataclasses
import math
import operator
import re

import numpy as np

KINDS = ("DMA starts", "scalar accesses", "single-row accesses", "register operations")
_BINARY = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shrsi": operator.rshift,
    "shli": operator.lshift,
    "remsi": operator.mod,
    "divsi": operator.floordiv,
    "maxsi": max,
    "minsi": min,
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# These emit no instruction: they name a register, or one that every register of a value shares.
_FREE = {"arith.constant", "vector.shape_cast", "tpu.bitcast", "arith.bitcast"}


@dataclasses.dataclass
class _Memory:
    """A view of a flat array of integers, or of memory that the scalar unit never reads."""

    data: np.ndarray | None
    shape: tuple[int, ...]


def _shape(type_):
    found = re.match(r"\w+<((?:\d+x)*)", str(type_))
    return tuple(map(int, found[1].split("x")[:-1])) if found else ()


def _vector_cost(name, op):
    """The kind and the number of a vector operation's instructions."""
    shapes = [_shape(x.type) for x in (*op.results, *op.operands) if "vector<" in str(x.type)]
    sizes = [math.prod(s[:-2]) * -(-(1, 1, *s)[-2] // 8) * -(-(1, *s)[-1] // 128) for s in shapes]
    if name in _FREE or (name == "vector.broadcast" and len(shapes) == 1):
        return KINDS[3], 0
    if re.search("load|store", name) and math.prod(shapes[0][:-1]) == 1:
        return KINDS[2], sizes[0]
    return KINDS[3], max(sizes)


class _Counter:
    def __init__(self):
        self.loops = collections.defaultdict(collections.Counter)
        self._values, self._numbers = {}, {}

    def number(self, value):
        return self._numbers.setdefault(value, len(self._numbers))

    def block(self, block, loop):
        """A function from the block's arguments to what it yields."""
        fixed, steps, values = collections.Counter(), [], self._values
        *body, last = (op.operation for op in block.operations)
        for op in body:
            name = op.name.removeprefix("stable_mosaic.")
            if not op.regions and any(
                "vector<" in str(x.type) for x in (*op.results, *op.operands)
            ):
                fixed.update(dict([_vector_cost(name, op)]))
                continue
            fixed[KINDS[0]] += name == "tpu.enqueue_dma"
            fixed[KINDS[1]] += name in ("memref.load", "memref.store")
            run = self._scalar(name, op, loop)
            steps.append((run, [*map(self.number, op.operands)], [*map(self.number, op.results)]))
        arguments, yielded = ([*map(self.number, x)] for x in (block.arguments, last.operands))

        def run_block(*given):
            values.update(zip(arguments, given, strict=True))
            self.loops[loop].update(fixed)
            for run, operands, results in steps:
                values.update(zip(results, run(*map(values.get, operands)), strict=False))
            return [*map(values.get, yielded)]

        return run_block

    def _scalar(self, name, op, loop):
        short = name.split(".")[-1]
        if name == "scf.for":
            body = self.block(op.regions[0].blocks[0], object() if loop else "each block")

            def run_loop(low, high, step, *carry):
                for i in range(low, high, step):
                    carry = body(i, *carry)
                return carry

            return run_loop
        if name == "scf.if":
            yes, no = (self.block(r.blocks[0], loop) if len(r.blocks) else list for r in op.regions)
            return lambda flag: yes() if flag else no()
        if op.regions:
            return self.block(op.regions[0].blocks[0], loop)
        if name == "arith.constant":
            value = op.attributes["value"].value
            return lambda: [value]
        if short in _BINARY or short == "cmpi":
            apply = _BINARY.get(short) or _COMPARISONS[op.attributes["predicate"].value]
            return lambda a, b: [apply(a, b)]
        if name == "arith.select":
            return lambda flag, yes, no: [yes if flag else no]
        if name == "memref.load":
            return lambda memory, i: [int(memory.data[i])]
        if name == "memref.store":
            return lambda value, memory, i: memory.data.__setitem__(i, value) or []
        if name == "tpu.memref_slice":
            shape = _shape(op.results[0].type)
            flat = len(shape) == 1
            return lambda memory, first, *_: [
                _Memory(memory.data[first:] if flat and memory.data is not None else None, shape)
            ]
        if name == "tpu.enqueue_dma":
            return _copy
        return lambda first=None, *_: [first]


def _copy(source, target, *_):
    if source.data is not None and target.data is not None:
        target.data[: target.shape[0]] = source.data[: target.shape[0]]
    return []


def count(module, operands, cores):
    """A counter of `KINDS` for each loop, summed over the cores.

    Args:
      operands: the kernel's inputs. Only 1-D integer arrays need values.
      cores: the size of its grid, or `None` without one.
    """
    main = module.body.operations[0].regions[0].blocks[0]
    counter = _Counter()
    run = counter.block(main, None)
    for core in range(cores or 1):
        index = [core] if cores else []
        memories = []
        for i, argument in enumerate(list(main.arguments)[len(index) :]):
            shape, is_flat = _shape(argument.type), re.match(r"memref<\d+xi32", str(argument.type))
            data = np.zeros(shape, np.int64) if is_flat else None
            if is_flat and i < len(operands):
                data[:] = operands[i]
            memories.append(_Memory(data, shape))
        run(*index, *memories)
    return {loop: found for loop, found in counter.loops.items() if found.total()}
