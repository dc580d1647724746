"""Everything that differs between the supported versions of JAX."""

from typing import Any

import jax
from jax.extend import core

SPARSECORE_MINIMUM_JAX = (0, 12, 1)


def supports_sparsecore() -> bool:
    """Whether this JAX lowers all that the SparseCore kernels use."""
    return jax.__version_info__ >= SPARSECORE_MINIMUM_JAX


def fuses_across_barriers(platform: str) -> bool:
    """Whether XLA removes optimization barriers before it fuses, as 0.10 does on CPU."""
    return platform == "cpu" and jax.__version_info__ < (0, 12)


def casts_bfloat16_on_cpu() -> bool:
    """Whether XLA for CPUs moves bfloat16 data as float32, casting whole arrays to do so."""
    return jax.__version_info__ < (0, 12)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any], list[Any]]:
    """Splits a jaxpr, closed or not, into its body, constant variables and constants."""
    if isinstance(jaxpr, core.ClosedJaxpr):
        return jaxpr.jaxpr, list(jaxpr.jaxpr.constvars), list(jaxpr.consts)
    return jaxpr, [], []


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """The numbers of constants and of carried values among a scan's operands."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
