"""Compiles for a TPU that is not there. libtpu holds the real compiler, and needs no hardware."""

import importlib.util
import math
import os
import re

# libtpu reads these when it loads. Without the second it queries a cloud metadata server.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}
CHIPS = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}


def prepare() -> None:
    """Call it before importing JAX."""
    os.environ.update(ENVIRONMENT)


def require_compiler() -> None:
    """Raises unless libtpu is installed."""
    if importlib.util.find_spec("libtpu") is None:
        raise ModuleNotFoundError(
            "Compiling for a TPU needs libtpu, which is not installed. On Linux x86-64, run "
            'pip install -e ".[tpu]".'
        )


def mesh_of(topology: str, devices: int | None = None):
    """A 1-D mesh, with axis "x", of a topology's first devices."""
    require_compiler()
    import jax
    import numpy as np
    from jax.experimental import topologies

    found = topologies.get_topology_desc(CHIPS.get(topology, topology), "tpu").devices
    return jax.sharding.Mesh(np.array(found[:devices]), ("x",))


def placed(tree, mesh, specs=None):
    """Abstract arrays like those of `tree`, on the mesh: split by `specs`, or else replicated."""
    import jax

    def place(x, spec=None):
        sharding = jax.NamedSharding(mesh, jax.P() if spec is None else spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree) if specs is None else jax.tree.map(place, tree, specs)


def compile_for(mesh, function, *args, donate=(0, 1), **options):
    """Compiles `function` for abstract arguments on the mesh."""
    import jax

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, donate_argnums=donate, **options).lower(*args).compile()


def result_shapes(compiled, instruction: str) -> list[tuple[int, ...]]:
    """The shape of the result of each such instruction in a compiled program."""
    shapes = re.findall(rf"= \w+\[([\d,]+)\]\S* {instruction}\(", compiled.as_text())
    return [tuple(map(int, shape.split(","))) for shape in shapes]


def table_copies(compiled, elements: int) -> int:
    """How many times a compiled program copies or lays out anew at least `elements` elements."""
    shapes = result_shapes(compiled, "(?:copy|reshape|transpose)")
    return sum(math.prod(shape) >= elements for shape in shapes)
