"""Embedding tables and sparse optimizers for JAX and Flax NNX."""

from sparse_nnx import linen
from sparse_nnx.autodiff.grad import grad, value_and_grad
from sparse_nnx.autodiff.in_place import assert_in_place
from sparse_nnx.checkpoint import restore, save
from sparse_nnx.inputs.bags import Bags, RaggedBags
from sparse_nnx.inputs.hashing import hash_ids
from sparse_nnx.nn.embed import Embed, EmbedCollection
from sparse_nnx.nn.optimizer import Optimizer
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
from sparse_nnx.optim.ftrl import FTRLOptimizerSpec
from sparse_nnx.optim.laprop import LaPropOptimizerSpec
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
    "LaPropOptimizerSpec",
    "LazyAdamMode",
    "Optimizer",
    "OptimizerSpec",
    "OptimizerState",
    "QuantizationConfig",
    "RaggedBags",
    "RowIdInitializer",
    "RowwiseAdagradOptimizerSpec",
    "SGDOptimizerSpec",
    "SlotSpec",
    "SparseAdamConfig",
    "SparseGrad",
    "StackedTableSpec",
    "TableSettingInStack",
    "TableSpec",
    "assert_in_place",
    "auto_stack_tables",
    "clip_by_global_norm",
    "global_norm",
    "grad",
    "hash_ids",
    "linen",
    "prepare_feature_specs_for_training",
    "restore",
    "save",
    "stack_tables",
    "stats",
    "sum_grads",
    "value_and_grad",
]
