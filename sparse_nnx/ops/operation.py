"""Makes a JAX primitive of an operation on a stack.

Such a primitive is opaque until it is lowered. Only then is the platform known, and with it the
backend, and until then autodiff sees one equation, however many kernels and collectives follow.

Its operands are pytrees. The first leaf is a stored array: the stack's weights, unless a static
argument `storage` describes it. Its batch axes lead every other operand and result too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, cast

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from sparse_nnx import _meshes
from sparse_nnx._types import COMPUTE_DTYPE, Aval, AxisSpec, BackendName, PyTree
from sparse_nnx.exchange.context import Context, backend_name
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.inputs.terms import SparseTerm
from sparse_nnx.kernels import host_memory
from sparse_nnx.kernels.member import MemberBackend
from sparse_nnx.kernels.registry import get_backend
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import MAX_ROWS, Stack

Tangent: TypeAlias = Any
"""A tangent or cotangent in a rule: an array, or `ad.Zero`."""

Linear: TypeAlias = Any
"""An operand in a transpose rule: an array, or `ad.UndefinedPrimal` if it gets a cotangent."""

BatchDims: TypeAlias = Sequence[int | None]
_PLATFORMS = ("cpu", "tpu", "cuda", "rocm", None)


def array_type(
    shape: Sequence[int],
    mesh: AbstractMesh,
    spec: AxisSpec,
    varying: Iterable[str],
    dtype: DTypeLike = COMPUTE_DTYPE,
) -> Aval:
    """The abstract value of a result that `spec` splits, and that differs along `varying`."""
    return jax.core.ShapedArray(
        tuple(shape),
        jax.numpy.dtype(dtype),
        sharding=NamedSharding(mesh, PartitionSpec(*spec)),
        manual_axis_type=jax.sharding.ManualAxisType(varying=frozenset(varying)),
    )


def placeholder_for(stack: Stack) -> Array:
    """A first operand for an operation that takes no stored array. It carries the batch axes."""
    zeros = jax.numpy.zeros((1,) * stack.storage.rank, COMPUTE_DTYPE)
    if not isinstance(stack.mesh, Mesh) or stack.mesh.explicit_axes or _meshes.manual_axes():
        return zeros
    # No other operand need be on the mesh, and a jit must learn its devices somewhere.
    return jax.lax.with_sharding_constraint(zeros, NamedSharding(stack.mesh, PartitionSpec()))


def is_absent(x: Tangent) -> bool:
    """Whether a tangent is known to be zero."""
    return x is None or isinstance(x, ad.Zero)


def _sharding_of_first(
    first: Array, stack: Stack, storage: Storage | None = None, **_: object
) -> NamedSharding:
    """The sharding of an operation's first operand: the stack's, or replicated if a placeholder."""
    storage, mesh = storage or stack.storage, cast(Mesh, stack.mesh)
    is_stored = first.shape[-storage.rank] % stack.shards == 0
    spec = stack.batched_spec(len(storage.batch_shape(first)))
    kind = "pinned_host" if host_memory.is_on_host(first) else None
    return NamedSharding(mesh, spec if is_stored else PartitionSpec(), memory_kind=kind)


def _holds_ids(x: object) -> bool:
    return isinstance(x, Batch | SparseTerm | Keys)


def _is_batch(x: object) -> bool:
    return isinstance(x, Batch)


def _for_kernels(x: Batch | Array) -> Batch | Array:
    return x.without_unknown() if isinstance(x, Batch) else x


def _mesh_and_replicas(stack: Stack, types: PyTree) -> tuple[AbstractMesh, tuple[str, ...]]:
    """The mesh to lower for, and its axes that split the batch but not the table."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        operands = jax.tree.leaves(types, is_leaf=_holds_ids)
        split = _meshes.varying([x for x in operands if _holds_ids(x)])
        split -= _meshes.varying(operands[0])
    else:
        mesh = _meshes.mesh_of(types) if stack.mesh is None else stack.mesh.abstract_mesh
        split = frozenset(mesh.axis_names)
    return mesh, tuple(a for a in mesh.axis_names if a in split and a not in stack.axes)


def _for_each_member(
    run: Callable[[Context, Sequence[Array]], list[Array]],
    context: Context,
    batch: tuple[int, ...],
    stored: Sequence[Array],
    others: Sequence[Array],
    access: Literal["reads", "writes"],
) -> list[Array]:
    """Runs an operation on each member of an ensemble, whose stored arrays stay where they are."""
    count, writes = math.prod(batch), access == "writes"

    def one(
        written: list[Array], member: tuple[Array, list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        kernels = MemberBackend(context.kernels, batch, member[0] * context.stack.shard_rows)
        own = dataclasses.replace(context, kernels=kernels, batch_axes=len(batch))
        results = run(own, [*(written or stored), *member[1]])
        return (results, []) if writes else ([], results)

    members = [x.reshape(count, *x.shape[len(batch) :]) for x in others]
    indices = jax.numpy.arange(count, dtype="int32")
    written, read = jax.lax.scan(one, list(stored) if writes else [], (indices, members))
    return written or [x.reshape(*batch, *x.shape[1:]) for x in read]


def _refuse_moved(stack: Stack) -> NoReturn:
    raise ValueError(
        f"Stack {stack.name!r} has memory='host', but its array is in device memory here. A "
        f"sharding that you give it, in device_put, in_shardings, out_shardings or a "
        f"ShapeDtypeStruct, must keep its memory kind: take it from jax.tree.map(lambda x: "
        f"x.sharding, tables). For its gradient, use snx.grad."
    )


def _backend_for(ctx: mlir.LoweringRuleContext, stack: Stack) -> BackendName:
    """The stack's backend. It raises if that can't serve a symbolic size."""
    sizes = (size for aval in ctx.avals_in for size in getattr(aval, "shape", ()))
    is_symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    if is_symbolic and (stack.backend not in ("auto", "xla") or stack.mesh is not None):
        raise ValueError(
            f"A symbolic size needs backend='auto' or 'xla' and no mesh, which stack "
            f"{stack.name!r} lacks. Restore the model into such tables, or export a fixed size."
        )
    return backend_name(stack, is_symbolic or ctx.module_context.lowering_parameters.for_export)


class Operation:
    """A primitive, called as `operation(stack, *operands, **static)`, that gives a list of arrays.

    Args:
      name: what jaxprs call it, after `sparse_nnx_`.
      types: `(stack, *abstract operands, **static) -> abstract results`.
      lower: `(context, *operands, **static) -> results`, without batch axes.
      access: whether it reaches its first operand only through the kernels, and either `"reads"`
        it or `"writes"` it and returns it. That operand then keeps its batch axes, uncopied.
    """

    def __init__(
        self,
        name: str,
        types: Callable[..., list[Aval]],
        lower: Callable[..., PyTree],
        access: Literal["reads", "writes"] | None = None,
    ) -> None:
        self.primitive = primitive = core.Primitive(f"sparse_nnx_{name}")
        primitive.multiple_results = True
        self.name, self.types, self._lower, self._access = name, types, lower, access
        self._jitted = jax.jit(
            lambda flat, params: primitive.bind(*flat, **dict(params)), static_argnums=1
        )
        self._donating = functools.lru_cache(
            lambda consumed, params: jax.jit(
                functools.partial(primitive.bind, **dict(params)), donate_argnums=consumed
            )
        )
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(
            lambda *flat, stack, tree, **static: types(stack, *tree.unflatten(flat), **static)
        )
        batching.primitive_batchers[primitive] = self.map_all
        for platform in _PLATFORMS:
            mlir.register_lowering(primitive, functools.partial(self._lowering, platform), platform)

    def __call__(
        self, stack: Stack, *operands: PyTree, consumes: Any = False, **static: Any
    ) -> list[Array]:
        """Binds the primitive.

        With `consumes`, a call outside `jit` overwrites the operands that are in host memory
        instead of copying them. The host may have no room for a second table.
        """
        flat, tree = jax.tree.flatten(operands)
        if consumes and not any(isinstance(x, jax.core.Tracer) for x in flat):
            on_host = tuple(i for i, x in enumerate(flat) if host_memory.is_on_host(x))
            if on_host and _meshes.is_eager():
                return self._run(*flat, donated=on_host, stack=stack, tree=tree, **static)
        mesh = stack.mesh
        if (
            isinstance(mesh, Mesh)
            and isinstance(flat[-1], jax.core.Tracer)
            and isinstance(flat[0], Array)
            and not isinstance(flat[0], jax.core.Tracer)
            and not (mesh.explicit_axes or _meshes.manual_axes())
        ):  # A jit learns its devices from its arguments, and this one closed over the tables.
            sharding = _sharding_of_first(flat[0], stack, **static)
            flat[0] = jax.lax.with_sharding_constraint(flat[0], sharding)
        return self.primitive.bind(*flat, stack=stack, tree=tree, **static)

    def define_jvp(self, rule: Callable[..., tuple[list[Array], list[Tangent]]]) -> None:
        """Registers `rule(stack, primals, tangents, **static) -> (results, tangents)`."""
        ad.primitive_jvps[self.primitive] = lambda primals, tangents, stack, tree, **static: rule(
            stack, tree.unflatten(primals), tree.unflatten(tangents), **static
        )

    def define_transpose(self, rule: Callable[..., Sequence[Tangent]]) -> None:
        """Registers `rule(stack, cotangents, *operands, **static)`.

        It returns a cotangent for each linear operand, in order, and `None` for a zero one.
        """

        def transpose(
            cotangents: list[Tangent],
            *flat: Linear,
            stack: Stack,
            tree: PyTreeDef,
            **static: object,
        ) -> list[Tangent]:
            results = iter(rule(stack, cotangents, *tree.unflatten(flat), **static))
            return [next(results) if ad.is_undefined_primal(x) else None for x in flat]

        ad.primitive_transposes[self.primitive] = transpose

    def map_all(
        self, flat: Sequence[Array], dims: BatchDims, **params: Hashable
    ) -> tuple[list[Array], BatchDims]:
        """The general batching rule: one more batch axis on everything."""
        results = self.primitive.bind(*to_front(flat, dims), **params)
        return results, [0] * len(results)

    def _run(self, *flat: Array, donated: tuple[int, ...] = (), **params: Any) -> list[Array]:
        stack = params["stack"]
        spans_devices = (len(x.devices()) > 1 for x in flat if isinstance(x, Array))
        if isinstance(stack.mesh, Mesh) and not any(spans_devices):  # As with a cotangent's zeros.
            flat = jax.device_put(flat[0], _sharding_of_first(flat[0], **params)), *flat[1:]
        with jax.disable_jit(False):
            if donated:
                return self._donating(donated, tuple(params.items()))(*flat)
            return self._jitted(flat, tuple(params.items()))

    def _lowering(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *flat: mlir.ir.Value,
        stack: Stack,
        tree: PyTreeDef,
        **static: Any,
    ) -> Sequence[mlir.ir.Value]:
        mesh, replicas = _mesh_and_replicas(stack, tree.unflatten(ctx.avals_in))
        typed = bool(mesh.explicit_axes) and mesh.size > 1
        if mesh.explicit_axes:  # The code below states no shardings, so it is traced as if Auto.
            mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

        platform = platform or ctx.module_context.platforms[0]
        kernels = get_backend(_backend_for(ctx, stack), platform, stack)
        is_exported = ctx.module_context.lowering_parameters.for_export
        context = Context(stack, platform, kernels, mesh, replicas, is_exported=is_exported)

        storage = static.get("storage", stack.storage)
        if storage.on_host and self._access and not host_memory.is_on_host(ctx.avals_in[0]):
            _refuse_moved(stack)

        def run(context: Context, flat: Sequence[Array]) -> list[Array]:
            operands = jax.tree.map(_for_kernels, tree.unflatten(flat), is_leaf=_is_batch)
            return jax.tree.leaves(self._lower(context, *operands, **static))

        def lower(*flat: Array) -> list[Array]:
            if not (batch := storage.batch_shape(flat[0])):
                return run(context, flat)
            if storage.on_host and self._access:
                host_memory.refuse_batch_axes()
            if self._access is None or not 0 < math.prod(batch) * stack.shard_rows <= MAX_ROWS:
                return jax.lax.map(lambda flat: lower(*flat), flat)
            stored = tree.children()[0].num_leaves
            return _for_each_member(run, context, batch, flat[:stored], flat[stored:], self._access)

        def on_mesh(*flat: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(mesh):
                results = lower(*flat)
                if not typed:
                    return results
                specs = [aval.sharding.spec for aval in ctx.avals_out]
                return jax.lax.with_sharding_constraint(results, specs)

        return mlir.lower_fun(on_mesh, multiple_results=True)(_meshes.without_placement(ctx), *flat)


def to_front(flat: Sequence[Array], dims: BatchDims) -> list[Array]:
    """The operands of a batching rule, each with the batch axis first."""
    x, dim = next((x, dim) for x, dim in zip(flat, dims, strict=True) if dim is not None)
    size, axes = x.shape[dim], _meshes.spec_of(x)[dim]
    return [batching.bdim_at_front(x, d, size, axes) for x, d in zip(flat, dims, strict=True)]
