"""Counts that raise an alarm. They stop at int32's limit, where a sum would wrap to a negative."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from sparse_nnx import _meshes
from sparse_nnx._types import Count

MOST = 2**31 - 1


def saturating_add(a: Count, b: Count) -> Count:
    """The sum of two counts, which are not negative."""
    return jnp.minimum(a, MOST - b) + b


def saturating_sum(counts: Iterable[Int32[Array, "..."]]) -> Count:
    """The sum of all elements of all counts, on all the devices on which they differ."""
    by_axes: dict[frozenset[str], list[Array]] = {}
    for count in counts:
        by_axes.setdefault(_meshes.varying(count), []).append(count)
    total = jnp.int32(0)
    for axes, alike in by_axes.items():
        if len(alike) == 1 and alike[0].size == 1 and not axes:
            total = saturating_add(total, alike[0].reshape(()))
            continue
        # Unsigned, the sum is exact up to twice the limit. A float tells whether it is beyond.
        x = jnp.concatenate([count.ravel() for count in alike])
        sums = x.astype(jnp.uint32).sum(dtype=jnp.uint32), x.astype(jnp.float32).sum()
        exact, rough = jax.lax.psum(sums, tuple(sorted(axes))) if axes else sums
        capped = jnp.where(rough > 1.5 * MOST, MOST, jnp.minimum(exact, MOST))
        total = saturating_add(total, capped.astype(jnp.int32))
    return total
