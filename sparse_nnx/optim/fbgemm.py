"""The rules that take the same steps as FBGEMM's fused optimizers."""

import dataclasses
import enum
import types
from typing import Any

import jax
import jax.numpy as jnp

from sparse_nnx._types import Arrays
from sparse_nnx.optim.adagrad import AdagradOptimizerSpec, RowwiseAdagradOptimizerSpec
from sparse_nnx.optim.adam import AdamWOptimizerSpec
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.optim.lars import LarsOptimizerSpec
from sparse_nnx.optim.rowwise_adam import LambOptimizerSpec, RowwiseAdamOptimizerSpec
from sparse_nnx.optim.sgd import SGDOptimizerSpec

_DEFAULTS = {
    "learning_rate": 0.01,
    "eps": 1e-8,
    "momentum": 0.9,
    "weight_decay": 0.0,
    "weight_decay_mode": "NONE",
    "eta": 0.001,
    "beta1": 0.9,
    "beta2": 0.999,
    "extra_optimizer_config": None,
}
# These change no step of a float32 table. `max_gradient` acts only with `gradient_clipping`.
_WITHOUT_EFFECT = """
    bounds_check_mode cache_algorithm cache_load_factor cache_reserved_memory cache_sets device
    enforce_hbm gather_uvm_cache_stats max_gradient multipass_prefetch_config prefetch_pipeline
    record_cache_metrics stats_reporter_config stochastic_rounding table_names use_experimental_tbe
    uvm_host_mapped uvm_non_rowwise_momentum
""".split()
# These have no counterpart in a rule, so they must be off.
_MUST_BE_OFF = {
    "gradient_clipping": "FBGEMM clips the gradient of the pooled output: do that in the model",
    "max_norm": "Leave it out",
    "counter_based_regularization": "Leave it out",
    "cowclip_regularization": "Leave it out",
    "global_weight_decay": "Leave it out",
    "optimizer_state_dtypes": "Use TableSpec(slot_dtype=)",
}
_DECAY_MODES = {"L2": "l2", "DECOUPLE": "decoupled"}


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, axis=-1, keepdims=True))


def _ratio(x: jax.Array, y: jax.Array) -> jax.Array:
    """Where FBGEMM would divide by zero, and write NaN, these rules take no step."""
    return jnp.where(y == 0, 0.0, x / y)


@dataclasses.dataclass(frozen=True, eq=False)
class FbgemmLamb(LambOptimizerSpec):
    """LAMB in which a row of zeros stays zero."""

    def _step_size(self, w: jax.Array, r: jax.Array, lr: jax.Array) -> jax.Array:
        return lr * _ratio(_norm(w), _norm(r))


@dataclasses.dataclass(frozen=True, eq=False)
class FbgemmLars(LarsOptimizerSpec):
    """LARS as in its paper, which adds two norms where optax takes the norm of a sum."""

    def short_name(self) -> str:
        return "fbgemm_lars"  # Its momentum has the other sign.

    def update_row(self, g: jax.Array, w: jax.Array, m: jax.Array, lr: jax.Array) -> Arrays:
        trust = _ratio(_norm(w), _norm(g) + self.weight_decay * _norm(w))
        m = self.momentum * m + lr * self.trust_coefficient * trust * (g + self.weight_decay * w)
        return w - m, m


def _name(member: enum.Enum | str) -> str:
    """The name of a member of one of FBGEMM's enums, given itself, its name or its value."""
    return str(getattr(member, "name", member)).upper().replace("ROW_WISE", "ROWWISE")


def _rowwise_adagrad(given: Any) -> OptimizerSpec:
    mode, rule = _name(given.weight_decay_mode), RowwiseAdagradOptimizerSpec(given.learning_rate)
    rule = dataclasses.replace(rule, epsilon=given.eps)
    if mode == "NONE":  # FBGEMM then ignores `weight_decay`.
        return rule
    decay: Any = {"weight_decay": given.weight_decay, "weight_decay_mode": _DECAY_MODES[mode]}
    return dataclasses.replace(rule, **decay)


def from_fbgemm(optimizer: enum.Enum | str, **fused_params: Any) -> OptimizerSpec:
    """The rule that takes the steps of one of FBGEMM's fused optimizers, with FBGEMM's defaults.

    A setting that this optimizer ignores in FBGEMM, as Adagrad does `weight_decay`, is ignored.

    Args:
      optimizer: an `EmbOptimType`, or its name.
      **fused_params: as for TorchRec's sharders, such as `learning_rate`, `eps`, `weight_decay` and
        `weight_decay_mode`.

    Returns:
      The rule, for `TableSpec(optimizer=)`.

    Raises:
      ValueError: for an optimizer or a setting that no rule here matches.

    >>> rule = snx.from_fbgemm("EXACT_ADAGRAD", learning_rate=0.1)
    >>> rule.initial_accumulator_value, rule.epsilon
    (0.0, 1e-08)
    """
    for name, value in fused_params.items():
        if name in _MUST_BE_OFF and value:
            raise ValueError(f"from_fbgemm can't match {name}={value!r}. {_MUST_BE_OFF[name]}.")
        if name not in (*_DEFAULTS, *_WITHOUT_EFFECT, *_MUST_BE_OFF):
            raise ValueError(
                f"from_fbgemm has no setting {name!r}. A rule takes {list(_DEFAULTS)}, and types "
                "and pooling belong to the TableSpec."
            )
    given = types.SimpleNamespace(**_DEFAULTS | fused_params)
    if _name(given.weight_decay_mode) not in ("NONE", *_DECAY_MODES):
        raise ValueError(
            f"from_fbgemm can't match weight_decay_mode={given.weight_decay_mode!r}. Use NONE, L2 "
            "or DECOUPLE."
        )
    rate = given.learning_rate
    adam = rate, given.beta1, given.beta2, given.eps, given.weight_decay
    row_steps = getattr(given.extra_optimizer_config, "use_rowwise_bias_correction", False)
    rules = {
        "EXACT_SGD": lambda: SGDOptimizerSpec(rate),
        "EXACT_ADAGRAD": lambda: AdagradOptimizerSpec(rate, 0.0, epsilon=given.eps),
        "EXACT_ROWWISE_ADAGRAD": lambda: _rowwise_adagrad(given),
        "ADAM": lambda: AdamWOptimizerSpec(*adam, row_steps=row_steps),
        "PARTIAL_ROWWISE_ADAM": lambda: RowwiseAdamOptimizerSpec(*adam),
        "LAMB": lambda: FbgemmLamb(*adam),
        "PARTIAL_ROWWISE_LAMB": lambda: FbgemmLamb(*adam, rowwise=True),
        "LARS_SGD": lambda: FbgemmLars(rate, given.momentum, given.weight_decay, given.eta),
    }
    if _name(optimizer) not in rules:
        raise ValueError(f"from_fbgemm has no rule for {optimizer!r}. It has {list(rules)}.")
    return rules[_name(optimizer)]()
