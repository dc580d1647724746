"""Loops that move single lines between HBM and VMEM, with many copies in flight."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Int32

from sparse_nnx._types import Count

Ref: TypeAlias = Any
"""A kernel's reference to memory or to a semaphore. Pallas has no one public class for them."""

Index: TypeAlias = Int32[Array, ""] | int
Carry = TypeVar("Carry")


class Position(NamedTuple):
    """A loop's index, with its constant part apart: `base + first` is then added once for all."""

    first: Count
    offset: int = 0

    def after(self, base: Index = 0) -> Array:
        return base + self.first + self.offset


def unrolled(
    count: Count, unroll: int, body: Callable[[Position, Carry], Carry], carry: Carry
) -> Carry:
    """`fori_loop(0, count, body, carry)` for a run-time count, `unroll` steps to an iteration."""
    whole = jnp.int32(0)
    if unroll > 1:

        def several(i: Array, carry: Carry) -> Carry:
            for offset in range(unroll):
                carry = body(Position(i * unroll, offset), carry)
            return carry

        chunks = count >> (unroll.bit_length() - 1)
        carry, whole = jax.lax.fori_loop(whole, chunks, several, carry), chunks * unroll
    return jax.lax.fori_loop(whole, count, lambda i, carry: body(Position(i), carry), carry)


def line(ref: Ref, index: Index) -> Ref:
    """One line of a reference."""
    return ref.at[pl.ds(index, 1)]


def start(source: Ref, target: Ref, semaphore: Ref) -> None:
    pltpu.make_async_copy(source, target, semaphore).start()


def wait_lines(buffer: Ref, semaphore: Ref, count: Count, most: int) -> None:
    """Waits for `count` copies of a line, to or from `buffer`. `most` is a power of two.

    A semaphore counts bytes, so a full buffer takes one wait, and any other one for each set bit.
    """

    def wait(lines: int) -> None:
        part = buffer.at[pl.ds(0, lines)]
        pltpu.make_async_copy(part, part, semaphore).wait()

    for bit in range(most.bit_length()):
        pl.when(count & (1 << bit) != 0)(functools.partial(wait, 1 << bit))
