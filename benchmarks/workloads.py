"""What is measured. Only NumPy is needed here, so that every peer's environment can import it."""

import dataclasses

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


@dataclasses.dataclass(frozen=True)
class Workload:
    """Tables of one width, each read by a batch of bags of a fixed length, pooled by sum."""

    width: int
    batch: int
    bags: tuple[int, ...]
    distribution: str = "uniform"
    rows: tuple[int, ...] = (10**6,)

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

    def batches(self, count=8):
        """Lists of ids and of output gradients, by table, to rotate through."""
        rng = np.random.default_rng(1)
        return [
            (
                [
                    self._ids(rng, *each).astype(np.int32)
                    for each in zip(self.rows, self.bags, strict=True)
                ],
                [rng.standard_normal((self.batch, self.width), np.float32) for _ in self.rows],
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
