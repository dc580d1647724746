"""The package's shape: its layers, its public names and their examples."""

import ast
import collections
import doctest
import graphlib
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests import api_reference
from tests.helpers import ROOT

PACKAGE = ROOT / "sparse_nnx"
SOURCES = sorted(PACKAGE.rglob("*.py"))
LAYERS = """
    _types _checks _docstrings _functions _compat _arrays _meshes _native _stores _tensors storage
    inputs kernels exchange ops serving optim tracing specs data vocabulary tables autodiff in_place
    nn linen checkpoint __init__ check examples
""".split()
PUBLIC = """
    AdagradMomentumOptimizerSpec AdagradOptimizerSpec AdamOptimizerSpec AdamWOptimizerSpec Bags
    CustomOptimizerSpec Embed EmbedCollection EmbeddingTables F2AOptimizerSpec FTRLOptimizerSpec
    FeatureIdTransformation FeatureSpec GradientClipConfig GradientProcessor KeyedEmbed Keys
    LaPropOptimizerSpec LambOptimizerSpec LarsOptimizerSpec
    LazyAdamMode Optimizer OptimizerSpec OptimizerState QuantizationConfig
    RaggedBags RestoreArgs RowIdInitializer RowwiseAdagradOptimizerSpec
    RowwiseAdamOptimizerSpec SGDOptimizerSpec SaveArgs
    SlotSpec SparseAdamConfig SparseGrad StackedTableSpec TableSettingInStack TableSpec Vocabulary
    apply_delta as_keys assert_in_place auto_stack_tables batches clip_by_global_norm dense_only
    from_columns from_fbgemm global_norm grad hash_ids linen
    prepare_feature_specs_for_training restore save save_delta stack_tables stats
    sum_grads value_and_grad
""".split()


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers_import_one_way_and_only_public_modules():
    for file in SOURCES:
        own = LAYERS.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imports(file):
            top, layer, *_ = *name.split("."), "__init__"
            assert LAYERS.index(layer) <= own if top == "sparse_nnx" else layer != "_src", (
                file,
                name,
            )


def test_no_import_cycle():
    def module(file):
        return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    modules = set(map(module, SOURCES))
    graph = {
        module(file): {x if x in modules else x.rpartition(".")[0] for x in imports(file)} & modules
        for file in SOURCES
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_no_package_reads_the_private_attributes_of_another():
    def private(file, is_wanted):
        nodes = ast.walk(ast.parse(file.read_text()))
        return {x.attr for x in nodes if isinstance(x, ast.Attribute) and is_wanted(x)}

    def package(file):
        return file.relative_to(PACKAGE).parts[0]

    def on_self(node):
        return getattr(node.value, "id", None) == "self"

    own = collections.defaultdict(lambda: {"_replace", "_asdict", "_make", "_fields", "_getframe"})
    for file in SOURCES:
        own[package(file)] |= private(file, on_self) | set(
            re.findall(r"(?:def |\n    )(_\w+)[(:]", file.read_text())
        )
    for file in SOURCES:
        read = private(file, lambda x: re.match("_[a-z]", x.attr) and not on_self(x))
        assert read <= own[package(file)], file


def test_public_names():
    """A release's names are kept for good, so add one here only on purpose."""
    assert snx.__all__ == PUBLIC and snx.linen.__all__ == ["Embed", "TrainState"]
    assert all(getattr(snx, name).__doc__ for name in PUBLIC)
    assert (PACKAGE / "py.typed").exists()


def test_the_reference_is_current():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert reference == api_reference.text(), "Run: python -m tests.api_reference > docs/api.md"
    assert all(f"### `{name}`" in reference for name in api_reference.public())


def test_help_names_every_argument():
    missing = {}
    for name, x in api_reference.public().items():
        for member, own in {"": x, **api_reference.members(x)}.items():
            words = set(re.findall(r"\w+", inspect.getdoc(own) or ""))
            if (
                absent := [
                    p.name for p in api_reference.parameters(own) or () if p.name not in words
                ]
                or not words
            ):
                missing[f"{name}.{member}"] = absent
    assert not missing


@pytest.mark.parametrize(
    "file", [f for f in SOURCES if ">>>" in f.read_text()], ids=lambda f: f.stem
)
def test_docstring_examples(file):
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
    names = {"jax": jax, "jnp": jnp, "nnx": nnx, "np": np, "optax": optax, "snx": snx}
    result = doctest.testmod(module, extraglobs=names)
    assert result.attempted and not result.failed
