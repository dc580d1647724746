"""Embedding tables and sparse optimizers for JAX and Flax NNX."""

import importlib
import typing

from sparse_nnx import linen
from sparse_nnx.autodiff.grad import grad, value_and_grad
from sparse_nnx.checkpoint import apply_delta, restore, save, save_delta
from sparse_nnx.data.batches import batches
from sparse_nnx.data.from_columns import from_columns
from sparse_nnx.in_place.assertion import assert_in_place
from sparse_nnx.inputs.bags import Bags, RaggedBags
from sparse_nnx.inputs.hashing import hash_ids
from sparse_nnx.inputs.keys import Keys
from sparse_nnx.nn.collection import EmbedCollection
from sparse_nnx.nn.embed import Embed
from sparse_nnx.nn.keyed import KeyedEmbed
from sparse_nnx.nn.optimizer import Optimizer
from sparse_nnx.nn.shims import dense_only
from sparse_nnx.nn.stats import stats
from sparse_nnx.ops.processor import GradientClipConfig, GradientProcessor
from sparse_nnx.optim.adagrad import (
    AdagradMomentumOptimizerSpec,
    AdagradOptimizerSpec,
    F2AOptimizerSpec,
    RowwiseAdagradOptimizerSpec,
)
from sparse_nnx.optim.adam import (
    AdamOptimizerSpec,
    AdamWOptimizerSpec,
    LazyAdamMode,
    SparseAdamConfig,
)
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.optim.custom import CustomOptimizerSpec
from sparse_nnx.optim.fbgemm import from_fbgemm
from sparse_nnx.optim.ftrl import FTRLOptimizerSpec
from sparse_nnx.optim.laprop import LaPropOptimizerSpec
from sparse_nnx.optim.lars import LarsOptimizerSpec
from sparse_nnx.optim.rowwise_adam import LambOptimizerSpec, RowwiseAdamOptimizerSpec
from sparse_nnx.optim.sgd import SGDOptimizerSpec
from sparse_nnx.specs.feature import FeatureIdTransformation, FeatureSpec
from sparse_nnx.specs.initializers import RowIdInitializer
from sparse_nnx.specs.stacking import (
    auto_stack_tables,
    prepare_feature_specs_for_training,
    stack_tables,
)
from sparse_nnx.specs.table import (
    StackedTableSpec,
    TableSettingInStack,
    TableSpec,
)
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.slots import SlotSpec
from sparse_nnx.tables.grad import SparseGrad
from sparse_nnx.tables.state import OptimizerState
from sparse_nnx.tables.tables import EmbeddingTables
from sparse_nnx.tables.trees import clip_by_global_norm, global_norm, sum_grads
from sparse_nnx.vocabulary.forms import as_keys
from sparse_nnx.vocabulary.vocabulary import Vocabulary

if typing.TYPE_CHECKING:
    from sparse_nnx.checkpoint.manager import RestoreArgs, SaveArgs

__all__ = [
    "AdagradMomentumOptimizerSpec",
    "AdagradOptimizerSpec",
    "AdamOptimizerSpec",
    "AdamWOptimizerSpec",
    "Bags",
    "CustomOptimizerSpec",
    "Embed",
    "EmbedCollection",
    "EmbeddingTables",
    "F2AOptimizerSpec",
    "FTRLOptimizerSpec",
    "FeatureIdTransformation",
    "FeatureSpec",
    "GradientClipConfig",
    "GradientProcessor",
    "KeyedEmbed",
    "Keys",
    "LaPropOptimizerSpec",
    "LambOptimizerSpec",
    "LarsOptimizerSpec",
    "LazyAdamMode",
    "Optimizer",
    "OptimizerSpec",
    "OptimizerState",
    "QuantizationConfig",
    "RaggedBags",
    "RestoreArgs",
    "RowIdInitializer",
    "RowwiseAdagradOptimizerSpec",
    "RowwiseAdamOptimizerSpec",
    "SGDOptimizerSpec",
    "SaveArgs",
    "SlotSpec",
    "SparseAdamConfig",
    "SparseGrad",
    "StackedTableSpec",
    "TableSettingInStack",
    "TableSpec",
    "Vocabulary",
    "apply_delta",
    "as_keys",
    "assert_in_place",
    "auto_stack_tables",
    "batches",
    "clip_by_global_norm",
    "dense_only",
    "from_columns",
    "from_fbgemm",
    "global_norm",
    "grad",
    "hash_ids",
    "linen",
    "prepare_feature_specs_for_training",
    "restore",
    "save",
    "save_delta",
    "stack_tables",
    "stats",
    "sum_grads",
    "value_and_grad",
]


def __getattr__(name: str) -> type:
    """Orbax is slow to import, so only those who use its manager wait for it."""
    if name in ("RestoreArgs", "SaveArgs"):
        return getattr(importlib.import_module("sparse_nnx.checkpoint.manager"), name)
    raise AttributeError(f"module 'sparse_nnx' has no attribute {name!r}")
