"""Makes a JAX primitive of an operation on a stack.

Such a primitive is opaque until it is lowered. Only then is the platform known, and with it the
backend, and until then autodiff sees one equation, however many kernels and collectives follow.
Its operands are pytrees. The first leaf is the stack's lines, and any axes before the last two of
those are batch axes, which every other operand and result has too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sparse_nnx.exchange.context import Context
from sparse_nnx.inputs.batch import Batch, SparseTerm
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.storage import meshes
from sparse_nnx.storage.stack import Stack

_PLATFORMS = ("cpu", "tpu", "cuda", "rocm", None)


def array_type(shape: Sequence[int], mesh: Any, spec: Sequence[Any], varying: Any) -> Any:
    """The abstract value of a float32 result."""
    return jax.core.ShapedArray(
        tuple(shape),
        jax.numpy.dtype("float32"),
        sharding=NamedSharding(mesh, PartitionSpec(*spec)),
        manual_axis_type=jax.sharding.ManualAxisType(varying=frozenset(varying)),
    )


def _holds_ids(x: Any) -> bool:
    return isinstance(x, Batch | SparseTerm)


def is_absent(x: Any) -> bool:
    """Whether a tangent is known to be zero."""
    return x is None or isinstance(x, ad.Zero)


class Operation:
    """A primitive, called as `operation(stack, *operands, **static)`, that gives a list of arrays.

    Args:
      types: `(stack, *abstract operands, **static) -> abstract results`.
      lower: `(context, *operands, **static) -> results`, without batch axes.
    """

    def __init__(self, name: str, types: Callable[..., Any], lower: Callable[..., Any]) -> None:
        self.primitive = primitive = core.Primitive(f"sparse_nnx_{name}")
        primitive.multiple_results = True
        self._lower = lower
        self._jitted = jax.jit(
            lambda flat, params: primitive.bind(*flat, **dict(params)), static_argnums=1
        )
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(
            lambda *flat, stack, tree, **static: types(stack, *tree.unflatten(flat), **static)
        )
        batching.primitive_batchers[primitive] = self.map_all
        for platform in _PLATFORMS:
            mlir.register_lowering(primitive, functools.partial(self._lowering, platform), platform)

    def __call__(self, stack: Stack, *operands: Any, **static: Any) -> list[jax.Array]:
        flat, tree = jax.tree.flatten(operands)
        mesh = stack.mesh
        if (
            isinstance(mesh, Mesh)
            and isinstance(flat[-1], jax.core.Tracer)
            and isinstance(flat[0], jax.Array)
            and not isinstance(flat[0], jax.core.Tracer)
            and not (mesh.explicit_axes or meshes.manual_axes())
        ):  # A jit learns its devices from its arguments, and this one closed over the tables.
            spec = stack.batched_spec(flat[0].ndim - 2)
            flat[0] = jax.lax.with_sharding_constraint(flat[0], NamedSharding(mesh, spec))
        return self.primitive.bind(*flat, stack=stack, tree=tree, **static)

    def define_jvp(self, rule: Callable[..., Any]) -> None:
        """Registers `rule(stack, primals, tangents, **static) -> (results, tangents)`."""

        def jvp(primals: Any, tangents: Any, *, stack: Stack, tree: Any, **static: Any) -> Any:
            return rule(stack, tree.unflatten(primals), tree.unflatten(tangents), **static)

        ad.primitive_jvps[self.primitive] = jvp

    def define_transpose(self, rule: Callable[..., Any]) -> None:
        """Registers `rule(stack, cotangents, *operands, **static)`.

        It returns a cotangent for each linear operand, in order, and `None` for a zero one.
        """

        def transpose(cotangents: Any, *flat: Any, stack: Stack, tree: Any, **static: Any) -> Any:
            results = iter(rule(stack, cotangents, *tree.unflatten(flat), **static))
            return [next(results) if ad.is_undefined_primal(x) else None for x in flat]

        ad.primitive_transposes[self.primitive] = transpose

    def map_all(self, flat: Any, dims: Any, **params: Any) -> Any:
        """The general batching rule: one more batch axis on everything."""
        results = self.primitive.bind(*to_front(flat, dims), **params)
        return results, [0] * len(results)

    def _run(self, *flat: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(flat, tuple(params.items()))

    def _lowering(
        self, platform: str | None, ctx: Any, *flat: Any, stack: Stack, tree: Any, **static: Any
    ) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.manual_axes:
            operands = jax.tree.leaves(tree.unflatten(ctx.avals_in), is_leaf=_holds_ids)
            split = meshes.varying([x for x in operands if _holds_ids(x)])
            replicas = split - meshes.varying(ctx.avals_in[0]) - set(stack.axes)
        else:
            mesh = meshes.mesh_of(ctx.avals_in) if stack.mesh is None else stack.mesh.abstract_mesh
            replicas = frozenset(mesh.axis_names) - set(stack.axes)
        typed = bool(mesh.explicit_axes) and mesh.size > 1
        if mesh.explicit_axes:
            mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

        def lower(*flat: Any) -> list[jax.Array]:
            if flat[0].ndim > 2:
                return jax.lax.map(lambda flat: lower(*flat), flat)
            kernels = get_backend(stack.backend, platform or ctx.module_context.platforms[0])
            context = Context(
                stack, kernels, mesh, tuple(a for a in mesh.axis_names if a in replicas)
            )
            return jax.tree.leaves(self._lower(context, *tree.unflatten(flat), **static))

        def on_mesh(*flat: Any) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(mesh):
                results = lower(*flat)
                if not typed:
                    return results
                specs = [aval.sharding.spec for aval in ctx.avals_out]
                return jax.lax.with_sharding_constraint(results, specs)

        plain_in, plain_out = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        plain = ctx.replace(avals_in=plain_in, avals_out=plain_out)
        return mlir.lower_fun(on_mesh, multiple_results=True)(plain, *flat)


def to_front(flat: Sequence[Any], dims: Sequence[int | None]) -> list[jax.Array]:
    """The operands of a batching rule, each with the batch axis first."""
    size, axes = next(
        (x.shape[d], meshes.spec_of(x)[d]) for x, d in zip(flat, dims, strict=True) if d is not None
    )
    return [batching.bdim_at_front(x, d, size, axes) for x, d in zip(flat, dims, strict=True)]
