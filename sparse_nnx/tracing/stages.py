"""Finds what a transform does to a table that has a rule of its own.

The optimizer in the transform is for the dense weights. But the stages before it, such as a clip or
an unscaling, are for the whole model. They end at the *cut*: the last value that all the rest is
computed from, that follows from the gradient alone, and that has not been turned downhill.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparse_nnx.tracing.graph import Node, Source, ancestors

SKIPPED_STAGE, SKIPPED_OPTIMIZER = "sparse_nnx_dense_only", "sparse_nnx_dense_only_with_state"
"""The names that `dense_only` gives the gradient of a table that it passes over."""


class CannotTell(Exception):
    """Says what the transform does that can't be done for the table."""


def _without_casts(node: Node) -> Node:
    while node.op in ("convert_element_type", "copy"):
        node = node.args[0]
    return node


def _is_negative(scalar: Node) -> bool:
    """Whether a scalar is negated, as a learning rate is. The other factors count as positive."""
    scalar = _without_casts(scalar)
    if scalar.op == "literal":
        return bool(np.signbit(np.float32(scalar.value)))
    if scalar.op in ("neg", "mul", "div"):
        return (sum(map(_is_negative, scalar.args)) + (scalar.op == "neg")) % 2 == 1
    return scalar.op == "select_n" and all(map(_is_negative, scalar.args[1:]))


def _factors(node: Node) -> list[Node]:
    """The scalars that an equation multiplies or divides rows by."""
    return (
        [_without_casts(x) for x in node.args if not x.shape] if node.op in ("mul", "div") else []
    )


def turns_downhill(node: Node) -> bool:
    return node.op == "neg" or any(map(_is_negative, _factors(node)))


def is_skipped(node: Node, *names: str) -> bool:
    """Whether `dense_only` gave a node one of those names."""
    return node.op == "name" and node.is_rows and node.eqn.params["name"] in names


def is_multiple_of(node: Node, gradient: Node) -> bool:
    """Whether a row value is the gradient times a scalar."""
    for x in ancestors([node], lambda x: x.is_rows):
        rows = [arg.is_rows for arg in x.args]
        is_scaling = (x.op == "mul" and sum(rows) == 1) or (x.op == "div" and rows == [True, False])
        is_choice = x.op in ("select_n", "choose") and not rows[0] and all(rows[1:])
        is_same = x is gradient or x.op in ("neg", "name", "convert_element_type")
        if x.is_rows and x.dtype != gradient.dtype:
            return False
        if not (is_scaling or is_choice or is_same if x.is_rows else not x.shape):
            return False
    return True


def path_of(gradient: Node, results: Sequence[Node]) -> list[Node]:
    """The values between a gradient and some results, except through a sparse total."""
    path = {gradient: None}
    for node in ancestors(results, lambda node: node.op != "total" or node.problem is not None):
        if any(arg in path for arg in node.args) and (node.op != "total" or node.problem):
            path[node] = None
    return list(path)


def _is_moving_average(cut: Node, after: Sequence[Node]) -> bool:
    """Whether the cut is an average's `(1 - decay) * gradient`, and so part of the optimizer."""
    users = [node for node in after if cut in node.args]
    if cut.op != "mul" or len(users) != 1 or users[0].op != "add":
        return False
    other = next((arg for arg in users[0].args if arg is not cut), cut)
    factors = _factors(cut) + _factors(other)
    if not other.sources & Source.STATE or len(factors) != 2:
        return False
    if any(factor.op != "literal" for factor in factors):
        raise CannotTell("scales the gradient by a factor that may be a part of its momentum")
    return bool(np.isclose(sum(float(factor.value) for factor in factors), 1))


class Stages(NamedTuple):
    """What a transform does for a table with a rule of its own.

    Attributes:
      cut: the gradient that the rule takes.
      after: the values that the transform computes from that, which the rule replaces.
      guards: flags, each with the value that it must have for the table to take its step.
    """

    cut: Node
    after: list[Node]
    guards: list[tuple[Node, bool]]

    @property
    def later_sources(self) -> Source:
        """Those of the scalars that act after the cut, but for the guards."""
        flags, found = [flag for flag, _ in self.guards], Source.NONE
        for arg in (x for node in self.after for x in node.args):
            found |= arg.sources if not arg.shape and arg not in flags else Source.NONE
        return found

    @property
    def rates(self) -> list[Node]:
        """The scalars that turn the table's update downhill."""
        return [x for node in self.after for x in _factors(node) if _is_negative(x)]


def find_stages(gradient: Node, update: Node, new_state: Sequence[Node]) -> Stages:
    """Splits the way from a table's gradient to its update and its part of the new state."""
    results = [update, *new_state]
    path = path_of(gradient, results)
    last_use = {arg: node.index for node in path for arg in node.args}
    reach = [np.inf if node in results else last_use.get(node, 0) for node in path]
    cuts = [0]
    for i, furthest in enumerate(itertools.accumulate(reach[:-1], max), 1):
        node = path[i]
        is_optimizer = node.sources & (Source.WEIGHTS | Source.STATE) or node.op == "sign"
        if (
            is_optimizer
            or node.problem
            or turns_downhill(node)
            or is_skipped(node, SKIPPED_OPTIMIZER)
        ):
            break
        if furthest <= node.index:
            cuts.append(i)
    if len(cuts) > 1 and _is_moving_average(path[cuts[-1]], path[cuts[-1] + 1 :]):
        cuts.pop()
    if not any(turns_downhill(x) or is_skipped(x, SKIPPED_OPTIMIZER) for x in path[cuts[-1] + 1 :]):
        skipped = [i for i in cuts if is_skipped(path[i], SKIPPED_STAGE)]
        if cuts[-1] and not skipped:
            raise CannotTell("has no learning rate by which to tell its optimizer from its stages")
        cuts = skipped or cuts
    after, guards = path[cuts[-1] + 1 :], []
    is_before_optimizer = True
    for node in after:
        if node.sources & Source.RANDOM:
            raise CannotTell("adds noise to every row")
        if node.op == "choose" and any(arg.is_zero for arg in node.args[1:]):
            guards.append((node.args[0], node.args[1].is_zero))
    for node in path_of(gradient, [update]) if after else ():
        is_before_optimizer &= not (node.sources & Source.STATE or turns_downhill(node))
        is_clip = node.op in ("select_n", "max", "min", "clamp") and node.shape == gradient.shape
        if is_before_optimizer and is_clip and node in after:
            raise CannotTell("clips its gradient by what its weights are")
    return Stages(path[cuts[-1]], after, guards)
