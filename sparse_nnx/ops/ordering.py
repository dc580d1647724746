"""Orders a table's reads before its update.

XLA updates a table in place only if the update depends on every read of it. A lookup that feeds
only a metric has no such link, so XLA would keep the old table for it, by copying. A gradient
therefore carries a *token*, computed from the results of all its lookups, and the update is
switched on by a test of that token which always holds.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

from sparse_nnx import _meshes
from sparse_nnx._types import BackendName, Token
from sparse_nnx.kernels.backend import token_from_elements
from sparse_nnx.kernels.registry import get_backend

# XLA needs a launch for every few arrays that it reads, so on a card the backend makes the token.
_token_p = core.Primitive("sparse_nnx_token")
_token_p.def_abstract_eval(lambda *_, backend: jax.core.ShapedArray((), jnp.uint32))
_token_p.def_impl(lambda *_, backend: jnp.uint32(0))  # Outside `jit` the arrays exist already.
batching.primitive_batchers[_token_p] = lambda xs, _, backend: (token_after(xs, backend), None)


def _lower_token(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *arrays: mlir.ir.Value,
    backend: BackendName,
) -> Sequence[mlir.ir.Value]:
    is_plain = platform is None or (
        ctx.module_context.lowering_parameters.for_export and backend == "auto"
    )
    token = token_from_elements if is_plain else get_backend(backend, "cuda").token
    return mlir.lower_fun(lambda *xs: token(xs), multiple_results=False)(ctx, *arrays)


for _platform in (None, "cuda"):
    mlir.register_lowering(_token_p, functools.partial(_lower_token, _platform), _platform)


def token_after(arrays: Sequence[Array], backend: BackendName) -> Token:
    """A token that can't be computed before `arrays` are. `backend` is that of their tables."""
    traced = [
        jax.lax.stop_gradient(x)
        for x in arrays
        if isinstance(x, jax.core.Tracer) and x.size and jnp.issubdtype(x.dtype, jnp.number)
    ]
    if len(traced) < 2 or not _meshes.is_one_device(traced):
        return token_from_elements(traced)
    return _token_p.bind(*traced, backend=backend)


def always_true(token: Token) -> Array:
    """True, in a way that XLA does not see through."""
    return jax.lax.population_count(token) <= 32
