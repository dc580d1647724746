"""What is measured. Only NumPy is needed here, so that every peer's environment can import it."""

import dataclasses
from typing import NamedTuple

import numpy as np

# MLPerf's DLRM-DCNv2, at width 128.
DLRM_ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
DLRM_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
OPTIMIZERS = ("sgd", "adagrad", "rowwise", "adam")
RATE, EPSILON = 0.05, 1e-8
PERIOD = 101  # Initial rows repeat with this period, which every peer can fill in quickly.
FULL = 0.75  # The share of a vocabulary that is filled.


def key_of(numbers):
    """Distinct 63-bit keys that look random."""
    x = np.asarray(numbers, np.int64) * 0x1E3779B97F4A7C15 & 2**63 - 1
    return x ^ x >> 29


class Lookup(NamedTuple):
    """One table's ids: `[batch, length]`, or flat if the workload is ragged."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Workload:
    """Tables of one width, each read by a batch of bags, pooled by sum.

    Attributes:
      bags: for each table, the length of a bag or, if they are ragged, its mean.
      form: "padded", "weighted", "ragged" or "ragged-weighted". Or "sequence", which is ragged and
        not pooled, and whose outputs and gradients have the weights' type.
      memory: as for `TableSpec`. FBGEMM takes its managed memory for "host".
      dtype: how the weights are stored. FBGEMM takes float16 for bfloat16.
      busy: whether another process keeps one core busy meanwhile.
    """

    width: int
    batch: int
    bags: tuple[int, ...]
    distribution: str = "uniform"
    rows: tuple[int, ...] = (10**6,)
    form: str = "padded"
    dtype: str = "float32"
    busy: bool = False
    memory: str = "device"

    @property
    def outputs(self):
        """How many rows each table gives."""
        return self.batch * (self.bags[0] if self.form == "sequence" else 1)

    def pattern(self):
        return np.random.default_rng(0).normal(0, 0.1, (PERIOD, self.width)).astype(np.float32)

    def _ids(self, rng, rows, length):
        shape = (self.batch, length)
        if self.distribution == "equal":
            return np.full(shape, rng.integers(rows))
        if self.distribution == "uniform":
            return rng.integers(0, rows, shape)
        # Zipf with exponent 1.05. The popular rows are scattered, as hashed ids are.
        totals = np.cumsum(np.arange(1, rows + 1) ** -1.05)
        return np.searchsorted(totals, rng.random(shape) * totals[-1]) * 2654435761 % rows

    def _lookup(self, rng, rows, length):
        ids = self._ids(rng, rows, length).astype(np.int32)
        offsets = np.arange(self.batch + 1, dtype=np.int32) * length
        if self.form not in ("padded", "weighted"):
            offsets[1:-1] = np.sort(rng.integers(ids.size, size=self.batch - 1))
            ids = ids.ravel()
        return Lookup(
            ids, offsets, rng.random(ids.shape, np.float32) if "weighted" in self.form else None
        )

    def batches(self, count=8):
        """Lists of lookups and of output gradients, by table, to rotate through."""
        rng = np.random.default_rng(1)
        return [
            (
                [self._lookup(rng, *each) for each in zip(self.rows, self.bags, strict=True)],
                [rng.standard_normal((self.outputs, self.width), np.float32) for _ in self.rows],
            )
            for _ in range(count)
        ]


WORKLOADS = {
    "64x4096x20-zipf": Workload(64, 4096, (20,), "zipf"),
    "128x4096x20-uniform": Workload(128, 4096, (20,)),
    "16x65536x1-zipf": Workload(16, 65536, (1,), "zipf"),
    "64x4096x1-uniform": Workload(64, 4096, (1,)),
    "dlrm-26-tables": Workload(
        128, 2048, DLRM_BAGS, rows=tuple(min(n, 500_000) for n in DLRM_ROWS)
    ),
}
# These run with the two Adagrads only.
WIDER = {
    "8x16384x4-zipf": Workload(8, 16384, (4,), "zipf"),
    "32x16384x3-uniform": Workload(32, 16384, (3,)),
    "96x4096x20-uniform": Workload(96, 4096, (20,)),
    "256x2048x10-zipf": Workload(256, 2048, (10,), "zipf"),
    "64x512x200-zipf": Workload(64, 512, (200,), "zipf"),
    "64x4096x20-weighted": Workload(64, 4096, (20,), "zipf", form="weighted"),
    "64x4096x20-ragged": Workload(64, 4096, (20,), "zipf", form="ragged"),
    "64x4096x20-ragged-weighted": Workload(64, 4096, (20,), "zipf", form="ragged-weighted"),
    "128x4096x20-uniform-ragged-weighted": Workload(128, 4096, (20,), form="ragged-weighted"),
    "16x16384x4-ragged": Workload(16, 16384, (4,), "zipf", form="ragged"),
    "16x16384x4-ragged-weighted": Workload(16, 16384, (4,), "zipf", form="ragged-weighted"),
    # DLRMv4's histories, for 16 users and a million items.
    "512x16x4096-sequence": Workload(512, 16, (4096,), "zipf", form="sequence", dtype="bfloat16"),
    "64x4096x20-busy": Workload(64, 4096, (20,), "zipf", busy=True),
    "64x4096x20-zipf-bfloat16": Workload(64, 4096, (20,), "zipf", dtype="bfloat16"),
    "128x4096x20-uniform-bfloat16": Workload(128, 4096, (20,), dtype="bfloat16"),
    "64x4096x20-zipf-int8": Workload(64, 4096, (20,), "zipf", dtype="int8"),
    "128x4096x20-uniform-int8": Workload(128, 4096, (20,), dtype="int8"),
}
# On a GPU, batches this large cost bandwidth and not launches.
LARGE = {
    "64x65536x20-zipf": Workload(64, 65536, (20,), "zipf"),
    "128x65536x20-uniform": Workload(128, 65536, (20,)),
    "128x65536x20-uniform-host": Workload(128, 65536, (20,), memory="host"),
    "128x65536x20-zipf-host": Workload(128, 65536, (20,), "zipf", memory="host"),
}
QUICK = ("64x4096x20-zipf", "128x4096x20-uniform", "16x65536x1-zipf", "64x4096x1-uniform")
