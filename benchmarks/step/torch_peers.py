"""The contestants that run in PyTorch, usually from an environment of their own."""

import numpy as np
import torch

from benchmarks.common.workloads import EPSILON, FULL, PERIOD, RATE, key_of


class TorchContestant:
    index_type = np.int64

    def __init__(self, platform):
        if platform == "tpu" or (platform == "gpu" and not torch.cuda.is_available()):
            raise NotImplementedError(f"this PyTorch can't use the {platform}")
        self.device = torch.device("cuda" if platform == "gpu" else "cpu")
        self.facts = {"torch": torch.__version__}

    def tensor(self, array):
        return torch.from_numpy(array).to(self.device)

    def fill(self, weights, workload):
        pattern, whole = self.tensor(workload.pattern()), len(weights) // PERIOD * PERIOD
        weights.data[:whole].view(-1, *pattern.shape).copy_(pattern)
        weights.data[whole:] = pattern[: len(weights) - whole]

    def flat(self, lookups):
        """The ids, offsets and weights of some tables, one after another."""
        lengths = np.concatenate([[0], *(np.diff(x.offsets) for x in lookups)])
        arrays = [np.concatenate([x.ids.ravel() for x in lookups]), np.cumsum(lengths)]
        arrays = [x.astype(self.index_type) for x in arrays]
        if lookups[0].weights is not None:
            arrays.append(np.concatenate([x.weights.ravel() for x in lookups]))
        return [self.tensor(x) for x in arrays]

    def wait(self, _=None):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def lookup(self, ids):
        with torch.no_grad():
            return self.forward(ids)

    def card_milliseconds(self, call, count):
        self.wait(call())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(count):
                call()
            self.wait()
        kernels = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        return sum(x.time_range.elapsed_us() for x in kernels) / 1e3 / count


class Fbgemm(TorchContestant):
    """The table-batched embedding, with the optimizer fused into its backward pass."""

    def __init__(self, workload, optimizer, platform):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        super().__init__(platform)
        kinds = {"sgd": "EXACT_SGD", "adagrad": "EXACT_ADAGRAD", "rowwise": "EXACT_ROWWISE_ADAGRAD"}
        if optimizer not in kinds:
            raise NotImplementedError("Adam is compared with torch.optim.SparseAdam")
        where = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if platform == "gpu":
            where = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
            if workload.memory == "host":
                where = (tbe.EmbeddingLocation.MANAGED, tbe.ComputeDevice.CUDA)
        self.is_sequence, options = workload.form == "sequence", {}
        if self.is_sequence:
            options = {"pooling_mode": tbe.PoolingMode.NONE}
            options |= {"output_dtype": tbe.SparseType.BF16} if platform == "gpu" else {}
        is_half = workload.dtype == "bfloat16"
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.width, *where) for rows in workload.rows],
            optimizer=getattr(tbe.OptimType, kinds[optimizer]),
            learning_rate=RATE,
            eps=EPSILON,
            weights_precision=tbe.SparseType.FP16 if is_half else tbe.SparseType.FP32,
            stochastic_rounding=is_half,
            **options,
        )
        for weights in self.module.split_embedding_weights():
            self.fill(weights, workload)

    def prepare(self, lookups, grads):
        grads = self.tensor(np.concatenate(grads, 1))
        return self.flat(lookups), grads.bfloat16() if self.is_sequence and grads.is_cuda else grads

    def forward(self, ids):
        return self.module(*ids)

    def step(self, ids, grads):
        self.forward(ids).backward(grads)

    def rows(self, output):
        return output.float().cpu().numpy()


class FbgemmInt8(Fbgemm):
    """The table-batched embedding for serving."""

    index_type, is_sequence = np.int32, False

    def __init__(self, workload, optimizer, platform):
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

        TorchContestant.__init__(self, platform)
        where = tbe.EmbeddingLocation.DEVICE if platform == "gpu" else tbe.EmbeddingLocation.HOST
        self.module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", rows, workload.width, tbe.SparseType.INT8, where) for rows in workload.rows],
            device=self.device,
            output_dtype=tbe.SparseType.FP32,
        )
        self.module.initialize_weights()
        pattern = workload.pattern()
        low = pattern.min(axis=1, keepdims=True)
        scale = (pattern.max(axis=1, keepdims=True) - low) / 255
        parts = (
            np.round((pattern - low) / scale).astype(np.uint8),
            np.float16(np.c_[scale, low]).view(np.uint8),
        )
        for arrays in self.module.split_embedding_weights():
            for array, part in zip(arrays, parts, strict=True):
                array.copy_(self.tensor(part[np.arange(len(array)) % PERIOD]))


def fbgemm(workload, optimizer, platform):
    return (FbgemmInt8 if workload.dtype == "int8" else Fbgemm)(workload, optimizer, platform)


class EmbeddingBag(TorchContestant):
    """`torch.nn.EmbeddingBag(sparse=True)` with `torch.optim`."""

    def __init__(self, workload, optimizer, platform):
        super().__init__(platform)
        if optimizer == "rowwise":
            raise NotImplementedError("torch.optim has no row-wise Adagrad")
        if workload.dtype != "float32":
            raise NotImplementedError("it is compared in float32 only")
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.tables = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.empty(rows, workload.width, device=self.device),
                freeze=False,
                mode="sum",
                sparse=True,
                include_last_offset=True,
            )
            for rows in workload.rows
        ]
        for table in self.tables:
            self.fill(table.weight, workload)
        make = {
            "sgd": torch.optim.SGD,
            "adagrad": torch.optim.Adagrad,
            "adam": torch.optim.SparseAdam,
        }[optimizer]
        options = {} if optimizer == "sgd" else {"eps": EPSILON}
        self.optimizer = make([table.weight for table in self.tables], lr=RATE, **options)

    def prepare(self, lookups, grads):
        return [self.flat([x]) for x in lookups], [self.tensor(x) for x in grads]

    def forward(self, ids):
        return [table(*x) for table, x in zip(self.tables, ids, strict=True)]

    def step(self, ids, grads):
        self.optimizer.zero_grad()
        torch.autograd.backward(self.forward(ids), grads)
        self.optimizer.step()

    def rows(self, output):
        return torch.cat(output, 1).cpu().numpy()


class ZeroCollisionHash(TorchContestant):
    """FBGEMM's counterpart of `jax_peers.Find`, with the same keys."""

    def __init__(self, workload, optimizer, platform):
        import fbgemm_gpu  # noqa: F401

        super().__init__(platform)
        self.identities, _ = torch.ops.fbgemm.create_zch_buffer(
            round(workload.rows[0] / FULL), device=self.device, long_type=True
        )
        # On a CPU it can't insert. While it is empty it tells where each key's probe starts, and
        # each then goes in the first free place from there.
        keys = key_of(np.arange(workload.rows[0]))
        starts = self.forward(self.tensor(keys)).numpy()
        order, index = np.argsort(starts), np.arange(len(keys))
        places = np.maximum.accumulate(starts[order] - index) + index
        self.identities[self.tensor(places % len(self.identities)), 0] = self.tensor(keys[order])

    def prepare(self, lookups, grads):
        return self.tensor(key_of(lookups[0].ids).ravel()), None

    def forward(self, keys):
        return torch.ops.fbgemm.zero_collision_hash(
            keys, self.identities, 128, circular_probe=True, readonly=True
        )[0]

    def step(self, keys, _):
        assert (self.identities[self.forward(keys), 0] == keys).float().mean() > 0.99

    def rows(self, output):
        return None
