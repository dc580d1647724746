"""What every optimizer spec has in common."""

import abc
import collections
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_nnx import _checks
from sparse_nnx._functions import ByEquality
from sparse_nnx._types import COMPUTE_DTYPE, Arrays
from sparse_nnx.optim.primitive import SparseUpdate
from sparse_nnx.storage.slots import Initializer

LearningRate = float | Callable[..., ArrayLike]
"""A number, or a schedule: a function of the 0-based step."""

Step = int | jax.Array | None
Slots = tuple[Initializer, ...]


def named_slots(**initializers: Initializer) -> Slots:
    """A named tuple of slot initializers."""
    return collections.namedtuple("SlotVariables", initializers)(**initializers)  # type: ignore[misc]


def floats(*values: ArrayLike) -> Arrays:
    """The values as float32 scalars."""
    return tuple(jnp.asarray(value, COMPUTE_DTYPE) for value in values)


def step_number(step: Step) -> jax.Array:
    """The 0-based step as a float, with `None` as 0."""
    return jnp.asarray(0 if step is None else step, COMPUTE_DTYPE)


def one_minus_power(base: float, exponent: jax.Array) -> jax.Array:
    """`1 - base**exponent`, without the cancellation that float32 suffers for a base near 1."""
    if base == 0:
        return jnp.where(exponent > 0, 1.0, 0.0).astype(COMPUTE_DTYPE)
    # Rules get `base` in float32, so the correction must be for that same number.
    return -jnp.expm1(exponent * float(np.log(float(np.float32(base)))))


def row_correction(base: float, step: jax.Array, own_step: jax.Array) -> jax.Array:
    """`(1 - base**own_step) / (1 - base**step)`, and 1 where `own_step` is 0."""
    if base == 0:
        return jnp.ones_like(own_step, COMPUTE_DTYPE)
    x = own_step.astype(COMPUTE_DTYPE) * float(np.log(float(np.float32(base))))
    # Not every kernel has expm1. Near 0, where `1 - exp(x)` cancels, a series stands in.
    own = jnp.where(x > -0.01, -x * (1 + x * (1 / 2 + x / 6)), 1 - jnp.exp(x))
    return jnp.where(own_step > 0, own / one_minus_power(base, step.astype(COMPUTE_DTYPE)), 1.0)


def over_root(x: jax.Array, square: jax.Array, epsilon: float = 0.0) -> jax.Array:
    """`x / (√square + epsilon)`, and 0 where that would divide by zero."""
    if epsilon:
        return x / (jnp.sqrt(square) + epsilon)
    return jnp.where(square == 0, 0.0, x * jax.lax.rsqrt(square))


def trust_ratio(w: jax.Array, step: jax.Array, coefficient: float = 1.0) -> jax.Array:
    """`coefficient·‖w‖/‖step‖` for one row, and 1 if either norm is 0."""
    own, other = (jnp.sqrt(jnp.sum(x * x, axis=-1, keepdims=True)) for x in (w, step))
    return jnp.where((own == 0) | (other == 0), 1.0, coefficient * own / other)


def power(x: jax.Array, exponent: jax.Array, known: float) -> jax.Array:
    """`x**exponent`; a square root where the exponent is `known` to be one half."""
    return jnp.sqrt(x) if known == 0.5 else x**exponent


def _hashable(value: object) -> Hashable:
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, np.asarray(value).tobytes()
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", None), tuple(map(_hashable, value))
    if isinstance(value, dict):
        return tuple((key, _hashable(value[key])) for key in sorted(value))
    return value if type(value).__hash__ is not None else ByEquality(value)


class _Sealing(abc.ABCMeta):
    """Validates and freezes a spec once its constructor, a subclass's included, has run."""

    def __call__(cls, *args: object, **kwargs: object) -> "OptimizerSpec":
        spec = super().__call__(*args, **kwargs)
        spec._check_learning_rate()
        object.__setattr__(spec, "_identity", spec._identify())
        return spec

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class OptimizerSpec(metaclass=_Sealing):
    """A rule that updates one touched row. Subclass it for a rule of your own.

    A subclass defines `update_row`, and overrides `slot_variables_initializers` and
    `get_hyperparameters` as it needs. Specs are frozen once made, and are equal when their
    classes and attributes are.

    Args:
      learning_rate: a number, or a function of the 0-based step such as an optax schedule.

    >>> class SignSGD(snx.OptimizerSpec):
    ...     def update_row(self, g, w, lr):
    ...         return (w - lr * jnp.sign(g),)
    >>> SignSGD(0.5).update_row(jnp.array([[-3.0]]), jnp.array([[1.0]]), 0.5)[0].item()
    1.5
    """

    learning_rate: LearningRate
    _identity: Hashable

    def __init__(self, learning_rate: LearningRate = 0.001) -> None:
        self.learning_rate = learning_rate

    @abc.abstractmethod
    def update_row(self, *args: Any, **kwargs: Any) -> Arrays:
        """Updates one row: maps the `args` `(g, w, *slots, *hyperparameters)` to `(w, *slots)`.

        `g`, `w` and slots have shape `(1, D)`, per-row slots `(1, 1)`, hyperparameters `()`. The
        library passes no `kwargs`.
        """

    def short_name(self) -> str:
        """A tag for this rule in kernel names, summaries and checkpoints."""
        return type(self).__name__.lower()

    def slot_variables_initializers(self) -> Slots:
        """A named tuple with a `SlotSpec` or a JAX initializer for each slot."""
        return named_slots()

    def slot_variables_count(self) -> int:
        """The number of slots."""
        return len(self.slot_variables_initializers())

    def get_learning_rate(self, step: Step = None) -> jax.Array:
        """The learning rate at the 0-based `step`, as a float32 scalar."""
        rate = self.learning_rate
        if not callable(rate):
            return jnp.asarray(rate, COMPUTE_DTYPE)
        if step is not None and _checks.accepts(rate, 1):
            return jnp.asarray(rate(step), COMPUTE_DTYPE)
        if _checks.accepts(rate, 0):
            return jnp.asarray(rate(), COMPUTE_DTYPE)
        raise ValueError(
            f"{type(self).__name__}: the learning rate is a schedule, so it needs a step. Call "
            "get_learning_rate(step)."
        )

    def get_hyperparameters(self, step: Step = None) -> Arrays:
        """The scalars that `update_row` takes at the 0-based `step`."""
        return (self.get_learning_rate(step),)

    def corrects_bias(self) -> bool:
        """Whether the hyperparameters hold a bias correction, which `correct_for_row` can redo."""
        return False

    def correct_for_row(
        self, hyperparameters: Sequence[jax.Array], step: jax.Array, own_step: jax.Array
    ) -> Arrays:
        """The hyperparameters for a row that is younger than its table.

        Args:
          hyperparameters: those of `get_hyperparameters`.
          step: the global step that they are corrected for, from 1.
          own_step: `(1, 1)`, the number of the row's own update from 1, or 0 to change nothing.
        """
        raise NotImplementedError

    def replaces_rows(self) -> bool:
        """Whether the rule computes a row from its slots alone, as FTRL does.

        Such a rule would wipe a row without learning anything, so it does not run at a rate of
        zero, nor on the rows for which a dense gradient is zero.
        """
        return False

    def slots_for_row(
        self, w: jax.Array, slots: Sequence[jax.Array], learning_rate: jax.Array
    ) -> Arrays:
        """For a rule that `replaces_rows`: slots from which it would compute the weights `w`.

        It is called for rows that were written or loaded, so that their next update keeps them.

        Args:
          w: `(1, D)`.
          slots: the row's slots as they are.
          learning_rate: that of the coming update, which is not zero.
        """
        return tuple(slots)

    def get_optimizer_primitive(self) -> SparseUpdate:
        """This rule's fused sparse update, as a function of plain arrays."""
        return SparseUpdate(self)

    def _identify(self) -> Hashable:
        return type(self), _hashable(vars(self))

    def _check(self, *names: str, **limits: Any) -> None:
        for name in names:
            value = _checks.number(type(self).__name__, name, getattr(self, name), **limits)
            object.__setattr__(self, name, value)

    def _check_learning_rate(self) -> None:
        rate = getattr(self, "learning_rate", 0.0)
        if callable(rate) and not (_checks.accepts(rate, 1) or _checks.accepts(rate, 0)):
            raise ValueError(
                f"{type(self).__name__}: a learning rate schedule takes the step or nothing, "
                f"but {rate!r} needs more. Bind the rest with functools.partial."
            )
        if isinstance(rate, jax.core.Tracer):
            raise TypeError(
                f"{type(self).__name__}: the learning rate is a part of a table's static set-up, "
                f"so it can't be traced. Give a number, and pass update(..., rate_scale=). Or "
                f"leave out optimizer=, and put the traced rate in the optimizer's tx."
            )
        if hasattr(self, "learning_rate") and not callable(rate):
            self._check("learning_rate", at_least=0)

    def __setattr__(self, name: str, value: object) -> None:
        if "_identity" in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"{type(self).__name__} is frozen: make a new spec to change {name}."
            )
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizerSpec) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"
