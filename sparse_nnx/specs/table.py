"""The description of a table."""

import dataclasses
from typing import Any, get_args

import numpy as np
from jax.typing import DTypeLike

from sparse_nnx import _checks
from sparse_nnx._types import ArrayInput, Bounds, Combiner, Eviction, InvalidIds, Memory
from sparse_nnx.optim.base import OptimizerSpec
from sparse_nnx.optim.traced import FOLLOWS_TX, as_spec
from sparse_nnx.specs.initializers import Pretrained, ScaledNormal, is_sliceable
from sparse_nnx.storage.array import BFLOAT16, FLOAT32, INTEGER_BITS, TABLE_TYPES
from sparse_nnx.storage.quantization import QuantizationConfig
from sparse_nnx.storage.slots import Initializer
from sparse_nnx.storage.stack import MAX_ROWS, MAX_WIDTH

COMBINERS = get_args(Combiner)
CAPACITIES = (
    "max_ids_per_partition",
    "max_unique_ids_per_partition",
    "suggested_coo_buffer_size_per_device",
)


def check_combiner(owner: str, combiner: object) -> None:
    """Raises unless `combiner` names one."""
    if combiner not in COMBINERS:
        raise ValueError(f"{owner}: unknown combiner {combiner!r}. Use one of {COMBINERS}.")


def checked_dtype(owner: str, dtype: DTypeLike) -> np.dtype:
    """Raises unless tables can have that type."""
    if np.dtype(dtype) not in TABLE_TYPES:
        raise ValueError(
            f"{owner}: a table is stored as float32, bfloat16, int8 or int4, not {np.dtype(dtype)}."
        )
    return np.dtype(dtype)


def bfloat16_or_none(owner: str, field: str, dtype: DTypeLike | None) -> np.dtype | None:
    """A type that is float32 unless it is bfloat16. `None` stands for float32."""
    if dtype is not None and np.dtype(dtype) not in (FLOAT32, BFLOAT16):
        raise ValueError(
            f"{owner}: {field} must be jnp.bfloat16 or jnp.float32, not {np.dtype(dtype)}."
        )
    return None if dtype is None or np.dtype(dtype) == FLOAT32 else BFLOAT16


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettingInStack:
    """Where a table lies in its stack.

    On `N` shards, logical row `i` is row `row_offset_in_shard + i // N` of shard
    `(i + shard_rotation) % N`.

    Attributes:
      stack_name: the stack that holds the table.
      padded_vocab_size: its rows, with the padding that shares them out evenly.
      padded_embedding_dim: the stack's width, rounded up to 8.
      row_offset_in_shard: its first row in each shard.
      shard_rotation: the shard that holds its id 0.
    """

    stack_name: str
    padded_vocab_size: int
    padded_embedding_dim: int
    row_offset_in_shard: int = 0
    shard_rotation: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackedTableSpec:
    """A stack: tables that share storage, one lookup kernel and one update kernel.

    Attributes:
      stack_name: its name.
      stack_vocab_size: the rows of all its tables, padding included.
      stack_embedding_dim: the width of the widest, rounded up to 8.
      optimizer, quantization_config: those that all its tables have.
      combiner: that of its first table.
      total_sample_count: the bags in a batch, over the features that declare a shape.
      max_ids_per_partition, max_unique_ids_per_partition, suggested_coo_buffer_size_per_device:
        bound a round of the exchange, as for `TableSpec`.
      activation_mem_bytes_limit: the budget under which it was stacked.
      table_names: its tables, in order.
      rotation: how many shards further each table starts than the one before.
    """

    stack_name: str
    stack_vocab_size: int
    stack_embedding_dim: int
    optimizer: OptimizerSpec | None
    combiner: Combiner
    total_sample_count: int
    max_ids_per_partition: int | None = None
    max_unique_ids_per_partition: int | None = None
    suggested_coo_buffer_size_per_device: int | None = None
    activation_mem_bytes_limit: int | None = None
    quantization_config: QuantizationConfig | None = None
    # These two let `EmbeddingTables.init` lay the stack out again for another device count.
    table_names: tuple[str, ...] = ()
    rotation: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A table of `vocabulary_size` rows and `embedding_dim` columns.

    Attributes:
      name: the table's identity, in lookups and checkpoints.
      initializer: a JAX initializer, or an array of pretrained weights, which is read in parts and
        so may be a `np.memmap`. By default, normal with variance `1 / embedding_dim`.
      optimizer: a rule of the table's own: a spec, or an optax transform. `None` freezes it. By
        default, the `tx` of the model's optimizer trains it.
      combiner: `"sum"`, `"mean"`, `"sqrtn"`, `"max"`, or `"none"` for no pooling.
      max_ids_per_partition: the most rows that one device sends another in a round.
      max_unique_ids_per_partition: the same bound, since rows are deduplicated first.
      suggested_coo_buffer_size_per_device: the most rows that a device sends in all in a round.
      quantization_config: simulated quantization of looked-up values.
      weight_bounds: `(low, high)`, either of which may be `None`; clips a row after its update.
      dtype: float32, or bfloat16, whose updates round stochastically. A frozen table may also be
        int8 or int4, as `astype` gives.
      slot_dtype: `jnp.bfloat16` stores the optimizer's slots in 16 bits, but for those with one
        value for each row. Their updates round stochastically.
      exchange_dtype: `jnp.bfloat16` sends rows, pooled sums and gradients between devices in 16
        bits. By default nothing is rounded on the way.
      memory: `"host"` keeps the weights, and the slots that are as wide, in the pinned host memory
        of an NVIDIA card, for tables that the card can't hold. On a CPU it changes nothing. A
        `jit` that returns such a table copies it unless it is donated, and `nnx.jit` returns
        every module that it is given: only read one under `jax.jit`, or `nnx.jit(graph=False)`.
      keyed: whether its features take keys, as `as_keys` gives, in place of row numbers. The table
        then has a vocabulary, which gives up to `vocabulary_size` keys a row each.
      min_count: how often a keyed table must see a key before it gives it a row.
      eviction: which keys a full keyed table gives up: with `"lru"` those that were seen least
        recently, and with `"lfu"` those that were seen least often. Its counts fade as keys are
        evicted, so that former favourites can leave.
      track_changes: record when each row last changed, for `changed_rows`. It costs 8 bytes a row.
      invalid_ids: what becomes, under `jit`, of an id that is neither -1 nor in the table. With
        `"nan"` its row or its bag reads as NaN, and its step changes nothing but the counter
        `invalid_ids`. With `"pad"` it is padding, and is counted.

    Raises:
      ValueError, TypeError: naming the field that is wrong.

    >>> snx.TableSpec(name="user", vocabulary_size=100, embedding_dim=8, optimizer=None).combiner
    'sum'
    """

    name: str
    vocabulary_size: int
    embedding_dim: int
    initializer: Initializer | ArrayInput = None
    optimizer: Any = FOLLOWS_TX
    combiner: Combiner = "sum"
    max_ids_per_partition: int | None = None
    max_unique_ids_per_partition: int | None = None
    suggested_coo_buffer_size_per_device: int | None = None
    quantization_config: QuantizationConfig | None = None
    weight_bounds: Bounds | None = None
    dtype: DTypeLike = np.float32
    slot_dtype: DTypeLike | None = None
    exchange_dtype: DTypeLike | None = None
    memory: Memory = "device"
    keyed: bool = False
    min_count: int = 1
    track_changes: bool = False
    invalid_ids: InvalidIds = "nan"
    eviction: Eviction = "lru"
    # `dataclasses.replace` passes no `InitVar` on, so it gives an unstacked spec, not a stale one.
    _stacked_as: dataclasses.InitVar[tuple[TableSettingInStack, StackedTableSpec] | None] = None
    _stacking: tuple[TableSettingInStack, StackedTableSpec] | None = dataclasses.field(
        default=None, init=False, compare=False, repr=False
    )

    def __post_init__(
        self, _stacked_as: tuple[TableSettingInStack, StackedTableSpec] | None
    ) -> None:
        object.__setattr__(self, "_stacking", _stacked_as)
        _checks.label("TableSpec", self.name)
        owner = f"Table {self.name!r}"
        for field in ("vocabulary_size", "embedding_dim", "min_count", *CAPACITIES):
            if field not in CAPACITIES or getattr(self, field) is not None:
                object.__setattr__(self, field, _checks.integer(owner, field, getattr(self, field)))
        if self.vocabulary_size > MAX_ROWS:
            raise ValueError(
                f"{owner}: ids are int32, so a table holds at most {MAX_ROWS:,} rows, not "
                f"{self.vocabulary_size:,}. Split it into several tables."
            )
        if self.embedding_dim > MAX_WIDTH:
            raise ValueError(
                f"{owner}: a row has at most {MAX_WIDTH:,} columns, not {self.embedding_dim:,}. "
                "Check that the number of rows comes first, or split the table by columns."
            )
        if self.min_count != 1 and not self.keyed:
            raise ValueError(f"{owner}: min_count counts keys, so it needs keyed=True.")
        if self.eviction not in get_args(Eviction):
            raise ValueError(f"{owner}: eviction must be 'lru' or 'lfu', got {self.eviction!r}.")
        if self.eviction != "lru" and not self.keyed:
            raise ValueError(f"{owner}: eviction chooses among keys, so it needs keyed=True.")
        if self.invalid_ids not in get_args(InvalidIds):
            raise ValueError(
                f"{owner}: invalid_ids must be 'nan' or 'pad', got {self.invalid_ids!r}."
            )
        if self.memory not in get_args(Memory):
            raise ValueError(f"{owner}: memory must be 'device' or 'host', got {self.memory!r}.")
        check_combiner(owner, self.combiner)
        is_served = self.optimizer is FOLLOWS_TX and np.dtype(self.dtype) in INTEGER_BITS
        object.__setattr__(self, "optimizer", None if is_served else as_spec(self.optimizer))
        if not isinstance(self.optimizer, OptimizerSpec | None):
            raise TypeError(
                f"{owner}: optimizer must be an OptimizerSpec, such as "
                f"snx.AdagradOptimizerSpec(0.1), an optax transform, or None to freeze it; got "
                f"{self.optimizer!r}."
            )
        rate = getattr(self.optimizer, "learning_rate", None)
        if callable(rate) and not _checks.accepts(rate, 1):
            raise ValueError(
                f"{owner}: a compiled step would read the learning rate {rate!r} only once. Give a "
                "number or a function of the step or, to change the rate from outside, pass "
                "update(..., rate_scale=)."
            )
        if not isinstance(self.quantization_config, QuantizationConfig | None):
            raise TypeError(f"{owner}: quantization_config must be a QuantizationConfig or None.")
        object.__setattr__(self, "dtype", checked_dtype(owner, self.dtype))
        for field in ("slot_dtype", "exchange_dtype"):
            object.__setattr__(self, field, bfloat16_or_none(owner, field, getattr(self, field)))
        if self.dtype in INTEGER_BITS and self.optimizer is not None:
            raise ValueError(
                f"{owner}: an {self.dtype} table can't be trained. Train it in float32 or bfloat16 "
                "and convert it with astype, or pass optimizer=None."
            )
        object.__setattr__(self, "initializer", self._checked_initializer(owner))
        object.__setattr__(self, "weight_bounds", self._checked_bounds(owner))

    def _checked_initializer(self, owner: str) -> Initializer:
        initializer = ScaledNormal() if self.initializer is None else self.initializer
        if is_sliceable(initializer):
            initializer = Pretrained(initializer)
        if not callable(initializer):
            raise TypeError(
                f"{owner}: initializer must be a function (key, shape) -> array or an array of "
                f"weights, got {type(initializer).__name__}."
            )
        shape = (self.vocabulary_size, self.embedding_dim)
        if isinstance(initializer, Pretrained) and initializer.shape != shape:
            raise ValueError(
                f"{owner} has shape {shape}, but its weights have {initializer.shape}."
            )
        return initializer

    def _checked_bounds(self, owner: str) -> Bounds | None:
        if self.weight_bounds is None:
            return None
        if not isinstance(self.weight_bounds, tuple | list) or len(self.weight_bounds) != 2:
            raise ValueError(f"{owner}: weight_bounds must be a pair (low, high).")
        low, high = self.weight_bounds
        if low is not None:
            low = _checks.number(owner, "weight_bounds[0]", low, finite=False)
        if high is not None:
            high = _checks.number(owner, "weight_bounds[1]", high, at_least=low, finite=False)
        return low, high

    def is_stacked(self) -> bool:
        """Whether this spec came out of one of the stacking functions."""
        return self._stacking is not None

    @property
    def setting_in_stack(self) -> TableSettingInStack:
        """The table's place in its stack; before stacking, its own name and sizes."""
        if self._stacking is not None:
            return self._stacking[0]
        return TableSettingInStack(
            stack_name=self.name,
            padded_vocab_size=self.vocabulary_size,
            padded_embedding_dim=self.embedding_dim,
        )

    @property
    def stacked_table_spec(self) -> StackedTableSpec:
        """The stack that holds the table."""
        if self._stacking is None:
            raise AssertionError(
                f"Table {self.name!r} is not stacked. Use the features that "
                "snx.prepare_feature_specs_for_training returns, or tables.features."
            )
        return self._stacking[1]
